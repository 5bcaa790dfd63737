/* Null, stale and malformed arguments, options, settings, and the describing functions. */
#include "common.h"

#include <pthread.h>

static void never_done(void *arg, int status) {
    (void)arg;
    FAIL("a failed call was completed, with status %d", status);
}

static void every_peer_call_fails(seqlane_t *lane, seqlane_peer_t peer, int status) {
    uint64_t word = 0;
    struct iovec part = {&word, sizeof word};
    EQUAL(seqlane_remove_peer(lane, peer), status);
    EQUAL(seqlane_send(lane, peer, TAG, &word, sizeof word, 0), status);
    EQUAL(seqlane_sendv(lane, peer, TAG, &part, 1, 0, never_done, NULL), status);
    EQUAL(seqlane_put(lane, peer, 1, 0, &word, sizeof word, never_done, NULL), status);
    EQUAL(seqlane_get(lane, peer, 1, 0, &word, sizeof word, never_done, NULL), status);
    EQUAL(seqlane_fetch_add(lane, peer, 1, 0, 1, &word, never_done, NULL), status);
    EQUAL(seqlane_compare_swap(lane, peer, 1, 0, 0, 1, &word, never_done, NULL), status);
}

static void every_call_fails(seqlane_t *lane, int status) {
    const void *address;
    size_t length;
    uint64_t word = 0;
    every_peer_call_fails(lane, alice->peer, status);
    EQUAL(seqlane_address(lane, &address, &length), status);
    OK(seqlane_address(alice->lane, &address, &length));
    EQUAL(seqlane_add_peer(lane, address, length, &word), status);
    EQUAL(seqlane_set_handler(lane, TAG, receive_next, NULL), status);
    EQUAL(seqlane_progress(lane), status);
    EQUAL(seqlane_register(lane, &word, sizeof word, SEQLANE_ALLOW_GET, &word), status);
    EQUAL(seqlane_deregister(lane, 1), status);
    EQUAL(seqlane_counter(lane, "segments_sent", &word), status);
    EQUAL(seqlane_close(lane), status);
    EQUAL(word, 0);
}

CASE(null_context) {
    open_pair(NULL);
    every_call_fails(NULL, SEQLANE_ERR_ARGUMENT);
}

CASE(closed_context_stays_stale_when_another_opens) {
    open_pair(NULL);
    seqlane_t *closed = bob->lane;
    OK(close_node(bob));
    every_call_fails(closed, SEQLANE_ERR_STALE);
    CHECK(open_node("carol", NULL)->lane != closed);
    every_call_fails(closed, SEQLANE_ERR_STALE);
    every_call_fails((seqlane_t *)&closed, SEQLANE_ERR_STALE);
}

CASE(unknown_and_removed_peers_are_stale) {
    connect_pair(NULL);
    const seqlane_peer_t unknown[] = {0, UINT64_MAX, alice->peer ^ 1};
    for (size_t index = 0; index < COUNT(unknown); index++)
        every_peer_call_fails(alice->lane, unknown[index], SEQLANE_ERR_STALE);
    OK(seqlane_remove_peer(alice->lane, alice->peer));
    every_peer_call_fails(alice->lane, alice->peer, SEQLANE_ERR_STALE);
}

