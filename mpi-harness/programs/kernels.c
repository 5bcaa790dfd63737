/* kernels SECONDS [NAME...]: the communication steps that applications are made of, between two ranks.
 * Each runs for about SECONDS after a warm-up, and prints `name microseconds`: the mean time of a step. */
#include "timing.h"

enum { KIB = 1 << 10, MOST_MESSAGES = 6, ABSENT_TAG = 1000 };

static const struct kernel {
    const char *name;
    enum { EXCHANGE, SENDRECV, ALLREDUCE, PIPELINE } shape;
    size_t size;
    int messages;
    /* Between starting an exchange and waiting for it, or after a stage of a pipeline. */
    int work_us;
    /* Calls of MPI_Iprobe that find nothing, before the step. */
    int probes;
} KERNELS[] = {
    {"halo_1k", EXCHANGE, KIB, .messages = 6},
    {"halo_32k", EXCHANGE, 32 * KIB, .messages = 2},
    {"sendrecv_8k", SENDRECV, .size = 8 * KIB},
    {"allreduce_8", ALLREDUCE, .size = 8},
    {"poll_1000", SENDRECV, 8, .probes = 1000},
    {"exchange_4m", EXCHANGE, 4096 * KIB, .messages = 1},
    {"overlap_4k", EXCHANGE, 4 * KIB, .messages = 6, .work_us = 300},
    {"overlap_1m", EXCHANGE, 1024 * KIB, .messages = 1, .work_us = 9000},
    {"pipeline_512k", PIPELINE, 512 * KIB, .work_us = 4000},
};

static char *sent, *received;

static void work(int microseconds) {
    if (microseconds == 0) return;
    double until = now() + microseconds * 1e-6;
    while (now() < until) continue;
}

static void exchange(const struct kernel *kernel, uint64_t serial) {
    MPI_Request requests[2 * MOST_MESSAGES];
    static MPI_Status statuses[2 * MOST_MESSAGES];
    size_t size = kernel->size;
    int count = 0;
    for (int tag = 0; tag < kernel->messages; tag++) {
        stamp(sent + tag * size, size, serial + tag);
        MPI_Irecv(received + tag * size, size, MPI_BYTE, !rank, tag, WORLD, &requests[count++]);
    }
    for (int tag = 0; tag < kernel->messages; tag++)
        MPI_Isend(sent + tag * size, size, MPI_BYTE, !rank, tag, WORLD, &requests[count++]);
    work(kernel->work_us);
    MPI_Waitall(count, requests, statuses);
    for (int tag = 0; tag < kernel->messages; tag++) check_stamps(received + tag * size, size, serial + tag);
}

static void step(const struct kernel *kernel, uint64_t serial) {
    size_t size = kernel->size;
    for (int left = kernel->probes, found; left > 0; left--)
        MPI_Iprobe(!rank, ABSENT_TAG, WORLD, &found, MPI_STATUS_IGNORE);
    if (kernel->shape == EXCHANGE) {
        exchange(kernel, serial);
    } else if (kernel->shape == SENDRECV) {
        stamp(sent, size, serial);
        MPI_Sendrecv(sent, size, MPI_BYTE, !rank, 0, received, size, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
        check_stamps(received, size, serial);
    } else if (kernel->shape == ALLREDUCE) {
        uint64_t total;
        MPI_Allreduce(&serial, &total, 1, MPI_UINT64_T, MPI_SUM, WORLD);
        REQUIRE(total == 2 * serial, "wrong sum");
    } else if (rank == 0) {
        stamp(sent, size, serial);
        MPI_Send(sent, size, MPI_BYTE, 1, 0, WORLD);
        work(kernel->work_us);
    } else {
        MPI_Recv(received, size, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        check_stamps(received, size, serial);
        work(kernel->work_us);
    }
}

/* The seconds that the slower rank took. */
static double time_steps(const struct kernel *kernel, long steps) {
    static uint64_t serial;
    MPI_Barrier(WORLD);
    double began = now(), slower;
    while (steps-- > 0) step(kernel, serial += MOST_MESSAGES);
    double own = now() - began;
    MPI_Allreduce(&own, &slower, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return slower;
}

static void measure(const struct kernel *kernel, double seconds) {
    long steps = 1;
    double trial;
    while ((trial = time_steps(kernel, steps)) < seconds / 8 || steps < 2) steps *= 2;
    steps = 2 + steps * seconds / trial;
    double mean = time_steps(kernel, steps) / steps;
    if (rank == 0) printf("%s %.2f\n", kernel->name, mean * 1e6);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks == 2 && argc > 1, "needs two ranks, and the seconds for each kernel");
    pin();
    sent = allocate(4096 * KIB), received = allocate(4096 * KIB);
    for (const struct kernel *kernel = KERNELS; kernel < KERNELS + COUNT(KERNELS); kernel++) {
        int is_wanted = argc == 2;
        for (int arg = 2; arg < argc; arg++) is_wanted |= !strcmp(argv[arg], kernel->name);
        if (is_wanted) measure(kernel, atof(argv[1]));
    }
    return MPI_Finalize();
}
