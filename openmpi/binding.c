/* Finds the Open MPI that has loaded the component, and checks that it is one that abi/ describes. Its loader checks
 * nothing that differs between series.
 *
 * We link to none of its symbols. So any release can load us, and so can one that Python or Julia has loaded privately. */
#include "binding.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#define SYMBOL(first, last, name, ...) __typeof__(__VA_ARGS__) *name;
#include "abi/symbols.h"
#undef SYMBOL

version_t btl_seqlane_running;

static const struct {
    unsigned first, last;
    const char *name;
    void *pointer;
} SYMBOLS[] = {
#define SYMBOL(first, last, name, ...) {first, last, #name, &name},
#include "abi/symbols.h"
};

typedef struct {
    unsigned to_skip;
    char path[PATH_MAX];
} search_t;

static int match_library(struct dl_phdr_info *object, size_t size, void *arg) {
    (void)size;
    search_t *search = arg;
    if (!strstr(object->dlpi_name, "/libmpi") || search->to_skip-- > 0) return 0;
    snprintf(search->path, sizeof search->path, "%s", object->dlpi_name);
    return 1;
}

/* Sites rename it, and its version differs. NULL if it is part of the program, or absent. */
static void *open_loaded_libmpi(void) {
    for (unsigned nth = 0;; nth++) {
        search_t search = {.to_skip = nth};
        if (!dl_iterate_phdr(match_library, &search)) return NULL;
        void *library = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
        if (library && dlsym(library, "ompi_mpi_state")) return library;
        if (library) dlclose(library);
    }
}

/* In the dynamic linker's order: the program may hold the live copy of a library's variable. */
static void *look_up(void *libmpi, const char *name) {
    void *address = dlsym(RTLD_DEFAULT, name);
    return !address && libmpi ? dlsym(libmpi, name) : address;
}

/* Returns the name of one that is missing, or NULL. */
static const char *look_up_symbols(void *libmpi, unsigned major) {
    static char missing[64];
    *missing = '\0';
    for (size_t i = 0; i < sizeof SYMBOLS / sizeof *SYMBOLS; i++) {
        if (major < SYMBOLS[i].first || major > SYMBOLS[i].last) continue;
        char name[sizeof missing];
        int length = snprintf(name, sizeof name, "%s", SYMBOLS[i].name);
        if (!strncmp(name + length - 3, "_v", 2)) name[length - 3] = '\0';
        void *address = look_up(libmpi, name);
        memcpy(SYMBOLS[i].pointer, &address, sizeof address);
        if (!address) strcpy(missing, name);
    }
    return *missing ? missing : NULL;
}

/* A site can replace opal_version_string with any text, but 6.0's ompi_info has nothing else. */
static bool read_version(void *libmpi, version_t *version) {
    /* Another MPI's may be this long. */
    char text[32 * MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    int (*ask)(char *, int *) = look_up(libmpi, "PMPI_Get_library_version");
    const char *found = ask && ask(text, &length) == MPI_SUCCESS ? text : look_up(libmpi, "opal_version_string");
    if (!found) return false;
    found += strcspn(found, "0123456789");
    return sscanf(found, "%u.%u.%u", &version->major, &version->minor, &version->release) == 3;
}

static bool is_known_series(version_t version) {
    return version.major == 4 ? version.minor == 1 : (version.major == 5 || version.major == 6) && version.minor == 0;
}

/* Returns the class of one that differs, or NULL. A debug build moves the fields of every object. */
static const opal_class_t *check_layouts(void) {
    const struct {
        const opal_class_t *class;
        size_t size;
    } layouts[] = {
        {opal_object_t_class, sizeof(opal_object_t)},
        {opal_list_t_class, sizeof(opal_list_t)},
        {opal_proc_t_class, sizeof(opal_proc_t) + (btl_seqlane_running.major == 4 ? sizeof(char *) : 0)},
        {mca_base_component_list_item_t_class, sizeof(mca_base_component_list_item_t)},
        {mca_base_pvar_t_class, sizeof(mca_base_pvar_t)},
        {mca_btl_base_descriptor_t_class, sizeof(mca_btl_base_descriptor_t)},
        {mca_btl_base_selected_module_t_class, sizeof(mca_btl_base_selected_module_t)},
    };
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++)
        if (layouts[i].class->cls_sizeof != layouts[i].size) return layouts[i].class;
    return NULL;
}

static const char *bind_to(void *libmpi) {
    static char reason[256];
    version_t *version = &btl_seqlane_running;
    if (look_up_symbols(libmpi, 0) || !read_version(libmpi, version)) return "this process has no Open MPI library";
    int length = snprintf(reason, sizeof reason, "Open MPI %u.%u.%u ", version->major, version->minor, version->release);
    char *rest = reason + length;
    size_t room = sizeof reason - length;
    const char *missing;
    const opal_class_t *other;
    if (!is_known_series(*version))
        snprintf(rest, room, "is not of the series 4.1, 5.0 or 6.0");
    else if ((missing = look_up_symbols(libmpi, version->major)))
        snprintf(rest, room, "lacks %s in this build", missing);
    else if ((other = check_layouts()))
        snprintf(rest, room, "has another layout of %s in this build, as with --enable-debug", other->cls_name);
    else
        return NULL;
    return reason;
}

const char *btl_seqlane_bind(void) {
    void *libmpi = open_loaded_libmpi();
    const char *reason = bind_to(libmpi);
    if (libmpi) dlclose(libmpi);
    return reason;
}
