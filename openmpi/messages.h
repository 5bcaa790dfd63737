#pragma once

#include "module.h"

void btl_seqlane_messages_attach(mca_btl_base_module_t *btl);
void btl_seqlane_messages_init(void);
void btl_seqlane_messages_finalize(void);
int btl_seqlane_progress(void);
