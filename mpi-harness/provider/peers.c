/* Peers that leave the address vector, and peers that fall silent. */
#include "common.h"
#include <malloc.h>
#include <signal.h>

enum { SEND = 1, RECEIVE, TAG = 7 };

static void remove_entry(fi_addr_t index) { OK(fi_av_remove(a->av, &index, 1, 0)); }

static void expect_nothing_for(int milliseconds) { EQUAL(fi_cq_sread(a->cq, &got, 1, NULL, milliseconds), -FI_EAGAIN); }

/* Node B is a child, which sends back one message for each of `rounds`, and then closes. */
static pid_t open_with_echo(int rounds) {
    int up[2], down[2];
    setenv("SEQLANE_PEER_TIMEOUT", "1", 1);
    OK(pipe(up) || pipe(down));
    pid_t child = fork();
    struct node *own = child ? a : b, *other = child ? b : a;
    open_node(own, ALL_CAPS, 0);
    EQUAL(write(child ? down[1] : up[1], own->name, FI_NAME_MAX), FI_NAME_MAX);
    EQUAL(read(child ? up[0] : down[0], other->name, FI_NAME_MAX), FI_NAME_MAX);
    introduce(own, a);
    introduce(own, b);
    if (child) return child;
    while (rounds--) {
        OK(receive_with(b, 9, A, TAG, RECEIVE, 0));
        EXPECT(b, RECEIVE, 0);
        OK(fi_tinject(b->ep, in, 9, A, TAG));
    }
    close_node(b);
    _exit(0);
}

static void echo(fi_addr_t to) {
    refill();
    OK(receive_with(a, 9, to, TAG, RECEIVE, 0));
    OK(fi_tinject(a->ep, out, 9, to, TAG));
    EXPECT(a, RECEIVE, 0);
    ARRIVED(9);
    /* For the last acknowledgements. */
    expect_nothing_for(100);
}

static void hold(pid_t child) {
    OK(kill(child, SIGSTOP));
    expect_nothing_for(2000);
    OK(kill(child, SIGCONT));
}

static void reap(pid_t child) {
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    OK(status);
}

/* The only case here that may print a warning. The peer keeps one of its two entries, and so is still watched. */
CASE(a_silent_peer_that_is_owed_nothing_gets_a_warning_and_goes_on) {
    pid_t child = open_with_echo(2);
    introduce(a, b);
    echo(B);
    remove_entry(B);
    hold(child);
    echo(C);
    reap(child);
}

CASE(the_silence_of_a_removed_peer_goes_unremarked) {
    pid_t child = open_with_echo(2);
    echo(B);
    remove_entry(B);
    hold(child);
    introduce(a, b);
    echo(B);
    reap(child);
}

CASE(what_a_removed_peer_sent_before_or_sends_later_arrives) {
    open_nodes(2, ALL_CAPS, 0);
    EACH_SIZE(size) for (int is_later = 0; is_later < 2; is_later++) {
        refill();
        if (is_later) remove_entry(B);
        OK(send_with(b, size, A, TAG, SEND, FI_MATCH_COMPLETE));
        settle(b, a);
        if (!is_later) remove_entry(B);
        OK(receive_with(a, size, ANY, TAG, RECEIVE, 0));
        EXPECT(a, RECEIVE, 0);
        ARRIVED(size);
        EXPECT(b, SEND, 0);
        introduce(a, b);
    }
}

CASE(removed_entries_leave_no_memory) {
    enum { PEERS = 10000, KEY_AT = 1 };
    open_nodes(2, ALL_CAPS, 0);
    settle(a, b);
    struct mallinfo2 before = mallinfo2();
    for (int peer = 1; peer <= PEERS; peer++) {
        memcpy(c->name, b->name, FI_NAME_MAX);
        memcpy(c->name + KEY_AT, &peer, sizeof peer);
        introduce(a, c);
    }
    for (int peer = 0; peer < PEERS; peer++) remove_entry(C + peer);
    struct mallinfo2 after = mallinfo2();
    CHECK(after.uordblks + after.hblkhd < before.uordblks + before.hblkhd + 2 * PEERS);
    settle(a, b);
}
