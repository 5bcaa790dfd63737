/* Our mends to the components that run windows: osc/rdma and osc/pt2pt, in 4.1 and 5.0. */
#pragma once

#include "module.h"

#define MPI_BYTE ((MPI_Datatype)ompi_mpi_byte)
#define MPI_INT ((MPI_Datatype)ompi_mpi_int)
#define MPI_INFO_NULL ((MPI_Info)ompi_mpi_info_null)

typedef ompi_osc_base_module_t osc_module_t;
typedef ompi_osc_base_component_select_fn_t osc_select_t;

static inline ompi_win_t_end *end_of(MPI_Win win) {
    return (ompi_win_t_end *)((char *)win + ((opal_object_t *)win)->obj_class->cls_sizeof) - 1;
}

/* May be repeated. Returns NULL if that component is not loaded or is out of our reach. */
const mca_base_component_t *btl_seqlane_intercept_osc(const char *name, osc_select_t ours, osc_select_t *theirs);
void btl_seqlane_check_window_layout(MPI_Win win, MPI_Comm comm);
