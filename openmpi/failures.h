#pragma once

#include "module.h"

__attribute__((format(printf, 1, 2))) void btl_seqlane_complain(const char *format, ...);
__attribute__((format(printf, 1, 2))) _Noreturn void btl_seqlane_abort(const char *format, ...);
_Noreturn void btl_seqlane_end_job(void);

/* Takes one of our statuses, and unless that ends the job returns one of Open MPI's. */
int btl_seqlane_check(int status);
void btl_seqlane_check_close(int status);

int btl_seqlane_register_error(mca_btl_base_module_t *btl, mca_btl_base_module_error_cb_fn_t callback);
void btl_seqlane_on_silence(void *arg, seqlane_peer_t peer, uint64_t silent_ms);
void btl_seqlane_on_peer_end(void *arg, seqlane_peer_t peer, int status, const char *report);
