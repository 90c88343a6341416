// Work on rows that each choose some of many experts, and so have weights that data picks.
#pragma once

#include "ops/lowering.h"

// Rows come to the work as [batches, rows, width], where all of a batch's have one expert.
typedef struct tn_batches {
    tn_dim expert;   // a function of axis 0
    tn_expr *chosen; // likewise: false where no row of the batch counts
    bool lone;       // each batch is one row, and weights are best read where they lie
} tn_batches;

typedef struct tn_experts {
    tn_dim count;
    // Up to this many choices for each expert, it is faster to take each by itself than in groups.
    int few;
    bool distinct; // no row chooses an expert twice
    // Gives [batches, rows, any width]. It may be called more than once.
    tn_value *(*work)(const void *state, const tn_batches *batches, tn_value *x);
    const void *state;
} tn_experts;

// For x [rows, width] and integer choices [rows, k], which are checked in the run: the result of
// each choice, as [rows, k, the work's width] in x's wide type.
tn_value *tn_apply_experts(const tn_experts *experts, tn_value *x, tn_value *choices);

// For the work: x times its experts' weights, which are [experts, columns, depth].
tn_value *tn_expert_matmul(const tn_batches *batches, tn_value *x, tn_value *weights);
