/* The component's life: opening the context, peers, failures and finalize. */
#include "btl_seqlane.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "opal/class/opal_bitmap.h"

seqlane_t *btl_seqlane_context;
bool btl_seqlane_in_use;

static mca_btl_base_module_error_cb_fn_t report_to_pml;

static void complain(const char *cause) {
    char host[64] = "";
    gethostname(host, sizeof host - 1);
    fprintf(stderr, "seqlane: rank %u on %s: %s\n", (unsigned)OPAL_PROC_MY_NAME.vpid, host, cause);
}

static _Noreturn void end_job(void) {
    /* Open MPI 4.1 takes the text as a format, and 5.0 may return. */
    static char text[] = "the seqlane BTL (see its message above)";
    if (report_to_pml) report_to_pml(&btl_seqlane_module, MCA_BTL_ERROR_FLAGS_FATAL, NULL, text);
    _exit(EXIT_FAILURE);
}

void btl_seqlane_abort(const char *cause) {
    complain(cause);
    end_job();
}

/* ob1 cannot recover from a failed send, and would abort without saying why. */
void btl_seqlane_check(int status) {
    static bool has_warned;
    /* Without a context this is finalize, which reports for itself. */
    if (status >= 0 || !btl_seqlane_context) return;
    if (status != SEQLANE_ERR_PEER_CLOSED) btl_seqlane_abort(seqlane_last_error());
    if (!has_warned) complain("a message was sent to a rank that had already called MPI_Finalize");
    has_warned = true;
}

static void on_peer_end(void *arg, seqlane_peer_t peer, int status, const char *report) {
    (void)arg, (void)peer;
    if (status == SEQLANE_ERR_PEER_CLOSED) return;
    fprintf(stderr, "seqlane: %s\n", report);
    if (btl_seqlane_context) end_job();
}

/* NULL where the process has no seqlane, or no network in common with us: another BTL may serve it. */
static endpoint_t *add_proc(opal_proc_t *proc) {
    size_t length = 0;
    void *address = btl_seqlane_fetch_address(proc, &length);
    if (!address) return NULL;
    seqlane_peer_t peer = 0;
    if (seqlane_add_peer(btl_seqlane_context, address, length, &peer) < 0) complain(seqlane_last_error());
    free(address);
    return endpoint_of(peer);
}

/* Our own process and its neighbours are added too. Faster BTLs send to them, but osc/rdma needs one
 * BTL that reaches every rank. */
static int add_procs(mca_btl_base_module_t *btl, size_t count, opal_proc_t **procs, endpoint_t **endpoints,
                     opal_bitmap_t *reachable) {
    (void)btl;
    for (size_t i = 0; i < count; i++) {
        endpoints[i] = add_proc(procs[i]);
        if (endpoints[i] && reachable) opal_bitmap_set_bit(reachable, (int)i);
    }
    return OPAL_SUCCESS;
}

static int del_procs(mca_btl_base_module_t *btl, size_t count, opal_proc_t **procs, endpoint_t **endpoints) {
    (void)btl, (void)procs;
    for (size_t i = 0; i < count; i++) seqlane_remove_peer(btl_seqlane_context, peer_of(endpoints[i]));
    return OPAL_SUCCESS;
}

static int register_error(mca_btl_base_module_t *btl, mca_btl_base_module_error_cb_fn_t callback) {
    (void)btl;
    report_to_pml = callback;
    return OPAL_SUCCESS;
}

static int close_component(void) {
    seqlane_t *context = btl_seqlane_context;
    if (!context) return OPAL_SUCCESS;
    btl_seqlane_context = NULL;
    if (seqlane_close(context) < 0) complain(seqlane_last_error());
    btl_seqlane_messages_finalize();
    btl_seqlane_one_sided_finalize();
    return OPAL_SUCCESS;
}

static int finalize(mca_btl_base_module_t *btl) {
    (void)btl;
    return close_component();
}

static int open_context(void) {
    char name[32];
    snprintf(name, sizeof name, "rank %u", (unsigned)OPAL_PROC_MY_NAME.vpid);
    const char **settings = btl_seqlane_given_settings();
    struct seqlane_options options = {
        .size = sizeof options,
        .name = name,
        .settings = settings,
        .on_peer_end = on_peer_end,
        .rank = OPAL_PROC_MY_NAME.vpid,
    };
    int status = seqlane_open(&options, &btl_seqlane_context);
    free(settings);
    return status;
}

static mca_btl_base_module_t **init(int *count, bool progress_threads, bool mpi_threads) {
    (void)progress_threads, (void)mpi_threads;
    *count = 0;
    int status = open_context();
    /* The user asked for something particular, and falling back to TCP would hide that it failed. */
    if (status == SEQLANE_ERR_SETTING) btl_seqlane_abort(seqlane_last_error());
    if (status < 0) {
        complain(seqlane_last_error());
        return NULL;
    }
    if (btl_seqlane_messages_init() != OPAL_SUCCESS || btl_seqlane_one_sided_init() != OPAL_SUCCESS)
        btl_seqlane_abort("out of memory");

    const void *address;
    size_t length;
    btl_seqlane_check(seqlane_address(btl_seqlane_context, &address, &length));
    status = btl_seqlane_publish_address(address, length);
    mca_btl_base_module_t **modules = malloc(sizeof *modules);
    if (status != OPAL_SUCCESS || !modules) btl_seqlane_abort("cannot publish this rank's address");
    modules[(*count)++] = &btl_seqlane_module;
    return modules;
}

/* messages.c and one_sided.c fill in their own functions. */
mca_btl_base_module_t btl_seqlane_module = {
    .btl_component = &mca_btl_seqlane_component,
    .btl_add_procs = add_procs,
    .btl_del_procs = del_procs,
    .btl_register_error = register_error,
    .btl_finalize = finalize,
    .btl_dump = mca_btl_base_dump,
};

mca_btl_base_component_t mca_btl_seqlane_component = {
    .btl_version =
        {
            MCA_BTL_DEFAULT_VERSION("seqlane"),
            .mca_close_component = close_component,
            .mca_register_component_params = btl_seqlane_register_params,
        },
    .btl_init = init,
    .btl_progress = btl_seqlane_progress,
};
