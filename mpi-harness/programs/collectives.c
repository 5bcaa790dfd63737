/* collectives [CASE...]: each collective at sizes that select different algorithms, on any number of ranks. */
#include "common.h"

static const size_t SIZES[] = {8, 1504, 24000, 300000};
enum { LARGEST = 300000 };

static char *out, *in;

static void fill_for_each_rank(size_t size) {
    for (int to = 0; to < ranks; to++) fill(out + to * size, size, seed_of(rank, to, size));
}

static void check_from_each_rank(size_t size, int to) {
    for (int from = 0; from < ranks; from++) check(in + from * size, size, seed_of(from, to, size));
}

static void bcast(void) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        int root = i % ranks;
        if (rank == root) fill(in, SIZES[i], i);
        MPI_Bcast(in, SIZES[i], MPI_BYTE, root, WORLD);
        check(in, SIZES[i], i);
    }
}

static void check_sums(size_t words, size_t first_word, int contributors, size_t size) {
    for (size_t word = 0; word < words; word++) {
        uint64_t sum = 0;
        for (int from = 0; from < contributors; from++) sum ^= pattern(seed_of(from, 0, size), first_word + word);
        REQUIRE(((uint64_t *)in)[word] == sum, "wrong result in word %zu of %zu", word, words);
    }
    memset(in, 0, words * 8);
}

static void reductions(void) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        size_t size = SIZES[i], words = size / 8;
        int root = i % ranks;
        fill(out, size * ranks, seed_of(rank, 0, size));
        MPI_Allreduce(out, in, words, MPI_UINT64_T, MPI_BXOR, WORLD);
        check_sums(words, 0, ranks, size);
        MPI_Reduce(out, in, words, MPI_UINT64_T, MPI_BXOR, root, WORLD);
        if (rank == root) check_sums(words, 0, ranks, size);
        MPI_Scan(out, in, words, MPI_UINT64_T, MPI_BXOR, WORLD);
        check_sums(words, 0, rank + 1, size);
        MPI_Reduce_scatter_block(out, in, words, MPI_UINT64_T, MPI_BXOR, WORLD);
        check_sums(words, rank * words, ranks, size);
    }
}

static void gathers(void) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        size_t size = SIZES[i];
        int root = i % ranks;
        fill_for_each_rank(size);
        MPI_Gather(out + root * size, size, MPI_BYTE, in, size, MPI_BYTE, root, WORLD);
        if (rank == root) check_from_each_rank(size, root);
        MPI_Scatter(out, size, MPI_BYTE, in, size, MPI_BYTE, root, WORLD);
        check(in, size, seed_of(root, rank, size));
        MPI_Allgather(out, size, MPI_BYTE, in, size, MPI_BYTE, WORLD);
        check_from_each_rank(size, 0);
    }
}

static void alltoall(void) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        fill_for_each_rank(SIZES[i]);
        MPI_Alltoall(out, SIZES[i], MPI_BYTE, in, SIZES[i], MPI_BYTE, WORLD);
        check_from_each_rank(SIZES[i], rank);
    }
}

/* Two collectives in flight at once, on a communicator whose ranks run backwards. */
static void nonblocking(void) {
    MPI_Comm reversed;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    char *broadcast = allocate(LARGEST);
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        MPI_Request requests[2];
        MPI_Status statuses[2];
        fill_for_each_rank(SIZES[i]);
        if (rank == ranks - 1) fill(broadcast, SIZES[i], i);
        MPI_Ialltoall(out, SIZES[i], MPI_BYTE, in, SIZES[i], MPI_BYTE, WORLD, &requests[0]);
        MPI_Ibcast(broadcast, SIZES[i], MPI_BYTE, 0, reversed, &requests[1]);
        MPI_Waitall(2, requests, statuses);
        check_from_each_rank(SIZES[i], rank);
        check(broadcast, SIZES[i], i);
    }
    free(broadcast);
    MPI_Comm_free(&reversed);
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {
        {"bcast", bcast},       {"reductions", reductions},   {"gathers", gathers},
        {"alltoall", alltoall}, {"nonblocking", nonblocking},
    };
    start(MPI_THREAD_SINGLE);
    out = allocate((size_t)LARGEST * ranks);
    in = allocate((size_t)LARGEST * ranks);
    run_cases(CASES, COUNT(CASES), argc, argv);
    return MPI_Finalize();
}
