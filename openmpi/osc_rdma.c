/* Keeps osc/rdma from the defects that our atomics expose. */
#include "osc_rdma.h"

#include <pthread.h>
#include <unistd.h>

#include "failures.h"
#include "neighbours.h"
#include "osc.h"
#include "osc_peers.h"
#include "osc_units.h"

static osc_select_t select_unguarded;
static bool (*offers_atomics)(void);
static version_t version;

bool btl_seqlane_osc_rdma_is_before(unsigned major, unsigned minor, unsigned release) {
    if (version.major != major) return version.major < major;
    return version.minor != minor ? version.minor < minor : version.release < release;
}

/* Before 5.0 a window's shared memory is a file named after the job and the communicator's ID, which disjoint
 * communicators share. So each process gets a folder of its own for as long as any of its threads makes a window. */
static struct {
    pthread_mutex_t lock;
    unsigned users;
    char **setting, *parent, path[PATH_MAX];
} folder = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void enter_own_folder(void) {
    pthread_mutex_lock(&folder.lock);
    if (folder.users++ == 0 && (folder.setting = btl_seqlane_find_param("osc_rdma_backing_directory", NULL))) {
        folder.parent = *folder.setting;
        snprintf(folder.path, sizeof folder.path, "%s/seqlane.XXXXXX", folder.parent ? folder.parent : "");
        /* Where this fails, osc/rdma can make no file either, and says so if it needs one. */
        if (mkdtemp(folder.path)) *folder.setting = folder.path;
        else folder.setting = NULL;
    }
    pthread_mutex_unlock(&folder.lock);
}

static void leave_own_folder(void) {
    pthread_mutex_lock(&folder.lock);
    if (--folder.users == 0 && folder.setting) {
        *folder.setting = folder.parent;
        rmdir(folder.path);
    }
    pthread_mutex_unlock(&folder.lock);
}

/* Every accumulate takes the target's lock, and most are then a get and a put. A compare-and-swap that skips the lock
 * can fall between the two, and be lost. It skips it for either value that MPI gives this field, and with this hint. */
static void lock_for_compare_and_swap(MPI_Win win, opal_info_t *hints) {
    end_of(win)->w_acc_ops = OMPI_WIN_ACCUMULATE_OPS_SAME_OP + 1;
    if (opal_info_set(hints, "acc_single_intrinsic", "false") != OPAL_SUCCESS) btl_seqlane_abort("out of memory");
}

static int select_guarded(MPI_Win win, void **base, size_t size, int unit, MPI_Comm comm, opal_info_t *info,
                          int flavor, int *model) {
    if (!offers_atomics()) return select_unguarded(win, base, size, unit, comm, info, flavor, model);
    btl_seqlane_check_window_layout(win, comm);
    /* Only then is it certain that every rank has seqlane, and joins our collective calls. */
    bool spans_hosts = ompi_group_have_remote_peers(end_of(win)->w_group);
    if (spans_hosts && btl_seqlane_osc_rdma_is_before(4, 1, 1)) {
        btl_seqlane_complain("osc/rdma in Open MPI 4.1.0 gets accumulates wrong, so no window across hosts may use it. "
                             "Use --mca osc ^ucx below MPI_THREAD_MULTIPLE, or a later Open MPI.");
        return OPAL_ERR_NOT_SUPPORTED;
    }
    int *units = NULL, status = OPAL_SUCCESS;
    if (spans_hosts && flavor != MPI_WIN_FLAVOR_DYNAMIC) status = btl_seqlane_gather_units(unit, comm, &units);
    if (status != OPAL_SUCCESS) return status;

    opal_info_t *hints = new_object(opal_info_t_class);
    if (!hints || (info && opal_info_dup(info, &hints) != OPAL_SUCCESS)) btl_seqlane_abort("out of memory");
    lock_for_compare_and_swap(win, hints);
    bool shares_file_names = btl_seqlane_osc_rdma_is_before(5, 0, 0);
    if (shares_file_names) enter_own_folder();
    status = select_unguarded(win, base, size, units ? 1 : unit, comm, hints, flavor, model);
    if (shares_file_names) leave_own_folder();
    release_object(hints);
    if (status != OPAL_SUCCESS) {
        free(units);
        return status;
    }
    if (spans_hosts && btl_seqlane_osc_rdma_is_before(4, 1, 6)) status = btl_seqlane_look_up_peers(win, comm);
    if (units) btl_seqlane_scale_displacements(win, units);
    return status;
}

bool btl_seqlane_guard_osc_rdma(bool (*is_needed)(void)) {
    offers_atomics = is_needed;
    const mca_base_component_t *rdma = btl_seqlane_intercept_osc("rdma", select_guarded, &select_unguarded);
    if (rdma)
        version = (version_t){rdma->mca_component_major_version, rdma->mca_component_minor_version,
                              rdma->mca_component_release_version};
    return rdma;
}
