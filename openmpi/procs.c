/* Which of Open MPI's processes each peer is, and whether it has failed. */
#include "procs.h"

#include <pthread.h>

#include "opal/class/opal_hash_table.h"

bool btl_seqlane_has_lost_peer, btl_seqlane_has_met_other_job;

static opal_hash_table_t procs_by_peer;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int btl_seqlane_procs_init(void) {
    btl_seqlane_has_lost_peer = btl_seqlane_has_met_other_job = false;
    OBJ_CONSTRUCT(&procs_by_peer, opal_hash_table_t);
    return opal_hash_table_init(&procs_by_peer, 64);
}

void btl_seqlane_procs_finalize(void) { OBJ_DESTRUCT(&procs_by_peer); }

void btl_seqlane_remember_proc(seqlane_peer_t peer, opal_proc_t *proc) {
    pthread_mutex_lock(&lock);
    opal_hash_table_set_value_uint64(&procs_by_peer, peer, proc);
    btl_seqlane_has_met_other_job |= proc->proc_name.jobid != OPAL_PROC_MY_NAME.jobid;
    pthread_mutex_unlock(&lock);
}

void btl_seqlane_forget_proc(seqlane_peer_t peer, const opal_proc_t *proc) {
    pthread_mutex_lock(&lock);
    opal_hash_table_remove_value_uint64(&procs_by_peer, peer);
    btl_seqlane_has_lost_peer |= btl_seqlane_has_failed(proc);
    pthread_mutex_unlock(&lock);
}

opal_proc_t *btl_seqlane_proc_of(seqlane_peer_t peer) {
    void *proc = NULL;
    pthread_mutex_lock(&lock);
    opal_hash_table_get_value_uint64(&procs_by_peer, peer, &proc);
    pthread_mutex_unlock(&lock);
    return proc;
}

/* ompi_proc_t is not among a BTL's headers. This is how it starts wherever there is ULFM. */
bool btl_seqlane_has_failed(const opal_proc_t *proc) {
    const struct {
        opal_proc_t super;
        bool is_active;
    } *whole = (const void *)proc;
    return btl_seqlane_tolerates_faults && whole && !whole->is_active;
}