CASE(bad_arguments_are_named_and_nothing_is_sent) {
    open_pair(NULL);
    seqlane_t *lane = alice->lane;
    seqlane_peer_t peer = alice->peer;
    const void *address;
    size_t length;
    uint64_t word = 0;
    static struct iovec parts[1025];
    struct iovec then_null[] = {{&word, 8}, {NULL, 1}};
#define INVALID(call, words) FAILS(call, SEQLANE_ERR_ARGUMENT, words)
    INVALID(seqlane_open(NULL, NULL), "context");
    INVALID(seqlane_address(lane, NULL, &length), "address");
    INVALID(seqlane_address(lane, &address, NULL), "length");
    OK(seqlane_address(lane, &address, &length));
    INVALID(seqlane_add_peer(lane, NULL, length, &word), "address");
    INVALID(seqlane_add_peer(lane, address, length, NULL), "peer");
    INVALID(seqlane_send(lane, peer, TAG, NULL, 1, 0), "data");
    INVALID(seqlane_send(lane, peer, TAG, &word, SIZE_MAX, 0), "length");
    INVALID(seqlane_send(lane, peer, TAG, &word, 8, 4), "flags");
    INVALID(seqlane_send(lane, peer, TAG, &word, 8, SEQLANE_MORE | SEQLANE_AT_ONCE), "flags");
    INVALID(seqlane_sendv(lane, peer, TAG, NULL, 1, 0, never_done, NULL), "parts");
    INVALID(seqlane_sendv(lane, peer, TAG, parts, 1025, 0, never_done, NULL), "1024");
    INVALID(seqlane_sendv(lane, peer, TAG, then_null, 2, 0, never_done, NULL), "iov_base");
    INVALID(seqlane_sendv(lane, peer, TAG, parts, 1, 4, never_done, NULL), "flags");
    INVALID(seqlane_sendv(lane, peer, TAG, parts, 1, 0, NULL, NULL), "done");
    INVALID(seqlane_sendv(lane, peer, TAG, parts, 1, SEQLANE_MORE, NULL, NULL), "done");
    INVALID(seqlane_register(lane, NULL, 8, SEQLANE_ALLOW_GET, &word), "base");
    INVALID(seqlane_register(lane, &word, SIZE_MAX, SEQLANE_ALLOW_GET, &word), "length");
    INVALID(seqlane_register(lane, &word, 8, 8, &word), "rights");
    INVALID(seqlane_register(lane, &word, 8, SEQLANE_ALLOW_GET, NULL), "key");
    INVALID(seqlane_put(lane, peer, 1, 0, NULL, 8, never_done, NULL), "data");
    INVALID(seqlane_get(lane, peer, 1, 0, NULL, 8, never_done, NULL), "data");
    INVALID(seqlane_put(lane, peer, 1, 0, &word, 8, NULL, NULL), "done");
    INVALID(seqlane_get(lane, peer, 1, 0, &word, 8, NULL, NULL), "done");
    INVALID(seqlane_fetch_add(lane, peer, 1, 0, 1, &word, NULL, NULL), "done");
    INVALID(seqlane_compare_swap(lane, peer, 1, 0, 0, 1, &word, NULL, NULL), "done");
    INVALID(seqlane_counter(lane, NULL, &word), "name");
    INVALID(seqlane_counter(lane, "segments_sent", NULL), "value");
    INVALID(seqlane_counter(lane, "%s%n", &word), "counter");
    FAILS(seqlane_deregister(lane, 1), SEQLANE_ERR_STALE, "region");
    poll_for(0.02);
    EQUAL(word, 0);
    EQUAL(counter(alice, "segments_sent") + counter(alice, "probes_sent"), 0);
}

CASE(addresses_may_be_padded_but_not_cut) {
    open_pair(NULL);
    const void *address, *again;
    size_t length;
    seqlane_peer_t peer = 0;
    OK(seqlane_address(bob->lane, &address, &length));
    OK(seqlane_address(bob->lane, &again, &length));
    CHECK(address == again && length <= SEQLANE_ADDRESS_MAX);
    for (size_t cut = 0; cut < length; cut++)
        EQUAL(seqlane_add_peer(alice->lane, address, cut, &peer), SEQLANE_ERR_ARGUMENT);
    uint8_t padded[SEQLANE_ADDRESS_MAX] = {0};
    EQUAL(seqlane_add_peer(alice->lane, padded, sizeof padded, &peer), SEQLANE_ERR_ARGUMENT);
    fill(padded, sizeof padded, 1);
    EQUAL(seqlane_add_peer(alice->lane, padded, sizeof padded, &peer), SEQLANE_ERR_ARGUMENT);
    EQUAL(peer, 0);
    OK(seqlane_add_peer(alice->lane, memcpy(padded, address, length), sizeof padded, &peer));
    CHECK(peer == alice->peer && peer != bob->peer && peer != 0 && peer != UINT64_MAX);
}

