/* Eight threads a rank trade messages with their twins on the other rank, all at once. */
#include "common.h"
#include <pthread.h>

enum { THREADS = 8, ROUNDS = 60, LARGEST = 200000 };

static void *trade(void *number) {
    static const size_t SIZES[] = {0, 8, 300, 1500, 20000, LARGEST};
    int tag = (intptr_t)number;
    char *out = allocate(LARGEST);
    for (int round = 0; round < ROUNDS; round++) {
        size_t size = SIZES[(round + tag) % COUNT(SIZES)];
        MPI_Request request;
        fill(out, size, seed_of(rank, tag, round));
        MPI_Isend(out, size, MPI_BYTE, !rank, tag, WORLD, &request);
        receive_pattern(size, seed_of(!rank, tag, round), !rank, tag, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    free(out);
    return NULL;
}

int main(void) {
    start(MPI_THREAD_MULTIPLE);
    REQUIRE(ranks == 2, "needs two ranks");
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++) REQUIRE(!pthread_create(&threads[i], NULL, trade, (void *)i), "no thread");
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    MPI_Barrier(WORLD);
    if (rank == 0) printf("threads %d\n", THREADS);
    return MPI_Finalize();
}
