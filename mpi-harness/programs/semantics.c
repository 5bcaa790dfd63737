/* semantics [CASE...]: MPI's point-to-point rules, each at sizes on both sides of the packet and eager
 * limits. Ranks pair up across the two halves of the job, so with two hosts every pair spans them. */
#include "common.h"

static const size_t SIZES[] = {0, 1, 200, 1500, 20000, 70000, 700000};
enum { LARGEST = 700000, GO = 99 };

static int partner, sender;
static char out[LARGEST], in[LARGEST];

static void signal_partner(void) { MPI_Send(NULL, 0, MPI_BYTE, partner, GO, WORLD); }
static void await_partner(void) { MPI_Recv(NULL, 0, MPI_BYTE, partner, GO, WORLD, MPI_STATUS_IGNORE); }

/* Gaps in the sender's memory, the receiver's, or both. The receiver's gaps must stay as they were. */
static void strided_once(int blocks, int block, int out_stride, int in_stride) {
    int stride = sender ? out_stride : in_stride;
    size_t size = (size_t)blocks * block;
    char *packed = allocate(size), *spread = memset(allocate((size_t)blocks * stride), 0x5a, (size_t)blocks * stride);
    MPI_Datatype vector;
    MPI_Type_vector(blocks, block, stride, MPI_BYTE, &vector);
    MPI_Type_commit(&vector);
    if (sender) {
        fill(packed, size, size + out_stride);
        for (int i = 0; i < blocks; i++) memcpy(spread + i * stride, packed + i * block, block);
        MPI_Send(spread, 1, vector, partner, 0, WORLD);
    } else {
        MPI_Recv(spread, 1, vector, partner, 0, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < blocks; i++) {
            memcpy(packed + i * block, spread + i * stride, block);
            for (int gap = block; gap < stride; gap++) REQUIRE(spread[i * stride + gap] == 0x5a, "a gap was written");
        }
        check(packed, size, size + out_stride);
    }
    MPI_Type_free(&vector);
    free(packed);
    free(spread);
}

static void strided(void) {
    static const int SHAPES[][2] = {{3, 1}, {30, 8}, {500, 3}, {3000, 7}, {9000, 8}, {300, 1447}, {5, 140001}};
    for (size_t i = 0; i < COUNT(SHAPES); i++) {
        int blocks = SHAPES[i][0], block = SHAPES[i][1];
        strided_once(blocks, block, block + 5, block);
        strided_once(blocks, block, block, block + 3);
        strided_once(blocks, block, block + 1, 2 * block);
    }
}

static void ssend(void) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        if (!sender) {
            await_partner();
            signal_partner();
            await_partner();
            receive_pattern(SIZES[i], i, partner, 0, WORLD);
            receive_pattern(SIZES[i], i, partner, 0, WORLD);
            continue;
        }
        MPI_Request request;
        int done;
        fill(out, SIZES[i], i);
        MPI_Issend(out, SIZES[i], MPI_BYTE, partner, 0, WORLD, &request);
        signal_partner();
        await_partner();
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        REQUIRE(!done, "a synchronous send finished before its receive began");
        signal_partner();
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Ssend(out, SIZES[i], MPI_BYTE, partner, 0, WORLD);
    }
}

/* Every send returns, and its buffer is reused, before any receive is posted. */
static void bsend(void) {
    if (!sender) {
        await_partner();
        for (size_t i = 0; i < COUNT(SIZES); i++) receive_pattern(SIZES[i], i, partner, 0, WORLD);
        return;
    }
    int room = 4 * LARGEST;
    void *attached = allocate(room);
    MPI_Buffer_attach(attached, room);
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        fill(out, SIZES[i], i);
        MPI_Bsend(out, SIZES[i], MPI_BYTE, partner, 0, WORLD);
    }
    signal_partner();
    MPI_Buffer_detach(&attached, &room);
    free(attached);
}

static void persistent(void) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        MPI_Request requests[2];
        MPI_Status statuses[2];
        MPI_Recv_init(in, SIZES[i], MPI_BYTE, partner, 0, WORLD, &requests[0]);
        MPI_Send_init(out, SIZES[i], MPI_BYTE, partner, 0, WORLD, &requests[1]);
        for (int round = 0; round < 4; round++) {
            fill(out, SIZES[i], seed_of(rank, partner, round));
            MPI_Startall(2, requests);
            MPI_Waitall(2, requests, statuses);
            check(in, SIZES[i], seed_of(partner, rank, round));
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
    }
}

