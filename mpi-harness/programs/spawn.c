/* spawn HOST TIMES [COMPONENT_PATH]: spawns a child there, trades messages with it and disconnects, that many
 * times. The last message before each MPI_Comm_disconnect, which drives no progress, is still in flight. */
#include "common.h"

static void converse(MPI_Comm other, int is_parent) {
    static const size_t SIZES[] = {300000, 20000, 8};
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        if (!is_parent) receive_pattern(SIZES[i], i, 0, 0, other);
        send_pattern(SIZES[i], i + !is_parent, 0, 0, other);
        if (is_parent) receive_pattern(SIZES[i], i + 1, 0, 0, other);
    }
    for (int i = 0; i < 30; i++) {
        if (is_parent) send_pattern(1200, i, 0, 0, other);
        else receive_pattern(1200, i, 0, 0, other);
    }
    MPI_Comm_disconnect(&other);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm other;
    MPI_Comm_get_parent(&other);
    if (other != MPI_COMM_NULL) {
        converse(other, 0);
        return MPI_Finalize();
    }
    REQUIRE(argc >= 3, "needs a host and a count");
    /* The child starts through `env` so that it finds the component as its parent did. */
    const char *path = argc > 3 ? argv[3] : getenv("OMPI_MCA_mca_base_component_path");
    char *setting;
    REQUIRE(asprintf(&setting, "OMPI_MCA_mca_base_component_path=%s", path ? path : "SYSTEM_DEFAULT") > 0, "no memory");
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "host", argv[1]);
    int children = 0;
    for (; rank == 0 && children < atoi(argv[2]); children++) {
        MPI_Comm_spawn("env", (char *[]){setting, argv[0], NULL}, 1, info, 0, MPI_COMM_SELF, &other, MPI_ERRCODES_IGNORE);
        converse(other, 1);
    }
    if (rank == 0) printf("children %d\n", children);
    MPI_Info_free(&info);
    free(setting);
    return MPI_Finalize();
}
