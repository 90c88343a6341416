// What a launch is told of its neighbours. Results are the same whatever it says.
#pragma once

#include "backend/cuda/candidate.h"

// How closely kernels follow one another. With programmatic dependent launch, a kernel's blocks
// start as soon as the kernel before lets them and a multiprocessor has room, and fetch their
// weights while they wait.
typedef enum tn_pace {
    // Kernels let the next one start at once.
    TN_PACE_PLAIN,
    // The same, and a small kernel asks for its multiprocessor's largest shared memory. That cannot
    // be resized while a block runs, so less would keep the next matmul out.
    TN_PACE_ROOMY,
    // Roomy, and a prompt matmul lets the next start only once its own wait is over. Matmuls that
    // take half of the shared memory then spread evenly: one at work, and one fetching.
    TN_PACE_PAIRED,
    TN_PACE_COUNT,
} tn_pace;

const char *tn_pace_name(tn_pace pace);

// The fixed operand of a matmul or convolution. With no bytes, there is none.
typedef struct tn_stored_weights {
    int buffer;
    size_t bytes;
} tn_stored_weights;

// These two are for compiling, and not for a run, since they may add to the IR.
tn_stored_weights tn_weights_of(const tn_step *step);
// The first that follow the step soon, in the same run.
tn_stored_weights tn_weights_after(tn_steps steps, int index);

// A course is a set of bits: TN_BACKWARDS if the kernel starts with its last rows, and one for each
// of the step's first reads that is spent, which no later step reads.
enum { TN_BACKWARDS = 1 };

// 0 if the value has none.
unsigned tn_spent_bit(const tn_step *step, const tn_value *value);

// All zero is the plain pace, with nothing to prefetch.
typedef struct tn_cue {
    tn_pace pace;
    void *next_weights;
    size_t next_bytes;
    unsigned course;
} tn_cue;

tn_cue tn_cue_for(tn_pace pace, tn_stored_weights next, const tn_frame *frame);
