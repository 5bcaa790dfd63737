/* What the tests of the tagged endpoint share. Each program is a list of CASEs: run it with the name of one, or
 * with none for all.
 * A case opens its endpoints, the nodes, in one process, and reaches the provider through libfabric.so. */
#define _GNU_SOURCE
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define ID(number) ((void *)(uintptr_t)(number))
#define API FI_VERSION(1, 17)
#define ANY FI_ADDR_UNSPEC
#define ALL_CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV | FI_MULTI_RECV)

#define EQUAL(left, right)                                                                              \
    do {                                                                                                \
        long long left_ = (long long)(left), right_ = (long long)(right);                               \
        if (left_ != right_) {                                                                          \
            fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", __FILE__, __LINE__, #left, left_, right_); \
            _exit(1);                                                                                   \
        }                                                                                               \
    } while (0)
#define CHECK(condition) EQUAL(!!(condition), true)
#define OK(call) EQUAL(call, 0)

/* Empty, injected, eager, the largest eager, and two by rendezvous. */
static const size_t SIZES[] = {0, 9, 20000, 64 * KIB, 64 * KIB + 1, MIB};
#define EACH_SIZE(size) for (size_t at_ = 0, size; at_ < COUNT(SIZES) && (size = SIZES[at_], true); at_++)

static char out[2 * MIB], in[2 * MIB];

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Gives `out` new bytes, none of them 0, and clears `in`. */
static inline void refill(void) {
    static unsigned seed;
    seed++;
    for (size_t at = 0; at < sizeof out; at++) out[at] = (at * 0x9e3779b1u + seed * 0x85ebca6bu) >> 13 | 1;
    memset(in, 0, sizeof in);
}

/* `in` holds the first `size` bytes of `out`, and nothing after them. */
#define ARRIVED(size) CHECK(!memcmp(in, out, size) && !in[size])

struct node {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_cntr *counter;
    struct fid_ep *ep;
    char name[FI_NAME_MAX];
};

/* In each address vector, a node's address is its index. */
static struct node nodes[3], *const a = &nodes[0], *const b = &nodes[1], *const c = &nodes[2];
enum { A, B, C };

/* A case may change these before it opens its nodes. */
static enum fi_wait_obj wait_object = FI_WAIT_UNSPEC;
static int mr_mode = FI_MR_ENDPOINT | FI_MR_PROV_KEY | FI_MR_ALLOCATED;

static inline struct fi_info *hints_for(uint64_t caps) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = caps;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup("seqlane");
    hints->domain_attr->mr_mode = mr_mode;
    return hints;
}

/* One queue and one counter serve everything. `binding` may be FI_SELECTIVE_COMPLETION. */
static inline void open_node(struct node *node, uint64_t caps, uint64_t binding) {
    struct fi_info *hints = hints_for(caps), *info;
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = wait_object};
    OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
    OK(fi_fabric(info->fabric_attr, &node->fabric, NULL));
    OK(fi_domain(node->fabric, info, &node->domain, NULL));
    OK(fi_av_open(node->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &node->av, NULL));
    OK(fi_cq_open(node->domain, &queue, &node->cq, NULL));
    OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &node->counter, NULL));
    OK(fi_endpoint(node->domain, info, &node->ep, NULL));
    OK(fi_ep_bind(node->ep, &node->av->fid, 0));
    OK(fi_ep_bind(node->ep, &node->cq->fid, FI_SEND | FI_RECV | binding));
    OK(fi_ep_bind(node->ep, &node->counter->fid, FI_SEND | FI_RECV | FI_READ | FI_WRITE));
    OK(fi_enable(node->ep));
    OK(fi_getname(&node->ep->fid, node->name, &(size_t){sizeof node->name}));
    fi_freeinfo(hints);
    node->info = info;
}

static inline void introduce(struct node *node, const struct node *other) {
    EQUAL(fi_av_insert(node->av, other->name, 1, NULL, 0, NULL), 1);
}

static inline void open_nodes(size_t count, uint64_t caps, uint64_t binding) {
    for (size_t i = 0; i < count; i++) open_node(&nodes[i], caps, binding);
    for (size_t i = 0; i < count * count; i++) introduce(&nodes[i / count], &nodes[i % count]);
    refill();
}

