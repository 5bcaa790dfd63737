/* window_corners [threads] [CASE...]: uses of windows that some one-sided components get wrong. Each rank's target
 * is the next. With `threads` it asks for MPI_THREAD_MULTIPLE. */
#include "common.h"

static MPI_Win window;
static int next, previous;

static void create_window(void *memory, size_t size) {
    MPI_Win_create(memory, size, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
}

static void derived_fetch(void) {
    long word = 1000 + rank, addend = 7, fetched = -1;
    MPI_Datatype one_long;
    MPI_Type_contiguous(1, MPI_LONG, &one_long);
    MPI_Type_commit(&one_long);
    create_window(&word, sizeof word);
    MPI_Get_accumulate(&addend, 1, one_long, &fetched, 1, one_long, next, 0, 1, one_long, MPI_SUM, window);
    MPI_Win_fence(0, window);
    REQUIRE(fetched == 1000 + next && word == 1007 + rank, "fetched %ld, and the word is %ld", fetched, word);
    MPI_Win_free(&window);
    MPI_Type_free(&one_long);
}

/* Blocks of one to three numbers, with gaps at the target and in the result. */
static void strided_fetch(void) {
    enum { SPAN = 12 };
    static const int LENGTHS[] = {3, 1, 2}, PLACES[] = {0, 5, 9}, USED[] = {0, 1, 2, 5, 9, 10};
    long memory[SPAN], fetched[SPAN], addends[] = {7, 7, 7, 7, 7, 7};
    for (int i = 0; i < SPAN; i++) memory[i] = 100 * rank + i, fetched[i] = -1;
    MPI_Datatype blocks;
    MPI_Type_indexed(COUNT(LENGTHS), LENGTHS, PLACES, MPI_LONG, &blocks);
    MPI_Type_commit(&blocks);
    create_window(memory, sizeof memory);
    MPI_Get_accumulate(addends, COUNT(addends), MPI_LONG, fetched, 1, blocks, next, 0, 1, blocks, MPI_SUM, window);
    MPI_Win_fence(0, window);
    for (int i = 0, used = 0; i < SPAN; i++) {
        int is_used = used < (int)COUNT(USED) && USED[used] == i;
        used += is_used;
        REQUIRE(fetched[i] == (is_used ? 100 * next + i : -1), "fetched %ld at %d", fetched[i], i);
        REQUIRE(memory[i] == 100 * rank + i + 7 * is_used, "number %d is %ld", i, memory[i]);
    }
    MPI_Win_free(&window);
    MPI_Type_free(&blocks);
}

/* In each flavour of window over `comm`, every member puts a number to every member, itself included. A member's
 * displacements count in units of `unit_of` it. */
static void put_to_all(MPI_Comm comm, int (*unit_of)(int member), long stamp) {
    int member, members;
    MPI_Comm_rank(comm, &member);
    MPI_Comm_size(comm, &members);
    const size_t size = members * sizeof(long);
    for (int flavour = 0; flavour < 3; flavour++) {
        long *own = allocate(size), *memory = own, numbers[members];
        MPI_Aint base = 0, bases[members];
        if (flavour == 0) MPI_Win_allocate(size, unit_of(member), MPI_INFO_NULL, comm, &memory, &window);
        if (flavour == 1) MPI_Win_create(memory, size, unit_of(member), MPI_INFO_NULL, comm, &window);
        if (flavour == 2) {
            MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &window);
            MPI_Win_attach(window, memory, size);
            MPI_Get_address(memory, &base);
        }
        MPI_Allgather(&base, 1, MPI_AINT, bases, 1, MPI_AINT, comm);
        memset(memory, 0xff, size);
        MPI_Win_fence(0, window);
        for (int target = 0; target < members; target++) {
            MPI_Aint place = bases[target] + member * sizeof(long) / (base ? 1 : unit_of(target));
            numbers[target] = stamp + 100 * target + member;
            MPI_Put(&numbers[target], 1, MPI_LONG, target, place, 1, MPI_LONG, window);
        }
        MPI_Win_fence(0, window);
        for (int origin = 0; origin < members; origin++)
            REQUIRE(memory[origin] == stamp + 100 * member + origin, "flavour %d has %ld from member %d", flavour,
                    memory[origin], origin);
        if (base) MPI_Win_detach(window, memory);
        MPI_Win_free(&window);
        free(own);
    }
}