static int open_and_close(const void *options) {
    seqlane_t *lane = NULL;
    int status = seqlane_open(options, &lane);
    if (status == SEQLANE_OK) return seqlane_close(lane);
    CHECK(lane == NULL);
    return status;
}

static int open_with(const char *const *settings) {
    return open_and_close(&(struct seqlane_options){.size = sizeof(struct seqlane_options), .settings = settings});
}

CASE(options_of_older_and_newer_headers) {
    OK(open_and_close(NULL));

    /* Allocated to size, so that valgrind sees a read past the end. */
    size_t old_size = offsetof(struct seqlane_options, settings);
    size_t *old = calloc(1, old_size);
    *old = old_size;
    OK(open_and_close(old));
    free(old);

    struct {
        struct seqlane_options known;
        uint64_t future;
    } newer = {.known = {.size = sizeof newer}};
    OK(open_and_close(&newer));
    newer.future = 1;
    FAILS(open_and_close(&newer), SEQLANE_ERR_ARGUMENT, "version");

    const size_t wrong[] = {0, 1, sizeof newer.known - 1, SIZE_MAX};
    for (size_t index = 0; index < COUNT(wrong); index++) {
        newer.known.size = wrong[index];
        FAILS(open_and_close(&newer), SEQLANE_ERR_ARGUMENT, "size");
    }
}

CASE(bad_settings_are_named) {
    FAILS(open_with(SETTINGS("chekcsum", "on")), SEQLANE_ERR_SETTING, "chekcsum");
    FAILS(open_with(SETTINGS("checksum", "%s%n")), SEQLANE_ERR_SETTING, "%s%n");
    FAILS(open_with(SETTINGS("socket_buffer", "1")), SEQLANE_ERR_SETTING, "socket_buffer");
    FAILS(open_with(SETTINGS("peer_timeout", "-1")), SEQLANE_ERR_SETTING, "peer_timeout");
    FAILS(open_with(SETTINGS("port_range", "9-3")), SEQLANE_ERR_SETTING, "port_range");
    FAILS(open_with(SETTINGS("if_include", "absent0")), SEQLANE_ERR_SETTING, "absent0");
    FAILS(open_with(SETTINGS("if_include", "lo", "if_exclude", "lo")), SEQLANE_ERR_SETTING, "if_exclude");
    FAILS(open_with(SETTINGS("checksum")), SEQLANE_ERR_ARGUMENT, "value");
    FAILS(open_with(SETTINGS("checksum", "\xff")), SEQLANE_ERR_ARGUMENT, "UTF-8");
    OK(open_with(SETTINGS(" CheckSum", "Yes\r\n", "peer_timeout", "")));
}

CASE(settings_beat_variables) {
    setenv("SEQLANE_PATH_POLICY", "sideways", true);
    FAILS(open_with(NULL), SEQLANE_ERR_SETTING, "sideways");
    OK(open_with(SETTINGS("path_policy", "first")));
    unsetenv("SEQLANE_PATH_POLICY");
}

CASE(a_given_setting_is_read_as_by_snprintf) {
    char value[8] = "rubbish";
    EQUAL(seqlane_given_setting("dscp", value, sizeof value), 0);
    CHECK(!*value);
    setenv("SEQLANE_PORT_RANGE", " 5000-5010", true);
    EQUAL(seqlane_given_setting("port_range", NULL, 0), 9);
    EQUAL(seqlane_given_setting("Port_Range", value, sizeof value), 9);
    CHECK(strcmp(value, "5000-50") == 0);
    FAILS(seqlane_given_setting("port_range", NULL, 1), SEQLANE_ERR_ARGUMENT, "value");
    FAILS(seqlane_given_setting("prot_range", value, sizeof value), SEQLANE_ERR_ARGUMENT, "no setting");
    unsetenv("SEQLANE_PORT_RANGE");
}

