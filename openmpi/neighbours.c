/* What the rest of Open MPI has loaded, and how it is set. */
#include "neighbours.h"

static bool is_called(const mca_btl_base_module_t *btl, const char *name) {
    return !strcmp(btl->btl_component->btl_version.mca_component_name, name);
}

bool btl_seqlane_is_shared_memory(const mca_btl_base_module_t *btl) {
    return is_called(btl, "vader") || is_called(btl, "sm");
}

bool btl_seqlane_has_tcp(void) {
    FOR_EACH_BTL(item) {
        if (is_called(item->btl_module, "tcp")) return true;
    }
    return false;
}

void *btl_seqlane_find_param(const char *name, bool *is_given) {
    int index;
    void *storage = NULL;
    mca_base_var_source_t source = MCA_BASE_VAR_SOURCE_DEFAULT;
    if (mca_base_var_find_by_name(name, &index) == OPAL_SUCCESS) mca_base_var_get_value(index, &storage, &source, NULL);
    if (is_given) *is_given = source != MCA_BASE_VAR_SOURCE_DEFAULT;
    return storage;
}

/* Only a registered parameter is looked up in the environment and the files, so we may register it for a moment. */
bool btl_seqlane_read_given(const char *btl, const char *name, mca_base_var_type_t type, param_reader_t *read,
                            void *result) {
    char full_name[64];
    snprintf(full_name, sizeof full_name, "btl_%s_%s", btl, name);
    mca_base_var_storage_t own = {0};
    int index = -1;
    if (!btl_seqlane_find_param(full_name, NULL))
        index = mca_base_var_register("opal", "btl", btl, name, NULL, type, NULL, 0, 0, OPAL_INFO_LVL_9,
                                      MCA_BASE_VAR_SCOPE_READONLY, &own);
    bool is_given;
    const mca_base_var_storage_t *value = btl_seqlane_find_param(full_name, &is_given);
    if (value && is_given && read) read(value, result);
    if (index >= 0) mca_base_var_deregister(index);
    return is_given;
}
