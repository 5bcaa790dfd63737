/* Each queue at ten times a usual length. The time for each entry must not grow with it. */
#include "common.h"

enum { TAG = 7, USUAL = 4000, LONG = 10 * USUAL };

/* Of this thread, so that a busy machine does not count. */
static double processor_time(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Quadratic work would take a hundred times as long. */
static void require_linear(void (*work)(int count)) {
    double seconds[2];
    alarm(80);
    open_nodes(2, ALL_CAPS, 0);
    settle(a, b);
    for (int is_long = 0; is_long < 2; is_long++) {
        double began = processor_time();
        work(is_long ? LONG : USUAL);
        seconds[is_long] = processor_time() - began;
    }
    dprintf(STDOUT_FILENO, "%d took %.4f s, and %d took %.4f s\n", USUAL, seconds[0], LONG, seconds[1]);
    CHECK(seconds[1] < 30 * seconds[0] + 0.2);
}

static void drain(struct node *node, int count) {
    while (count--) OK(next(node).err);
}

static void cancel(int count) {
    for (int step = -1; step <= 1; step += 2) {
        for (int i = 1; i <= count; i++) OK(receive_with(b, 9, A, i % 2 ? TAG : i, i, 0));
        for (int i = step > 0 ? 1 : count; i >= 1 && i <= count; i += step) {
            OK(fi_cancel(&b->ep->fid, ID(i)));
            EXPECT(b, i, FI_ECANCELED);
        }
    }
}

CASE(cancels_in_either_order) { require_linear(cancel); }

static void post_then_send_backwards(int count) {
    for (int i = 0; i < count; i++) OK(receive_with(b, 9, A, i, i, 0));
    for (int i = count; i--; poll_all()) OK(send_with(a, 9, B, i, i, 0));
    drain(a, count), drain(b, count);
}

CASE(posted_receives_and_unread_completions) { require_linear(post_then_send_backwards); }

static void receive_backwards(int count, size_t size, uint64_t flags) {
    for (int i = 0; i < count; i++, poll_all()) OK(send_with(a, size, B, i, i, flags));
    OK(receive_with(b, 0, A, count, 0, 0) || send_with(a, 0, B, count, 0, 0));
    drain(b, 1);
    for (int i = count; i--;) OK(receive_with(b, 2000, A, i, i, 0));
    drain(b, count), drain(a, count + 1);
    CHECK(!memcmp(in, out, size < 2000 ? size : 2000));
}

static void unexpected(int count) { receive_backwards(count, 9, 0); }
static void beyond_the_cap(int count) { receive_backwards(count, 2000, 0); }
static void offers(int count) { receive_backwards(count, 2000, FI_MATCH_COMPLETE); }

CASE(unexpected_messages) { require_linear(unexpected); }
CASE(unexpected_messages_beyond_the_cap) { require_linear(beyond_the_cap); }
CASE(unexpected_offers) { require_linear(offers); }

static void claim(int count) {
    for (int i = 0; i < count; i++, poll_all()) OK(send_with(a, 9, B, TAG, i, 0));
    drain(a, count);
    settle(a, b);
    for (int i = 1; i <= count; i++) OK(receive_with(b, 9, A, TAG, i, FI_PEEK | FI_CLAIM));
    for (int i = 1; i <= count; i++) OK(receive_with(b, 9, A, TAG, i, FI_CLAIM));
    drain(b, 2 * count);
}

CASE(claimed_messages) { require_linear(claim); }

static void addresses(int count) {
    enum { KEY_AT = 1 };
    for (int i = 0; i < count; i++, poll_all()) OK(send_with(b, 9, A, TAG, i, 0));
    drain(b, count);
    for (int peer = 1; peer <= count; peer++) {
        memcpy(c->name, b->name, FI_NAME_MAX);
        memcpy(c->name + KEY_AT, &peer, sizeof peer);
        introduce(a, c);
    }
    for (fi_addr_t index = C; index < C + (fi_addr_t)count; index++) OK(fi_av_remove(a->av, &index, 1, 0));
    for (int i = 0; i < count; i++) OK(receive_with(a, 9, B, TAG, i, 0));
    drain(a, count);
}

CASE(addresses_removed_beside_unexpected_messages) { require_linear(addresses); }

static void regions(int count) {
    static struct fid_mr *all[LONG];
    for (int i = 0; i < count; i++) {
        OK(fi_mr_reg(b->domain, out, 4000, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &all[i], NULL));
        OK(fi_mr_bind(all[i], &b->ep->fid, 0) || fi_mr_enable(all[i]));
    }
    for (int i = 0; i < count; i++) OK(fi_read(a->ep, in, 2000, NULL, B, 0, fi_mr_key(all[i]), NULL));
    for (int i = 0; i < count; i++) OK(fi_write(a->ep, out, 2000, NULL, B, 2000, fi_mr_key(all[i]), NULL));
    drain(a, 2 * count);
    for (int i = 0; i < count; i++) OK(fi_close(&all[i]->fid));
    ARRIVED(2000);
}

CASE(regions_and_their_reads_and_writes) { require_linear(regions); }
