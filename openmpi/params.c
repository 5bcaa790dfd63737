/* The library's settings as MCA parameters, and its counters as MPI_T variables. */
#include "params.h"

#include "failures.h"
#include "neighbours.h"

enum { MOST_SETTINGS = 64 };

static struct {
    const char *name;
    char *value;
    int variable;
} settings[MOST_SETTINGS];
static size_t setting_count;

static char *one_sided;

/* No message is this long, so ob1 never puts one. */
#define NO_PIPELINE ((size_t)1 << 60)

static int read_counter(const mca_base_pvar_t *pvar, void *value, void *object) {
    (void)object;
    uint64_t count = 0;
    if (btl_seqlane_context) seqlane_counter(btl_seqlane_context, pvar->ctx, &count);
    *(unsigned long long *)value = count;
    return OPAL_SUCCESS;
}

static void set_standard_defaults(mca_btl_base_module_t *btl) {
    /* Between shared memory and tcp; and below a BTL for real RDMA hardware. */
    btl->btl_exclusivity = MCA_BTL_EXCLUSIVITY_DEFAULT - 24;
    btl->btl_latency = 20;
    /* Low, or ob1 would weigh shared memory too lightly to use its single-copy path. */
    btl->btl_bandwidth = 1000;
    /* btl/tcp's, so that ob1 buffers no unexpected message for us that it would not for TCP. */
    btl->btl_eager_limit = 64 << 10;
    /* Likewise for the start of a longer message. This much fits in ob1's own record of it. */
    btl->btl_rndv_eager_limit = 64;
    /* ob1 keeps three in flight for a message. Smaller ones starve the pipe; larger ones leave the cache.
     * This fills two batches at the usual MTUs, with no stub to need a send call of its own. */
    btl->btl_max_send_size = 124000;
    btl->btl_rdma_pipeline_frag_size = NO_PIPELINE;
    btl->btl_get_limit = btl->btl_put_limit = (size_t)1 << 60;
    btl->btl_flags = MCA_BTL_FLAGS_SEND | MCA_BTL_FLAGS_SEND_INPLACE | MCA_BTL_FLAGS_RDMA | MCA_BTL_FLAGS_ATOMIC_FOPS;
    if (btl_seqlane_running.major >= 5) btl->btl_flags |= MCA_BTL_FLAGS_RDMA_REMOTE_COMPLETION;
    btl->btl_atomic_flags = MCA_BTL_ATOMIC_SUPPORTS_ADD | MCA_BTL_ATOMIC_SUPPORTS_CSWAP;
}

int btl_seqlane_register_params(void) {
    mca_base_component_t *component = &btl_seqlane_module.btl_component->btl_version;
    const char *name, *default_value, *help;
    for (setting_count = 0; setting_count < MOST_SETTINGS; setting_count++) {
        if (seqlane_describe_setting(setting_count, &name, &default_value, &help) < 0) break;
        settings[setting_count].name = name;
        settings[setting_count].value = (char *)default_value;
        settings[setting_count].variable =
            mca_base_component_var_register(component, name, help, MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0, OPAL_INFO_LVL_2,
                                            MCA_BASE_VAR_SCOPE_READONLY, &settings[setting_count].value);
    }
    one_sided = "auto";
    mca_base_component_var_register(component, "one_sided",
                                    "Run windows on seqlane's own one-sided operations, through osc/rdma: on, off, or "
                                    "auto for only where Open MPI would not serve them over sends or by other means",
                                    MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0, OPAL_INFO_LVL_2, MCA_BASE_VAR_SCOPE_READONLY,
                                    &one_sided);
    for (size_t index = 0; seqlane_describe_counter(index, &name, &help) == SEQLANE_OK; index++) {
        mca_base_component_pvar_register(component, name, help, OPAL_INFO_LVL_4, MCA_BASE_PVAR_CLASS_COUNTER,
                                         MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG, NULL, MCA_BASE_VAR_BIND_NO_OBJECT,
                                         MCA_BASE_PVAR_FLAG_READONLY | MCA_BASE_PVAR_FLAG_CONTINUOUS, read_counter, NULL,
                                         NULL, (void *)name);
    }
    set_standard_defaults(&btl_seqlane_module);
    int status = mca_btl_base_param_register(component, &btl_seqlane_module);
    btl_seqlane_module.btl_min_rdma_pipeline_size = NO_PIPELINE;
    return status;
}

