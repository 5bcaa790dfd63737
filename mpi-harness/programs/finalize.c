/* Ranks that finalize with messages on their way. Any rank past the second only finalizes.
 *
 *   finalize late SECONDS SIZE COUNT   0 sends and finalizes; 1 works for that long, and then receives
 *   finalize freed SECONDS SIZE COUNT  likewise, but 0 frees the request of each MPI_Isend
 *   finalize leaked SECONDS SIZE COUNT as `late`, with a window that is never freed
 *   finalize unreceived SIZE COUNT     both send in that way, and neither receives
 *   finalize gone SIZE COUNT           0 sends to a rank 1 that has finalized
 *   finalize outage FOLDER SECONDS     0 makes the file `ready`, awaits `go`, sends five messages, polls for that long
 *                                      and finalizes */
#include "common.h"

static MPI_Comm comm = WORLD;

static void send_all(int is_freed, size_t size, int count) {
    for (int i = 0; i < count; i++) {
        if (is_freed) {
            MPI_Request request;
            void *message = allocate(size);
            fill(message, size, i);
            MPI_Isend(message, size, MPI_BYTE, !rank, 0, comm, &request);
            MPI_Request_free(&request);
        } else {
            send_pattern(size, i, !rank, 0, comm);
        }
    }
}

static void receive_all(double after, size_t size, int count) {
    usleep(after * 1e6);
    for (int i = 0; i < count; i++) receive_pattern(size, i, 0, 0, WORLD);
    printf("received %d\n", count);
}

static void send_in_outage(const char *folder, double seconds) {
    char path[4096];
    int found;
    snprintf(path, sizeof path, "%s/ready", folder);
    create_file(path);
    snprintf(path, sizeof path, "%s/go", folder);
    await_file(path);
    send_all(0, 100, 5);
    for (double end = now() + seconds; now() < end; usleep(1000))
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks >= 2 && argc >= 4, "needs two ranks, a mode and its arguments");
    const char *mode = argv[1];
    size_t size = atol(argv[argc - 2]);
    int count = atoi(argv[argc - 1]);
    if (rank < 2) MPI_Sendrecv(NULL, 0, MPI_BYTE, !rank, 1, NULL, 0, MPI_BYTE, !rank, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    if (!strcmp(mode, "leaked")) {
        MPI_Win window;
        MPI_Win_create(allocate(64), 64, 1, MPI_INFO_NULL, WORLD, &window);
    }
    if (!strcmp(mode, "late") || !strcmp(mode, "leaked") || !strcmp(mode, "freed")) {
        if (rank == 0) send_all(!strcmp(mode, "freed"), size, count);
        if (rank == 1) receive_all(atof(argv[2]), size, count);
    } else if (!strcmp(mode, "unreceived")) {
        /* MPICH looks for unmatched messages when it frees a communicator, so this one is never freed. */
        MPI_Comm_dup(WORLD, &comm);
        if (rank < 2) send_all(1, size, count);
    } else if (!strcmp(mode, "gone")) {
        if (rank == 0) usleep(300000), send_all(0, size, count);
    } else if (!strcmp(mode, "outage")) {
        if (rank == 0) send_in_outage(argv[2], atof(argv[3]));
        if (rank == 1) receive_all(0, 100, 5);
    } else {
        REQUIRE(0, "unknown mode");
    }
    return MPI_Finalize();
}
