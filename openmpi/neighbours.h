#pragma once

#include "module.h"

/* The BTLs are known only after init. */
#define FOR_EACH_BTL(item) FOR_EACH(mca_btl_base_selected_module_t, item, mca_btl_base_modules_initialized)
bool btl_seqlane_is_shared_memory(const mca_btl_base_module_t *btl);
bool btl_seqlane_has_tcp(void);

/* A parameter's storage, or NULL. */
void *btl_seqlane_find_param(const char *name, bool *is_given);

/* Returns whether the user gave a BTL's parameter, registered or not, and then lets `read`, if any, copy it. */
typedef void param_reader_t(const mca_base_var_storage_t *value, void *result);
bool btl_seqlane_read_given(const char *btl, const char *name, mca_base_var_type_t type, param_reader_t *read,
                            void *result);
