// Experts' quantised weights: how they are held, and how rows are multiplied by them.
#pragma once

#include "ops/experts.h"

// What the weights are. One stands for (code - zero) * scale * gain.
typedef struct tn_expert_codes {
    int64_t experts, columns, depth;
    int64_t block;      // how many neighbours along the depth share a scale; the last may be fewer
    tn_type type;       // an unsigned integer or a float, of 2, 4 or 8 bits
    tn_type scale_type; // that holds each scale exactly
    tn_expr *code;      // its bits as uint8, over the axes (experts, columns, depth)
    tn_expr *scale;     // float32, over (experts, columns, blocks)
    tn_expr *zero;      // uint8, likewise. NULL for the middle of an integer's range
    tn_value *gains;    // one for each expert; or NULL
} tn_expert_codes;

// The weights at their small size, in the order that the target reads best.
typedef struct tn_held_codes tn_held_codes;

const tn_held_codes *tn_hold_codes(const tn_expert_codes *codes);

// For the work of tn_apply_experts: x times each of `count` sets of weights, of one depth.
void tn_multiply_by_codes(const tn_batches *batches, tn_value *x,
                          const tn_held_codes *const *weights, int count, tn_value **products);
