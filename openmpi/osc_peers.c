/* Keeps osc/rdma before 4.1.5 from taking one rank for another.
 *
 * At its first use of a rank it gets that rank's place from a table, of which each host holds a slice. Unless the
 * hosts divide the ranks evenly it may ask the wrong host, and then works on another rank's memory. So we make it look
 * up those ranks at once, and answer for the table ourselves. That is as right where the defect has been mended. */
#include "osc_peers.h"

#include "failures.h"

/* ompi_osc_rdma_rank_data_t. Hosts are numbered in the order of their first ranks. */
typedef struct {
    int host, local_rank;
} place_t;

static _Thread_local const place_t *awaited;

bool btl_seqlane_answer_lookup(void *destination, size_t size) {
    if (!awaited || size != sizeof *awaited) return false;
    memcpy(destination, awaited, size);
    awaited = NULL;
    return true;
}

/* Gives each host as its first rank. */
static int gather_places(MPI_Comm comm, place_t *places) {
    MPI_Comm host;
    place_t own;
    int status = PMPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    if (status != MPI_SUCCESS) return status;
    PMPI_Comm_rank(comm, &own.host);
    PMPI_Comm_rank(host, &own.local_rank);
    status = PMPI_Bcast(&own.host, 1, MPI_INT, 0, host);
    PMPI_Comm_free(&host);
    return status != MPI_SUCCESS ? status : PMPI_Allgather(&own, 2, MPI_INT, places, 2, MPI_INT, comm);
}

/* Returns how many there are. */
static int number_hosts(place_t *places, int ranks) {
    int hosts = 0;
    for (int rank = 0; rank < ranks; rank++)
        places[rank].host = places[rank].local_rank == 0 ? hosts++ : places[places[rank].host].host;
    return hosts;
}

static bool is_misplaced(int rank, int ranks, int hosts) {
    int slice = (ranks + hosts - 1) / hosts;
    return rank / slice != (int64_t)rank * hosts / ranks;
}

/* An empty put looks its target up, and does no more. A rank that is known already causes no get. */
static int look_up_misplaced(MPI_Win win, const place_t *places, int ranks, int hosts) {
    const osc_module_t *osc = end_of(win)->w_osc_module;
    int status = osc->osc_fence(MPI_MODE_NOPRECEDE, win);
    for (int rank = 0; rank < ranks && status == OPAL_SUCCESS; rank++) {
        if (!is_misplaced(rank, ranks, hosts)) continue;
        awaited = &places[rank];
        status = osc->osc_put(NULL, 0, MPI_BYTE, rank, 0, 0, MPI_BYTE, win);
        awaited = NULL;
    }
    return status != OPAL_SUCCESS ? status : osc->osc_fence(MPI_MODE_NOSUCCEED, win);
}

int btl_seqlane_look_up_peers(MPI_Win win, MPI_Comm comm) {
    enum { FEWEST_AFFECTED = 4 };
    int ranks;
    PMPI_Comm_size(comm, &ranks);
    if (ranks < FEWEST_AFFECTED) return OPAL_SUCCESS;
    place_t *places = calloc(ranks, sizeof *places);
    if (!places) btl_seqlane_abort("out of memory");
    int status = gather_places(comm, places);
    if (status == MPI_SUCCESS) {
        int hosts = number_hosts(places, ranks);
        if (ranks % hosts) status = look_up_misplaced(win, places, ranks, hosts);
    }
    free(places);
    return status;
}
