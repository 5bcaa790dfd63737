/* Finishing a peer's traffic over the caller's own carrier. */
#include "common.h"

static struct pieces {
    size_t count, lengths[512];
    uint8_t *bytes[512];
} from_alice, from_bob;

static void carry(void *arg, const void *piece, size_t length) {
    struct pieces *pieces = arg;
    CHECK(pieces->count < COUNT(pieces->bytes) && length <= 32 * KIB);
    pieces->bytes[pieces->count] = memcpy(malloc(length), piece, length);
    pieces->lengths[pieces->count++] = length;
}

static int hand_over(struct node *node, struct pieces *pieces) {
    pieces->count = 0;
    return seqlane_hand_over(node->lane, node->peer, carry, pieces);
}

static int take(struct node *node, const struct pieces *pieces, size_t index) {
    return seqlane_take_piece(node->lane, node->peer, pieces->bytes[index], pieces->lengths[index]);
}

static uint8_t large[10 * MIB];

static void send_large(struct completion *completion) {
    fill(large, sizeof large, alice->sent++);
    struct iovec part = {large, sizeof large};
    EQUAL(seqlane_sendv(alice->lane, alice->peer, TAG, &part, 1, 0, note_completion, completion), SEQLANE_PENDING);
}

CASE(what_is_in_flight_arrives_once_and_in_order) {
    connect_pair(NULL);
    struct completion sent = {0};
    for (int index = 0; index < 100; index++) OK(send_next(alice, 3000, 0));
    /* From here Bob is deaf, with some of these perhaps received and not acknowledged. */
    OK(hand_over(bob, &from_bob));
    for (int index = 0; index < 100; index++) OK(send_next(alice, index, 0));
    send_large(&sent);
    OK(hand_over(alice, &from_alice));
    explicit_bzero(large, sizeof large);
    OK(take(alice, &from_bob, 0));
    for (size_t index = 0; index < from_alice.count; index++) {
        OK(take(bob, &from_alice, index));
        OK(take(bob, &from_alice, index / 2));
    }
    POLL_UNTIL(bob->received == alice->sent && sent.calls);
    poll_for(0.02);
    CHECK(sent.status == SEQLANE_OK && bob->received == 202 && alice->received == 1 && alice->ends + bob->ends == 0);
    EQUAL(send_next(alice, 1, 0), SEQLANE_ERR_UNREACHABLE);
    EQUAL(hand_over(alice, &from_alice), SEQLANE_ERR_UNREACHABLE);
}

CASE(a_pending_get_fails_and_does_not_stop_a_handover) {
    connect_pair(NULL);
    static uint8_t into[sizeof large];
    struct completion got = {0};
    uint64_t key;
    OK(seqlane_offer(bob->lane, bob->peer, large, sizeof large, &key));
    OK(hand_over(bob, &from_bob));
    EQUAL(seqlane_get(alice->lane, alice->peer, key, 0, into, sizeof into, note_completion, &got), SEQLANE_PENDING);
    OK(send_next(alice, 8, 0));
    OK(hand_over(alice, &from_alice));
    OK(take(alice, &from_bob, 0));
    OK(take(bob, &from_alice, 0));
    POLL_UNTIL(got.calls && bob->received == 2);
    EQUAL(got.status, SEQLANE_ERR_UNREACHABLE);
    OK(seqlane_deregister(bob->lane, key));
}

CASE(a_refusal_that_is_handed_over_harms_nothing) {
    connect_pair(NULL);
    struct completion got = {0};
    EQUAL(seqlane_get(alice->lane, alice->peer, 1, 0, large, MIB, note_completion, &got), SEQLANE_PENDING);
    OK(send_next(alice, 8, 0));
    CHECK(seqlane_progress(alice->lane) >= 0);
    OK(hand_over(alice, &from_alice));
    POLL_UNTIL(bob->received == 2 && got.calls);
    OK(send_next(bob, 8, 0));
    OK(hand_over(bob, &from_bob));
    OK(take(alice, &from_bob, 0));
    POLL_UNTIL(alice->received == 2);
}

CASE(wrong_pieces_are_refused) {
    open_pair(NULL);
    OK(seqlane_hand_over(bob->lane, bob->peer, carry, &from_bob));
    FAILS(take(alice, &from_bob, 0), SEQLANE_ERR_ARGUMENT, "has not been handed over");
    OK(send_next(alice, 100 * KIB, 0));
    OK(hand_over(alice, &from_alice));
    FAILS(take(alice, &from_alice, 0), SEQLANE_ERR_ARGUMENT, "not a piece from this peer");
    FAILS(seqlane_take_piece(bob->lane, bob->peer, from_alice.bytes[0], 20), SEQLANE_ERR_ARGUMENT, "not a piece");
    FAILS(seqlane_take_piece(bob->lane, bob->peer, NULL, 20), SEQLANE_ERR_ARGUMENT, "null");
    FAILS(take(bob, &from_alice, 1), SEQLANE_ERR_ARGUMENT, "missing");
    memset(from_alice.bytes[0] + 24, 0xff, 100);
    EQUAL(take(bob, &from_alice, 0), SEQLANE_ERR_CORRUPT);
    EQUAL(take(bob, &from_alice, 1), SEQLANE_ERR_CORRUPT);
    poll_for(0.01);
    EQUAL(bob->received, 0);
}

static uint64_t silence;

static void note_silence(void *arg, seqlane_peer_t peer, uint64_t milliseconds) {
    CHECK(arg == alice && peer == alice->peer && milliseconds > silence);
    silence = milliseconds;
}

CASE(a_silent_peer_is_told_of_and_may_be_given_up) {
    bob = open_node("bob", NULL);
    *(alice = &nodes[node_count++]) = (struct node){0};
    struct seqlane_options options = {
        .size = sizeof options, .on_peer_end = note_end, .arg = alice, .on_silence = note_silence};
    OK(seqlane_open(&options, &alice->lane));
    add_peer(alice, bob);
    OK(seqlane_hand_over(bob->lane, add_peer(bob, alice), NULL, NULL));
    struct completion sent = {0}, added = {0};
    double start = now();
    send_large(&sent);
    EQUAL(seqlane_fetch_add(alice->lane, alice->peer, 1, 0, 1, NULL, note_completion, &added), SEQLANE_PENDING);
    POLL_UNTIL(silence >= 1400);
    COMPARE(silence, <=, (now() - start) * 1000);
    FAILS(hand_over(alice, &from_alice), SEQLANE_ERR_ARGUMENT, "puts or atomics");
    OK(seqlane_hand_over(alice->lane, alice->peer, NULL, NULL));
    POLL_UNTIL(sent.calls && added.calls);
    CHECK(sent.status == SEQLANE_ERR_UNREACHABLE && added.status == SEQLANE_ERR_UNREACHABLE && alice->ends == 0);
    OK(close_node(alice));
}
