/* A key-value store after the HERD benchmark, and a tour of seqlane's C API.
 *
 *   cc -O2 -pthread -o kv kv.c $(pkg-config --cflags --libs seqlane) -lm
 *   ./kv servers FILE SERVERS                             on one host; writes their addresses to FILE
 *   ./kv clients FILE CLIENTS OPERATIONS uniform|zipf     on another; stops the servers at the end
 *
 * Each server and each client is a thread with a context of its own. The servers partition the keys.
 * A client keeps 4 requests in flight, 5% of them PUTs, and checks every value that comes back. */
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <seqlane.h>

enum { MOST_THREADS = 64, KEYS = 1024, IN_FLIGHT = 4, PUT_PERCENT = 5, MOST_OPERATIONS = 10000000 };
enum { TAG_GET, TAG_PUT, TAG_REPLY, TAG_STOP };

/* Each client has keys of its own, so it knows what every GET must return. */
struct key { uint64_t client, index; };
struct value { uint64_t words[4]; };
struct request { uint64_t slot; struct key key; struct value value; }; /* a GET ends before the value */
struct reply { uint64_t slot; struct value value; };

static char addresses[MOST_THREADS][SEQLANE_ADDRESS_MAX];
static size_t server_count;

static _Noreturn void die(const char *why) {
    fprintf(stderr, "kv: %s\n", why);
    _Exit(1);
}

static int check(int status) {
    if (status < 0) die(seqlane_last_error());
    return status;
}

static void on_peer_end(void *arg, seqlane_peer_t peer, int status, const char *report) {
    (void)arg, (void)peer;
    if (status != SEQLANE_ERR_PEER_CLOSED) die(report);
}

static seqlane_t *open_context(const char *name) {
    struct seqlane_options options = {.size = sizeof options, .name = name, .on_peer_end = on_peer_end};
    seqlane_t *context;
    check(seqlane_open(&options, &context));
    return context;
}

/* ---- Servers ---- */

struct server {
    seqlane_t *context;
    struct value (*store)[KEYS];
    bool is_stopped;
};

/* A server never adds a peer: it meets each client here. The replies of one poll share packets. */
static void on_request(void *arg, seqlane_peer_t client, uint8_t tag, const void *data, size_t length) {
    struct server *server = arg;
    const struct request *request = data;
    if (length != (tag == TAG_PUT ? sizeof *request : offsetof(struct request, value)) ||
        request->key.client >= MOST_THREADS || request->key.index >= KEYS)
        die("a request is malformed");
    struct value *value = &server->store[request->key.client][request->key.index];
    if (tag == TAG_PUT) *value = request->value;
    struct reply reply = {request->slot, *value};
    check(seqlane_send(server->context, client, TAG_REPLY, &reply, sizeof reply, 0));
}

static void on_stop(void *arg, seqlane_peer_t client, uint8_t tag, const void *data, size_t length) {
    (void)client, (void)tag, (void)data, (void)length;
    ((struct server *)arg)->is_stopped = true;
}

static void *serve(void *context) {
    struct server server = {.context = context, .store = calloc(MOST_THREADS, sizeof *server.store)};
    if (!server.store) die("out of memory");
    check(seqlane_set_handler(context, TAG_GET, on_request, &server));
    check(seqlane_set_handler(context, TAG_PUT, on_request, &server));
    check(seqlane_set_handler(context, TAG_STOP, on_stop, &server));
    /* Handlers run in here. In between it sleeps, so an idle server uses no processor. */
    while (!server.is_stopped) check(seqlane_wait(context, -1));
    check(seqlane_close(context));
    free(server.store);
    return NULL;
}

static void run_servers(const char *path) {
    pthread_t threads[MOST_THREADS];
    for (size_t i = 0; i < server_count; i++) {
        seqlane_t *context = open_context("a server");
        const void *address;
        size_t length;
        check(seqlane_address(context, &address, &length));
        memcpy(addresses[i], address, length);
        if (pthread_create(&threads[i], NULL, serve, context)) die("cannot start a thread");
    }
    /* Addresses travel by any means, and may be padded to a fixed size. */
    FILE *file = fopen(path, "w");
    if (!file || fwrite(addresses, sizeof *addresses, server_count, file) != server_count || fclose(file))
        die("cannot write the address file");
    puts("ready");
    fflush(stdout);
    for (size_t i = 0; i < server_count; i++) pthread_join(threads[i], NULL);
}

/* ---- Clients ---- */

static size_t operations;           /* of each client */
static double popularity[KEYS];     /* cumulative */
static float *latencies;            /* in microseconds */

