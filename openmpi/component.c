/* The component's life: its registration, opening the context, and finalize. */
#include "module.h"

#include <unistd.h>

#include "closure.h"
#include "convertor.h"
#include "failures.h"
#include "inherit.h"
#include "messages.h"
#include "modex.h"
#include "neighbours.h"
#include "one_sided.h"
#include "params.h"
#include "peers.h"
#include "procs.h"
#include "rendezvous.h"
#include "windows.h"

__attribute__((visibility("default"))) extern mca_btl_base_component_t mca_btl_seqlane_component;

static int close_component(void) {
    seqlane_t *context = btl_seqlane_context;
    if (!context) return OPAL_SUCCESS;
    btl_seqlane_context = NULL;
    btl_seqlane_check_close(seqlane_close(context));
    btl_seqlane_messages_finalize();
    btl_seqlane_one_sided_finalize();
    btl_seqlane_procs_finalize();
    return OPAL_SUCCESS;
}

static int finalize(mca_btl_base_module_t *btl) {
    (void)btl;
    return close_component();
}

static int open_on(const char *interfaces, seqlane_t **context) {
    char name[32];
    snprintf(name, sizeof name, "rank %u", (unsigned)own_name().vpid);
    const char **settings = btl_seqlane_settings(interfaces);
    struct seqlane_options options = {
        .size = sizeof options,
        .name = name,
        .settings = settings,
        .on_peer_end = btl_seqlane_on_peer_end,
        .rank = own_name().vpid,
        /* A rank may sit at a breakpoint. One that dies is the launcher's to notice. */
        .flags = SEQLANE_KEEP_SILENT_PEERS | SEQLANE_CLOSED_ALONE,
        .on_silence = btl_seqlane_on_silence,
    };
    int status = seqlane_open(&options, context);
    free(settings);
    return status;
}

/* Ranks mostly share their settings. Then rank 0 ends the job before the others have repeated its message. */
static _Noreturn void refuse_settings(void) {
    enum { SECONDS_TO_END_A_JOB = 3 };
    if (own_name().vpid != 0) sleep(SECONDS_TO_END_A_JOB);
    btl_seqlane_abort("%s", seqlane_last_error());
}

static bool fail_to_open(const char *cause) {
    if (btl_seqlane_is_keyed) btl_seqlane_abort("this process has a key, but seqlane cannot start, because %s", cause);
    btl_seqlane_complain("staying off, because %s", cause);
    return false;
}

static bool open_context(void) {
    char *inherited = btl_seqlane_inherit_interfaces();
    int status = inherited && !*inherited ? SEQLANE_ERR_SETTING : open_on(inherited, &btl_seqlane_context);
    bool may_blame_list = inherited && status == SEQLANE_ERR_SETTING;
    free(inherited);
    /* The list is at fault only if all else is right. It was not written for us, so it must not end the job. */
    seqlane_t *trial;
    if (may_blame_list && (status = open_on(NULL, &trial)) == SEQLANE_OK) {
        seqlane_close(trial);
        return fail_to_open("btl_tcp_if_include or btl_tcp_if_exclude leaves it no interface on this host. Mend that "
                            "list, or give seqlane its own with btl_seqlane_if_include.");
    }
    /* The user asked for something particular, and falling back to TCP would hide that it failed. */
    if (status == SEQLANE_ERR_SETTING || status == SEQLANE_ERR_KEY) refuse_settings();
    return status == SEQLANE_OK || fail_to_open(seqlane_last_error());
}

/* Uses nothing of Open MPI's that differs between releases. */
static void stay_off(const char *reason) {
    char host[64] = "";
    gethostname(host, sizeof host - 1);
    if (btl_seqlane_is_keyed) {
        fprintf(stderr, "seqlane: on %s: this process has a key, but cannot encrypt, because %s\n", host, reason);
        _exit(EXIT_FAILURE);
    }
    /* The job runs as it would without us, so only those who ask are told. A launcher may load us too. */
    if (btl_seqlane_running.major && btl_seqlane_is_verbose())
        fprintf(stderr, "seqlane: on %s: staying off, because %s\n", host, reason);
}

