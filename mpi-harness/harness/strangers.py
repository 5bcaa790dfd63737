"""Preloaded libraries that make the Open MPI under test look like one that the component does not know, or
the component like one of another release."""

from pathlib import Path

from .process import run

# The source, and part of the reason that the component should give.
KINDS = {
    "series": (
        """int PMPI_Get_library_version(char *text, int *length) {
            *length = sprintf(text, "Open MPI v9.7.1, package: future");
            return 0;
        }""",
        "9.7.1 is not of the series",
    ),
    # --enable-debug adds 24 bytes to each object. They only go to waste here.
    "debug": (
        """__attribute__((constructor)) static void grow(void) {
            size_t *class = dlsym(RTLD_DEFAULT, "opal_object_t_class");
            if (class) class[7] += 24;
        }""",
        "another layout of opal_object_t",
    ),
    # An address starts with its wire version.
    "release": (
        """#include <string.h>
        int PMIx_Put(unsigned char scope, const char *key, char **value) {
            if (!strncmp(key, "btl.seqlane", 11)) value[1][0] = 5;
            return ((__typeof__(PMIx_Put) *)dlsym(RTLD_NEXT, "PMIx_Put"))(scope, key, value);
        }""",
        "wire version 5",
    ),
}


def build(kind: str, folder: Path) -> tuple[dict[str, str], str]:
    """The variable that preloads one, and the reason."""
    source, reason = KINDS[kind]
    (folder / "stranger.c").write_text(f"#include <dlfcn.h>\n#include <stdio.h>\n{source}\n")
    run("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", folder / "stranger.so", folder / "stranger.c", "-ldl")
    return {"LD_PRELOAD": str(folder / "stranger.so")}, reason
