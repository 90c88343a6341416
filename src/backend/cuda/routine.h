// A routine is a candidate joined to its modules and its library's plan.
#pragma once

#include "backend/cuda/cue.h"
#include "backend/cuda/library.h"
#include "backend/cuda/module.h"
#include "backend/cuda/sizes.h"

typedef enum tn_readiness { TN_UNTRIED, TN_READY, TN_DROPPED } tn_readiness;

typedef struct tn_linked_kernel {
    const tn_kernel *kernel;
    tn_module *module;
    tn_signature signature; // less the temporaries
    const tn_temporaries *temporaries;
    tn_dim *offsets; // NULL, or for each slot that holds one of those, its place in the workspace
} tn_linked_kernel;

typedef struct tn_routine {
    const tn_step *step;
    tn_candidate candidate;
    tn_linked_kernel *kernels; // one for each of the candidate's
    tn_call_plan call;
    struct tn_routine *fallback; // for the sizes that the library declines
    tn_readiness readiness;
    bool kept;         // a step runs it
    tn_status failure; // if it was dropped
    const char *reason;
} tn_routine;

typedef TN_VECTOR(tn_routine *) tn_routines;

// A program's pace, which follows the size of one of its steps.
typedef struct tn_pacing {
    const tn_step *lead;
    tn_rungs rungs;
    tn_pace paces[TN_MOST_SIZES];
} tn_pacing;

// A step's `code`.
typedef struct tn_dispatch {
    tn_rungs rungs;
    tn_routine *routines[TN_MOST_SIZES]; // the choice at each
    const tn_pacing *pacing;             // NULL for the plain pace
    tn_stored_weights next_weights;
    unsigned course; // for when its activations are large
    tn_dim traffic;  // their bytes
} tn_dispatch;

// In the IR's arena. `hints` holds the value that each symbol is expected to have.
tn_routine *tn_new_routine(tn_cuda_device *device, const tn_step *step, tn_candidate candidate,
                           const int64_t *hints);

// Builds, in parallel, what the untried routines need, and leaves each ready or dropped.
void tn_build_routines(tn_cuda_device *device, tn_routines routines, const int64_t *hints);

// Drops a routine for the reason in this thread's message, and logs that. Raises instead if the
// reason is a want of memory.
void tn_drop_routine(const tn_cuda_device *device, tn_routine *routine, tn_status status);

// The bytes of workspace that a ready routine needs; NULL for none.
tn_dim tn_routine_workspace(const tn_routine *routine);

// The most bytes of workspace that any of the ready ones needs at these sizes.
size_t tn_most_workspace(tn_routines routines, const int64_t *symbols);

void tn_launch_routine(tn_cuda_queue *queue, const tn_routine *routine, const tn_frame *frame,
                       tn_cue cue);

// A step's primitive and sizes, for messages. With NULL for `symbols`, the expected sizes.
const char *tn_step_title(const tn_step *step, const int64_t *symbols);

// Checks ready routines for one step against one another, drops those that fail, and returns the
// fastest; NULL if they could not be timed. `definition` is NULL, or an arbiter of what is right.
// `milliseconds` gets each routine's time.
tn_routine *tn_fastest_routine(tn_cuda_queue *queue, tn_routines routines, tn_routine *definition,
                               const int64_t *symbols, double *milliseconds);
