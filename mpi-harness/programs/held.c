/* A process is stopped, as by a debugger, with nothing in flight. The hosts must share process ids, as a testbed's do.
 *
 *   held rank SECONDS    rank 0 stops rank 1 for that long, and then the two go on
 *   held child SECONDS   a child of rank 0 disconnects, and stops for that long */
#include "common.h"
#include <signal.h>

static void exchange(int is_first, int other, MPI_Comm comm, int round) {
    for (int turn = 0; turn < 2; turn++) {
        if (is_first != turn) send_pattern(100000, 2 * round + turn, other, 0, comm);
        else receive_pattern(100000, 2 * round + turn, other, 0, comm);
    }
}

static void poll_for(double seconds) {
    int found;
    for (double end = now() + seconds; now() < end; usleep(1000))
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, MPI_STATUS_IGNORE);
}

static void hold(int process, double seconds) {
    /* For the last acknowledgements. */
    poll_for(0.3);
    REQUIRE(!kill(process, SIGSTOP), "cannot stop process %d", process);
    poll_for(seconds);
    REQUIRE(!kill(process, SIGCONT), "cannot continue process %d", process);
}

/* Stops so soon that its last acknowledgement may not have left. */
static void be_child(MPI_Comm parent) {
    int process = getpid();
    MPI_Send(&process, 1, MPI_INT, 0, 0, parent);
    exchange(0, 0, parent, 0);
    MPI_Comm_disconnect(&parent);
    raise(SIGSTOP);
}

static int spawn_and_disconnect(char *program) {
    int process;
    MPI_Comm child;
    MPI_Comm_spawn(program, MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &child, MPI_ERRCODES_IGNORE);
    MPI_Recv(&process, 1, MPI_INT, 0, 0, child, MPI_STATUS_IGNORE);
    exchange(1, 0, child, 0);
    MPI_Comm_disconnect(&child);
    return process;
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm parent;
    MPI_Comm_get_parent(&parent);
    if (parent != MPI_COMM_NULL) {
        be_child(parent);
        return MPI_Finalize();
    }
    REQUIRE(ranks == 2 && argc == 3, "needs two ranks, a mode and a time");
    int process = getpid();
    MPI_Bcast(&process, 1, MPI_INT, 1, WORLD);
    exchange(rank == 0, !rank, WORLD, 0);
    if (rank == 0) hold(strcmp(argv[1], "child") ? process : spawn_and_disconnect(argv[0]), atof(argv[2]));
    exchange(rank == 0, !rank, WORLD, 1);
    if (rank == 0) printf("passed held\n");
    return MPI_Finalize();
}
