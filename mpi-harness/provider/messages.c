/* Sends and receives in all their forms, and how they are matched. */
#include "common.h"

enum { SEND = 1, RECEIVE, OTHER, TAG = 7 };
static const uint64_t DATA = 0x8877665544332211;

CASE(each_form_of_send_meets_each_form_of_receive) {
    enum { PLAIN, VECTOR, MESSAGE, WITH_DATA, INJECT, INJECT_DATA, FORMS };
    open_nodes(2, ALL_CAPS, 0);
    EACH_SIZE(size) for (int form = 0; form < 2 * FORMS; form++) {
        int how = form / 2, tagged = form % 2;
        if (how >= INJECT && size > 16 * KIB) continue;
        refill();
        struct fid_ep *ep = b->ep;
        struct iovec to[] = {{in, size / 3}, {NULL, 0}, {in + size / 3, size - size / 3}};
        struct fi_msg msg = {.msg_iov = to, .iov_count = 3, .addr = A, .context = ID(RECEIVE)};
        struct fi_msg_tagged tmsg = {.msg_iov = to, .iov_count = 3, .addr = A, .tag = TAG, .context = ID(RECEIVE)};
        if (how % 3 == 0)
            OK(tagged ? fi_trecvv(ep, to, NULL, 3, A, TAG, 0, ID(RECEIVE)) : fi_recvv(ep, to, NULL, 3, A, ID(RECEIVE)));
        if (how % 3 == 1) OK(tagged ? fi_trecvmsg(ep, &tmsg, 0) : fi_recvmsg(ep, &msg, 0));
        if (how % 3 == 2)
            OK(tagged ? fi_trecv(ep, in, size, NULL, A, TAG, 0, ID(RECEIVE))
                      : fi_recv(ep, in, size, NULL, A, ID(RECEIVE)));

        ep = a->ep;
        void *id = ID(SEND);
        struct iovec from[] = {{out, size / 2}, {out + size / 2, size - size / 2}};
        msg = (struct fi_msg){.msg_iov = from, .iov_count = 2, .addr = B, .context = id, .data = DATA};
        tmsg = (struct fi_msg_tagged){
            .msg_iov = from, .iov_count = 2, .addr = B, .tag = TAG, .context = id, .data = DATA};
        if (how == PLAIN) OK(tagged ? fi_tsend(ep, out, size, NULL, B, TAG, id) : fi_send(ep, out, size, NULL, B, id));
        if (how == VECTOR) OK(tagged ? fi_tsendv(ep, from, NULL, 2, B, TAG, id) : fi_sendv(ep, from, NULL, 2, B, id));
        if (how == MESSAGE)
            OK(tagged ? fi_tsendmsg(ep, &tmsg, FI_REMOTE_CQ_DATA) : fi_sendmsg(ep, &msg, FI_REMOTE_CQ_DATA));
        if (how == WITH_DATA)
            OK(tagged ? fi_tsenddata(ep, out, size, NULL, DATA, B, TAG, id)
                      : fi_senddata(ep, out, size, NULL, DATA, B, id));
        if (how == INJECT) OK(tagged ? fi_tinject(ep, out, size, B, TAG) : fi_inject(ep, out, size, B));
        if (how == INJECT_DATA)
            OK(tagged ? fi_tinjectdata(ep, out, size, DATA, B, TAG) : fi_injectdata(ep, out, size, DATA, B));

        uint64_t kind = tagged ? FI_TAGGED : FI_MSG;
        bool has_data = how == MESSAGE || how == WITH_DATA || how == INJECT_DATA;
        EXPECT(b, RECEIVE, 0);
        EQUAL(got.flags, FI_RECV | kind | (has_data ? FI_REMOTE_CQ_DATA : 0));
        CHECK(got.len == size && got.tag == (tagged ? TAG : 0) && got.data == (has_data ? DATA : 0));
        ARRIVED(size);
        if (how >= INJECT) continue;
        EXPECT(a, SEND, 0);
        EQUAL(got.flags, FI_SEND | kind);
    }
    EXPECT_NOTHING(a);
}

CASE(messages_of_any_size_match_in_the_order_sent) {
    open_nodes(2, ALL_CAPS, 0);
    for (size_t i = COUNT(SIZES); i-- > 0;) OK(fi_tsend(a->ep, out, SIZES[i], NULL, B, i, NULL));
    for (size_t i = COUNT(SIZES); i-- > 0;) OK(fi_trecv(b->ep, in, MIB, NULL, ANY, 0, ~0ull, ID(i)));
    EACH_SIZE(size) {
        got = next(b);
        CHECK(!got.err && got.op_context == ID(got.tag) && got.len == SIZES[got.tag]);
        (void)size;
    }
    for (size_t i = 0; i < COUNT(SIZES); i++) EXPECT_SENT(a);
}

