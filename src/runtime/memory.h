// A device's memory, whichever back end it has.
#pragma once

#include "backend/backend.h"

// A counted account of allocations. Start it with its device.
typedef struct tn_heap {
    tn_device *device;
    tn_memory memory; // the device's own, or TN_HOST_MEMORY
    _Atomic int64_t bytes;
    _Atomic int64_t allocations;
} tn_heap;

// An allocation that can grow. Zeroed, it is empty.
typedef struct tn_region {
    void *data;
    size_t size;
} tn_region;

// Makes a region at least `size` bytes, losing its contents if it has to move. Its data is then
// never NULL, and is aligned to 256. Before giving memory back it waits for `queue`, unless that is
// NULL.
void tn_reserve(tn_heap *heap, tn_queue *queue, tn_region *region, size_t size);
void tn_release(tn_heap *heap, tn_region *region);

// Memory for the late values of one context. A block that is given back may be taken again at once,
// since the context's work is in order.
typedef struct tn_pooled {
    tn_region region;
    tn_region slab; // the allocation that it shares with others, if it is their first
    int references;
    struct tn_pooled *next_free, *next;
} tn_pooled;

typedef struct tn_block_pool {
    tn_heap *heap;
    size_t used, limit; // the bytes of blocks with references, and the most; 0 for no limit
    tn_pooled *all;
    tn_pooled *free[256]; // by size class
} tn_block_pool;

// A block of at least `size` bytes, with one reference.
tn_pooled *tn_take_block(tn_block_pool *pool, size_t size);
// Drops a reference. NULL is ignored.
void tn_drop_block(tn_block_pool *pool, tn_pooled *block);
// Frees every block, which nothing else does: recordings hold their addresses.
void tn_free_blocks(tn_block_pool *pool);

// The back end's optional calls, for any back end.
void tn_copy(tn_queue *queue, void *target, tn_memory target_memory, const void *source,
             tn_memory source_memory, size_t bytes);
void tn_wait(tn_queue *queue);

// Runs `body` under tn_protect, with the device entered.
tn_status tn_on_device(tn_device *device, tn_work *body, void *argument);
