/* alltoall SIZE ROUNDS: times that many calls of MPI_Alltoall, the first included. Checks the last one's payloads. */
#include "common.h"

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(argc == 3, "needs a size and a number of rounds");
    int size = atoi(argv[1]), rounds = atoi(argv[2]);
    char *out = allocate((size_t)size * ranks), *in = allocate((size_t)size * ranks);
    for (int peer = 0; peer < ranks; peer++) fill(out + (size_t)peer * size, size, seed_of(rank, peer, 0));
    MPI_Barrier(WORLD);
    double began = now();
    for (int round = 0; round < rounds; round++) MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, WORLD);
    MPI_Barrier(WORLD);
    if (rank == 0) printf("seconds %.3f\n", now() - began);
    MPI_Barrier(WORLD);
    for (int peer = 0; peer < ranks; peer++) check(in + (size_t)peer * size, size, seed_of(peer, rank, 0));
    return MPI_Finalize();
}
