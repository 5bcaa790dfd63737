/* What the MPI programs share: failing loudly, and payloads in which every byte can be checked. */
#ifndef COMMON_H
#define COMMON_H

#define _GNU_SOURCE
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define COUNT(array) (sizeof(array) / sizeof *(array))

static int rank, ranks;

#define REQUIRE(condition, ...)                                                        \
    do {                                                                               \
        if (!(condition)) {                                                            \
            fprintf(stderr, "FAILED on rank %d, %s:%d: ", rank, __FILE__, __LINE__);   \
            fprintf(stderr, __VA_ARGS__);                                              \
            fputc('\n', stderr);                                                       \
            MPI_Abort(WORLD, 1);                                                       \
            exit(1);                                                                   \
        }                                                                              \
    } while (0)

static inline void start(int thread_level) {
    int provided;
    MPI_Init_thread(NULL, NULL, thread_level, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    setvbuf(stdout, NULL, _IOLBF, 0);
    REQUIRE(provided >= thread_level, "thread level %d, not %d", provided, thread_level);
}

/* One clock for all ranks, as long as all hosts are namespaces of one machine. */
static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline void *allocate(size_t size) {
    void *memory = calloc(1, size + 1);
    REQUIRE(memory, "no memory for %zu bytes", size);
    return memory;
}

/* A figure of /proc/self/status, such as VmHWM. */
static inline long memory_kib(const char *field) {
    char line[256];
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status))
        if (!strncmp(line, field, strlen(field))) kib = atol(line + strlen(field) + 1);
    if (status) fclose(status);
    REQUIRE(kib > 0, "/proc/self/status has no %s", field);
    return kib;
}

/* A seed that differs for each message of each pair of ranks. */
static inline uint64_t seed_of(int from, int to, uint64_t message) {
    return ((uint64_t)from << 52) + ((uint64_t)to << 40) + message;
}

/* Depends on both the seed and the place, so that stale, swapped and shifted bytes all show. */
static inline uint64_t pattern(uint64_t seed, size_t word) {
    uint64_t mixed = (seed * 0xd1342543de82ef95u + word + 1) * 0x9e3779b97f4a7c15u;
    return mixed ^ (mixed >> 32);
}

static inline void fill(void *buffer, size_t size, uint64_t seed) {
    for (size_t word = 0; word < size / 8; word++) {
        uint64_t value = pattern(seed, word);
        memcpy((char *)buffer + word * 8, &value, 8);
    }
    uint64_t tail = pattern(seed, size / 8);
    memcpy((char *)buffer + size / 8 * 8, &tail, size % 8);
}

static inline void check(const void *buffer, size_t size, uint64_t seed) {
    for (size_t word = 0; word < size / 8; word++) {
        uint64_t value = pattern(seed, word);
        REQUIRE(!memcmp((const char *)buffer + word * 8, &value, 8), "wrong payload at byte %zu of %zu", word * 8, size);
    }
    uint64_t tail = pattern(seed, size / 8);
    REQUIRE(!memcmp((const char *)buffer + size / 8 * 8, &tail, size % 8), "wrong payload at the end of %zu", size);
}

static inline size_t received_size(MPI_Status *status) {
    MPI_Count size;
    MPI_Get_elements_x(status, MPI_BYTE, &size);
    return size;
}

static inline void send_pattern(size_t size, uint64_t seed, int to, int tag, MPI_Comm comm) {
    void *message = allocate(size);
    fill(message, size, seed);
    MPI_Send(message, size, MPI_BYTE, to, tag, comm);
    /* The buffer is ours again: a transport that still reads it now sends the wrong bytes. */
    explicit_bzero(message, size);
    free(message);
}

static inline void receive_pattern(size_t size, uint64_t seed, int from, int tag, MPI_Comm comm) {
    MPI_Status status;
    void *message = allocate(size);
    MPI_Recv(message, size, MPI_BYTE, from, tag, comm, &status);
    REQUIRE(received_size(&status) == size, "%zu bytes arrived, not %zu", received_size(&status), size);
    check(message, size, seed);
    free(message);
}

/* Waits outside MPI, so that only a background thread can move data meanwhile. */
static inline void await_file(const char *path) {
    for (double began = now(); access(path, F_OK); usleep(200))
        REQUIRE(now() - began < 30, "%s did not appear while this rank stayed outside MPI", path);
}

static inline void create_file(const char *path) {
    FILE *file = fopen(path, "w");
    REQUIRE(file, "cannot create %s", path);
    fclose(file);
}

struct test_case {
    const char *name;
    void (*run)(void);
};

/* Runs the cases that argv names, or all of them. Rank 0 prints `passed NAME` once every rank has. */
static inline void run_cases(const struct test_case *cases, size_t count, int argc, char **argv) {
    for (size_t i = 0; i < count; i++) {
        int wanted = argc < 2;
        for (int arg = 1; arg < argc; arg++) wanted |= !strcmp(argv[arg], cases[i].name);
        if (!wanted) continue;
        cases[i].run();
        MPI_Barrier(WORLD);
        if (rank == 0) printf("passed %s\n", cases[i].name);
    }
}

#endif
