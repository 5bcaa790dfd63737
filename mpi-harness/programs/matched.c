/* matched: receives into a type with gaps by MPI_Mrecv and MPI_Imrecv. Each rank of the first half sends to one of the
 * second. */
#include "common.h"

enum { GAP = 3, UNTOUCHED = 0x5a };

static void receive_spread(int blocks, int block, int partner, int waits) {
    int stride = block + GAP;
    size_t size = (size_t)blocks * block, span = (size_t)blocks * stride;
    char *packed = allocate(size), *spread = memset(allocate(span), UNTOUCHED, span);
    MPI_Datatype vector;
    MPI_Type_vector(blocks, block, stride, MPI_BYTE, &vector);
    MPI_Type_commit(&vector);
    MPI_Message message;
    MPI_Mprobe(partner, 0, WORLD, &message, MPI_STATUS_IGNORE);
    if (waits) {
        MPI_Mrecv(spread, 1, vector, &message, MPI_STATUS_IGNORE);
    } else {
        MPI_Request request;
        MPI_Imrecv(spread, 1, vector, &message, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    for (int i = 0; i < blocks; i++) {
        memcpy(packed + i * block, spread + i * stride, block);
        for (int gap = block; gap < stride; gap++) REQUIRE(spread[i * stride + gap] == UNTOUCHED, "a gap was written");
    }
    check(packed, size, size + waits);
    MPI_Type_free(&vector);
    free(packed);
    free(spread);
}

static void strided_mrecv(void) {
    static const int SHAPES[][2] = {{3, 1}, {30, 8}, {3000, 7}, {300, 1447}, {5, 140001}};
    int partner = (rank + ranks / 2) % ranks;
    for (size_t i = 0; i < COUNT(SHAPES); i++) {
        for (int waits = 0; waits < 2; waits++) {
            size_t size = (size_t)SHAPES[i][0] * SHAPES[i][1];
            if (rank > partner) {
                receive_spread(SHAPES[i][0], SHAPES[i][1], partner, waits);
                continue;
            }
            char *packed = allocate(size);
            fill(packed, size, size + waits);
            MPI_Send(packed, size, MPI_BYTE, partner, 0, WORLD);
            free(packed);
        }
    }
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {{"strided_mrecv", strided_mrecv}};
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks % 2 == 0, "needs an even number of ranks");
    run_cases(CASES, COUNT(CASES), argc, argv);
    return MPI_Finalize();
}
