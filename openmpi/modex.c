/* Trading addresses through Open MPI's key-value store. */
#include "modex.h"

#include "failures.h"
#include "jobs.h"
#include "neighbours.h"

/* A process that opens a session after it has finalized its last one publishes a new address. A PMIx server answers
 * from its cache while that has the key, so the address also goes under a key that is new. The ranks of a job start
 * their sessions together, and so count alike. */
static unsigned sessions;

/* Then we may ask for the address of a rank that has yet to start. */
static bool skips_fence;

enum { KEY_SIZE = 64 };

static void name_key(char key[static KEY_SIZE], const char *btl, bool is_of_session) {
    int length = snprintf(key, KEY_SIZE, "btl.%s.%u.%u", btl, btl_seqlane_running.major, btl_seqlane_running.minor);
    if (is_of_session) snprintf(key + length, KEY_SIZE - length, ".session%u", sessions);
}

static bool publish(bool is_of_session, const void *address, size_t length) {
    char key[KEY_SIZE];
    name_key(key, "seqlane", is_of_session);
    if (opal_pmix) {
        opal_value_t value = {.key = key, .type = OPAL_BYTE_OBJECT, .data = {(int32_t)length, (uint8_t *)address}};
        return opal_pmix->put(OPAL_PMIX_GLOBAL, &value) == OPAL_SUCCESS;
    }
    pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {(char *)address, length}};
    return PMIx_Put(PMIX_GLOBAL, key, &value) == PMIX_SUCCESS;
}

bool btl_seqlane_publish_address(const void *address, size_t length) {
    const bool *is_async = btl_seqlane_find_param("pmix_base_async_modex", NULL);
    skips_fence = is_async && *is_async;
    return publish(false, address, length) && (++sessions == 1 || publish(true, address, length));
}

/* Shorter than any address. It spares the peers their wait for one. */
static const char ABSENT = 0;

void btl_seqlane_publish_absence(void) { btl_seqlane_publish_address(&ABSENT, sizeof ABSENT); }

static void *fetch_through_opal(opal_process_name_t name, const char *key, size_t *length) {
    opal_value_t *value = NULL;
    if (opal_pmix->get(&name, key, NULL, &value) != OPAL_SUCCESS || !value) return NULL;
    void *address = value->data.bytes;
    *length = value->data.size;
    value->data.bytes = NULL;
    release_object(value);
    return address;
}

static void *fetch_within(int seconds, opal_process_name_t name, const char *key, size_t *length) {
    pmix_info_t limit = {.key = PMIX_TIMEOUT, .value = {.type = PMIX_INT, .data.integer = seconds}};
    pmix_proc_t proc = btl_seqlane_pmix_name(name);
    pmix_value_t *value = NULL;
    if (PMIx_Get(&proc, key, &limit, 1, &value) != PMIX_SUCCESS || !value) return NULL;
    void *bytes = value->data.bo.bytes;
    *length = value->data.bo.size;
    free(value);
    return bytes;
}

/* A rank publishes all its keys at once, and one without seqlane has btl/tcp's. */
static bool has_published(opal_process_name_t name) {
    char key[KEY_SIZE];
    size_t length;
    name_key(key, "tcp", false);
    void *address = fetch_within(1, name, key, &length);
    bool is_there = address;
    free(address);
    return is_there;
}

/* A plain get would wait for ever for a rank that has no seqlane. PMIX_IMMEDIATE misses keys that exist. */
static void *fetch_from_pmix(opal_process_name_t name, const char *key, size_t *length) {
    enum { SECONDS = 2, MOST_TRIES = 100 };
    bool may_be_late = skips_fence;
    for (int tries = 1;; tries++) {
        void *address = fetch_within(SECONDS, name, key, length);
        if (address || !may_be_late) return address;
        if (tries == 10) btl_seqlane_complain("still waiting for the address of rank %u", (unsigned)name.vpid);
        may_be_late = tries < MOST_TRIES && !has_published(name);
    }
}

void *btl_seqlane_fetch_address(opal_process_name_t name, size_t *length) {
    char key[KEY_SIZE];
    name_key(key, "seqlane", sessions > 1 && name.jobid == own_name().jobid);
    void *address = (opal_pmix ? fetch_through_opal : fetch_from_pmix)(name, key, length);
    if (address && *length > sizeof ABSENT) return address;
    free(address);
    return NULL;
}
