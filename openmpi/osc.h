/* Our mends to the components that run windows: osc/rdma and osc/pt2pt. */
#pragma once

#include "module.h"

#include <mpi.h>

#include "opal/util/info_subscriber.h"

/* A BTL's headers do not describe the MPI layer. What we use of it is the same from 4.1.0 to 5.0.10. */

/* How ompi_osc_base_module_t starts. */
typedef struct {
    void (*shared_query)(void), (*attach)(void), (*detach)(void);
    int (*free)(MPI_Win);
    int (*put)(const void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Win);
    int (*get)(void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Win);
    int (*accumulate)(const void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Op, MPI_Win);
    int (*compare_and_swap)(const void *, const void *, void *, MPI_Datatype, int, ptrdiff_t, MPI_Win);
    int (*fetch_and_op)(const void *, void *, MPI_Datatype, int, ptrdiff_t, MPI_Op, MPI_Win);
    int (*get_accumulate)(const void *, int, MPI_Datatype, void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype,
                          MPI_Op, MPI_Win);
    int (*rput)(const void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Win, MPI_Request *);
    int (*rget)(void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Win, MPI_Request *);
    int (*raccumulate)(const void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Op, MPI_Win,
                       MPI_Request *);
    int (*rget_accumulate)(const void *, int, MPI_Datatype, void *, int, MPI_Datatype, int, ptrdiff_t, int,
                           MPI_Datatype, MPI_Op, MPI_Win, MPI_Request *);
    int (*fence)(int, MPI_Win);
} osc_module_t;

typedef int osc_select_t(MPI_Win, void **base, size_t size, int unit, MPI_Comm, opal_info_t *, int flavor, int *model);

/* How ompi_osc_base_component_t starts. */
typedef struct {
    mca_base_component_t version;
    mca_base_component_data_t data;
    void (*init)(void), (*query)(void);
    osc_select_t *select;
} osc_component_t;

/* How what an MPI_Win points to starts. */
struct ompi_win_t {
    opal_infosubscriber_t super;
    opal_mutex_t lock;
    char name[MPI_MAX_OBJECT_NAME];
    MPI_Group group;
    uint16_t flags, flavor;
    enum { SAME_OP_NO_OP, SAME_OP, ANY_OPS } accumulate_ops;
    void *attributes;
    int fortran_handle;
    MPI_Errhandler error_handler;
    int error_handler_type;
    osc_module_t *osc;
};

extern mca_base_framework_t ompi_osc_base_framework;
bool ompi_group_have_remote_peers(MPI_Group group);

/* A process without MPI, such as the launcher, may load us too. */
#pragma weak ompi_osc_base_framework
#pragma weak ompi_group_have_remote_peers
#pragma weak ompi_mpi_byte
#pragma weak ompi_mpi_int
#pragma weak ompi_mpi_info_null
#pragma weak PMPI_Allgather
#pragma weak PMPI_Bcast
#pragma weak PMPI_Comm_free
#pragma weak PMPI_Comm_group
#pragma weak PMPI_Comm_rank
#pragma weak PMPI_Comm_size
#pragma weak PMPI_Comm_split_type
#pragma weak PMPI_Group_free

/* May be repeated. Returns NULL if that component is not loaded or is out of our reach. */
const mca_base_component_t *btl_seqlane_intercept_osc(const char *name, osc_select_t *ours, osc_select_t **theirs);
void btl_seqlane_check_window_layout(MPI_Win win, MPI_Comm comm);