static int same_unit(int member) { return (void)member, sizeof(long); }
static int own_unit(int member) { return sizeof(long) >> member % 4; }

static void every_target(void) {
    MPI_Comm reversed;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    put_to_all(WORLD, same_unit, 0);
    put_to_all(reversed, same_unit, 0);
    MPI_Comm_free(&reversed);
}

/* Each kind of operation, by every rank on a number of its own at every rank. */
static void mixed_units(void) {
    put_to_all(WORLD, own_unit, 0);
    long *memory = allocate(ranks * sizeof *memory);
    MPI_Win_create(memory, ranks * sizeof *memory, own_unit(rank), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int target = 0; target < ranks; target++) {
        const MPI_Aint place = rank * sizeof(long) / own_unit(target);
        const long one = 1, six = 6, last = 100 + rank;
        long found[6];
        MPI_Request requests[4];
        MPI_Rput(&one, 1, MPI_LONG, target, place, 1, MPI_LONG, window, &requests[0]);
        MPI_Win_flush(target, window);
        MPI_Accumulate(&one, 1, MPI_LONG, target, place, 1, MPI_LONG, MPI_SUM, window);
        MPI_Raccumulate(&one, 1, MPI_LONG, target, place, 1, MPI_LONG, MPI_SUM, window, &requests[1]);
        MPI_Fetch_and_op(&one, &found[0], MPI_LONG, target, place, MPI_SUM, window);
        MPI_Get_accumulate(&one, 1, MPI_LONG, &found[1], 1, MPI_LONG, target, place, 1, MPI_LONG, MPI_SUM, window);
        MPI_Rget_accumulate(&one, 1, MPI_LONG, &found[2], 1, MPI_LONG, target, place, 1, MPI_LONG, MPI_SUM, window,
                            &requests[2]);
        MPI_Compare_and_swap(&last, &six, &found[3], MPI_LONG, target, place, window);
        MPI_Win_flush(target, window);
        MPI_Get(&found[4], 1, MPI_LONG, target, place, 1, MPI_LONG, window);
        MPI_Rget(&found[5], 1, MPI_LONG, target, place, 1, MPI_LONG, window, &requests[3]);
        MPI_Win_flush(target, window);
        for (size_t i = 0; i < COUNT(requests); i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        const long expected[] = {3, 4, 5, 6, last, last};
        for (size_t i = 0; i < COUNT(found); i++) REQUIRE(found[i] == expected[i], "step %zu found %ld", i, found[i]);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    for (int i = 0; i < ranks; i++) REQUIRE(memory[i] == 100 + i, "number %d is %ld", i, memory[i]);
    free(memory);
}

/* The even and the odd ranks make windows at the same time, over communicators that have the same context ID. */
static void twin_windows(void) {
    MPI_Comm half;
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    for (int round = 0; round < 8; round++) {
        MPI_Barrier(WORLD);
        put_to_all(half, same_unit, 10000 * (rank % 2));
    }
    MPI_Comm_free(&half);
}

/* As in a queue lock, swaps and compare-and-swaps meet on one word. Each number that goes in must come out once. */
static void swaps_and_compares(void) {
    enum { ROUNDS = 150 };
    MPI_Info one_word;
    MPI_Info_create(&one_word);
    MPI_Info_set(one_word, "acc_single_intrinsic", "true");
    for (int kind = 0; kind < 2; kind++) {
        int64_t *word = allocate(sizeof *word), balance = 0, found = 0;
        MPI_Win_create(word, sizeof *word, 1, kind ? one_word : MPI_INFO_NULL, WORLD, &window);
        MPI_Win_lock_all(0, window);
        for (int round = 1; round <= ROUNDS; round++) {
            const int64_t number = pattern(rank, round) >> 24, guess = found;
            if (rank % 2) MPI_Fetch_and_op(&number, &found, MPI_INT64_T, 0, 0, MPI_REPLACE, window);
            else MPI_Compare_and_swap(&number, &guess, &found, MPI_INT64_T, 0, 0, window);
            MPI_Win_flush(0, window);
            if (rank % 2 || found == guess) balance += number - found, found = number;
        }
        MPI_Win_unlock_all(window);
        MPI_Win_free(&window);
        balance -= *word;
        MPI_Allreduce(MPI_IN_PLACE, &balance, 1, MPI_INT64_T, MPI_SUM, WORLD);
        REQUIRE(balance == 0, "an update was lost");
        free(word);
    }
    MPI_Info_free(&one_word);
}

/* Accumulates from one origin to one word take effect in the order of their calls, with no flush between them. */
static void ordered_fetches(void) {
    enum { ROUNDS = 20, BURST = 12 };
    long word = 0, numbers[BURST], found[BURST];
    MPI_Request requests[BURST];
    MPI_Win_create(&word, sizeof word, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (long round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < BURST; i++) {
            numbers[i] = round * BURST + i + 1;
            MPI_Rget_accumulate(&numbers[i], 1, MPI_LONG, &found[i], 1, MPI_LONG, next, 0, 1, MPI_LONG, MPI_REPLACE,
                                window, &requests[i]);
        }
        for (int i = 0; i < BURST; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        for (int i = 0; i < BURST; i++) REQUIRE(found[i] == numbers[i] - 1, "%ld replaced %ld", numbers[i], found[i]);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

static void strided_accumulate(void) {
    enum { INTS = 40000 };
    static int memory[INTS], addends[INTS / 2];
    for (int i = 0; i < INTS / 2; i++) addends[i] = i + rank;
    MPI_Datatype every_other;
    MPI_Type_vector(INTS / 2, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    create_window(memory, sizeof memory);
    MPI_Accumulate(addends, INTS / 2, MPI_INT, next, 0, 1, every_other, MPI_SUM, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < INTS; i++) REQUIRE(memory[i] == (i % 2 ? 0 : i / 2 + previous), "int %d is %d", i, memory[i]);
    MPI_Win_free(&window);
    MPI_Type_free(&every_other);
}

/* Attaches `count` pages, each `stride` pages after the last, and has them written `span` pages at a time. */
static void write_attached_pages(int count, int stride, int span) {
    const size_t page = sysconf(_SC_PAGESIZE);
    char *memory = aligned_alloc(page, count * stride * page), *source = allocate(count * page);
    MPI_Aint base, bases[ranks];
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    for (int i = 0; i < count; i++) MPI_Win_attach(window, memory + i * stride * page, page);
    MPI_Get_address(memory, &base);
    MPI_Allgather(&base, 1, MPI_AINT, bases, 1, MPI_AINT, WORLD);
    MPI_Win_fence(0, window);
    for (int i = 0; i < count; i += span) {
        fill(source + i * page, span * page, seed_of(rank, next, i));
        MPI_Put(source + i * page, span * page, MPI_BYTE, next, bases[next] + i * stride * page, span * page,
                MPI_BYTE, window);
    }
    MPI_Win_fence(0, window);
    for (int i = 0; i < count; i += span) check(memory + i * stride * page, span * page, seed_of(previous, rank, i));
    for (int i = 0; i < count; i++) MPI_Win_detach(window, memory + i * stride * page);
    MPI_Win_free(&window);
    free(memory);
    free(source);
}

static void adjacent_regions(void) { write_attached_pages(2, 1, 2); }
static void many_attachments(void) { write_attached_pages(200, 2, 1); }

/* Every operation on the 64-bit word at `place`, which only this rank touches. */
static void use_word(int target, MPI_Aint place) {
    const int64_t first = 5, second = 40, one = 1;
    int64_t found[5];
    MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window);
    MPI_Put(&first, 1, MPI_INT64_T, target, place, 1, MPI_INT64_T, window);
    MPI_Win_flush(target, window);
    MPI_Compare_and_swap(&one, &second, &found[0], MPI_INT64_T, target, place, window);
    MPI_Compare_and_swap(&second, &first, &found[1], MPI_INT64_T, target, place, window);
    MPI_Win_flush(target, window);
    MPI_Fetch_and_op(&one, &found[2], MPI_INT64_T, target, place, MPI_SUM, window);
    MPI_Accumulate(&one, 1, MPI_INT64_T, target, place, 1, MPI_INT64_T, MPI_SUM, window);
    MPI_Win_flush(target, window);
    MPI_Get_accumulate(&first, 1, MPI_INT64_T, &found[3], 1, MPI_INT64_T, target, place, 1, MPI_INT64_T, MPI_PROD,
                       window);
    MPI_Win_flush(target, window);
    MPI_Get(&found[4], 1, MPI_INT64_T, target, place, 1, MPI_INT64_T, window);
    MPI_Win_unlock(target, window);
    const int64_t expected[] = {5, 5, 40, 42, 210};
    for (size_t i = 0; i < COUNT(found); i++)
        REQUIRE(found[i] == expected[i], "step %zu found %lld", i, (long long)found[i]);
}

/* In each flavour of window over `comm`, every rank uses a word of its own at every rank, itself included. */
static void use_words(MPI_Comm comm, int offset) {
    int member, members;
    MPI_Comm_rank(comm, &member);
    MPI_Comm_size(comm, &members);
    const size_t size = 8 * (members + 1);
    char *memory = allocate(size), *allocated;
    MPI_Info one_word;
    MPI_Info_create(&one_word);
    /* With this promise osc/rdma uses the network's atomics for more operations. */
    MPI_Info_set(one_word, "acc_single_intrinsic", "true");
    for (int kind = 0; kind < 6; kind++) {
        MPI_Aint base = 0, bases[members];
        MPI_Info info = kind < 3 ? MPI_INFO_NULL : one_word;
        if (kind % 3 == 0) MPI_Win_create(memory, size, 1, info, comm, &window);
        if (kind % 3 == 1) MPI_Win_allocate(size, 1, info, comm, &allocated, &window);
        if (kind % 3 == 2) {
            MPI_Win_create_dynamic(info, comm, &window);
            MPI_Win_attach(window, memory, size);
            MPI_Get_address(memory, &base);
        }
        MPI_Allgather(&base, 1, MPI_AINT, bases, 1, MPI_AINT, comm);
        for (int target = 0; target < members; target++) use_word(target, bases[target] + 8 * member + offset);
        MPI_Barrier(comm);
        if (base) MPI_Win_detach(window, memory);
        MPI_Win_free(&window);
    }
    MPI_Info_free(&one_word);
    free(memory);
}

static void one_process(void) { use_words(MPI_COMM_SELF, 0); }
static void unaligned(void) { use_words(WORLD, 3); }

static void one_host(void) {
    MPI_Comm host;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    use_words(host, 0);
    MPI_Comm_free(&host);
}

/* Most of Open MPI's components give a window their own name. */
static void print_name(void) {
    char name[MPI_MAX_OBJECT_NAME], *memory;
    int length;
    MPI_Win_allocate(8, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    MPI_Win_get_name(window, name, &length);
    if (rank == 0) printf("named: %.*s\n", (int)strcspn(name, " "), name);
    MPI_Win_free(&window);
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {
        {"derived_fetch", derived_fetch},
        {"strided_fetch", strided_fetch},
        {"every_target", every_target},
        {"mixed_units", mixed_units},
        {"twin_windows", twin_windows},
        {"swaps_and_compares", swaps_and_compares},
        {"ordered_fetches", ordered_fetches},
        {"strided_accumulate", strided_accumulate},
        {"adjacent_regions", adjacent_regions},
        {"many_attachments", many_attachments},
        {"one_process", one_process},
        {"one_host", one_host},
        {"unaligned", unaligned},
        {"name", print_name},
    };
    int has_threads = argc > 1 && !strcmp(argv[1], "threads");
    start(has_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    run_cases(CASES, COUNT(CASES), argc - has_threads, argv + has_threads);
    return MPI_Finalize();
}
