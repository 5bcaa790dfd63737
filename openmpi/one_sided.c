/* Registration, put, get and atomics: what osc/rdma needs. */
#include "one_sided.h"

#include "device.h"
#include "failures.h"
#include "osc_peers.h"
#include "pool.h"
#include "region_lock.h"
#include "rendezvous.h"

typedef struct {
    endpoint_t *endpoint;
    void *local_address;
    handle_t *local_handle;
    mca_btl_base_rdma_completion_fn_t callback;
    void *context, *data;
    /* To clear in the word that an atomic operation fetched. */
    uint64_t hidden_bits;
    /* Stands in for a local buffer on a device, and how much of it goes back there. */
    void *stand_in;
    size_t fetched;
} operation_t;

static pool_t handles = POOL_OF(sizeof(handle_t)), operations = POOL_OF(sizeof(operation_t));

static bool register_region(void *base, size_t size, uint32_t flags, uint64_t *key) {
    if (size > 0 && is_on_device(base)) {
        btl_seqlane_complain("a window cannot be in device memory. Use host memory, or osc/ucx.");
        return false;
    }
    unsigned rights = (flags & MCA_BTL_REG_FLAG_REMOTE_READ ? SEQLANE_ALLOW_GET : 0) |
                      (flags & MCA_BTL_REG_FLAG_REMOTE_WRITE ? SEQLANE_ALLOW_PUT : 0) |
                      (flags & MCA_BTL_REG_FLAG_REMOTE_ATOMIC ? SEQLANE_ALLOW_ATOMIC : 0);
    return seqlane_register(btl_seqlane_context, base, size, rights, key) == SEQLANE_OK;
}

static handle_t *register_mem(mca_btl_base_module_t *btl, endpoint_t *endpoint, void *base, size_t size,
                              uint32_t flags) {
    (void)btl;
    flags &= MCA_BTL_REG_FLAG_ACCESS_ANY;
    /* Only ob1 asks for these: to get a message, and to offer one. */
    if (flags == (MCA_BTL_REG_FLAG_LOCAL_WRITE | MCA_BTL_REG_FLAG_REMOTE_WRITE)) return &btl_seqlane_receive_handle;
    bool is_message = flags == MCA_BTL_REG_FLAG_REMOTE_READ;
    handle_t handle = {.base = (uintptr_t)base};
    if (is_message ? !btl_seqlane_offer(endpoint, base, size, &handle.key)
                   : !register_region(base, size, flags, &handle.key))
        return NULL;
    handle_t *kept = pool_take(&handles);
    if (!kept) btl_seqlane_abort("out of memory");
    *kept = handle;
    return kept;
}

static int deregister_mem(mca_btl_base_module_t *btl, handle_t *handle) {
    (void)btl;
    if (!btl_seqlane_context || handle == &btl_seqlane_receive_handle) return OPAL_SUCCESS;
    btl_seqlane_check(seqlane_deregister(btl_seqlane_context, handle->key));
    pool_give_back(&handles, handle);
    return OPAL_SUCCESS;
}

static operation_t *begin(endpoint_t *endpoint, void *local_address, handle_t *local_handle,
                          mca_btl_base_rdma_completion_fn_t callback, void *context, void *data) {
    operation_t *operation = pool_take(&operations);
    if (!operation) btl_seqlane_abort("out of memory");
    operation->endpoint = endpoint;
    operation->local_address = local_address;
    operation->local_handle = local_handle;
    operation->callback = callback;
    operation->context = context;
    operation->data = data;
    operation->hidden_bits = 0;
    operation->stand_in = NULL;
    operation->fetched = 0;
    btl_seqlane_in_use = true;
    return operation;
}

/* The operation's local buffer, or a stand-in for one that we cannot touch. */
static void *reachable_buffer(operation_t *operation, size_t size) {
    if (size == 0 || !is_on_device(operation->local_address)) return operation->local_address;
    operation->stand_in = malloc(size);
    if (!operation->stand_in) btl_seqlane_abort("out of memory");
    return operation->stand_in;
}

static void release(operation_t *operation) {
    free(operation->stand_in);
    pool_give_back(&operations, operation);
}

/* osc/rdma ignores the status of a completion, and would go on with wrong data, under ULFM too. */
static void require(int status) {
    if (status < 0 && btl_seqlane_context) btl_seqlane_abort("a one-sided operation failed: %s", seqlane_last_error());
}

static int started(operation_t *operation, int status) {
    require(status);
    if (status < 0) release(operation);
    return OPAL_SUCCESS;
}

static void on_done(void *arg, int status) {
    operation_t *operation = arg;
    require(status);
    /* In finalize the layers above are already gone. */
    if (btl_seqlane_context) {
        if (operation->hidden_bits) *(uint64_t *)operation->local_address &= ~operation->hidden_bits;
        if (operation->stand_in && operation->fetched)
            copy_with_device(operation->local_address, operation->stand_in, operation->fetched);
        if (operation->callback)
            operation->callback(&btl_seqlane_module, operation->endpoint, operation->local_address,
                                operation->local_handle, operation->context, operation->data, OPAL_SUCCESS);
    }
    release(operation);
}

/* osc/rdma keeps no handle for a window that this process has mapped, yet it still asks us for atomics on it.
 * The address is then our own. */
