#pragma once

#include "module.h"

int btl_seqlane_add_procs(mca_btl_base_module_t *btl, size_t count, opal_proc_t **procs, endpoint_t **endpoints,
                          opal_bitmap_t *reachable);
int btl_seqlane_del_procs(mca_btl_base_module_t *btl, size_t count, opal_proc_t **procs, endpoint_t **endpoints);
