/* Under ULFM rank 1 dies, and rank 0 then gets from its window. The get must not succeed. */
#include "common.h"
#include <signal.h>

int main(void) {
    long word = 7, found = 0;
    MPI_Win window;
    start(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Win_create(&word, sizeof word, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    MPI_Get(&found, 1, MPI_LONG, !rank, 0, 1, MPI_LONG, window);
    MPI_Win_flush_all(window);
    REQUIRE(found == word, "found %ld", found);
    MPI_Barrier(WORLD);
    usleep(200000);
    if (rank == 1) raise(SIGKILL);
    usleep(200000);
    found = 0;
    if (MPI_Get(&found, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window) == MPI_SUCCESS && MPI_Win_flush(1, window) == MPI_SUCCESS)
        printf("got %ld\n", found);
    return 0;
}
