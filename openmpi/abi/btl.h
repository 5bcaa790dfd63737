/* What Open MPI expects of a BTL. base.h gives this folder's rules. */
#pragma once

#include "datatype.h"

/* ---- 4.1, 5.0, 6.0 ---- */

typedef struct mca_btl_base_module_t mca_btl_base_module_t;
typedef struct mca_btl_base_descriptor_t mca_btl_base_descriptor_t;
typedef struct mca_btl_base_endpoint_t endpoint_t;
typedef struct mca_btl_base_registration_handle_t handle_t;
typedef uint8_t mca_btl_base_tag_t;
typedef enum { MCA_BTL_ATOMIC_ADD = 1 } mca_btl_base_atomic_op_t;

enum {
    MCA_BTL_NO_ORDER = 255,
    MCA_BTL_TAG_MAX = 255,
    MCA_BTL_EXCLUSIVITY_DEFAULT = 1024,

    MCA_BTL_FLAGS_SEND = 0x1,
    MCA_BTL_FLAGS_GET = 0x4,
    MCA_BTL_FLAGS_RDMA = 0x6,
    MCA_BTL_FLAGS_SEND_INPLACE = 0x8,
    MCA_BTL_FLAGS_ATOMIC_FOPS = 0x10000,

    MCA_BTL_ATOMIC_SUPPORTS_ADD = 0x1,
    MCA_BTL_ATOMIC_SUPPORTS_CSWAP = 0x10000000,

    MCA_BTL_DES_FLAGS_BTL_OWNERSHIP = 0x2,
    MCA_BTL_DES_SEND_ALWAYS_CALLBACK = 0x4,

    MCA_BTL_REG_FLAG_LOCAL_WRITE = 0x1,
    MCA_BTL_REG_FLAG_REMOTE_READ = 0x2,
    MCA_BTL_REG_FLAG_REMOTE_WRITE = 0x4,
    MCA_BTL_REG_FLAG_REMOTE_ATOMIC = 0x8,
    MCA_BTL_REG_FLAG_ACCESS_ANY = 0xf,

    MCA_BTL_ERROR_FLAGS_FATAL = 0x1,
    MCA_BTL_ERROR_FLAGS_NONFATAL = 0x2,
};

typedef union {
    void *pval;
} opal_ptr_t;

typedef struct {
    opal_ptr_t seg_addr;
    uint64_t seg_len;
} mca_btl_base_segment_t;

struct mca_btl_base_descriptor_t {
    void *unused_list_item[7];
    mca_btl_base_segment_t *des_segments;
    size_t des_segment_count;
    void (*des_cbfunc)(mca_btl_base_module_t *, endpoint_t *, mca_btl_base_descriptor_t *, int status);
    void *unused_by_us[2];
    uint32_t des_flags;
    uint8_t order;
};

typedef struct {
    mca_base_component_t btl_version;
    mca_base_component_data_t btl_data;
    mca_btl_base_module_t **(*btl_init)(int *count, bool progress_threads, bool mpi_threads);
    int (*btl_progress)(void);
} mca_btl_base_component_t;

typedef void (*mca_btl_base_module_error_cb_fn_t)(mca_btl_base_module_t *, int32_t flags, opal_proc_t *, char *text);
typedef void (*mca_btl_base_rdma_completion_fn_t)(mca_btl_base_module_t *, endpoint_t *, void *local_address,
                                                  handle_t *local, void *context, void *data, int status);

