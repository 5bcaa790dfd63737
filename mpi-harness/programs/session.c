/* Rank 0 sends to rank 1 in an MPI session. MPI_Session_finalize waits for no peer, so the last messages
 * are still in flight when it is called. Needs Open MPI 5.0 or MPI 4. */
#include "common.h"

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
int main(void) {
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Comm_rank(comm, &rank);
    for (int i = 0; i < 30; i++) {
        size_t size = i == 0 ? 300000 : 1200;
        if (rank == 0) send_pattern(size, i, 1, 0, comm);
        else receive_pattern(size, i, 0, 0, comm);
    }
    MPI_Group_free(&group);
    MPI_Comm_free(&comm);
    if (rank == 1) printf("received 30\n");
    return MPI_Session_finalize(&session);
}
#else
int main(void) {
    fputs("this MPI has no sessions\n", stderr);
    return 1;
}
#endif
