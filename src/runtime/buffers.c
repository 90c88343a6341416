// Memory on an engine's device, for callers that have no CUDA runtime of their own.
#include "runtime/context.h"

typedef struct allocation {
    tn_heap heap;
    tn_region region;
    size_t bytes;
} allocation;

static allocation allocation_on(const tn_engine *engine) {
    return (allocation){.heap = {.device = engine->device, .memory = engine->device->memory}};
}

static void allocate(void *argument) {
    allocation *a = argument;
    if (a->heap.device->absent) tn_raise(TN_UNAVAILABLE, "there is no GPU here to allocate on");
    tn_reserve(&a->heap, NULL, &a->region, a->bytes);
}

tn_status tn_engine_allocate(tn_engine *engine, size_t bytes, void **memory) {
    if (!engine || !memory) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    allocation a = allocation_on(engine);
    a.bytes = bytes;
    tn_status status = tn_on_device(engine->device, allocate, &a);
    if (status == TN_OK) engine->references++;
    *memory = a.region.data;
    return status;
}

static void release(void *argument) {
    allocation *a = argument;
    tn_release(&a->heap, &a->region);
}

void tn_engine_release(tn_engine *engine, void *memory) {
    if (!engine || !memory) return;
    allocation a = allocation_on(engine);
    a.region.data = memory;
    tn_on_device(engine->device, release, &a);
    tn_engine_destroy(engine);
}

typedef struct transfer {
    tn_queue *queue;
    void *target;
    const void *source;
    tn_memory target_memory, source_memory;
    size_t bytes;
} transfer;

static void copy(void *argument) {
    const transfer *t = argument;
    if (t->bytes && (!t->target || !t->source))
        tn_raise(TN_INVALID_ARGUMENT, "an argument is NULL");
    tn_memory own = t->queue->device->memory;
    if ((t->target_memory && t->target_memory != own) ||
        (t->source_memory && t->source_memory != own))
        tn_raise(TN_INVALID_ARGUMENT, "there is no device memory to copy: the engine runs on %s",
                 t->queue->device->name);
    tn_copy(t->queue, t->target, t->target_memory, t->source, t->source_memory, t->bytes);
}

tn_status tn_context_copy(tn_context *context, void *target, tn_memory target_memory,
                          const void *source, tn_memory source_memory, size_t bytes, void *stream) {
    if (!context) return tn_error(TN_INVALID_ARGUMENT, "the context is NULL");
    context->queue->stream = stream;
    return tn_serve(
        context, copy,
        &(transfer){context->queue, target, source, target_memory, source_memory, bytes});
}
