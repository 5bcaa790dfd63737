/* What a completion promises, and what happens when a peer is gone. */
#include "common.h"
#include <pthread.h>
#include <signal.h>

enum { SEND = 1, RECEIVE, OTHER, TAG = 7 };

CASE(selective_completion_reports_what_was_asked_and_every_failure) {
    open_nodes(2, ALL_CAPS, FI_SELECTIVE_COMPLETION);
    uint64_t count = 0;
    EACH_SIZE(size) {
        OK(send_with(a, size, B, TAG, OTHER, 0));
        OK(send_with(a, size, B, TAG, SEND, FI_COMPLETION));
        OK(receive_with(b, size, A, TAG, OTHER, 0));
        OK(receive_with(b, size, A, TAG, RECEIVE, FI_COMPLETION));
        EXPECT(b, RECEIVE, 0);
        EXPECT(a, SEND, 0);
        count += 2;
        OK(fi_cntr_wait(a->counter, count, 10000));
        EQUAL(fi_cntr_read(b->counter), count);
    }
    OK(fi_tinject(a->ep, out, 9, B, TAG));
    EQUAL(fi_cntr_read(a->counter), count + 1);
    OK(receive_with(b, 1, A, TAG, OTHER, 0));
    EXPECT(b, OTHER, FI_ETRUNC);
    EQUAL(fi_cntr_readerr(b->counter), 1);
    EQUAL(fi_cntr_wait(a->counter, count + 2, 10), -FI_ETIMEDOUT);
    EXPECT_NOTHING(a);
}

CASE(a_plain_completion_frees_the_buffer_without_the_receiver) {
    open_nodes(2, ALL_CAPS, 0);
    EACH_SIZE(size) {
        if (size > 64 * KIB) break;
        refill();
        memcpy(out + MIB, out, size);
        OK(fi_tsend(a->ep, out + MIB, size, NULL, B, TAG, ID(SEND)));
        EQUAL(fi_cq_sread(a->cq, &got, 1, NULL, 10000), 1);
        memset(out + MIB, 0, size);
        OK(receive_with(b, size, A, TAG, RECEIVE, 0));
        EXPECT(b, RECEIVE, 0);
        ARRIVED(size);
    }
}

/* Only `a` polls, so it is the thread of `b` that matches and places each message. */
CASE(transmit_and_delivery_completion_wait_for_the_peer) {
    const uint64_t levels[] = {FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_DELIVERY_COMPLETE | FI_INJECT};
    open_nodes(2, ALL_CAPS, 0);
    EACH_SIZE(size) for (size_t level = 0; level < (size > 16 * KIB ? 2 : 3); level++) {
        refill();
        OK(receive_with(b, size, A, TAG, RECEIVE, 0));
        OK(send_with(a, size, B, TAG, SEND, levels[level]));
        EQUAL(fi_cq_sread(a->cq, &got, 1, NULL, 10000), 1);
        ARRIVED(size);
        CHECK(got.op_context == ID(SEND));
        EXPECT(b, RECEIVE, 0);
    }
}

CASE(match_completion_waits_for_the_receive) {
    open_nodes(2, ALL_CAPS, 0);
    OK(send_with(a, 9, B, TAG + 1, OTHER, FI_DELIVERY_COMPLETE));
    EXPECT(a, OTHER, 0);
    EACH_SIZE(size) {
        refill();
        OK(send_with(a, size, B, TAG, SEND, FI_MATCH_COMPLETE));
        settle(a, b);
        EXPECT_NOTHING(a);
        OK(receive_with(b, size, A, TAG, RECEIVE, 0));
        EXPECT(a, SEND, 0);
        ARRIVED(size);
        EXPECT(b, RECEIVE, 0);
    }
}

/* Node B is a child, which sends one short and one long message and then waits to be killed. */
static pid_t open_with_victim(void) {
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
    if (!child) {
        OK(send_with(b, MIB, A, MIB, SEND, FI_MATCH_COMPLETE));
        for (int i = 0; i < 2; i++) OK(fi_tinject(b->ep, out, 9, A, 9));
        sleep(30);
        _exit(1);
    }
    OK(receive_with(a, 9, B, 9, RECEIVE, 0));
    EXPECT(a, RECEIVE, 0);
    return child;
}

static void end(pid_t victim) {
    OK(kill(victim, SIGKILL));
    EQUAL(waitpid(victim, NULL, 0), victim);
}

