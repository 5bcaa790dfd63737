/* Which of Open MPI's processes each peer is, and whether it has failed. */
#include "procs.h"

#include <pthread.h>

bool btl_seqlane_has_lost_peer, btl_seqlane_has_met_other_job;

static opal_hash_table_t *procs_by_peer;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

bool btl_seqlane_procs_init(void) {
    btl_seqlane_has_lost_peer = btl_seqlane_has_met_other_job = false;
    procs_by_peer = new_object(opal_hash_table_t_class);
    return procs_by_peer && opal_hash_table_init(procs_by_peer, 64) == OPAL_SUCCESS;
}

void btl_seqlane_procs_finalize(void) { release_object(procs_by_peer); }

void btl_seqlane_remember_proc(seqlane_peer_t peer, opal_proc_t *proc) {
    pthread_mutex_lock(&lock);
    opal_hash_table_set_value_uint64(procs_by_peer, peer, proc);
    btl_seqlane_has_met_other_job |= proc->proc_name.jobid != own_name().jobid;
    pthread_mutex_unlock(&lock);
}

void btl_seqlane_forget_proc(seqlane_peer_t peer, const opal_proc_t *proc) {
    pthread_mutex_lock(&lock);
    opal_hash_table_remove_value_uint64(procs_by_peer, peer);
    btl_seqlane_has_lost_peer |= btl_seqlane_has_failed(proc);
    pthread_mutex_unlock(&lock);
}

opal_proc_t *btl_seqlane_proc_of(seqlane_peer_t peer) {
    void *proc = NULL;
    pthread_mutex_lock(&lock);
    opal_hash_table_get_value_uint64(procs_by_peer, peer, &proc);
    pthread_mutex_unlock(&lock);
    return proc;
}

bool btl_seqlane_has_failed(const opal_proc_t *proc) {
    return btl_seqlane_tolerates_faults && proc && !((const ompi_proc_t *)proc)->proc_active;
}
