/* Descriptors, sends, receives and progress. */
#include "messages.h"

#include <time.h>

#include "convertor.h"
#include "failures.h"
#include "osc_pt2pt.h"
#include "pool.h"
#include "procs.h"

enum { SIZE_CLASSES = 3 };

typedef struct {
    mca_btl_base_descriptor_t base;
    /* Our buffer, then perhaps the user's memory. */
    mca_btl_base_segment_t segments[2];
    pool_t *home;
    endpoint_t *endpoint;
    _Alignas(8) unsigned char buffer[];
} fragment_t;

static struct {
    pool_t pool;
    size_t size;
} classes[SIZE_CLASSES];

/* The endpoint whose last send is being held. Only a hint, to skip a sendi that would fail. */
static endpoint_t *volatile waiting;

static bool is_polled_first;

static bool must_complete_on_return(size_t size) {
    return __atomic_load_n(&btl_seqlane_pt2pt_windows, __ATOMIC_RELAXED) && size <= btl_seqlane_module.btl_eager_limit;
}

static mca_btl_base_descriptor_t *alloc(mca_btl_base_module_t *btl, endpoint_t *endpoint, uint8_t order, size_t size,
                                        uint32_t flags) {
    (void)btl, (void)endpoint, (void)order;
    int class = 0;
    while (class < SIZE_CLASSES && size > classes[class].size) class++;
    fragment_t *fragment = class < SIZE_CLASSES ? pool_take(&classes[class].pool) : NULL;
    if (!fragment) return NULL;
    fragment->home = &classes[class].pool;
    fragment->segments[0].seg_addr.pval = fragment->buffer;
    fragment->segments[0].seg_len = size;
    fragment->base.des_segments = fragment->segments;
    fragment->base.des_segment_count = 1;
    fragment->base.des_cbfunc = NULL;
    fragment->base.des_flags = flags;
    fragment->base.order = MCA_BTL_NO_ORDER;
    return &fragment->base;
}

static int release(mca_btl_base_module_t *btl, mca_btl_base_descriptor_t *descriptor) {
    (void)btl;
    pool_give_back(((fragment_t *)descriptor)->home, descriptor);
    return OPAL_SUCCESS;
}

static mca_btl_base_descriptor_t *prepare_src(mca_btl_base_module_t *btl, endpoint_t *endpoint,
                                              opal_convertor_t *convertor, uint8_t order, size_t reserve, size_t *size,
                                              uint32_t flags) {
    /* When a peer fails, ULFM gives the user's buffer back without asking us. */
    bool must_pack = !is_readable_in_place(convertor) || btl_seqlane_tolerates_faults ||
                     must_complete_on_return(reserve + *size);
    size_t room = classes[SIZE_CLASSES - 1].size - reserve;
    size_t packed = !must_pack ? 0 : *size < room ? *size : room;
    fragment_t *fragment = (fragment_t *)alloc(btl, endpoint, order, reserve + packed, flags);
    if (!fragment) return NULL;
    if (must_pack) {
        struct iovec space = {fragment->buffer + reserve, packed};
        uint32_t count = 1;
        *size = packed;
        if (opal_convertor_pack(convertor, &space, &count, size) < 0) {
            release(btl, &fragment->base);
            return NULL;
        }
        fragment->segments[0].seg_len = reserve + *size;
    } else {
        fragment->segments[1].seg_addr.pval = next_byte_of(convertor);
        fragment->segments[1].seg_len = *size;
        fragment->base.des_segment_count = 2;
    }
    return &fragment->base;
}

static void finish(mca_btl_base_descriptor_t *descriptor, bool calls_back, int outcome) {
    fragment_t *fragment = (fragment_t *)descriptor;
    /* Read first, because a callback that owns the descriptor may free or reuse it. */
    bool is_ours = descriptor->des_flags & MCA_BTL_DES_FLAGS_BTL_OWNERSHIP;
    /* ULFM fails the requests of a dead process itself, and ob1 aborts if we complete one after that. */
    if (btl_seqlane_tolerates_faults && btl_seqlane_has_failed(btl_seqlane_proc_of(peer_of(fragment->endpoint))))
        calls_back = false;
    if (calls_back && descriptor->des_cbfunc)
        descriptor->des_cbfunc(&btl_seqlane_module, fragment->endpoint, descriptor, outcome);
    if (is_ours) release(&btl_seqlane_module, descriptor);
}

static void on_sent(void *fragment, int status) {
    /* In finalize the layers above are already gone. */
    finish(fragment, btl_seqlane_context != NULL, btl_seqlane_check(status));
}

static int send_descriptor(mca_btl_base_module_t *btl, endpoint_t *endpoint, mca_btl_base_descriptor_t *descriptor,
                           mca_btl_base_tag_t tag) {
    (void)btl;
    fragment_t *fragment = (fragment_t *)descriptor;
    fragment->endpoint = endpoint;
    struct iovec parts[2];
    size_t count = descriptor->des_segment_count;
    for (size_t i = 0; i < count; i++)
        parts[i] = (struct iovec){fragment->segments[i].seg_addr.pval, fragment->segments[i].seg_len};
    btl_seqlane_in_use = true;
    int status = SEQLANE_ERR_AGAIN;
    if (count == 1 && must_complete_on_return(parts[0].iov_len))
        status = seqlane_send(btl_seqlane_context, peer_of(endpoint), tag, parts[0].iov_base, parts[0].iov_len, 0);
    if (status == SEQLANE_ERR_AGAIN)
        status = seqlane_sendv(btl_seqlane_context, peer_of(endpoint), tag, parts, count, 0, on_sent, fragment);
    if (status == SEQLANE_PENDING) {
        waiting = endpoint;
        return OPAL_SUCCESS;
    }
    if (status < 0 && (status = btl_seqlane_check(status)) != OPAL_SUCCESS) return status;
    finish(descriptor, descriptor->des_flags & MCA_BTL_DES_SEND_ALWAYS_CALLBACK, OPAL_SUCCESS);
    return 1;
}

