/* Hearing of a peer's silence, and giving it up. */
#include "common.h"

static uint8_t large[10 * MIB];
static uint64_t silence;

static void note_silence(void *arg, seqlane_peer_t peer, uint64_t milliseconds) {
    CHECK(arg == alice && peer == alice->peer && milliseconds > silence);
    silence = milliseconds;
}

CASE(a_silent_peer_is_told_of_and_may_be_given_up) {
    bob = open_node("bob", NULL);
    *(alice = &nodes[node_count++]) = (struct node){0};
    struct seqlane_options options = {.size = sizeof options,
                                      .settings = SETTINGS("detect_exits", "off"),
                                      .on_peer_end = note_end,
                                      .arg = alice,
                                      .on_silence = note_silence};
    OK(seqlane_open(&options, &alice->lane));
    add_peer(alice, bob);
    OK(seqlane_give_up(bob->lane, add_peer(bob, alice)));
    struct completion sent = {0}, added = {0};
    struct iovec part = {large, sizeof large};
    double start = now();
    EQUAL(seqlane_sendv(alice->lane, alice->peer, TAG, &part, 1, 0, note_completion, &sent), SEQLANE_PENDING);
    EQUAL(seqlane_fetch_add(alice->lane, alice->peer, 1, 0, 1, NULL, note_completion, &added), SEQLANE_PENDING);
    POLL_UNTIL(silence >= 1400);
    COMPARE(silence, <=, (now() - start) * 1000);
    OK(seqlane_give_up(alice->lane, alice->peer));
    POLL_UNTIL(sent.calls && added.calls);
    CHECK(sent.status == SEQLANE_ERR_UNREACHABLE && added.status == SEQLANE_ERR_UNREACHABLE && alice->ends == 0);
    EQUAL(seqlane_give_up(alice->lane, alice->peer), SEQLANE_ERR_UNREACHABLE);
    EQUAL(send_next(alice, 1, 0), SEQLANE_ERR_UNREACHABLE);
    OK(close_node(alice));
}

CASE(what_had_arrived_is_still_delivered) {
    connect_pair(NULL);
    /* So long a fragment is lent, and its completion shows that Alice has acknowledged it. */
    struct completion sent = {0};
    struct iovec part = {large, 256 * KIB};
    fill(large, part.iov_len, bob->sent);
    EQUAL(seqlane_sendv(bob->lane, bob->peer, TAG, &part, 1, 0, note_completion, &sent), SEQLANE_PENDING);
    REPEAT_UNTIL ((poll_node(bob), usleep(100)), sent.calls);
    EQUAL(alice->received, 1);
    OK(seqlane_give_up(alice->lane, alice->peer));
    POLL_UNTIL(alice->received == 2);
}
