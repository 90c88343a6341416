// The cuda back end's device and queue.
#pragma once

#include "backend/cuda/api/load.h"
#include "backend/cuda/cue.h"

typedef struct tn_cuda_device {
    tn_device base;
    tn_gpu gpu;
    int architecture;     // what code is compiled for: the GPU's own, whichever forms are used
    int cuda_major;       // of the libraries to load
    int cache_bytes;      // the size of L2
    bool overlaps;        // kernels are launched as programmatic dependents
    bool takes_carveouts; // a launch can say how much of L1 is to be shared memory
    tn_pace forced_pace;  // TN_PACE_COUNT if none is

    tn_driver_api driver;
    int handle;
    void *context;

    // What compiling adds to, and so for one thread at a time. It is released inside the context.
    tn_arena arena;
    struct tn_compiler *compiler;
    struct tn_library *libraries[2];
} tn_cuda_device;

enum { TN_CUDA_TIMERS = 8, TN_MOST_LAUNCH_ATTRIBUTES = 3 };

typedef struct tn_fork tn_fork;
typedef struct tn_script tn_script;

typedef struct tn_cuda_queue {
    tn_queue base;
    tn_cuda_device *device;
    void *own_stream; // for recording, since the caller's may be one that cannot be captured
    void *timers[TN_CUDA_TIMERS][2]; // a start and an end each, made when first used
    unsigned *counters;              // TN_CUDA_COUNTERS for each lane
    tn_fork *fork;                   // while recording
    tn_script *script;               // while recording or patching
    int lane;
    tn_arena *recording_arena; // while recording: it lasts as long as the recording does
    bool wrote_fixed;          // the last step made fixed values, which kernels may read early

    // What a library keeps for this queue alone, or NULL, and how that goes back.
    void *loan;
    void (*return_loan)(void *loan);

    // Two halves of pinned memory for uploads, and when each is free again.
    char *staging;
    void *staged[2];
} tn_cuda_queue;

// Raises unless `result` is the driver's success.
void tn_check_driver(const tn_cuda_device *device, const char *call, int result);
#define TN_DRIVER(device, call, ...)                                                               \
    tn_check_driver(device, #call, (device)->driver.call(__VA_ARGS__))

// As tn_backend's functions of these names.
void *tn_cuda_allocate(tn_device *base, size_t bytes);
void tn_cuda_release(tn_device *base, void *memory);
void tn_cuda_compile(tn_device *device, tn_ir *ir, tn_steps steps);
const char *tn_cuda_label_at(const tn_step *step, const int64_t *symbols);
void tn_cuda_launch(tn_queue *queue, const tn_step *step, const tn_frame *frame);
tn_queue *tn_cuda_open_queue(tn_arena *arena, tn_device *device);
void tn_cuda_copy(tn_queue *base, void *target, tn_memory target_memory, const void *source,
                  tn_memory source_memory, size_t bytes);
void tn_cuda_wait(tn_queue *base);
tn_recording *tn_cuda_record(tn_queue *queue, tn_recording *old, tn_work *work, void *argument);
bool tn_cuda_patch(tn_queue *base, tn_recording *recording, tn_work *work, void *argument);
void tn_cuda_branch(tn_queue *base, const tn_step *step, int place);
void tn_cuda_join(tn_queue *base);
bool tn_cuda_replay(tn_queue *base, tn_recording *recording);
void tn_cuda_discard(tn_device *device, tn_recording *recording);
void tn_cuda_time(tn_queue *base, tn_work *work, void *argument, int count, double *milliseconds);

// Runs `body` under tn_protect, with the device's context current if it has one.
tn_status tn_in_context(tn_cuda_device *device, tn_work *body, void *argument);

// What a recording needs to keep track of its forks, one after another.
tn_fork *tn_new_fork(tn_arena *arena);

// Whether the queue's stream is being captured.
bool tn_is_capturing(const tn_cuda_queue *queue);

// How many kernels `work` would queue. Not while the queue is recording.
int64_t tn_count_kernels(tn_cuda_queue *queue, tn_work *work, void *argument);
