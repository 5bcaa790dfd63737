/* Sleeping: in seqlane_wait, and on the descriptor. A lost wake-up is a hang, which the alarm ends. */
#include "common.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/resource.h>

enum { FOR_EVER = -1, MILLISECOND = 1000, ECHO = 1, COUNT_TAG = 2 };

__attribute__((constructor)) static void limit_time(void) {
    alarm(55);
}

static int wait_in(struct node *node, int64_t microseconds) {
    int count = seqlane_wait(node->lane, microseconds);
    COMPARE(count, >=, 0);
    return count;
}

static pthread_t start(void *(*body)(void *), void *arg) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, body, arg));
    return thread;
}

static int descriptor_of(struct node *node) {
    int fd;
    OK(seqlane_wait_fd(node->lane, &fd));
    return fd;
}

static bool is_readable(int fd, int milliseconds) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

/* ---- A thread that sleeps for a node, in one of the ways, until it is stopped ---- */

enum way { IN_WAIT, ON_LEVEL, ON_EDGE };

struct sleeper {
    struct node *node;
    enum way way;
    atomic_bool is_stopped;
    pthread_t thread;
};

static void *sleep_until_stopped(void *arg) {
    struct sleeper *sleeper = arg;
    struct epoll_event event = {.events = EPOLLIN | (sleeper->way == ON_EDGE ? EPOLLET : 0)};
    int epoll = epoll_create1(0);
    CHECK(sleeper->way == IN_WAIT || !epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor_of(sleeper->node), &event));
    while (!sleeper->is_stopped) {
        if (sleeper->way != IN_WAIT) EQUAL(epoll_wait(epoll, &event, 1, -1), 1);
        wait_in(sleeper->node, sleeper->way == IN_WAIT ? FOR_EVER : 0);
    }
    close(epoll);
    return NULL;
}

static void start_sleeper(struct sleeper *sleeper, struct node *node, enum way way) {
    *sleeper = (struct sleeper){.node = node, .way = way};
    sleeper->thread = start(sleep_until_stopped, sleeper);
}

static void stop_sleeper(struct sleeper *sleeper) {
    sleeper->is_stopped = true;
    OK(seqlane_wake(sleeper->node->lane));
    CHECK(!pthread_join(sleeper->thread, NULL));
}

static void echo(void *node, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    (void)tag;
    OK(seqlane_send(((struct node *)node)->lane, peer, COUNT_TAG, data, length, 0));
}

static atomic_long echoes[4];

static void count_echo(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    (void)arg, (void)peer, (void)tag;
    EQUAL(length, 1);
    echoes[*(const uint8_t *)data]++;
}

static void open_echoing_pair(const char *const *settings) {
    open_pair(settings);
    OK(seqlane_set_handler(bob->lane, ECHO, echo, bob));
    OK(seqlane_set_handler(alice->lane, COUNT_TAG, count_echo, NULL));
}

static void ask_for_echoes(uint8_t asker, int rounds) {
    for (int round = 0; round < rounds; round++) {
        long before = echoes[asker];
        OK(seqlane_send(alice->lane, alice->peer, ECHO, &asker, 1, round % 2 ? SEQLANE_MORE : 0));
        while (echoes[asker] == before) wait_in(alice, FOR_EVER);
    }
}

/* ---- Cases ---- */

CASE(a_wait_lasts_until_its_timeout_and_a_wake_up_is_kept_for_the_next) {
    connect_pair(NULL);
    for (int round = 0; round < 2; round++) {
        double began = now();
        EQUAL(wait_in(alice, 50 * MILLISECOND), 0);
        CHECK(now() - began >= 0.05);
        OK(seqlane_wake(alice->lane));
        OK(seqlane_wake(alice->lane));
        EQUAL(wait_in(alice, round ? INT64_MAX : FOR_EVER), 0);
    }
    EQUAL(wait_in(alice, 0), 0);
    OK(send_next(bob, 8, 0));
    EQUAL(wait_in(alice, FOR_EVER), 1);
}

