/* Carries our descriptors through btl/tcp, to peers that UDP does not reach.
 *
 * Refusing such a peer, so that bml/r2 takes btl/tcp, is not safe. The two ends of a pair decide apart, behind a
 * stateful firewall they differ, and ob1 answers a rendezvous only on the BTL that brought it. So to ob1 every
 * peer stays ours, and each end picks its own way. */
#include "btl_seqlane.h"

#include <pthread.h>
#include <stdlib.h>

#include "opal/class/opal_hash_table.h"

/* ob1's tags travel in the range that is left to users. Other senders answer through btl/tcp itself. */
enum { PML_TAGS = 0x20, TAG_SHIFT = MCA_BTL_TAG_USR, NOTE_TAG = MCA_BTL_TAG_PML + PML_TAGS + TAG_SHIFT };

struct detour {
    mca_btl_base_module_t *tcp;
    endpoint_t *endpoint;
};

bool btl_seqlane_has_detours;

static opal_hash_table_t detours;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static mca_btl_base_module_del_procs_fn_t tcp_del_procs;

/* When we win a peer, bml/r2 deletes btl/tcp's endpoint, and with it any connection that either end has made.
 * btl/tcp frees at finalize what is spared here. */
static int spare_endpoints(mca_btl_base_module_t *tcp, size_t count, opal_proc_t **procs, endpoint_t **endpoints) {
    for (size_t i = 0; i < count; i++)
        if (OPAL_PROC_ON_LOCAL_NODE(procs[i]->proc_flags)) tcp_del_procs(tcp, 1, &procs[i], &endpoints[i]);
    return OPAL_SUCCESS;
}

void btl_seqlane_detours_prepare(void) {
    mca_btl_base_selected_module_t *item;
    FOR_EACH_BTL(item) {
        mca_btl_base_module_t *tcp = item->btl_module;
        if (!btl_seqlane_is_called(tcp, "tcp") || tcp->btl_del_procs == spare_endpoints) continue;
        tcp_del_procs = tcp->btl_del_procs;
        tcp->btl_del_procs = spare_endpoints;
    }
}

static size_t largest_fragment(const mca_btl_base_module_t *tcp) {
    return tcp->btl_max_send_size > tcp->btl_eager_limit ? tcp->btl_max_send_size : tcp->btl_eager_limit;
}

static detour_t fastest_way(opal_proc_t *proc) {
    btl_seqlane_detours_prepare();
    /* btl/tcp has a module for each interface. */
    detour_t fastest = {0};
    mca_btl_base_selected_module_t *item;
    FOR_EACH_BTL(item) {
        detour_t way = {item->btl_module, NULL};
        if (!btl_seqlane_is_called(way.tcp, "tcp")) continue;
        way.tcp->btl_add_procs(way.tcp, 1, &proc, &way.endpoint, NULL);
        if (way.endpoint && (!fastest.tcp || way.tcp->btl_bandwidth > fastest.tcp->btl_bandwidth)) fastest = way;
    }
    return fastest;
}

void btl_seqlane_add_detour(opal_proc_t *proc, endpoint_t *ours) {
    if (btl_seqlane_detour_to(ours)) return;
    detour_t fastest = fastest_way(proc);
    if (!fastest.tcp) return;
    mca_btl_base_module_t *btl = &btl_seqlane_module;
    size_t largest = largest_fragment(fastest.tcp);
    if (btl->btl_eager_limit > largest) btl->btl_eager_limit = largest;
    if (btl->btl_max_send_size > largest) btl->btl_max_send_size = largest;

    detour_t *detour = malloc(sizeof *detour);
    if (!detour) btl_seqlane_abort("out of memory");
    *detour = fastest;
    pthread_mutex_lock(&lock);
    /* Another thread may have been first. */
    void *earlier = NULL;
    opal_hash_table_get_value_uint64(&detours, peer_of(ours), &earlier);
    if (earlier) free(detour);
    int status = earlier ? OPAL_SUCCESS : opal_hash_table_set_value_uint64(&detours, peer_of(ours), detour);
    btl_seqlane_has_detours = true;
    pthread_mutex_unlock(&lock);
    if (status != OPAL_SUCCESS) btl_seqlane_abort("out of memory");
}

const detour_t *btl_seqlane_find_detour(endpoint_t *ours) {
    void *detour = NULL;
    pthread_mutex_lock(&lock);
    opal_hash_table_get_value_uint64(&detours, peer_of(ours), &detour);
    pthread_mutex_unlock(&lock);
    return detour;
}

static void on_sent(mca_btl_base_module_t *tcp, endpoint_t *endpoint, mca_btl_base_descriptor_t *carrier, int status) {
    (void)tcp, (void)endpoint;
    btl_seqlane_finish(carrier->des_cbdata, true, status);
}

