/* What a site has told btl/tcp holds for us too, unless we are told otherwise. */
#include "inherit.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <ifaddrs.h>

#include "failures.h"
#include "neighbours.h"
#include "params.h"

static void read_size(const mca_base_var_storage_t *value, void *size) { *(size_t *)size = value->sizetval; }

static void read_list(const mca_base_var_storage_t *value, void *words) {
    if (value->stringval) *(char ***)words = opal_argv_split(value->stringval, ',');
}

/* A program that sends before it receives may depend on the limit. */
void btl_seqlane_inherit_eager_limit(void) {
    bool is_given;
    btl_seqlane_find_param("btl_seqlane_eager_limit", &is_given);
    size_t *limit = &btl_seqlane_module.btl_eager_limit;
    if (!is_given) btl_seqlane_read_given("tcp", "eager_limit", MCA_BASE_VAR_TYPE_SIZE_T, read_size, limit);
}

static bool is_in_block(const struct sockaddr *address, const char *block) {
    char base_text[INET_ADDRSTRLEN];
    unsigned bits;
    struct in_addr base;
    if (!address || address->sa_family != AF_INET || sscanf(block, "%15[0-9.]/%u", base_text, &bits) != 2 || bits > 32 ||
        inet_pton(AF_INET, base_text, &base) != 1)
        return false;
    uint64_t difference = ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr ^ base.s_addr);
    return difference >> (32 - bits) == 0;
}

/* An alias such as eth0:1 is an address of eth0. */
static size_t device_length(const char *label) { return strcspn(label, ":"); }

static bool is_same_device(const char *one, const char *other) {
    return device_length(one) == device_length(other) && !strncmp(one, other, device_length(one));
}

/* btl/tcp reads its lists unlike ours: a block stands for every interface with an address in it, and an
 * excluded name for every name that starts with it. */
static bool is_listed(const struct ifaddrs *all, const char *device, char **words, bool by_prefix) {
    for (; words && *words; words++) {
        if (isalpha((unsigned char)**words)) {
            if (by_prefix ? !strncmp(device, *words, strlen(*words)) : is_same_device(device, *words)) return true;
            continue;
        }
        for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
            if (is_same_device(entry->ifa_name, device) && is_in_block(entry->ifa_addr, *words)) return true;
    }
    return false;
}

/* Other providers have devices of their own, which btl/tcp's lists do not name. */
static bool has_ip_rails(void) {
    const char *given = btl_seqlane_given_setting("provider");
    char provider[16] = "seqlane";
    if (given) sscanf(given, "%15s", provider);
    return !strcasecmp(provider, "seqlane") || !strcasecmp(provider, "udp");
}

char *btl_seqlane_inherit_interfaces(void) {
    if (!has_ip_rails()) return NULL;
    if (btl_seqlane_given_setting("if_include") || btl_seqlane_given_setting("if_exclude")) return NULL;
    char **include = NULL, **exclude = NULL, **allowed = NULL, *list = NULL;
    btl_seqlane_read_given("tcp", "if_include", MCA_BASE_VAR_TYPE_STRING, read_list, &include);
    btl_seqlane_read_given("tcp", "if_exclude", MCA_BASE_VAR_TYPE_STRING, read_list, &exclude);
    if (include || exclude) {
        struct ifaddrs *all = NULL;
        if (getifaddrs(&all)) all = NULL;
        for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
            char device[64];
            snprintf(device, sizeof device, "%.*s", (int)device_length(entry->ifa_name), entry->ifa_name);
            if ((!include || is_listed(all, device, include, false)) && !is_listed(all, device, exclude, true))
                opal_argv_append_unique_nosize(&allowed, device, false);
        }
        if (all) freeifaddrs(all);
        list = opal_argv_join(allowed, ',');
        if (!list) btl_seqlane_abort("out of memory");
    }
    opal_argv_free(include);
    opal_argv_free(exclude);
    opal_argv_free(allowed);
    return list;
}