CASE(bad_arguments_are_refused) {
    int fd;
    alice = open_node("alice", NULL);
    FAILS(seqlane_wait_fd(alice->lane, NULL), SEQLANE_ERR_ARGUMENT, "fd");
    FAILS(seqlane_wait(NULL, FOR_EVER), SEQLANE_ERR_ARGUMENT, "context");
    FAILS(seqlane_wake(NULL), SEQLANE_ERR_ARGUMENT, "context");
    OK(seqlane_send(alice->lane, add_peer(alice, alice), ECHO, NULL, 0, 0));
    FAILS(seqlane_wait(alice->lane, FOR_EVER), SEQLANE_ERR_NO_HANDLER, "tag 1");
    seqlane_t *stale = alice->lane;
    OK(close_node(alice));
    EQUAL(seqlane_wait_fd(stale, &fd), SEQLANE_ERR_STALE);
}

CASE(sleepers_of_each_kind_answer_quick_and_sparse_requests) {
    open_echoing_pair(NULL);
    for (enum way way = IN_WAIT; way <= ON_EDGE; way++) {
        struct sleeper server;
        start_sleeper(&server, bob, way);
        ask_for_echoes(0, 2000);
        /* Around the time at which the background thread takes over. */
        for (int pause = 0; pause < 8 * MILLISECOND; pause += 400) {
            usleep(pause);
            ask_for_echoes(0, 1);
        }
        stop_sleeper(&server);
    }
}

static void *ask_in_thread(void *asker) {
    ask_for_echoes((uintptr_t)asker, 1500);
    return NULL;
}

CASE(threads_that_run_each_others_callbacks_all_wake) {
    struct sleeper server;
    pthread_t askers[COUNT(echoes)];
    open_echoing_pair(NULL);
    start_sleeper(&server, bob, IN_WAIT);
    for (size_t index = 0; index < COUNT(askers); index++) askers[index] = start(ask_in_thread, (void *)index);
    for (size_t index = 0; index < COUNT(askers); index++) CHECK(!pthread_join(askers[index], NULL));
    stop_sleeper(&server);
}

enum { RELAY_RUNNERS = 3, RELAY_STEPS = 15000 };
static atomic_long baton;

static void *run_relay(void *first) {
    for (long step = (long)first; step < RELAY_STEPS; step += RELAY_RUNNERS) {
        while (baton != step) wait_in(alice, FOR_EVER);
        baton++;
        OK(seqlane_wake(alice->lane));
    }
    return NULL;
}

CASE(no_thread_takes_another_threads_wake_up) {
    pthread_t runners[RELAY_RUNNERS];
    alice = open_node("alice", NULL);
    for (long index = 0; index < RELAY_RUNNERS; index++) runners[index] = start(run_relay, (void *)index);
    for (long index = 0; index < RELAY_RUNNERS; index++) CHECK(!pthread_join(runners[index], NULL));
    EQUAL(baton, RELAY_STEPS);
}

CASE(what_another_thread_leaves_held_is_sent_by_the_sleeper) {
    connect_pair(NULL);
    for (enum way way = IN_WAIT; way <= ON_EDGE; way++) {
        struct sleeper sleeper;
        start_sleeper(&sleeper, alice, way);
        usleep(20 * MILLISECOND);
        OK(send_next(alice, 8, SEQLANE_MORE));
        REPEAT_UNTIL (wait_in(bob, 5000 * MILLISECOND), bob->received == alice->sent);
        stop_sleeper(&sleeper);
    }
}

CASE(a_refused_send_and_a_pending_probe_can_be_waited_for) {
    struct sleeper reader;
    open_pair(NULL);
    while (seqlane_probe(alice->lane, alice->peer) == SEQLANE_PENDING) wait_in(alice, FOR_EVER);
    while (send_next(alice, 256 * KIB, 0) == SEQLANE_OK) continue;
    start_sleeper(&reader, bob, IN_WAIT);
    while (alice->sent < 100)
        if (send_next(alice, 256 * KIB, 0) == SEQLANE_ERR_AGAIN) wait_in(alice, FOR_EVER);
    OK(close_node(alice));
    stop_sleeper(&reader);
    REPEAT_UNTIL (poll_node(bob), bob->received == 100);
}

