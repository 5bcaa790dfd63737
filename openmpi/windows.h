#pragma once

#include "module.h"

void btl_seqlane_windows_init(bool mpi_threads);

/* Returns whether we offer atomics. The first call decides, so the other components must be loaded by then. */
bool btl_seqlane_windows_decide(void);
