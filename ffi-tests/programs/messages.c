/* Fragments: sizes, tags, completions, handlers and the send flags. Every case also holds under loss. */
#include "common.h"

static const size_t sizes[] = {0,        1,     7,     8,     1023,     1024,      1400,          1472,   1473,
                               16 * KIB, 16385, 64000, 64001, 64 * KIB, 128 * KIB, 128 * KIB + 1, MIB + 3};

CASE(copying_sends_of_every_size) {
    open_pair(NULL);
    for (size_t index = 0; index < COUNT(sizes); index++) {
        OK(send_next(alice, sizes[index], 0));
        POLL_UNTIL(bob->received == alice->sent);
        EQUAL(bob->last_length, sizes[index]);
        EQUAL(bob->last_sender, bob->peer);
    }
    OK(seqlane_send(alice->lane, alice->peer, TAG, NULL, 0, 0));
    POLL_UNTIL(bob->received == alice->sent + 1);
    EQUAL(bob->last_length, 0);
}

/* At an MTU of 1500 a packet carries 1,446 bytes, of which the frame's header and an ACK take some. */
CASE(copying_sends_on_each_side_of_a_full_packet) {
    connect_pair(NULL);
    for (size_t length = 1380; length <= 1450; length++) {
        OK(send_next(alice, length, 0));
        POLL_UNTIL(bob->received == alice->sent);
        EQUAL(bob->last_length, length);
    }
}

struct loan {
    uint8_t *data;
    size_t length;
    int returns;
};

/* Spoils the bytes as soon as they are ours again, so that a later resend from them would show. */
static void take_back(void *arg, int status) {
    struct loan *loan = arg;
    OK(status);
    EQUAL(loan->returns++, 0);
    explicit_bzero(loan->data, loan->length);
    free(loan->data);
}

/* Sends alice's next pattern in `count` uneven parts, some of them empty. */
static int lend(struct loan *loan, size_t length, size_t count) {
    *loan = (struct loan){patterned(length, alice->sent++), length, 0};
    struct iovec *parts = calloc(count + 1, sizeof *parts);
    for (size_t index = 0, start = 0; index < count; index++) {
        size_t end = (uint64_t)length * (index + 1) * (index + 1) / (count * count);
        parts[index] = (struct iovec){end > start ? loan->data + start : NULL, end - start};
        start = end;
    }
    int status = seqlane_sendv(alice->lane, alice->peer, TAG, parts, count, 0, take_back, loan);
    EQUAL(loan->returns, 0);
    explicit_bzero(parts, count * sizeof *parts);
    free(parts);
    if (status != SEQLANE_PENDING) take_back(loan, status);
    return status;
}

CASE(gathered_sends_of_every_size_complete_once) {
    connect_pair(NULL);
    const size_t counts[] = {1, 3, 1024};
    static struct loan loans[COUNT(sizes)][COUNT(counts)], empty;
    for (size_t size = 0; size < COUNT(sizes); size++)
        for (size_t count = 0; count < COUNT(counts); count++) {
            lend(&loans[size][count], sizes[size], counts[count]);
            POLL_UNTIL(bob->received == alice->sent && loans[size][count].returns);
            EQUAL(bob->last_length, sizes[size]);
        }
    lend(&empty, 0, 0);
    POLL_UNTIL(bob->received == alice->sent && empty.returns);
}

CASE(fragments_larger_than_any_window) {
    open_pair(NULL);
    static struct loan loan;
    EQUAL(lend(&loan, 20 * MIB + 1, 2), SEQLANE_PENDING);
    POLL_UNTIL(bob->received == 1 && loan.returns);
    EQUAL(bob->last_length, 20 * MIB + 1);
    OK(send_next(alice, 9 * MIB, 0));
    POLL_UNTIL(bob->received == 2);
    EQUAL(bob->last_length, 9 * MIB);
}

CASE(a_mixed_burst_keeps_its_order) {
    open_pair(NULL);
    static struct loan loans[200];
    size_t pending = 0;
    for (size_t index = 0; index < COUNT(loans); index++) {
        pending += lend(&loans[index], sizes[index % (COUNT(sizes) - 1)], 1 + index % 4) == SEQLANE_PENDING;
        OK(send_next(alice, index * 13, index % 2 ? SEQLANE_MORE : 0));
    }
    CHECK(pending > 0);
    POLL_UNTIL(bob->received == alice->sent);
    for (size_t index = 0; index < COUNT(loans); index++) POLL_UNTIL(loans[index].returns);
}

