#pragma once

#include "module.h"

/* These outlast the processes, which are gone by the time that we close. */
extern bool btl_seqlane_has_lost_peer, btl_seqlane_has_met_other_job;

bool btl_seqlane_procs_init(void);
void btl_seqlane_procs_finalize(void);
void btl_seqlane_remember_proc(seqlane_peer_t peer, opal_proc_t *proc);
void btl_seqlane_forget_proc(seqlane_peer_t peer, const opal_proc_t *proc);

/* NULL for a peer that we have only heard from. */
opal_proc_t *btl_seqlane_proc_of(seqlane_peer_t peer);
bool btl_seqlane_has_failed(const opal_proc_t *proc);
