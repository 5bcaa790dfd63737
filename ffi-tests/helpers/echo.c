/* echo serve|call FILE: a server that writes its address to FILE, and a client that has it echo every 10 ms.
 * The client prints a dot for each echo. At a peer's end it prints the report and the silence, and fails. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <seqlane.h>

enum { TIME_LIMIT_S = 60, PAUSE_US = 10000 };

static seqlane_t *context;
static bool is_server, has_echo;
static double sent_at;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void check(int status) {
    if (status >= 0) return;
    fprintf(stderr, "echo: %s\n", seqlane_last_error());
    _exit(1);
}

static void on_peer_end(void *arg, seqlane_peer_t peer, int status, const char *report) {
    (void)arg, (void)peer, (void)status;
    if (is_server) return;
    fprintf(stderr, "after %.2f s: %s\n", now() - sent_at, report);
    _exit(1);
}

static void on_fragment(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length) {
    (void)arg;
    has_echo = true;
    if (is_server) check(seqlane_send(context, peer, tag, data, length, 0));
}

static void serve(FILE *file) {
    const void *address;
    size_t length;
    check(seqlane_address(context, &address, &length));
    if (fwrite(address, length, 1, file) != 1 || fclose(file)) _exit(2);
    printf("pid %d\n", getpid());
    for (;;) check(seqlane_wait(context, -1));
}

static void call(FILE *file) {
    char address[SEQLANE_ADDRESS_MAX];
    seqlane_peer_t peer;
    check(seqlane_add_peer(context, address, fread(address, 1, sizeof address, file), &peer));
    for (;; putchar('.'), usleep(PAUSE_US)) {
        has_echo = false;
        sent_at = now();
        check(seqlane_send(context, peer, 0, "ping", 4, 0));
        while (!has_echo) check(seqlane_wait(context, -1));
    }
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    alarm(TIME_LIMIT_S);
    setbuf(stdout, NULL);
    is_server = !strcmp(argv[1], "serve");
    FILE *file = fopen(argv[2], is_server ? "w" : "r");
    if (!file) return 2;
    struct seqlane_options options = {
        .size = sizeof options, .name = is_server ? "the server" : "the client", .on_peer_end = on_peer_end};
    check(seqlane_open(&options, &context));
    check(seqlane_set_handler(context, 0, on_fragment, NULL));
    (is_server ? serve : call)(file);
}
