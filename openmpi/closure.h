#pragma once

#include "module.h"

/* For a process with a key. Call it while the BTLs are being opened, which is before the other frameworks are. */
void btl_seqlane_shut_other_transports(void);
