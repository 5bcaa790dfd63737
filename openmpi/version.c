/* Which Open MPI has loaded the component. Its loader checks nothing that differs between series. */
#include "version.h"

#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#include "opal/runtime/opal.h"

version_t btl_seqlane_running_version(void) {
    version_t running;
    if (sscanf(opal_version_string, "%u.%u.%u", &running.major, &running.minor, &running.release) == 3) return running;
    /* A site can replace that string with any text. */
    return (version_t){OPAL_MAJOR_VERSION, OPAL_MINOR_VERSION, OPAL_RELEASE_VERSION};
}

/* Calls nothing of Open MPI's, whose structs may not be the ones that we were compiled with. */
bool btl_seqlane_check_series(void) {
    version_t running = btl_seqlane_running_version();
    if (running.major == OPAL_MAJOR_VERSION && running.minor == OPAL_MINOR_VERSION) return true;
    char host[64] = "";
    gethostname(host, sizeof host - 1);
    Dl_info file = {.dli_fname = "mca_btl_seqlane.so"};
    dladdr(&btl_seqlane_module, &file);
    fprintf(stderr,
            "seqlane: on %s: %s was built for Open MPI %d.%d, and stays off under Open MPI %s. Rebuild it with "
            "`make install MPICC=` and the path of this Open MPI's mpicc, or remove that file.\n",
            host, file.dli_fname, OPAL_MAJOR_VERSION, OPAL_MINOR_VERSION, opal_version_string);
    return false;
}