/* Open MPI says nothing of a parameter that nobody reads. */
void btl_seqlane_warn_of_ignored_params(void) {
    static const struct {
        const char *name, *reason;
    } IGNORED[] = {
        {"min_rdma_pipeline_size", "no message goes by ob1's put pipeline"},
        {"direct", "a large message always goes straight between the ranks' buffers where it can"},
        {"tcp_fallback", "btl_seqlane_links says whether seqlane may use TCP"},
    };
    if (own_name().vpid != 0) return;
    for (size_t i = 0; i < COUNT(IGNORED); i++) {
        if (btl_seqlane_read_given("seqlane", IGNORED[i].name, MCA_BASE_VAR_TYPE_STRING, NULL, NULL))
            btl_seqlane_complain("btl_seqlane_%s is ignored: %s", IGNORED[i].name, IGNORED[i].reason);
    }
}

static bool is_blank(const char *text) { return !text || !text[strspn(text, " \t")]; }

static bool is_word(const char *text, const char *word) {
    text += strspn(text, " \t");
    return !strncasecmp(text, word, strlen(word)) && is_blank(text + strlen(word));
}

static void read_is_info(const mca_base_var_storage_t *value, void *is_info) {
    *(bool *)is_info = value->stringval && is_word(value->stringval, "info");
}

bool btl_seqlane_is_verbose(void) {
    char log[16];
    bool is_info = seqlane_given_setting("log", log, sizeof log) > 0 && is_word(log, "info");
    btl_seqlane_read_given("seqlane", "log", MCA_BASE_VAR_TYPE_STRING, read_is_info, &is_info);
    const int *verbosity = btl_seqlane_find_param("btl_base_verbose", NULL);
    return is_info || (verbosity && *verbosity > 0);
}

choice_t btl_seqlane_one_sided_choice(void) {
    static const struct {
        const char *word;
        choice_t choice;
    } WORDS[] = {{"on", ON},   {"true", ON},   {"yes", ON}, {"1", ON}, {"auto", AUTO},
                 {"off", OFF}, {"false", OFF}, {"no", OFF}, {"0", OFF}};
    if (is_blank(one_sided)) return AUTO;
    for (size_t i = 0; i < COUNT(WORDS); i++)
        if (is_word(one_sided, WORDS[i].word)) return WORDS[i].choice;
    btl_seqlane_abort("btl_seqlane_one_sided = %.100s: expected on, off or auto", one_sided);
}

static bool is_mca_given(size_t setting) {
    mca_base_var_source_t source = MCA_BASE_VAR_SOURCE_DEFAULT;
    mca_base_var_get_value(settings[setting].variable, NULL, &source, NULL);
    return source != MCA_BASE_VAR_SOURCE_DEFAULT;
}

const char *btl_seqlane_given_setting(const char *name) {
    static char text[256];
    /* Opening the context will report a bad file. */
    const char *value = seqlane_given_setting(name, text, sizeof text) > 0 ? text : NULL;
    for (size_t i = 0; i < setting_count; i++)
        if (!strcmp(settings[i].name, name) && is_mca_given(i)) value = settings[i].value;
    return is_blank(value) ? NULL : value;
}

static const char **append(const char **next, const char *name, const char *value) {
    *next++ = name;
    *next++ = value ? value : "";
    return next;
}

const char **btl_seqlane_settings(const char *interfaces) {
    enum { IMPLIED = 3 };
    const char **pairs = calloc(2 * (setting_count + IMPLIED) + 1, sizeof *pairs), **next = pairs;
    if (!pairs) btl_seqlane_abort("out of memory");
    if (opal_btl_base_framework->framework_verbose > 0) next = append(next, "log", "info");
    for (size_t i = 0; i < setting_count; i++)
        if (is_mca_given(i)) next = append(next, settings[i].name, settings[i].value);
    if (interfaces) next = append(next, "if_include", interfaces);
    /* The survivors have just passed a barrier, so only a dead process would use up a longer wait. */
    if (btl_seqlane_tolerates_faults && !btl_seqlane_given_setting("close_timeout")) append(next, "close_timeout", "1");
    return pairs;
}

static void read_text(const mca_base_var_storage_t *value, void *text) {
    if (!(*(char **)text = strdup(value->stringval ? value->stringval : ""))) btl_seqlane_abort("out of memory");
}

int btl_seqlane_look_for_key(void) {
    char *path = NULL;
    if (!setting_count && btl_seqlane_running.major)
        btl_seqlane_read_given("seqlane", "key_file", MCA_BASE_VAR_TYPE_STRING, read_text, &path);
    const char **all = setting_count ? btl_seqlane_settings(NULL) : NULL, *path_alone[] = {"key_file", path, NULL};
    struct seqlane_options options = {.size = sizeof options, .settings = path ? path_alone : all};
    int answer = seqlane_has_key(&options);
    free(all);
    free(path);
    return answer;
}