/* It can complete only if the target serves it. */
static void add_to(uint64_t key) {
    struct completion added = {0};
    EQUAL(seqlane_fetch_add(alice->lane, alice->peer, key, 0, 1, NULL, note_completion, &added), SEQLANE_PENDING);
    while (!added.calls) wait_in(alice, FOR_EVER);
    OK(added.status);
}

CASE(a_target_serves_while_it_sleeps_and_while_it_computes_afterwards) {
    uint64_t word = 0, key;
    open_pair(NULL);
    OK(seqlane_register(bob->lane, &word, sizeof word, SEQLANE_ALLOW_ATOMIC, &key));
    for (enum way way = IN_WAIT; way <= ON_EDGE; way++) {
        struct sleeper target;
        start_sleeper(&target, bob, way);
        usleep(20 * MILLISECOND);
        add_to(key);
        usleep(20 * MILLISECOND);
        stop_sleeper(&target);
        add_to(key);
    }
    OK(seqlane_deregister(bob->lane, key));
    EQUAL(word, 6);
}

static void ask_from_handler(void *is_done, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    (void)peer, (void)tag, (void)data, (void)length;
    ask_for_echoes(0, 100);
    *(atomic_bool *)is_done = true;
}

CASE(a_handler_may_wait_while_other_threads_do) {
    struct sleeper server, other;
    open_echoing_pair(NULL);
    start_sleeper(&server, bob, IN_WAIT);
    start_sleeper(&other, alice, IN_WAIT);
    for (int round = 0; round < 10; round++) {
        atomic_bool is_done = false;
        OK(seqlane_set_handler(alice->lane, ECHO, ask_from_handler, &is_done));
        OK(seqlane_send(bob->lane, bob->peer, ECHO, NULL, 0, 0));
        while (!is_done) wait_in(alice, FOR_EVER);
    }
    stop_sleeper(&other);
    stop_sleeper(&server);
}

static atomic_bool is_asked, is_answered;

static void ask_another_thread(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    (void)arg, (void)peer, (void)tag, (void)data, (void)length;
    /* By then the other thread sleeps. */
    usleep(100 * MILLISECOND);
    is_asked = true;
    while (!is_answered) wait_in(alice, FOR_EVER);
}

static void *answer_the_handler(void *arg) {
    usleep(50 * MILLISECOND);
    while (!is_asked) wait_in(alice, FOR_EVER);
    is_answered = true;
    OK(seqlane_wake(alice->lane));
    return arg;
}

CASE(a_handler_that_waits_wakes_those_who_wait_for_it) {
    connect_pair(NULL);
    OK(seqlane_set_handler(alice->lane, ECHO, ask_another_thread, NULL));
    OK(seqlane_send(bob->lane, bob->peer, ECHO, NULL, 0, 0));
    usleep(200 * MILLISECOND);
    pthread_t other = start(answer_the_handler, NULL);
    while (!is_answered) wait_in(alice, FOR_EVER);
    CHECK(!pthread_join(other, NULL));
}

CASE(the_descriptor_is_readable_from_an_event_until_it_is_served) {
    connect_pair(NULL);
    int fd = descriptor_of(alice);
    EQUAL(descriptor_of(alice), fd);
    CHECK(is_readable(fd, 0));
    REPEAT_UNTIL (wait_in(alice, 0), !is_readable(fd, 20));
    OK(seqlane_wake(alice->lane));
    CHECK(is_readable(fd, 0) && is_readable(fd, 0));
    REPEAT_UNTIL (wait_in(alice, 0), !is_readable(fd, 20));
    OK(send_next(bob, 8, 0));
    /* By now the background thread has emptied the socket. */
    usleep(50 * MILLISECOND);
    CHECK(is_readable(fd, 5000));
    REPEAT_UNTIL (wait_in(alice, 0), alice->received == bob->sent);
    REPEAT_UNTIL (wait_in(alice, 0), !is_readable(fd, 20));
}

