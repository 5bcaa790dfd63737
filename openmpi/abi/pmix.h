/* The key-value store: Open MPI's own interface to it in 4.1, and later PMIx's. base.h gives this folder's rules. */
#pragma once

#include "base.h"

/* ---- 4.1 ---- */

typedef enum { OPAL_PMIX_GLOBAL = 3 } opal_pmix_scope_t;
enum { OPAL_BYTE_OBJECT = 20 };

typedef struct {
    int32_t size;
    uint8_t *bytes;
} opal_byte_object_t;

/* Its data is a union. */
typedef struct {
    opal_list_item_t super;
    char *key;
    uint8_t type;
    opal_byte_object_t data;
    /* And more. */
} opal_value_t;

typedef struct {
    void *unused[8];
    int (*put)(opal_pmix_scope_t, opal_value_t *);
    int (*get)(const opal_process_name_t *, const char *key, opal_list_t *options, opal_value_t **);
    /* And more. */
} opal_pmix_base_module_t;

/* ---- 5.0, 6.0 ---- */

enum { PMIX_SUCCESS = 0, PMIX_GLOBAL = 3, PMIX_RANK_WILDCARD = UINT32_MAX - 1 };
enum { PMIX_BOOL = 1, PMIX_STRING = 3, PMIX_INT = 6, PMIX_PROC = 22, PMIX_BYTE_OBJECT = 27 };
#define PMIX_HOSTNAME "pmix.hname"
#define PMIX_JOB_CTRL_KILL "pmix.jctrl.kill"
#define PMIX_JOB_INFO "pmix.job.info"
#define PMIX_PARENT_ID "pmix.parent"
#define PMIX_TIMEOUT "pmix.timeout"

typedef struct {
    char nspace[256];
    uint32_t rank;
} pmix_proc_t;

typedef struct {
    char *bytes;
    size_t size;
} pmix_byte_object_t;

typedef struct {
    uint16_t type;
    union {
        bool flag;
        int integer;
        char *string;
        pmix_proc_t *proc;
        pmix_byte_object_t bo;
        char unused[24];
    } data;
} pmix_value_t;

typedef struct {
    char key[512];
    uint32_t unused;
    pmix_value_t value;
} pmix_info_t;
