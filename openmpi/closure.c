/* Leaves a process that has a key no way to another host but us.
 *
 * Only components that are known to stay within the host, or to send through the PML or a BTL, may remain. So one that
 * a vendor or a later release adds is shut too. */
#include "closure.h"

#include <dlfcn.h>

#include "failures.h"

typedef struct {
    const char *name, *allowed, *advice;
    mca_base_framework_t *framework;
    int (*open_unguarded)(mca_base_open_flag_t);
} guard_t;

enum { PML, OSC, COLL, PART, SPML };

static guard_t guards[] = {
    [PML] = {"pml", "ob1 monitoring v", "Use --mca pml ob1.", NULL, NULL},
    [OSC] = {"osc", "sm rdma pt2pt monitoring", "Use --mca osc ^ucx.", NULL, NULL},
    [COLL] = {"coll",
              "accelerator acoll adapt basic cuda ftagree han inter libnbc monitoring self sm sync tuned xhc",
              "Leave the parameter coll out.", NULL, NULL},
    [PART] = {"part", "persist", "Leave the parameter part out.", NULL, NULL},
    [SPML] = {"spml", "", "OpenSHMEM cannot run on seqlane.", NULL, NULL},
};

static bool is_among(const char *names, const mca_base_component_t *component) {
    size_t length = strlen(component->mca_component_name);
    for (const char *name = names; *name; name += strcspn(name, " "), name += *name == ' ')
        if (strcspn(name, " ") == length && !strncmp(name, component->mca_component_name, length)) return true;
    return false;
}

/* By now the framework has loaded its components, and none has touched the network. */
static int open_guarded(const guard_t *guard, mca_base_open_flag_t flags) {
    opal_list_t *components = &guard->framework->framework_components;
    mca_base_component_list_item_t *item, *next = components->opal_list_sentinel.opal_list_next;
    while (&(item = next)->super != &components->opal_list_sentinel) {
        next = item->super.opal_list_next;
        if (is_among(guard->allowed, item->cli_component)) continue;
        if (components->opal_list_length == 1)
            btl_seqlane_abort("this process has a key, but Open MPI is set to use %s/%s, which would not encrypt. %s",
                              guard->name, item->cli_component->mca_component_name, guard->advice);
        remove_from_list(components, &item->super);
        mca_base_component_unload(item->cli_component, guard->framework->framework_output);
        release_object(item);
    }
    return guard->open_unguarded ? guard->open_unguarded(flags)
                                 : mca_base_framework_components_open(guard->framework, flags);
}

static int open_pml(mca_base_open_flag_t flags) { return open_guarded(&guards[PML], flags); }
static int open_osc(mca_base_open_flag_t flags) { return open_guarded(&guards[OSC], flags); }
static int open_coll(mca_base_open_flag_t flags) { return open_guarded(&guards[COLL], flags); }
static int open_part(mca_base_open_flag_t flags) { return open_guarded(&guards[PART], flags); }
static int open_spml(mca_base_open_flag_t flags) { return open_guarded(&guards[SPML], flags); }

static void post(guard_t *guard, mca_base_framework_t *framework, int (*open)(mca_base_open_flag_t)) {
    /* It stays for later sessions. */
    if (!framework || guard->framework) return;
    if (framework->framework_flags & MCA_BASE_FRAMEWORK_FLAG_OPEN)
        btl_seqlane_abort("this process has a key, but Open MPI has opened its %s components before seqlane could "
                          "shut those that would not encrypt", guard->name);
    guard->framework = framework;
    guard->open_unguarded = framework->framework_open;
    framework->framework_open = open;
}

void btl_seqlane_shut_other_transports(void) {
    /* Open MPI is in the midst of this list. It passes over a BTL with no init, so btl/tcp never even listens. */
    FOR_EACH(mca_base_component_list_item_t, item, &opal_btl_base_framework->framework_components) {
        if (!is_among("seqlane self sm smcuda vader", item->cli_component))
            ((mca_btl_base_component_t *)item->cli_component)->btl_init = NULL;
    }
    post(&guards[PML], ompi_pml_base_framework, open_pml);
    post(&guards[OSC], ompi_osc_base_framework, open_osc);
    post(&guards[COLL], ompi_coll_base_framework, open_coll);
    post(&guards[PART], ompi_part_base_framework, open_part);
    post(&guards[SPML], dlsym(RTLD_DEFAULT, "oshmem_spml_base_framework"), open_spml);
}
