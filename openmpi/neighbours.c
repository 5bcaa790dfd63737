/* What the rest of Open MPI has loaded, and how it is set. */
#include "btl_seqlane.h"

#include <string.h>

bool btl_seqlane_is_called(const mca_btl_base_module_t *btl, const char *name) {
    return !strcmp(btl->btl_component->btl_version.mca_component_name, name);
}

bool btl_seqlane_is_shared_memory(const mca_btl_base_module_t *btl) {
    return btl_seqlane_is_called(btl, "vader") || btl_seqlane_is_called(btl, "sm");
}

bool btl_seqlane_has_tcp(void) {
    mca_btl_base_selected_module_t *item;
    FOR_EACH_BTL(item) {
        if (btl_seqlane_is_called(item->btl_module, "tcp")) return true;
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
