/* A rank is stopped, as by a debugger, with nothing in flight. The hosts must share process ids, as a testbed's do.
 *
 *   held SECONDS   rank 0 stops rank 1 for that long, and then the two go on */
#include "common.h"
#include <signal.h>

static void exchange(int round) {
    for (int from = 0; from < 2; from++) {
        if (rank == from) send_pattern(100000, seed_of(from, !from, round), !rank, 0, WORLD);
        else receive_pattern(100000, seed_of(from, !from, round), from, 0, WORLD);
    }
}

static void poll_for(double seconds) {
    int found;
    for (double end = now() + seconds; now() < end; usleep(1000))
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks == 2 && argc == 2, "needs two ranks and a time");
    int held = getpid();
    MPI_Bcast(&held, 1, MPI_INT, 1, WORLD);
    exchange(0);
    if (rank == 0) {
        /* For the last acknowledgements. */
        poll_for(0.3);
        REQUIRE(!kill(held, SIGSTOP), "cannot stop rank 1");
        poll_for(atof(argv[1]));
        REQUIRE(!kill(held, SIGCONT), "cannot continue rank 1");
    }
    exchange(1);
    if (rank == 0) printf("passed held\n");
    return MPI_Finalize();
}
