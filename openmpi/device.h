/* A GPU's memory, which only Open MPI's accelerator functions may touch. */
#pragma once

#include "failures.h"

#define ACCELERATOR(function) (opal_accelerator_v6 ? opal_accelerator_v6->function : opal_accelerator_v5->function)

/* 4.1 has no one-sided operations on device memory. */
static inline bool is_on_device(const void *address) {
    int device;
    uint64_t flags = 0;
    return btl_seqlane_running.major >= 5 && ACCELERATOR(check_addr)(address, &device, &flags) > 0;
}

static inline void copy_with_device(void *to, const void *from, size_t size) {
    const int any = MCA_ACCELERATOR_NO_DEVICE_ID;
    if (ACCELERATOR(mem_copy)(any, any, to, from, size, MCA_ACCELERATOR_TRANSFER_UNSPEC) != OPAL_SUCCESS)
        btl_seqlane_abort("a copy to or from device memory failed");
}
