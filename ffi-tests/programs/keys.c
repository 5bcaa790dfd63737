/* Contexts that have a key, or are meant to. test_c_api.py also runs the other programs with one. */
#include "common.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

struct keyed {
    char path[32];
    const char *settings[3];
};

/* A key file, all of whose digits are `digit`. It lasts as long as the process. */
static const char *const *key_of(struct keyed *keyed, char digit, mode_t mode) {
    char digits[64];
    memset(digits, digit, sizeof digits);
    int file = memfd_create("key", 0);
    CHECK(dprintf(file, "seqlane-key-v1:%.64s\n", digits) > 0 && fchmod(file, mode) == 0);
    *keyed = (struct keyed){.settings = {"key_file", keyed->path}};
    snprintf(keyed->path, sizeof keyed->path, "/proc/self/fd/%d", file);
    return keyed->settings;
}

static int has_key(const char *const *settings) {
    return seqlane_has_key(&(struct seqlane_options){.size = sizeof(struct seqlane_options), .settings = settings});
}

static int try_to_add(struct node *node, const struct node *other) {
    const void *address;
    size_t length;
    OK(seqlane_address(other->lane, &address, &length));
    return seqlane_add_peer(node->lane, address, length, &node->peer);
}

static const char *const no_key[] = {"key_file", "None", NULL};

CASE(a_caller_can_ask_whether_it_has_a_key) {
    struct keyed keyed;
    EQUAL(has_key(no_key), 0);
    EQUAL(has_key(key_of(&keyed, 'a', 0640)), 1);
}

CASE(an_unusable_key_file_opens_no_context) {
    struct keyed open_to_all, damaged;
    const struct {
        const char *const *settings;
        const char *cause;
    } files[] = {
        {key_of(&open_to_all, 'a', 0644), "open to all users"},
        {key_of(&damaged, 'x', 0600), "damaged"},
        {SETTINGS("key_file", "/nonexistent/key"), "/nonexistent/key: No such file"},
        {SETTINGS("key_file", "/"), "not a regular file"},
    };
    for (size_t index = 0; index < COUNT(files); index++) {
        struct seqlane_options options = {.size = sizeof options, .settings = files[index].settings};
        seqlane_t *lane;
        FAILS(seqlane_open(&options, &lane), SEQLANE_ERR_KEY, files[index].cause);
        FAILS(seqlane_has_key(&options), SEQLANE_ERR_KEY, files[index].cause);
    }
}

CASE(only_a_peer_with_the_same_key_is_added) {
    struct keyed ours, other;
    connect_pair(key_of(&ours, 'a', 0600));
    struct node *carol = open_node("carol", key_of(&other, 'b', 0600)), *dave = open_node("dave", no_key);
    FAILS(try_to_add(alice, carol), SEQLANE_ERR_KEY, "has another key than alice");
    FAILS(try_to_add(alice, dave), SEQLANE_ERR_KEY, "has no key, and alice");
    FAILS(try_to_add(dave, alice), SEQLANE_ERR_KEY, "has no key, and alice");
}

CASE(a_forked_child_cannot_repeat_its_parents_nonces) {
    struct keyed keyed;
    connect_pair(key_of(&keyed, 'a', 0600));
    int status = 0, tries = 0;
    /* A child that is forked while the background thread has the lock waits for ever. */
    do {
        pid_t child = fork();
        if (child == 0) {
            close(STDERR_FILENO);
            alarm(2);
            _exit(-send_next(alice, 8, 0));
        }
        EQUAL(waitpid(child, &status, 0), child);
    } while (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM && ++tries < 5);
    CHECK(WIFEXITED(status));
    EQUAL(-WEXITSTATUS(status), SEQLANE_ERR_INTERNAL);
    OK(send_next(alice, 8, 0));
    POLL_UNTIL(bob->received == 2);
    EQUAL(counter(bob, "dropped_replayed"), 0);
}
