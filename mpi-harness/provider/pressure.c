/* Senders that run far ahead of their receiver. */
#include "common.h"

enum { SEND = 1, RECEIVE, TAG = 7 };
#define INJECTED (16 * KIB)

/* Injects until that has been refused for a while, and returns how many went. Each starts a byte further into `out`. */
static int inject_all(struct node *from, fi_addr_t to) {
    int count = 0;
    for (double sent_at = now(); now() - sent_at < 0.5; poll_all()) {
        ssize_t result = fi_tinject(from->ep, out + count, INJECTED, to, TAG);
        if (result) EQUAL(result, -FI_EAGAIN);
        else count++, sent_at = now();
        CHECK(count * INJECTED < 100 * MIB);
    }
    return count;
}

/* Only `b` polls. */
static void receive_all(size_t size, int count) {
    for (int number = 0; number < count; number++) {
        OK(receive_with(b, size, A, TAG, RECEIVE, 0));
        while (fi_cq_read(b->cq, &got, 1) == -FI_EAGAIN) continue;
        EQUAL(got.op_context, ID(RECEIVE));
        CHECK(got.len == size && !memcmp(in, out + number, size));
        got.op_context = NULL;
    }
}

CASE(injects_stop_at_the_cap_and_go_on_once_there_is_room_and_survive_a_close) {
    alarm(60);
    open_nodes(2, ALL_CAPS, 0);
    for (int round = 0; round < 2; round++) {
        int count = inject_all(a, B);
        CHECK(39 * MIB < count * INJECTED && count * INJECTED < 49 * MIB);
        if (round) close_node(a);
        receive_all(INJECTED, count);
    }
}

CASE(a_second_sender_has_room_of_its_own) {
    alarm(60);
    open_nodes(3, ALL_CAPS, 0);
    inject_all(a, B);
    size_t held = inject_all(c, B) * INJECTED;
    CHECK(7 * MIB < held && held < 14 * MIB);
}

CASE(an_inject_that_waits_for_credit_learns_that_its_peer_has_closed) {
    alarm(60);
    open_nodes(2, ALL_CAPS, 0);
    inject_all(a, B);
    close_node(b);
    EXPECT_NOTHING(a);
    EQUAL(fi_tinject(a->ep, out, 9, B, TAG), -FI_ECONNRESET);
}

CASE(sends_beyond_the_cap_wait_in_their_buffers_and_are_eager_again_later) {
    enum { SIZE = 64 * KIB, SENDS = 1024 };
    alarm(60);
    open_nodes(2, ALL_CAPS, 0);
    for (int round = 0; round < 2; round++) {
        for (int number = 0; number < SENDS; number++, poll_all())
            OK(fi_tsend(a->ep, out + number, SIZE, NULL, B, TAG, ID(SEND)));
        for (double end = now() + 0.5; now() < end;) poll_all();
        size_t held = (fi_cntr_read(a->counter) - round * (SENDS + 1)) * SIZE;
        OK(receive_with(b, 0, A, TAG + 1, RECEIVE, 0));
        OK(send_with(a, 0, B, TAG + 1, SEND, 0));
        EXPECT(b, RECEIVE, 0);
        CHECK(39 * MIB < held && held < 49 * MIB);
        receive_all(SIZE, SENDS);
        for (int number = 0; number <= SENDS; number++) EXPECT(a, SEND, 0);
    }
}

CASE(a_waiting_receiver_reads_long_messages_but_none_that_must_be_matched) {
    open_nodes(2, ALL_CAPS, 0);
    OK(send_with(a, MIB, B, TAG + 1, SEND + 10, FI_MATCH_COMPLETE));
    EXPECT_NOTHING(a);
    for (int number = 0; number < 3; number++) {
        OK(fi_tsend(a->ep, out + number, MIB, NULL, B, TAG, ID(SEND)));
        EXPECT(a, SEND, 0);
    }
    EXPECT_NOTHING(a);
    receive_all(MIB, 3);
    OK(receive_with(b, MIB, A, TAG + 1, RECEIVE, 0));
    EXPECT(a, SEND + 10, 0);
    EXPECT(b, RECEIVE, 0);

    /* A receive that comes at any stage of such a reading gets the message once. */
    for (int delay = 0; delay < 40; delay++) {
        refill();
        OK(send_with(a, MIB, B, TAG, SEND, 0));
        settle(a, b);
        for (double end = now() + 0.0008 + delay * 0.00004; now() < end;) poll_all();
        OK(receive_with(b, MIB, A, TAG, RECEIVE, 0));
        EXPECT(b, RECEIVE, 0);
        ARRIVED(MIB);
        EXPECT(a, SEND, 0);
    }
    EXPECT_NOTHING(b);
}
