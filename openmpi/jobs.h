#pragma once

#include "module.h"

/* From 5.0 on. */
pmix_proc_t btl_seqlane_pmix_name(opal_process_name_t name);

/* For a last message: the name is never freed. */
const char *btl_seqlane_host_of(opal_process_name_t name);

/* It may be our own, which is then left alone. */
void btl_seqlane_kill_job_of(opal_process_name_t name);
void btl_seqlane_kill_parent_job(void);
