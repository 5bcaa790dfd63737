/* yardstick SECONDS TEST...: two-rank measurements that know nothing of the transport under them.
 *
 * A test is KIND_SIZE, such as lat_8, bw_64k or bibw_1m, and runs for SECONDS. Prints `name value` lines.
 *   lat    half a round trip in microseconds: median, mean, 99th and 99.9th percentile
 *   bw     MB/s, 64 messages in flight        bibw   the same both ways at once, summed
 *   rate   million messages a second, 64 in flight
 *   lone, exchange   microseconds for one message, or for one each way at once: the median of short batches
 * Each rank pins itself to a core of its own.
 *
 * yardstick SECONDS --turns FOLDER: each rank sleeps until it reads a test, or `end`, from the FIFO ordersRANK there.
 * The lines go to the FIFO `answers`, where each rank also says `ready` at the start and after each test. It then
 * stays in MPI until it reads `rest`, since a transport without a thread may yet have to resend. */
#include "timing.h"
#include <poll.h>

enum { WINDOW = 64, MAX_SAMPLES = 1 << 20, DATA = 1, VERDICT = 2 };

static double budget;

/* The last message carries the VERDICT tag, so rank 1 learns of the end without an extra round. */
static void latency(const char *name, size_t size) {
    enum { WARM_UP = 10 };
    static double samples[MAX_SAMPLES];
    char *message = allocate(size);
    double began = MPI_Wtime(), total = 0;
    int count = 0;
    for (uint64_t round = 0;; round++) {
        MPI_Status status;
        if (rank == 1) {
            MPI_Recv(message, size, MPI_BYTE, 0, MPI_ANY_TAG, WORLD, &status);
            if (status.MPI_TAG == VERDICT) break;
            MPI_Send(message, size, MPI_BYTE, 0, DATA, WORLD);
            continue;
        }
        if (round == WARM_UP) began = MPI_Wtime();
        if (count == MAX_SAMPLES || (count > 0 && MPI_Wtime() - began > budget)) {
            MPI_Send(message, 0, MPI_BYTE, 1, VERDICT, WORLD);
            break;
        }
        stamp(message, size, round);
        double sent = MPI_Wtime();
        MPI_Send(message, size, MPI_BYTE, 1, DATA, WORLD);
        stamp(message, size, ~round);
        MPI_Recv(message, size, MPI_BYTE, 1, DATA, WORLD, &status);
        double half = (MPI_Wtime() - sent) * 5e5;
        check_stamps(message, size, round);
        if (round >= WARM_UP) total += samples[count++] = half;
    }
    if (rank == 0) {
        qsort(samples, count, sizeof *samples, ascending);
        printf("%s_p50 %.2f\n%s_mean %.2f\n", name, samples[count / 2], name, total / count);
        printf("%s_p99 %.2f\n", name, samples[(int)(count * 0.99)]);
        printf("%s_p999 %.2f\n", name, samples[(int)(count * 0.999)]);
    }
    free(message);
}

/* Returns messages a second. Each message in flight has a buffer of its own. The first round is not timed. */
static double stream(size_t size, int both_ways) {
    int sending = rank == 0 || both_ways, receiving = rank == 1 || both_ways;
    char *out = allocate(WINDOW * size), *in = allocate(WINDOW * size);
    MPI_Request requests[2 * WINDOW];
    static MPI_Status statuses[2 * WINDOW];
    double began = 0;
    uint64_t round = 0;
    for (int more = 1; more; round++) {
        int count = 0;
        for (int i = 0; receiving && i < WINDOW; i++)
            MPI_Irecv(in + i * size, size, MPI_BYTE, !rank, DATA, WORLD, &requests[count++]);
        for (int i = 0; sending && i < WINDOW; i++) {
            stamp(out + i * size, size, round * WINDOW + i);
            MPI_Isend(out + i * size, size, MPI_BYTE, !rank, DATA, WORLD, &requests[count++]);
        }
        MPI_Waitall(count, requests, statuses);
        for (int i = 0; receiving && i < WINDOW; i++) check_stamps(in + i * size, size, round * WINDOW + i);
        if (rank == 1) {
            more = round == 0 || MPI_Wtime() - began < budget;
            MPI_Send(&more, 1, MPI_INT, 0, VERDICT, WORLD);
        } else {
            MPI_Recv(&more, 1, MPI_INT, 1, VERDICT, WORLD, MPI_STATUS_IGNORE);
        }
        if (round == 0) began = MPI_Wtime();
    }
    double elapsed = MPI_Wtime() - began;
    free(out);
    free(in);
    return (round - 1) * WINDOW * (1 + both_ways) / elapsed;
}

