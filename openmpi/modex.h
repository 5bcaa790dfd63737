#pragma once

#include "module.h"

bool btl_seqlane_publish_address(const void *address, size_t length);
void btl_seqlane_publish_absence(void);

/* The caller frees it. NULL if that process published none. */
void *btl_seqlane_fetch_address(opal_process_name_t name, size_t *length);
