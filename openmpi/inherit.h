#pragma once

#include "module.h"

void btl_seqlane_inherit_eager_limit(void);

/* A value for if_include, perhaps empty, that the caller frees; or NULL for no limit. */
char *btl_seqlane_inherit_interfaces(void);
