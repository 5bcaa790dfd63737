/* shortage SPARE ROUNDS: all-to-alls in ranks whose limit leaves them only SPARE descriptors, and the eighth that a
 * transport should leave alone. Each must still be able to open a file after every round. */
#include "common.h"
#include <fcntl.h>
#include <sys/resource.h>

enum { SIZE = 100000 };

static int open_a_file(void) {
    int file = open("/dev/null", O_RDONLY);
    REQUIRE(file >= 0, "no descriptor is left for the application");
    close(file);
    return file;
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(argc == 3, "needs a number of descriptors and of rounds");
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = (open_a_file() + atoi(argv[1])) * 8 / 7;
    REQUIRE(!setrlimit(RLIMIT_NOFILE, &limit), "cannot lower the limit");
    char *out = allocate((size_t)SIZE * ranks), *in = allocate((size_t)SIZE * ranks);
    int rounds = atoi(argv[2]);
    for (int round = 0; round < rounds; round++) {
        for (int peer = 0; peer < ranks; peer++) fill(out + peer * SIZE, SIZE, seed_of(rank, peer, round));
        MPI_Alltoall(out, SIZE, MPI_BYTE, in, SIZE, MPI_BYTE, WORLD);
        for (int peer = 0; peer < ranks; peer++) check(in + peer * SIZE, SIZE, seed_of(peer, rank, round));
        open_a_file();
    }
    if (rank == 0) printf("rounds %d\n", rounds);
    return MPI_Finalize();
}
