/* Open MPI's objects and lists, which its own headers handle with macros. */
#pragma once

#include <stdlib.h>

#include "binding.h"

/* NULL if memory has run out. */
static inline void *new_object(opal_class_t *class) {
    opal_object_t *object = calloc(1, class->cls_sizeof);
    if (!object) return NULL;
    opal_class_initialize(class);
    *object = (opal_object_t){class, 1};
    for (opal_construct_t *construct = class->cls_construct_array; *construct; construct++) (*construct)(object);
    return object;
}

static inline void release_object(void *whole) {
    opal_object_t *object = whole;
    if (__atomic_sub_fetch(&object->obj_reference_count, 1, __ATOMIC_ACQ_REL) > 0) return;
    for (opal_construct_t *destruct = object->obj_class->cls_destruct_array; *destruct; destruct++) (*destruct)(object);
    free(object);
}

static inline void remove_from_list(opal_list_t *list, opal_list_item_t *item) {
    ((opal_list_item_t *)item->opal_list_prev)->opal_list_next = item->opal_list_next;
    ((opal_list_item_t *)item->opal_list_next)->opal_list_prev = item->opal_list_prev;
    list->opal_list_length--;
}

#define FOR_EACH(type, item, list)                                                                         \
    for (type *item = (list)->opal_list_sentinel.opal_list_next; &item->super != &(list)->opal_list_sentinel; \
         item = item->super.opal_list_next)
