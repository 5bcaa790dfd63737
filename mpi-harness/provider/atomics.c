/* Atomics, beside what C makes of the same numbers. */
#include "common.h"
#include <math.h>
#include <pthread.h>
#include <rdma/fi_atomic.h>

enum { ATOMIC = 1, MOST = 256 };

static struct fid_mr *region;
static uint64_t key;
/* The target's memory. */
static _Alignas(8) unsigned char memory[8 * MOST + 16];

static void expose(uint64_t access) {
    OK(fi_mr_reg(b->domain, memory, sizeof memory, access, 0, 0, 0, &region, NULL));
    OK(fi_mr_bind(region, &b->ep->fid, 0) || fi_mr_enable(region));
    key = fi_mr_key(region);
}

static void begin(size_t count) {
    open_nodes(count, FI_RMA | FI_ATOMIC, 0);
    expose(FI_REMOTE_READ | FI_REMOTE_WRITE);
}

static void await(uint64_t kind) {
    EXPECT(a, ATOMIC, 0);
    EQUAL(got.flags, FI_ATOMIC | kind);
}

#define ARITHMETIC(op, old, x, compare, otherwise)     \
    (op == FI_MIN            ? (x < old ? x : old)     \
     : op == FI_MAX          ? (x > old ? x : old)     \
     : op == FI_SUM          ? old + x                 \
     : op == FI_PROD         ? old * x                 \
     : op == FI_LOR          ? old || x                \
     : op == FI_LAND         ? old && x                \
     : op == FI_LXOR         ? !old != !x              \
     : op == FI_ATOMIC_READ  ? old                     \
     : op == FI_ATOMIC_WRITE ? x                       \
     : op == FI_CSWAP        ? (compare == old ? x : old) \
     : op == FI_CSWAP_NE     ? (compare != old ? x : old) \
     : op == FI_CSWAP_LE     ? (compare <= old ? x : old) \
     : op == FI_CSWAP_LT     ? (compare < old ? x : old)  \
     : op == FI_CSWAP_GE     ? (compare >= old ? x : old) \
     : op == FI_CSWAP_GT     ? (compare > old ? x : old)  \
                             : otherwise)
#define ON_BITS(op, old, x, compare) \
    (op == FI_BOR ? old | x : op == FI_BAND ? old & x : op == FI_BXOR ? old ^ x : (x & compare) | (old & ~compare))
#define NO_BITS(op, old, x, compare) 0

/* One operation on an array that holds every choice of an old value, an operand and a value to compare. */
#define CHECK_TYPE(type, wide, datatype, on_bits, ...)                                                              \
    for (enum fi_op op = FI_MIN; op <= FI_MSWAP; op++)                                                              \
        for (size_t offset = 8; offset <= 9; offset++) {                                                            \
            const type values[4] = {__VA_ARGS__};                                                                   \
            type olds[64], operands[64], compares[64], results[64], news[64];                                       \
            const bool is_on_bits = op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_MSWAP;               \
            for (int i = 0; i < 64; i++) {                                                                          \
                const wide old = olds[i] = values[i % 4], x = operands[i] = values[i / 4 % 4];                      \
                const wide compare = compares[i] = values[i / 16];                                                  \
                news[i] = ARITHMETIC(op, old, x, compare, on_bits(op, old, x, compare));                            \
            }                                                                                                       \
            memset(memory, 0xa5, sizeof memory);                                                                    \
            memcpy(memory + offset, olds, sizeof olds);                                                             \
            ssize_t status = op < FI_CSWAP ? fi_fetch_atomic(a->ep, operands, 64, NULL, results, NULL, B, offset,   \
                                                             key, datatype, op, ID(ATOMIC))                         \
                                           : fi_compare_atomic(a->ep, operands, 64, NULL, compares, NULL, results,  \
                                                               NULL, B, offset, key, datatype, op, ID(ATOMIC));     \
            EQUAL(status, is_on_bits && datatype >= FI_FLOAT ? -FI_EOPNOTSUPP : 0);                                 \
            if (status) continue;                                                                                   \
            await(FI_READ);                                                                                         \
            CHECK(!memcmp(results, olds, sizeof olds) && !memcmp(memory + offset, news, sizeof news));              \
            CHECK(memory[offset - 1] == 0xa5 && memory[offset + sizeof olds] == 0xa5);                              \
        }

