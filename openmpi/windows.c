/* Whether windows run on our one-sided operations. osc/rdma takes any BTL that has atomics, and outranks the
 * components that would have served the job without us, so we offer them only where that does no harm.
 *
 * Each rank decides alone and all must agree, so only the configuration counts, never the job's shape. */
#include "btl_seqlane.h"

enum { MOST_ATTACHMENTS = 4096, BELOW_OSC_SM = 99 };

static bool is_decided, has_threads;

/* Whether another BTL could serve osc/rdma: the one for shared memory, or else one for a network. */
static bool has_rival(bool within_host) {
    const uint32_t needed = MCA_BTL_FLAGS_RDMA | MCA_BTL_FLAGS_ATOMIC_FOPS;
    mca_btl_base_selected_module_t *item;
    FOR_EACH_BTL(item) {
        const mca_btl_base_module_t *btl = item->btl_module;
        if (btl == &btl_seqlane_module || (btl->btl_flags & needed) != needed) continue;
        if (within_host == btl_seqlane_is_shared_memory(btl)) return true;
    }
    return false;
}

static bool are_served_without_us(void) {
    if (has_rival(false)) return true;
    /* osc/rdma emulates over sends. Unlike our operations that keeps a one-host window on shared memory. */
    if (OPAL_MAJOR_VERSION >= 5) return btl_seqlane_has_tcp();
    /* A component's parameters exist only while it is loaded. osc/pt2pt refuses MPI_THREAD_MULTIPLE. */
    return btl_seqlane_find_param("osc_ucx_priority", NULL) ||
           (btl_seqlane_find_param("osc_pt2pt_buffer_size", NULL) && !has_threads);
}

static void change_default(const char *name, unsigned value) {
    bool is_given;
    unsigned *storage = btl_seqlane_find_param(name, &is_given);
    if (storage && !is_given) *storage = value;
}

void btl_seqlane_windows_init(bool mpi_threads) {
    is_decided = false;
    has_threads = mpi_threads;
}

void btl_seqlane_windows_decide(void) {
    if (is_decided) return;
    is_decided = true;
    choice_t choice = btl_seqlane_choices.one_sided;
    if (choice == OFF || (choice == AUTO && are_served_without_us())) {
        btl_seqlane_module.btl_flags &= ~MCA_BTL_FLAGS_ATOMIC_FOPS;
        return;
    }
    /* This shapes a window's state, so it stays as it is wherever a rank without seqlane may share the window. */
    change_default("osc_rdma_max_attach", MOST_ATTACHMENTS);
    /* Without us, osc/sm would have had the one-host windows from MPI_Win_allocate. In 5.0 it ranks first anyway. */
    if (OPAL_MAJOR_VERSION < 5 && !has_rival(true)) change_default("osc_rdma_priority", BELOW_OSC_SM);
}
