/* Finds a process's host, and ends another job that would wait for ours for ever. From 5.0 on, the launcher ends only
 * the one that has failed. */
#include "jobs.h"

pmix_proc_t btl_seqlane_pmix_name(opal_process_name_t name) {
    pmix_proc_t proc = {.rank = name.vpid};
    opal_pmix_convert_jobid(proc.nspace, name.jobid);
    return proc;
}

/* Asked for as a fact about a host, as Open MPI does, it is not found for another job's rank. */
static const char *ask_host(opal_process_name_t name) {
    pmix_info_t how[] = {{.key = PMIX_JOB_INFO, .value = {.type = PMIX_BOOL, .data.flag = true}},
                         {.key = PMIX_TIMEOUT, .value = {.type = PMIX_INT, .data.integer = 2}}};
    pmix_proc_t proc = btl_seqlane_pmix_name(name);
    pmix_value_t *host = NULL;
    bool is_known = PMIx_Get(&proc, PMIX_HOSTNAME, how, COUNT(how), &host) == PMIX_SUCCESS && host->type == PMIX_STRING;
    return is_known ? host->data.string : NULL;
}

const char *btl_seqlane_host_of(opal_process_name_t name) {
    if (btl_seqlane_running.major < 5) return opal_get_proc_hostname(ompi_proc_for_name(name));
    const char *host = ask_host(name), *own = ask_host(own_name());
    /* Where 6.0 does not know, it answers with our own. */
    bool is_doubtful = btl_seqlane_running.major >= 6 && name.jobid != own_name().jobid;
    return !host || (is_doubtful && own && !strcmp(host, own)) ? "an unknown host" : host;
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
