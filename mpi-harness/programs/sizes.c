/* sizes SIZE...: one message of each size between two ranks, the direction turning after each, so that
 * it travels alone. Those of up to 8 KiB then go again in bursts, which share packets. */
#include "common.h"

enum { GUARD = 64, BURST = 96, BURST_LIMIT = 8192, BLOCK = 1 << 30 };

/* One element of this type is `size` bytes, which may be more than an int can count. */
static MPI_Datatype huge_type(size_t size) {
    MPI_Datatype block, whole;
    MPI_Type_contiguous(BLOCK, MPI_BYTE, &block);
    MPI_Type_create_struct(2, (int[]){size / BLOCK, size % BLOCK}, (MPI_Aint[]){0, size / BLOCK * BLOCK},
                           (MPI_Datatype[]){block, MPI_BYTE}, &whole);
    MPI_Type_commit(&whole);
    MPI_Type_free(&block);
    return whole;
}

static void alone(size_t size, int number) {
    MPI_Datatype type = size > BLOCK ? huge_type(size) : MPI_BYTE;
    int count = size > BLOCK ? 1 : (int)size, sender = number % 2;
    char *memory = allocate(size + 2 * GUARD), *message = memory + number % GUARD;
    if (rank == sender) {
        fill(message, size, number);
        MPI_Send(message, count, type, !rank, 0, WORLD);
        explicit_bzero(message, size);
    } else {
        MPI_Status status;
        MPI_Count arrived;
        fill(message + size, GUARD, ~number);
        MPI_Recv(message, count, type, !rank, 0, WORLD, &status);
        MPI_Get_elements_x(&status, type, &arrived);
        REQUIRE((size_t)arrived == size, "%lld bytes arrived, not %zu", (long long)arrived, size);
        check(message, size, number);
        check(message + size, GUARD, ~number);
    }
    if (size > BLOCK) MPI_Type_free(&type);
    free(memory);
}

static void burst(const size_t *sizes, int count, int first) {
    static char out[BURST][BURST_LIMIT], in[BURST][BURST_LIMIT];
    MPI_Request requests[2 * BURST];
    MPI_Status statuses[2 * BURST];
    for (int i = 0; i < count; i++) {
        fill(out[i], sizes[i], seed_of(rank, !rank, first + i));
        MPI_Irecv(in[i], BURST_LIMIT, MPI_BYTE, !rank, 1, WORLD, &requests[i]);
    }
    for (int i = 0; i < count; i++) MPI_Isend(out[i], sizes[i], MPI_BYTE, !rank, 1, WORLD, &requests[count + i]);
    MPI_Waitall(2 * count, requests, statuses);
    for (int i = 0; i < count; i++) {
        REQUIRE(received_size(&statuses[i]) == sizes[i], "the wrong size arrived for %zu", sizes[i]);
        check(in[i], sizes[i], seed_of(!rank, rank, first + i));
    }
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks == 2, "needs two ranks");
    size_t *small = NULL;
    int sizes = 0, smalls = 0;
    for (int arg = 1; arg < argc; arg++) {
        /* FIRST-LAST stands for each size between them. */
        char *end;
        size_t first = strtoull(argv[arg], &end, 10), last = *end == '-' ? strtoull(end + 1, NULL, 10) : first;
        for (size_t size = first; size <= last; size++) {
            alone(size, sizes++);
            if (size > BURST_LIMIT) continue;
            small = realloc(small, (smalls + 1) * sizeof *small);
            small[smalls++] = size;
        }
    }
    for (int at = 0; at < smalls; at += BURST) burst(small + at, smalls - at < BURST ? smalls - at : BURST, at);
    MPI_Barrier(WORLD);
    if (rank == 0) printf("sizes %d\n", sizes);
    free(small);
    return MPI_Finalize();
}
