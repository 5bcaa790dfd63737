/* Open MPI's objects, components and parameters.
 *
 * This folder declares the little of Open MPI's binary interface that we use, so that no build needs its headers.
 * mpi-harness/tests/test_abi.py reads these files, and holds all that they say against the real ones. For that:
 * - a heading names the series that the declarations below it are for;
 * - names are Open MPI's own, with a suffix such as _v6 where the series differ;
 * - a member whose name starts with `unused` only takes up room;
 * - a struct that ends in "And more" is only how the real one starts. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- 4.1, 5.0, 6.0 ---- */

enum {
    OPAL_SUCCESS = 0,
    OPAL_ERR_OUT_OF_RESOURCE = -2,
    OPAL_ERR_NOT_SUPPORTED = -8,
    OPAL_ERR_UNREACH = -12,
    OPAL_ERR_NOT_AVAILABLE = -16,
};

typedef struct opal_bitmap_t opal_bitmap_t;
typedef struct opal_hash_table_t opal_hash_table_t;
typedef struct opal_info_t opal_info_t;
typedef struct opal_object_t opal_object_t;
typedef void (*opal_construct_t)(opal_object_t *);

typedef struct {
    const char *cls_name;
    void *unused[4];
    opal_construct_t *cls_construct_array;
    opal_construct_t *cls_destruct_array;
    size_t cls_sizeof;
} opal_class_t;

struct opal_object_t {
    opal_class_t *obj_class;
    int32_t obj_reference_count;
};

typedef struct {
    opal_object_t super;
    void *opal_list_next;
    void *opal_list_prev;
    int32_t unused;
} opal_list_item_t;

typedef struct {
    opal_object_t super;
    opal_list_item_t opal_list_sentinel;
    size_t opal_list_length;
} opal_list_t;

typedef struct {
    uint32_t jobid;
    uint32_t vpid;
} opal_process_name_t;

/* 4.1 has one more pointer. */
typedef struct {
    opal_list_item_t super;
    opal_process_name_t proc_name;
    uint32_t proc_arch;
    uint16_t proc_flags;
    void *unused;
    /* And more. */
} opal_proc_t;

typedef struct {
    int mca_major_version;
    int mca_minor_version;
    int mca_release_version;
    char mca_project_name[16];
    int mca_project_major_version;
    int mca_project_minor_version;
    int mca_project_release_version;
    char mca_type_name[32];
    int mca_type_major_version;
    int mca_type_minor_version;
    int mca_type_release_version;
    char mca_component_name[64];
    int mca_component_major_version;
    int mca_component_minor_version;
    int mca_component_release_version;
    int (*mca_open_component)(void);
    int (*mca_close_component)(void);
    void *unused_query;
    int (*mca_register_component_params)(void);
    char unused[32];
} mca_base_component_t;

enum { MCA_BASE_VERSION_MAJOR = 2, MCA_BASE_VERSION_MINOR = 1 };

typedef struct {
    uint32_t unused[9];
} mca_base_component_data_t;

typedef struct {
    opal_list_item_t super;
    const mca_base_component_t *cli_component;
} mca_base_component_list_item_t;

enum { MCA_BASE_FRAMEWORK_FLAG_OPEN = 8 };
typedef enum { MCA_BASE_OPEN_DEFAULT = 0 } mca_base_open_flag_t;

typedef struct {
    void *unused_start[4];
    int (*framework_open)(mca_base_open_flag_t);
    void *unused_close;
    int framework_flags;
    int unused_count;
    void *unused_selection[2];
    int framework_verbose;
    int framework_output;
    opal_list_t framework_components;
    /* And more. */
} mca_base_framework_t;

typedef enum {
    MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG = 3,
    MCA_BASE_VAR_TYPE_SIZE_T = 4,
    MCA_BASE_VAR_TYPE_STRING = 5,
} mca_base_var_type_t;

typedef enum { MCA_BASE_VAR_SOURCE_DEFAULT = 0 } mca_base_var_source_t;
typedef enum { MCA_BASE_VAR_FLAG_INTERNAL = 1 } mca_base_var_flag_t;
typedef enum { MCA_BASE_VAR_SCOPE_READONLY = 1 } mca_base_var_scope_t;
typedef enum { OPAL_INFO_LVL_2 = 1, OPAL_INFO_LVL_4 = 3, OPAL_INFO_LVL_9 = 8 } mca_base_var_info_lvl_t;
typedef enum { MCA_BASE_PVAR_FLAG_READONLY = 0x80, MCA_BASE_PVAR_FLAG_CONTINUOUS = 0x100 } mca_base_pvar_flag_t;
enum { MCA_BASE_VAR_BIND_NO_OBJECT = 0, MCA_BASE_PVAR_CLASS_COUNTER = 6 };

typedef struct mca_base_var_enum_t mca_base_var_enum_t;

typedef union {
    char *stringval;
    size_t sizetval;
} mca_base_var_storage_t;

typedef struct {
    opal_object_t super;
    void *unused[10];
    void *ctx;
    opal_list_t unused_handles;
} mca_base_pvar_t;

typedef int (*mca_base_get_value_fn_t)(const mca_base_pvar_t *, void *value, void *object);
typedef int (*mca_base_set_value_fn_t)(mca_base_pvar_t *, const void *value, void *object);
typedef enum { MCA_BASE_PVAR_HANDLE_BIND = 0 } mca_base_pvar_event_t;
typedef int (*mca_base_notify_fn_t)(mca_base_pvar_t *, mca_base_pvar_event_t, void *object, int *count);
