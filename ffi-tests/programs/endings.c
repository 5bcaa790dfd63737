/* How contexts and peers end: orderly, by timeout, and by death. */
#include "common.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

/* Starts "victim" in another process, and returns its address. Call it before opening a context. */
static pid_t start_victim(uint8_t address[SEQLANE_ADDRESS_MAX]) {
    int channel[2];
    CHECK(pipe(channel) == 0);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        struct node *victim = open_node("victim", NULL);
        const void *own;
        size_t length;
        OK(seqlane_address(victim->lane, &own, &length));
        CHECK(write(channel[1], own, length) > 0);
        poll_for(30);
        _exit(1);
    }
    close(channel[1]);
    CHECK(read(channel[0], address, SEQLANE_ADDRESS_MAX) > 0);
    close(channel[0]);
    return child;
}

static void strike(pid_t child, int signal) {
    CHECK(kill(child, signal) == 0 && waitpid(child, NULL, WUNTRACED) == child);
}

/* Alice's peer becomes a victim that has answered her. */
static pid_t connect_to_victim(const char *const *settings) {
    uint8_t address[SEQLANE_ADDRESS_MAX] = {0};
    pid_t child = start_victim(address);
    alice = open_node("alice", settings);
    OK(seqlane_add_peer(alice->lane, address, sizeof address, &alice->peer));
    struct completion answer = {0};
    EQUAL(seqlane_fetch_add(alice->lane, alice->peer, 0, 0, 0, NULL, note_completion, &answer), SEQLANE_PENDING);
    POLL_UNTIL(answer.calls);
    EQUAL(answer.status, SEQLANE_ERR_REFUSED);
    poll_for(0.05);
    return child;
}

static struct completion pending[4];
static uint8_t large[MIB];
static uint64_t old = 99;

static void start_one_of_each(seqlane_done_fn done) {
    seqlane_t *lane = alice->lane;
    struct iovec part = {large, sizeof large};
    memset(pending, 0, sizeof pending);
    fill(large, sizeof large, alice->sent++);
    EQUAL(seqlane_sendv(lane, alice->peer, TAG, &part, 1, 0, done, &pending[0]), SEQLANE_PENDING);
    EQUAL(seqlane_put(lane, alice->peer, 1, 0, large, 8, done, &pending[1]), SEQLANE_PENDING);
    EQUAL(seqlane_get(lane, alice->peer, 1, 0, &old, 8, done, &pending[2]), SEQLANE_PENDING);
    EQUAL(seqlane_fetch_add(lane, alice->peer, 1, 0, 1, &old, done, &pending[3]), SEQLANE_PENDING);
}

static void all_failed_with(int status) {
    for (size_t index = 0; index < COUNT(pending); index++) {
        EQUAL(pending[index].calls, 1);
        EQUAL(pending[index].status, status);
    }
    EQUAL(old, 99);
}

static void complete_after_the_report(void *arg, int status) {
    EQUAL(alice->ends, 1);
    note_completion(arg, status);
}

CASE(a_killed_peer_is_reported_and_then_its_operations_fail) {
    /* Before the victim's last answer, since silence counts from soon after that. */
    double start = now();
    strike(connect_to_victim(SETTINGS("peer_timeout", "400ms")), SIGKILL);
    start_one_of_each(complete_after_the_report);
    POLL_UNTIL(pending[3].calls);
    CHECK(now() - start >= 0.39);
    all_failed_with(SEQLANE_ERR_UNREACHABLE);
    CHECK(alice->end_status == SEQLANE_ERR_UNREACHABLE && alice->ended_peer == alice->peer);
    CHECK(strstr(alice->report, "alice") && strstr(alice->report, "victim") && strstr(alice->report, "127.0.0.1"));
    EQUAL(send_next(alice, 1, 0), SEQLANE_ERR_UNREACHABLE);

    bob = open_node("bob", NULL);
    add_peer(alice, bob);
    alice->sent = 0;
    OK(send_next(alice, 100, 0));
    POLL_UNTIL(bob->received);
    /* The failure has been reported, so close does not repeat it. */
    OK(close_node(alice));
    EQUAL(alice->ends, 1);
}

CASE(an_idle_peers_death_is_noticed_with_nothing_in_flight) {
    pid_t child = connect_to_victim(SETTINGS("peer_timeout", "500ms"));
    uint64_t before = counter(alice, "probes_sent");
    poll_for(0.8);
    EQUAL(alice->ends, 0);
    /* With links=tcp the checks are pings, which nothing counts. */
    CHECK(counter(alice, "probes_sent") > before || counter(alice, "tcp_bytes_sent") > 0);
    strike(child, SIGKILL);
    POLL_UNTIL(alice->ends);
    EQUAL(alice->end_status, SEQLANE_ERR_UNREACHABLE);
}

