/* The MPI layer: its state, and what our mends to windows need. base.h gives this folder's rules. */
#pragma once

#include "base.h"

/* ---- 4.1, 5.0, 6.0 ---- */

enum { OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT = 4, MPI_MAX_LIBRARY_VERSION_STRING = 256 };

typedef struct ompi_proc_t ompi_proc_t;

typedef struct {
    int (*pml_add_procs)(ompi_proc_t **, size_t);
    /* And more. */
} mca_pml_base_module_t;

/* ---- 5.0, 6.0 ---- */

struct ompi_proc_t {
    opal_proc_t super;
    bool proc_active;
    /* And more. */
};

/* ---- 4.1, 5.0 ---- */

typedef struct ompi_communicator_t *MPI_Comm;
typedef struct ompi_datatype_t *MPI_Datatype;
typedef struct ompi_group_t *MPI_Group;
typedef struct ompi_info_t *MPI_Info;
typedef struct ompi_op_t *MPI_Op;
typedef struct ompi_request_t *MPI_Request;
typedef struct ompi_win_t *MPI_Win;

enum {
    MPI_SUCCESS = 0,
    MPI_COMM_TYPE_SHARED = 0,
    MPI_MODE_NOPRECEDE = 2,
    MPI_MODE_NOSUCCEED = 16,
    MPI_WIN_FLAVOR_DYNAMIC = 3,
    OMPI_WIN_ACCUMULATE_OPS_SAME_OP = 1,
};

typedef int (*ompi_osc_base_component_select_fn_t)(MPI_Win, void **base, size_t size, int unit, MPI_Comm, opal_info_t *,
                                                   int flavor, int *model);

typedef struct {
    mca_base_component_t osc_version;
    mca_base_component_data_t osc_data;
    void *unused[2];
    ompi_osc_base_component_select_fn_t osc_select;
    /* And more. */
} ompi_osc_base_component_t;

typedef struct {
    void *unused[3];
    int (*osc_free)(MPI_Win);
    int (*osc_put)(const void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Win);
    int (*osc_get)(void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Win);
    int (*osc_accumulate)(const void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Op, MPI_Win);
    int (*osc_compare_and_swap)(const void *, const void *, void *, MPI_Datatype, int, ptrdiff_t, MPI_Win);
    int (*osc_fetch_and_op)(const void *, void *, MPI_Datatype, int, ptrdiff_t, MPI_Op, MPI_Win);
    int (*osc_get_accumulate)(const void *, int, MPI_Datatype, void *, int, MPI_Datatype, int, ptrdiff_t, int,
                              MPI_Datatype, MPI_Op, MPI_Win);
    int (*osc_rput)(const void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Win, MPI_Request *);
    int (*osc_rget)(void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Win, MPI_Request *);
    int (*osc_raccumulate)(const void *, int, MPI_Datatype, int, ptrdiff_t, int, MPI_Datatype, MPI_Op, MPI_Win,
                           MPI_Request *);
    int (*osc_rget_accumulate)(const void *, int, MPI_Datatype, void *, int, MPI_Datatype, int, ptrdiff_t, int,
                               MPI_Datatype, MPI_Op, MPI_Win, MPI_Request *);
    int (*osc_fence)(int, MPI_Win);
    /* And more. */
} ompi_osc_base_module_t;

/* How an ompi_win_t ends. What comes before differs with the processor and the build. */
typedef struct {
    MPI_Group w_group;
    uint32_t unused_flags;
    unsigned w_acc_ops;
    void *unused[4];
    ompi_osc_base_module_t *w_osc_module;
    int32_t unused_order;
} ompi_win_t_end;
