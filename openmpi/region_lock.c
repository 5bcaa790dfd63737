/* Frees osc/rdma in Open MPI 4.1.1 to 4.1.4 from a deadlock with itself on dynamic windows.
 *
 * To look up a target's attached regions it takes their lock exclusively, reads their count, and if its
 * copy is stale takes the same lock again, shared: it adds 1, finds its own exclusive bit, subtracts 1,
 * and repeats for ever. We follow each thread through exactly those steps. After two whole failed
 * attempts we hide the bit from the third, which is safe because the caller does hold the lock.
 *
 * Each step waits for the one before, so the requests alone tell how it went. Requests for other
 * addresses come from completion callbacks that run during those waits, and are passed over. */
#include "region_lock.h"

#define EXCLUSIVE (UINT64_C(1) << 63)

/* From regions_lock to region_count in ompi_osc_rdma_state_t. */
enum { COUNT_OFFSET = 16 };

typedef enum { IDLE, LOCKED, COUNTED, ADDED, UNDONE, ADDED_AGAIN, UNDONE_AGAIN } step_t;

static _Thread_local struct {
    step_t step;
    endpoint_t *endpoint;
    uint64_t address;
} lock;

static bool is_needed(void) {
    return btl_seqlane_running.major == 4 && btl_seqlane_running.release >= 1 && btl_seqlane_running.release <= 4;
}

void btl_seqlane_region_lock_see_swap(endpoint_t *endpoint, uint64_t address, uint64_t compare, uint64_t value) {
    lock.step = is_needed() && compare == 0 && value == EXCLUSIVE ? LOCKED : IDLE;
    lock.endpoint = endpoint;
    lock.address = address;
}

void btl_seqlane_region_lock_see_get(endpoint_t *endpoint, uint64_t address, size_t size) {
    if (endpoint != lock.endpoint || address != lock.address + COUNT_OFFSET) return;
    lock.step = lock.step == LOCKED && size == sizeof(uint64_t) ? COUNTED : IDLE;
}

uint64_t btl_seqlane_region_lock_see_add(endpoint_t *endpoint, uint64_t address, uint64_t operand) {
    if (endpoint != lock.endpoint || address != lock.address) return 0;
    step_t step = lock.step;
    bool is_next = step >= COUNTED && operand == (step == ADDED || step == ADDED_AGAIN ? UINT64_MAX : 1);
    lock.step = is_next && step != UNDONE_AGAIN ? step + 1 : IDLE;
    return is_next && step == UNDONE_AGAIN ? EXCLUSIVE : 0;
}
