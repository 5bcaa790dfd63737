/* A process falls silent once it has received all that was sent to it. It prints `stopping PID` first.
 *
 *   paused rank                       rank 1 stops until it is continued, while rank 0 waits for its message
 *   paused child HOST SIGNAL FOLDER   a child, spawned there, disconnects and raises SIGNAL. Its parent prints
 *                                     `traded`, sends a last message once the file `go` is in FOLDER, disconnects,
 *                                     and stays in MPI until `done` is there. */
#include "common.h"
#include <signal.h>

static void trade(int is_first, int other, uint64_t seed, MPI_Comm comm) {
    if (is_first) send_pattern(300000, seed, other, 0, comm);
    receive_pattern(300000, seed + is_first, other, 0, comm);
    if (!is_first) send_pattern(300000, seed + 1, other, 0, comm);
}

static void fall_silent(int signal) {
    printf("stopping %d\n", getpid());
    raise(signal);
}

static void parent(char **argv) {
    /* The child starts through `env` so that it finds the component as its parent did. */
    const char *path = getenv("OMPI_MCA_mca_base_component_path");
    char *setting;
    REQUIRE(asprintf(&setting, "OMPI_MCA_mca_base_component_path=%s", path ? path : "SYSTEM_DEFAULT") > 0, "no memory");
    MPI_Info info;
    MPI_Comm child;
    MPI_Info_create(&info);
    MPI_Info_set(info, "host", argv[2]);
    MPI_Comm_spawn("env", (char *[]){setting, argv[0], argv[3], NULL}, 1, info, 0, MPI_COMM_SELF, &child,
                   MPI_ERRCODES_IGNORE);
    trade(1, 0, 0, child);
    printf("traded\n");
    REQUIRE(!chdir(argv[4]), "no folder %s", argv[4]);
    await_file("go");
    send_pattern(8, 2, 0, 0, child);
    MPI_Comm_disconnect(&child);
    int found;
    for (double began = now(); access("done", F_OK); usleep(1000)) {
        REQUIRE(now() - began < 30, "`done` did not appear");
        MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &found, MPI_STATUS_IGNORE);
    }
    printf("passed parent\n");
    MPI_Info_free(&info);
    free(setting);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm other;
    MPI_Comm_get_parent(&other);
    if (other != MPI_COMM_NULL) {
        trade(0, 0, 0, other);
        receive_pattern(8, 2, 0, 0, other);
        MPI_Comm_disconnect(&other);
        fall_silent(atoi(argv[1]));
    } else if (argc == 5 && !strcmp(argv[1], "child")) {
        if (rank == 0) parent(argv);
    } else {
        REQUIRE(argc == 2 && !strcmp(argv[1], "rank") && ranks == 2, "unknown mode, or not two ranks");
        trade(rank == 0, !rank, 0, WORLD);
        if (rank == 1) {
            usleep(200000);
            fall_silent(SIGSTOP);
        }
        trade(rank == 1, !rank, 2, WORLD);
        if (rank == 0) printf("passed rank\n");
    }
    return MPI_Finalize();
}
