#pragma once

#include "module.h"

extern unsigned btl_seqlane_pt2pt_windows;

void btl_seqlane_guard_osc_pt2pt(void);