CASE(a_dead_peer_fails_all_that_waits_for_it) {
    pid_t victim = open_with_victim();
    OK(send_with(a, MIB, B, TAG, 10, 0));
    OK(send_with(a, 9, B, TAG, 11, FI_MATCH_COMPLETE));
    OK(receive_with(a, 9, B, TAG, 12, 0));
    OK(receive_with(a, 9, ANY, TAG, OTHER, 0));
    /* All packets are acknowledged now, so only the wait for the receipts can notice the death. */
    EQUAL(fi_cq_sread(a->cq, &got, 1, NULL, 100), -FI_EAGAIN);
    end(victim);
    for (int id = 10; id <= 12; id++) EXPECT(a, id, FI_EHOSTUNREACH);
    EXPECT_NOTHING(a);

    /* What had arrived whole can still be received. */
    OK(receive_with(a, 9, B, 9, RECEIVE, 0));
    EXPECT(a, RECEIVE, 0);
    OK(receive_with(a, MIB, B, MIB, RECEIVE, 0));
    EXPECT(a, RECEIVE, FI_EHOSTUNREACH);
    OK(receive_with(a, 9, B, TAG, RECEIVE, 0));
    EXPECT(a, RECEIVE, FI_EHOSTUNREACH);
    OK(send_with(a, 9, B, TAG, SEND, 0));
    EXPECT(a, SEND, FI_EHOSTUNREACH);
    EQUAL(fi_tinject(a->ep, out, 9, B, TAG), -FI_EHOSTUNREACH);
}

static void *send_and_kill(void *victim) {
    usleep(100000);
    OK(send_with(a, 9, B, TAG, SEND, FI_MATCH_COMPLETE));
    usleep(100000);
    end(*(pid_t *)victim);
    return NULL;
}

/* The send is acknowledged, so nothing but a timer can notice the death. */
CASE(a_dead_peer_wakes_a_thread_that_fell_asleep_before_the_send) {
    pthread_t sender;
    wait_object = FI_WAIT_FD;
    pid_t victim = open_with_victim();
    OK(receive_with(a, MIB, B, MIB, RECEIVE, 0));
    EXPECT(a, RECEIVE, 0);
    OK(pthread_create(&sender, NULL, send_and_kill, &victim));
    const double began = now();
    EQUAL(fi_cq_sread(a->cq, &got, 1, NULL, 10000), -FI_EAVAIL);
    CHECK(now() - began < 8);
    EXPECT(a, SEND, FI_EHOSTUNREACH);
    OK(pthread_join(sender, NULL));
}

CASE(a_dead_peer_fails_a_receive_in_progress) {
    end(open_with_victim());
    OK(receive_with(a, MIB, ANY, MIB, RECEIVE, 0));
    EXPECT(a, RECEIVE, FI_EHOSTUNREACH);
    EXPECT_NOTHING(a);
}

CASE(a_dead_peer_that_loses_only_injects_gives_an_entry_without_context) {
    end(open_with_victim());
    OK(fi_tinject(a->ep, out, 9, B, TAG));
    EXPECT(a, 0, FI_EHOSTUNREACH);
}

CASE(a_close_that_loses_an_inject_fails) {
    end(open_with_victim());
    OK(fi_tinject(a->ep, out, 9, B, TAG));
    EQUAL(fi_close(&a->ep->fid), -FI_EHOSTUNREACH);
    a->ep = NULL;
}

CASE(under_a_launcher_a_lost_inject_ends_the_process) {
    int status;
    setenv("PMI_RANK", "0", 1);
    if (!fork()) {
        end(open_with_victim());
        OK(fi_tinject(a->ep, out, 9, B, TAG));
        fi_cq_sread(a->cq, &got, 1, NULL, 20000);
        _exit(0);
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}

CASE(under_a_launcher_a_peer_of_another_wire_version_ends_the_process) {
    int status;
    setenv("PMI_RANK", "0", 1);
    if (!fork()) {
        char name[FI_NAME_MAX];
        size_t length = sizeof name;
        open_nodes(1, ALL_CAPS, 0);
        OK(fi_getname(&a->ep->fid, name, &length));
        name[0]--;
        fi_av_insert(a->av, name, 1, NULL, 0, NULL);
        _exit(0);
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM);
}

CASE(a_peer_that_closes_fails_sends_and_leaves_receives_to_be_cancelled) {
    open_nodes(2, ALL_CAPS, 0);
    OK(send_with(a, MIB, B, TAG, SEND, FI_MATCH_COMPLETE));
    OK(receive_with(a, 9, B, TAG, RECEIVE, 0));
    settle(a, b);
    close_node(b);
    EXPECT(a, SEND, FI_ECONNRESET);
    OK(fi_cancel(&a->ep->fid, ID(RECEIVE)));
    EXPECT(a, RECEIVE, FI_ECANCELED);
}
