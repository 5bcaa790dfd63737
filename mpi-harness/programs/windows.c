/* windows [CASE...]: one-sided operations under each kind of synchronization, between all ranks. */
#include "common.h"

static const size_t SIZES[] = {1, 8, 1500, 20000, 300000};
enum { SLOT = 300000, ROUNDS = 25 };

/* A window holds one slot for each origin. */
static char *memory, *local;
static MPI_Win window;

static void create_window(void) {
    memory = allocate((size_t)SLOT * ranks);
    MPI_Win_create(memory, (MPI_Aint)SLOT * ranks, 1, MPI_INFO_NULL, WORLD, &window);
}

static void free_window(void) {
    MPI_Win_free(&window);
    free(memory);
}

static void put_to(int target, size_t size, MPI_Aint base) {
    fill(local + target * SLOT, size, seed_of(rank, target, size));
    MPI_Put(local + target * SLOT, size, MPI_BYTE, target, base + rank * SLOT, size, MPI_BYTE, window);
}

/* Reads back what put_to wrote there. */
static void get_from(int target, size_t size, MPI_Aint base) {
    memset(local + target * SLOT, 0, size);
    MPI_Get(local + target * SLOT, size, MPI_BYTE, target, base + rank * SLOT, size, MPI_BYTE, window);
}

static void check_got(int target, size_t size) { check(local + target * SLOT, size, seed_of(rank, target, size)); }

/* Sizes only grow, so the byte after a put must still be zero. */
static void check_put(int origin, size_t size) {
    check(memory + origin * SLOT, size, seed_of(origin, rank, size));
    REQUIRE(size == SLOT || memory[origin * SLOT + size] == 0, "a put of %zu bytes wrote past its end", size);
}

/* Makes what all origins wrote in passive epochs readable at the target, until end_reading. */
static void begin_reading(void) {
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
}

static void end_reading(void) {
    MPI_Win_unlock(rank, window);
    MPI_Barrier(WORLD);
}

static void check_passive_puts(size_t size) {
    begin_reading();
    for (int origin = 0; origin < ranks; origin++) check_put(origin, size);
    end_reading();
}

static void fence(void) {
    create_window();
    MPI_Win_fence(0, window);
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        for (int peer = 0; peer < ranks; peer++) put_to(peer, SIZES[i], 0);
        MPI_Win_fence(0, window);
        for (int peer = 0; peer < ranks; peer++) check_put(peer, SIZES[i]);
        for (int peer = 0; peer < ranks; peer++) get_from(peer, SIZES[i], 0);
        MPI_Win_fence(0, window);
        for (int peer = 0; peer < ranks; peer++) check_got(peer, SIZES[i]);
    }
    free_window();
}

static void post_start(void) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    MPI_Group all, origins, targets;
    MPI_Comm_group(WORLD, &all);
    MPI_Group_incl(all, 1, &previous, &origins);
    MPI_Group_incl(all, 1, &next, &targets);
    create_window();
    for (size_t i = 0; i < 2 * COUNT(SIZES); i++) {
        size_t size = SIZES[i / 2];
        MPI_Win_post(origins, 0, window);
        MPI_Win_start(targets, 0, window);
        (i % 2 ? get_from : put_to)(next, size, 0);
        MPI_Win_complete(window);
        MPI_Win_wait(window);
        check_put(previous, size);
        check_got(next, size);
    }
    free_window();
    MPI_Group_free(&all);
    MPI_Group_free(&origins);
    MPI_Group_free(&targets);
}

/* A plain read, add and write of one counter loses counts unless the lock really excludes. */
static void lock(void) {
    create_window();
    for (int round = 0; round < ROUNDS; round++) {
        int64_t count;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&count, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, window);
        MPI_Win_flush(0, window);
        count++;
        MPI_Put(&count, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, window);
        MPI_Win_unlock(0, window);
    }
    begin_reading();
    REQUIRE(rank != 0 || *(int64_t *)memory == ROUNDS * ranks, "the counter is %lld", (long long)*(int64_t *)memory);
    end_reading();
    free_window();
}

static void put_and_get_under_lock_all(const MPI_Aint *bases) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        MPI_Win_lock_all(0, window);
        for (int peer = 0; peer < ranks; peer++) put_to(peer, SIZES[i], bases ? bases[peer] : 0);
        MPI_Win_flush_all(window);
        for (int peer = 0; peer < ranks; peer++) get_from(peer, SIZES[i], bases ? bases[peer] : 0);
        MPI_Win_unlock_all(window);
        for (int peer = 0; peer < ranks; peer++) check_got(peer, SIZES[i]);
        check_passive_puts(SIZES[i]);
    }
}

static void lock_all(void) {
    create_window();
    put_and_get_under_lock_all(NULL);
    free_window();
}

