/* Large messages, by ob1's get protocol: the sender offers its buffer, and the receiver gets it straight into its own.
 *
 * ob1 asks for the whole message even if the receive is too short, and would overrun it. It tells a BTL nothing of the
 * receive, so we look that up in its record of the get. If the record is not as we know it, we fail the get, and ob1
 * has the data sent in fragments. */
#include "rendezvous.h"

#include "convertor.h"
#include "device.h"
#include "failures.h"
#include "neighbours.h"

/* The end of ob1's mca_pml_ob1_rdma_frag_t, whose header is not installed. It is the same from 4.1.0 to 6.0.0. */
typedef struct {
    size_t length, remaining;
    const char *request;
    uint32_t retries;
    void (*callback)(void);
    uint64_t offset;
    void *local_address;
    handle_t *local_handle;
    uint64_t remote_address;
    handle_t remote_handle;
} record_end_t;

/* ob1's record, and the part of its request up to the convertor, are each shorter than this. */
enum { LONGEST_PREFIX = 400 };

typedef struct {
    endpoint_t *endpoint;
    void *destination;
    size_t size;
    mca_btl_base_rdma_completion_fn_t callback;
    void *context, *record;
} transfer_t;

handle_t btl_seqlane_receive_handle;

static bool is_decided, uses_gets;

/* Where ob1 weighs us against another BTL's RDMA, it may drop our registration without a word. */
static bool is_rival(const mca_btl_base_module_t *btl) {
    uint32_t ours = btl_seqlane_module.btl_exclusivity;
    bool has_other_peers = btl_seqlane_is_shared_memory(btl) && btl->btl_exclusivity > ours;
    return btl != &btl_seqlane_module && (btl->btl_flags & MCA_BTL_FLAGS_RDMA) &&
           (btl->btl_exclusivity == ours || ((btl->btl_flags & MCA_BTL_FLAGS_ATOMIC_FOPS) && !has_other_peers));
}

void btl_seqlane_rendezvous_init(void) { is_decided = uses_gets = false; }

/* Only once, because parameters cannot be read while another thread opens a framework. */
void btl_seqlane_rendezvous_decide(void) {
    if (is_decided) return;
    is_decided = true;
    const bool *uses_all = btl_seqlane_find_param("pml_ob1_use_all_rdma", NULL);
    /* Without the flag ob1 would put what we offer. When a peer fails, ULFM gives its buffer back without asking us. */
    bool is_safe = (btl_seqlane_module.btl_flags & MCA_BTL_FLAGS_GET) && !btl_seqlane_tolerates_faults &&
                   !(uses_all && *uses_all);
    FOR_EACH_BTL(item) is_safe &= !is_rival(item->btl_module);
    uses_gets = is_safe;
}

bool btl_seqlane_offer(endpoint_t *endpoint, void *base, size_t size, uint64_t *key) {
    return uses_gets && !is_on_device(base) &&
           seqlane_offer(btl_seqlane_context, peer_of(endpoint), base, size, key) == SEQLANE_OK;
}

/* The request's layout depends on how Open MPI was configured, but each object in it names its class. */
static const opal_convertor_t *convertor_in(const char *request) {
    for (size_t at = 0; at < LONGEST_PREFIX; at += _Alignof(opal_object_t)) {
        const opal_object_t *candidate = (const opal_object_t *)(request + at);
        if (candidate->obj_class == opal_convertor_t_class) return (const opal_convertor_t *)candidate;
    }
    return NULL;
}

/* Shortens the transfer to what its receive has room for. Returns false if that cannot be told. */
static bool fit_to_receive(transfer_t *transfer, uint64_t remote_address, const handle_t *remote) {
    uintptr_t end_at = (uintptr_t)remote - offsetof(record_end_t, remote_handle);
    if (end_at - (uintptr_t)transfer->record >= LONGEST_PREFIX) return false;
    const record_end_t *end = (const record_end_t *)end_at;
    if (end->length != transfer->size || end->local_address != transfer->destination ||
        end->remote_address != remote_address)
        return false;
    const opal_convertor_t *convertor = convertor_in(end->request);
    if (!convertor || CONVERTOR_FIELD(convertor, bConverted) != end->offset) return false;
    size_t capacity = CONVERTOR_FIELD(convertor, local_size);
    if (capacity < end->offset) return false;
    size_t room = capacity - end->offset;
    if (room < transfer->size) transfer->size = room;
    return true;
}

static void finish(transfer_t *transfer, int outcome) {
    /* In finalize the layers above are already gone. */
    if (btl_seqlane_context)
        transfer->callback(&btl_seqlane_module, transfer->endpoint, transfer->destination, &btl_seqlane_receive_handle,
                           transfer->context, transfer->record, outcome);
    free(transfer);
}

static void on_got(void *arg, int status) {
    transfer_t *transfer = arg;
    if (status == SEQLANE_ERR_PEER_CLOSED && btl_seqlane_context)
        btl_seqlane_abort("a large message cannot be received, because its sender called MPI_Finalize before the send "
                          "was complete");
    finish(transfer, btl_seqlane_check(status));
}

/* Failures go through the callback: 5.0 retries a get that is refused for ever. */
int btl_seqlane_get_message(endpoint_t *endpoint, void *destination, uint64_t remote_address, const handle_t *remote,
                            size_t size, mca_btl_base_rdma_completion_fn_t callback, void *context, void *record) {
    transfer_t *transfer = malloc(sizeof *transfer);
    if (!transfer) btl_seqlane_abort("out of memory");
    *transfer = (transfer_t){endpoint, destination, size, callback, context, record};
    /* Fragments reach a device without a copy of the whole message in host memory. */
    if (is_on_device(destination) || !fit_to_receive(transfer, remote_address, remote)) {
        finish(transfer, OPAL_ERR_UNREACH);
        return OPAL_SUCCESS;
    }
    btl_seqlane_in_use = true;
    int status = seqlane_get(btl_seqlane_context, peer_of(endpoint), remote->key, remote_address - remote->base,
                             destination, transfer->size, on_got, transfer);
    if (status < 0) on_got(transfer, status);
    return OPAL_SUCCESS;
}
