/* window_atomics [CASE...]: accumulates that a network may do itself, and so may get wrong. */
#include "common.h"

static MPI_Win window;

/* `step(old, operand)` is what `op` makes of a number. Each rank works on its own number at the next rank. */
#define CHECK_OP(type, datatype, op, step)                                                                   \
    for (size_t i = 0; i < COUNT(VALUES) * COUNT(VALUES); i++) {                                             \
        const type old = (type)VALUES[i / COUNT(VALUES)], operand = (type)VALUES[i % COUNT(VALUES)];         \
        const type once = step(old, operand), twice = step(once, operand);                                   \
        type found[3];                                                                                       \
        MPI_Fetch_and_op(&old, &found[0], datatype, next, 8, MPI_REPLACE, window);                           \
        MPI_Fetch_and_op(&operand, &found[1], datatype, next, 8, op, window);                                \
        MPI_Accumulate(&operand, 1, datatype, next, 8, 1, datatype, op, window);                             \
        MPI_Fetch_and_op(&old, &found[2], datatype, next, 8, MPI_NO_OP, window);                             \
        MPI_Win_flush(next, window);                                                                         \
        REQUIRE(found[1] == old && found[2] == twice, #op " on " #type " made %g of %g and %g",              \
                (double)found[2], (double)old, (double)operand);                                             \
    }

#define SUM(a, b) ((a) + (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define XOR(a, b) ((a) ^ (b))
#define BOTH(a, b) ((a) && (b))

#define CHECK_NUMBER(type, datatype)       \
    CHECK_OP(type, datatype, MPI_SUM, SUM) \
    CHECK_OP(type, datatype, MPI_MIN, MIN) \
    CHECK_OP(type, datatype, MPI_MAX, MAX)
#define CHECK_INTEGER(type, datatype)       \
    CHECK_NUMBER(type, datatype)            \
    CHECK_OP(type, datatype, MPI_BXOR, XOR) \
    CHECK_OP(type, datatype, MPI_LAND, BOTH)

static void operators(void) {
    static const int VALUES[] = {-7, 0, 5};
    const int next = (rank + 1) % ranks;
    unsigned char *memory = memset(allocate(24), 0xa5, 24);
    MPI_Win_create(memory, 24, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    CHECK_INTEGER(int16_t, MPI_INT16_T)
    CHECK_INTEGER(int32_t, MPI_INT32_T)
    CHECK_INTEGER(uint32_t, MPI_UINT32_T)
    CHECK_INTEGER(int64_t, MPI_INT64_T)
    CHECK_NUMBER(double, MPI_DOUBLE)
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    for (int i = 0; i < 8; i++) REQUIRE(memory[i] == 0xa5 && memory[16 + i] == 0xa5, "a neighbouring byte changed");
    free(memory);
}

/* All ranks add to rank 0's first number, by turns alone and as part of an array. The two may take different routes. */
static void short_and_long(void) {
    enum { ROUNDS = 40, LONG = 2000 };
    int32_t *memory = allocate(LONG * sizeof *memory), ones[LONG], found;
    for (int i = 0; i < LONG; i++) ones[i] = 1;
    MPI_Win_create(memory, LONG * sizeof *memory, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int round = 0; round < ROUNDS; round++) {
        if ((round + rank) % 2) MPI_Accumulate(ones, LONG, MPI_INT32_T, 0, 0, LONG, MPI_INT32_T, MPI_SUM, window);
        else MPI_Fetch_and_op(ones, &found, MPI_INT32_T, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    for (int i = 0; i < LONG && rank == 0; i++)
        REQUIRE(memory[i] == ranks * ROUNDS / (i ? 2 : 1), "number %d is %d", i, memory[i]);
    free(memory);
}

/* All ranks count on a 32-bit number of rank 0's, between two that must not change. */
static void narrow_swap(void) {
    enum { ROUNDS = 10 };
    int32_t *memory = memset(allocate(12), 0xff, 12);
    MPI_Win_create(memory, 12, 4, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int32_t won = 0, guess = -1, found; won < ROUNDS; guess = found) {
        const int32_t next = guess - 1;
        MPI_Compare_and_swap(&next, &guess, &found, MPI_INT32_T, 0, 1, window);
        MPI_Win_flush(0, window);
        won += found == guess;
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    REQUIRE(memory[1] == (rank ? -1 : -1 - ROUNDS * ranks), "the count is %d", memory[1]);
    REQUIRE(memory[0] == -1 && memory[2] == -1, "a neighbouring number changed");
    free(memory);
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {
        {"operators", operators},
        {"short_and_long", short_and_long},
        {"narrow_swap", narrow_swap},
    };
    start(MPI_THREAD_SINGLE);
    run_cases(CASES, COUNT(CASES), argc, argv);
    return MPI_Finalize();
}
