/* Proves that UDP reaches a host before anything is sent there, and otherwise sends by btl/tcp. */
#include "btl_seqlane.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "opal/class/opal_hash_table.h"

enum {
    FIRST_PATIENCE_US = 2500000,
    /* Once a host has been silent the next is likely to be, so each further one gets half as long. */
    SECOND_PATIENCE_US = 200000,
    /* While UDP is known to work somewhere, a host is always worth this. */
    LEAST_PATIENCE_US = 10000,
    SHORTEST_NAP_US = 16,
    LONGEST_NAP_US = 4096,
    NAME_SIZE = 256,
};

typedef struct host {
    enum { UNTRIED, ASKED, ANSWERS, SILENT } state;
    /* While it is asked: the rank that answers for it, and the next such host. */
    opal_proc_t *proc;
    seqlane_peer_t peer;
    struct host *next;
    char name[];
} host_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static opal_hash_table_t hosts;
static unsigned silences;
static bool any_has_answered, has_warned;

bool btl_seqlane_may_detour(const opal_proc_t *proc) {
    return btl_seqlane_choices.tcp_fallback != OFF && proc != opal_proc_local_get() &&
           !OPAL_PROC_ON_LOCAL_NODE(proc->proc_flags) && btl_seqlane_has_tcp();
}

static void name_host(const opal_proc_t *proc, char name[static NAME_SIZE]) {
    char *given = opal_get_proc_hostname(proc);
    if (given && strcmp(given, "unknown")) snprintf(name, NAME_SIZE, "%s", given);
    else snprintf(name, NAME_SIZE, "the host of rank %u in job %u", proc->proc_name.vpid, proc->proc_name.jobid);
    if (OPAL_MAJOR_VERSION >= 5) free(given);
}

static host_t *host_of(const opal_proc_t *proc) {
    char name[NAME_SIZE];
    name_host(proc, name);
    size_t size = strlen(name) + 1;
    host_t *host = NULL;
    if (opal_hash_table_get_value_ptr(&hosts, name, size, (void **)&host) == OPAL_SUCCESS) return host;
    host = calloc(1, sizeof *host + size);
    if (!host || opal_hash_table_set_value_ptr(&hosts, name, size, host) != OPAL_SUCCESS)
        btl_seqlane_abort("out of memory");
    memcpy(host->name, name, size);
    return host;
}

static long patience_us(void) {
    if (silences == 0) return FIRST_PATIENCE_US;
    long halved = silences < 20 ? SECOND_PATIENCE_US >> (silences - 1) : 0;
    return any_has_answered && halved < LEAST_PATIENCE_US ? LEAST_PATIENCE_US : halved;
}

/* Returns those of `asked` that have still not answered. */
static host_t *ask(host_t *asked) {
    for (host_t **link = &asked; *link;) {
        host_t *host = *link;
        if (seqlane_probe(btl_seqlane_context, host->peer) == SEQLANE_OK) {
            host->state = ANSWERS;
            any_has_answered = true;
            *link = host->next;
        } else {
            link = &host->next;
        }
    }
    return asked;
}

void btl_seqlane_warn_of_detour(const opal_proc_t *proc) {
    const char *log = btl_seqlane_given_setting("log");
    if ((log && !strcasecmp(log, "off")) || __atomic_exchange_n(&has_warned, true, __ATOMIC_RELAXED)) return;
    char name[NAME_SIZE], warning[512];
    name_host(proc, name);
    snprintf(warning, sizeof warning,
             "%s does not answer over UDP, so btl/tcp carries the traffic to it and to any other such host. A "
             "firewall is the likely cause: allow UDP (port_range confines the ports), or skip this wait with "
             "--mca btl ^seqlane.",
             name);
    btl_seqlane_complain(warning);
}

static void await_answers(host_t *asked) {
    /* The naps count as asked for, not as taken, so the wait grows where processes queue for a core. */
    for (long left = patience_us(), nap = SHORTEST_NAP_US; (asked = ask(asked)) && left > 0; left -= nap) {
        if (nap < LONGEST_NAP_US) nap += nap / 4;
        nanosleep(&(struct timespec){.tv_nsec = nap * 1000}, NULL);
    }
    /* A dead process says nothing about its host. */
    for (host_t *host = asked; host; host = host->next) {
        host->state = btl_seqlane_has_failed(host->proc) ? UNTRIED : SILENT;
        if (host->state == SILENT && silences++ == 0) btl_seqlane_warn_of_detour(host->proc);
        btl_seqlane_stop_asking(host->proc, host->peer);
    }
}

/* Asking the nearest by this measure spreads the job's questions over a host's ranks. */
static opal_vpid_t distance(const opal_proc_t *proc) { return proc->proc_name.vpid ^ OPAL_PROC_MY_NAME.vpid; }

void btl_seqlane_prove(size_t count, opal_proc_t **procs, endpoint_t **endpoints) {
    host_t *asked = NULL;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++) {
        if (!endpoints[i] || !btl_seqlane_may_detour(procs[i]) || btl_seqlane_has_failed(procs[i])) continue;
        /* It has been handed over, and can no longer be asked. */
        if (btl_seqlane_detour_to(endpoints[i])) continue;
        host_t *host = host_of(procs[i]);
        if (host->state == UNTRIED) {
            host->state = ASKED;
            host->next = asked;
            asked = host;
        } else if (host->state != ASKED || distance(procs[i]) > distance(host->proc)) {
            continue;
        }
        host->proc = procs[i];
        host->peer = peer_of(endpoints[i]);
    }
    if (asked) {
        btl_seqlane_detours_prepare();
        await_answers(asked);
    }
    for (size_t i = 0; i < count && silences > 0; i++)
        if (endpoints[i] && btl_seqlane_may_detour(procs[i]) && host_of(procs[i])->state == SILENT)
            btl_seqlane_add_detour(procs[i], endpoints[i]);
    pthread_mutex_unlock(&lock);
}

int btl_seqlane_reach_init(void) {
    silences = 0;
    any_has_answered = has_warned = false;
    OBJ_CONSTRUCT(&hosts, opal_hash_table_t);
    return opal_hash_table_init(&hosts, 16);
}

void btl_seqlane_reach_finalize(void) {
    void *name, *host, *place = NULL;
    size_t size;
    while (opal_hash_table_get_next_key_ptr(&hosts, &name, &size, &host, place, &place) == OPAL_SUCCESS) free(host);
    OBJ_DESTRUCT(&hosts);
}
