/* seqlane: reliable, ordered messages and one-sided operations over UDP and TCP.
 *
 * A process opens a context, hands its address to its peers by any means, adds theirs, and sends
 * fragments: runs of bytes with a tag from 0 to 255. Each fragment is delivered once, whole, and in
 * order for its peer, to the handler of its tag; or else the failure is reported.
 *
 * Errors     A function returns a negative SEQLANE_ERR_* code on failure, and then has done nothing,
 *            unless it says otherwise. A null pointer, a closed context or a removed peer is an error.
 * Threads    Any thread may call any function at any time.
 * Callbacks  They run only inside seqlane_progress, seqlane_wait and seqlane_close, one thread at a
 *            time, with no lock held. They may call any function but seqlane_close, and must return
 *            normally. What is said of seqlane_progress holds for seqlane_wait too, but for the waiting.
 * Progress   A background thread acknowledges, resends and serves one-sided operations while the
 *            application computes. It runs no callbacks. A forked child must not use the context.
 *
 * Link with `pkg-config --cflags --libs seqlane`. */
#ifndef SEQLANE_H
#define SEQLANE_H

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions may add codes. */
enum {
    SEQLANE_OK = 0,
    SEQLANE_PENDING = 1,          /* accepted; the completion callback will follow */
    SEQLANE_ERR_ARGUMENT = -1,    /* a null pointer, an unknown flag or a malformed address */
    SEQLANE_ERR_STALE = -2,       /* no such context, peer or local region, or not any more */
    SEQLANE_ERR_SETTING = -3,     /* a setting is invalid, or cannot be honoured on this host */
    SEQLANE_ERR_SYSTEM = -4,      /* the system or the provider refused, or memory ran out */
    SEQLANE_ERR_AGAIN = -5,       /* call seqlane_progress, then try again */
    SEQLANE_ERR_UNREACHABLE = -6, /* the peer cannot be reached, or stopped answering */
    SEQLANE_ERR_PEER_CLOSED = -7, /* the peer has closed its context */
    SEQLANE_ERR_CORRUPT = -8,     /* what the peer sent made no sense */
    SEQLANE_ERR_CANCELLED = -9,   /* our context was closed first */
    SEQLANE_ERR_REFUSED = -10,    /* the target refused: wrong key, right, bounds or alignment */
    SEQLANE_ERR_NO_HANDLER = -11, /* a fragment was dropped because its tag has no handler */
    SEQLANE_ERR_INTERNAL = -12,   /* a bug in seqlane; the context is of no further use */
    SEQLANE_ERR_KEY = -13         /* the key file is unusable, or we and the peer do not have the same key */
};

/* A fixed description of a code. */
const char *seqlane_strerror(int status);

/* The cause of this thread's latest failed call, in detail. Valid until the thread calls this again. */
const char *seqlane_last_error(void);

/* The library's version, such as "0.1.0". */
const char *seqlane_version(void);

/* ---- Contexts and peers ---- */

typedef struct seqlane seqlane_t;

/* Names a peer. It is never 0 or UINT64_MAX, and the same peer always has the same value. */
typedef uint64_t seqlane_peer_t;

/* Says that nothing more will pass to or from `peer`: `status` is SEQLANE_ERR_PEER_CLOSED for an
 * orderly end. `report` names both ends, the addresses tried and what was seen, and lives for the
 * call. The peer's pending operations fail next. A peer that has been talked to is checked on while it is
 * idle, until it is removed, so its death is reported even if we only wait for it. One that has
 * exited is reported within a second of the next packet to it, if its host says so. Otherwise a
 * peer is given up once it and its host have been silent for the peer_timeout setting. */
typedef void (*seqlane_peer_end_fn)(void *arg, seqlane_peer_t peer, int status, const char *report);

/* Says that `peer` has kept us waiting for `milliseconds`: after about a second, and then a few times a
 * second until it answers or ends; every 5 s for a kept peer. A process that is stopped is waited for
 * without limit, unless the caller answers this with seqlane_give_up. */