/* Returns the seconds that the slower rank took. Lone messages go each way by turns. */
static double batch(char *out, char *in, size_t size, int is_exchange, int count) {
    MPI_Barrier(WORLD);
    double elapsed = -MPI_Wtime();
    for (int round = 0; round < count; round++) {
        int sending = is_exchange || rank == round % 2, receiving = is_exchange || !sending;
        if (sending) stamp(out, size, round);
        if (is_exchange)
            MPI_Sendrecv(out, size, MPI_BYTE, !rank, DATA, in, size, MPI_BYTE, !rank, DATA, WORLD, MPI_STATUS_IGNORE);
        else if (sending) MPI_Send(out, size, MPI_BYTE, !rank, DATA, WORLD);
        else MPI_Recv(in, size, MPI_BYTE, !rank, DATA, WORLD, MPI_STATUS_IGNORE);
        if (receiving) check_stamps(in, size, round);
    }
    elapsed += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return elapsed;
}

static void one_message(const char *name, size_t size, int is_exchange) {
    enum { BATCHES = 9 };
    char *out = memset(allocate(size), 1, size), *in = memset(allocate(size), 1, size);
    double times[BATCHES];
    int count = 2;
    batch(out, in, size, is_exchange, count);
    while (batch(out, in, size, is_exchange, count) < budget / (BATCHES + 1)) count *= 2;
    for (int i = 0; i < BATCHES; i++) times[i] = batch(out, in, size, is_exchange, count) / count;
    qsort(times, BATCHES, sizeof *times, ascending);
    if (rank == 0) printf("%s %.2f\n", name, times[BATCHES / 2] * 1e6);
    free(out);
    free(in);
}

static void measure(const char *name) {
    char kind[9], unit = 0;
    size_t size;
    REQUIRE(sscanf(name, "%8[a-z]_%zu%c", kind, &size, &unit) >= 2 && strchr("km", unit), "unknown test %s", name);
    size <<= unit == 'm' ? 20 : unit == 'k' ? 10 : 0;
    if (!strcmp(kind, "lat")) {
        latency(name, size);
        return;
    }
    if (!strcmp(kind, "lone") || !strcmp(kind, "exchange")) {
        one_message(name, size, !strcmp(kind, "exchange"));
        return;
    }
    int is_rate = !strcmp(kind, "rate"), both_ways = !strcmp(kind, "bibw");
    REQUIRE(is_rate || both_ways || !strcmp(kind, "bw"), "unknown test %s", name);
    double millions = stream(size, both_ways) / 1e6;
    if (rank == 0) printf("%s %.6g\n", name, is_rate ? millions : millions * size);
}

static void take_turns(const char *folder) {
    char name[32];
    snprintf(name, sizeof name, "orders%d", rank);
    FILE *orders = chdir(folder) ? NULL : fopen(name, "r");
    REQUIRE(orders && freopen("answers", "w", stdout), "no FIFOs in %s", folder);
    for (;;) {
        printf("ready\n");
        fflush(stdout);
        struct pollfd order = {.fd = fileno(orders), .events = POLLIN};
        for (int found; poll(&order, 1, 0) == 0;) MPI_Iprobe(MPI_ANY_SOURCE, DATA, WORLD, &found, MPI_STATUS_IGNORE);
        if (fscanf(orders, " rest %31s", name) != 1 || !strcmp(name, "end")) break;
        MPI_Barrier(WORLD);
        measure(name);
    }
    fclose(orders);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks == 2 && argc > 2, "needs two ranks, the seconds for each test, and tests");
    pin();
    budget = atof(argv[1]);
    if (argc == 4 && !strcmp(argv[2], "--turns")) {
        take_turns(argv[3]);
        return MPI_Finalize();
    }
    for (int arg = 2; arg < argc; arg++) {
        MPI_Barrier(WORLD);
        measure(argv[arg]);
    }
    return MPI_Finalize();
}
