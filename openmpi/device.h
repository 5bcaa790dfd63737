/* A GPU's memory, which only Open MPI's accelerator functions may touch. */
#pragma once

#include "failures.h"

#include "opal/datatype/opal_convertor.h"

#if OPAL_MAJOR_VERSION >= 5
#include "opal/mca/accelerator/accelerator.h"
/* So that 4.1 can load us, and be told of the mismatch. */
#pragma weak opal_accelerator

#define CONVERTS_ON_DEVICE CONVERTOR_ACCELERATOR

static inline bool is_on_device(const void *address) {
    int device;
    uint64_t flags = 0;
    return opal_accelerator.check_addr(address, &device, &flags) > 0;
}

static inline void copy_with_device(void *to, const void *from, size_t size) {
    const int any = MCA_ACCELERATOR_NO_DEVICE_ID;
    if (opal_accelerator.mem_copy(any, any, to, from, size, MCA_ACCELERATOR_TRANSFER_UNSPEC) != OPAL_SUCCESS)
        btl_seqlane_abort("a copy to or from device memory failed");
}
#else
#define CONVERTS_ON_DEVICE CONVERTOR_CUDA

/* 4.1 has no one-sided operations on device memory. */
static inline bool is_on_device(const void *address) { return (void)address, false; }
static inline void copy_with_device(void *to, const void *from, size_t size) { memcpy(to, from, size); }
#endif
