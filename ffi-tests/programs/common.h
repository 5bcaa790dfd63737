/* What the test programs share. Each is a list of CASEs: run it with their names, or with none for all.
 *
 * A case opens its contexts, the nodes, in one process. If NAMESPACES names a folder of network
 * namespaces, the nodes take turns to live in its h1 and h2, so that their packets cross the switch. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <seqlane.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define SETTINGS(...) ((const char *const[]){__VA_ARGS__, NULL})

#define FAIL(...)                                                     \
    do {                                                              \
        fprintf(stderr, "%s:%d: ", __FILE__, __LINE__);               \
        fprintf(stderr, __VA_ARGS__);                                 \
        fprintf(stderr, " (last error: %s)\n", seqlane_last_error()); \
        _exit(1);                                                     \
    } while (0)

#define SKIP(reason) (puts(reason), exit(77))

#define CHECK(condition)                          \
    do {                                          \
        if (!(condition)) FAIL("%s", #condition); \
    } while (0)

#define COMPARE(left, relation, right)                                                             \
    do {                                                                                           \
        long long left_ = (long long)(left), right_ = (long long)(right);                          \
        if (!(left_ relation right_))                                                              \
            FAIL("%s %s %s, but they are %lld and %lld", #left, #relation, #right, left_, right_); \
    } while (0)

#define EQUAL(left, right) COMPARE(left, ==, right)
#define OK(call) EQUAL(call, SEQLANE_OK)

/* The call fails with `status`, and the detailed error holds `words`. */
#define FAILS(call, status, words)                  \
    do {                                            \
        EQUAL(call, status);                        \
        CHECK(strstr(seqlane_last_error(), words)); \
    } while (0)

