#include "runtime/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ALIGNMENT = 256 };

static bool is_on_device(const tn_heap *heap) {
    return heap->memory == TN_DEVICE_MEMORY;
}

// A cuda back end calls the hooks itself. A heap with no device is for copies on the host.
static const tn_hooks *host_allocator(const tn_heap *heap) {
    return heap->device && heap->device->hooks->allocate ? heap->device->hooks : NULL;
}

// Large pages spare the kernels most misses in the TLB, and the first touch most of its faults.
static void *allocate_on_host(size_t bytes) {
    const size_t large_page = (size_t)2 << 20;
    void *data = NULL;
    if (posix_memalign(&data, bytes < large_page ? ALIGNMENT : large_page, bytes)) return NULL;
    if (bytes >= large_page) madvise(data, bytes / large_page * large_page, MADV_HUGEPAGE);
    return data;
}

static void *allocate(tn_heap *heap, size_t bytes) {
    if (is_on_device(heap)) return heap->device->backend->allocate(heap->device, bytes);
    const tn_hooks *hooks = host_allocator(heap);
    return hooks ? hooks->allocate(hooks->user, bytes) : allocate_on_host(bytes);
}

void tn_release(tn_heap *heap, tn_region *region) {
    if (!region->data) return;
    if (is_on_device(heap))
        heap->device->backend->release(heap->device, region->data);
    else if (host_allocator(heap))
        heap->device->hooks->release(heap->device->hooks->user, region->data);
    else
        free(region->data);
    heap->bytes -= (int64_t)region->size;
    *region = (tn_region){0};
}

void tn_reserve(tn_heap *heap, tn_queue *queue, tn_region *region, size_t size) {
    if (region->data && region->size >= size) return;
    if (region->data) {
        if (queue) tn_wait(queue);
        // Sizes that creep up, as a decoder's do, should not allocate each time.
        if (size < region->size + region->size / 4) size = region->size + region->size / 4;
        tn_release(heap, region);
    }
    size_t rounded = size ? (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT : ALIGNMENT;
    if (size < (size_t)1 << 46) region->data = allocate(heap, rounded);
    if (!region->data)
        tn_raise(TN_OUT_OF_MEMORY, "out of %s memory: cannot allocate %.1f MB",
                 is_on_device(heap) ? "device" : "host", (double)size / 1e6);
    region->size = rounded;
    heap->bytes += (int64_t)rounded;
    heap->allocations++;
}

// Four classes to each doubling, so that a block wastes at most a quarter of itself.
static int size_class(size_t *size) {
    size_t units = *size > (size_t)1 << 60 ? (size_t)1 << 52 : (*size + ALIGNMENT - 1) / ALIGNMENT;
    int shift = 0;
    for (; units > 8; shift++) units = (units + 1) / 2;
    if (units == 0) units = 1;
    *size = (units << shift) * ALIGNMENT;
    return 4 * shift + (int)units;
}

static void add_free(tn_block_pool *pool, tn_pooled *block) {
    size_t size = block->region.size;
    tn_pooled **list = &pool->free[size_class(&size)];
    block->next_free = *list;
    *list = block;
}

// Small blocks come many to an allocation, since a sequence may hold a great number of them.
static void add_blocks(tn_block_pool *pool, size_t size) {
    enum { SLAB = 64 << 10 };
    size_t count = size < SLAB / 8 ? SLAB / size : 1;
    tn_region slab = {0};
    tn_reserve(pool->heap, NULL, &slab, count * size);
    tn_pooled *blocks = calloc(count, sizeof *blocks);
    if (!blocks) {
        tn_release(pool->heap, &slab);
        tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    }
    blocks->slab = slab;
    for (size_t i = 0; i < count; i++) {
        blocks[i].region = (tn_region){(char *)slab.data + i * size, size};
        blocks[i].next = pool->all;
        pool->all = &blocks[i];
        add_free(pool, &blocks[i]);
    }
}

tn_pooled *tn_take_block(tn_block_pool *pool, size_t size) {
    tn_pooled **list = &pool->free[size_class(&size)];
    if (pool->limit && pool->used + size > pool->limit)
        tn_raise(TN_OUT_OF_MEMORY,
                 "a tensor whose size depends on data needs %zu bytes, which is past the limit on "
                 "scratch memory",
                 size);
    if (!*list) add_blocks(pool, size);
    tn_pooled *block = *list;
    *list = block->next_free;
    block->references = 1;
    pool->used += size;
    return block;
}

void tn_drop_block(tn_block_pool *pool, tn_pooled *block) {
    if (!block || --block->references) return;
    pool->used -= block->region.size;
    add_free(pool, block);
}

// A slab's first block comes after its others.
void tn_free_blocks(tn_block_pool *pool) {
    while (pool->all) {
        tn_pooled *block = pool->all;
        pool->all = block->next;
        if (!block->slab.data) continue;
        tn_release(pool->heap, &block->slab);
        free(block);
    }
    memset((void *)pool->free, 0, sizeof pool->free);
}

void tn_copy(tn_queue *queue, void *target, tn_memory target_memory, const void *source,
             tn_memory source_memory, size_t bytes) {
    if (!bytes || target == source) return;
    if (target_memory == TN_HOST_MEMORY && source_memory == TN_HOST_MEMORY)
        memcpy(target, source, bytes);
    else
        queue->device->backend->copy(queue, target, target_memory, source, source_memory, bytes);
}

void tn_wait(tn_queue *queue) {
    if (queue->device->backend->wait) queue->device->backend->wait(queue);
}

static void enter_device(void *argument) {
    tn_device *device = argument;
    device->backend->enter(device);
}

tn_status tn_on_device(tn_device *device, tn_work *body, void *argument) {
    if (!device->backend->enter || device->absent) return tn_protect(body, argument);
    tn_status status = tn_protect(enter_device, device);
    if (status != TN_OK) return status;
    status = tn_protect(body, argument);
    device->backend->leave(device);
    return status;
}