CASE(every_described_setting_takes_its_default) {
    const char *name, *value, *help;
    size_t index = 0;
    for (; seqlane_describe_setting(index, &name, &value, &help) == SEQLANE_OK; index++) {
        CHECK(*name && *help);
        OK(seqlane_describe_setting(index, NULL, NULL, NULL));
        /* The default of if_include would leave loopback. */
        if (strcmp(name, "if_include") != 0) OK(open_with(SETTINGS(name, value)));
    }
    COMPARE(index, >=, 8);
    EQUAL(seqlane_describe_setting(index, &name, &value, &help), SEQLANE_ERR_ARGUMENT);
    EQUAL(seqlane_describe_setting(SIZE_MAX, NULL, NULL, NULL), SEQLANE_ERR_ARGUMENT);
}

CASE(every_described_counter_starts_at_zero_and_traffic_moves_them) {
    /* The counts below are those of datagrams. */
    open_pair(SETTINGS("links", "udp"));
    const char *name, *help;
    size_t index = 0;
    for (; seqlane_describe_counter(index, &name, &help) == SEQLANE_OK; index++) {
        CHECK(*help);
        EQUAL(counter(alice, name), 0);
        OK(seqlane_describe_counter(index, NULL, NULL));
    }
    COMPARE(index, >=, 8);
    EQUAL(seqlane_describe_counter(index, &name, &help), SEQLANE_ERR_ARGUMENT);

    OK(send_next(alice, 200 * KIB, 0));
    POLL_UNTIL(bob->received && counter(bob, "acks_sent"));
    COMPARE(counter(alice, "bytes_sent"), >=, 200 * KIB);
    COMPARE(counter(bob, "bytes_received"), >=, 200 * KIB);
    COMPARE(counter(bob, "segments_received"), >=, 4);
    COMPARE(counter(bob, "segments_received"), <=, counter(alice, " Segments_Sent "));
    EQUAL(counter(bob, "segments_sent"), 0);
}

static void *fail_elsewhere(void *arg) {
    CHECK(!strstr(seqlane_last_error(), "context"));
    FAILS(seqlane_describe_counter(SIZE_MAX, NULL, NULL), SEQLANE_ERR_ARGUMENT, "counter");
    return arg;
}

CASE(each_thread_has_its_own_last_error) {
    FAILS(seqlane_progress(NULL), SEQLANE_ERR_ARGUMENT, "context");
    const char *kept = seqlane_last_error();
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, fail_elsewhere, NULL) == 0 && pthread_join(thread, NULL) == 0);
    CHECK(strstr(kept, "context"));
    EQUAL(seqlane_describe_setting(SIZE_MAX, NULL, NULL, NULL), SEQLANE_ERR_ARGUMENT);
    CHECK(strstr(kept, "context"));
    CHECK(strstr(seqlane_last_error(), "setting"));
}

CASE(each_code_has_its_own_text_and_the_version_is_the_packages) {
    for (int status = SEQLANE_ERR_INTERNAL - 1; status <= SEQLANE_PENDING; status++)
        for (int other = status + 1; other <= SEQLANE_PENDING; other++)
            CHECK(strcmp(seqlane_strerror(status), seqlane_strerror(other)) != 0);
    CHECK(strcmp(seqlane_version(), PKG_CONFIG_VERSION) == 0);
}

CASE(unknown_option_flags_are_refused) {
    struct seqlane_options options = {.size = sizeof options, .flags = SEQLANE_KEEP_SILENT_PEERS | SEQLANE_CLOSED_ALONE};
    OK(open_and_close(&options));
    options.flags <<= 1;
    FAILS(open_and_close(&options), SEQLANE_ERR_ARGUMENT, "flag");
}

CASE(an_address_of_another_wire_version_is_named) {
    alice = open_node("alice", NULL);
    const void *address;
    size_t length;
    OK(seqlane_address(alice->lane, &address, &length));
    uint8_t older[length];
    memcpy(older, address, length);
    older[0] = 2;
    FAILS(seqlane_add_peer(alice->lane, older, length, &alice->peer), SEQLANE_ERR_ARGUMENT, "wire version 2");
}
