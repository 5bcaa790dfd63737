/* What traffic costs in packets, allocations and memory, on a path without loss. */
#include "common.h"

#include <errno.h>
#include <malloc.h>
#include <stdatomic.h>

/* These replace the C library's for the whole process, libseqlane included. */
static atomic_long allocations;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

void *malloc(size_t size) {
    allocations++;
    return __libc_malloc(size);
}
void *calloc(size_t count, size_t size) {
    allocations++;
    return __libc_calloc(count, size);
}
void *realloc(void *old, size_t size) {
    allocations++;
    return __libc_realloc(old, size);
}

int posix_memalign(void **place, size_t alignment, size_t size) {
    allocations++;
    return (*place = __libc_memalign(alignment, size)) ? 0 : ENOMEM;
}

static uint8_t payload[MIB];

static void count(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    struct node *node = arg;
    CHECK(peer == node->peer && tag == TAG && memcmp(data, payload, length) == 0);
    node->received++;
}

static void count_completion(void *arg, int status) {
    OK(status);
    --*(int *)arg;
}

static void connect_counting_pair(void) {
    long before = allocations;
    connect_pair(NULL);
    COMPARE(allocations - before, >, 20);
    fill(payload, sizeof payload, 0);
    OK(seqlane_set_handler(alice->lane, TAG, count, alice));
    OK(seqlane_set_handler(bob->lane, TAG, count, bob));
}

static void pass(struct node *from, struct node *to, size_t length) {
    OK(seqlane_send(from->lane, from->peer, TAG, payload, length, 0));
    from->sent++;
    REPEAT_UNTIL (poll_node(to), to->received == from->sent);
}

static void ping_pong(size_t length) {
    for (int round = 0; round < 1000; round++) pass(alice, bob, length), pass(bob, alice, length);
}

static void stream(size_t length) {
    struct iovec part = {payload, length};
    for (size_t window = 0; window < (length < MIB ? 50 : 4); window++) {
        int pending = 0;
        for (int index = 0; index < 16; index++, alice->sent++)
            pending += seqlane_sendv(alice->lane, alice->peer, TAG, &part, 1, 0, count_completion, &pending);
        REPEAT_UNTIL ((poll_node(alice), poll_node(bob)), pending == 0 && bob->received == alice->sent);
    }
}

/* A pause of the process lets queues reach a new depth once, so it takes several quiet runs in a row. */
static void settles_to_no_allocations(void (*traffic)(size_t), size_t length) {
    long made = 0;
    for (int run = 0, quiet_runs = 0; quiet_runs < 3; run++) {
        if (run == 30) FAIL("traffic of %zu bytes still allocates: %ld times in a run", length, made);
        long before = allocations;
        traffic(length);
        quiet_runs = allocations == before ? quiet_runs + 1 : 0;
        if (allocations != before) made = allocations - before;
    }
}

CASE(a_steady_ping_pong_allocates_nothing) {
    connect_counting_pair();
    settles_to_no_allocations(ping_pong, 8);
    settles_to_no_allocations(ping_pong, 4 * KIB);
    settles_to_no_allocations(ping_pong, 64 * KIB);
}

CASE(a_steady_stream_allocates_nothing) {
    connect_counting_pair();
    settles_to_no_allocations(stream, 8);
    settles_to_no_allocations(stream, 4 * KIB);
    settles_to_no_allocations(stream, 64 * KIB);
}

CASE(a_steady_stream_of_large_fragments_allocates_nothing) {
    connect_counting_pair();
    settles_to_no_allocations(stream, MIB);
}

static uint64_t datagrams(const struct node *node) {
    return counter(node, "segments_sent") + counter(node, "acks_sent") + counter(node, "probes_sent");
}

CASE(a_ping_pong_sends_about_one_datagram_each_way) {
    connect_counting_pair();
    uint64_t pings = datagrams(alice), pongs = datagrams(bob);
    ping_pong(8);
    pings = datagrams(alice) - pings, pongs = datagrams(bob) - pongs;
    CHECK(pings >= 1000 && pongs >= 1000);
    COMPARE(pings, <, 1100);
    COMPARE(pongs, <, 1100);
}

/* The application polls for half of the time, and leaves the other half to the background thread. */
static uint64_t datagrams_while_idle(double seconds) {
    uint64_t before = datagrams(alice) + datagrams(bob);
    poll_for(seconds / 2);
    usleep(seconds / 2 * 1e6);
    return datagrams(alice) + datagrams(bob) - before;
}

CASE(an_idle_pair_sends_nothing_without_a_peer_timeout) {
    connect_pair(SETTINGS("peer_timeout", "0"));
    poll_for(0.1);
    EQUAL(datagrams_while_idle(1.5), 0);
}

