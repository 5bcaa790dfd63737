/* traffic PATTERN SIZE ROUNDS|STOP_FILE: rounds of checked messages, as a load to break the network under.
 *
 *   pair: 0 to 1     star: 0 to and from each other rank     incast: each other rank to 0     alltoall
 *
 * Rank 0 prints `running` after the first round, and figures for the later rounds at the end. It paces
 * the rounds by talking to each rank itself, so other ranks talk to each other only if the pattern says so. */
#include "common.h"
#include <dirent.h>
#include <netinet/in.h>
#include <sys/socket.h>

enum { DATA, DONE, MORE };

static const char *shape;

static int sends(int from, int to) {
    if (from == to) return 0;
    if (!strcmp(shape, "pair")) return from == 0 && to == 1;
    if (!strcmp(shape, "star")) return from == 0 || to == 0;
    if (!strcmp(shape, "incast")) return to == 0;
    REQUIRE(!strcmp(shape, "alltoall"), "unknown pattern %s", shape);
    return 1;
}

static void exchange(char *out, char *in, size_t size, int round) {
    MPI_Request requests[2 * ranks];
    MPI_Status statuses[2 * ranks];
    int count = 0;
    for (int peer = 0; peer < ranks; peer++)
        if (sends(peer, rank)) MPI_Irecv(in + peer * size, size, MPI_BYTE, peer, DATA, WORLD, &requests[count++]);
    for (int step = 1; step < ranks; step++) {
        int peer = (rank + step) % ranks;
        if (!sends(rank, peer)) continue;
        fill(out + peer * size, size, seed_of(rank, peer, round));
        MPI_Isend(out + peer * size, size, MPI_BYTE, peer, DATA, WORLD, &requests[count++]);
    }
    MPI_Waitall(count, requests, statuses);
    for (int peer = 0; peer < ranks; peer++)
        if (sends(peer, rank)) check(in + peer * size, size, seed_of(peer, rank, round));
}

/* Gives every rank the `more` of rank 0, once all have finished the round. */
static int agree(int more) {
    if (rank != 0) {
        MPI_Sendrecv(NULL, 0, MPI_INT, 0, DONE, &more, 1, MPI_INT, 0, MORE, WORLD, MPI_STATUS_IGNORE);
        return more;
    }
    for (int peer = 1; peer < ranks; peer++) MPI_Recv(NULL, 0, MPI_INT, peer, DONE, WORLD, MPI_STATUS_IGNORE);
    for (int peer = 1; peer < ranks; peer++) MPI_Send(&more, 1, MPI_INT, peer, MORE, WORLD);
    return more;
}

static int udp_sockets(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(folder));) {
        int protocol;
        socklen_t size = sizeof protocol;
        count += !getsockopt(atoi(entry->d_name), SOL_SOCKET, SO_PROTOCOL, &protocol, &size) && protocol == IPPROTO_UDP;
    }
    closedir(folder);
    return count;
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    REQUIRE(argc == 4, "needs a pattern, a size, and a number of rounds or a file that stops them");
    shape = argv[1];
    size_t size = strtoull(argv[2], NULL, 10);
    int limit = atoi(argv[3]), rounds = 0, flows = 0;
    char *out = allocate(size * ranks), *in = allocate(size * ranks);
    double began = 0, longest = 0;
    long resident = 0;
    for (int more = 1; more;) {
        double round_began = now();
        exchange(out, in, size, rounds++);
        more = agree(limit ? rounds < limit : access(argv[3], F_OK) != 0);
        if (rounds > 1) {
            if (now() - round_began > longest) longest = now() - round_began;
        } else if (rank == 0) {
            printf("running\n");
            resident = memory_kib("VmRSS");
            began = now();
        }
    }
    for (int pair = 0; pair < ranks * ranks; pair++) flows += sends(pair / ranks, pair % ranks);
    if (rank == 0) {
        printf("rounds %d\nlongest_round_ms %.2f\n", rounds, longest * 1e3);
        printf("mb_per_s %.1f\n", (rounds - 1.0) * flows * size / (now() - began) / 1e6);
        printf("udp_sockets %d\ngrowth_kib %ld\n", udp_sockets(), memory_kib("VmHWM") - resident);
    }
    return MPI_Finalize();
}
