/* Callers that press on without polling, or poll where they are not expected to. */
#include "common.h"

#include <malloc.h>
#include <pthread.h>

static uint8_t payload[3 * MIB];

static void count_only(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    (void)peer, (void)tag, (void)data, (void)length;
    ((struct node *)arg)->received++;
}

static void count_completion(void *arg, int status) {
    OK(status);
    ++*(size_t *)arg;
}

CASE(a_run_of_sends_to_one_peer_does_not_starve_another) {
    connect_pair(NULL);
    OK(seqlane_set_handler(bob->lane, TAG, count_only, bob));
    struct node *carol = open_node("carol", SETTINGS("peer_timeout", "1"));
    add_peer(carol, alice);
    OK(seqlane_set_handler(alice->lane, TAG, count_only, alice));
    OK(send_next(carol, 8, 0));
    for (double end = now() + 1.5; now() < end;) {
        alice->sent += seqlane_send(alice->lane, alice->peer, TAG, payload, 8, 0) == SEQLANE_OK;
        poll_node(bob);
        poll_node(carol);
    }
    EQUAL(carol->ends, 0);
    COMPARE(bob->received, >, 1000);
    POLL_UNTIL(bob->received == alice->sent);
}

static void wait_for_the_rest(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    count_only(arg, peer, tag, data, length);
    if (bob->received == 1) POLL_UNTIL(bob->received == alice->sent);
}

CASE(a_handler_may_wait_for_more_than_a_window) {
    for (size_t length = 32 * KIB; length <= sizeof payload; length *= 96) {
        open_pair(NULL);
        OK(seqlane_set_handler(bob->lane, TAG, wait_for_the_rest, bob));
        size_t completed = 0;
        for (; alice->sent * length < 24 * MIB; alice->sent++)
            completed += SEQLANE_OK == seqlane_sendv(alice->lane, alice->peer, TAG, &(struct iovec){payload, length}, 1,
                                                     0, count_completion, &completed);
        POLL_UNTIL(bob->received == alice->sent && completed == alice->sent);
    }
}

static size_t heap(void) {
    struct mallinfo2 use = mallinfo2();
    return use.uordblks + use.hblkhd;
}

CASE(sends_to_a_receiver_that_does_not_poll_are_not_all_copied) {
    connect_pair(NULL);
    OK(seqlane_set_handler(bob->lane, TAG, count_only, bob));
    size_t before = heap(), completed = 1;
    for (; alice->sent < 10000; alice->sent++)
        completed += SEQLANE_OK == seqlane_sendv(alice->lane, alice->peer, TAG, &(struct iovec){payload, 16000}, 1, 0,
                                                 count_completion, &completed);
    COMPARE(heap() - before, <, 32 * MIB);
    POLL_UNTIL(bob->received == alice->sent && completed == alice->sent);
}

CASE(closing_without_waiting_delivers_no_fragment) {
    connect_pair(SETTINGS("close_timeout", "0", "log", "off"));
    /* These sizes take so much memory that bob keeps the last of them packed. */
    for (int index = 0; index < 30000; index++) OK(send_next(alice, index % 2 * 257, SEQLANE_MORE));
    usleep(300000);
    close_node(bob);
    EQUAL(bob->received, 1);
    close_node(alice);
}

CASE(data_that_a_closing_peer_never_took_is_warned_of) {
    connect_pair(NULL);
    OK(seqlane_set_handler(bob->lane, TAG, count_only, bob));
    for (int index = 0; index < 1000 && seqlane_send(alice->lane, alice->peer, TAG, payload, MIB, 0) == 0; index++) {}
    OK(close_node(bob));
    POLL_UNTIL(alice->ends);
    CHECK(strstr(alice->report, "closed before it had taken all"));
}

enum { BURST = 200000 };

static void poll_once(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    receive_next(arg, peer, tag, data, length);
    poll_node(arg);
}

