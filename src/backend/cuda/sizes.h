// The sizes at which a step is timed. Where its size varies, they climb in steps of about four
// times the work, and each choice serves the sizes nearest its own.
#pragma once

#include "backend/cuda/device.h"

enum { TN_MOST_SIZES = 8 };

typedef struct tn_sizes {
    int count;
    const int64_t *symbols[TN_MOST_SIZES]; // the first are the hints; all keep the IR's guards
} tn_sizes;

// Hints that were guessed may break a guard, and a step run at such sizes can leave its buffers.
// This moves them until they keep every guard; false, and they are unchanged, if it finds no way.
bool tn_mend_hints(tn_arena *arena, const tn_ir *ir, int64_t *hints);

tn_sizes tn_sizes_to_time(tn_arena *arena, const tn_cuda_device *device, const tn_step *step,
                          const int64_t *hints);

// The elements in a step's domain.
double tn_step_volume(const tn_step *step, const int64_t *symbols);
