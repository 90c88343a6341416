// Which values are stored, and which are computed inside the kernels that read them.
#pragma once

#include "ir/graph.h"
#include "ir/target.h"

// What becomes of one value.
typedef struct tn_fate {
    bool inlined;      // each reader computes it
    tn_value *alias;   // it has no step of its own: it shares this value's memory
    tn_value *product; // a map that is the epilogue of this matmul's or convolution's output
    bool absorbed;     // such an output, which is then never stored
    int upright;       // as a step's, for the map's squeezed shape
} tn_fate;

// One for each value, by id.
tn_fate *tn_decide_fusion(tn_ir *ir, const tn_target *target);

// A shape without its dimensions of 1, and the index into the shape for that smaller domain's axes.
tn_dims tn_squeezed(tn_dims shape, tn_dims *index);
