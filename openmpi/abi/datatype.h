/* How Open MPI describes a user's buffer, and reaches one on a GPU. base.h gives this folder's rules. */
#pragma once

#include "base.h"

/* ---- 4.1, 5.0, 6.0 ---- */

typedef struct opal_convertor_t opal_convertor_t;

typedef struct {
    opal_object_t super;
    size_t unused[2];
    ptrdiff_t true_lb;
    /* And more. */
} opal_datatype_t;

enum { OPAL_DATATYPE_FLAG_CONTIGUOUS = 0x10, OPAL_DATATYPE_FLAG_NO_GAPS = 0x20 };

/* ---- 4.1, 5.0 ---- */

/* Builds for CUDA differ only further on. */
typedef struct {
    opal_object_t super;
    uint32_t unused_architecture;
    uint32_t flags;
    size_t local_size;
    size_t unused_size;
    const opal_datatype_t *pDesc;
    void *unused_description;
    size_t count;
    uint32_t unused_depth;
    unsigned char *pBaseBuf;
    size_t unused[5];
    size_t bConverted;
    /* And more. */
} opal_convertor_t_v4;

enum { CONVERTOR_HOMOGENEOUS_v4 = 0x80000 };

/* ---- 4.1 ---- */

enum { CONVERTOR_CUDA = 0x400000, CONVERTOR_CUDA_UNIFIED = 0x10000000 };

/* ---- 5.0, 6.0 ---- */

typedef enum { MCA_ACCELERATOR_TRANSFER_UNSPEC = 0 } opal_accelerator_transfer_type_t;
enum { MCA_ACCELERATOR_NO_DEVICE_ID = -1 };

/* ---- 5.0 ---- */

enum { CONVERTOR_ACCELERATOR_v5 = 0x400000 };

typedef struct {
    int (*check_addr)(const void *, int *device, uint64_t *flags);
    void *unused[5];
    int (*mem_copy)(int to_device, int from_device, void *, const void *, size_t, opal_accelerator_transfer_type_t);
    /* And more. */
} opal_accelerator_base_module_t_v5;

/* ---- 6.0 ---- */

typedef struct {
    opal_object_t super;
    const opal_datatype_t *pDesc;
    void *unused_description;
    size_t count;
    size_t unused[3];
    size_t bConverted;
    size_t unused_length;
    size_t local_size;
    unsigned char *pBaseBuf;
    void *unused_pointers[2];
    uint32_t flags;
    /* And more. */
} opal_convertor_t_v6;

enum { CONVERTOR_HOMOGENEOUS_v6 = 0x1000000, CONVERTOR_ACCELERATOR_v6 = 0x10000000 };

typedef struct {
    int (*check_addr)(const void *, int *device, uint64_t *flags);
    void *unused[7];
    int (*mem_copy)(int to_device, int from_device, void *, const void *, size_t, opal_accelerator_transfer_type_t);
    /* And more. */
} opal_accelerator_base_module_t_v6;
