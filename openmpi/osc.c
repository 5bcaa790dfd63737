/* Gets between Open MPI and a one-sided component when a window is made. */
#include "osc.h"

#include "failures.h"

const mca_base_component_t *btl_seqlane_intercept_osc(const char *name, osc_select_t *ours, osc_select_t **theirs) {
    if (!&ompi_osc_base_framework || !(ompi_osc_base_framework.framework_flags & MCA_BASE_FRAMEWORK_FLAG_OPEN))
        return NULL;
    mca_base_component_list_item_t *item;
    OPAL_LIST_FOREACH (item, &ompi_osc_base_framework.framework_components, mca_base_component_list_item_t) {
        osc_component_t *component = (osc_component_t *)item->cli_component;
        if (strcmp(component->version.mca_component_name, name)) continue;
        if (component->select != ours) *theirs = component->select;
        component->select = ours;
        return &component->version;
    }
    return NULL;
}

void btl_seqlane_check_window_layout(MPI_Win win, MPI_Comm comm) {
    MPI_Group group;
    PMPI_Comm_group(comm, &group);
    if (win->group != group || win->accumulate_ops > SAME_OP)
        btl_seqlane_abort("this Open MPI's windows are not laid out as seqlane expects. Build seqlane with its own "
                          "headers, or do without seqlane: --mca btl ^seqlane.");
    PMPI_Group_free(&group);
}
