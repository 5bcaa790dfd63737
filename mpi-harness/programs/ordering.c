/* ordering FOLDER COUNT SECONDS: rank 0 posts that many numbered sends over that time, while another of its threads
 * waits in MPI_Recv. It prints `ready` once it has reached rank 1, and starts when the file `go` is in FOLDER. */
#include "common.h"
#include <pthread.h>

enum { NUMBERS, GREETING, FAREWELL };

static void *await_farewell(void *unused) {
    receive_pattern(8, FAREWELL, 1, FAREWELL, WORLD);
    return unused;
}

static void send_numbers(long count, double seconds) {
    long *numbers = allocate(count * sizeof *numbers);
    MPI_Request *requests = allocate(count * sizeof *requests);
    pthread_t waiter;
    send_pattern(8, GREETING, 1, GREETING, WORLD);
    receive_pattern(8, GREETING, 1, GREETING, WORLD);
    REQUIRE(!pthread_create(&waiter, NULL, await_farewell, NULL), "no thread");
    puts("ready");
    await_file("go");
    const double began = now();
    for (long i = 0; i < count; i++) {
        while (now() - began < seconds * i / count) usleep(50);
        numbers[i] = i;
        MPI_Isend(&numbers[i], 1, MPI_LONG, 1, NUMBERS, WORLD, &requests[i]);
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    pthread_join(waiter, NULL);
    free(requests);
    free(numbers);
}

static void receive_numbers(long count) {
    receive_pattern(8, GREETING, 0, GREETING, WORLD);
    send_pattern(8, GREETING, 0, GREETING, WORLD);
    for (long i = 0, number; i < count; i++) {
        MPI_Recv(&number, 1, MPI_LONG, 0, NUMBERS, WORLD, MPI_STATUS_IGNORE);
        REQUIRE(number == i, "receive %ld got message %ld", i, number);
    }
    printf("in_order %ld\n", count);
    send_pattern(8, FAREWELL, 0, FAREWELL, WORLD);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_MULTIPLE);
    REQUIRE(argc == 4 && ranks == 2 && !chdir(argv[1]), "needs two ranks, a folder, a count and a time");
    if (rank == 0) send_numbers(atol(argv[2]), atof(argv[3]));
    else receive_numbers(atol(argv[2]));
    return MPI_Finalize();
}