static void count_tag(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    CHECK(peer == bob->peer && length == 1 && *(const uint8_t *)data == tag);
    EQUAL((uintptr_t)arg, tag);
    EQUAL(tag, bob->received++);
}

CASE(each_of_256_tags_has_its_own_handler) {
    open_pair(NULL);
    for (uintptr_t tag = 0; tag < 256; tag++) {
        OK(seqlane_set_handler(bob->lane, tag, count_tag, (void *)tag));
        OK(seqlane_send(alice->lane, alice->peer, tag, &(uint8_t){tag}, 1, 0));
    }
    int callbacks = 0;
    REPEAT_UNTIL (callbacks += seqlane_progress(bob->lane), bob->received == 256);
    EQUAL(callbacks, 256);
    EQUAL(seqlane_progress(bob->lane), 0);
}

static void await_no_handler(const char *words) {
    int status = 0;
    REPEAT_UNTIL (status = seqlane_progress(bob->lane), status < 0);
    FAILS(status, SEQLANE_ERR_NO_HANDLER, words);
}

CASE(a_missing_handler_drops_only_its_fragment) {
    open_pair(NULL);
    OK(send_next(alice, 10, SEQLANE_MORE));
    OK(seqlane_send(alice->lane, alice->peer, 201, "lost", 4, SEQLANE_MORE));
    OK(send_next(alice, 10, 0));
    await_no_handler("tag 201");
    POLL_UNTIL(bob->received == 2);

    OK(seqlane_set_handler(bob->lane, TAG, NULL, NULL));
    OK(send_next(alice, 10, 0));
    await_no_handler("tag 7");
    EQUAL(bob->received, 2);
}

static void echo(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    struct node *node = arg;
    EQUAL(seqlane_send(node->lane, peer, tag, data, length, SEQLANE_AT_ONCE), SEQLANE_ERR_AGAIN);
    OK(seqlane_send(node->lane, peer, tag, data, length, 0));
}

CASE(a_handler_answers_a_peer_that_it_never_added) {
    alice = open_node("alice", NULL);
    bob = open_node("bob", NULL);
    add_peer(alice, bob);
    OK(seqlane_set_handler(bob->lane, TAG, echo, bob));
    for (size_t index = 0; index < 100; index++) OK(send_next(alice, index * 100, 0));
    POLL_UNTIL(alice->received == 100);
}

static int depth, deepest;

static void await_successor(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    size_t number = bob->received;
    receive_next(arg, peer, tag, data, length);
    if (++depth > deepest) deepest = depth;
    if (number % 10 != 9) POLL_UNTIL(bob->received > number + 1);
    depth--;
    CHECK(holds(data, length, number));
}

CASE(a_handler_may_call_progress_and_keeps_its_data) {
    open_pair(NULL);
    OK(seqlane_set_handler(bob->lane, TAG, await_successor, bob));
    for (size_t index = 0; index < 100; index++) OK(send_next(alice, 3000, 0));
    POLL_UNTIL(bob->received == 100);
    COMPARE(deepest, >=, 10);
}

/* Tiny fragments that arrive together share a buffer, which a nested call uses up. */
CASE(a_handler_may_call_progress_amid_tiny_fragments) {
    open_pair(NULL);
    OK(seqlane_set_handler(bob->lane, TAG, await_successor, bob));
    for (size_t index = 0; index < 600; index++) OK(send_next(alice, index % 300, SEQLANE_MORE));
    POLL_UNTIL(bob->received == 600);
    EQUAL(bob->last_length, 299);
}

static void call_everything(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    uint64_t key;
    FAILS(seqlane_close(bob->lane), SEQLANE_ERR_ARGUMENT, "callback");
    OK(seqlane_set_handler(bob->lane, tag, receive_next, arg));
    OK(seqlane_register(bob->lane, &key, sizeof key, SEQLANE_ALLOW_GET, &key));
    OK(seqlane_deregister(bob->lane, key));
    OK(seqlane_remove_peer(bob->lane, peer));
    EQUAL(add_peer(bob, alice), peer);
    CHECK(counter(bob, "segments_received") > 0);
    OK(send_next(bob, 5, 0));
    receive_next(arg, peer, tag, data, length);
}