static void allocated(void) {
    MPI_Win_allocate((MPI_Aint)SLOT * ranks, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    begin_reading();
    memset(memory, 0, (size_t)SLOT * ranks);
    end_reading();
    put_and_get_under_lock_all(NULL);
    MPI_Win_free(&window);
}

static void dynamic(void) {
    MPI_Aint base, bases[ranks];
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    for (int attachment = 0; attachment < 2; attachment++) {
        memory = allocate((size_t)SLOT * ranks);
        MPI_Win_attach(window, memory, (MPI_Aint)SLOT * ranks);
        MPI_Get_address(memory, &base);
        MPI_Allgather(&base, 1, MPI_AINT, bases, 1, MPI_AINT, WORLD);
        put_and_get_under_lock_all(bases);
        MPI_Win_detach(window, memory);
        free(memory);
    }
    MPI_Win_free(&window);
}

/* An addition that is lost, or applied twice, changes the sum. */
static void accumulate(void) {
    enum { WORDS = 3000, REPEATS = 5 };
    create_window();
    fill(local, WORDS * 8, rank);
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < REPEATS * ranks; i++)
        MPI_Accumulate(local, WORDS, MPI_UINT64_T, i % ranks, 0, WORDS, MPI_UINT64_T, MPI_SUM, window);
    MPI_Win_unlock_all(window);
    begin_reading();
    for (int word = 0; word < WORDS; word++) {
        uint64_t sum = 0;
        for (int origin = 0; origin < ranks; origin++) sum += REPEATS * pattern(origin, word);
        REQUIRE(((uint64_t *)memory)[word] == sum, "wrong sum in word %d", word);
    }
    end_reading();
    free_window();
}

static int64_t draw_by_adding(void) {
    int64_t one = 1, ticket;
    MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, 0, MPI_SUM, window);
    MPI_Win_flush(0, window);
    return ticket;
}

static int64_t draw_by_swapping(void) {
    for (int64_t guess = 0, found;; guess = found) {
        int64_t next = guess + 1;
        MPI_Compare_and_swap(&next, &guess, &found, MPI_INT64_T, 0, 0, window);
        MPI_Win_flush(0, window);
        if (found == guess) return found;
    }
}

/* All ranks draw from one counter. Each ticket must go to exactly one of them. */
static void draw_tickets(int64_t (*draw)(void)) {
    int tickets = ROUNDS * ranks, *holders = allocate(tickets * sizeof *holders);
    create_window();
    MPI_Win_lock_all(0, window);
    for (int round = 0; round < ROUNDS; round++) {
        int64_t ticket = draw();
        REQUIRE(ticket >= 0 && ticket < tickets, "drew ticket %lld of %d", (long long)ticket, tickets);
        holders[ticket]++;
    }
    MPI_Win_unlock_all(window);
    MPI_Allreduce(MPI_IN_PLACE, holders, tickets, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; i < tickets; i++) REQUIRE(holders[i] == 1, "ticket %d was drawn %d times", i, holders[i]);
    free(holders);
    free_window();
}

static void fetch_add(void) { draw_tickets(draw_by_adding); }
static void compare_swap(void) { draw_tickets(draw_by_swapping); }

/* The last rank stays outside MPI through a whole epoch of rank 0's, which ends by writing a flag.
 * MPI does not promise this, so the case runs only when named. */
static void computing_target(void) {
    int target = ranks - 1;
    create_window();
    volatile char *flag = memory + target * SLOT;
    MPI_Barrier(WORLD);
    if (rank == 0) {
        usleep(50000);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window);
        put_to(target, SLOT, 0);
        MPI_Win_flush(target, window);
        get_from(target, SLOT, 0);
        MPI_Win_unlock(target, window);
        check_got(target, SLOT);
        MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window);
        MPI_Put("!", 1, MPI_BYTE, target, target * SLOT, 1, MPI_BYTE, window);
        MPI_Win_unlock(target, window);
    } else if (rank == target) {
        for (double began = now(); !*flag; usleep(200)) REQUIRE(now() - began < 30, "no progress outside MPI");
    }
    begin_reading();
    if (rank == target) check_put(0, SLOT);
    end_reading();
    free_window();
}

/* A lock of the user's own, laid out and used like the one on which some versions of osc/rdma deadlock.
 * Whatever works round that must leave this one's values alone. Runs only when named. */
static void own_lock(void) {
    const uint64_t unlocked = 0, exclusive = UINT64_C(1) << 63, steps[] = {1, UINT64_MAX};
    const int target = (rank + ranks / 2) % ranks;
    uint64_t found;
    create_window();
    MPI_Win_lock_all(0, window);
    MPI_Compare_and_swap(&exclusive, &unlocked, &found, MPI_UINT64_T, target, 0, window);
    MPI_Win_flush(target, window);
    MPI_Get(&found, 1, MPI_UINT64_T, target, 16, 1, MPI_UINT64_T, window);
    MPI_Win_flush(target, window);
    for (int i = 0; i < 10; i++) {
        MPI_Fetch_and_op(&steps[i % 2], &found, MPI_UINT64_T, target, 0, MPI_SUM, window);
        MPI_Win_flush(target, window);
        REQUIRE(found == exclusive + i % 2, "step %d fetched %#llx", i, (unsigned long long)found);
    }
    MPI_Win_unlock_all(window);
    free_window();
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {
        {"fence", fence},           {"post_start", post_start}, {"lock", lock},
        {"lock_all", lock_all},     {"allocated", allocated},   {"dynamic", dynamic},
        {"accumulate", accumulate}, {"fetch_add", fetch_add},   {"compare_swap", compare_swap},
        {"computing_target", computing_target}, {"own_lock", own_lock},
    };
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks > 1, "needs two ranks or more");
    local = allocate((size_t)SLOT * ranks);
    run_cases(CASES, COUNT(CASES) - (argc < 2 ? 2 : 0), argc, argv);
    return MPI_Finalize();
}