CASE(each_operator_on_each_type_aligned_or_not) {
    begin(2);
    CHECK_TYPE(int8_t, int64_t, FI_INT8, ON_BITS, 0, 6, -3, INT8_MAX)
    CHECK_TYPE(uint8_t, uint64_t, FI_UINT8, ON_BITS, 0, 6, 128, UINT8_MAX)
    CHECK_TYPE(int16_t, int64_t, FI_INT16, ON_BITS, 0, 256, -3, INT16_MAX)
    CHECK_TYPE(uint16_t, uint64_t, FI_UINT16, ON_BITS, 0, 6, 1 << 15, UINT16_MAX)
    CHECK_TYPE(int32_t, int64_t, FI_INT32, ON_BITS, 0, 1 << 16, -3, INT32_MAX)
    CHECK_TYPE(uint32_t, uint64_t, FI_UINT32, ON_BITS, 0, 6, 1u << 31, UINT32_MAX)
    CHECK_TYPE(int64_t, __int128, FI_INT64, ON_BITS, 0, 1ll << 32, -3, INT64_MAX)
    CHECK_TYPE(uint64_t, uint64_t, FI_UINT64, ON_BITS, 0, 6, 1ull << 63, UINT64_MAX)
    CHECK_TYPE(float, float, FI_FLOAT, NO_BITS, -0.0f, 1.5f, -3e9f, NAN)
    CHECK_TYPE(double, double, FI_DOUBLE, NO_BITS, 0.0, -0.0, 0.1, -3e200)
    OK(fi_close(&region->fid));
}

CASE(each_form_of_the_calls_takes_effect_in_order) {
    begin(2);
    uint32_t *words = (uint32_t *)memory, steps[] = {1, 10, 100}, found[7][3], guess[3], count = 0;
    struct fi_ioc operands[] = {{steps, 1}, {NULL, 0}, {steps + 1, 2}}, compares = {guess, 3};
    struct fi_rma_ioc remote[] = {{0, 2, key}, {8, 1, key}};
    struct fi_msg_atomic message = {operands, NULL, 3, B, remote, 2, FI_UINT32, FI_SUM, ID(ATOMIC), 0};
#define RESULTS(row) (struct fi_ioc[]){{found[row], 2}, {found[row] + 2, 1}}, NULL, 2
    OK(fi_atomic(a->ep, steps, 3, NULL, B, 0, key, FI_UINT32, FI_SUM, ID(ATOMIC)));
    OK(fi_atomicv(a->ep, operands, NULL, 3, B, 0, key, FI_UINT32, FI_SUM, ID(ATOMIC)));
    OK(fi_atomicmsg(a->ep, &message, FI_DELIVERY_COMPLETE));
    OK(fi_inject_atomic(a->ep, steps, 3, B, 0, key, FI_UINT32, FI_SUM));
    OK(fi_fetch_atomic(a->ep, steps, 3, NULL, found[0], NULL, B, 0, key, FI_UINT32, FI_SUM, ID(ATOMIC)));
    OK(fi_fetch_atomicv(a->ep, operands, NULL, 3, RESULTS(1), B, 0, key, FI_UINT32, FI_SUM, ID(ATOMIC)));
    OK(fi_fetch_atomicmsg(a->ep, &message, RESULTS(2), 0));
    OK(fi_fetch_atomic(a->ep, NULL, 3, NULL, found[3], NULL, B, 0, key, FI_UINT32, FI_ATOMIC_READ, ID(ATOMIC)));
    memcpy(guess, (uint32_t[]){7, 0, 0}, sizeof guess);
    OK(fi_compare_atomicv(a->ep, operands, NULL, 3, &compares, NULL, 1, RESULTS(4), B, 0, key, FI_UINT32, FI_CSWAP,
                          ID(ATOMIC)));
    for (; count < 8; count++) await(count < 3 ? FI_WRITE : FI_READ);
    for (int row = 0; row < 5; row++)
        for (int i = 0; i < 3; i++) EQUAL(found[row][i], steps[i] * (row < 4 ? 4 + row : 7));
    CHECK(words[0] == 1 && words[1] == 70 && words[2] == 700 && !words[3]);
    guess[2] = 700, message.op = FI_CSWAP;
    OK(fi_compare_atomicmsg(a->ep, &message, &compares, NULL, 1, RESULTS(5), 0));
    await(FI_READ);
    CHECK(found[5][2] == 700 && words[1] == 70 && words[2] == 100);
    EQUAL(fi_cntr_read(a->counter), 10);
    OK(fi_close(&region->fid));
}

static bool is_over;

static void *count_locally(void *counted) {
    for (; !__atomic_load_n(&is_over, __ATOMIC_RELAXED); ++*(uint32_t *)counted)
        __atomic_fetch_add((uint32_t *)memory, 1, __ATOMIC_RELAXED);
    return NULL;
}

