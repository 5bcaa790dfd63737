/* overlap FOLDER CASE...: large messages while the ranks are outside MPI, and small ones beside them. */
#include "common.h"

enum { MIB = 1 << 20, TAG = 1 };

static const char *folder;

/* Both ranks stay outside MPI until the test has seen the data travel, and creates a file of this name. */
static void stay_away(const char *name) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    if (rank == 0) printf("away %s\n", name);
    await_file(path);
}

static void exchange(const char *name, size_t size, int is_receive_early) {
    char *out = allocate(size), *in = allocate(size);
    MPI_Request requests[2];
    MPI_Status statuses[2];
    fill(out, size, seed_of(rank, !rank, size));
    if (is_receive_early) MPI_Irecv(in, size, MPI_BYTE, !rank, TAG, WORLD, &requests[0]);
    MPI_Barrier(WORLD);
    MPI_Isend(out, size, MPI_BYTE, !rank, TAG, WORLD, &requests[1]);
    stay_away(name);
    if (!is_receive_early) MPI_Irecv(in, size, MPI_BYTE, !rank, TAG, WORLD, &requests[0]);
    MPI_Waitall(2, requests, statuses);
    check(in, size, seed_of(!rank, rank, size));
    free(out), free(in);
}

static void posted(void) { exchange("posted", 6 * MIB + 1, 1); }
static void unexpected(void) { exchange("unexpected", 6 * MIB + 1, 0); }
static void huge(void) { exchange("huge", 40 * MIB, 1); }

/* What has been read ahead must not overrun a short receive, nor go astray in a strided one. */
static void misfit(void) {
    enum { SIZE = 2 * MIB, SHORT = MIB + 3 };
    char *buffer = allocate(2 * SIZE);
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Datatype every_other;
    MPI_Type_vector(SIZE / 1024, 1024, 2048, MPI_BYTE, &every_other);
    MPI_Type_commit(&every_other);
    if (rank == 1) fill(buffer, SIZE, 1);
    MPI_Barrier(WORLD);
    for (int tag = 0; rank == 1 && tag < 2; tag++) MPI_Isend(buffer, SIZE, MPI_BYTE, 0, tag, WORLD, &requests[tag]);
    stay_away("misfit");
    if (rank == 1) {
        MPI_Waitall(2, requests, statuses);
    } else {
        int class;
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
        MPI_Error_class(MPI_Recv(buffer, SHORT, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE), &class);
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
        REQUIRE(class == MPI_ERR_TRUNCATE, "error class %d", class);
        for (size_t at = SHORT; at < 2 * SIZE; at++) REQUIRE(!buffer[at], "byte %zu is past the receive", at);
        MPI_Recv(buffer, 1, every_other, 1, 1, WORLD, MPI_STATUS_IGNORE);
        for (size_t block = 0; block < SIZE / 1024; block++) memmove(buffer + block * 1024, buffer + block * 2048, 1024);
        check(buffer, SIZE, 1);
    }
    MPI_Type_free(&every_other);
    free(buffer);
}

/* The sender finalizes with its send unfinished, which needs async_mpi_finalize. The receive must not succeed. */
static void abandoned(void) {
    static char buffer[MIB];
    MPI_Request request;
    /* 5.0's launcher never answers a first question about a rank that has gone. */
    MPI_Barrier(WORLD);
    if (rank == 1) {
        MPI_Isend(buffer, MIB, MPI_BYTE, 0, TAG, WORLD, &request);
        MPI_Request_free(&request);
        exit(MPI_Finalize());
    }
    MPI_Probe(1, TAG, WORLD, MPI_STATUS_IGNORE);
    stay_away("abandoned");
    MPI_Recv(buffer, MIB, MPI_BYTE, 1, TAG, WORLD, MPI_STATUS_IGNORE);
    REQUIRE(0, "a message that was never sent has been received");
}

/* Reductions of 8 bytes for as long as 64 MiB travel. Prints how many, and the longest in milliseconds. */
static void passing(void) {
    enum { SIZE = 64 * MIB };
    char *buffer = allocate(SIZE);
    MPI_Request request;
    memset(buffer, 1, SIZE);
    if (rank == 0) fill(buffer, SIZE, 2);
    MPI_Barrier(WORLD);
    if (rank == 0) MPI_Isend(buffer, SIZE, MPI_BYTE, 1, TAG, WORLD, &request);
    else MPI_Irecv(buffer, SIZE, MPI_BYTE, 0, TAG, WORLD, &request);
    double longest = 0;
    int count = 0;
    for (int64_t done = 0; done < 2; count++) {
        int is_done;
        MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
        double began = now();
        MPI_Allreduce(&(int64_t){is_done}, &done, 1, MPI_INT64_T, MPI_SUM, WORLD);
        if (now() - began > longest) longest = now() - began;
    }
    check(buffer, SIZE, 2);
    if (rank == 0) printf("reductions %d\nlongest_ms %.2f\n", count, longest * 1e3);
    free(buffer);
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {
        {"posted", posted}, {"unexpected", unexpected}, {"huge", huge},
        {"misfit", misfit}, {"abandoned", abandoned},   {"passing", passing},
    };
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks == 2 && argc > 2, "needs two ranks, a folder and cases");
    folder = argv[1];
    run_cases(CASES, COUNT(CASES), argc - 1, argv + 1);
    return MPI_Finalize();
}
