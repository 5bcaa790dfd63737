/* Preloaded into an MPI program, this prints `bytes_put N`: what btl/seqlane's put accepted, over all ranks. */
#include "opal_config.h"

#include "opal/mca/btl/base/base.h"
#include "opal/mca/btl/btl.h"

#include <mpi.h>
#include <stdio.h>
#include <string.h>

static mca_btl_base_module_put_fn_t real_put;
static uint64_t bytes_put;

static int counting_put(mca_btl_base_module_t *btl, struct mca_btl_base_endpoint_t *endpoint, void *local_address,
                        uint64_t remote_address, mca_btl_base_registration_handle_t *local_handle,
                        mca_btl_base_registration_handle_t *remote_handle, size_t size, int flags, int order,
                        mca_btl_base_rdma_completion_fn_t callback, void *context, void *data) {
    int status = real_put(btl, endpoint, local_address, remote_address, local_handle, remote_handle, size, flags, order,
                          callback, context, data);
    if (status == OPAL_SUCCESS) __atomic_add_fetch(&bytes_put, size, __ATOMIC_RELAXED);
    return status;
}

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    int status = PMPI_Init_thread(argc, argv, required, provided);
    mca_btl_base_selected_module_t *selected;
    OPAL_LIST_FOREACH (selected, &mca_btl_base_modules_initialized, mca_btl_base_selected_module_t) {
        if (strcmp(selected->btl_component->btl_version.mca_component_name, "seqlane") != 0) continue;
        real_put = selected->btl_module->btl_put;
        selected->btl_module->btl_put = counting_put;
    }
    return status;
}

int MPI_Finalize(void) {
    int rank;
    uint64_t total;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Reduce(&bytes_put, &total, 1, MPI_UINT64_T, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("bytes_put %llu\n", (unsigned long long)total);
    return PMPI_Finalize();
}