static mca_btl_base_module_t **init(int *count, bool progress_threads, bool mpi_threads) {
    (void)progress_threads;
    *count = 0;
    if (!btl_seqlane_can_read_convertors()) {
        stay_off("this Open MPI has another layout of opal_convertor_t");
        btl_seqlane_publish_absence();
        return NULL;
    }
    const bool *has_ulfm = btl_seqlane_find_param("mpi_ft_enable", NULL);
    btl_seqlane_tolerates_faults = has_ulfm && *has_ulfm;
    btl_seqlane_warn_of_ignored_params();
    btl_seqlane_windows_init(mpi_threads);
    btl_seqlane_rendezvous_init();
    btl_seqlane_inherit_eager_limit();
    if (!open_context()) {
        btl_seqlane_publish_absence();
        return NULL;
    }
    btl_seqlane_messages_init();
    if (!btl_seqlane_procs_init()) btl_seqlane_abort("out of memory");

    const void *address;
    size_t length;
    btl_seqlane_check(seqlane_address(btl_seqlane_context, &address, &length));
    mca_btl_base_module_t **modules = malloc(sizeof *modules);
    if (!modules || !btl_seqlane_publish_address(address, length))
        btl_seqlane_abort("cannot publish this rank's address");
    modules[(*count)++] = &btl_seqlane_module;
    return modules;
}

/* As one that was built with this Open MPI would. */
static void take_its_versions(mca_base_component_t *component) {
    version_t running = btl_seqlane_running;
    int interface = running.major == 4 ? BTL_VERSION_v4 : BTL_VERSION_v5;
    component->mca_type_major_version = interface / 100;
    component->mca_type_minor_version = interface / 10 % 10;
    component->mca_project_major_version = component->mca_component_major_version = running.major;
    component->mca_project_minor_version = component->mca_component_minor_version = running.minor;
    component->mca_project_release_version = component->mca_component_release_version = running.release;
}

/* Why we cannot work under this Open MPI, or NULL. */
static const char *obstacle;

/* Open MPI makes this call whichever PML it goes on to pick, and ompi_info does not. */
static int open_component(void) {
    int key = btl_seqlane_look_for_key();
    /* Settings that cannot be read may name a key. */
    btl_seqlane_is_keyed = key != 0;
    if (obstacle) {
        stay_off(key < 0 ? seqlane_last_error() : obstacle);
        return OPAL_ERR_NOT_AVAILABLE;
    }
    if (key < 0) refuse_settings();
    if (btl_seqlane_is_keyed) btl_seqlane_shut_other_transports();
    return OPAL_SUCCESS;
}

/* This is the first call that Open MPI makes, and after a refusal the last. */
static int register_component(void) {
    if ((obstacle = btl_seqlane_bind())) {
        /* Stay, so as to end the job. */
        if (btl_seqlane_look_for_key() != 0) return OPAL_SUCCESS;
        stay_off(obstacle);
        return OPAL_ERR_NOT_AVAILABLE;
    }
    take_its_versions(&mca_btl_seqlane_component.btl_version);
    mca_btl_base_module_t *btl = &btl_seqlane_module;
    btl->btl_component = &mca_btl_seqlane_component;
    btl->btl_add_procs = btl_seqlane_add_procs;
    btl->btl_del_procs = btl_seqlane_del_procs;
    btl->btl_register_error = btl_seqlane_register_error;
    btl->btl_finalize = finalize;
    btl->btl_dump = mca_btl_base_dump;
    btl_seqlane_messages_attach(btl);
    btl_seqlane_one_sided_attach(btl);
    return btl_seqlane_register_params();
}

mca_btl_base_component_t mca_btl_seqlane_component = {
    .btl_version =
        {
            .mca_major_version = MCA_BASE_VERSION_MAJOR,
            .mca_minor_version = MCA_BASE_VERSION_MINOR,
            .mca_project_name = "opal",
            .mca_type_name = "btl",
            .mca_component_name = "seqlane",
            .mca_open_component = open_component,
            .mca_close_component = close_component,
            .mca_register_component_params = register_component,
        },
    .btl_init = init,
    .btl_progress = btl_seqlane_progress,
};
