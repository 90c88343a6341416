// What a map costs a multiprocessor, by the way that its elements are dealt out to threads. Loads
// that are no vectors go through L1 one at a time, and collide there if a warp's lie apart. That
// can take many times as long as memory does.
#pragma once

#include "backend/cuda/map_parts.h"

// A thread takes `width` places along `lanes`, and the next thread those after it along `threads`.
typedef struct tn_deal {
    tn_dim threads, lanes;
    int width;
} tn_deal;

// Cycles for 32 elements.
typedef struct tn_effort {
    double cache, arithmetic;
    double loads;    // how many of a thread's differ by lane
    bool is_regular; // each load is a vector or the same for all lanes; or too many to tell
} tn_effort;

tn_effort tn_effort_of(tn_expr *body, tn_deal deal);

// The same with the step's stores and its traffic to memory, as one figure.
double tn_step_cycles(const tn_step *step, tn_effort effort, int width);