typedef void (*seqlane_silence_fn)(void *arg, seqlane_peer_t peer, uint64_t milliseconds);

/* Zero it, set `size` to its sizeof, and fill in what you need. Later versions may add fields. */
struct seqlane_options {
    size_t size;
    const char *name;                /* how messages call this process, such as "rank 3" */
    const char *const *settings;     /* name, value, name, value, ..., NULL; these beat variables and files */
    seqlane_peer_end_fn on_peer_end; /* if NULL, failures are logged as warnings */
    void *arg;                       /* for on_peer_end and on_silence */
    uint64_t rank;                   /* what the static path policies spread by */
    uint64_t flags;                  /* any of those below */
    seqlane_silence_fn on_silence;   /* may be NULL */
};

enum {
    /* A silent peer to which nothing is owed gets one warning in the log, and is not given up. For
     * programs whose launcher watches over the peers. */
    SEQLANE_KEEP_SILENT_PEERS = 1,
    /* The caller promises that no other thread is in a call on the context when it is closed. That
     * spares each call a lock, which is most of the cost of an idle seqlane_progress. */
    SEQLANE_CLOSED_ALONE = 2
};

/* Opens one port on each rail, for UDP and TCP, and starts the background thread. `options` may be NULL.
 * A process may have 256 contexts open. */
int seqlane_open(const struct seqlane_options *options, seqlane_t **context);

/* Returns 1 if a context with these options would encrypt all that it sends, and 0 if not. It opens none.
 * SEQLANE_ERR_KEY means that it is to have a key, but cannot use the file. */
int seqlane_has_key(const struct seqlane_options *options);

/* Waits until peers have acknowledged all that was sent, and frees the context. It waits for as long as
 * a peer is alive, unless the close_timeout setting is given. Every pending completion runs before it
 * returns, and finds the context stale already. Fragments that no handler has seen yet are dropped.
 * SEQLANE_ERR_UNREACHABLE means that it gave up on some data, which may not have arrived; the context is
 * closed all the same. A peer that has closed too does not count, nor does one that ended earlier and
 * was reported then. */
int seqlane_close(seqlane_t *context);

/* No address is longer. */
#define SEQLANE_ADDRESS_MAX 2048

/* This context's address, valid until it is closed. Whoever has it can send to the context, so share
 * it only with peers. */
int seqlane_address(seqlane_t *context, const void **address, size_t *length);

/* Makes a peer of an address, which may be our own, and may have padding after it. Nothing is sent
 * yet. Only the side that sends first needs to call this: the other meets the peer in a handler.
 * SEQLANE_ERR_KEY means that only one of the two has a key, or that their keys differ. */
int seqlane_add_peer(seqlane_t *context, const void *address, size_t length, seqlane_peer_t *peer);

/* Returns SEQLANE_OK if the peer has ever answered. Otherwise it starts to ask, and returns
 * SEQLANE_PENDING: call it again to learn more. It never waits, and runs no callbacks. Removing the
 * peer stops the asking. */
int seqlane_probe(seqlane_t *context, seqlane_peer_t peer);

/* Makes `peer` stale, and stops checking on it. What is queued for it is still sent. Its state is freed
 * once it has closed or failed, or at once if it was never talked to.
 * Adding it again, or a fragment from it, makes it valid again. */
int seqlane_remove_peer(seqlane_t *context, seqlane_peer_t peer);

/* Ends all traffic with a peer that is known to be dead, or that is not worth waiting for, with no call of
 * on_peer_end and no wait at close. All that is pending fails with SEQLANE_ERR_UNREACHABLE, as do later
 * operations and a second call. */
int seqlane_give_up(seqlane_t *context, seqlane_peer_t peer);

/* ---- Messages ---- */

/* `data` is aligned to 8 bytes, and lives for the call. */
typedef void (*seqlane_handler_fn)(void *arg, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length);

/* `status` is SEQLANE_OK or an error code. */
typedef void (*seqlane_done_fn)(void *arg, int status);

/* Sets the handler of `tag`, or with NULL clears it. Another thread may still be in the old one. */
int seqlane_set_handler(seqlane_t *context, uint8_t tag, seqlane_handler_fn handler, void *arg);

