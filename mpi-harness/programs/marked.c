/* marked messages|windows TEXT: every rank passes data to the next that is TEXT over and over, for a capture to seek.
 * Rank 0 prints the bytes that each rank has passed. */
#include "common.h"

static const size_t SIZES[] = {64, 1000, 20000, 1 << 20};
enum { LARGEST = 1 << 20, ROUNDS = 3 };

static char *text, *in;
static int next, previous;

static void check_and_wipe(size_t size) {
    REQUIRE(!memcmp(in, text, size), "wrong payload in %zu bytes", size);
    memset(in, 0, size);
}

static size_t pass_messages(size_t size) {
    MPI_Sendrecv(text, size, MPI_BYTE, next, 0, in, size, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
    check_and_wipe(size);
    return size;
}

/* A put to the next rank, a get of the same bytes, and an accumulate onto zeros. */
static size_t pass_through(MPI_Win window, size_t size) {
    char *fetched = allocate(size);
    MPI_Win_fence(0, window);
    MPI_Put(text, size, MPI_BYTE, next, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    MPI_Get(fetched, size, MPI_BYTE, next, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    REQUIRE(!memcmp(fetched, text, size), "wrong payload in a get of %zu bytes", size);
    check_and_wipe(size);
    MPI_Win_fence(0, window);
    MPI_Accumulate(text, 8, MPI_UINT64_T, next, 0, 8, MPI_UINT64_T, MPI_BOR, window);
    MPI_Win_fence(0, window);
    check_and_wipe(64);
    free(fetched);
    return 2 * size;
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(argc == 3 && *argv[2], "needs `messages` or `windows`, and a text");
    text = allocate(LARGEST), in = allocate(LARGEST);
    for (size_t at = 0, length = strlen(argv[2]); at < LARGEST; at++) text[at] = argv[2][at % length];
    next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    MPI_Win window = MPI_WIN_NULL;
    if (!strcmp(argv[1], "windows")) MPI_Win_create(in, LARGEST, 1, MPI_INFO_NULL, WORLD, &window);
    size_t passed = 0;
    for (size_t step = 0; step < ROUNDS * COUNT(SIZES); step++) {
        size_t size = SIZES[step % COUNT(SIZES)];
        passed += window == MPI_WIN_NULL ? pass_messages(size) : pass_through(window, size);
    }
    if (window != MPI_WIN_NULL) MPI_Win_free(&window);
    if (rank == 0) printf("bytes %zu\n", passed);
    return MPI_Finalize();
}