static int done_in_place(operation_t *operation) {
    on_done(operation, SEQLANE_OK);
    return OPAL_SUCCESS;
}

static int put(mca_btl_base_module_t *btl, endpoint_t *endpoint, void *local_address, uint64_t remote_address,
               handle_t *local_handle, handle_t *remote, size_t size, int flags, int order,
               mca_btl_base_rdma_completion_fn_t callback, void *context, void *data) {
    (void)btl, (void)flags, (void)order;
    operation_t *operation = begin(endpoint, local_address, local_handle, callback, context, data);
    void *source = reachable_buffer(operation, size);
    if (operation->stand_in) copy_with_device(source, local_address, size);
    if (!remote) {
        memmove((void *)(uintptr_t)remote_address, source, size);
        return done_in_place(operation);
    }
    return started(operation, seqlane_put(btl_seqlane_context, peer_of(endpoint), remote->key,
                                          remote_address - remote->base, source, size, on_done, operation));
}

static int get(mca_btl_base_module_t *btl, endpoint_t *endpoint, void *local_address, uint64_t remote_address,
               handle_t *local_handle, handle_t *remote, size_t size, int flags, int order,
               mca_btl_base_rdma_completion_fn_t callback, void *context, void *data) {
    (void)btl, (void)flags, (void)order;
    if (local_handle == &btl_seqlane_receive_handle)
        return btl_seqlane_get_message(endpoint, local_address, remote_address, remote, size, callback, context, data);
    operation_t *operation = begin(endpoint, local_address, local_handle, callback, context, data);
    void *destination = reachable_buffer(operation, size);
    operation->fetched = size;
    if (btl_seqlane_answer_lookup(destination, size)) return done_in_place(operation);
    if (!remote) {
        memmove(destination, (void *)(uintptr_t)remote_address, size);
        return done_in_place(operation);
    }
    btl_seqlane_region_lock_see_get(endpoint, remote_address, size);
    return started(operation, seqlane_get(btl_seqlane_context, peer_of(endpoint), remote->key,
                                          remote_address - remote->base, destination, size, on_done, operation));
}

/* For any other, osc/rdma falls back on a lock. */
static bool is_plain_word(uint64_t address, int flags) { return flags == 0 && address % sizeof(uint64_t) == 0; }

static int fetch_add(mca_btl_base_module_t *btl, endpoint_t *endpoint, void *local_address, uint64_t remote_address,
                     handle_t *local_handle, handle_t *remote, mca_btl_base_atomic_op_t op, uint64_t operand, int flags,
                     int order, mca_btl_base_rdma_completion_fn_t callback, void *context, void *data) {
    (void)btl, (void)order;
    if (op != MCA_BTL_ATOMIC_ADD || !is_plain_word(remote_address, flags)) return OPAL_ERR_NOT_SUPPORTED;
    operation_t *operation = begin(endpoint, local_address, local_handle, callback, context, data);
    if (!remote) {
        uint64_t old = __atomic_fetch_add((uint64_t *)(uintptr_t)remote_address, operand, __ATOMIC_SEQ_CST);
        memcpy(local_address, &old, sizeof old);
        return done_in_place(operation);
    }
    operation->hidden_bits = btl_seqlane_region_lock_see_add(endpoint, remote_address, operand);
    int status = seqlane_fetch_add(btl_seqlane_context, peer_of(endpoint), remote->key, remote_address - remote->base,
                                   operand, local_address, on_done, operation);
    return started(operation, status);
}

static int compare_swap(mca_btl_base_module_t *btl, endpoint_t *endpoint, void *local_address, uint64_t remote_address,
                        handle_t *local_handle, handle_t *remote, uint64_t compare, uint64_t value, int flags, int order,
                        mca_btl_base_rdma_completion_fn_t callback, void *context, void *data) {
    (void)btl, (void)order;
    if (!is_plain_word(remote_address, flags)) return OPAL_ERR_NOT_SUPPORTED;
    operation_t *operation = begin(endpoint, local_address, local_handle, callback, context, data);
    if (!remote) {
        uint64_t old = __sync_val_compare_and_swap((uint64_t *)(uintptr_t)remote_address, compare, value);
        memcpy(local_address, &old, sizeof old);
        return done_in_place(operation);
    }
    btl_seqlane_region_lock_see_swap(endpoint, remote_address, compare, value);
    int status = seqlane_compare_swap(btl_seqlane_context, peer_of(endpoint), remote->key,
                                      remote_address - remote->base, compare, value, local_address, on_done, operation);
    return started(operation, status);
}

void btl_seqlane_one_sided_attach(mca_btl_base_module_t *btl) {
    btl->btl_registration_handle_size = sizeof(handle_t);
    /* Only a target's memory has to be registered. */
    btl->btl_get_local_registration_threshold = btl->btl_put_local_registration_threshold = SIZE_MAX;
    btl->btl_register_mem = register_mem;
    btl->btl_deregister_mem = deregister_mem;
    btl->btl_put = put;
    btl->btl_get = get;
    btl->btl_atomic_fop = fetch_add;
    btl->btl_atomic_cswap = compare_swap;
}

void btl_seqlane_one_sided_finalize(void) {
    pool_empty(&handles);
    pool_empty(&operations);
}
