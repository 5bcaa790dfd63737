/* The Open MPI BTL: a thin adapter from Open MPI's structs and macros to include/seqlane.h.
 *
 * Each part includes this, and only parts that come before it in the order that tests/layers.rs holds. */
#pragma once

#include "opal_config.h"

#include "opal/class/opal_bitmap.h"
#include "opal/class/opal_free_list.h"
#include "opal/mca/btl/base/base.h"
#include "opal/mca/btl/btl.h"
#include "opal/util/proc.h"

#include "seqlane.h"

typedef struct mca_btl_base_endpoint_t endpoint_t;
typedef mca_btl_base_registration_handle_t handle_t;

/* Open MPI copies this to the peer. */
struct mca_btl_base_registration_handle_t {
    uint64_t key;
    uint64_t base;
};

extern mca_btl_base_module_t btl_seqlane_module;

/* NULL outside init and finalize. */
extern seqlane_t *btl_seqlane_context;

/* Something has been sent or received, so the job is not on shared memory alone. */
extern bool btl_seqlane_in_use;

/* The job runs under ULFM. */
extern bool btl_seqlane_tolerates_faults;

/* Open MPI never looks inside an endpoint, so its pointer simply is the peer. */
_Static_assert(sizeof(endpoint_t *) == sizeof(seqlane_peer_t), "seqlane needs a 64-bit Open MPI");

static inline seqlane_peer_t peer_of(endpoint_t *endpoint) { return (seqlane_peer_t)(uintptr_t)endpoint; }
static inline endpoint_t *endpoint_of(seqlane_peer_t peer) { return (endpoint_t *)(uintptr_t)peer; }

static inline int free_list_init(opal_free_list_t *list, size_t item_size, int growth) {
    OBJ_CONSTRUCT(list, opal_free_list_t);
    return opal_free_list_init(list, item_size, 16, OBJ_CLASS(opal_free_list_item_t), 0, 0, 0, -1, growth, NULL, 0,
                               NULL, NULL, NULL);
}
