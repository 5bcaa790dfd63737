/* Messages that arrive long before their receives. Rank 0 prints how far resident memory rose.
 *
 *   unexpected probed  CALL SIZE COUNT   the others send to rank 0, which probes for another tag for half a second
 *   unexpected last    CALL SIZE COUNT   likewise, but rank 0 first receives a message that follows all of them
 *   unexpected crossed CALL SIZE COUNT   two ranks send to each other, and receive only then
 *   unexpected ring    CALL SIZE COUNT   each rank sends to the next, and receives only then
 *   unexpected waiting send SIZE SECONDS rank 1 sends to rank 0 for that long, while rank 0 waits for rank 2
 *
 * CALL is send or isend. */
#include "common.h"

/* Messages take turns among a few payloads, so that a sender needs little memory of its own. */
enum { DATA, OTHER, PAYLOADS = 7 };

static int is_blocking, count;
static size_t size;
static char *payloads, *inbox;
static MPI_Request *requests;

static void send_all(int to) {
    for (int i = 0; i < count; i++) {
        char *payload = payloads + i % PAYLOADS * size;
        if (is_blocking) MPI_Send(payload, size, MPI_BYTE, to, DATA, WORLD);
        else MPI_Isend(payload, size, MPI_BYTE, to, DATA, WORLD, &requests[i]);
    }
}

static void receive_all(int from) {
    for (int i = 0; i < count; i++) {
        MPI_Recv(inbox, size, MPI_BYTE, from, DATA, WORLD, MPI_STATUS_IGNORE);
        check(inbox, size, seed_of(from, 0, i % PAYLOADS));
    }
}

static void probed(void) {
    if (rank) return send_all(0);
    int found = 0;
    for (double end = now() + 0.5; now() < end;) MPI_Iprobe(MPI_ANY_SOURCE, OTHER, WORLD, &found, MPI_STATUS_IGNORE);
    REQUIRE(!found, "found a message that nobody sent");
    for (int from = 1; from < ranks; from++) receive_all(from);
}

static void last(void) {
    if (rank) {
        send_all(0);
        return send_pattern(8, rank, 0, OTHER, WORLD);
    }
    for (int from = 1; from < ranks; from++) receive_pattern(8, from, from, OTHER, WORLD);
    for (int from = 1; from < ranks; from++) receive_all(from);
}

static void crossed(void) {
    REQUIRE(ranks == 2, "needs two ranks");
    send_all(!rank);
    receive_all(!rank);
}

static void ring(void) {
    send_all((rank + 1) % ranks);
    receive_all((rank + ranks - 1) % ranks);
}

static void waiting(double seconds) {
    REQUIRE(ranks == 3, "needs three ranks");
    long sent = 0;
    if (rank == 2) {
        usleep((seconds + 0.1) * 1e6);
        send_pattern(8, rank, 0, OTHER, WORLD);
    } else if (rank == 1) {
        for (double end = now() + seconds; now() < end; sent++)
            MPI_Send(payloads + sent % PAYLOADS * size, size, MPI_BYTE, 0, DATA, WORLD);
        MPI_Send(NULL, 0, MPI_BYTE, 0, OTHER, WORLD);
        /* The last send returned only once rank 0 was receiving. */
        printf("messages_held %ld\n", sent - 1);
    } else {
        MPI_Status status;
        receive_pattern(8, 2, 2, OTHER, WORLD);
        for (; MPI_Recv(inbox, size, MPI_BYTE, 1, MPI_ANY_TAG, WORLD, &status), status.MPI_TAG == DATA; sent++)
            check(inbox, size, seed_of(1, 0, sent % PAYLOADS));
    }
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(argc == 5, "needs a mode, a call, a size and a count");
    is_blocking = !strcmp(argv[2], "send"), size = atol(argv[3]), count = atoi(argv[4]);
    payloads = allocate(PAYLOADS * size), inbox = allocate(size), requests = allocate(count * sizeof *requests);
    for (int i = 0; i < PAYLOADS; i++) fill(payloads + i * size, size, seed_of(rank, 0, i));
    for (int i = 0; i < count; i++) requests[i] = MPI_REQUEST_NULL;
    fill(inbox, size, 0);
    MPI_Barrier(WORLD);

    long before = memory_kib("VmRSS");
    double began = now();
    if (!strcmp(argv[1], "probed")) probed();
    else if (!strcmp(argv[1], "last")) last();
    else if (!strcmp(argv[1], "crossed")) crossed();
    else if (!strcmp(argv[1], "ring")) ring();
    else if (!strcmp(argv[1], "waiting")) waiting(atof(argv[4]));
    else REQUIRE(0, "unknown mode");
    for (int i = 0; i < count; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);

    long growth = memory_kib("VmHWM") - before, of_sender = rank ? growth : 0, most;
    MPI_Reduce(&of_sender, &most, 1, MPI_LONG, MPI_MAX, 0, WORLD);
    if (rank == 0) printf("receiver_peak_kib %ld\n", before + growth);
    if (rank == 0) printf("receiver_growth_kib %ld\nsender_growth_kib %ld\nseconds %.2f\n", growth, most, now() - began);
    return MPI_Finalize();
}
