#pragma once

#include "module.h"

typedef struct {
    unsigned major, minor, release;
} version_t;

version_t btl_seqlane_running_version(void);

/* Says why, if this is not the series that we were built for. */
bool btl_seqlane_check_series(void);
