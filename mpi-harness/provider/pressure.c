/* Senders that run far ahead of their receiver. */
#include "common.h"
#include <pthread.h>

enum { SEND = 1, RECEIVE, TAG = 7 };
#define INJECTED (16 * KIB)

/* Message `number` starts that far into `out`. Returns how often it was refused. */
static int inject(size_t size, int number) {
    int refusals = 0;
    double began = now();
    for (ssize_t result; (result = fi_tinject(a->ep, out + number, size, B, TAG)); refusals++, poll_all()) {
        EQUAL(result, -FI_EAGAIN);
        CHECK(now() - began < 20);
    }
    return refusals;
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

static void *close_sender(void *unused) {
    close_node(a);
    return unused;
}

/* Past the receiver's budget, the window and the overdraft, of 8 MiB each. */
enum { FLOOD = 25 * MIB / INJECTED };

CASE(injects_are_held_back_but_never_for_good_and_survive_a_close) {
    pthread_t closer;
    int refusals = 0;
    alarm(60);
    open_nodes(2, ALL_CAPS, 0);
    for (int number = 0; number < FLOOD; number++) refusals += inject(INJECTED, number);
    CHECK(refusals > 0);
    EQUAL(fi_cntr_read(a->counter), FLOOD);
    OK(pthread_create(&closer, NULL, close_sender, NULL));
    receive_all(INJECTED, FLOOD);
    OK(pthread_join(closer, NULL));
}

CASE(sends_beyond_the_budget_wait_in_their_buffers_and_are_eager_again_later) {
    enum { SIZE = 64 * KIB, SENDS = 512 };
    alarm(60);
    open_nodes(2, ALL_CAPS, 0);
    for (int round = 0; round < 2; round++) {
        for (int number = 0; number < SENDS; number++, poll_all())
            OK(fi_tsend(a->ep, out + number, SIZE, NULL, B, TAG, ID(SEND)));
        OK(receive_with(b, 0, A, TAG + 1, RECEIVE, 0));
        OK(send_with(a, 0, B, TAG + 1, SEND, 0));
        EXPECT(b, RECEIVE, 0);
        size_t held = (fi_cntr_read(a->counter) - round * (SENDS + 1)) * SIZE;
        CHECK(4 * MIB < held && held < 17 * MIB);
        receive_all(SIZE, SENDS);
        for (int number = 0; number <= SENDS; number++) EXPECT(a, SEND, 0);
    }
}

CASE(a_stuck_receiver_reads_long_messages_but_none_that_must_be_matched) {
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
