/* Moves a peer to btl/tcp in mid-job, with what is in flight, when UDP to it has stopped working.
 *
 * A paused process is as silent as a blocked one. So a silent peer is asked over TCP, and moved only if it answers
 * there and then stays silent. */
#include "btl_seqlane.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "opal/class/opal_hash_table.h"

enum {
    /* After an outage TCP may recover first. This leaves time for several of our probes. */
    GRACE_MS = 1000,
    /* Shortly before the default peer_timeout. TCP would wait for ever for a rank that computes or is stopped. */
    LAST_RESORT_MS = 55000,
};

typedef struct {
    opal_process_name_t sender;
    enum { PING, PONG, PIECE } kind;
} note_t;

typedef struct {
    enum { UNASKED, ASKED, ANSWERED } state;
    uint64_t asked_at, answered_at;
} inquiry_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* By rank. */
static opal_hash_table_t inquiries;

static uint64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

static inquiry_t *inquiry_of(const opal_proc_t *proc) {
    void *inquiry = NULL;
    if (opal_hash_table_get_value_uint32(&inquiries, proc->proc_name.vpid, &inquiry) == OPAL_SUCCESS) return inquiry;
    inquiry = calloc(1, sizeof(inquiry_t));
    if (!inquiry || opal_hash_table_set_value_uint32(&inquiries, proc->proc_name.vpid, inquiry) != OPAL_SUCCESS)
        btl_seqlane_abort("out of memory");
    return inquiry;
}

static bool tell(opal_proc_t *proc, int kind, const void *data, size_t length) {
    note_t note = {OPAL_PROC_MY_NAME, kind};
    return btl_seqlane_send_note(proc, &note, sizeof note, data, length);
}

static void carry(void *proc, const void *piece, size_t length) {
    if (!tell(proc, PIECE, piece, length))
        btl_seqlane_abort("a peer has stopped answering over UDP, and btl/tcp refuses what was on its way there");
}

static void move(opal_proc_t *proc, endpoint_t *endpoint) {
    /* First, so that a thread whose send the library now refuses finds it. */
    btl_seqlane_add_detour(proc, endpoint);
    if (!btl_seqlane_detour_to(endpoint)) return;
    int status = seqlane_hand_over(btl_seqlane_context, peer_of(endpoint), carry, proc);
    if (status == SEQLANE_OK) btl_seqlane_warn_of_detour(proc);
    /* These two say that it has been moved already, or needs nothing more. */
    else if (status != SEQLANE_ERR_UNREACHABLE && status != SEQLANE_ERR_PEER_CLOSED) btl_seqlane_abort_window();
}

/* ob1 would end the job, but a question that could not be asked has lost nothing. A firewall may pass only UDP. */
static void on_tcp_error(mca_btl_base_module_t *tcp, int32_t flags, opal_proc_t *proc, char *cause) {
    pthread_mutex_lock(&lock);
    bool was_asked = proc && proc->proc_name.jobid == OPAL_PROC_MY_NAME.jobid && inquiry_of(proc)->state == ASKED;
    pthread_mutex_unlock(&lock);
    if (was_asked && !btl_seqlane_detour_to(btl_seqlane_add_proc(proc))) return;
    if (btl_seqlane_report_to_pml) btl_seqlane_report_to_pml(tcp, flags, proc, cause);
}

/* Returns whether the peer is alive, and so UDP at fault. */
static bool inquire(opal_proc_t *proc, uint64_t silent_ms) {
    uint64_t now = now_ms();
    pthread_mutex_lock(&lock);
    inquiry_t *inquiry = inquiry_of(proc);
    /* An answer from before this silence proves nothing. */
    bool is_answered = inquiry->state == ANSWERED && now - inquiry->asked_at <= silent_ms;
    bool is_proven = is_answered && now - inquiry->answered_at >= GRACE_MS;
    bool must_ask = !is_answered && inquiry->state != ASKED;
    if (must_ask) *inquiry = (inquiry_t){.state = ASKED, .asked_at = now};
    pthread_mutex_unlock(&lock);
    if (must_ask) {
        btl_seqlane_intercept_tcp_errors(on_tcp_error);
        tell(proc, PING, NULL, 0);
    }
    return is_proven;
}

void btl_seqlane_on_silence(void *arg, seqlane_peer_t peer, uint64_t silent_ms) {
    (void)arg;
    opal_proc_t *proc = btl_seqlane_context ? btl_seqlane_proc_of(peer) : NULL;
    if (btl_seqlane_has_failed(proc)) seqlane_hand_over(btl_seqlane_context, peer, NULL, NULL);
    /* Another job may have ended, and btl/tcp takes a refused connection badly. */
    if (!proc || btl_seqlane_tolerates_faults || !btl_seqlane_may_detour(proc) ||
        proc->proc_name.jobid != OPAL_PROC_MY_NAME.jobid)
        return;
    bool is_last_resort = silent_ms >= LAST_RESORT_MS && !btl_seqlane_given_setting("peer_timeout");
    /* A window on our own operations cannot follow, so its best hope is that UDP comes back. */
    if (is_last_resort || (!btl_seqlane_may_serve_window() && inquire(proc, silent_ms))) move(proc, endpoint_of(peer));
}

static void take_piece(opal_proc_t *proc, const void *piece, size_t length) {
    /* We may never have heard of the sender. */
    endpoint_t *endpoint = btl_seqlane_add_proc(proc);
    if (!endpoint) btl_seqlane_abort("a rank whose address is unknown has sent its messages through btl/tcp");
    move(proc, endpoint);
    if (seqlane_take_piece(btl_seqlane_context, peer_of(endpoint), piece, length) < 0)
        btl_seqlane_abort(seqlane_last_error());
    /* Now, or what follows on the connection would overtake these fragments by more than ob1 can count. */
    btl_seqlane_in_use = true;
    btl_seqlane_progress();
}

void btl_seqlane_on_note(const void *data, size_t length) {
    note_t note;
    if (!btl_seqlane_context) return;
    if (length < sizeof note) btl_seqlane_abort("a malformed message has come through btl/tcp");
    memcpy(&note, data, sizeof note);
    opal_proc_t *proc = opal_proc_for_name(note.sender);
    if (!proc) btl_seqlane_abort("a message has come through btl/tcp from an unknown process");
    if (note.kind == PING) {
        tell(proc, PONG, NULL, 0);
    } else if (note.kind == PONG) {
        pthread_mutex_lock(&lock);
        inquiry_t *inquiry = inquiry_of(proc);
        inquiry->state = ANSWERED;
        inquiry->answered_at = now_ms();
        pthread_mutex_unlock(&lock);
    } else {
        take_piece(proc, (const char *)data + sizeof note, length - sizeof note);
    }
}

int btl_seqlane_handover_init(void) {
    OBJ_CONSTRUCT(&inquiries, opal_hash_table_t);
    return opal_hash_table_init(&inquiries, 16);
}

void btl_seqlane_handover_finalize(void) {
    uint32_t rank;
    void *inquiry;
    OPAL_HASH_TABLE_FOREACH(rank, uint32, inquiry, &inquiries) free(inquiry);
    OBJ_DESTRUCT(&inquiries);
}
