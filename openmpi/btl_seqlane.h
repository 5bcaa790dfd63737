/* The Open MPI BTL: a thin adapter from Open MPI's structs and macros to include/seqlane.h. */
#ifndef BTL_SEQLANE_H
#define BTL_SEQLANE_H

#include "opal_config.h"

#include "opal/class/opal_free_list.h"
#include "opal/mca/btl/base/base.h"
#include "opal/mca/btl/btl.h"
#include "opal/util/proc.h"

#include "seqlane.h"

typedef struct mca_btl_base_endpoint_t endpoint_t;
typedef mca_btl_base_registration_handle_t handle_t;

OPAL_DECLSPEC extern mca_btl_base_component_t mca_btl_seqlane_component;
extern mca_btl_base_module_t btl_seqlane_module;

/* NULL outside init and finalize. */
extern seqlane_t *btl_seqlane_context;

/* Something has been sent or received, so the job is not on shared memory alone. */
extern bool btl_seqlane_in_use;

/* Open MPI never looks inside an endpoint, so its pointer simply is the peer. */
_Static_assert(sizeof(endpoint_t *) == sizeof(seqlane_peer_t), "seqlane needs a 64-bit Open MPI");

static inline seqlane_peer_t peer_of(endpoint_t *endpoint) { return (seqlane_peer_t)(uintptr_t)endpoint; }
static inline endpoint_t *endpoint_of(seqlane_peer_t peer) { return (endpoint_t *)(uintptr_t)peer; }

static inline int free_list_init(opal_free_list_t *list, size_t item_size, int growth) {
    OBJ_CONSTRUCT(list, opal_free_list_t);
    return opal_free_list_init(list, item_size, 16, OBJ_CLASS(opal_free_list_item_t), 0, 0, 0, -1, growth, NULL, 0,
                               NULL, NULL, NULL);
}

/* component.c */
_Noreturn void btl_seqlane_abort(const char *cause);
void btl_seqlane_check(int status);

/* version.c */
typedef struct {
    unsigned major, minor, release;
} version_t;
version_t btl_seqlane_running_version(void);
bool btl_seqlane_check_series(void);

/* modex.c. A fetched address is the caller's to free, or NULL if that process published none. */
int btl_seqlane_publish_address(const void *address, size_t length);
void *btl_seqlane_fetch_address(opal_proc_t *proc, size_t *length);

/* params.c */
int btl_seqlane_register_params(void);
const char **btl_seqlane_given_settings(void);

/* messages.c */
void btl_seqlane_messages_attach(mca_btl_base_module_t *btl);
int btl_seqlane_messages_init(void);
void btl_seqlane_messages_finalize(void);
int btl_seqlane_progress(void);

/* one_sided.c */
void btl_seqlane_one_sided_attach(mca_btl_base_module_t *btl);
int btl_seqlane_one_sided_init(void);
void btl_seqlane_one_sided_finalize(void);

/* region_lock.c. see_add returns the bits to clear in the value that the addition fetches. */
extern bool btl_seqlane_follows_region_lock;
void btl_seqlane_region_lock_init(void);
void btl_seqlane_region_lock_see_swap(endpoint_t *endpoint, uint64_t address, uint64_t compare, uint64_t value);
void btl_seqlane_region_lock_see_get(endpoint_t *endpoint, uint64_t address, size_t size);
uint64_t btl_seqlane_region_lock_see_add(endpoint_t *endpoint, uint64_t address, uint64_t operand);

#endif
