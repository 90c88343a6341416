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
    bool recording;
    const tn_value *unprovided; // while tn_provide_memory is at work on it
} tn_execution;

// Those from `first` to before `end`. Stops early if a decision diverges.
void tn_execute_steps(tn_execution *e, const tn_plan *plan, int first, int end);
void tn_execute_plan(tn_execution *e, const tn_plan *plan);

// The bytes that a stored value takes at this point of the run.
size_t tn_bytes_now(const tn_execution *e, const tn_value *value);

// Gives a late value or an output its memory, now that its size is known.
void tn_provide_memory(tn_execution *e, const tn_value *value);

// If the run failed for want of a value's memory, adds its shape and origin to the message.
void tn_note_unprovided(const tn_execution *e);

// Launches a device step, unless it has nothing to do.
void tn_launch_step(tn_queue *queue, const tn_step *step, const tn_frame *frame);

// Raises, and clears, the fault that a kernel has reported, if there is one.
void tn_raise_fault(tn_queue *queue, const tn_ir *ir);

// Raises if the run was cancelled, or if a kernel has reported a fault.
void tn_stop_if_told(tn_execution *e);

// Whether any input is read from the region; and whether writing a result there would change an
// input before the run has done with it.
bool tn_holds_an_input(const tn_execution *e, tn_region region);
bool tn_would_spoil_an_input(const tn_execution *e, const tn_value *result, tn_region region);

// For a step's shortcut, once its outputs have their memory.
bool tn_may_take_shortcut(const tn_execution *e, const tn_step *shortcut);

// A reference to a value's memory. `block` is NULL for memory that lasts the run, and for a
// sequence it is the list.
typedef struct tn_share {
    void *data;
    tn_pooled *block;
} tn_share;

// A new reference to what a value holds now, good even after that value's last use.
tn_share tn_share_of(tn_execution *e, const tn_value *value);
tn_share tn_pooled_copy(tn_execution *e, const void *data, size_t bytes);
// Hands a reference over to a late value, which drops what it held.
void tn_assign(tn_execution *e, const tn_value *value, tn_share share);
// Whether nothing needs the value's memory after this step.
bool tn_is_last_use(const tn_execution *e, const tn_step *step, const tn_value *value);

void tn_copy_within(tn_execution *e, void *target, const void *source, size_t bytes);
// Whether kernels can use the device's memory at this address.
bool tn_is_aligned(const tn_execution *e, const void *data);

// ---- regions.c ----

void tn_run_if(tn_execution *e, const tn_step *step);
void tn_run_loop(tn_execution *e, const tn_step *step);

// ---- lists.c ----

void tn_run_list_operation(tn_execution *e, const tn_step *step);
void tn_drop_list(tn_context *context, tn_pooled *block); // NULL is ignored
// Makes the sequence's elements an output's tensors, where they lie.
void tn_deliver_list(tn_execution *e, const tn_value *sequence, tn_binding *binding);

// ---- call.c ----

void tn_run_call(tn_execution *e, const tn_step *step);

// ---- replay.c ----

void tn_run_main(tn_execution *e);

// As the back end's `patch`, for steps of a patchable stretch. False if `recording` is NULL.
bool tn_patch_steps(tn_execution *e, int first, int end, tn_recording *recording);

// Replaces a recording, or NULL. By NULL, if the stream is being captured or the steps raise.
void tn_record_steps(tn_execution *e, int first, int end, tn_recording **recording);

// Is told of each run of a patchable stretch, once its outputs have memory. It runs that itself,
// and returns true, if the sizes are rare and differ little from the last.
bool tn_follow(tn_execution *e, const tn_stretch *stretch, bool is_rare);

// A replay leaves the symbols that its loops define as the last run did. After one that failed, the
// next must work them out again.
void tn_distrust_replays(tn_instance *instance);

// ---- run.c ----

// Where the run is to write the output that this buffer holds.
void *tn_place_output(tn_execution *e, int buffer);
