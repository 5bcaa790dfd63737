/* The library's settings as MCA parameters, and its counters as MPI_T variables. */
#include "btl_seqlane.h"

#include <stdlib.h>

#include "opal/mca/base/mca_base_pvar.h"

enum { MOST_SETTINGS = 64 };

static struct {
    const char *name;
    char *value;
    int variable;
} settings[MOST_SETTINGS];
static size_t setting_count;

static int read_counter(const mca_base_pvar_t *pvar, void *value, void *object) {
    (void)object;
    uint64_t count = 0;
    if (btl_seqlane_context) seqlane_counter(btl_seqlane_context, pvar->ctx, &count);
    *(unsigned long long *)value = count;
    return OPAL_SUCCESS;
}

static void set_standard_defaults(mca_btl_base_module_t *btl) {
    /* Between shared memory and tcp; and below a BTL for real RDMA hardware. */
    btl->btl_exclusivity = MCA_BTL_EXCLUSIVITY_DEFAULT - 24;
    btl->btl_latency = 20;
    /* Low, or ob1 would weigh shared memory too lightly to use its single-copy path. */
    btl->btl_bandwidth = 1000;
    /* The room is for ob1's header, so that a payload of the round size is eager. */
    btl->btl_eager_limit = (128 << 10) + 128;
    btl->btl_rndv_eager_limit = 32 << 10;
    /* ob1 keeps three in flight for a message. Smaller ones starve the pipe; larger ones leave the cache.
     * This fills two batches at the usual MTUs, with no stub to need a send call of its own. */
    btl->btl_max_send_size = 124000;
    /* ob1 uses put for no message, unless the user lowers the threshold; then for all of one at once. */
    btl->btl_rdma_pipeline_send_length = 0;
    btl->btl_rdma_pipeline_frag_size = btl->btl_min_rdma_pipeline_size = (size_t)1 << 60;
    btl->btl_get_limit = btl->btl_put_limit = (size_t)1 << 60;
    btl->btl_flags = MCA_BTL_FLAGS_SEND | MCA_BTL_FLAGS_SEND_INPLACE | MCA_BTL_FLAGS_RDMA | MCA_BTL_FLAGS_ATOMIC_FOPS;
#ifdef MCA_BTL_FLAGS_RDMA_REMOTE_COMPLETION
    btl->btl_flags |= MCA_BTL_FLAGS_RDMA_REMOTE_COMPLETION;
#endif
    btl->btl_atomic_flags = MCA_BTL_ATOMIC_SUPPORTS_ADD | MCA_BTL_ATOMIC_SUPPORTS_CSWAP;
}

int btl_seqlane_register_params(void) {
    /* This is the first call that Open MPI makes, and after a refusal the last. */
    if (!btl_seqlane_check_series()) return OPAL_ERR_NOT_AVAILABLE;
    mca_base_component_t *component = &mca_btl_seqlane_component.btl_version;
    const char *name, *default_value, *help;
    for (setting_count = 0; setting_count < MOST_SETTINGS; setting_count++) {
        if (seqlane_describe_setting(setting_count, &name, &default_value, &help) < 0) break;
        settings[setting_count].name = name;
        settings[setting_count].value = (char *)default_value;
        settings[setting_count].variable =
            mca_base_component_var_register(component, name, help, MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0, OPAL_INFO_LVL_2,
                                            MCA_BASE_VAR_SCOPE_READONLY, &settings[setting_count].value);
    }
    for (size_t index = 0; seqlane_describe_counter(index, &name, &help) == SEQLANE_OK; index++) {
        mca_base_component_pvar_register(component, name, help, OPAL_INFO_LVL_4, MCA_BASE_PVAR_CLASS_COUNTER,
                                         MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG, NULL, MCA_BASE_VAR_BIND_NO_OBJECT,
                                         MCA_BASE_PVAR_FLAG_READONLY | MCA_BASE_PVAR_FLAG_CONTINUOUS, read_counter, NULL,
                                         NULL, (void *)name);
    }
    set_standard_defaults(&btl_seqlane_module);
    btl_seqlane_messages_attach(&btl_seqlane_module);
    btl_seqlane_one_sided_attach(&btl_seqlane_module);
    return mca_btl_base_param_register(component, &btl_seqlane_module);
}

/* The settings that were given as MCA parameters, for seqlane_options. The rest are left to their
 * SEQLANE_* variables. The caller frees the array. */
const char **btl_seqlane_given_settings(void) {
    const char **pairs = calloc(2 * setting_count + 3, sizeof *pairs), **next = pairs;
    if (!pairs) btl_seqlane_abort("out of memory");
    if (opal_btl_base_framework.framework_verbose > 0) {
        *next++ = "log";
        *next++ = "info";
    }
    for (size_t i = 0; i < setting_count; i++) {
        mca_base_var_source_t source = MCA_BASE_VAR_SOURCE_DEFAULT;
        mca_base_var_get_value(settings[i].variable, NULL, &source, NULL);
        if (source == MCA_BASE_VAR_SOURCE_DEFAULT) continue;
        *next++ = settings[i].name;
        *next++ = settings[i].value ? settings[i].value : "";
    }
    return pairs;
}