CASE(closing_on_a_peer_that_does_not_read_says_so) {
    connect_pair(SETTINGS("close_timeout", "500ms"));
    for (int index = 0; index < 1000 && send_next(alice, 64 * KIB, 0) == SEQLANE_OK; index++) usleep(200);
    EQUAL(close_node(alice), SEQLANE_ERR_UNREACHABLE);
    CHECK(strstr(alice->report, "answers but is not reading"));
    close_node(bob);
}

CASE(a_removed_peer_is_left_alone) {
    connect_pair(SETTINGS("peer_timeout", "500ms"));
    OK(seqlane_remove_peer(alice->lane, alice->peer));
    poll_for(0.05);
    uint64_t before = counter(alice, "probes_sent");
    poll_for(0.4);
    EQUAL(counter(alice, "probes_sent"), before);
}

CASE(a_paused_peer_loses_nothing) {
    pid_t child = connect_to_victim(SETTINGS("peer_timeout", "0"));
    strike(child, SIGSTOP);
    start_one_of_each(note_completion);
    poll_for(0.2);
    EQUAL(pending[0].calls, 0);
    kill(child, SIGCONT);
    POLL_UNTIL(pending[3].calls);
    CHECK(pending[0].status == SEQLANE_OK && alice->ends == 0);
    OK(close_node(alice));
    strike(child, SIGKILL);
}

static void complete_while_closing(void *arg, int status) {
    EQUAL(seqlane_send(alice->lane, alice->peer, TAG, NULL, 0, 0), SEQLANE_ERR_STALE);
    EQUAL(seqlane_close(alice->lane), SEQLANE_ERR_STALE);
    note_completion(arg, status);
}

CASE(close_gives_up_at_its_timeout_and_completes_everything) {
    strike(connect_to_victim(SETTINGS("close_timeout", "200ms")), SIGKILL);
    start_one_of_each(complete_while_closing);
    seqlane_t *closed = alice->lane;
    double start = now();
    EQUAL(close_node(alice), SEQLANE_ERR_UNREACHABLE);
    CHECK(now() - start >= 0.19 && now() - start < 5);
    all_failed_with(SEQLANE_ERR_UNREACHABLE);
    EQUAL(seqlane_progress(closed), SEQLANE_ERR_STALE);
}

CASE(close_finishes_one_sided_operations) {
    open_pair(NULL);
    static uint8_t region[MIB];
    uint64_t key;
    struct completion got = {0};
    fill(region, sizeof region, 4);
    OK(seqlane_register(bob->lane, region, sizeof region, SEQLANE_ALLOW_GET, &key));
    EQUAL(seqlane_get(alice->lane, alice->peer, key, 0, large, sizeof large, note_completion, &got), SEQLANE_PENDING);
    OK(close_node(alice));
    CHECK(got.calls == 1 && got.status == SEQLANE_OK && holds(large, sizeof large, 4));
}

/* The test of this case looks for the warning. */
CASE(without_a_callback_a_failure_is_logged) {
    uint8_t address[SEQLANE_ADDRESS_MAX] = {0};
    strike(start_victim(address), SIGKILL);
    seqlane_t *lane;
    seqlane_peer_t peer;
    OK(seqlane_open(&(struct seqlane_options){.size = sizeof(struct seqlane_options),
                                              .name = "%s survivor",
                                              .settings = SETTINGS("peer_timeout", "100ms")},
                    &lane));
    OK(seqlane_add_peer(lane, address, sizeof address, &peer));
    struct completion completion = {0};
    struct iovec part = {large, 8};
    EQUAL(seqlane_sendv(lane, peer, TAG, &part, 1, 0, note_completion, &completion), SEQLANE_PENDING);
    REPEAT_UNTIL (seqlane_progress(lane), completion.calls);
    EQUAL(completion.status, SEQLANE_ERR_UNREACHABLE);
    OK(seqlane_close(lane));
}