static inline void close_node(struct node *node) {
    struct fid *objects[] = {&node->ep->fid, &node->counter->fid, &node->cq->fid,
                             &node->av->fid, &node->domain->fid,  &node->fabric->fid};
    for (size_t i = 0; i < COUNT(objects); i++) OK(fi_close(objects[i]));
    fi_freeinfo(node->info);
    node->ep = NULL;
}

static inline void poll_all(void) {
    for (size_t i = 0; i < COUNT(nodes); i++)
        if (nodes[i].ep) fi_cntr_read(nodes[i].counter);
}

/* The node's next entry, good or bad, while all nodes make progress. */
static inline struct fi_cq_err_entry next(struct node *node) {
    struct fi_cq_err_entry entry = {0};
    for (double began = now();; poll_all()) {
        ssize_t count = fi_cq_read(node->cq, &entry, 1);
        if (count == -FI_EAVAIL) count = fi_cq_readerr(node->cq, &entry, 0);
        if (count == 1) return entry;
        EQUAL(count, -FI_EAGAIN);
        CHECK(now() - began < 20);
    }
}

/* The entry that EXPECT saw last. */
static struct fi_cq_err_entry got;

#define EXPECT(node, id, error)        \
    do {                               \
        got = next(node);              \
        EQUAL(got.err, error);         \
        EQUAL(got.op_context, ID(id)); \
    } while (0)

/* A node that closes with a send unfinished may miss its receipt, of which the peer warns. */
#define EXPECT_SENT(node) EXPECT(node, 0, 0)

#define EXPECT_NOTHING(node)                                      \
    do {                                                          \
        for (double end = now() + 0.02; now() < end;) poll_all(); \
        EQUAL(fi_cq_read((node)->cq, &got, 1), -FI_EAGAIN);       \
    } while (0)

/* Returns once all that `from` has sent to `to` is there. */
static inline void settle(struct node *from, struct node *to) {
    enum { MARK = 0x5e771e };
    OK(fi_trecv(to->ep, NULL, 0, NULL, ANY, MARK, 0, ID(MARK)));
    OK(fi_tinject(from->ep, NULL, 0, to - nodes, MARK));
    EXPECT(to, MARK, 0);
}

static inline ssize_t send_with(struct node *node, size_t size, fi_addr_t to, uint64_t tag, int id, uint64_t flags) {
    struct iovec part = {out, size};
    struct fi_msg_tagged message = {.msg_iov = &part, .iov_count = 1, .addr = to, .tag = tag, .context = ID(id)};
    return fi_tsendmsg(node->ep, &message, flags);
}

static inline ssize_t receive_with(struct node *node, size_t size, fi_addr_t from, uint64_t tag, int id,
                                   uint64_t flags) {
    struct iovec part = {in, size};
    struct fi_msg_tagged message = {.msg_iov = &part, .iov_count = 1, .addr = from, .tag = tag, .context = ID(id)};
    return fi_trecvmsg(node->ep, &message, flags);
}

static struct {
    const char *name;
    void (*run)(void);
} cases[32];
static size_t case_count;

#define CASE(id)                                                    \
    static void id(void);                                           \
    __attribute__((constructor)) static void list_##id(void) {      \
        cases[case_count].name = #id, cases[case_count++].run = id; \
    }                                                               \
    static void id(void)

/* Each case gets a process of its own, forked after libfabric's slow start. */
int main(int argc, char **argv) {
    struct fi_info *info;
    OK(fi_getinfo(API, NULL, NULL, 0, NULL, &info));
    fi_freeinfo(info);
    for (size_t i = 0; i < case_count; i++) {
        int status;
        if (argc > 1 && strcmp(argv[1], cases[i].name)) continue;
        if (!fork()) {
            cases[i].run();
            for (size_t n = 0; n < COUNT(nodes); n++)
                if (nodes[n].ep) close_node(&nodes[n]);
            dprintf(STDOUT_FILENO, "passed %s\n", cases[i].name);
            _exit(0);
        }
        CHECK(wait(&status) > 0);
        OK(status);
    }
    return 0;
}
