#pragma once

#include "osc.h"

/* Collective. Leaves *units NULL if all ranks have the same. */
int btl_seqlane_gather_units(int unit, MPI_Comm comm, int **units);

/* Takes `units` over. */
void btl_seqlane_scale_displacements(MPI_Win win, int *units);