/* Also waits for a send of its own, where the stack is too full for more fragments. */
static void poll_and_reply(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    poll_once(arg, peer, tag, data, length);
    if (bob->received != BURST / 2 || bob->sent++ > 1) return;
    size_t completed = 0;
    EQUAL(seqlane_sendv(bob->lane, peer, TAG, &(struct iovec){payload, MIB}, 1, 0, count_completion, &completed),
          SEQLANE_PENDING);
    REPEAT_UNTIL (poll_node(bob), completed);
}

static void *receive_burst(void *arg) {
    REPEAT_UNTIL (poll_node(bob), bob->received == BURST);
    return arg;
}

CASE(handlers_that_poll_do_not_overflow_the_stack) {
    connect_pair(NULL);
    OK(seqlane_set_handler(alice->lane, TAG, count_only, alice));
    OK(seqlane_set_handler(bob->lane, TAG, poll_and_reply, bob));
    while (alice->sent < BURST) OK(send_next(alice, 8, SEQLANE_MORE));
    usleep(200000);
    pthread_attr_t small_stack;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 256 * KIB);
    pthread_t thread;
    CHECK(!pthread_create(&thread, &small_stack, receive_burst, NULL) && !pthread_join(thread, NULL));
    POLL_UNTIL(alice->received == 2);
}

enum { LONG_GET = 256 << 20 };

static uint64_t begin_long_get(uint8_t *region, uint8_t *into, struct completion *got) {
    uint64_t key, sent = counter(bob, "bytes_sent");
    OK(seqlane_register(bob->lane, region, LONG_GET, SEQLANE_ALLOW_GET, &key));
    EQUAL(seqlane_get(alice->lane, alice->peer, key, 0, into, LONG_GET, note_completion, got), SEQLANE_PENDING);
    REPEAT_UNTIL (poll_node(bob), counter(bob, "bytes_sent") > sent);
    return key;
}

CASE(deregistering_waits_for_a_long_get_rather_than_copy_it) {
    connect_pair(NULL);
    uint8_t *region = patterned(LONG_GET, 1), *into = malloc(LONG_GET);
    struct completion got = {0};
    size_t before = heap();
    OK(seqlane_deregister(bob->lane, begin_long_get(region, into, &got)));
    COMPARE(heap(), <, before + 16 * MIB);
    explicit_bzero(region, LONG_GET);
    POLL_UNTIL(got.calls);
    OK(got.status);
    CHECK(holds(into, LONG_GET, 1));
    free(region), free(into);
}

CASE(deregistering_gives_up_on_a_long_get_that_stands_still) {
    connect_pair(NULL);
    uint8_t *region = calloc(1, LONG_GET), *into = malloc(LONG_GET);
    struct completion got = {0};
    uint64_t key = begin_long_get(region, into, &got);
    /* alice falls silent. */
    OK(seqlane_give_up(alice->lane, alice->peer));
    size_t before = heap();
    OK(seqlane_deregister(bob->lane, key));
    COMPARE(heap(), <, before + 16 * MIB);
    free(region);
    OK(seqlane_give_up(bob->lane, bob->peer));
    POLL_UNTIL(got.calls);
    free(into);
}

CASE(peers_that_come_and_go_leave_nothing_behind) {
    alice = open_node("alice", NULL);
    OK(seqlane_set_handler(alice->lane, TAG, count_only, alice));
    size_t before = 0;
    for (int round = 0; round < 2000; round++) {
        /* By then as many are remembered as ever will be, at one a millisecond or fewer. */
        if (round == 1300) before = heap();
        usleep(1000);
        bob = open_node("bob", NULL);
        add_peer(bob, alice);
        OK(send_next(bob, 1, 0));
        REPEAT_UNTIL (poll_all(), alice->received == round + 1u);
        OK(seqlane_remove_peer(alice->lane, add_peer(alice, bob)));
        OK(close_node(bob));
        node_count--;
    }
    poll_for(0.01);
    COMPARE(heap(), <, before + 700 * 10);
}
