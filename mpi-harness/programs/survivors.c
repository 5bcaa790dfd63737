/* survivors killed|stopped SECONDS: under ULFM, the last rank fails while the others send to it. They shrink, keep
 * talking for that long, and finalize. A stopped rank is noticed only by a transport. Needs Open MPI 5.0. */
#include "common.h"
#include <signal.h>

#if OMPI_MAJOR_VERSION >= 5
#include <mpi-ext.h>

/* Small messages are held to share packets, and large ones wait for room. */
static void send_until_refused(int victim, int size) {
    enum { BURST = 100 };
    int status = MPI_SUCCESS, class = MPI_SUCCESS;
    for (double began = now(); status == MPI_SUCCESS;) {
        REQUIRE(now() - began < 30, "sends to a failed rank go on succeeding");
        char *message = allocate(size);
        MPI_Request requests[BURST];
        for (int i = 0; i < BURST; i++) MPI_Isend(message, size, MPI_BYTE, victim, 0, WORLD, &requests[i]);
        for (int i = 0; i < BURST; i++) {
            int outcome = MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
            if (outcome != MPI_SUCCESS) status = outcome;
        }
        free(message);
    }
    MPI_Error_class(status, &class);
    REQUIRE(class == MPIX_ERR_PROC_FAILED, "a send failed with class %d", class);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(argc == 3 && ranks == 3, "needs three ranks, a way to fail and a time");
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    const int victim = ranks - 1;
    if (rank == victim) {
        for (int peer = 0; peer < victim; peer++) receive_pattern(1000, peer, peer, 0, WORLD);
        for (int peer = 0; peer < victim; peer++) send_pattern(1000, victim, peer, 0, WORLD);
        usleep(100000);
        raise(strcmp(argv[1], "killed") ? SIGSTOP : SIGKILL);
    }
    send_pattern(1000, rank, victim, 0, WORLD);
    receive_pattern(1000, victim, victim, 0, WORLD);
    usleep(100000);
    send_until_refused(victim, rank == 0 ? 60000 : 300);

    MPI_Comm rest;
    MPIX_Comm_shrink(WORLD, &rest);
    MPI_Comm_set_errhandler(rest, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_size(rest, &ranks);
    double began = now();
    for (int round = 0, more = 1; more; round++) {
        if (rank == 0) send_pattern(300000, round, 1, 0, rest);
        else receive_pattern(300000, round, 0, 0, rest);
        usleep(10000);
        more = now() - began < atof(argv[2]);
        MPI_Bcast(&more, 1, MPI_INT, 0, rest);
    }
    if (rank == 0) printf("survivors %d\n", ranks);
    began = now();
    MPI_Finalize();
    if (rank == 0) printf("finalize_s %.2f\n", now() - began);
    return 0;
}
#else
int main(void) {
    fputs("this MPI has no ULFM\n", stderr);
    return 1;
}
#endif
