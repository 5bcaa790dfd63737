#pragma once

#include "module.h"

/* `is_needed` is asked for each window. Returns false if osc/rdma is not loaded, or is out of our reach. */
bool btl_seqlane_guard_osc_rdma(bool (*is_needed)(void));
bool btl_seqlane_osc_rdma_is_before(unsigned major, unsigned minor, unsigned release);