/* Flags for the sends; at most one. */
enum {
    /* More is coming: let the fragment wait, and share packets with it. It leaves with the next
     * seqlane_progress, a full batch, or the background thread's next look in about a millisecond.
     * Sends from a callback always wait like this, and leave before seqlane_progress returns. */
    SEQLANE_MORE = 1,
    /* Send the fragment before returning, or else fail with SEQLANE_ERR_AGAIN. That is the answer
     * before the peer has first answered, in a burst, in a callback, and for more than 64,000 bytes or
     * than the network and the peer have room for. A retry may never succeed: send without the flag
     * instead. */
    SEQLANE_AT_ONCE = 2
};

/* Sends a copy of `data`. Fails with SEQLANE_ERR_AGAIN while 8 MiB are unacknowledged by the peer.
 * A handler that cannot afford that should use seqlane_sendv: making progress would run more handlers.
 *
 * A lone fragment leaves at once. In a program that usually calls seqlane_progress soon after a burst,
 * those that closely follow one to the same peer wait as with SEQLANE_MORE. */
int seqlane_send(seqlane_t *context, seqlane_peer_t peer, uint8_t tag, const void *data, size_t length,
                 unsigned flags);

/* Sends the concatenation of up to 1024 `parts` as one fragment, without copying large ones. The
 * receiver holds a fragment whole, and allocates for one over 1 MiB: prefer put or get for those.
 *
 * Returns SEQLANE_OK if the bytes may be reused now, and `done` is then not called. Returns
 * SEQLANE_PENDING if they must stay unchanged until `done` is called. The `parts` array itself is
 * free either way. `done` may be NULL only with SEQLANE_AT_ONCE.
 *
 * A lone fragment leaves at once. One that closely follows another to the same peer waits as with
 * SEQLANE_MORE. Completion means that the fragment has left, not that its handler has run. */
int seqlane_sendv(seqlane_t *context, seqlane_peer_t peer, uint8_t tag, const struct iovec *parts, size_t count,
                  unsigned flags, seqlane_done_fn done, void *arg);

/* Sends and receives a bounded amount, runs the callbacks that are due, and returns how many it ran.
 * It never waits. After SEQLANE_ERR_NO_HANDLER the context goes on working.
 *
 * Called from a handler, it runs further handlers inside that one. From 16 levels on it delivers
 * fragments only while a quarter of the thread's stack is free, and never on a coroutine's stack. It
 * still delivers successful completions then, ahead of the fragments that wait. */
int seqlane_progress(seqlane_t *context);

/* ---- Sleeping ----
 *
 * `while (!condition) seqlane_wait(context, -1);` loses no wake-up, in any number of threads, if the
 * condition is made true by a callback, or by a thread that then calls seqlane_wake. Others learn of
 * a callback's work when it returns or waits; one that spins instead must call seqlane_wake. */

/* As seqlane_progress, but sleeps until it has run a callback, for `microseconds` at most, or without
 * limit if that is negative. It returns 0 early for a signal, and if any of these has happened since
 * the calling thread last waited:
 *   - seqlane_wake was called, or seqlane_close;
 *   - another thread ran callbacks;
 *   - packets moved after a call that may now succeed: a seqlane_send that met its 8 MiB limit, or a
 *     seqlane_probe that was pending.
 * One-sided operations of peers are served meanwhile, and do not end it. Wake a thread that is
 * in this call; never cancel it. */
int seqlane_wait(seqlane_t *context, int64_t microseconds);

/* Ends the seqlane_wait of every thread, or its next one, and makes the descriptor readable. It takes
 * a lock, so it is not for signal handlers. */
int seqlane_wake(seqlane_t *context);

