/* Callers that press on without polling, or poll where they are not expected to. */
#include "common.h"

#include <malloc.h>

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
        seqlane_send(alice->lane, alice->peer, TAG, payload, 8, 0);
        poll_node(bob);
        poll_node(carol);
    }
    EQUAL(carol->ends, 0);
    COMPARE(bob->received, >, 1000);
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
    /* These sizes are never bundled, and take so much memory that bob keeps the last of them packed. */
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
