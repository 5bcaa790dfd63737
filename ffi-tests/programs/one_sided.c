/* Put, get and atomics. Bob is the target, and never calls seqlane_progress unless a case says so. */
#include "common.h"

#include <sys/mman.h>

enum { ALL_RIGHTS = SEQLANE_ALLOW_GET | SEQLANE_ALLOW_PUT | SEQLANE_ALLOW_ATOMIC };

static struct completion latest;

static int await(struct completion *completion) {
    REPEAT_UNTIL ((poll_node(alice), sched_yield()), completion->calls);
    return completion->status;
}

static int outcome(int status) {
    EQUAL(status, SEQLANE_PENDING);
    EQUAL(latest.calls, 0);
    await(&latest);
    latest.calls = 0;
    return latest.status;
}

#define RUN(operation, ...) \
    outcome(seqlane_##operation(alice->lane, alice->peer, __VA_ARGS__, note_completion, &latest))

static uint64_t expose(void *base, size_t length, unsigned rights) {
    uint64_t key;
    OK(seqlane_register(bob->lane, base, length, rights, &key));
    return key;
}

CASE(put_and_get_touch_exactly_their_bytes) {
    open_pair(NULL);
    const size_t sizes[] = {0, 1, 8, 1400, 1473, 64 * KIB + 1, 2 * MIB + 5}, offset = 13;
    for (size_t index = 0; index < COUNT(sizes); index++) {
        size_t length = sizes[index];
        uint8_t *region = calloc(1, offset + length + 1), *source = patterned(length, index);
        uint8_t *copy = calloc(1, length + 2);
        uint64_t key = expose(region, offset + length, ALL_RIGHTS);
        OK(RUN(put, key, offset, source, length));
        CHECK(holds(region + offset, length, index) && !region[offset - 1] && !region[offset + length]);
        OK(RUN(get, key, offset, copy + 1, length));
        CHECK(holds(copy + 1, length, index) && !copy[0] && !copy[length + 1]);
        OK(seqlane_deregister(bob->lane, key));
        free(region), free(source), free(copy);
    }
}

CASE(an_offer_is_read_ahead_within_the_limit_and_its_get_takes_that_over) {
    const size_t length = 2 * MIB + 5, lengths[] = {length, MIB + 1, 1, 0};
    open_pair(SETTINGS("read_ahead", "1536KiB"));
    uint8_t *source = patterned(length, 1);
    for (size_t index = 0; index < COUNT(lengths); index++) {
        uint64_t key, before = counter(alice, "bytes_received");
        OK(seqlane_offer(bob->lane, bob->peer, source, length, &key));
        REPEAT_UNTIL (usleep(5000), counter(alice, "bytes_received") - before >= 1536 * KIB);
        uint8_t *copy = calloc(1, length + 1);
        OK(RUN(get, key, 0, copy, lengths[index]));
        CHECK(holds(copy, lengths[index], 1) && !copy[lengths[index]]);
        EQUAL(counter(alice, "bytes_read_ahead"), (index + 1) * 1536 * KIB);
        OK(seqlane_deregister(bob->lane, key));
        free(copy);
    }
    uint64_t key;
    FAILS(seqlane_offer(bob->lane, 1, source, length, &key), SEQLANE_ERR_STALE, "peer");
    FAILS(seqlane_offer(bob->lane, bob->peer, NULL, length, &key), SEQLANE_ERR_ARGUMENT, "null");
    free(source);
}

CASE(atomics_return_the_earlier_value) {
    open_pair(NULL);
    static uint64_t words[3] = {1, 40, 3};
    uint64_t key = expose(words, sizeof words, SEQLANE_ALLOW_ATOMIC), old = 0;
    OK(RUN(fetch_add, key, 8, 2, &old));
    CHECK(old == 40 && words[1] == 42);
    OK(RUN(compare_swap, key, 8, 41, 7, &old));
    CHECK(old == 42 && words[1] == 42);
    OK(RUN(compare_swap, key, 8, 42, UINT64_MAX, NULL));
    OK(RUN(fetch_add, key, 8, 6, NULL));
    CHECK(words[0] == 1 && words[1] == 5 && words[2] == 3);
}

CASE(a_chain_of_operations_is_applied_once_each_and_in_order) {
    open_pair(NULL);
    enum { ROUNDS = 1000 };
    static uint64_t words[2], values[ROUNDS], totals[ROUNDS], swapped[ROUNDS];
    static struct completion done[ROUNDS][3];
    uint64_t key = expose(words, sizeof words, ALL_RIGHTS);
    seqlane_t *lane = alice->lane;
    for (size_t round = 0; round < ROUNDS; round++) {
        values[round] = 1000 + round;
        EQUAL(seqlane_fetch_add(lane, alice->peer, key, 0, 3, &totals[round], note_completion, &done[round][0]),
              SEQLANE_PENDING);
        EQUAL(seqlane_put(lane, alice->peer, key, 8, &values[round], 8, note_completion, &done[round][1]),
              SEQLANE_PENDING);
        EQUAL(seqlane_compare_swap(lane, alice->peer, key, 8, values[round], 0, &swapped[round], note_completion,
                                   &done[round][2]),
              SEQLANE_PENDING);
        /* Ends the batch, so that there are many packets to lose. */
        if (round % 4 == 0) poll_node(alice);
    }
    for (size_t round = 0; round < ROUNDS; round++) {
        for (size_t step = 0; step < 3; step++) OK(await(&done[round][step]));
        EQUAL(totals[round], 3 * round);
        EQUAL(swapped[round], values[round]);
    }
    CHECK(words[0] == 3 * ROUNDS && words[1] == 0);
}

CASE(atomics_are_atomic_for_the_targets_processor) {
    open_pair(NULL);
    static uint64_t word;
    static struct completion done[2000];
    uint64_t key = expose(&word, sizeof word, SEQLANE_ALLOW_ATOMIC), local = 0;
    for (size_t index = 0; index < COUNT(done); index++)
        EQUAL(seqlane_fetch_add(alice->lane, alice->peer, key, 0, 1ull << 40, NULL, note_completion, &done[index]),
              SEQLANE_PENDING);
    REPEAT_UNTIL (poll_node(alice), done[COUNT(done) - 1].calls) {
        for (int spin = 0; spin < 10000; spin++, local++) __atomic_fetch_add(&word, 1, __ATOMIC_SEQ_CST);
        sched_yield();
    }
    EQUAL(word, (COUNT(done) << 40) + local);
}

static uint8_t landing[200 * KIB];

static void check_landing(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    CHECK(holds(landing, sizeof landing, 5));
    receive_next(arg, peer, tag, data, length);
}

CASE(a_fragment_and_a_get_see_an_earlier_put) {
    open_pair(NULL);
    OK(seqlane_set_handler(bob->lane, TAG, check_landing, bob));
    uint64_t key = expose(landing, sizeof landing, ALL_RIGHTS);
    uint8_t *source = patterned(sizeof landing, 5), *copy = calloc(1, sizeof landing);
    static struct completion put;
    EQUAL(seqlane_put(alice->lane, alice->peer, key, 0, source, sizeof landing, note_completion, &put),
          SEQLANE_PENDING);
    OK(send_next(alice, 1, 0));
    EQUAL(seqlane_get(alice->lane, alice->peer, key, 0, copy, sizeof landing, note_completion, &latest),
          SEQLANE_PENDING);
    POLL_UNTIL(bob->received && put.calls && latest.calls);
    CHECK(put.status == SEQLANE_OK && latest.status == SEQLANE_OK && holds(copy, sizeof landing, 5));
    latest.calls = 0;
    free(source), free(copy);
}

/* The region is the middle of this, so that an overrun at either end shows. */
static _Alignas(8) uint8_t arena[3 * 4096];
#define REGION (arena + 4096)

static void is_refused(unsigned operations, uint64_t key, uint64_t offset, size_t length) {
    uint8_t *local = patterned(length, 2);
    uint64_t old = 99, present;
    fill(arena, sizeof arena, 1);
    memcpy(&present, REGION + offset % 4096, sizeof present);
    if (operations & SEQLANE_ALLOW_PUT) EQUAL(RUN(put, key, offset, local, length), SEQLANE_ERR_REFUSED);
    if (operations & SEQLANE_ALLOW_GET) EQUAL(RUN(get, key, offset, local, length), SEQLANE_ERR_REFUSED);
    if (operations & SEQLANE_ALLOW_ATOMIC) {
        EQUAL(RUN(fetch_add, key, offset, 1, &old), SEQLANE_ERR_REFUSED);
        EQUAL(RUN(compare_swap, key, offset, present, 1, &old), SEQLANE_ERR_REFUSED);
    }
    CHECK(holds(arena, sizeof arena, 1) && holds(local, length, 2) && old == 99);
    free(local);
}

CASE(a_wrong_or_deregistered_key_is_refused) {
    open_pair(NULL);
    uint64_t key = expose(REGION, 4096, ALL_RIGHTS), own;
    OK(seqlane_register(alice->lane, REGION, 4096, ALL_RIGHTS, &own));
    const uint64_t wrong[] = {0, key + 1, key ^ 1ull << 63, own, (uintptr_t)REGION};
    for (size_t index = 0; index < COUNT(wrong); index++) is_refused(ALL_RIGHTS, wrong[index], 0, 8);
    OK(RUN(fetch_add, key, 0, 1, NULL));
    OK(seqlane_deregister(bob->lane, key));
    EQUAL(seqlane_deregister(bob->lane, key), SEQLANE_ERR_STALE);
    CHECK(expose(REGION, 4096, ALL_RIGHTS) != key);
    is_refused(ALL_RIGHTS, key, 0, 8);
}

CASE(each_right_allows_only_its_operation) {
    open_pair(NULL);
    for (unsigned rights = 0; rights <= ALL_RIGHTS; rights++) {
        uint64_t key = expose(REGION, 4096, rights), word = 0;
        is_refused(ALL_RIGHTS & ~rights, key, 0, 8);
        if (rights & SEQLANE_ALLOW_PUT) OK(RUN(put, key, 0, &word, 8));
        if (rights & SEQLANE_ALLOW_GET) OK(RUN(get, key, 0, &word, 8));
        if (rights & SEQLANE_ALLOW_ATOMIC) OK(RUN(fetch_add, key, 0, 1, &word));
    }
}

CASE(bounds_and_alignment_are_checked) {
    open_pair(NULL);
    uint64_t key = expose(REGION, 4096, ALL_RIGHTS);
    const uint64_t offsets[] = {4089, 4096, 1ull << 32, 1ull << 63, -4096ull, -8ull, UINT64_MAX};
    for (size_t index = 0; index < COUNT(offsets); index++) is_refused(ALL_RIGHTS, key, offsets[index], 8);
    is_refused(SEQLANE_ALLOW_PUT | SEQLANE_ALLOW_GET, key, -8ull, 16);
    is_refused(SEQLANE_ALLOW_PUT | SEQLANE_ALLOW_GET, key, 0, 4097);
    is_refused(SEQLANE_ALLOW_PUT | SEQLANE_ALLOW_GET, key, 0, 300 * KIB);
    is_refused(SEQLANE_ALLOW_ATOMIC, key, 4, 8);
    is_refused(SEQLANE_ALLOW_ATOMIC, expose(REGION + 1, 64, ALL_RIGHTS), 0, 8);
    is_refused(ALL_RIGHTS, expose(REGION, 7, ALL_RIGHTS), 0, 8);
    is_refused(ALL_RIGHTS, expose(NULL, 0, ALL_RIGHTS), 0, 1);
    OK(RUN(fetch_add, key, 4088, 1, NULL));
}

CASE(keys_follow_no_pattern) {
    open_pair(NULL);
    int ones[64] = {0};
    uint64_t previous = expose(REGION, 8, ALL_RIGHTS);
    for (int count = 0; count < 1000; count++) {
        uint64_t key = expose(REGION, 8, ALL_RIGHTS);
        for (int bit = 0; bit < 64; bit++) ones[bit] += (key - previous) >> bit & 1;
        previous = key;
    }
    for (int bit = 0; bit < 64; bit++) CHECK(350 < ones[bit] && ones[bit] < 650);
}

/* The region is unmapped in mid-transfer, so any later touch is a crash. */
static void deregister_during(bool is_put) {
    const size_t length = 4 * MIB;
    uint8_t *region = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *local = calloc(1, length);
    fill(region, length, 3);
    uint64_t key = expose(region, length, ALL_RIGHTS);
    struct node *receiver = is_put ? bob : alice;
    uint64_t before = counter(receiver, "bytes_received");
    EQUAL(is_put ? seqlane_put(alice->lane, alice->peer, key, 0, local, length, note_completion, &latest)
                 : seqlane_get(alice->lane, alice->peer, key, 0, local, length, note_completion, &latest),
          SEQLANE_PENDING);
    POLL_UNTIL(counter(receiver, "bytes_received") > before + 10 * KIB);
    OK(seqlane_deregister(bob->lane, key));
    CHECK(mprotect(region, length, PROT_NONE) == 0);
    int status = await(&latest);
    latest.calls = 0;
    CHECK(status == SEQLANE_OK || status == SEQLANE_ERR_REFUSED);
    if (!is_put && status == SEQLANE_OK) CHECK(holds(local, length, 3));
    munmap(region, length);
    free(local);
}

CASE(deregistered_memory_is_never_touched_again) {
    open_pair(NULL);
    deregister_during(true);
    deregister_during(false);
    OK(send_next(alice, 100, 0));
    POLL_UNTIL(bob->received);
}
