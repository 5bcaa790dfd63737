/* Open MPI 5.0's installed headers include this one, which it does not install. Its locks are plain pthreads. */
#ifndef SEQLANE_FALLBACK_MUTEX_H
#define SEQLANE_FALLBACK_MUTEX_H

#include <pthread.h>

#define opal_thread_internal_mutex_t pthread_mutex_t
#define opal_thread_internal_cond_t pthread_cond_t
#define opal_thread_internal_mutex_lock pthread_mutex_lock
#define opal_thread_internal_mutex_trylock pthread_mutex_trylock
#define opal_thread_internal_mutex_unlock pthread_mutex_unlock

#endif
