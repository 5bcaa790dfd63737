/* latecomer FILE: rank 0 sends to rank 1, which prints `heard` and sends nothing until FILE appears. Then they trade
 * messages of several sizes. A test can so give the two ends different networks at their first sends. */
#include "common.h"

int main(int argc, char **argv) {
    static const size_t SIZES[] = {8, 20000, 100000, 4 << 20};
    start(MPI_THREAD_SINGLE);
    REQUIRE(argc == 2 && ranks == 2, "needs two ranks and a file");
    if (rank == 0) {
        send_pattern(8, 99, 1, 0, WORLD);
    } else {
        receive_pattern(8, 99, 0, 0, WORLD);
        printf("heard\n");
        await_file(argv[1]);
    }
    for (size_t i = 0; i < 2 * COUNT(SIZES); i++) {
        if (rank != (int)i % 2) send_pattern(SIZES[i / 2], i, !rank, 0, WORLD);
        else receive_pattern(SIZES[i / 2], i, !rank, 0, WORLD);
    }
    if (rank == 1) printf("sizes %zu\n", COUNT(SIZES));
    return MPI_Finalize();
}
