/* flood send|isend SIZE COUNT: each other rank sends COUNT messages to rank 0, which at first only probes for another
 * tag. It prints how far its resident memory rose meanwhile, and then receives them all. */
#include "common.h"

enum { DATA, POSTED, NEVER };

static void send_all(int is_blocking, size_t size, int count) {
    char *message = allocate(size);
    MPI_Request *requests = allocate(count * sizeof *requests);
    fill(message, size, rank);
    for (int i = 0; i < count && !is_blocking; i++) MPI_Isend(message, size, MPI_BYTE, 0, DATA, WORLD, &requests[i]);
    MPI_Send(NULL, 0, MPI_BYTE, 0, POSTED, WORLD);
    for (int i = 0; i < count && is_blocking; i++) MPI_Send(message, size, MPI_BYTE, 0, DATA, WORLD);
    if (!is_blocking) MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    free(requests);
    free(message);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(argc == 4, "needs a way to send, a size and a count");
    size_t size = strtoull(argv[2], NULL, 10);
    int count = atoi(argv[3]), found;
    long before = memory_kib("VmRSS");
    MPI_Barrier(WORLD);
    if (rank != 0) {
        send_all(!strcmp(argv[1], "send"), size, count);
        return MPI_Finalize();
    }
    for (int peer = 1; peer < ranks; peer++) MPI_Recv(NULL, 0, MPI_BYTE, peer, POSTED, WORLD, MPI_STATUS_IGNORE);
    for (double began = now(); now() - began < 0.5;) MPI_Iprobe(MPI_ANY_SOURCE, NEVER, WORLD, &found, MPI_STATUS_IGNORE);
    printf("growth_kib %ld\n", memory_kib("VmHWM") - before);
    for (int i = 0; i < count; i++)
        for (int peer = 1; peer < ranks; peer++) receive_pattern(size, peer, peer, DATA, WORLD);
    printf("received %d\n", count * (ranks - 1));
    return MPI_Finalize();
}
