#pragma once

#include "module.h"

void btl_seqlane_one_sided_attach(mca_btl_base_module_t *btl);
void btl_seqlane_one_sided_finalize(void);
