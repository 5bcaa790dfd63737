/* Sleeping on a queue or a counter. A wake-up that is lost shows as a wait that takes all of PATIENCE. */
#include "common.h"
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>

enum { SEND = 1, RECEIVE, TAG = 7, PATIENCE_MS = 8000 };

static void begin(size_t count) {
    alarm(60);
    wait_object = FI_WAIT_FD;
    open_nodes(count, ALL_CAPS, 0);
}

static pthread_t spawn(void *(*body)(void *), void *argument) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, body, argument));
    return thread;
}

static bool is_readable(struct fid_cq *cq, int milliseconds) {
    struct pollfd watched = {.events = POLLIN};
    OK(fi_control(&cq->fid, FI_GETWAIT, &watched.fd));
    return poll(&watched, 1, milliseconds) == 1;
}

static int try_wait(struct node *node, struct fid_cq *cq) { return fi_trywait(node->fabric, (struct fid *[]){&cq->fid}, 1); }

/* The context of the next entry, by either way of sleeping. */
static void *await(struct node *node, struct fid_cq *cq, bool on_descriptor) {
    struct fi_cq_err_entry entry = {0};
    for (const double began = now();;) {
        ssize_t count = on_descriptor ? fi_cq_read(cq, &entry, 1) : fi_cq_sread(cq, &entry, 1, NULL, PATIENCE_MS);
        /* Another thread may take an error first. */
        if (count == -FI_EAVAIL) count = fi_cq_readerr(cq, &entry, 0);
        CHECK(now() - began < PATIENCE_MS / 1000.0);
        if (count == 1) return entry.op_context;
        EQUAL(count, -FI_EAGAIN);
        if (on_descriptor && !try_wait(node, cq)) CHECK(is_readable(cq, PATIENCE_MS));
    }
}

/* Lets the last ACKs pass. */
static void fall_silent(struct node *node) {
    while (try_wait(node, node->cq) || is_readable(node->cq, 50)) EQUAL(fi_cq_read(node->cq, &got, 1), -FI_EAGAIN);
}

CASE(the_descriptor_is_quiet_until_there_is_something_to_read) {
    begin(2);
    EACH_SIZE(size) {
        refill();
        OK(receive_with(b, size, A, TAG, RECEIVE, 0));
        fall_silent(b);
        OK(send_with(a, size, B, TAG, SEND, FI_DELIVERY_COMPLETE));
        EQUAL(await(a, a->cq, true), ID(SEND));
        /* The thread of `b` has taken the packets, so only the entry can tell. */
        CHECK(is_readable(b->cq, PATIENCE_MS));
        EQUAL(try_wait(b, b->cq), -FI_EAGAIN);
        EQUAL(await(b, b->cq, true), ID(RECEIVE));
        ARRIVED(size);
    }
    const double began = now();
    EQUAL(fi_cq_sread(b->cq, &got, 1, NULL, 30), -FI_EAGAIN);
    CHECK(now() - began >= 0.03 && now() - began < 4);
}

enum { ROUNDS = 1500 };

/* The pauses sweep across the peer's falling asleep, and now and then across its thread's taking over. */
static void *exchange(void *argument) {
    struct node *node = argument;
    for (int round = 0, number = -1; round < ROUNDS; round++) {
        OK(fi_trecv(node->ep, &number, sizeof number, NULL, ANY, TAG, 0, ID(RECEIVE)));
        for (int turn = 0; turn < 2; turn++) {
            if (turn != node - nodes) EQUAL(await(node, node->cq, round > ROUNDS / 2 && round % 2), ID(RECEIVE));
            else {
                for (double end = now() + (round % 97 ? round % 41 * 1e-6 : round * 5e-6); now() < end;) continue;
                OK(fi_tinject(node->ep, &round, sizeof round, node == a ? B : A, TAG));
            }
        }
        EQUAL(number, round);
    }
    return NULL;
}

CASE(no_arrival_is_slept_through) {
    begin(2);
    pthread_t peer = spawn(exchange, b);
    exchange(a);
    OK(pthread_join(peer, NULL));
}

static int awake;

static void await_sleepers(int count) {
    for (double began = now(); __atomic_load_n(&awake, __ATOMIC_SEQ_CST) < count; sched_yield()) CHECK(now() - began < 6);
}

static void *take_entries(void *on_descriptor) {
    for (void *context = NULL; context != ID(SEND); __atomic_fetch_add(&awake, 1, __ATOMIC_SEQ_CST))
        context = await(a, a->cq, on_descriptor);
    return NULL;
}

/* No packet comes with a cancelled receive. */
CASE(no_entry_of_another_thread_is_slept_through) {
    begin(1);
    pthread_t sleepers[] = {spawn(take_entries, NULL), spawn(take_entries, NULL), spawn(take_entries, ID(true))};
    for (int round = 0; round < ROUNDS + 3; round++) {
        void *context = ID(round < ROUNDS ? RECEIVE : SEND);
        OK(fi_trecv(a->ep, NULL, 0, NULL, ANY, TAG, 0, context) || fi_cancel(&a->ep->fid, context));
        if (round % 3 == 2) await_sleepers(round + 1);
    }
    for (size_t i = 0; i < COUNT(sleepers); i++) OK(pthread_join(sleepers[i], NULL));
}

