/* Trading addresses through Open MPI's key-value store.
 *
 * The symbols that the other series lacks are weak, so that it can load us and be told of the mismatch. */
#include "modex.h"

#include <stdlib.h>

#include "failures.h"

#define OUR_KEY (&btl_seqlane_module.btl_component->btl_version)

#if OPAL_MAJOR_VERSION >= 5
#include "opal/mca/pmix/pmix-internal.h"
#define SCOPE PMIX_GLOBAL
#pragma weak PMIx_Get
#pragma weak PMIx_Put
#pragma weak PMIx_Value_free
#pragma weak opal_pmix_convert_jobid

/* A process that opens a session after it has finalized its last one publishes a new address. A PMIx server answers
 * from its cache while that has the key, so the address also goes under a key that is new. The ranks of a job start
 * their sessions together, and so count alike. */
static unsigned sessions;

enum { KEY_SIZE = 64 };

static void name_key(char key[static KEY_SIZE], bool is_of_session) {
    char *plain = mca_base_component_to_string(OUR_KEY);
    if (!plain) btl_seqlane_abort("out of memory");
    if (is_of_session) snprintf(key, KEY_SIZE, "%s.session%u", plain, sessions);
    else snprintf(key, KEY_SIZE, "%s", plain);
    free(plain);
}

static int publish_for_session(const void *address, size_t length) {
    if (++sessions == 1) return OPAL_SUCCESS;
    char key[KEY_SIZE];
    name_key(key, true);
    int status;
    OPAL_MODEX_SEND_STRING(status, SCOPE, key, (void *)address, length);
    return status;
}

static pmix_value_t *fetch(opal_proc_t *proc, const char *key, int seconds) {
    pmix_info_t limit = {.key = PMIX_TIMEOUT, .value = {.type = PMIX_INT, .data.integer = seconds}};
    pmix_proc_t name;
    OPAL_PMIX_CONVERT_NAME(&name, &proc->proc_name);
    pmix_value_t *value = NULL;
    return PMIx_Get(&name, key, &limit, 1, &value) == PMIX_SUCCESS ? value : NULL;
}

/* OPAL_MODEX_RECV would wait for ever for a rank that has no seqlane. So wait long for the rank to publish
 * anything, and then briefly for our key. PMIX_IMMEDIATE is no use for that: it misses keys that exist. */
static void *fetch_ours(opal_proc_t *proc, size_t *length) {
    enum { LONG_SECONDS = 300, BRIEF_SECONDS = 2 };
    pmix_value_t *value = fetch(proc, NULL, LONG_SECONDS);
    if (value) PMIX_VALUE_RELEASE(value);
    char key[KEY_SIZE];
    name_key(key, sessions > 1 && proc->proc_name.jobid == OPAL_PROC_MY_NAME.jobid);
    value = fetch(proc, key, BRIEF_SECONDS);
    if (!value) return NULL;
    void *address = value->data.bo.bytes;
    *length = value->data.bo.size;
    value->data.bo.bytes = NULL;
    PMIX_VALUE_RELEASE(value);
    return address;
}
#else
#include "opal/mca/pmix/pmix.h"
#define SCOPE OPAL_PMIX_GLOBAL
#pragma weak opal_pmix
#pragma weak opal_value_t_class

/* 4.1 has no sessions. */
static int publish_for_session(const void *address, size_t length) { return (void)address, (void)length, OPAL_SUCCESS; }

static void *fetch_ours(opal_proc_t *proc, size_t *length) {
    void *address = NULL;
    int status;
    OPAL_MODEX_RECV(status, OUR_KEY, &proc->proc_name, &address, length);
    return status == OPAL_SUCCESS ? address : NULL;
}
#endif

int btl_seqlane_publish_address(const void *address, size_t length) {
    int status;
    OPAL_MODEX_SEND(status, SCOPE, OUR_KEY, (void *)address, length);
    return status != OPAL_SUCCESS ? status : publish_for_session(address, length);
}

/* Shorter than any address. It spares the peers their wait for one. */
static const char ABSENT = 0;

void btl_seqlane_publish_absence(void) { btl_seqlane_publish_address(&ABSENT, sizeof ABSENT); }

void *btl_seqlane_fetch_address(opal_proc_t *proc, size_t *length) {
    void *address = fetch_ours(proc, length);
    if (address && *length > sizeof ABSENT) return address;
    free(address);
    return NULL;
}
