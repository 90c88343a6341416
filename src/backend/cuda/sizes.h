// The sizes at which a step is timed. Where its size varies, they climb in steps of about four
// times the work. A matmul's are closer where it has about one tile for each multiprocessor, since
// there a few more rows can take twice the time.
#pragma once

#include "backend/cuda/device.h"

enum { TN_MOST_SIZES = 20 };

// A matmul's rows double from the first to the last, and past the middle one climb by halves.
// With packed weights they double from 1.
enum { TN_FIRST_CLOSE_ROWS = 64, TN_FIRST_CLOSEST_ROWS = 256, TN_LAST_CLOSE_ROWS = 4096 };

typedef struct tn_sizes {
    int count;
    const int64_t *symbols[TN_MOST_SIZES]; // the first are the hints; all keep the IR's guards
} tn_sizes;

// Hints that were guessed may break a guard, and a step run at such sizes can leave its buffers.
// This moves them until they keep every guard; false, and they are unchanged, if it finds no way.
bool tn_mend_hints(tn_arena *arena, const tn_ir *ir, int64_t *hints);

// Whether its sizes come from data in a loop or a branch. It is then timed at the hints alone.
bool tn_is_timed_at_a_guess(const tn_step *step);

tn_sizes tn_sizes_to_time(tn_arena *arena, const tn_cuda_device *device, const tn_step *step,
                          const int64_t *hints);

// The elements in a step's domain.
double tn_step_volume(const tn_step *step, const int64_t *symbols);

// A step's volume at each of the sizes that it was timed at.
typedef struct tn_rungs {
    int count;
    double volumes[TN_MOST_SIZES];
} tn_rungs;

tn_rungs tn_rungs_of(const tn_step *step, const tn_sizes *sizes);

// A tiling suits less work better than more, so this is the next rung up if that is within twice
// the volume; else the nearest.
int tn_rung_at(const tn_rungs *rungs, double volume);
int tn_rung_for(const tn_rungs *rungs, const tn_step *step, const int64_t *symbols);

// The one with the largest volume.
int tn_top_rung(const tn_rungs *rungs);
