// A queue's resources, and copying, waiting and timing on its stream.
#include <string.h>

#include "backend/cuda/script.h"

// The driver stages pageable memory on one thread, which is slow from STAGED_FROM bytes on.
enum { STAGED_FROM = 1 << 20, STAGING_HALF = 4 << 20, STAGING_PIECE = 256 << 10 };

static void release_resources(void *argument) {
    tn_cuda_queue *queue = argument;
    const tn_driver_api *driver = &queue->device->driver;
    if (queue->loan) queue->return_loan(queue->loan);
    for (int i = 0; i < 2; i++) {
        if (queue->staging) driver->cuEventSynchronize(queue->staged[i]);
        if (queue->staged[i]) driver->cuEventDestroy_v2(queue->staged[i]);
        for (int t = 0; t < TN_CUDA_TIMERS; t++)
            if (queue->timers[t][i]) driver->cuEventDestroy_v2(queue->timers[t][i]);
    }
    if (queue->staging) driver->cuMemFreeHost(queue->staging);
    if (queue->base.fault) driver->cuMemFreeHost((void *)queue->base.fault);
    tn_cuda_release(queue->base.device, queue->counters);
    if (queue->own_stream) driver->cuStreamDestroy_v2(queue->own_stream);
}

static void close_queue(void *argument) {
    tn_cuda_queue *queue = argument;
    tn_in_context(queue->device, release_resources, queue);
}

static void acquire_resources(void *argument) {
    tn_cuda_queue *queue = argument;
    tn_cuda_device *device = queue->device;
    TN_DRIVER(device, cuStreamCreate, &queue->own_stream, TN_CU_STREAM_NON_BLOCKING);
    for (int i = 0; i < 2; i++) TN_DRIVER(device, cuEventCreate, &queue->staged[i], 0);

    // Addressing is unified, so kernels reach this at the host's address.
    enum { MAILBOX_OFFSET = 256 };
    void *fault = NULL;
    TN_DRIVER(device, cuMemHostAlloc, &fault, MAILBOX_OFFSET + TN_MAILBOX_BYTES,
              TN_CU_MEMHOSTALLOC_DEVICEMAP);
    queue->base.fault = memset(fault, 0, sizeof(tn_fault));
    queue->base.mailbox = (char *)fault + MAILBOX_OFFSET;

    size_t bytes = (size_t)TN_LANES * TN_CUDA_COUNTERS * sizeof(unsigned);
    queue->counters = tn_cuda_allocate(&device->base, bytes);
    if (!queue->counters) tn_raise(TN_OUT_OF_MEMORY, "the GPU has no memory left for a context");
    TN_DRIVER(device, cuMemsetD8Async, queue->counters, 0, bytes, queue->own_stream);
    TN_DRIVER(device, cuStreamSynchronize, queue->own_stream);
}

tn_queue *tn_cuda_open_queue(tn_arena *arena, tn_device *device) {
    TN_ASSERT(!device->absent);
    tn_cuda_queue *queue = TN_NEW(arena, tn_cuda_queue, 1);
    queue->base.device = device;
    queue->device = (tn_cuda_device *)device;
    tn_defer(arena, close_queue, queue);
    tn_check(tn_in_context(queue->device, acquire_resources, queue));
    return &queue->base;
}

void tn_cuda_wait(tn_queue *base) {
    TN_DRIVER(((tn_cuda_queue *)base)->device, cuStreamSynchronize, base->stream);
}

bool tn_is_capturing(const tn_cuda_queue *queue) {
    int status = TN_CU_STREAM_CAPTURE_STATUS_NONE;
    TN_DRIVER(queue->device, cuStreamIsCapturing, queue->base.stream, &status);
    return status != TN_CU_STREAM_CAPTURE_STATUS_NONE;
}

typedef struct host_copy {
    char *target;
    const char *source;
    size_t bytes;
} host_copy;

static void copy_piece(void *argument, int64_t index, int worker) {
    (void)worker;
    const host_copy *copy = argument;
    size_t start = (size_t)index * STAGING_PIECE, left = copy->bytes - start;
    memcpy(copy->target + start, copy->source + start, left < STAGING_PIECE ? left : STAGING_PIECE);
}

