/* abort STATUS: the last rank calls MPI_Abort, while the others wait for it. */
#include "common.h"

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(argc == 2, "needs a status");
    MPI_Barrier(WORLD);
    if (rank == ranks - 1) MPI_Abort(WORLD, atoi(argv[1]));
    MPI_Barrier(WORLD);
    return MPI_Finalize();
}
