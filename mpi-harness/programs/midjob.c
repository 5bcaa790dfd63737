/* midjob MODE FOLDER [SECONDS]: what a job may be doing when the network changes. Rank 0 prints `ready` once it has
 * traded messages with rank 1, and every rank goes on when the file `go` is in FOLDER.
 *
 *   threads    several threads trade messages from the start, until `go`
 *   stranger   rank 0 floods rank 2, which shares a host with rank 1 and has never heard of rank 0
 *   sender     rank 0 sends a short message, and then stays outside MPI for SECONDS
 *   receiver   rank 1 stays outside MPI for SECONDS before it receives
 *   window     each rank puts to the one half the job away, from the start until `go`
 *   stopped    rank 1 prints `stopping PID`, and stops until it is continued
 *   idle       after one more trade rank 0 prints `idle`, and all wait for the file `done` */
#include "common.h"
#include <pthread.h>
#include <signal.h>

/* The flood is longer than ob1's 16-bit sequence numbers can put back in order. */
enum { THREADS = 4, FLOOD = 100000, LARGE = 300000 };

static void *trade(void *number) {
    static const size_t SIZES[] = {8, 1500, 20000, LARGE};
    int tag = (intptr_t)number;
    char *out = allocate(LARGE);
    for (int round = 0, more = 1; more; round++) {
        size_t size = SIZES[(round + tag) % COUNT(SIZES)];
        MPI_Request request;
        fill(out, size, seed_of(rank, tag, round));
        MPI_Isend(out, size, MPI_BYTE, !rank, tag, WORLD, &request);
        receive_pattern(size, seed_of(!rank, tag, round), !rank, tag, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        more = access("go", F_OK) != 0;
        if (rank == 0) MPI_Send(&more, 1, MPI_INT, 1, tag, WORLD);
        else MPI_Recv(&more, 1, MPI_INT, 0, tag, WORLD, MPI_STATUS_IGNORE);
        if (rank == 0 && tag == 0 && round == 3) printf("ready\n");
    }
    free(out);
    return NULL;
}

static void flood(void) {
    static int numbers[FLOOD];
    static MPI_Request requests[FLOOD];
    for (int i = 0; i < FLOOD; i++) {
        numbers[i] = rank == 0 ? i : -1;
        if (rank == 0) MPI_Isend(&numbers[i], 1, MPI_INT, 2, 0, WORLD, &requests[i]);
        else MPI_Recv(&numbers[i], 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
        REQUIRE(numbers[i] == i, "message %d came in place of %d", numbers[i], i);
    }
    if (rank == 0) MPI_Waitall(FLOOD, requests, MPI_STATUSES_IGNORE);
}

static void put_until_go(void) {
    int other = (rank + ranks / 2) % ranks;
    char *memory, *out = allocate(LARGE);
    MPI_Win window;
    MPI_Win_allocate(LARGE, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    for (int round = 0, more = 1; more; round++) {
        fill(out, LARGE, seed_of(rank, other, round));
        MPI_Win_fence(0, window);
        MPI_Put(out, LARGE, MPI_BYTE, other, 0, LARGE, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        check(memory, LARGE, seed_of(other, rank, round));
        more = access("go", F_OK) != 0;
        MPI_Bcast(&more, 1, MPI_INT, 0, WORLD);
        if (rank == 0 && round == 3) printf("ready\n");
    }
    MPI_Win_free(&window);
}

static void ask_and_answer(int other, unsigned pause) {
    if (rank == 0) {
        send_pattern(8, 1, other, 0, WORLD);
        sleep(pause);
        receive_pattern(LARGE, 2, other, 0, WORLD);
    } else if (rank == other) {
        receive_pattern(8, 1, 0, 0, WORLD);
        send_pattern(LARGE, 2, 0, 0, WORLD);
    }
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    const char *mode = argv[1];
    unsigned seconds = argc > 3 ? atoi(argv[3]) : 0;
    start(strcmp(mode, "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE);
    REQUIRE(!chdir(argv[2]), "no folder %s", argv[2]);
    if (!strcmp(mode, "threads")) {
        pthread_t threads[THREADS];
        for (intptr_t i = 0; i < THREADS; i++) REQUIRE(!pthread_create(&threads[i], NULL, trade, (void *)i), "no thread");
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    } else if (!strcmp(mode, "window")) {
        put_until_go();
    } else {
        ask_and_answer(1, 0);
        /* Lets the last ACKs arrive. */
        usleep(200000);
        if (rank == 0) printf("ready\n");
        if (rank == 1 && !strcmp(mode, "stopped")) {
            /* In one write, lest rank 0's line land inside it. */
            dprintf(STDOUT_FILENO, "stopping %d\n", getpid());
            raise(SIGSTOP);
        }
        await_file("go");
        if (rank == 1 && !strcmp(mode, "receiver")) sleep(seconds);
        if (rank != 1 && !strcmp(mode, "stranger")) flood();
        ask_and_answer(ranks - 1, strcmp(mode, "sender") ? 0 : seconds);
        if (!strcmp(mode, "idle")) {
            if (rank == 0) printf("idle\n");
            await_file("done");
        }
    }
    if (rank == 0) printf("passed %s\n", mode);
    return MPI_Finalize();
}
