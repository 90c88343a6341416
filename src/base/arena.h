// Arenas, and the vectors that grow in them. All raise when memory runs out. One thread at a time.
#pragma once

#include "base/error.h"

// A zeroed arena is empty and ready.
typedef struct tn_arena {
    struct tn_arena_block *blocks;
    struct tn_arena_cleanup *cleanups;
} tn_arena;

// Zeroed memory for `count` items, aligned to 16 bytes. Never NULL.
__attribute__((returns_nonnull)) void *tn_allocate(tn_arena *arena, size_t count, size_t size);
__attribute__((returns_nonnull)) void *tn_duplicate(tn_arena *arena, const void *items,
                                                    size_t count, size_t size);
#define TN_NEW(arena, type, count) ((type *)tn_allocate(arena, (size_t)(count), sizeof(type)))
#define TN_COPY(arena, type, items, count)                                                         \
    ((type *)tn_duplicate(arena, items, (size_t)(count), sizeof(type)))

// Has the arena call `cleanup` when it is released, last deferred first. If this call itself
// raises, it has run `cleanup` already.
void tn_defer(tn_arena *arena, void (*cleanup)(void *), void *argument);

// Runs the cleanups and frees everything, leaving the arena empty.
void tn_arena_release(tn_arena *arena);

// Runs `body` under tn_protect with a temporary arena, which is released however it ends.
tn_status tn_with_arena(void (*body)(tn_arena *, void *), void *argument);

// A zeroed vector is empty and ready. Growing moves the items.
#define TN_VECTOR(type)                                                                            \
    struct {                                                                                       \
        type *items;                                                                               \
        int count;                                                                                 \
        int capacity;                                                                              \
    }

// Returns `items`, or a larger copy of them, with room for one more than `count`.
__attribute__((returns_nonnull)) void *tn_grow(tn_arena *arena, void *items, int count,
                                               int *capacity, size_t size);

// The item is evaluated first, so computing it may itself push to the vector.
#define TN_PUSH(arena, vector, ...)                                                                \
    do {                                                                                           \
        __typeof__(*(vector).items) pushed_ = (__VA_ARGS__);                                       \
        (vector).items =                                                                           \
            tn_grow(arena, (vector).items, (vector).count, &(vector).capacity, sizeof(pushed_));   \
        (vector).items[(vector).count++] = pushed_;                                                \
    } while (0)