struct mca_btl_base_module_t {
    mca_btl_base_component_t *btl_component;
    size_t btl_eager_limit;
    size_t btl_rndv_eager_limit;
    size_t btl_max_send_size;
    size_t unused_send_length;
    size_t btl_rdma_pipeline_frag_size;
    size_t btl_min_rdma_pipeline_size;
    uint32_t btl_exclusivity;
    uint32_t btl_latency;
    uint32_t btl_bandwidth;
    uint32_t btl_flags;
    uint32_t btl_atomic_flags;
    size_t btl_registration_handle_size;
    size_t btl_get_limit;
    size_t unused_get_alignment;
    size_t btl_put_limit;
    size_t unused_put_alignment;
    size_t btl_get_local_registration_threshold;
    size_t btl_put_local_registration_threshold;
    int (*btl_add_procs)(mca_btl_base_module_t *, size_t, opal_proc_t **, endpoint_t **, opal_bitmap_t *reachable);
    int (*btl_del_procs)(mca_btl_base_module_t *, size_t, opal_proc_t **, endpoint_t **);
    void *unused_register;
    int (*btl_finalize)(mca_btl_base_module_t *);
    mca_btl_base_descriptor_t *(*btl_alloc)(mca_btl_base_module_t *, endpoint_t *, uint8_t order, size_t, uint32_t);
    int (*btl_free)(mca_btl_base_module_t *, mca_btl_base_descriptor_t *);
    mca_btl_base_descriptor_t *(*btl_prepare_src)(mca_btl_base_module_t *, endpoint_t *, opal_convertor_t *,
                                                  uint8_t order, size_t reserve, size_t *size, uint32_t flags);
    int (*btl_send)(mca_btl_base_module_t *, endpoint_t *, mca_btl_base_descriptor_t *, mca_btl_base_tag_t);
    int (*btl_sendi)(mca_btl_base_module_t *, endpoint_t *, opal_convertor_t *, void *header, size_t header_size,
                     size_t payload_size, uint8_t order, uint32_t, mca_btl_base_tag_t, mca_btl_base_descriptor_t **);
    int (*btl_put)(mca_btl_base_module_t *, endpoint_t *, void *, uint64_t, handle_t *local, handle_t *remote, size_t,
                   int flags, int order, mca_btl_base_rdma_completion_fn_t, void *context, void *data);
    int (*btl_get)(mca_btl_base_module_t *, endpoint_t *, void *, uint64_t, handle_t *local, handle_t *remote, size_t,
                   int flags, int order, mca_btl_base_rdma_completion_fn_t, void *context, void *data);
    void (*btl_dump)(mca_btl_base_module_t *, endpoint_t *, int verbosity);
    void *unused_atomic;
    int (*btl_atomic_fop)(mca_btl_base_module_t *, endpoint_t *, void *, uint64_t, handle_t *local, handle_t *remote,
                          mca_btl_base_atomic_op_t, uint64_t operand, int flags, int order,
                          mca_btl_base_rdma_completion_fn_t, void *context, void *data);
    int (*btl_atomic_cswap)(mca_btl_base_module_t *, endpoint_t *, void *, uint64_t, handle_t *local, handle_t *remote,
                            uint64_t compare, uint64_t value, int flags, int order, mca_btl_base_rdma_completion_fn_t,
                            void *context, void *data);
    handle_t *(*btl_register_mem)(mca_btl_base_module_t *, endpoint_t *, void *base, size_t, uint32_t flags);
    int (*btl_deregister_mem)(mca_btl_base_module_t *, handle_t *);
    void *unused_pool;
    int (*btl_register_error)(mca_btl_base_module_t *, mca_btl_base_module_error_cb_fn_t);
    /* Open MPI writes here, at places that differ by series and with CUDA. We leave it zero, and never read it. */
    char unused_room[512];
};

typedef struct {
    opal_list_item_t super;
    mca_btl_base_component_t *btl_component;
    mca_btl_base_module_t *btl_module;
} mca_btl_base_selected_module_t;

/* The function is a mca_btl_base_module_recv_cb_fn_t. */
typedef struct {
    void *cbfunc;
    void *cbdata;
} mca_btl_active_message_callback_t;

/* ---- 4.1 ---- */

typedef void (*mca_btl_base_module_recv_cb_fn_t_v4)(mca_btl_base_module_t *, mca_btl_base_tag_t,
                                                    mca_btl_base_descriptor_t *, void *data);

enum { BTL_VERSION_v4 = 310 };

/* ---- 5.0, 6.0 ---- */

typedef struct {
    endpoint_t *endpoint;
    const mca_btl_base_segment_t *des_segments;
    size_t des_segment_count;
    mca_btl_base_tag_t tag;
    void *cbdata;
} mca_btl_base_receive_descriptor_t;

typedef void (*mca_btl_base_module_recv_cb_fn_t_v5)(mca_btl_base_module_t *, const mca_btl_base_receive_descriptor_t *);

enum { BTL_VERSION_v5 = 330, MCA_BTL_FLAGS_RDMA_REMOTE_COMPLETION = 0x800000 };