// The pool fills one half of the staging memory while the GPU fetches the other.
static void upload_staged(tn_cuda_queue *queue, char *target, const char *source, size_t bytes) {
    tn_cuda_device *device = queue->device;
    if (!queue->staging) {
        void *memory = NULL;
        TN_DRIVER(device, cuMemHostAlloc, &memory, (size_t)2 * STAGING_HALF, 0);
        queue->staging = memory;
    }
    for (size_t done = 0, half = 0; done < bytes; done += STAGING_HALF, half ^= 1) {
        host_copy copy = {queue->staging + half * STAGING_HALF, source + done, bytes - done};
        if (copy.bytes > STAGING_HALF) copy.bytes = STAGING_HALF;
        TN_DRIVER(device, cuEventSynchronize, queue->staged[half]);
        tn_parallel(device->base.pool, (int64_t)((copy.bytes - 1) / STAGING_PIECE) + 1, copy_piece,
                    &copy);
        TN_DRIVER(device, cuMemcpyAsync, target + done, copy.target, copy.bytes,
                  queue->base.stream);
        TN_DRIVER(device, cuEventRecord, queue->staged[half], queue->base.stream);
    }
}

static bool is_pageable(const tn_cuda_device *device, const void *memory) {
    unsigned type = 0;
    int result =
        device->driver.cuPointerGetAttribute(&type, TN_CU_POINTER_ATTRIBUTE_MEMORY_TYPE, memory);
    return result != 0 || type == 0;
}

void tn_cuda_copy(tn_queue *base, void *target, tn_memory target_memory, const void *source,
                  tn_memory source_memory, size_t bytes) {
    tn_cuda_queue *queue = (tn_cuda_queue *)base;
    bool to_host = target_memory == TN_HOST_MEMORY, from_host = source_memory == TN_HOST_MEMORY;
    const size_t facts[] = {(uintptr_t)target, (uintptr_t)source, bytes};
    if (!bytes || !tn_admit_work(queue, NULL, facts, sizeof facts)) return;
    if (to_host && from_host) {
        memmove(target, source, bytes);
        return;
    }
    if ((to_host || from_host) && tn_is_capturing(queue))
        tn_raise(TN_INVALID_ARGUMENT,
                 "a run that copies to or from host memory cannot be captured; "
                 "bind device memory instead");
    // The driver has read pageable memory by the time that it returns, but not pinned memory.
    bool pageable = from_host && is_pageable(queue->device, source);
    if (pageable && bytes >= STAGED_FROM)
        upload_staged(queue, target, source, bytes);
    else
        TN_DRIVER(queue->device, cuMemcpyAsync, target, source, bytes, base->stream);
    if (to_host || (from_host && !pageable)) tn_cuda_wait(base);
}

static void mark(tn_cuda_queue *queue, void **event) {
    if (!*event) TN_DRIVER(queue->device, cuEventCreate, event, 0);
    TN_DRIVER(queue->device, cuEventRecord, *event, queue->base.stream);
}

static double read_timer(const tn_cuda_queue *queue, void *const timer[2]) {
    float milliseconds = 0;
    TN_DRIVER(queue->device, cuEventSynchronize, timer[1]);
    TN_DRIVER(queue->device, cuEventElapsedTime, &milliseconds, timer[0], timer[1]);
    return milliseconds;
}

// The host stays several calls ahead of the device, as a busy server's does.
void tn_cuda_time(tn_queue *base, tn_work *work, void *argument, int count, double *milliseconds) {
    tn_cuda_queue *queue = (tn_cuda_queue *)base;
    for (int queued = 0, read = 0; read < count;) {
        if (queued == count || queued - read == TN_CUDA_TIMERS) {
            milliseconds[read] = read_timer(queue, queue->timers[read % TN_CUDA_TIMERS]);
            read++;
            continue;
        }
        void **timer = queue->timers[queued++ % TN_CUDA_TIMERS];
        mark(queue, &timer[0]);
        work(argument);
        mark(queue, &timer[1]);
    }
}
