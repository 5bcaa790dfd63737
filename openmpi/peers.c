/* Open MPI's processes as our peers. */
#include "btl_seqlane.h"

#include <pthread.h>
#include <stdlib.h>

#include "opal/class/opal_hash_table.h"

bool btl_seqlane_has_lost_peer, btl_seqlane_has_met_other_job;

static opal_hash_table_t procs_by_peer;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void note_proc(seqlane_peer_t peer, opal_proc_t *proc) {
    pthread_mutex_lock(&lock);
    if (proc) opal_hash_table_set_value_uint64(&procs_by_peer, peer, proc);
    else opal_hash_table_remove_value_uint64(&procs_by_peer, peer);
    pthread_mutex_unlock(&lock);
}

opal_proc_t *btl_seqlane_proc_of(seqlane_peer_t peer) {
    void *proc = NULL;
    pthread_mutex_lock(&lock);
    opal_hash_table_get_value_uint64(&procs_by_peer, peer, &proc);
    pthread_mutex_unlock(&lock);
    return proc;
}

/* NULL where the process has no seqlane, or no network in common with us: another BTL may serve it. */
static endpoint_t *add_proc(opal_proc_t *proc) {
    size_t length = 0;
    void *address = btl_seqlane_fetch_address(proc, &length);
    if (!address) return NULL;
    seqlane_peer_t peer = 0;
    if (seqlane_add_peer(btl_seqlane_context, address, length, &peer) < 0) btl_seqlane_complain(seqlane_last_error());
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
        note_proc(peer_of(endpoints[i]), procs[i]);
        if (procs[i]->proc_name.jobid != OPAL_PROC_MY_NAME.jobid) btl_seqlane_has_met_other_job = true;
        if (reachable) opal_bitmap_set_bit(reachable, (int)i);
    }
    return OPAL_SUCCESS;
}

int btl_seqlane_del_procs(mca_btl_base_module_t *btl, size_t count, opal_proc_t **procs, endpoint_t **endpoints) {
    (void)btl;
    for (size_t i = 0; i < count; i++) {
        btl_seqlane_has_lost_peer |= btl_seqlane_has_failed(procs[i]);
        if (btl_seqlane_has_failed(procs[i])) seqlane_give_up(btl_seqlane_context, peer_of(endpoints[i]));
        note_proc(peer_of(endpoints[i]), NULL);
        seqlane_remove_peer(btl_seqlane_context, peer_of(endpoints[i]));
    }
    return OPAL_SUCCESS;
}

int btl_seqlane_peers_init(void) {
    btl_seqlane_has_lost_peer = btl_seqlane_has_met_other_job = false;
    OBJ_CONSTRUCT(&procs_by_peer, opal_hash_table_t);
    return opal_hash_table_init(&procs_by_peer, 64);
}

void btl_seqlane_peers_finalize(void) { OBJ_DESTRUCT(&procs_by_peer); }