/* One is due when a peer has been quiet for between 3/16 and 1/4 of peer_timeout: here 0.75 to 1 s. */
CASE(an_idle_pair_sends_only_keep_alives) {
    connect_pair(SETTINGS("peer_timeout", "4"));
    double start = now();
    poll_for(0.1);
    EQUAL(datagrams_while_idle(0.2), 0);
    uint64_t sent = datagrams_while_idle(3), rounds = (now() - start + 0.1) / 0.75;
    /* A round is a probe and its ACK, or two of each if the ends' probes cross. */
    COMPARE(sent, >=, 2 * 2);
    COMPARE(sent, <=, 4 * rounds);
    EQUAL(alice->ends + bob->ends, 0);
}

CASE(a_lone_fragment_leaves_at_once_and_more_shares_packets) {
    connect_pair(NULL);
    uint64_t before = counter(alice, "segments_sent");
    struct iovec part = {patterned(8, alice->sent++), 8};
    OK(seqlane_sendv(alice->lane, alice->peer, TAG, &part, 1, 0, note_completion, NULL));
    COMPARE(counter(alice, "segments_sent"), >, before);
    for (int index = 0; index < 1000; index++) OK(send_next(alice, 8, SEQLANE_MORE));
    POLL_UNTIL(bob->received == alice->sent);
    COMPARE(counter(alice, "segments_sent") - before, <, 100);
    free(part.iov_base);
}

static void reply(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    receive_next(arg, peer, tag, data, length);
    OK(send_next(bob, 8, 0));
}

CASE(a_reply_leaves_before_progress_returns) {
    connect_pair(NULL);
    OK(seqlane_set_handler(bob->lane, TAG, reply, bob));
    uint64_t before = counter(bob, "segments_sent");
    OK(send_next(alice, 8, 0));
    REPEAT_UNTIL (poll_node(bob), bob->received == 2);
    COMPARE(counter(bob, "segments_sent"), >, before);
}

CASE(at_once_sends_before_returning_or_not_at_all) {
    open_pair(NULL);
    EQUAL(send_next(alice, 8, SEQLANE_AT_ONCE), SEQLANE_ERR_AGAIN);
    OK(send_next(alice, 8, 0));
    POLL_UNTIL(bob->received == 1);
    poll_for(0.01);

    uint64_t before = counter(alice, "segments_sent");
    OK(send_next(alice, 8, SEQLANE_AT_ONCE));
    COMPARE(counter(alice, "segments_sent"), >, before);
    poll_for(0.01);
    EQUAL(send_next(alice, 64001, SEQLANE_AT_ONCE), SEQLANE_ERR_AGAIN);

    int refusals = 0;
    for (int index = 0; index < 1000; index++) {
        fill(payload, 8, alice->sent);
        int status =
            seqlane_sendv(alice->lane, alice->peer, TAG, &(struct iovec){payload, 8}, 1, SEQLANE_AT_ONCE, NULL, NULL);
        CHECK(status == SEQLANE_OK || status == SEQLANE_ERR_AGAIN);
        alice->sent += status == SEQLANE_OK;
        refusals += status == SEQLANE_ERR_AGAIN;
    }
    CHECK(0 < refusals && refusals < 1000);
    poll_for(0.01);
    POLL_UNTIL(bob->received == alice->sent);
}

static size_t heap_in_use(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

static void flood_a_receiver_that_does_not_poll(size_t length) {
    connect_pair(SETTINGS("peer_timeout", "500ms"));
    size_t before = heap_in_use();
    /* Waits out peer_timeout too: a receiver that is only slow is not dead. */
    for (double accepted_at = now(); now() < accepted_at + 0.7;) {
        int status = send_next(alice, length, SEQLANE_MORE);
        if (status == SEQLANE_OK) {
            accepted_at = now();
            COMPARE(alice->sent * (length + 1), <, 64 * MIB);
        } else {
            EQUAL(status, SEQLANE_ERR_AGAIN);
            poll_node(alice);
            usleep(1000);
        }
    }
    COMPARE(heap_in_use() - before, <, 64 * MIB);
    COMPARE(alice->sent * (length + 16), >=, 8 * MIB);
    POLL_UNTIL(bob->received == alice->sent);
    POLL_UNTIL(send_next(alice, length, 0) == SEQLANE_OK);
    POLL_UNTIL(bob->received == alice->sent);
}

CASE(large_fragments_to_a_receiver_that_does_not_poll_are_bounded) {
    flood_a_receiver_that_does_not_poll(100 * KIB);
}

CASE(empty_fragments_to_a_receiver_that_does_not_poll_are_bounded) {
    flood_a_receiver_that_does_not_poll(0);
}