CASE(a_directed_receive_takes_only_its_source) {
    open_nodes(3, ALL_CAPS, 0);
    OK(receive_with(b, 9, C, TAG, RECEIVE, 0));
    OK(fi_tinject(a->ep, out, 1, B, TAG));
    settle(a, b);
    OK(fi_tinject(c->ep, out, 2, B, TAG));
    EXPECT(b, RECEIVE, 0);
    EQUAL(got.len, 2);
    OK(receive_with(b, 9, ANY, TAG, OTHER, 0));
    EXPECT(b, OTHER, 0);
    EQUAL(got.len, 1);
}

CASE(without_the_capability_the_source_is_ignored) {
    open_nodes(3, FI_TAGGED, 0);
    OK(receive_with(b, 9, C, TAG, RECEIVE, 0));
    OK(fi_tinject(a->ep, out, 1, B, TAG));
    EXPECT(b, RECEIVE, 0);
}

CASE(an_endpoint_sends_to_itself) {
    open_nodes(1, ALL_CAPS, FI_SELECTIVE_COMPLETION);
    EACH_SIZE(size) {
        refill();
        OK(send_with(a, size, A, TAG, SEND, 0));
        OK(receive_with(a, size, A, TAG, RECEIVE, FI_COMPLETION));
        EXPECT(a, RECEIVE, 0);
        ARRIVED(size);
    }
}

CASE(peek_claim_and_discard) {
    open_nodes(2, ALL_CAPS, 0);
    EACH_SIZE(size) {
        refill();
        for (int i = 0; i < 3; i++) OK(fi_tsenddata(a->ep, out, size, NULL, DATA + i, B, TAG, ID(SEND)));
        settle(a, b);
        OK(receive_with(b, 0, A, TAG + 1, OTHER, FI_PEEK));
        EXPECT(b, OTHER, FI_ENOMSG);
        const uint64_t probes[] = {FI_PEEK, FI_PEEK | FI_CLAIM, FI_PEEK | FI_DISCARD, FI_PEEK | FI_CLAIM};
        for (int i = 0; i < 4; i++) {
            OK(receive_with(b, 0, A, TAG, 10 + i, probes[i]));
            EXPECT(b, 10 + i, 0);
            CHECK(got.len == size && got.tag == TAG && got.data == DATA + (i ? i - 1 : 0));
        }
        OK(receive_with(b, 0, ANY, TAG, OTHER, FI_PEEK));
        EXPECT(b, OTHER, FI_ENOMSG);
        OK(receive_with(b, size, A, TAG, 13, FI_CLAIM | FI_DISCARD));
        EXPECT(b, 13, 0);
        ARRIVED(0);
        OK(receive_with(b, size, A, TAG, 11, FI_CLAIM));
        EXPECT(b, 11, 0);
        EQUAL(got.data, DATA);
        ARRIVED(size);
        EQUAL(receive_with(b, size, A, TAG, 11, FI_CLAIM), -FI_EINVAL);
        for (int i = 0; i < 3; i++) EXPECT(a, SEND, 0);
    }
}

CASE(a_cancelled_receive_takes_nothing) {
    open_nodes(2, ALL_CAPS, 0);
    OK(receive_with(b, 9, A, TAG, RECEIVE, 0));
    OK(receive_with(b, 9, A, TAG, OTHER, 0));
    OK(fi_recv(b->ep, in, 9, NULL, ANY, ID(10)));
    OK(fi_cancel(&b->ep->fid, ID(RECEIVE)));
    EXPECT(b, RECEIVE, FI_ECANCELED);
    OK(fi_cancel(&b->ep->fid, ID(10)));
    EXPECT(b, 10, FI_ECANCELED);
    OK(fi_tinject(a->ep, out, 9, B, TAG));
    EXPECT(b, OTHER, 0);
    OK(fi_cancel(&b->ep->fid, ID(OTHER)));
    EXPECT_NOTHING(b);
}

CASE(truncation_is_an_error_entry_and_writes_nothing_past_the_end) {
    open_nodes(2, ALL_CAPS, 0);
    EACH_SIZE(size) for (int variant = 0; size && variant < 4; variant++) {
        size_t room = variant & 1 ? size - 1 : 0;
        refill();
        OK(send_with(a, size, B, TAG, SEND, 0));
        if (variant & 2) settle(a, b);
        OK(receive_with(b, room, A, TAG, RECEIVE, 0));
        EXPECT(b, RECEIVE, FI_ETRUNC);
        CHECK(got.len == room && got.olen == size - room && got.tag == TAG);
        ARRIVED(room);
        EXPECT(a, SEND, 0);
    }
}

