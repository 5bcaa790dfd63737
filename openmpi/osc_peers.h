#pragma once

#include "osc.h"

/* Collective over a window that osc/rdma has just made. */
int btl_seqlane_look_up_peers(MPI_Win win, MPI_Comm comm);

/* Returns whether this get was the lookup of a rank, and is done. */
bool btl_seqlane_answer_lookup(void *destination, size_t size);
