// Running a plan's steps.
#pragma once

#include "runtime/context.h"

// One pass through a variant.
typedef struct tn_execution {
    tn_context *context;
    tn_instance *instance;
    const tn_program *program;
    tn_frame *frame;
    // The data seen at each decision so far. If `diverged`, the last is not what the variant
    // assumed.
    TN_VECTOR(int64_t) decisions;
    bool diverged;
} tn_execution;

// Stops early if a decision diverges.
void tn_execute_plan(tn_execution *e, const tn_plan *plan);

// The bytes that a stored value takes at this point of the run.
size_t tn_bytes_now(const tn_execution *e, const tn_value *value);

// Gives a late value or an output its memory, now that its size is known.
void tn_provide_memory(tn_execution *e, const tn_value *value);

// Launches a device step, unless it has nothing to do.
void tn_launch_step(tn_queue *queue, const tn_step *step, const tn_frame *frame);

// Raises, and clears, the fault that a kernel has reported, if there is one.
void tn_raise_fault(tn_queue *queue, const tn_ir *ir);

// ---- call.c ----

void tn_run_call(tn_execution *e, const tn_step *step);

// ---- run.c ----

// Where the run is to write the output that this buffer holds.
void *tn_place_output(tn_execution *e, int buffer);
