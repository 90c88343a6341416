// Runs a context's own plan and copies out, between its steps, the stored values that ONNX tensors
// are views of. Nothing about the plan changes, so neither do its results.
#pragma once

#include "debug/walk.h"

typedef struct tn_observations tn_observations;

// Runs the context, whose device must be entered, and keeps what this walk will ask for. It sets
// `walker->observed`.
void tn_observe(tn_arena *arena, tn_context *context, tn_walker *walker);

// Whether the run held a tensor, and its value if so. Both take NULL for no observations.
bool tn_was_observed(const tn_observations *seen, const tn_walk_scope *scope, const char *name);
tn_held *tn_observed_value(const tn_observations *seen, tn_holder *holder,
                           const tn_walk_scope *scope, const char *name);

// The type that the run stored it as; TN_UNDEFINED if it was not observed.
tn_type tn_observed_storage(const tn_observations *seen, const tn_walk_scope *scope,
                            const char *name);

// Whether a lower precision was told, or chose, to leave the work of a tensor's node in float32, or
// with float32's range.
bool tn_observed_float32_work(const tn_observations *seen, const tn_walk_scope *scope,
                              const char *name);

// A host value for each of the context's bound inputs.
tn_held **tn_hold_inputs(tn_arena *arena, tn_holder *holder, tn_context *context);

// A walker for a context's network that takes all tensors, once it is given a `visit`.
tn_walker tn_walker_for(tn_arena *arena, const tn_context *context);