/* A descriptor for poll, select or epoll, edge-triggered too. It is readable when seqlane_wait would
 * have work or would return, for the thread that watches it. That thread then calls
 * seqlane_wait(context, 0), and checks its own conditions after that call, which leaves the descriptor
 * readable only if there is more. No other thread's wait takes a wake-up from it.
 *
 * The watcher is the thread that last called seqlane_wait_fd. If it makes no seqlane_wait(context, 0)
 * within 10 ms, it has handed the descriptor on, to the next thread that does. The descriptor belongs
 * to the context: never read or close it, and stop watching it before seqlane_close. */
int seqlane_wait_fd(seqlane_t *context, int *fd);

/* ---- One-sided operations ----
 *
 * Each is applied exactly once. The target need not call seqlane_progress, unless too many of our
 * fragments wait for its handlers: about 4 MiB, or an equal share of 16 MiB among its peers once that
 * much waits from them all. They and fragments take effect in the order of their calls, except that a
 * get may also see later writes. Fragments do not wait behind the bytes of a get.
 * Each returns SEQLANE_PENDING, and calls `done` once the target has applied or refused it. A refused
 * operation touches nothing, unless the region was deregistered while a put or a get was under way. */

enum { SEQLANE_ALLOW_GET = 1, SEQLANE_ALLOW_PUT = 2, SEQLANE_ALLOW_ATOMIC = 4 };

/* Lets peers that know `*key` reach the memory, as `rights` allows. Keys cannot be guessed. */
int seqlane_register(seqlane_t *context, void *base, size_t length, unsigned rights, uint64_t *key);

/* For a large message: registers the bytes for gets, and tells `peer` that one is expected of it. Send it
 * the key as usual. While the peer computes, its background thread reads ahead, as far as its read_ahead
 * setting allows, and up to 1 MiB may be sent to it unasked. Its first get from offset 0 then finds those
 * bytes already there. So that get is under way from now on, and the bytes must not change until `*key`
 * is deregistered. */
int seqlane_offer(seqlane_t *context, seqlane_peer_t peer, const void *data, size_t length, uint64_t *key);

/* Once this returns, seqlane never touches the memory through `key` again. Gets that are being
 * answered finish from a copy. While over 8 MiB of them have yet to arrive, this waits. If they stand
 * still for 250 ms, those that do not fit the 8 MiB fail with SEQLANE_ERR_REFUSED. */
int seqlane_deregister(seqlane_t *context, uint64_t key);

/* `offset` counts from the start of the region. Leave `data` alone until `done`. */
int seqlane_put(seqlane_t *context, seqlane_peer_t peer, uint64_t key, uint64_t offset, const void *data,
                size_t length, seqlane_done_fn done, void *arg);
int seqlane_get(seqlane_t *context, seqlane_peer_t peer, uint64_t key, uint64_t offset, void *data,
                size_t length, seqlane_done_fn done, void *arg);

/* These act on an aligned 64-bit word, atomically for the target's own processor too. On success the
 * word's earlier value is stored in `*old` just before `done`, unless `old` is NULL. */
int seqlane_fetch_add(seqlane_t *context, seqlane_peer_t peer, uint64_t key, uint64_t offset, uint64_t addend,
                      uint64_t *old, seqlane_done_fn done, void *arg);
int seqlane_compare_swap(seqlane_t *context, seqlane_peer_t peer, uint64_t key, uint64_t offset,
                         uint64_t compare, uint64_t value, uint64_t *old, seqlane_done_fn done, void *arg);

/* ---- Settings and counters ---- */

/* These describe the entry at `index`, counting from 0, and fail with SEQLANE_ERR_ARGUMENT past the
 * last. Any of the outputs may be NULL. The texts live for ever. */
int seqlane_describe_setting(size_t index, const char **name, const char **default_value, const char **help);
int seqlane_describe_counter(size_t index, const char **name, const char **help);

/* What the settings files and the SEQLANE_* variables give for a setting. Like snprintf, it writes at most
 * `size` bytes, and returns the whole value's length. That is 0 for a setting that is left at its default. */
int seqlane_given_setting(const char *name, char *value, size_t size);

/* Reads the counter called `name`, summed over the rails. */
int seqlane_counter(seqlane_t *context, const char *name, uint64_t *value);

#ifdef __cplusplus
}
#endif

#endif