CASE(a_blocked_standard_error_stops_no_traffic) {
    uint8_t address[SEQLANE_ADDRESS_MAX] = {0};
    pid_t child = start_victim(address);
    strike(child, SIGSTOP);
    int channel[2], terminal = dup(STDERR_FILENO);
    CHECK(pipe2(channel, O_NONBLOCK) == 0);
    while (write(channel[1], large, 4 * KIB) > 0) {}
    CHECK(fcntl(channel[1], F_SETFL, 0) == 0);
    /* Alice warns of the stopped victim, which she has kept, while she has a peer that works. */
    seqlane_t *lane;
    seqlane_peer_t victim, working;
    OK(seqlane_open(&(struct seqlane_options){.size = sizeof(struct seqlane_options),
                                              .settings = SETTINGS("peer_timeout", "200ms"),
                                              .flags = SEQLANE_KEEP_SILENT_PEERS},
                    &lane));
    bob = open_node("bob", NULL);
    const void *own;
    size_t length;
    OK(seqlane_address(bob->lane, &own, &length));
    OK(seqlane_add_peer(lane, own, length, &working));
    OK(seqlane_add_peer(lane, address, sizeof address, &victim));
    dup2(channel[1], STDERR_FILENO);
    alarm(20);
    seqlane_probe(lane, victim);
    for (size_t sent = 0; sent < 100; sent++) {
        fill(large, 8, sent);
        OK(seqlane_send(lane, working, TAG, large, 8, 0));
        REPEAT_UNTIL ((seqlane_progress(lane), poll_node(bob)), bob->received > sent);
        usleep(10000);
    }
    char text[4 * KIB + 1] = {0};
    REPEAT_UNTIL (usleep(100), read(channel[0], text, 4 * KIB) > 0 && strstr(text, "victim"));
    dup2(terminal, STDERR_FILENO);
    strike(child, SIGKILL);
}

static void *read_late(void *arg) {
    sleep(1);
    REPEAT_UNTIL (poll_node(bob), bob->ends);
    return arg;
}

CASE(close_waits_for_a_peer_that_reads_late) {
    connect_pair(SETTINGS("peer_timeout", "200ms"));
    for (int index = 0; index < 1000 && send_next(alice, 64 * KIB, 0) == SEQLANE_OK; index++) usleep(200);
    pthread_t reader;
    CHECK(!pthread_create(&reader, NULL, read_late, NULL));
    OK(close_node(alice));
    CHECK(!pthread_join(reader, NULL));
    EQUAL(bob->received, alice->sent);
}

static void receive_before_the_end(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    EQUAL(alice->ends, 0);
    receive_next(arg, peer, tag, data, length);
}

CASE(a_closed_peer_is_reported_after_its_last_fragment) {
    connect_pair(NULL);
    OK(seqlane_set_handler(alice->lane, TAG, receive_before_the_end, alice));
    for (int count = 0; count < 50; count++) OK(send_next(bob, 2000, 0));
    OK(close_node(bob));
    POLL_UNTIL(alice->ends);
    CHECK(alice->received == 51 && alice->end_status == SEQLANE_ERR_PEER_CLOSED && alice->ended_peer == alice->peer);
    CHECK(strstr(alice->report, "alice") && strstr(alice->report, "bob"));
    EQUAL(send_next(alice, 1, 0), SEQLANE_ERR_PEER_CLOSED);
    EQUAL(seqlane_fetch_add(alice->lane, alice->peer, 1, 0, 1, NULL, note_completion, NULL), SEQLANE_ERR_PEER_CLOSED);
    OK(seqlane_remove_peer(alice->lane, alice->peer));
    poll_for(0.01);
    EQUAL(send_next(alice, 1, 0), SEQLANE_ERR_STALE);
    EQUAL(alice->ends, 1);
}

CASE(close_drops_fragments_that_no_handler_has_seen) {
    open_pair(NULL);
    OK(send_next(alice, 100, 0));
    REPEAT_UNTIL (usleep(1000), counter(bob, "segments_received"));
    OK(close_node(bob));
    EQUAL(bob->received, 0);
}

static int entries_in(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

CASE(a_process_may_have_256_contexts_and_close_frees_them) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    int descriptors = entries_in("/proc/self/fd"), threads = entries_in("/proc/self/task");
    seqlane_t *lanes[257];
    for (int index = 0; index < 256; index++) OK(seqlane_open(NULL, &lanes[index]));
    FAILS(seqlane_open(NULL, &lanes[256]), SEQLANE_ERR_SYSTEM, "256");
    OK(seqlane_close(lanes[100]));
    OK(seqlane_open(NULL, &lanes[100]));
    for (int index = 0; index < 256; index++) OK(seqlane_close(lanes[index]));
    EQUAL(entries_in("/proc/self/fd"), descriptors);
    REPEAT_UNTIL (usleep(1000), entries_in("/proc/self/task") == threads);
}
