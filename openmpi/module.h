/* The Open MPI BTL: a thin adapter from Open MPI's structs, as abi/ declares them, to include/seqlane.h.
 *
 * Each part includes this, and only parts that come before it in the order that tests/layers.rs holds. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "binding.h"
#include "objects.h"
#include "seqlane.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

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

/* This process has a key. Whatever would otherwise leave a peer to another transport then ends the job. */
extern bool btl_seqlane_is_keyed;

/* Open MPI never looks inside an endpoint, so its pointer simply is the peer. */
_Static_assert(sizeof(endpoint_t *) == sizeof(seqlane_peer_t), "seqlane needs a 64-bit Open MPI");

static inline seqlane_peer_t peer_of(endpoint_t *endpoint) { return (seqlane_peer_t)(uintptr_t)endpoint; }
static inline endpoint_t *endpoint_of(seqlane_peer_t peer) { return (endpoint_t *)(uintptr_t)peer; }

static inline opal_process_name_t own_name(void) { return opal_proc_local_get()->proc_name; }
