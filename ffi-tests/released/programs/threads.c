/* One context used by several threads at once. */
#include "common.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

enum { THREADS = 4, FRAGMENTS = 5000 };

static void run_threads(void *(*body)(void *), void (*meanwhile)(void)) {
    pthread_t threads[THREADS];
    for (uintptr_t index = 0; index < THREADS; index++)
        CHECK(pthread_create(&threads[index], NULL, body, (void *)index) == 0);
    if (meanwhile) meanwhile();
    for (size_t index = 0; index < THREADS; index++) CHECK(pthread_join(threads[index], NULL) == 0);
}

static atomic_int handlers_running, delivered, completed;
static size_t next_from[THREADS];

static size_t length_of(size_t number) {
    return number % 500 == 0 ? 100 * KIB : number % 300;
}

/* The tag is the sending thread's number. */
static void receive_alone(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    CHECK(arg == NULL && peer == bob->peer);
    EQUAL(handlers_running++, 0);
    size_t number = next_from[tag]++;
    CHECK(length == length_of(number) && holds(data, length, number + tag));
    if (number % 100 == 0) sched_yield();
    handlers_running--;
    delivered++;
}

static void release(void *data, int status) {
    OK(status);
    free(data);
    completed++;
}

static void *send_and_poll(void *arg) {
    uint8_t tag = (uintptr_t)arg;
    for (size_t number = 0; number < FRAGMENTS; number++) {
        struct iovec part = {patterned(length_of(number), number + tag), length_of(number)};
        int status = seqlane_sendv(alice->lane, alice->peer, tag, &part, 1, 0, release, part.iov_base);
        if (status != SEQLANE_PENDING) release(part.iov_base, status);
        if (number % 16 == 0) poll_node(alice), poll_node(bob);
    }
    POLL_UNTIL(delivered == THREADS * FRAGMENTS && completed == THREADS * FRAGMENTS);
    return NULL;
}

CASE(threads_send_and_poll_at_once_and_callbacks_take_turns) {
    open_pair(NULL);
    for (int tag = 0; tag < THREADS; tag++) OK(seqlane_set_handler(bob->lane, tag, receive_alone, NULL));
    run_threads(send_and_poll, NULL);
}

static seqlane_t *doomed;
static atomic_int accepted, finished;

static void count_finished(void *arg, int status) {
    CHECK(arg == NULL && status == SEQLANE_ERR_REFUSED);
    finished++;
}

static void *work_until_stale(void *arg) {
    int status;
    while ((status = seqlane_fetch_add(doomed, alice->peer, 0, 0, 1, NULL, count_finished, NULL)) == SEQLANE_PENDING) {
        accepted++;
        status = seqlane_progress(doomed);
        CHECK(status >= 0 || status == SEQLANE_ERR_STALE);
    }
    EQUAL(status, SEQLANE_ERR_STALE);
    return arg;
}

static void close_in_mid_work(void) {
    REPEAT_UNTIL (usleep(1000), accepted > 2000);
    double start = now();
    OK(close_node(alice));
    CHECK(now() - start < 5);
}

CASE(close_may_race_with_other_calls) {
    open_pair(NULL);
    doomed = alice->lane;
    run_threads(work_until_stale, close_in_mid_work);
    EQUAL(finished, accepted);
}

static atomic_bool is_in_handler, has_called;

static void await_other_threads(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    is_in_handler = true;
    REPEAT_UNTIL (usleep(100), has_called);
    receive_next(arg, peer, tag, data, length);
}

static void *call_during_handler(void *arg) {
    if (arg) return NULL;
    REPEAT_UNTIL (usleep(100), is_in_handler);
    EQUAL(seqlane_progress(bob->lane), 0);
    OK(seqlane_set_handler(bob->lane, TAG, receive_next, bob));
    OK(send_next(bob, 10, 0));
    has_called = true;
    return NULL;
}

static void deliver(void) {
    POLL_UNTIL(bob->received && alice->received);
}

CASE(a_callback_holds_no_lock) {
    open_pair(NULL);
    OK(seqlane_set_handler(bob->lane, TAG, await_other_threads, bob));
    OK(send_next(alice, 10, 0));
    run_threads(call_during_handler, deliver);
}

/* If the background thread took SIGUSR1, its default action would end the process. */
CASE(signals_are_left_to_the_application) {
    connect_pair(NULL);
    sigset_t wanted;
    int signal;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &wanted, NULL);
    kill(getpid(), SIGUSR1);
    usleep(20000);
    CHECK(sigwait(&wanted, &signal) == 0 && signal == SIGUSR1);
}
