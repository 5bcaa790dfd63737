/* Gets between Open MPI and a one-sided component when a window is made. */
#include "osc.h"

#include "failures.h"

const mca_base_component_t *btl_seqlane_intercept_osc(const char *name, osc_select_t ours, osc_select_t *theirs) {
    if (btl_seqlane_running.major > 5 || !(ompi_osc_base_framework->framework_flags & MCA_BASE_FRAMEWORK_FLAG_OPEN))
        return NULL;
    FOR_EACH(mca_base_component_list_item_t, item, &ompi_osc_base_framework->framework_components) {
        ompi_osc_base_component_t *component = (ompi_osc_base_component_t *)item->cli_component;
        if (strcmp(component->osc_version.mca_component_name, name)) continue;
        if (component->osc_select != ours) *theirs = component->osc_select;
        component->osc_select = ours;
        return &component->osc_version;
    }
    return NULL;
}

void btl_seqlane_check_window_layout(MPI_Win win, MPI_Comm comm) {
    MPI_Group group;
    PMPI_Comm_group(comm, &group);
    if (end_of(win)->w_group != group || end_of(win)->w_acc_ops > OMPI_WIN_ACCUMULATE_OPS_SAME_OP)
        btl_seqlane_abort("this Open MPI's windows are not laid out as seqlane expects. Do without seqlane: "
                          "--mca btl ^seqlane.");
    PMPI_Group_free(&group);
}