CASE(a_handler_may_call_anything_but_close) {
    open_pair(NULL);
    OK(seqlane_set_handler(bob->lane, TAG, call_everything, bob));
    OK(send_next(alice, 1, SEQLANE_MORE));
    OK(send_next(alice, 1, 0));
    POLL_UNTIL(bob->received == 2 && alice->received);
    EQUAL(bob->sent, 1);
}

CASE(the_background_thread_flushes_and_runs_no_callbacks) {
    connect_pair(NULL);
    /* Long enough for the thread to have gone to sleep. */
    usleep(60000);
    uint64_t before = counter(bob, "bytes_received");
    static struct completion completion;
    struct iovec part = {patterned(300, alice->sent++), 300};
    EQUAL(seqlane_sendv(alice->lane, alice->peer, TAG, &part, 1, SEQLANE_MORE, note_completion, &completion),
          SEQLANE_PENDING);
    REPEAT_UNTIL (usleep(1000), counter(bob, "bytes_received") >= before + 300);
    usleep(10000);
    CHECK(bob->received == 1 && completion.calls == 0);
    POLL_UNTIL(bob->received == 2 && completion.calls);
    OK(completion.status);
    free(part.iov_base);
}

/* While the application polls, the thread waits for a watchdog that each poll puts off. */
CASE(the_background_thread_takes_over_whenever_polling_stops) {
    connect_pair(NULL);
    for (int round = 0; round < 20; round++) {
        poll_for(round * 0.0003);
        uint64_t before = counter(bob, "bytes_received");
        OK(send_next(alice, 300, SEQLANE_MORE));
        REPEAT_UNTIL (usleep(500), counter(bob, "bytes_received") >= before + 300);
        POLL_UNTIL(bob->received == alice->sent);
    }
}

CASE(a_context_may_be_its_own_peer) {
    alice = open_node("alice", NULL);
    add_peer(alice, alice);
    OK(send_next(alice, 8, 0));
    OK(send_next(alice, 300 * KIB, 0));
    POLL_UNTIL(alice->received == 2);
    EQUAL(alice->last_sender, alice->peer);
}

CASE(a_removed_peer_gets_what_was_queued_and_can_return) {
    open_pair(NULL);
    seqlane_peer_t first = alice->peer;
    OK(send_next(alice, 300 * KIB, 0));
    OK(seqlane_remove_peer(alice->lane, first));
    POLL_UNTIL(bob->received == 1);
    EQUAL(send_next(alice, 1, 0), SEQLANE_ERR_STALE);

    EQUAL(add_peer(alice, bob), first);
    OK(send_next(alice, 1, 0));

    OK(seqlane_remove_peer(alice->lane, first));
    OK(send_next(bob, 1, 0));
    POLL_UNTIL(alice->received == 1);
    EQUAL(alice->last_sender, first);
    OK(send_next(alice, 1, 0));
    POLL_UNTIL(bob->received == 3);
}

CASE(a_checksum_on_one_side_is_enough) {
    alice = open_node("alice", SETTINGS("checksum", "on"));
    bob = open_node("bob", NULL);
    add_peer(alice, bob);
    add_peer(bob, alice);
    OK(send_next(alice, 100 * KIB, 0));
    OK(send_next(bob, 100 * KIB, 0));
    POLL_UNTIL(alice->received && bob->received);
    EQUAL(counter(alice, "dropped_checksum") + counter(bob, "dropped_checksum"), 0);
}

CASE(close_drains_what_was_sent) {
    open_pair(NULL);
    static struct loan loan;
    EQUAL(lend(&loan, 300 * KIB, 2), SEQLANE_PENDING);
    for (size_t index = 0; index < 100; index++) OK(send_next(alice, 1000, SEQLANE_MORE));
    OK(close_node(alice));
    EQUAL(loan.returns, 1);
    POLL_UNTIL(bob->received == 101);
}

CASE(a_probe_tells_whether_the_peer_answers_and_runs_no_callback) {
    open_pair(NULL);
    EQUAL(seqlane_probe(alice->lane, alice->peer), SEQLANE_PENDING);
    OK(send_next(bob, 1, 0));
    REPEAT_UNTIL (sched_yield(), seqlane_probe(alice->lane, alice->peer) == SEQLANE_OK);
    EQUAL(alice->received, 0);
    POLL_UNTIL(alice->received);
    OK(seqlane_remove_peer(alice->lane, alice->peer));
    EQUAL(seqlane_probe(alice->lane, alice->peer), SEQLANE_ERR_STALE);
}