/* Repeats `step` until `condition` holds. */
#define REPEAT_UNTIL(step, condition)                                     \
    for (double limit_ = now() + 30; !(condition); step) {                \
        if (now() > limit_) FAIL("timed out waiting for %s", #condition); \
    }

#define POLL_UNTIL(condition) REPEAT_UNTIL (poll_all(), condition)

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* ---- Payloads ---- */

static inline uint8_t pattern_at(size_t seed, size_t offset) {
    return (seed * 0x9e3779b1u + offset * 0x85ebca6bu + (offset >> 8) * 0xc2b2ae35u) >> 13;
}

static inline void fill(void *data, size_t length, size_t seed) {
    for (size_t at = 0; at < length; at++) ((uint8_t *)data)[at] = pattern_at(seed, at);
}

static inline bool holds(const void *data, size_t length, size_t seed) {
    for (size_t at = 0; at < length; at++)
        if (((const uint8_t *)data)[at] != pattern_at(seed, at)) return false;
    return true;
}

static inline uint8_t *patterned(size_t length, size_t seed) {
    uint8_t *data = malloc(length + 1);
    CHECK(data);
    fill(data, length, seed);
    return data;
}

/* ---- Completions ---- */

struct completion {
    int calls, status;
};

static inline void note_completion(void *arg, int status) {
    struct completion *completion = arg;
    EQUAL(completion->calls++, 0);
    completion->status = status;
}

/* ---- Nodes ---- */

enum { TAG = 7 };

struct node {
    seqlane_t *lane;
    seqlane_peer_t peer;
    size_t sent, received, last_length;
    seqlane_peer_t last_sender, ended_peer;
    int ends, end_status;
    char report[1024];
};

static struct node nodes[8];
static size_t node_count;

/* TAG's handler. The Nth fragment that a node receives must hold pattern N. */
static inline void receive_next(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    struct node *node = arg;
    EQUAL(tag, TAG);
    EQUAL((uintptr_t)data % 8, 0);
    CHECK(holds(data, length, node->received));
    node->received++;
    node->last_length = length;
    node->last_sender = peer;
}

static inline void note_end(void *arg, seqlane_peer_t peer, int status, const char *report) {
    struct node *node = arg;
    node->ends++;
    node->ended_peer = peer;
    node->end_status = status;
    snprintf(node->report, sizeof node->report, "%s", report);
}

static inline struct node *open_node(const char *name, const char *const *settings) {
    if (getenv("NAMESPACES")) {
        char path[256];
        snprintf(path, sizeof path, "%s/h%zu", getenv("NAMESPACES"), node_count % 2 + 1);
        int namespace = open(path, O_RDONLY);
        CHECK(setns(namespace, CLONE_NEWNET) == 0);
        close(namespace);
    }
    CHECK(node_count < COUNT(nodes));
    struct node *node = &nodes[node_count++];
    *node = (struct node){0};
    struct seqlane_options options = {
        .size = sizeof options, .name = name, .settings = settings, .on_peer_end = note_end, .arg = node};
    OK(seqlane_open(&options, &node->lane));
    OK(seqlane_set_handler(node->lane, TAG, receive_next, node));
    return node;
}

static inline int close_node(struct node *node) {
    int status = seqlane_close(node->lane);
    node->lane = NULL;
    return status;
}

static inline seqlane_peer_t add_peer(struct node *node, const struct node *other) {
    const void *address;
    size_t length;
    OK(seqlane_address(other->lane, &address, &length));
    OK(seqlane_add_peer(node->lane, address, length, &node->peer));
    return node->peer;
}

static inline void poll_node(struct node *node) {
    COMPARE(seqlane_progress(node->lane), >=, 0);
}

static inline void poll_all(void) {
    for (size_t index = 0; index < node_count; index++)
        if (nodes[index].lane) poll_node(&nodes[index]);
    sched_yield();
}

static inline void poll_for(double seconds) {
    for (double end = now() + seconds; now() < end;) poll_all();
}

static inline uint64_t counter(const struct node *node, const char *name) {
    uint64_t value;
    OK(seqlane_counter(node->lane, name, &value));
    return value;
}

/* Offers the node's next pattern to its peer, and spoils the buffer at once. */
static inline int send_next(struct node *node, size_t length, unsigned flags) {
    uint8_t *data = patterned(length, node->sent);
    int status = seqlane_send(node->lane, node->peer, TAG, data, length, flags);
    explicit_bzero(data, length);
    free(data);
    node->sent += status == SEQLANE_OK;
    return status;
}

/* The two nodes that most cases use. */
static struct node *alice, *bob;

/* They know each other, and have sent nothing. */
static inline void open_pair(const char *const *settings) {
    alice = open_node("alice", settings);
    bob = open_node("bob", settings);
    add_peer(alice, bob);
    add_peer(bob, alice);
}

/* They have exchanged a fragment each way, so their paths are proven. */
static inline void connect_pair(const char *const *settings) {
    open_pair(settings);
    OK(send_next(alice, 1, 0));
    OK(send_next(bob, 1, 0));
    POLL_UNTIL(alice->received && bob->received);
    poll_for(0.01);
}

/* ---- Cases ---- */

static struct {
    const char *name;
    void (*body)(void);
} cases[64];
static size_t case_count;

#define CASE(title)                                                 \
    static void title(void);                                        \
    __attribute__((constructor)) static void enlist_##title(void) { \
        cases[case_count].name = #title;                            \
        cases[case_count++].body = title;                           \
    }                                                               \
    static void title(void)

int main(int argc, char **argv) {
    for (size_t index = 0; index < case_count; index++) {
        bool is_wanted = argc == 1;
        for (int arg = 1; arg < argc; arg++) is_wanted |= strcmp(argv[arg], cases[index].name) == 0;
        if (!is_wanted) continue;
        cases[index].body();
        for (; node_count; node_count--)
            if (nodes[node_count - 1].lane) OK(close_node(&nodes[node_count - 1]));
        printf("passed %s\n", cases[index].name);
        fflush(stdout);
    }
    return 0;
}