struct client {
    seqlane_t *context;
    seqlane_peer_t servers[MOST_THREADS];
    uint64_t number;
    unsigned short random[3];
    size_t issued, answered;
    struct value values[KEYS]; /* what the store holds once every request so far is served */
    struct { struct value expected; double sent_at; } slots[IN_FLIGHT];
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static uint64_t pick_key(struct client *client) {
    double point = erand48(client->random) * popularity[KEYS - 1];
    uint64_t index = 0;
    for (uint64_t step = KEYS / 2; step; step /= 2)
        if (popularity[index + step - 1] < point) index += step;
    return index;
}

/* Fragments to one peer arrive in order, so a GET sees every earlier PUT, answered or not. */
static void issue(struct client *client, uint64_t slot) {
    uint64_t index = pick_key(client);
    bool is_put = erand48(client->random) * 100 < PUT_PERCENT;
    if (is_put) client->values[index] = (struct value){{client->number, index, client->issued, ~client->issued}};
    struct request request = {slot, {client->number, index}, client->values[index]};
    client->slots[slot].expected = request.value;
    client->slots[slot].sent_at = now();
    client->issued++;
    check(seqlane_send(client->context, client->servers[index % server_count], is_put ? TAG_PUT : TAG_GET, &request,
                       is_put ? sizeof request : offsetof(struct request, value), 0));
}

static void on_reply(void *arg, seqlane_peer_t server, uint8_t tag, const void *data, size_t length) {
    (void)server, (void)tag;
    struct client *client = arg;
    const struct reply *reply = data;
    if (length != sizeof *reply || reply->slot >= IN_FLIGHT ||
        memcmp(&reply->value, &client->slots[reply->slot].expected, sizeof reply->value))
        die("a reply holds the wrong value");
    latencies[client->number * operations + client->answered++] = (now() - client->slots[reply->slot].sent_at) * 1e6;
    if (client->issued < operations) issue(client, reply->slot);
}

static void *work(void *arg) {
    struct client *client = arg;
    check(seqlane_set_handler(client->context, TAG_REPLY, on_reply, client));
    for (uint64_t slot = 0; slot < IN_FLIGHT && slot < operations; slot++) issue(client, slot);
    while (client->answered < operations) check(seqlane_wait(client->context, -1));
    return NULL;
}

static int by_size(const void *left, const void *right) {
    return (*(const float *)left > *(const float *)right) - (*(const float *)left < *(const float *)right);
}

static void run_clients(const char *path, size_t count, double skew) {
    static struct client clients[MOST_THREADS];
    pthread_t threads[MOST_THREADS];
    size_t total = count * operations;
    FILE *file = fopen(path, "r");
    if (!file || !(server_count = fread(addresses, sizeof *addresses, MOST_THREADS, file)) || fclose(file))
        die("cannot read the address file");
    if (!(latencies = calloc(total, sizeof *latencies))) die("out of memory");
    for (size_t i = 0; i < KEYS; i++) popularity[i] = (i ? popularity[i - 1] : 0) + pow(i + 1, -skew);

    for (size_t i = 0; i < count; i++) {
        clients[i] = (struct client){.context = open_context("a client"), .number = i, .random = {1, 2, i}};
        for (size_t j = 0; j < server_count; j++)
            check(seqlane_add_peer(clients[i].context, addresses[j], sizeof *addresses, &clients[i].servers[j]));
    }
    double start = now();
    for (size_t i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, work, &clients[i])) die("cannot start a thread");
    for (size_t i = 0; i < count; i++) pthread_join(threads[i], NULL);
    double seconds = now() - start;

    /* Closing waits until what was sent has arrived, so the STOPs need no answer. */
    for (size_t i = 1; i < count; i++) check(seqlane_close(clients[i].context));
    for (size_t j = 0; j < server_count; j++)
        check(seqlane_send(clients[0].context, clients[0].servers[j], TAG_STOP, NULL, 0, 0));
    check(seqlane_close(clients[0].context));

    qsort(latencies, total, sizeof *latencies, by_size);
    printf("operations %zu\noperations_per_second %.0f\n", total, total / seconds);
    printf("p50_us %.1f\np99_us %.1f\np99.9_us %.1f\n", latencies[total / 2], latencies[total * 99 / 100],
           latencies[total * 999 / 1000]);
}

static size_t number(const char *text, size_t most) {
    char *end;
    size_t value = strtoul(text, &end, 10);
    if (*end || value < 1 || value > most) die("use 1 to 64 servers or clients, and 1 to 10000000 operations");
    return value;
}

int main(int argc, char **argv) {
    if (argc == 4 && !strcmp(argv[1], "servers")) {
        server_count = number(argv[3], MOST_THREADS);
        run_servers(argv[2]);
    } else if (argc == 6 && !strcmp(argv[1], "clients") && (!strcmp(argv[5], "uniform") || !strcmp(argv[5], "zipf"))) {
        operations = number(argv[4], MOST_OPERATIONS);
        run_clients(argv[2], number(argv[3], MOST_THREADS), strcmp(argv[5], "zipf") ? 0 : 0.99);
    } else {
        die("usage: kv servers FILE SERVERS, or kv clients FILE CLIENTS OPERATIONS uniform|zipf");
    }
}