/* Each sender's messages must come in the order sent, however they interleave with the others'. */
static void any_source(void) {
    enum { EACH = 3 * COUNT(SIZES) };
    if (rank != 0) {
        for (int i = 0; i < EACH; i++) send_pattern(SIZES[i % COUNT(SIZES)], seed_of(rank, 0, i), 0, i, WORLD);
        return;
    }
    int *next = allocate(ranks * sizeof *next);
    for (int left = EACH * (ranks - 1); left > 0; left--) {
        MPI_Status status;
        MPI_Recv(in, LARGEST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        int i = next[status.MPI_SOURCE]++;
        REQUIRE(status.MPI_TAG == i, "message %d of rank %d came in place %d", status.MPI_TAG, status.MPI_SOURCE, i);
        REQUIRE(received_size(&status) == SIZES[i % COUNT(SIZES)], "message %d has the wrong size", i);
        check(in, received_size(&status), seed_of(status.MPI_SOURCE, 0, i));
    }
    free(next);
}

/* Everything arrives before its receive is posted, and is taken last to first. */
static void unexpected(void) {
    enum { MESSAGES = 90, STEP = 331 };
    if (!sender) {
        await_partner();
        for (int i = MESSAGES; i-- > 0;) receive_pattern(i * STEP, i, partner, i, WORLD);
        return;
    }
    MPI_Request requests[MESSAGES];
    MPI_Status statuses[MESSAGES];
    char (*messages)[MESSAGES * STEP] = allocate(MESSAGES * sizeof *messages);
    for (int i = 0; i < MESSAGES; i++) {
        fill(messages[i], i * STEP, i);
        MPI_Isend(messages[i], i * STEP, MPI_BYTE, partner, i, WORLD, &requests[i]);
    }
    signal_partner();
    MPI_Waitall(MESSAGES, requests, statuses);
    free(messages);
}

static void probe(void) {
    enum { BLOCKING, POLLING, MATCHED };
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        for (int way = BLOCKING; way <= MATCHED; way++) {
            if (sender) {
                send_pattern(SIZES[i], i + way, partner, way, WORLD);
                continue;
            }
            MPI_Status status;
            MPI_Message message;
            if (way == BLOCKING) MPI_Probe(partner, MPI_ANY_TAG, WORLD, &status);
            for (int found = way != POLLING; !found;) MPI_Iprobe(MPI_ANY_SOURCE, way, WORLD, &found, &status);
            if (way == MATCHED) MPI_Mprobe(partner, way, WORLD, &message, &status);
            REQUIRE(status.MPI_SOURCE == partner && status.MPI_TAG == way && received_size(&status) == SIZES[i],
                    "the probe misdescribed a message of %zu bytes", SIZES[i]);
            if (way == MATCHED) MPI_Mrecv(in, SIZES[i], MPI_BYTE, &message, &status);
            else MPI_Recv(in, SIZES[i], MPI_BYTE, partner, way, WORLD, &status);
            check(in, SIZES[i], i + way);
        }
    }
}

/* A cancelled receive takes nothing: the next receive gets the message. */
static void cancel(void) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        MPI_Request request;
        MPI_Status status;
        int cancelled;
        if (sender) {
            await_partner();
            send_pattern(SIZES[i], i, partner, 0, WORLD);
            continue;
        }
        fill(in, SIZES[i], ~i);
        MPI_Irecv(in, SIZES[i], MPI_BYTE, partner, 0, WORLD, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &cancelled);
        REQUIRE(cancelled, "an unmatched receive was not cancelled");
        signal_partner();
        receive_pattern(SIZES[i], i, partner, 0, WORLD);
        check(in, SIZES[i], ~i);
    }
}

/* A receive that is too short reports it and writes nothing past its end, whether it is posted before
 * the message arrives or after. The next message is unharmed. */
static void truncation(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (size_t i = 1; i < COUNT(SIZES); i++) {
        for (int variant = 0; variant < 4; variant++) {
            int posted_first = variant & 1, class;
            size_t size = SIZES[i], room = variant & 2 ? size - 1 : size / 2;
            if (sender) {
                await_partner();
                send_pattern(size, i, partner, 0, WORLD);
                send_pattern(size, i + 1, partner, 0, WORLD);
                continue;
            }
            MPI_Request request;
            fill(in + room, size - room, ~i);
            if (posted_first) MPI_Irecv(in, room, MPI_BYTE, partner, 0, WORLD, &request);
            signal_partner();
            if (!posted_first) {
                MPI_Probe(partner, 0, WORLD, MPI_STATUS_IGNORE);
                MPI_Irecv(in, room, MPI_BYTE, partner, 0, WORLD, &request);
            }
            MPI_Error_class(MPI_Wait(&request, MPI_STATUS_IGNORE), &class);
            REQUIRE(class == MPI_ERR_TRUNCATE, "%zu bytes into %zu gave error class %d", size, room, class);
            check(in + room, size - room, ~i);
            receive_pattern(size, i + 1, partner, 0, WORLD);
        }
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {
        {"strided", strided},       {"ssend", ssend},           {"bsend", bsend},
        {"persistent", persistent}, {"any_source", any_source}, {"unexpected", unexpected},
        {"probe", probe},           {"cancel", cancel},         {"truncate", truncation},
    };
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks % 2 == 0, "needs an even number of ranks");
    partner = (rank + ranks / 2) % ranks;
    sender = rank < partner;
    run_cases(CASES, COUNT(CASES), argc, argv);
    return MPI_Finalize();
}
