/* device [CASE...]: buffers on a pretended GPU, between two ranks. Needs Open MPI 5.0 or later.
 *
 * The device's memory faults when touched. Only the accelerator functions, which this program replaces, know of
 * a second view of it. */
#include "common.h"
#include <dlfcn.h>
#include <sys/mman.h>

enum { CAPACITY = 16 << 20 };
static const size_t SIZES[] = {1, 8, 200, 257, 1400, 9000, 65400, 65536, 131072, 300000, 4 << 20};

static char *device, *view, *host;

/* The start of opal_accelerator_base_module_t. */
struct accelerator {
    int (*check_addr)(const void *address, int *device_id, uint64_t *flags);
    void *streams_and_events[5];
#if OMPI_MAJOR_VERSION >= 6
    void *more_of_them[2];
#endif
    int (*mem_copy)(int to_id, int from_id, void *to, const void *from, size_t size, int direction);
#if OMPI_MAJOR_VERSION >= 6
    void *mem_move_async;
#endif
    int (*mem_move)(int to_id, int from_id, void *to, const void *from, size_t size, int direction);
};

static int is_on_device(const void *address) { return (uintptr_t)address - (uintptr_t)device < CAPACITY; }

static void *visible(const void *address) {
    return is_on_device(address) ? view + ((char *)address - device) : (void *)address;
}

static int check_addr(const void *address, int *device_id, uint64_t *flags) {
    *device_id = 0;
    *flags = 0;
    return is_on_device(address);
}

static int copy(int to_id, int from_id, void *to, const void *from, size_t size, int direction) {
    (void)to_id, (void)from_id, (void)direction;
    memmove(visible(to), visible(from), size);
    return 0;
}

static void install_device(void) {
    int file = memfd_create("device", 0);
    REQUIRE(file >= 0 && !ftruncate(file, CAPACITY), "no memory for the device");
    device = mmap(NULL, CAPACITY, PROT_NONE, MAP_SHARED, file, 0);
    view = mmap(NULL, CAPACITY, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    struct accelerator *accelerator = dlsym(RTLD_DEFAULT, "opal_accelerator");
    REQUIRE(accelerator && device != MAP_FAILED && view != MAP_FAILED, "this MPI has no accelerator functions");
    accelerator->check_addr = check_addr;
    accelerator->mem_copy = accelerator->mem_move = copy;
}

/* Calls `transfer` for each size, with this rank's buffer, for each pairing that has a device in it. */
static void for_each_pairing(void (*transfer)(char *buffer, size_t size, uint64_t seed)) {
    for (int on_device = 1; on_device <= 3; on_device++)
        for (size_t i = 0; i < COUNT(SIZES); i++)
            transfer(on_device >> rank & 1 ? device : host, SIZES[i], on_device * 100 + i);
}

static void send_in_each_mode(char *buffer, size_t size, uint64_t seed) {
    for (int mode = 0; mode < 3; mode++, seed += 1000) {
        MPI_Request request = MPI_REQUEST_NULL;
        if (rank == 0) fill(visible(buffer), size, seed);
        if (rank == 1) MPI_Irecv(buffer, size, MPI_BYTE, 0, 0, WORLD, &request);
        else if (mode == 0) MPI_Send(buffer, size, MPI_BYTE, 1, 0, WORLD);
        else if (mode == 1) MPI_Ssend(buffer, size, MPI_BYTE, 1, 0, WORLD);
        else MPI_Isend(buffer, size, MPI_BYTE, 1, 0, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        check(visible(buffer), size, seed);
    }
}

static void send_every_other_word(char *buffer, size_t size, uint64_t seed) {
    size_t words = size / 8 + 1;
    uint64_t *seen = visible(buffer);
    MPI_Datatype every_other;
    MPI_Type_vector(words, 1, 2, MPI_UINT64_T, &every_other);
    MPI_Type_commit(&every_other);
    for (size_t i = 0; i < 2 * words; i++) seen[i] = rank == 0 ? pattern(seed, i) : 0;
    if (rank == 0) MPI_Send(buffer, 1, every_other, 1, 0, WORLD);
    else MPI_Recv(buffer, 1, every_other, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (size_t i = 0; i < 2 * words && rank == 1; i++)
        REQUIRE(seen[i] == (i % 2 ? 0 : pattern(seed, i)), "word %zu is wrong", i);
    MPI_Type_free(&every_other);
}

static void contiguous(void) { for_each_pairing(send_in_each_mode); }
static void strided(void) { for_each_pairing(send_every_other_word); }

/* Puts from the device and gets to it, with a window in host memory. */
static void origin(void) {
    MPI_Win window;
    MPI_Win_create(host, CAPACITY, 1, MPI_INFO_NULL, WORLD, &window);
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        fill(view, SIZES[i], seed_of(rank, 0, i));
        MPI_Win_fence(0, window);
        MPI_Put(device, SIZES[i], MPI_BYTE, !rank, 0, SIZES[i], MPI_BYTE, window);
        MPI_Win_fence(0, window);
        check(host, SIZES[i], seed_of(!rank, 0, i));
        memset(view, 0, SIZES[i]);
        MPI_Get(device, SIZES[i], MPI_BYTE, !rank, 0, SIZES[i], MPI_BYTE, window);
        MPI_Win_fence(0, window);
        check(view, SIZES[i], seed_of(rank, 0, i));
    }
    MPI_Win_free(&window);
}

static void refused_window(void) {
    MPI_Win window;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    REQUIRE(MPI_Win_create(device, 4096, 1, MPI_INFO_NULL, WORLD, &window) != MPI_SUCCESS, "a window was made");
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    REQUIRE(MPI_Win_attach(window, device, 4096) != MPI_SUCCESS, "device memory was attached");
    MPI_Win_free(&window);
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {
        {"contiguous", contiguous}, {"strided", strided}, {"origin", origin}, {"refused_window", refused_window}};
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks == 2, "needs two ranks");
    host = allocate(CAPACITY);
    install_device();
    run_cases(CASES, COUNT(CASES), argc, argv);
    return MPI_Finalize();
}
