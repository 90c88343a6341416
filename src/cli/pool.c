#include "pool.h"

#include "report.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#endif

enum { ALIGNMENT = 64 };

struct pool_block {
    struct pool_block *next;
};

void *pool_allocate(pool *memory, size_t count, size_t size) {
    size_t bytes;
    struct pool_block *block = NULL;
    if (!__builtin_mul_overflow(count, size, &bytes) && bytes < PTRDIFF_MAX / 2)
        block = calloc(1, sizeof *block + ALIGNMENT + bytes);
    if (!block) {
        fprintf(stderr, "error: out of memory for %zu items of %zu bytes\n", count, size);
        exit(EXIT_BAD_INPUT);
    }
    block->next = memory->blocks;
    memory->blocks = block;
    char *start = (char *)(block + 1);
    size_t skipped = -(uintptr_t)start % ALIGNMENT;
    ASAN_POISON_MEMORY_REGION(start + skipped + bytes, ALIGNMENT - skipped);
    return start + skipped;
}

void *pool_grow(pool *memory, void *items, int count, size_t size) {
    if (count & (count - 1)) return items; // capacities are powers of two
    void *grown = pool_allocate(memory, count ? 2 * (size_t)count : 1, size);
    if (count) memcpy(grown, items, count * size);
    return grown;
}

char *pool_format(pool *memory, const char *format, ...) {
    va_list values;
    va_start(values, format);
    int length = vsnprintf(NULL, 0, format, values);
    va_end(values);
    size_t size = length > 0 ? (size_t)length + 1 : 1;
    char *text = pool_allocate(memory, size, 1);
    va_start(values, format);
    vsnprintf(text, size, format, values);
    va_end(values);
    return text;
}

void pool_release(pool *memory) {
    while (memory->blocks) {
        struct pool_block *block = memory->blocks;
        memory->blocks = block->next;
        free(block);
    }
}
