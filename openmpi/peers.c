/* Makes peers of the processes that Open MPI adds, and removes them. */
#include "peers.h"

#include "failures.h"
#include "modex.h"
#include "procs.h"
#include "rendezvous.h"
#include "windows.h"

/* NULL where the process has no seqlane, or no network in common with us: another BTL may serve it. */
static endpoint_t *add_proc(opal_proc_t *proc) {
    size_t length = 0;
    void *address = btl_seqlane_fetch_address(proc, &length);
    if (!address) return NULL;
    seqlane_peer_t peer = 0;
    if (seqlane_add_peer(btl_seqlane_context, address, length, &peer) < 0)
        btl_seqlane_complain("%s", seqlane_last_error());
    free(address);
    return endpoint_of(peer);
}

/* Our own process and its neighbours are added too. Faster BTLs send to them, but osc/rdma needs one
 * BTL that reaches every rank. */
int btl_seqlane_add_procs(mca_btl_base_module_t *btl, size_t count, opal_proc_t **procs, endpoint_t **endpoints,
                          opal_bitmap_t *reachable) {
    (void)btl;
    /* The other components are not all loaded at init. */
    btl_seqlane_windows_decide();
    btl_seqlane_rendezvous_decide();
    for (size_t i = 0; i < count; i++) {
        endpoints[i] = add_proc(procs[i]);
        if (!endpoints[i]) continue;
        btl_seqlane_remember_proc(peer_of(endpoints[i]), procs[i]);
        if (reachable) opal_bitmap_set_bit(reachable, (int)i);
    }
    return OPAL_SUCCESS;
}

int btl_seqlane_del_procs(mca_btl_base_module_t *btl, size_t count, opal_proc_t **procs, endpoint_t **endpoints) {
    (void)btl;
    for (size_t i = 0; i < count; i++) {
        if (btl_seqlane_has_failed(procs[i])) seqlane_give_up(btl_seqlane_context, peer_of(endpoints[i]));
        btl_seqlane_forget_proc(peer_of(endpoints[i]), procs[i]);
        seqlane_remove_peer(btl_seqlane_context, peer_of(endpoints[i]));
    }
    return OPAL_SUCCESS;
}
