// An arena bumps a pointer through blocks that double in size; a large request gets a block of its
// own. Under ASan, what has not been handed out is poisoned, with a gap after each allocation.
#include "base/arena.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#if defined(__SANITIZE_ADDRESS__)
#define SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SANITIZED
#endif
#endif

#ifdef SANITIZED
#include <sanitizer/asan_interface.h>
enum { RED_ZONE = 32 };
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)0)
enum { RED_ZONE = 0 };
#endif

enum { ALIGNMENT = 16, FIRST_BLOCK = 2048, LARGEST_BLOCK = 256 * 1024 };

// More than any machine has, and far from overflowing.
#define LARGEST_REQUEST ((size_t)1 << 46)

typedef struct tn_arena_block {
    struct tn_arena_block *next;
    size_t used;
    size_t capacity;
    _Alignas(ALIGNMENT) char bytes[];
} block;

typedef struct tn_arena_cleanup {
    struct tn_arena_cleanup *next;
    void (*run)(void *);
    void *argument;
} cleanup_entry;

static block *add_block(tn_arena *arena, size_t needed) {
    block *current = arena->blocks;
    size_t capacity = current ? 2 * current->capacity : FIRST_BLOCK;
    if (capacity > LARGEST_BLOCK) capacity = LARGEST_BLOCK;
    bool alone = needed > capacity / 2;
    if (alone) capacity = needed;
    block *added = calloc(1, sizeof(block) + capacity);
    if (!added) return NULL;
    added->capacity = capacity;
    ASAN_POISON_MEMORY_REGION(added->bytes, capacity);
    block **place = alone && current ? &current->next : &arena->blocks;
    added->next = *place;
    *place = added;
    return added;
}

static void *try_allocate(tn_arena *arena, size_t size) {
    size_t needed = ((size ? size : 1) + RED_ZONE + ALIGNMENT - 1) & ~(size_t)(ALIGNMENT - 1);
    block *source = arena->blocks;
    if (!source || source->capacity - source->used < needed) source = add_block(arena, needed);
    if (!source) return NULL;
    void *memory = source->bytes + source->used;
    source->used += needed;
    ASAN_UNPOISON_MEMORY_REGION(memory, size);
    return memory;
}

void *tn_allocate(tn_arena *arena, size_t count, size_t size) {
    size_t total;
    if (__builtin_mul_overflow(count, size, &total) || total > LARGEST_REQUEST)
        tn_raise(TN_OUT_OF_MEMORY, "out of host memory: %zu items of %zu bytes were needed", count,
                 size);
    void *memory = try_allocate(arena, total);
    if (!memory) tn_raise(TN_OUT_OF_MEMORY, "out of host memory: %zu bytes were needed", total);
    return memory;
}

void *tn_duplicate(tn_arena *arena, const void *items, size_t count, size_t size) {
    void *copy = tn_allocate(arena, count, size);
    if (count && size) memcpy(copy, items, count * size);
    return copy;
}

void tn_defer(tn_arena *arena, void (*cleanup)(void *), void *argument) {
    cleanup_entry *entry = try_allocate(arena, sizeof(*entry));
    if (!entry) {
        cleanup(argument);
        tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    }
    *entry = (cleanup_entry){arena->cleanups, cleanup, argument};
    arena->cleanups = entry;
}

void tn_arena_release(tn_arena *arena) {
    while (arena->cleanups) {
        cleanup_entry *entry = arena->cleanups;
        arena->cleanups = entry->next;
        entry->run(entry->argument);
    }
    // The arena may itself lie in one of its blocks.
    block *next = arena->blocks;
    arena->blocks = NULL;
    while (next) {
        block *freed = next;
        next = freed->next;
        free(freed);
    }
}

typedef struct arena_call {
    tn_arena arena;
    void (*body)(tn_arena *, void *);
    void *argument;
} arena_call;

static void call_with_arena(void *argument) {
    arena_call *call = argument;
    call->body(&call->arena, call->argument);
}

tn_status tn_with_arena(void (*body)(tn_arena *, void *), void *argument) {
    arena_call call = {.body = body, .argument = argument};
    tn_status status = tn_protect(call_with_arena, &call);
    tn_arena_release(&call.arena);
    return status;
}

void *tn_grow(tn_arena *arena, void *items, int count, int *capacity, size_t size) {
    if (count < *capacity) return items;
    if (count > INT_MAX / 2) tn_raise(TN_UNSUPPORTED, "a list has more than 2^30 items");
    int larger = count < 2 ? 4 : 2 * count;
    void *copy = tn_allocate(arena, (size_t)larger, size);
    if (count) memcpy(copy, items, (size_t)count * size);
    *capacity = larger;
    return copy;
}
