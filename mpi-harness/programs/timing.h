/* What the timed programs share. */
#ifndef TIMING_H
#define TIMING_H

#include "common.h"
#include <sched.h>

/* Messages are stamped this often, and the stamps are checked: a check of every byte would be measured too. */
enum { STAMP_STRIDE = 4096 };

static inline void stamp(char *message, size_t size, uint64_t value) {
    for (size_t at = 0; at + sizeof value <= size; at += STAMP_STRIDE) {
        uint64_t mark = value + at;
        memcpy(message + at, &mark, sizeof mark);
    }
}

static inline void check_stamps(const char *message, size_t size, uint64_t value) {
    for (size_t at = 0; at + sizeof value <= size; at += STAMP_STRIDE) {
        uint64_t mark = value + at;
        REQUIRE(!memcmp(message + at, &mark, sizeof mark), "wrong payload at byte %zu of %zu", at, size);
    }
}

static inline int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* To a core of this rank's own. */
static inline void pin(void) {
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&own);
    for (int core = 0, place = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && place++ == rank) CPU_SET(core, &own);
    if (sched_setaffinity(0, sizeof own, &own)) perror("not pinned");
}

#endif
