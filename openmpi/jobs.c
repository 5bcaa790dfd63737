/* Ends another job that would wait for ours for ever. From 5.0 on, the launcher ends only the one that has failed. */
#include "jobs.h"

pmix_proc_t btl_seqlane_pmix_name(opal_process_name_t name) {
    pmix_proc_t proc = {.rank = name.vpid};
    opal_pmix_convert_jobid(proc.nspace, name.jobid);
    return proc;
}

static void kill_job(pmix_proc_t member) {
    pmix_info_t kill = {.key = PMIX_JOB_CTRL_KILL, .value = {.type = PMIX_BOOL, .data.flag = true}}, *results = NULL;
    size_t count = 0;
    member.rank = PMIX_RANK_WILDCARD;
    PMIx_Job_control(&member, 1, &kill, 1, &results, &count);
}

void btl_seqlane_kill_job_of(opal_process_name_t name) {
    if (btl_seqlane_running.major >= 5 && name.jobid != own_name().jobid) kill_job(btl_seqlane_pmix_name(name));
}

void btl_seqlane_kill_parent_job(void) {
    if (btl_seqlane_running.major < 5 || !getenv("OMPI_PARENT_PORT")) return;
    pmix_proc_t own = btl_seqlane_pmix_name(own_name());
    pmix_info_t limit = {.key = PMIX_TIMEOUT, .value = {.type = PMIX_INT, .data.integer = 2}};
    pmix_value_t *parent = NULL;
    if (PMIx_Get(&own, PMIX_PARENT_ID, &limit, 1, &parent) == PMIX_SUCCESS && parent->type == PMIX_PROC)
        kill_job(*parent->data.proc);
}
