/* Whether windows run on our one-sided operations. osc/rdma takes any BTL that has atomics, and outranks the
 * components that would have served the job without us, so we offer them only where that does no harm.
 *
 * Each rank decides alone and all must agree, so only the configuration counts, never the job's shape. */
#include "windows.h"

#include "neighbours.h"
#include "osc_pt2pt.h"
#include "osc_rdma.h"
#include "params.h"

enum { MOST_ATTACHMENTS = 4096, BELOW_OSC_SM = 99 };

static choice_t choice;
static bool is_decided, has_threads, offers_atomics;

/* Whether another BTL could serve osc/rdma: the one for shared memory, or else one for a network. */
static bool has_rival(bool within_host) {
    const uint32_t needed = MCA_BTL_FLAGS_RDMA | MCA_BTL_FLAGS_ATOMIC_FOPS;
    FOR_EACH_BTL(item) {
        const mca_btl_base_module_t *btl = item->btl_module;
        if (btl == &btl_seqlane_module || (btl->btl_flags & needed) != needed) continue;
        if (within_host == btl_seqlane_is_shared_memory(btl)) return true;
    }
    return false;
}

static bool can_use_pt2pt(void) {
    /* A component's parameters exist only while it is loaded. osc/pt2pt refuses MPI_THREAD_MULTIPLE. */
    return btl_seqlane_find_param("osc_pt2pt_buffer_size", NULL) && !has_threads;
}

static bool are_served_without_us(void) {
    if (has_rival(false)) return true;
    /* osc/rdma emulates over sends. Unlike our operations that keeps a one-host window on shared memory. */
    if (btl_seqlane_running.major >= 5) return btl_seqlane_has_tcp();
    return btl_seqlane_find_param("osc_ucx_priority", NULL) || can_use_pt2pt();
}

static bool should_offer_atomics(void) {
    if (!btl_seqlane_context || choice == OFF || !btl_seqlane_guard_osc_rdma(btl_seqlane_windows_decide)) return false;
    /* That osc/rdma is beyond mending. */
    if (btl_seqlane_osc_rdma_is_before(4, 1, 1) && can_use_pt2pt()) return false;
    return choice == ON || !are_served_without_us();
}

/* NULL if the user has given it. */
static void *default_of(const char *name) {
    bool is_given;
    void *storage = btl_seqlane_find_param(name, &is_given);
    return is_given ? NULL : storage;
}

/* The emulation over sends drops the logical operators, and takes every integer for signed. Without its atomics
 * osc/rdma does the arithmetic itself, around a compare-and-swap. */
static void mend_emulation(void) {
    bool *uses_atomics = default_of("osc_rdma_acc_use_amo");
    if (uses_atomics && !has_rival(false)) *uses_atomics = false;
}

static void prepare_for_our_operations(void) {
    /* This shapes a window's state, so it stays as it is wherever a rank without seqlane may share the window. */
    unsigned *attachments = default_of("osc_rdma_max_attach");
    if (attachments) *attachments = MOST_ATTACHMENTS;
    /* Without us, osc/sm would have had the one-host windows from MPI_Win_allocate. In 5.0 it ranks first anyway. */
    unsigned *priority = default_of("osc_rdma_priority");
    if (priority && btl_seqlane_running.major < 5 && !has_rival(true)) *priority = BELOW_OSC_SM;
    /* With atomics it fetches garbage through a derived type, so no other value is right. 4.1.5's release candidates
     * bear its number. */
    unsigned long *most_atomics = btl_seqlane_find_param("osc_rdma_network_max_amo", NULL);
    if (most_atomics && btl_seqlane_osc_rdma_is_before(4, 1, 6)) *most_atomics = 0;
}

void btl_seqlane_windows_init(bool mpi_threads) {
    is_decided = offers_atomics = false;
    choice = btl_seqlane_one_sided_choice();
    has_threads = mpi_threads;
    /* 5.0 may first need us in the midst of making a window. 4.1 has yet to load osc/rdma. */
    btl_seqlane_guard_osc_rdma(btl_seqlane_windows_decide);
}

bool btl_seqlane_windows_decide(void) {
    if (is_decided) return offers_atomics;
    is_decided = true;
    btl_seqlane_guard_osc_pt2pt();
    offers_atomics = should_offer_atomics();
    if (offers_atomics) {
        prepare_for_our_operations();
    } else {
        btl_seqlane_module.btl_flags &= ~MCA_BTL_FLAGS_ATOMIC_FOPS;
        if (btl_seqlane_running.major >= 5) mend_emulation();
    }
    return offers_atomics;
}
