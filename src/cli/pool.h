// Memory that is freed all at once. Running out of it ends the command with exit status 2.
#pragma once

#include <stdarg.h>
#include <stddef.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

// A zeroed pool is empty and ready.
typedef struct pool {
    struct pool_block *blocks;
} pool;

// Zeroed, and aligned to 64 bytes.
void *pool_allocate(pool *memory, size_t count, size_t size);

// Returns `items`, or a copy of them, with room for one more. The array must start as NULL and
// grow only through this call, by one item at a time.
void *pool_grow(pool *memory, void *items, int count, size_t size);

#define APPEND(memory, items, count, ...)                                                          \
    do {                                                                                           \
        (items) = pool_grow(memory, (void *)(items), count, sizeof(__typeof__(*(items))));         \
        (items)[count] = (__VA_ARGS__);                                                            \
        (count)++;                                                                                 \
    } while (0)

__attribute__((format(printf, 2, 3))) char *pool_format(pool *memory, const char *format, ...);

void pool_release(pool *memory);
