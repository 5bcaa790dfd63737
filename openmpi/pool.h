/* Blocks of one size, kept for reuse. */
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "binding.h"

typedef struct {
    size_t size;
    /* Each spare block starts with a pointer to the next. */
    void *spare;
    pthread_mutex_t lock;
} pool_t;

#define POOL_OF(bytes) {.size = (bytes), .lock = PTHREAD_MUTEX_INITIALIZER}

/* NULL if memory has run out. */
static inline void *pool_take(pool_t *pool) {
    bool locks = *opal_uses_threads;
    if (locks) pthread_mutex_lock(&pool->lock);
    void **block = pool->spare;
    if (block) pool->spare = *block;
    if (locks) pthread_mutex_unlock(&pool->lock);
    return block ? block : calloc(1, pool->size);
}

static inline void pool_give_back(pool_t *pool, void *block) {
    bool locks = *opal_uses_threads;
    if (locks) pthread_mutex_lock(&pool->lock);
    *(void **)block = pool->spare;
    pool->spare = block;
    if (locks) pthread_mutex_unlock(&pool->lock);
}

static inline void pool_empty(pool_t *pool) {
    while (pool->spare) free(pool_take(pool));
}
