/* Times a ping-pong of 8 bytes between two processes that sleep for each message: in TCP's recv, in seqlane_wait,
 * and in epoll_wait on either. The ways take turns, and each figure is the median of three runs.
 *
 *   ping_pong                   over loopback
 *   ping_pong NAMESPACE IP      the echoing process enters that network namespace, where it has that address */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <seqlane.h>

enum { RUNS = 3, TURNS = 10, ROUNDS = 2000, TIME_LIMIT_S = 120 };
enum way { TCP_RECV, SEQLANE_WAIT, TCP_EPOLL, SEQLANE_EPOLL, WAYS };
static const char *const WAY_NAMES[WAYS] = {"TCP, recv", "seqlane_wait", "TCP, epoll", "seqlane, epoll"};

static bool is_client;
static int tcp, tcp_epoll;

/* One context is only waited in, and the other only watched. */
static struct lane {
    seqlane_t *context;
    seqlane_peer_t peer;
    int epoll;
    long arrivals, taken;
} lanes[2];

#define NEED(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static void check(int status) {
    if (status >= 0) return;
    fprintf(stderr, "ping_pong: %s\n", seqlane_last_error());
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void note_arrival(void *lane, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    (void)peer, (void)tag, (void)data, (void)length;
    ((struct lane *)lane)->arrivals++;
}

static int epoll_of(int fd) {
    int epoll = epoll_create1(0);
    NEED(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}));
    return epoll;
}

static void sleep_on(int epoll) {
    NEED(epoll_wait(epoll, &(struct epoll_event){0}, 1, -1) == 1);
}

static void open_lane(struct lane *lane) {
    char theirs[SEQLANE_ADDRESS_MAX] = {0};
    const void *ours;
    size_t length;
    check(seqlane_open(NULL, &lane->context));
    check(seqlane_set_handler(lane->context, 0, note_arrival, lane));
    check(seqlane_address(lane->context, &ours, &length));
    NEED(send(tcp, memcpy(theirs, ours, length), sizeof theirs, 0) == sizeof theirs);
    NEED(recv(tcp, theirs, sizeof theirs, MSG_WAITALL) == sizeof theirs);
    check(seqlane_add_peer(lane->context, theirs, sizeof theirs, &lane->peer));
}

static void give(enum way way) {
    struct lane *lane = &lanes[way == SEQLANE_EPOLL];
    if (way == TCP_RECV || way == TCP_EPOLL)
        NEED(send(tcp, "12345678", 8, 0) == 8);
    else
        check(seqlane_send(lane->context, lane->peer, 0, "12345678", 8, 0));
}

static void take(enum way way) {
    struct lane *lane = &lanes[way == SEQLANE_EPOLL];
    if (way == TCP_RECV || way == TCP_EPOLL) {
        if (way == TCP_EPOLL) sleep_on(tcp_epoll);
        NEED(recv(tcp, (char[8]){0}, 8, MSG_WAITALL) == 8);
        return;
    }
    while (lane->arrivals == lane->taken) {
        if (way == SEQLANE_EPOLL) sleep_on(lane->epoll);
        check(seqlane_wait(lane->context, way == SEQLANE_EPOLL ? 0 : -1));
    }
    lane->taken++;
}

/* Returns the one-way time, in microseconds. */
static double play(enum way way, int rounds) {
    double start = now();
    for (int round = 0; round < rounds; round++) {
        if (is_client) give(way);
        take(way);
        if (!is_client) give(way);
    }
    return (now() - start) * 1e6 / (2 * rounds);
}

static int by_size(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static void pin(int core) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    NEED(!sched_setaffinity(0, sizeof cores, &cores));
}

static void compare(const char *placement) {
    double times[WAYS][RUNS] = {0};
    for (int turn = 0; turn < RUNS * TURNS; turn++)
        for (enum way way = 0; way < WAYS; way++) {
            play(way, ROUNDS / 10);
            times[way][turn / TURNS] += play(way, ROUNDS) / TURNS;
        }
    for (enum way way = 0; way < WAYS && is_client; way++) {
        qsort(times[way], RUNS, sizeof **times, by_size);
        printf("| %s | %s | %.1f (%.1f to %.1f) | %.2f |\n", placement, WAY_NAMES[way], times[way][RUNS / 2],
               times[way][0], times[way][RUNS - 1], times[way][RUNS / 2] / times[TCP_RECV][RUNS / 2]);
    }
}

/* Forks, and joins the two processes by `tcp`. */
static void split(const char *namespace, const char *ip) {
    struct sockaddr_in name = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(ip)};
    int news[2];
    NEED(!pipe(news));
    pid_t child = fork();
    NEED(child >= 0);
    is_client = child > 0;
    alarm(TIME_LIMIT_S);
    close(news[is_client]);
    if (is_client) {
        NEED(read(news[0], &name, sizeof name) == sizeof name);
        NEED(!connect(tcp = socket(AF_INET, SOCK_STREAM, 0), (void *)&name, sizeof name));
    } else {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        NEED(!namespace || !setns(open(namespace, O_RDONLY), CLONE_NEWNET));
        int listener = socket(AF_INET, SOCK_STREAM, 0);
        NEED(!bind(listener, (void *)&name, sizeof name) && !listen(listener, 1));
        NEED(!getsockname(listener, (void *)&name, &(socklen_t){sizeof name}));
        NEED(write(news[1], &name, sizeof name) == sizeof name);
        NEED((tcp = accept(listener, NULL, NULL)) >= 0);
    }
    NEED(!setsockopt(tcp, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
}

int main(int argc, char **argv) {
    split(argc == 3 ? argv[1] : NULL, argc == 3 ? argv[2] : "127.0.0.1");
    open_lane(&lanes[0]);
    open_lane(&lanes[1]);
    int fd;
    check(seqlane_wait_fd(lanes[1].context, &fd));
    lanes[1].epoll = epoll_of(fd);
    tcp_epoll = epoll_of(tcp);

    cpu_set_t allowed;
    int cores[2], count = 0;
    NEED(!sched_getaffinity(0, sizeof allowed, &allowed));
    for (int core = 0; core < CPU_SETSIZE && count < 2; core++)
        if (CPU_ISSET(core, &allowed)) cores[count++] = core;
    if (is_client) puts("| Cores | Sleeps in | One way, us | Beside TCP's recv |\n|---|---|--:|--:|");
    compare("any");
    if (count == 2) pin(cores[is_client]), compare("one each");
    pin(cores[0]), compare("shared");
    check(seqlane_close(lanes[0].context));
    check(seqlane_close(lanes[1].context));
    wait(NULL);
}
