// The parts of scheduling that follow fusion.
#pragma once

#include "schedule/fusion.h"
#include "schedule/plan.h"

// Makes the plans' steps, and a buffer for each stored value.
void tn_make_steps(tn_program *program, const tn_fate *fates);

// Turns each load into one by offset.
tn_expr *tn_flatten_loads(tn_expr *x);

// Reorders the reduces in a flattened expression, where that makes their loads contiguous.
tn_expr *tn_reduce_in_memory_order(tn_expr *x);

// Sets a MAP or SCATTER step's domain, body and offset from flattened expressions over the axes of
// `shape`, with as few axes as will do. `offset` may be NULL.
void tn_set_domain(tn_step *step, tn_dims shape, tn_expr *body, tn_dim offset);

// Adds an ONNX node to those that a step computes, unless it is there or NULL.
void tn_add_origin(tn_arena *arena, tn_step *step, const tn_origin *origin);

// Whether the reader reads one of the maker's outputs.
bool tn_feeds(const tn_step *maker, const tn_step *reader);

// Makes one step, with both outputs, of a map or a product and a map that reads it in place.
void tn_find_byproducts(tn_program *program, const tn_target *target);

// Decides each step's `wide`, and guards the sizes that the others rely on.
void tn_choose_index_widths(tn_program *program, const tn_target *target);

// Makes one step of neighbouring maps that do not depend on each other.
void tn_bundle_maps(tn_program *program, const tn_target *target);

// Gives each buffer its home, and each step its `frees`.
void tn_plan_memory(tn_program *program);

// Sets the buffers' places and underlays, and the steps' shortcuts.
void tn_plan_overwriting(tn_program *program);

// When all the steps up to a place have finished.
static inline tn_clock tn_clock_at(int place) {
    tn_clock clock;
    for (int lane = 0; lane < TN_LANES; lane++) clock.places[lane] = place;
    return clock;
}

// Makes forks of the main plan's branches, where that saves time.
void tn_choose_lanes(tn_program *program, const tn_target *target);

// Sets each slot's `below`, and the order of the slots.
void tn_stack_slots(tn_program *program);

// Raises if the prepare plan is past the limits on folded constants.
void tn_check_folding(const tn_program *program);