static void *look_twice(void *arg) {
    wait_in(alice, 0);
    wait_in(alice, 0);
    return arg;
}

CASE(another_threads_wait_takes_nothing_from_the_descriptor) {
    connect_pair(NULL);
    int fd = descriptor_of(alice);
    for (int round = 0; round < 2; round++) {
        REPEAT_UNTIL (wait_in(alice, 0), !is_readable(fd, 20));
        OK(round ? send_next(bob, 8, 0) : seqlane_wake(alice->lane));
        do CHECK(!pthread_join(start(look_twice, NULL), NULL));
        while (alice->received != bob->sent);
        CHECK(is_readable(fd, 0));
    }
}

static void *serve_edges_until_quiet(void *fd) {
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    int epoll = epoll_create1(0);
    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, *(int *)fd, &event));
    while (is_readable(*(int *)fd, 20)) {
        EQUAL(epoll_wait(epoll, &event, 1, -1), 1);
        wait_in(alice, 0);
    }
    close(epoll);
    return NULL;
}

CASE(the_descriptor_may_be_handed_to_another_thread) {
    alice = open_node("alice", NULL);
    int fd = descriptor_of(alice);
    CHECK(is_readable(fd, 0));
    CHECK(!pthread_join(start(serve_edges_until_quiet, &fd), NULL));
    CHECK(!is_readable(fd, 0));
}

static void *wait_until_closed(void *context) {
    int status;
    while ((status = seqlane_wait(context, FOR_EVER)) == 0) continue;
    EQUAL(status, SEQLANE_ERR_STALE);
    return NULL;
}

CASE(closing_ends_the_waits_of_other_threads) {
    for (int pause = 0; pause < 2 * MILLISECOND; pause += 100, node_count--) {
        alice = open_node("alice", NULL);
        pthread_t first = start(wait_until_closed, alice->lane), second = start(wait_until_closed, alice->lane);
        usleep(pause);
        OK(close_node(alice));
        CHECK(!pthread_join(first, NULL) && !pthread_join(second, NULL));
    }
}

static atomic_bool has_returned;

static void *wait_once(void *arg) {
    EQUAL(wait_in(alice, FOR_EVER), 0);
    has_returned = true;
    return arg;
}

static void ignore(int number) {
    (void)number;
}

CASE(a_signal_ends_a_wait) {
    alice = open_node("alice", NULL);
    signal(SIGUSR1, ignore);
    pthread_t thread = start(wait_once, NULL);
    REPEAT_UNTIL ((pthread_kill(thread, SIGUSR1), usleep(MILLISECOND)), has_returned);
    CHECK(!pthread_join(thread, NULL));
}

static long sleeps_so_far(void) {
    struct rusage usage;
    CHECK(!getrusage(RUSAGE_SELF, &usage));
    return usage.ru_nvcsw;
}

/* It counts the sleeps of all threads of a blocked and a watching node, and one of its own. */
CASE(idle_sleepers_wake_less_than_once_a_second) {
    struct sleeper blocked, watching;
    open_echoing_pair(NULL);
    start_sleeper(&watching, bob, ON_LEVEL);
    ask_for_echoes(0, 100);
    start_sleeper(&blocked, alice, IN_WAIT);
    /* Sockets that the echoes opened are closed, once, two seconds later. */
    usleep(2400 * MILLISECOND);
    long before = sleeps_so_far();
    clock_t used = clock();
    sleep(2);
    COMPARE(sleeps_so_far() - before, <=, 2);
    COMPARE(clock() - used, <, CLOCKS_PER_SEC / 100);
    stop_sleeper(&blocked);
    stop_sleeper(&watching);
}
