/* Reads a convertor: Open MPI's cursor in a user's buffer. */
#pragma once

#include "module.h"

#define CONVERTOR_FIELD(convertor, name)                                               \
    (btl_seqlane_running.major >= 6 ? ((const opal_convertor_t_v6 *)(convertor))->name \
                                    : ((const opal_convertor_t_v4 *)(convertor))->name)

/* The data is in one piece, in host memory, and needs no conversion. */
static inline bool is_readable_in_place(const opal_convertor_t *convertor) {
    bool is_v6 = btl_seqlane_running.major >= 6;
    uint32_t flags = CONVERTOR_FIELD(convertor, flags);
    uint32_t unconverted = is_v6 ? CONVERTOR_HOMOGENEOUS_v6 : CONVERTOR_HOMOGENEOUS_v4;
    uint32_t on_device = is_v6                            ? CONVERTOR_ACCELERATOR_v6
                         : btl_seqlane_running.major == 5 ? CONVERTOR_ACCELERATOR_v5
                                                          : CONVERTOR_CUDA | CONVERTOR_CUDA_UNIFIED;
    return (flags & (unconverted | on_device)) == unconverted &&
           ((flags & OPAL_DATATYPE_FLAG_NO_GAPS) ||
            ((flags & OPAL_DATATYPE_FLAG_CONTIGUOUS) && CONVERTOR_FIELD(convertor, count) == 1));
}

static inline void *next_byte_of(const opal_convertor_t *convertor) {
    return CONVERTOR_FIELD(convertor, pBaseBuf) + CONVERTOR_FIELD(convertor, pDesc)->true_lb +
           CONVERTOR_FIELD(convertor, bConverted);
}

/* Its size differs between builds, and so proves nothing. This tries one out, which Open MPI allows only from init on. */
bool btl_seqlane_can_read_convertors(void);
