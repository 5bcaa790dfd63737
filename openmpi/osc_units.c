/* Windows whose ranks differ in their displacement units.
 *
 * A rank that is alone on its host never notes its own unit in osc/rdma, and so reaches its own memory at an arbitrary
 * place. We give osc/rdma a unit of one byte on every rank, and multiply each displacement on the way in. */
#include "osc_units.h"

#include <pthread.h>

#include "failures.h"

typedef struct scaled {
    struct scaled *next;
    MPI_Win win;
    int *units;
    osc_module_t osc;
} scaled_t;

static scaled_t *windows;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int btl_seqlane_gather_units(int unit, MPI_Comm comm, int **units) {
    int ranks, same = 0;
    PMPI_Comm_size(comm, &ranks);
    int *all = calloc(ranks, sizeof *all);
    if (!all) btl_seqlane_abort("out of memory");
    int status = PMPI_Allgather(&unit, 1, MPI_INT, all, 1, MPI_INT, comm);
    while (same < ranks && all[same] == unit) same++;
    *units = status == MPI_SUCCESS && same < ranks ? all : NULL;
    if (!*units) free(all);
    return status;
}

static scaled_t *find(MPI_Win win, bool removes) {
    pthread_mutex_lock(&lock);
    scaled_t **link = &windows;
    while ((*link)->win != win) link = &(*link)->next;
    scaled_t *window = *link;
    if (removes) *link = window->next;
    pthread_mutex_unlock(&lock);
    return window;
}

/* Finds `window`, and turns the displacement `at` into bytes. A request may name MPI_PROC_NULL, which is negative. */
#define IN_BYTES(window)                       \
    const scaled_t *window = find(win, false); \
    if (target >= 0) at *= window->units[target]

static int put(const void *from, int count, MPI_Datatype type, int target, ptrdiff_t at, int target_count,
               MPI_Datatype target_type, MPI_Win win) {
    IN_BYTES(window);
    return window->osc.osc_put(from, count, type, target, at, target_count, target_type, win);
}

static int rput(const void *from, int count, MPI_Datatype type, int target, ptrdiff_t at, int target_count,
                MPI_Datatype target_type, MPI_Win win, MPI_Request *request) {
    IN_BYTES(window);
    return window->osc.osc_rput(from, count, type, target, at, target_count, target_type, win, request);
}

static int get(void *to, int count, MPI_Datatype type, int target, ptrdiff_t at, int target_count,
               MPI_Datatype target_type, MPI_Win win) {
    IN_BYTES(window);
    return window->osc.osc_get(to, count, type, target, at, target_count, target_type, win);
}

static int rget(void *to, int count, MPI_Datatype type, int target, ptrdiff_t at, int target_count,
                MPI_Datatype target_type, MPI_Win win, MPI_Request *request) {
    IN_BYTES(window);
    return window->osc.osc_rget(to, count, type, target, at, target_count, target_type, win, request);
}

static int accumulate(const void *from, int count, MPI_Datatype type, int target, ptrdiff_t at, int target_count,
                      MPI_Datatype target_type, MPI_Op op, MPI_Win win) {
    IN_BYTES(window);
    return window->osc.osc_accumulate(from, count, type, target, at, target_count, target_type, op, win);
}

static int raccumulate(const void *from, int count, MPI_Datatype type, int target, ptrdiff_t at, int target_count,
                       MPI_Datatype target_type, MPI_Op op, MPI_Win win, MPI_Request *request) {
    IN_BYTES(window);
    return window->osc.osc_raccumulate(from, count, type, target, at, target_count, target_type, op, win, request);
}

static int get_accumulate(const void *from, int count, MPI_Datatype type, void *old, int old_count,
                          MPI_Datatype old_type, int target, ptrdiff_t at, int target_count, MPI_Datatype target_type,
                          MPI_Op op, MPI_Win win) {
    IN_BYTES(window);
    return window->osc.osc_get_accumulate(from, count, type, old, old_count, old_type, target, at, target_count,
                                      target_type, op, win);
}

static int rget_accumulate(const void *from, int count, MPI_Datatype type, void *old, int old_count,
                           MPI_Datatype old_type, int target, ptrdiff_t at, int target_count, MPI_Datatype target_type,
                           MPI_Op op, MPI_Win win, MPI_Request *request) {
    IN_BYTES(window);
    return window->osc.osc_rget_accumulate(from, count, type, old, old_count, old_type, target, at, target_count,
                                       target_type, op, win, request);
}

static int fetch_and_op(const void *from, void *old, MPI_Datatype type, int target, ptrdiff_t at, MPI_Op op,
                        MPI_Win win) {
    IN_BYTES(window);
    return window->osc.osc_fetch_and_op(from, old, type, target, at, op, win);
}

static int compare_and_swap(const void *from, const void *expected, void *old, MPI_Datatype type, int target,
                            ptrdiff_t at, MPI_Win win) {
    IN_BYTES(window);
    return window->osc.osc_compare_and_swap(from, expected, old, type, target, at, win);
}

static int free_window(MPI_Win win) {
    scaled_t *window = find(win, true);
    int status = window->osc.osc_free(win);
    free(window->units);
    free(window);
    return status;
}

void btl_seqlane_scale_displacements(MPI_Win win, int *units) {
    osc_module_t *osc = end_of(win)->w_osc_module;
    scaled_t *window = malloc(sizeof *window);
    if (!window) btl_seqlane_abort("out of memory");
    pthread_mutex_lock(&lock);
    *window = (scaled_t){windows, win, units, *osc};
    windows = window;
    pthread_mutex_unlock(&lock);
    osc->osc_put = put;
    osc->osc_rput = rput;
    osc->osc_get = get;
    osc->osc_rget = rget;
    osc->osc_accumulate = accumulate;
    osc->osc_raccumulate = raccumulate;
    osc->osc_get_accumulate = get_accumulate;
    osc->osc_rget_accumulate = rget_accumulate;
    osc->osc_fetch_and_op = fetch_and_op;
    osc->osc_compare_and_swap = compare_and_swap;
    osc->osc_free = free_window;
}
