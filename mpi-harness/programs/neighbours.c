/* neighbours SECONDS: the latency between ranks 0 and 1, after each has talked to any other ranks, which then sleep.
 * Prints the median of half a round trip, in nanoseconds. */
#include "timing.h"

enum { BATCH = 1000, MOST_BATCHES = 1 << 14 };

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(argc == 2 && ranks >= 2, "needs the seconds, and two ranks or more");
    double seconds = atof(argv[1]);
    int sum, all[ranks], own[ranks];
    for (int other = 0; other < ranks; other++) own[other] = rank;
    MPI_Alltoall(own, 1, MPI_INT, all, 1, MPI_INT, WORLD);
    if (rank >= 2) usleep((seconds + 0.2) * 1e6);
    else pin();

    static double times[MOST_BATCHES];
    int count = 0;
    for (double end = MPI_Wtime() + seconds, more = rank < 2; more; count++) {
        double began = MPI_Wtime(), word = began < end && count + 1 < MOST_BATCHES;
        for (int round = 0; round < BATCH; round++) {
            if (rank == 0) MPI_Send(&word, 1, MPI_DOUBLE, 1, 0, WORLD);
            MPI_Recv(&more, 1, MPI_DOUBLE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
            if (rank == 1) MPI_Send(&more, 1, MPI_DOUBLE, 0, 0, WORLD);
        }
        REQUIRE(rank == 1 || more == word, "wrong payload");
        times[count] = (MPI_Wtime() - began) / BATCH / 2 * 1e9;
    }
    MPI_Allreduce(&all[ranks - 1], &sum, 1, MPI_INT, MPI_SUM, WORLD);
    REQUIRE(sum == ranks * (ranks - 1), "wrong payload");
    qsort(times, count, sizeof *times, ascending);
    if (rank == 0) printf("latency_ns %.1f\n", times[count / 2]);
    return MPI_Finalize();
}
