/* session [COUNT=1 [FILE]]: rank 0 sends to each other rank in that many MPI sessions, one after the other.
 * MPI_Session_finalize waits for no peer, so the last messages are still in flight when it is called. With FILE, rank 0
 * prints `waiting` and holds those back until it exists. Needs Open MPI 5.0 or MPI 4. */
#include "common.h"

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
enum { MESSAGES = 30 };

static void run_session(int number, const char *file) {
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    printf("opened %d\n", number);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &ranks);
    for (int i = 0; i < MESSAGES; i++) {
        size_t size = i == 0 ? 300000 : 1200;
        if (rank == 0 && i == 1 && file) {
            puts("waiting");
            await_file(file);
        }
        for (int to = 1; to < ranks && rank == 0; to++) send_pattern(size, number * MESSAGES + i, to, 0, comm);
        if (rank > 0) receive_pattern(size, number * MESSAGES + i, 0, 0, comm);
    }
    MPI_Group_free(&group);
    MPI_Comm_free(&comm);
    MPI_Session_finalize(&session);
}

int main(int argc, char **argv) {
    const int count = argc > 1 ? atoi(argv[1]) : 1;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int number = 0; number < count; number++) run_session(number, argc > 2 ? argv[2] : NULL);
    if (rank == 1) printf("received %d\n", count * MESSAGES);
    return 0;
}
#else
int main(void) {
    fputs("this MPI has no sessions\n", stderr);
    return 1;
}
#endif
