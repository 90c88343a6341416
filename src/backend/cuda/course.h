// Gives each step its course, which cue.h defines. Of a tensor that is too large for L2, what stays
// there is the part that was touched last, so its next reader starts at that end. And what is spent
// makes way for what is not.
#pragma once

#include "schedule/plan.h"

// For steps that have their dispatches, in the order in which they run.
void tn_set_courses(tn_arena *arena, tn_steps steps, const int64_t *hints);
