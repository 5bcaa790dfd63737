/* incast SIZE: every other rank sends rank 0 one checked message of that size, all at once. Prints the
 * goodput, and the first sender's finishing time over the last one's: near 1 when the link is shared fairly. */
#include "common.h"

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks > 1 && argc == 2, "needs two ranks or more, and a size");
    size_t size = strtoull(argv[1], NULL, 10);
    int senders = ranks - 1;
    if (rank != 0) {
        char *message = allocate(size);
        fill(message, size, rank);
        MPI_Barrier(WORLD);
        MPI_Send(message, size, MPI_BYTE, 0, 0, WORLD);
        return MPI_Finalize();
    }
    char *messages = memset(allocate(senders * size), 1, senders * size);
    MPI_Request requests[senders];
    MPI_Barrier(WORLD);
    double began = now(), first = 0, last = 0;
    for (int i = 0; i < senders; i++) MPI_Irecv(messages + i * size, size, MPI_BYTE, i + 1, 0, WORLD, &requests[i]);
    for (int done = 0, which; done < senders; done++) {
        MPI_Waitany(senders, requests, &which, MPI_STATUS_IGNORE);
        last = now() - began;
        if (done == 0) first = last;
    }
    for (int i = 0; i < senders; i++) check(messages + i * size, size, i + 1);
    printf("senders %d\nmb_per_s %.1f\nfairness %.2f\n", senders, senders * size / last / 1e6, first / last);
    return MPI_Finalize();
}
