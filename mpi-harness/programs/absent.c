/* Rank 0 talks to a rank 1 that is away from MPI, or is away itself.
 *
 *   absent sender FOLDER      0 sends, then stays outside MPI until a file shows that 1 has the message
 *   absent finalize           each sends a last burst and finalizes at once
 *   absent receiver SECONDS   1 stays outside MPI while 0 sends it 128 MiB in small and large messages
 *   absent killed             1 stops answering for good while 0 sends to it
 *   absent vanished           likewise, after its transport has acknowledged all; 0 sends again only later */
#include "common.h"
#include <signal.h>

static const size_t SIZES[] = {8, 1000, 4000, 30000, 300000};

static void sender(const char *folder) {
    enum { ROUNDS = 100 };
    double longest = 0;
    for (int round = 0; round < ROUNDS; round++) {
        char path[4096];
        size_t size = SIZES[round % COUNT(SIZES)];
        snprintf(path, sizeof path, "%s/received-%d", folder, round);
        MPI_Barrier(WORLD);
        if (rank == 0) {
            send_pattern(size, round, 1, 0, WORLD);
            double left = now();
            await_file(path);
            if (now() - left > longest) longest = now() - left;
        } else {
            receive_pattern(size, round, 0, 0, WORLD);
            create_file(path);
        }
    }
    if (rank == 0) printf("rounds %d\nlongest_delay_ms %.2f\n", ROUNDS, longest * 1e3);
}

static void last_words(void) {
    for (int i = 0; i < 20; i++) {
        size_t size = SIZES[i % 3];
        if (rank == 0) send_pattern(size, i, 1, 0, WORLD);
        else receive_pattern(size, i, 0, 0, WORLD);
    }
    if (rank == 1) printf("received 20\n");
}

/* Prints how far each rank's resident memory rose while the receiver was away. */
static void receiver(double seconds) {
    enum { SMALL = 4000, SMALLS = 16384, LARGE = 64 << 20 };
    char *message = allocate(LARGE);
    fill(message, LARGE, rank);
    MPI_Barrier(WORLD);
    long before = memory_kib("VmRSS");
    if (rank == 0) {
        for (int i = 0; i < SMALLS; i++) send_pattern(SMALL, i, 1, 0, WORLD);
        MPI_Send(message, LARGE, MPI_BYTE, 1, 0, WORLD);
        printf("sender_growth_kib %ld\n", memory_kib("VmHWM") - before);
    } else {
        usleep(seconds * 1e6);
        printf("receiver_growth_kib %ld\n", memory_kib("VmHWM") - before);
        for (int i = 0; i < SMALLS; i++) receive_pattern(SMALL, i, 0, 0, WORLD);
        MPI_Recv(message, LARGE, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        check(message, LARGE, 0);
    }
    free(message);
}

/* mpirun would end the job as soon as it saw a rank die. A stopped one is as silent, and only the
 * transport can notice. */
static void killed(void) {
    MPI_Barrier(WORLD);
    if (rank == 1) raise(SIGSTOP);
    /* If it acknowledged a send first, it would owe nothing. */
    usleep(300000);
    for (int i = 0; i < 100; i++) send_pattern(1 << 20, i, 1, 0, WORLD);
    REQUIRE(0, "sends to a dead rank succeeded");
}

static void vanished(void) {
    MPI_Barrier(WORLD);
    if (rank == 1) {
        usleep(200000);
        raise(SIGSTOP);
    }
    sleep(2);
    MPI_Ssend(&rank, 1, MPI_INT, 1, 0, WORLD);
    REQUIRE(0, "a dead rank received a message");
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks == 2 && argc > 1, "needs two ranks and a mode");
    if (!strcmp(argv[1], "sender") && argc == 3) sender(argv[2]);
    else if (!strcmp(argv[1], "receiver") && argc == 3) receiver(atof(argv[2]));
    else if (!strcmp(argv[1], "finalize")) last_words();
    else if (!strcmp(argv[1], "killed")) killed();
    else if (!strcmp(argv[1], "vanished")) vanished();
    else REQUIRE(0, "unknown mode");
    return MPI_Finalize();
}