/* Succeeds only for a message that leaves now: ob1 reports it complete, so nobody would flush it. */
static int send_at_once(mca_btl_base_module_t *btl, endpoint_t *endpoint, opal_convertor_t *convertor, void *header,
                        size_t header_size, size_t payload_size, uint8_t order, uint32_t flags, mca_btl_base_tag_t tag,
                        mca_btl_base_descriptor_t **descriptor) {
    if (endpoint != waiting && (payload_size == 0 || is_readable_in_place(convertor))) {
        struct iovec parts[2] = {{header, header_size}, {NULL, payload_size}};
        if (payload_size > 0) parts[1].iov_base = next_byte_of(convertor);
        btl_seqlane_in_use = true;
        if (seqlane_sendv(btl_seqlane_context, peer_of(endpoint), tag, parts, 2, SEQLANE_AT_ONCE, NULL, NULL) == SEQLANE_OK)
            return OPAL_SUCCESS;
    }
    if (descriptor) *descriptor = alloc(btl, endpoint, order, header_size + payload_size, flags);
    return OPAL_ERR_OUT_OF_RESOURCE;
}

static void on_fragment(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    (void)arg;
    btl_seqlane_in_use = true;
    const mca_btl_active_message_callback_t *trigger = &(*mca_btl_base_active_message_trigger)[tag];
    /* One segment, because with more ob1 misses MPI_ERR_TRUNCATE. */
    mca_btl_base_segment_t segment = {.seg_addr.pval = (void *)data, .seg_len = length};
    if (!trigger->cbfunc) btl_seqlane_abort("a message arrived for a component that this rank has not loaded");
    if (btl_seqlane_running.major >= 5) {
        mca_btl_base_receive_descriptor_t descriptor = {
            .endpoint = endpoint_of(peer),
            .des_segments = &segment,
            .des_segment_count = 1,
            .tag = tag,
            .cbdata = trigger->cbdata,
        };
        ((mca_btl_base_module_recv_cb_fn_t_v5)trigger->cbfunc)(&btl_seqlane_module, &descriptor);
    } else {
        mca_btl_base_descriptor_t descriptor;
        descriptor.des_segments = &segment;
        descriptor.des_segment_count = 1;
        ((mca_btl_base_module_recv_cb_fn_t_v4)trigger->cbfunc)(&btl_seqlane_module, tag, &descriptor, trigger->cbdata);
    }
}

/* Until it has traffic of its own, the BTL is polled once a kernel tick, to spare a job on shared memory.
 * A count of calls would instead starve a program that rarely enters MPI. */
static bool is_new_tick(void) {
    static long last_tick;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return __atomic_load_n(&last_tick, __ATOMIC_RELAXED) != now.tv_nsec &&
           __atomic_exchange_n(&last_tick, now.tv_nsec, __ATOMIC_RELAXED) != now.tv_nsec;
}

int btl_seqlane_progress(void) {
    if (!btl_seqlane_context || (!btl_seqlane_in_use && !is_new_tick())) return 0;
    int count = seqlane_progress(btl_seqlane_context);
    waiting = NULL;
    if (count < 0) btl_seqlane_check(count);
    /* Until it sends by us, Open MPI calls this only one time in eight, and a rank may only ever receive. */
    if (!is_polled_first && btl_seqlane_in_use) {
        is_polled_first = true;
        opal_progress_register(btl_seqlane_progress);
    }
    return count;
}

void btl_seqlane_messages_attach(mca_btl_base_module_t *btl) {
    btl->btl_alloc = alloc;
    btl->btl_free = release;
    btl->btl_prepare_src = prepare_src;
    btl->btl_send = send_descriptor;
    btl->btl_sendi = send_at_once;
}

void btl_seqlane_messages_init(void) {
    const mca_btl_base_module_t *btl = &btl_seqlane_module;
    size_t largest = btl->btl_eager_limit > btl->btl_max_send_size ? btl->btl_eager_limit : btl->btl_max_send_size;
    const size_t sizes[SIZE_CLASSES] = {256, 8 << 10, largest > 8 << 10 ? largest : 8 << 10};
    is_polled_first = false;
    for (int class = 0; class < SIZE_CLASSES; class++) {
        classes[class].size = sizes[class];
        classes[class].pool = (pool_t)POOL_OF(sizeof(fragment_t) + sizes[class]);
    }
    for (int tag = 0; tag < MCA_BTL_TAG_MAX; tag++)
        btl_seqlane_check(seqlane_set_handler(btl_seqlane_context, (uint8_t)tag, on_fragment, NULL));
}

void btl_seqlane_messages_finalize(void) {
    for (int class = 0; class < SIZE_CLASSES; class++) pool_empty(&classes[class].pool);
}