static void post_multi(char *buffer, size_t size, int id) {
    struct iovec part = {buffer, size};
    struct fi_msg message = {.msg_iov = &part, .iov_count = 1, .addr = ANY, .context = ID(id)};
    OK(fi_recvmsg(b->ep, &message, FI_MULTI_RECV));
}

#define EXPECT_PACKED(id, offset, size, is_last)                                             \
    do {                                                                                     \
        EXPECT(b, id, 0);                                                                    \
        EQUAL(got.flags, FI_RECV | FI_MSG | ((is_last) ? FI_MULTI_RECV : 0));                \
        CHECK(got.buf == in + (offset) && got.len == (size) && !memcmp(got.buf, out, size)); \
    } while (0)

CASE(a_multi_receive_buffer_is_packed_and_released_last) {
    open_nodes(2, ALL_CAPS, 0);
    OK(fi_setopt(&b->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){100}, sizeof(size_t)));
    for (int posted_first = 0; posted_first < 2; posted_first++) {
        refill();
        const size_t sizes[] = {150, 50, 1, 100, 250, 100 * KIB, 60};
        if (!posted_first) {
            for (size_t i = 0; i < COUNT(sizes); i++) OK(fi_send(a->ep, out, sizes[i], NULL, B, NULL));
            settle(a, b);
        }
        post_multi(in, 300, 1);
        post_multi(in + 1000, 300, 2);
        post_multi(in + 2000, 100 * KIB + 400, 3);
        for (size_t i = 0; posted_first && i < COUNT(sizes); i++) OK(fi_send(a->ep, out, sizes[i], NULL, B, NULL));
        EXPECT_PACKED(1, 0, 150, false);
        EXPECT_PACKED(1, 150, 50, false);
        EXPECT_PACKED(1, 200, 1, true);
        EXPECT_PACKED(2, 1000, 100, false);
        /* The next message does not fit what is left, and goes to the next buffer whole. */
        EXPECT(b, 2, 0);
        EQUAL(got.flags, FI_MULTI_RECV);
        EXPECT_PACKED(3, 2000, 250, false);
        /* The two may end in either order. Whichever is last releases the buffer. */
        struct fi_cq_err_entry first = next(b), last = next(b);
        CHECK(!(first.flags & FI_MULTI_RECV) && last.flags & FI_MULTI_RECV && first.len + last.len == 100 * KIB + 60);
        CHECK(!memcmp(in + 2250, out, 100 * KIB) && !memcmp(in + 2250 + 100 * KIB, out, 60));
        for (size_t i = 0; i < COUNT(sizes); i++) EXPECT_SENT(a);
    }
}

static long resident_kib(void) {
    long pages;
    FILE *statm = fopen("/proc/self/statm", "r");
    EQUAL(fscanf(statm, "%*d %ld", &pages), 1);
    fclose(statm);
    return pages * (sysconf(_SC_PAGESIZE) / 1024);
}

CASE(ten_thousand_large_unexpected_messages_hold_little_memory) {
    enum { MESSAGES = 10000 };
    open_nodes(2, ALL_CAPS, 0);
    settle(a, b);
    long before = resident_kib();
    for (int i = 0; i < MESSAGES; i++) OK(send_with(a, MIB, B, i, SEND, 0));
    settle(a, b);
    CHECK(resident_kib() - before < 2 * MESSAGES);
    for (int i = MESSAGES; i-- > 0;) {
        OK(receive_with(b, MIB, A, i, RECEIVE, i % 1000 ? FI_PEEK | FI_DISCARD : 0));
        EXPECT(b, RECEIVE, 0);
        CHECK(got.tag == (uint64_t)i && got.len == MIB);
    }
    ARRIVED(MIB);
    for (int i = 0; i < MESSAGES; i++) EXPECT(a, SEND, 0);
}

CASE(a_long_burst_of_injects_arrives_though_its_sender_never_polls) {
    enum { MESSAGES = 20000 };
    open_nodes(2, ALL_CAPS, 0);
    for (int i = 0; i < MESSAGES; i++) OK(fi_tinject(a->ep, &i, sizeof i, B, TAG));
    for (int i = 0, number; i < MESSAGES; i++) {
        OK(fi_trecv(b->ep, &number, sizeof number, NULL, A, TAG, 0, NULL));
        EQUAL(fi_cq_sread(b->cq, &got, 1, NULL, 10000), 1);
        EQUAL(number, i);
    }
}
