/* Makes peers of the processes that Open MPI adds, and removes them. */
#include "peers.h"

#include "failures.h"
#include "jobs.h"
#include "modex.h"
#include "procs.h"
#include "rendezvous.h"
#include "windows.h"

static _Noreturn void end_both_jobs(opal_process_name_t name) {
    btl_seqlane_kill_job_of(name);
    btl_seqlane_end_job();
}

static _Noreturn void refuse(opal_process_name_t name, const char *cause) {
    btl_seqlane_complain("this process has a key, but cannot encrypt for rank %u%s on %s: %s", (unsigned)name.vpid,
                         name.jobid == own_name().jobid ? "" : " of another job", btl_seqlane_host_of(name), cause);
    end_both_jobs(name);
}

/* NULL where the process has no seqlane, or no network in common with us: another BTL may serve it. */
static endpoint_t *add_proc(opal_process_name_t name) {
    size_t length = 0;
    void *address = btl_seqlane_fetch_address(name, &length);
    if (!address && btl_seqlane_is_keyed) refuse(name, "seqlane is not running there");
    if (!address) return NULL;
    seqlane_peer_t peer = 0;
    int status = seqlane_add_peer(btl_seqlane_context, address, length, &peer);
    free(address);
    if (status < 0 && status != SEQLANE_ERR_KEY && btl_seqlane_is_keyed) refuse(name, seqlane_last_error());
    if (status < 0) btl_seqlane_complain("%s", seqlane_last_error());
    if (status == SEQLANE_ERR_KEY) end_both_jobs(name);
    return endpoint_of(peer);
}

static int (*add_to_pml)(ompi_proc_t **, size_t);

/* On meeting another job Open MPI passes the new processes, but counts them as none. */
static int check_other_job(ompi_proc_t **procs, size_t count) {
    if (count == 0 && procs && procs[0]) add_proc(procs[0]->super.proc_name);
    return add_to_pml(procs, count);
}

/* Open MPI adds a distant rank only to send to it, so we might wait for ever for one that has no way to us. If a job's
 * ranks differ at all, then some rank with a key differs from the next. So one rank can speak for another job. */
static void check_distant_ranks(void) {
    opal_process_name_t next = own_name();
    next.vpid = (next.vpid + 1) % ompi_proc_world_size();
    add_proc(next);
    if (mca_pml->pml_add_procs != check_other_job) add_to_pml = mca_pml->pml_add_procs;
    mca_pml->pml_add_procs = check_other_job;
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
        if (btl_seqlane_is_keyed && procs[i] == opal_proc_local_get()) check_distant_ranks();
        endpoints[i] = add_proc(procs[i]->proc_name);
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
