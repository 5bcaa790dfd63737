/* What a failure costs: a message, the peer under fault tolerance (ULFM), or else the job. */
#include "failures.h"

#include <stdarg.h>
#include <unistd.h>

#include "jobs.h"
#include "procs.h"

static mca_btl_base_module_error_cb_fn_t report_to_pml;

/* Open MPI 4.1 takes the text as a format. */
static char see_above[] = "the seqlane BTL (see its message above)";

int btl_seqlane_register_error(mca_btl_base_module_t *btl, mca_btl_base_module_error_cb_fn_t callback) {
    (void)btl;
    report_to_pml = callback;
    return OPAL_SUCCESS;
}

static void say(const char *format, va_list values) {
    char host[64] = "", cause[4096];
    vsnprintf(cause, sizeof cause, format, values);
    gethostname(host, sizeof host - 1);
    fprintf(stderr, "seqlane: rank %u on %s: %s\n", (unsigned)own_name().vpid, host, cause);
}

void btl_seqlane_complain(const char *format, ...) {
    va_list values;
    va_start(values, format);
    say(format, values);
    va_end(values);
}

void btl_seqlane_end_job(void) {
    /* We are still starting, so a parent is still in MPI_Comm_spawn. */
    if (!report_to_pml) btl_seqlane_kill_parent_job();
    /* Open MPI 5.0 may return. */
    if (report_to_pml)
        report_to_pml(&btl_seqlane_module, MCA_BTL_ERROR_FLAGS_FATAL, NULL, see_above);
    _exit(EXIT_FAILURE);
}

void btl_seqlane_abort(const char *format, ...) {
    va_list values;
    va_start(values, format);
    say(format, values);
    va_end(values);
    btl_seqlane_end_job();
}

static bool is_tolerated(int status) { return btl_seqlane_tolerates_faults && status == SEQLANE_ERR_UNREACHABLE; }

/* ob1 cannot otherwise recover from a failed send, and would abort without saying why. */
int btl_seqlane_check(int status) {
    static bool has_warned;
    /* Without a context this is finalize, which reports for itself. */
    if (status >= 0 || !btl_seqlane_context) return OPAL_SUCCESS;
    if (is_tolerated(status)) return OPAL_ERR_UNREACH;
    if (status != SEQLANE_ERR_PEER_CLOSED) btl_seqlane_abort("%s", seqlane_last_error());
    /* ULFM's own agreements and revocations do that. */
    if (!has_warned && !btl_seqlane_tolerates_faults)
        btl_seqlane_complain("a message was sent to a rank that had already called MPI_Finalize");
    has_warned = true;
    return OPAL_SUCCESS;
}

/* MPI_Finalize closes us after a fence, which the job's other ranks join only when they need nothing more from us. */
static bool have_all_peers_finalized(void) {
    return *ompi_mpi_state == OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT && !*ompi_async_mpi_finalize &&
           !btl_seqlane_has_met_other_job;
}

void btl_seqlane_check_close(int status) {
    /* A process that ULFM knows to be dead was dropped before the close, and so does not count. */
    if (status >= 0 || have_all_peers_finalized()) return;
    btl_seqlane_complain("messages may have been lost, so the job has failed: %s", seqlane_last_error());
    /* The PML, through which we would end the job, is gone. The launcher ends it for this status. */
    fflush(NULL);
    _exit(EXIT_FAILURE);
}

/* Nobody tells a BTL of a death that ULFM has learnt of. */
void btl_seqlane_on_silence(void *arg, seqlane_peer_t peer, uint64_t silent_ms) {
    (void)arg, (void)silent_ms;
    if (btl_seqlane_context && btl_seqlane_has_failed(btl_seqlane_proc_of(peer)))
        seqlane_give_up(btl_seqlane_context, peer);
}

void btl_seqlane_on_peer_end(void *arg, seqlane_peer_t peer, int status, const char *report) {
    (void)arg;
    if (status == SEQLANE_ERR_PEER_CLOSED) return;
    opal_proc_t *proc = btl_seqlane_proc_of(peer);
    /* At close the processes are gone, and we only remember that one of them had failed. */
    if (btl_seqlane_context ? btl_seqlane_has_failed(proc) : btl_seqlane_has_lost_peer) return;
    fprintf(stderr, "seqlane: %s\n", report);
    if (!btl_seqlane_context) return;
    if (is_tolerated(status)) {
        if (proc && report_to_pml) report_to_pml(&btl_seqlane_module, MCA_BTL_ERROR_FLAGS_NONFATAL, proc, see_above);
        return;
    }
    /* Nobody tells a BTL of MPI_Comm_disconnect, and another job may have gone before it acknowledged our last
     * message. If it still matters to us, a send to it will fail. One that we have only heard from may be of any job. */
    if (status == SEQLANE_ERR_UNREACHABLE && (!proc || proc->proc_name.jobid != own_name().jobid)) return;
    btl_seqlane_end_job();
}