CASE(no_count_is_lost_among_peers_the_target_and_its_processor) {
    enum { ROUNDS = 3000 };
    uint32_t one = 1, counted = 0;
    pthread_t thread;
    begin(3);
    OK(pthread_create(&thread, NULL, count_locally, &counted));
    for (int i = 0; i < 3 * ROUNDS; i++) {
        ssize_t status;
        for (double began = now(); (status = fi_inject_atomic(nodes[i % 3].ep, &one, 1, B, 0, key, FI_UINT32, FI_SUM));)
            if (poll_all(), status != -FI_EAGAIN || now() - began > 20) OK(status);
    }
    for (int i = 0; i < 3; i++) OK(fi_cntr_wait(nodes[i].counter, ROUNDS, 20000));
    __atomic_store_n(&is_over, true, __ATOMIC_RELAXED);
    OK(pthread_join(thread, NULL));
    EQUAL(*(uint32_t *)memory, (uint32_t)(counted + 3 * ROUNDS));
    OK(fi_close(&region->fid));
}

CASE(an_atomic_needs_the_rights_of_its_read_and_its_write) {
    uint64_t one = 1, found = 99;
    open_nodes(2, FI_ATOMIC, 0);
    for (int may_write = 0; may_write < 2; may_write++) {
        expose(may_write ? FI_REMOTE_WRITE : FI_REMOTE_READ);
        OK(fi_fetch_atomic(a->ep, &one, 1, NULL, &found, NULL, B, 0, key, FI_UINT64, FI_SUM, ID(ATOMIC)));
        EXPECT(a, ATOMIC, FI_EACCES);
        OK(fi_atomic(a->ep, &one, 1, NULL, B, sizeof memory - 7, key, FI_UINT64, FI_SUM, ID(ATOMIC)));
        EXPECT(a, ATOMIC, FI_EACCES);
        OK(fi_atomic(a->ep, &one, 1, NULL, B, 0, key, FI_UINT64, FI_SUM, ID(ATOMIC)));
        EXPECT(a, ATOMIC, may_write ? 0 : FI_EACCES);
        OK(fi_fetch_atomic(a->ep, NULL, 1, NULL, &found, NULL, B, 0, key, FI_UINT64, FI_ATOMIC_READ, ID(ATOMIC)));
        EXPECT(a, ATOMIC, may_write ? FI_EACCES : 0);
        CHECK(found == 0 && *(uint64_t *)memory == (uint64_t)may_write && !memory[sizeof memory - 7]);
        OK(fi_close(&region->fid));
    }
}

CASE(what_is_valid_is_told_and_the_rest_is_refused) {
    struct fi_atomic_attr attr;
    size_t count = 0;
    begin(2);
    CHECK(!fi_atomicvalid(a->ep, FI_DOUBLE, FI_SUM, &count) && count == MOST);
    OK(fi_fetch_atomicvalid(a->ep, FI_INT8, FI_ATOMIC_READ, &count));
    OK(fi_compare_atomicvalid(a->ep, FI_UINT32, FI_MSWAP, &count));
    EQUAL(fi_atomicvalid(a->ep, FI_INT8, FI_ATOMIC_READ, &count), -FI_EOPNOTSUPP);
    EQUAL(fi_fetch_atomicvalid(a->ep, FI_INT8, FI_CSWAP, &count), -FI_EOPNOTSUPP);
    EQUAL(fi_compare_atomicvalid(a->ep, FI_INT8, FI_SUM, &count), -FI_EOPNOTSUPP);
    EQUAL(fi_atomicvalid(a->ep, FI_FLOAT_COMPLEX, FI_SUM, &count), -FI_EOPNOTSUPP);
    OK(fi_query_atomic(a->domain, FI_INT16, FI_CSWAP, &attr, FI_COMPARE_ATOMIC));
    CHECK(attr.count == MOST && attr.size == 2);
    EQUAL(fi_query_atomic(a->domain, FI_INT16, FI_CSWAP, &attr, FI_FETCH_ATOMIC), -FI_EOPNOTSUPP);

    EQUAL(fi_atomic(a->ep, out, MOST + 1, NULL, B, 0, key, FI_UINT8, FI_SUM, NULL), -FI_EMSGSIZE);
    struct fi_ioc two = {out, 2};
    struct fi_msg_atomic message = {&two, NULL, 1, B, &(struct fi_rma_ioc){0, 3, key}, 1, FI_UINT8, FI_SUM, NULL, 0};
    EQUAL(fi_atomicmsg(a->ep, &message, 0), -FI_EINVAL);
    EQUAL(fi_atomicmsg(a->ep, &message, FI_REMOTE_CQ_DATA), -FI_EBADFLAGS);
    OK(fi_atomic(a->ep, out, MOST, NULL, B, 0, key, FI_UINT64, FI_ATOMIC_WRITE, ID(ATOMIC)));
    await(FI_WRITE);
    CHECK(!memcmp(memory, out, 8 * MOST));
    OK(fi_close(&region->fid));
}