static void *await_signals(void *count) {
    for (uintptr_t i = 0; i < (uintptr_t)count; i++) {
        EQUAL(fi_cq_sread(a->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), -FI_EAGAIN);
        __atomic_fetch_add(&awake, 1, __ATOMIC_SEQ_CST);
    }
    return NULL;
}

CASE(a_signal_ends_every_wait_or_the_next) {
    begin(1);
    OK(fi_cq_signal(a->cq));
    await_signals(ID(1));
    fall_silent(a);
    OK(fi_cq_signal(a->cq));
    CHECK(is_readable(a->cq, 0));
    EQUAL(try_wait(a, a->cq), -FI_EAGAIN);
    fall_silent(a);

    pthread_t sleepers[] = {spawn(await_signals, ID(1)), spawn(await_signals, ID(1)), spawn(await_signals, ID(1))};
    usleep(500000);
    EQUAL(awake, 1);
    OK(fi_cq_signal(a->cq));
    await_sleepers(4);
    for (size_t i = 0; i < COUNT(sleepers); i++) OK(pthread_join(sleepers[i], NULL));

    pthread_t sleeper = spawn(await_signals, ID(ROUNDS));
    for (int round = 1; round <= ROUNDS; round++) {
        OK(fi_cq_signal(a->cq));
        await_sleepers(4 + round);
    }
    OK(pthread_join(sleeper, NULL));
}

static void *await_receive(void *node) {
    EQUAL(await(node, ((struct node *)node)->cq, node == a), ID(RECEIVE));
    return NULL;
}

static void *await_count(void *count) {
    OK(fi_cntr_wait(c->counter, (uintptr_t)count, PATIENCE_MS));
    return NULL;
}

static long sleeps_and_cpu_ms(long *cpu_ms) {
    struct rusage usage;
    OK(getrusage(RUSAGE_SELF, &usage));
    *cpu_ms = clock() / (CLOCKS_PER_SEC / 1000);
    return usage.ru_nvcsw;
}

/* Three endpoints, each with a peer, a sleeper and a thread of its own. `b` and `c` did not ask for descriptors. */
CASE(idle_waiters_wake_less_than_once_a_second) {
    long cpu_before, cpu_after;
    for (int i = 0; i < 3; i++) wait_object = i ? FI_WAIT_UNSPEC : FI_WAIT_FD, open_node(&nodes[i], ALL_CAPS, 0);
    for (int i = 0; i < 9; i++) introduce(&nodes[i / 3], &nodes[i % 3]);
    settle(a, b), settle(b, c), settle(c, a);
    for (int i = 0; i < 3; i++) OK(receive_with(&nodes[i], 0, ANY, TAG, RECEIVE, 0));
    pthread_t sleepers[] = {spawn(await_receive, a), spawn(await_receive, b),
                            spawn(await_count, ID(fi_cntr_read(c->counter) + 1))};
    sleep(1);
    const long before = sleeps_and_cpu_ms(&cpu_before);
    sleep(3);
    /* One is this thread's own. */
    CHECK(sleeps_and_cpu_ms(&cpu_after) - before - 1 < 3 * 3);
    CHECK(cpu_after - cpu_before < 100);
    const double began = now();
    for (int i = 0; i < 3; i++) OK(fi_tinject(b->ep, NULL, 0, i, TAG));
    for (size_t i = 0; i < COUNT(sleepers); i++) OK(pthread_join(sleepers[i], NULL));
    CHECK(now() - began < 3);
}

/* Each message is left a while for its receive, and no packet tells when that is over. */
CASE(a_sleeping_receiver_still_reads_long_messages) {
    begin(2);
    OK(receive_with(b, 0, ANY, TAG + 1, RECEIVE, 0));
    pthread_t sleeper = spawn(await_receive, b);
    for (int i = 0; i < 8 + 12; i++) {
        OK(send_with(a, MIB, B, TAG, SEND, 0));
        EQUAL(await(a, a->cq, false), ID(SEND));
    }
    OK(fi_tinject(a->ep, NULL, 0, B, TAG + 1));
    OK(pthread_join(sleeper, NULL));
}

static void *await_two(void *unused) {
    await_receive(a);
    await_receive(a);
    return unused;
}

CASE(endpoints_may_join_and_leave_a_queue_under_its_sleeper) {
    struct fid_ep *second;
    struct fid_cq *sent;
    begin(2);
    pthread_t sleeper = spawn(await_two, NULL);
    usleep(20000);
    OK(fi_cq_open(a->domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_FD}, &sent, NULL));
    OK(fi_endpoint(a->domain, a->info, &second, NULL) || fi_ep_bind(second, &a->av->fid, 0));
    OK(fi_ep_bind(second, &a->cq->fid, FI_RECV) || fi_ep_bind(second, &sent->fid, FI_SEND) || fi_enable(second));
    OK(fi_getname(&second->fid, c->name, &(size_t){sizeof c->name}));
    introduce(a, c);
    OK(fi_trecv(second, in, MIB, NULL, ANY, TAG, 0, ID(RECEIVE)));
    OK(fi_tsend(second, out, MIB, NULL, C, TAG, ID(SEND)));
    EQUAL(await(a, sent, true), ID(SEND));
    OK(fi_close(&second->fid) || fi_close(&sent->fid));
    ARRIVED(MIB);
    OK(receive_with(a, 0, ANY, TAG, RECEIVE, 0) || fi_tinject(b->ep, NULL, 0, A, TAG));
    OK(pthread_join(sleeper, NULL));
}
