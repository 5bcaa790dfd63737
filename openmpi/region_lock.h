#pragma once

#include "module.h"

void btl_seqlane_region_lock_see_swap(endpoint_t *endpoint, uint64_t address, uint64_t compare, uint64_t value);
void btl_seqlane_region_lock_see_get(endpoint_t *endpoint, uint64_t address, size_t size);

/* Returns the bits to clear in the value that the addition fetches. */
uint64_t btl_seqlane_region_lock_see_add(endpoint_t *endpoint, uint64_t address, uint64_t operand);
