/* pvars PREFIX: for each MPI_T counter with that prefix, prints how far it rises as rank 0 sends a mebibyte. */
#include "common.h"

static void print_if_named(int index, const char *prefix, MPI_T_pvar_session session) {
    char name[256], help[1024];
    int name_size = sizeof name, help_size = sizeof help, verbosity, class, binding, read_only, continuous, atomic, count;
    MPI_Datatype type;
    MPI_T_enum values;
    /* The variables of components that were closed keep their index, and answer with an error. */
    if (MPI_T_pvar_get_info(index, name, &name_size, &verbosity, &class, &type, &values, help, &help_size, &binding,
                            &read_only, &continuous, &atomic) != MPI_SUCCESS ||
        strncmp(name, prefix, strlen(prefix)))
        return;
    REQUIRE(class == MPI_T_PVAR_CLASS_COUNTER && type == MPI_UNSIGNED_LONG_LONG && binding == MPI_T_BIND_NO_OBJECT &&
                continuous && help_size > 1,
            "%s is not a described, continuous, unbound counter", name);
    MPI_T_pvar_handle handle;
    unsigned long long before, after;
    REQUIRE(MPI_T_pvar_handle_alloc(session, index, NULL, &handle, &count) == MPI_SUCCESS, "no handle for %s", name);
    REQUIRE(MPI_T_pvar_read(session, handle, &before) == MPI_SUCCESS, "cannot read %s", name);
    send_pattern(1 << 20, 0, 1, 0, WORLD);
    receive_pattern(8, 1, 1, 0, WORLD);
    REQUIRE(MPI_T_pvar_read(session, handle, &after) == MPI_SUCCESS && after >= before, "%s fell", name);
    printf("%s %llu\n", name + strlen(prefix), after - before);
    MPI_T_pvar_handle_free(session, &handle);
}

int main(int argc, char **argv) {
    enum { STOP = 1 };
    start(MPI_THREAD_SINGLE);
    REQUIRE(ranks == 2 && argc == 2, "needs two ranks and a prefix");
    int provided, variables;
    MPI_T_pvar_session session;
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    MPI_T_pvar_session_create(&session);
    MPI_T_pvar_get_num(&variables);
    if (rank == 0) {
        for (int index = 0; index < variables; index++) print_if_named(index, argv[1], session);
        MPI_Send(NULL, 0, MPI_BYTE, 1, STOP, WORLD);
    }
    while (rank == 1) {
        MPI_Status status;
        MPI_Probe(0, MPI_ANY_TAG, WORLD, &status);
        receive_pattern(received_size(&status), 0, 0, status.MPI_TAG, WORLD);
        if (status.MPI_TAG == STOP) break;
        send_pattern(8, 1, 0, 0, WORLD);
    }
    MPI_T_pvar_session_free(&session);
    MPI_T_finalize();
    return MPI_Finalize();
}
