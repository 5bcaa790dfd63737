/* The Open MPI BTL: a thin adapter from Open MPI's structs and macros to include/seqlane.h. */
#ifndef BTL_SEQLANE_H
#define BTL_SEQLANE_H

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

/* No message is this long, so ob1 never puts one. */
#define NO_PIPELINE ((size_t)1 << 60)

/* failures.c. check takes one of our statuses, and unless that ends the job returns one of Open MPI's. */
extern bool btl_seqlane_tolerates_faults;
void btl_seqlane_failures_init(void);
int btl_seqlane_register_error(mca_btl_base_module_t *btl, mca_btl_base_module_error_cb_fn_t callback);
void btl_seqlane_complain(const char *cause);
_Noreturn void btl_seqlane_abort(const char *cause);
int btl_seqlane_check(int status);
void btl_seqlane_check_close(int status);
bool btl_seqlane_is_tolerated(int status);
bool btl_seqlane_has_failed(const opal_proc_t *proc);
void btl_seqlane_on_silence(void *arg, seqlane_peer_t peer, uint64_t silent_ms);
void btl_seqlane_on_peer_end(void *arg, seqlane_peer_t peer, int status, const char *report);

/* peers.c. proc_of is NULL for a peer that we have only heard from. */
extern bool btl_seqlane_has_lost_peer, btl_seqlane_has_met_other_job;
int btl_seqlane_peers_init(void);
void btl_seqlane_peers_finalize(void);
int btl_seqlane_add_procs(mca_btl_base_module_t *btl, size_t count, opal_proc_t **procs, endpoint_t **endpoints,
                          opal_bitmap_t *reachable);
int btl_seqlane_del_procs(mca_btl_base_module_t *btl, size_t count, opal_proc_t **procs, endpoint_t **endpoints);
opal_proc_t *btl_seqlane_proc_of(seqlane_peer_t peer);

/* neighbours.c. The BTLs are known only after init. find_param gives a parameter's storage, or NULL. */
#define FOR_EACH_BTL(item) OPAL_LIST_FOREACH (item, &mca_btl_base_modules_initialized, mca_btl_base_selected_module_t)
bool btl_seqlane_is_called(const mca_btl_base_module_t *btl, const char *name);
bool btl_seqlane_is_shared_memory(const mca_btl_base_module_t *btl);
bool btl_seqlane_has_tcp(void);
void *btl_seqlane_find_param(const char *name, bool *is_given);

/* inherit.c. The interfaces are a value for if_include, perhaps empty, that the caller frees; or NULL for no limit. */
void btl_seqlane_inherit_eager_limit(void);
char *btl_seqlane_inherit_interfaces(void);

/* windows.c */
void btl_seqlane_windows_init(bool mpi_threads);
void btl_seqlane_windows_decide(void);
bool btl_seqlane_offers_atomics(void);

/* osc_rdma.c. guard returns false if osc/rdma is not loaded, or is out of our reach. */
bool btl_seqlane_guard_osc_rdma(void);
bool btl_seqlane_osc_rdma_is_before(unsigned major, unsigned minor, unsigned release);

/* osc_pt2pt.c */
extern unsigned btl_seqlane_pt2pt_windows;
void btl_seqlane_guard_osc_pt2pt(void);

/* osc_peers.c. Returns whether this get was the lookup of a rank, and is done. */
bool btl_seqlane_answer_lookup(void *destination, size_t size);

/* version.c */
typedef struct {
    unsigned major, minor, release;
} version_t;
version_t btl_seqlane_running_version(void);
bool btl_seqlane_check_series(void);

/* modex.c. A fetched address is the caller's to free, or NULL if that process published none. */
int btl_seqlane_publish_address(const void *address, size_t length);
void btl_seqlane_publish_absence(void);
void *btl_seqlane_fetch_address(opal_proc_t *proc, size_t *length);

/* params.c */
typedef enum { OFF, ON, AUTO } choice_t;
extern struct btl_seqlane_choices {
    choice_t one_sided, direct;
} btl_seqlane_choices;
int btl_seqlane_register_params(void);
void btl_seqlane_read_choices(void);
const char *btl_seqlane_given_setting(const char *name);
const char **btl_seqlane_settings(const char *interfaces);

/* messages.c */
void btl_seqlane_messages_attach(mca_btl_base_module_t *btl);
int btl_seqlane_messages_init(void);
void btl_seqlane_messages_finalize(void);
int btl_seqlane_progress(void);

/* rendezvous.c. The handle stands for any receive buffer, and so marks the gets that are ob1's. */
extern handle_t btl_seqlane_receive_handle;
void btl_seqlane_rendezvous_decide(void);
bool btl_seqlane_offer(endpoint_t *endpoint, void *base, size_t size, uint64_t *key);
int btl_seqlane_get_message(endpoint_t *endpoint, void *destination, uint64_t remote_address, const handle_t *remote,
                            size_t size, mca_btl_base_rdma_completion_fn_t callback, void *context, void *record);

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
