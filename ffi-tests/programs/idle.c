/* Polls that find nothing: what they cost, and that they miss nothing. */
#include "common.h"

#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static _Thread_local long reads;

/* Replaces the C library's, through which libseqlane reads its sockets, to count the calling thread's reads. */
long syscall(long number, ...) {
    static _Thread_local long (*real)(long, ...);
    if (!real) real = (long (*)(long, ...))dlsym(RTLD_NEXT, "syscall");
    long words[6];
    va_list arguments;
    va_start(arguments, number);
    for (size_t index = 0; index < COUNT(words); index++) words[index] = va_arg(arguments, long);
    va_end(arguments);
    reads += number == SYS_recvfrom || number == SYS_recvmsg || number == SYS_recvmmsg;
    return real(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

/* In 100 ms, from soon after an exchange. */
static long idle_reads(const char *const *settings) {
    connect_pair(settings);
    CHECK(reads > 0);
    long before = reads;
    for (double end = now() + 0.1; now() < end;) poll_node(alice);
    return reads - before;
}

/* An idle poll that slept through an arrival would leave it for 10 ms. Most must be seen within a few polls. */
static void *see_arrivals_at_once(void *arg) {
    int prompt = 0;
    for (int round = 0; round < 200; round++) {
        poll_for(0.0003);
        OK(send_next(bob, 8, 0));
        double sent_at = now();
        REPEAT_UNTIL (poll_node(alice), alice->received == bob->sent);
        prompt += now() - sent_at < 0.001;
    }
    COMPARE(prompt, >, 150);
    return arg;
}

CASE(idle_polls_leave_the_sockets_alone) {
    enum { SINGLE_ISSUER = 1 << 12, DEFER_TASKRUN = 1 << 13 };
    struct io_uring_params wanted = {.flags = SINGLE_ISSUER | DEFER_TASKRUN};
    if (syscall(SYS_io_uring_setup, 1, &wanted) < 0) SKIP("this kernel refuses io_uring, or is older than 6.1");
    COMPARE(idle_reads(NULL), <, 200);
    see_arrivals_at_once(NULL);
}

static void check_thinning(const char *const *settings) {
    long count = idle_reads(settings);
    COMPARE(count, >, 200);
    COMPARE(count, <, 11000);
    see_arrivals_at_once(NULL);
}

CASE(without_io_uring_reads_are_thinned) {
    check_thinning(SETTINGS("io_uring", "off"));
}

CASE(another_thread_may_take_over_the_polling) {
    open_pair(NULL);
    for (int turn = 0; turn < 3; turn++) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, see_arrivals_at_once, NULL) && !pthread_join(thread, NULL));
    }
    see_arrivals_at_once(NULL);
}

CASE(a_port_is_free_as_soon_as_its_idle_context_has_closed) {
    for (int round = 0; round < 20; round++) {
        alice = open_node("alice", SETTINGS("port_range", "47391-47391"));
        poll_for(0.001);
        OK(close_node(alice));
        node_count--;
    }
}

/* As a container does. It lasts for the process, so these cases come last. */
static void forbid_io_uring(unsigned action) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {COUNT(rules), rules};
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

CASE(where_io_uring_is_refused_reads_are_thinned) {
    forbid_io_uring(SECCOMP_RET_ERRNO | EPERM);
    check_thinning(SETTINGS("io_uring", "on"));
}

CASE(a_filter_that_kills_for_io_uring_is_not_provoked) {
    forbid_io_uring(SECCOMP_RET_KILL_PROCESS);
    check_thinning(NULL);
}
