/* What every part shares: the module, and the library's context. */
#include "module.h"

mca_btl_base_module_t btl_seqlane_module;
seqlane_t *btl_seqlane_context;
bool btl_seqlane_in_use, btl_seqlane_tolerates_faults, btl_seqlane_is_keyed;
