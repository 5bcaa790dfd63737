/* Open MPI 5.0's installed headers include this one, which it does not install. */
#include <sched.h>

static inline void opal_thread_yield(void) { sched_yield(); }