int btl_seqlane_send_by_detour(const detour_t *detour, mca_btl_base_descriptor_t *descriptor, mca_btl_base_tag_t tag) {
    mca_btl_base_module_t *tcp = detour->tcp;
    uint32_t flags = descriptor->des_flags & (MCA_BTL_DES_FLAGS_PRIORITY | MCA_BTL_DES_SEND_ALWAYS_CALLBACK);
    mca_btl_base_descriptor_t *carrier =
        tcp->btl_alloc(tcp, detour->endpoint, MCA_BTL_NO_ORDER, 0, flags | MCA_BTL_DES_FLAGS_BTL_OWNERSHIP);
    if (!carrier) return OPAL_ERR_OUT_OF_RESOURCE;
    /* Like ours, its descriptors have two segments that may point anywhere. */
    size_t size = 0;
    carrier->des_segment_count = descriptor->des_segment_count;
    for (size_t i = 0; i < descriptor->des_segment_count; i++) {
        carrier->des_segments[i] = descriptor->des_segments[i];
        size += descriptor->des_segments[i].seg_len;
    }
    if (size > largest_fragment(tcp))
        btl_seqlane_abort("a fragment is too long for btl/tcp: raise btl_tcp_max_send_size to match ours");
    carrier->des_cbfunc = on_sent;
    carrier->des_cbdata = descriptor;
    bool is_pml = tag >= MCA_BTL_TAG_PML && tag < MCA_BTL_TAG_PML + PML_TAGS;
    int status = tcp->btl_send(tcp, detour->endpoint, carrier, is_pml ? tag + TAG_SHIFT : tag);
    if (status < 0) tcp->btl_free(tcp, carrier);
    if (status == 1 && !(flags & MCA_BTL_DES_SEND_ALWAYS_CALLBACK)) btl_seqlane_finish(descriptor, false, OPAL_SUCCESS);
    return status;
}

void btl_seqlane_intercept_tcp_errors(mca_btl_base_module_error_cb_fn_t callback) {
    mca_btl_base_selected_module_t *item;
    FOR_EACH_BTL(item) {
        mca_btl_base_module_t *tcp = item->btl_module;
        if (btl_seqlane_is_called(tcp, "tcp") && tcp->btl_register_error) tcp->btl_register_error(tcp, callback);
    }
}

static void on_note_sent(mca_btl_base_module_t *tcp, endpoint_t *endpoint, mca_btl_base_descriptor_t *note, int status) {
    (void)tcp, (void)endpoint, (void)note;
    if (status != OPAL_SUCCESS && btl_seqlane_context)
        btl_seqlane_complain("btl/tcp has lost a message for a peer that is silent over UDP too");
}

bool btl_seqlane_send_note(opal_proc_t *proc, const void *head, size_t head_length, const void *body, size_t length) {
    detour_t way = fastest_way(proc);
    mca_btl_base_module_t *tcp = way.tcp;
    if (!tcp) return false;
    mca_btl_base_descriptor_t *note =
        tcp->btl_alloc(tcp, way.endpoint, MCA_BTL_NO_ORDER, head_length + length, MCA_BTL_DES_FLAGS_BTL_OWNERSHIP);
    if (!note) return false;
    char *bytes = note->des_segments->seg_addr.pval;
    memcpy(bytes, head, head_length);
    if (length > 0) memcpy(bytes + head_length, body, length);
    note->des_cbfunc = on_note_sent;
    int status = tcp->btl_send(tcp, way.endpoint, note, NOTE_TAG);
    if (status < 0) tcp->btl_free(tcp, note);
    return status >= 0;
}

#if OPAL_MAJOR_VERSION >= 5
static void on_arrival(mca_btl_base_module_t *tcp, const mca_btl_base_receive_descriptor_t *carrier) {
    mca_btl_base_tag_t tag = carrier->tag;
#else
static void on_arrival(mca_btl_base_module_t *tcp, mca_btl_base_tag_t tag, mca_btl_base_descriptor_t *carrier,
                       void *arg) {
    (void)arg;
#endif
    (void)tcp;
    const mca_btl_base_segment_t *segment = carrier->des_segments;
    if (tag == NOTE_TAG) btl_seqlane_on_note(segment->seg_addr.pval, segment->seg_len);
    else btl_seqlane_deliver(NULL, tag - TAG_SHIFT, segment->seg_addr.pval, segment->seg_len);
}

int btl_seqlane_detours_init(void) {
    for (int tag = MCA_BTL_TAG_PML; tag < MCA_BTL_TAG_PML + PML_TAGS; tag++)
        mca_btl_base_active_message_trigger[tag + TAG_SHIFT].cbfunc = on_arrival;
    mca_btl_base_active_message_trigger[NOTE_TAG].cbfunc = on_arrival;
    btl_seqlane_has_detours = false;
    OBJ_CONSTRUCT(&detours, opal_hash_table_t);
    return opal_hash_table_init(&detours, 16);
}

void btl_seqlane_detours_finalize(void) {
    uint64_t peer;
    void *detour;
    OPAL_HASH_TABLE_FOREACH(peer, uint64, detour, &detours) free(detour);
    OBJ_DESTRUCT(&detours);
}
