#pragma once

#include "module.h"

int btl_seqlane_register_params(void);
void btl_seqlane_warn_of_ignored_params(void);

/* This works before our parameters are registered, and under any Open MPI. */
bool btl_seqlane_is_verbose(void);

/* What seqlane_has_key says. It too works under any Open MPI, or none. */
int btl_seqlane_look_for_key(void);

/* Ends the job if the parameter is none of these. */
typedef enum { OFF, ON, AUTO } choice_t;
choice_t btl_seqlane_one_sided_choice(void);

/* What the user gave for a setting, as its MCA parameter, as its variable or in a file. NULL if that leaves the
 * default. The text lasts until the next call. */
const char *btl_seqlane_given_setting(const char *name);

/* For seqlane_options: the settings that were given as MCA parameters, and those that the job implies. The rest are
 * left to the variables and files. `interfaces` may be NULL. The caller frees the array. */
const char **btl_seqlane_settings(const char *interfaces);
