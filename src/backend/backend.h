// What the runtime needs from a back end. Every function raises on failure, except those that
// release.
#pragma once

#include "base/store.h"
#include "base/threads.h"
#include "schedule/plan.h"

typedef struct tn_backend tn_backend;

// One engine's device. A back end extends it by making it the first member of its own struct.
typedef struct tn_device {
    // Filled in by the runtime.
    const tn_backend *backend;
    const tn_build_options *build;
    const tn_hooks *hooks;
    tn_store *store;
    tn_pool *pool;
    int gpu;
    bool elsewhere; // compile for build->architecture as if there were no GPU here
    _Atomic int64_t compiler_calls;

    // Filled in by the back end.
    const char *name; // such as "NVIDIA H200 (sm_90)"
    tn_target target;
    tn_memory memory;
    // Nominal limits per second, or 0: on memory traffic, and on arithmetic with operands of 8, 16
    // and 32 bits.
    double peak_bytes, peak_operations[3];
    bool absent; // it can compile and nothing more: every other call is out of bounds
} tn_device;

// What a kernel writes when an index is out of range. Any one of several faults may be kept.
typedef struct tn_fault {
    int64_t origin; // 1 + a tn_origin's id; 0 while there is no fault
    int64_t index;
    int64_t extent;
} tn_fault;

// One context's line of work, used by one thread at a time. Extended as tn_device is.
typedef struct tn_queue {
    tn_device *device;
    void *stream;             // set by the runtime before each run
    volatile tn_fault *fault; // the host reads and clears it, and kernels write it, at one address
    void *mailbox;    // NULL, or TN_MAILBOX_BYTES that the host and kernels share in the same way
    int64_t launches; // the back end adds each kernel that it runs or replays
} tn_queue;

// Queued work that can be replayed as a whole.
typedef struct tn_recording tn_recording;

typedef void tn_work(void *argument);

struct tn_backend {
    const char *name;

    // Extends a copy of `common`. Raises TN_UNAVAILABLE, with what to do, if the device cannot be
    // had. Devices and queues last as their arenas do.
    tn_device *(*open)(tn_arena *arena, const tn_device *common);
    tn_queue *(*open_queue)(tn_arena *arena, tn_device *device);

    // Sets each step's code, label and workspace, in `ir`'s arena, and may add expressions to `ir`.
    // One call at a time for a device, though other threads may be launching.
    void (*compile)(tn_device *device, tn_ir *ir, tn_steps steps);

    // Queues a step. The runtime skips those whose outputs or domain are empty. Many threads may
    // launch one step at once, each on its own queue.
    void (*launch)(tn_queue *queue, const tn_step *step, const tn_frame *frame);

    // The rest is NULL in a back end that works in host memory and finishes each step as it is
    // launched.

    // What runs at these sizes, where the step's own label is for the expected ones.
    const char *(*label_at)(const tn_step *step, const int64_t *symbols);

    // Brackets the runtime's calls on one thread, `compile`, `allocate` and `release` among them.
    // Nests.
    void (*enter)(tn_device *device);
    void (*leave)(tn_device *device);

    void *(*allocate)(tn_device *device, size_t bytes); // NULL if there is no memory
    void (*release)(tn_device *device, void *memory);

    // Queues a copy. One to host memory has finished on return; one from it has read its source.
    void (*copy)(tn_queue *queue, void *target, tn_memory target_memory, const void *source,
                 tn_memory source_memory, size_t bytes);

    // Waits for what is queued on the queue's stream.
    void (*wait)(tn_queue *queue);

    // Records what `work` queues, without running it. `old` is NULL, or a recording of the same
    // steps, which is updated or released. Returns NULL if the queue's stream is already being
    // captured.
    tn_recording *(*record)(tn_queue *queue, tn_recording *old, tn_work *work, void *argument);
    // Makes a recording of the same steps do what `work` queues now, far sooner than `record`
    // would. If that returns false or raises, it is fit only to be patched, recorded over or
    // discarded.
    bool (*patch)(tn_queue *queue, tn_recording *recording, tn_work *work, void *argument);
    // Within `work`: `branch` comes before each step of a fork, in order, with the step's place in
    // the plan, and `join` after the last. A recording may hold any part of a fork.
    void (*branch)(tn_queue *queue, const tn_step *step, int place);
    void (*join)(tn_queue *queue);
    // False, having done nothing, if the queue's stream is being captured.
    bool (*replay)(tn_queue *queue, tn_recording *recording);
    void (*discard)(tn_device *device, tn_recording *recording);

    // Calls `work` `count` times, back to back, and gives the milliseconds that what each call
    // queued took, by the device's clock.
    void (*time)(tn_queue *queue, tn_work *work, void *argument, int count, double *milliseconds);
};

extern const tn_backend tn_reference_backend;
extern const tn_backend tn_cpu_backend;
extern const tn_backend tn_cuda_backend;
