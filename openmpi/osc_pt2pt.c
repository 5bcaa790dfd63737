/* Tells whether osc/pt2pt has a window, and so needs sends that are complete on return.
 *
 * It holds a target's lock until the answer to a fetching accumulate is complete. The next accumulate waits for that lock
 * inside the progress engine, where later ones overtake it. btl/tcp hides this, by copying a short send to its socket. */
#include "osc_pt2pt.h"

#include "osc.h"

unsigned btl_seqlane_pt2pt_windows;

static osc_select_t select_uncounted;
static int (*free_uncounted)(MPI_Win);

static int free_counted(MPI_Win win) {
    int status = free_uncounted(win);
    __atomic_sub_fetch(&btl_seqlane_pt2pt_windows, 1, __ATOMIC_RELAXED);
    return status;
}

static int select_counted(MPI_Win win, void **base, size_t size, int unit, MPI_Comm comm, opal_info_t *info, int flavor,
                          int *model) {
    btl_seqlane_check_window_layout(win, comm);
    /* A quicker rank's first accumulate may be served before the window is returned. */
    __atomic_add_fetch(&btl_seqlane_pt2pt_windows, 1, __ATOMIC_RELAXED);
    int status = select_uncounted(win, base, size, unit, comm, info, flavor, model);
    if (status == OPAL_SUCCESS) {
        free_uncounted = end_of(win)->w_osc_module->osc_free;
        end_of(win)->w_osc_module->osc_free = free_counted;
    } else {
        __atomic_sub_fetch(&btl_seqlane_pt2pt_windows, 1, __ATOMIC_RELAXED);
    }
    return status;
}

void btl_seqlane_guard_osc_pt2pt(void) { btl_seqlane_intercept_osc("pt2pt", select_counted, &select_uncounted); }
