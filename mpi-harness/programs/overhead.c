/* overhead SECONDS: what a transport costs a rank that hardly uses it. Rank 0 trades one message with
 * each other rank, then prints the time of a poll, the CPU it uses while asleep, its peak memory, and
 * the time in MPI_Init and MPI_Finalize. The other ranks sleep meanwhile. */
#include "common.h"

static double cpu_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void measure_idle(double seconds) {
    usleep(seconds * 0.2e6);
    double began = now(), cpu_before = cpu_seconds();
    usleep(seconds * 0.4e6);
    printf("idle_cpu_percent %.3f\n", 100 * (cpu_seconds() - cpu_before) / (now() - began));
    long polls = 0;
    for (began = now(); now() - began < seconds * 0.3;)
        for (int i = 0, found; i < 100; i++, polls++) MPI_Iprobe(1, 1, WORLD, &found, MPI_STATUS_IGNORE);
    printf("poll_ns %.1f\n", (now() - began) / polls * 1e9);
}

int main(int argc, char **argv) {
    double began = now();
    start(MPI_THREAD_SINGLE);
    double init = now() - began;
    REQUIRE(ranks > 1 && argc == 2, "needs two ranks or more, and the seconds to idle");
    double seconds = atof(argv[1]);
    for (int peer = 1; rank == 0 && peer < ranks; peer++) {
        send_pattern(8, peer, peer, 0, WORLD);
        receive_pattern(8, peer, peer, 0, WORLD);
    }
    if (rank != 0) {
        receive_pattern(8, rank, 0, 0, WORLD);
        send_pattern(8, rank, 0, 0, WORLD);
    }
    MPI_Barrier(WORLD);
    if (rank == 0 && seconds > 0) measure_idle(seconds);
    else usleep(seconds * 1e6);
    MPI_Barrier(WORLD);
    began = now();
    MPI_Finalize();
    if (rank == 0) printf("init_finalize_ms %.2f\nresident_kib %ld\n", (init + now() - began) * 1e3, memory_kib("VmHWM"));
    return 0;
}
