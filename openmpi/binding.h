#pragma once

#include <limits.h>
#include <sys/uio.h>

#include "abi/btl.h"
#include "abi/mpi.h"
#include "abi/pmix.h"

#define SYMBOL(first, last, name, ...) extern __attribute__((visibility("hidden"))) __typeof__(__VA_ARGS__) *name;
#include "abi/symbols.h"
#undef SYMBOL

typedef struct {
    unsigned major, minor, release;
} version_t;

/* Of the Open MPI that has loaded us. */
extern version_t btl_seqlane_running;

/* Returns NULL, or why we cannot work in this process. Even then it looks up what every release has. */
const char *btl_seqlane_bind(void);
