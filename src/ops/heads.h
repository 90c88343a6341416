// What the attention operators share. They spell attention as two matmuls around a softmax, which
// the passes turn into the primitive wherever the target has it.
//
// A tensor of heads is [batch, heads, length, width]. Scores are [batch, heads, queries, keys].
#pragma once

#include "ops/lowering.h"

// From [batch, length, heads * width], and back.
tn_value *tn_split_heads(tn_lowering *op, tn_value *x, int64_t heads);
tn_value *tn_join_heads(tn_value *x);

// A required attribute that counts heads.
int64_t tn_head_count(tn_lowering *op, const char *name);

// x after the keys or values in `past`, which may be NULL.
tn_value *tn_after_past(tn_lowering *op, tn_value *past, tn_value *x);

// Each head of x, repeated in place until there are `heads`.
tn_value *tn_repeat_heads(tn_lowering *op, tn_value *x, tn_dim heads);

// Scores under construction: `value` is over tn_axes(shape), in at least float32.
typedef struct tn_scores {
    tn_dims shape;
    tn_expr *value;
    tn_dim batch, head, query, key; // the axes
} tn_scores;

// q.k times the node's `scale`, which by default, or if it is 0, is one over the root of the width.
tn_scores tn_score_heads(tn_lowering *op, tn_value *q, tn_value *k);

// Applies the node's `softcap`, if it has one.
void tn_cap_scores(tn_lowering *op, tn_scores *scores);
void tn_mask_scores(tn_scores *scores, tn_expr *allowed);
tn_value *tn_scores_as(const tn_scores *scores, tn_type type);

// Their softmax. With `may_be_empty`, a query that is allowed no key gets zeros.
tn_value *tn_weigh_scores(const tn_scores *scores, bool may_be_empty);

// The weighted sums of v, as heads of `type`.
tn_value *tn_attend(tn_lowering *op, tn_value *weights, tn_value *v, tn_type type);

// Turns pairs among the first `width` elements of each head. The tables are [rows, width / 2] or
// wider, and `row` is over the axes of x.
typedef struct tn_rotation {
    tn_value *cosines, *sines;
    tn_dim row;
    tn_dim width;
    bool interleaved;
} tn_rotation;

tn_value *tn_rotate_heads(tn_lowering *op, tn_value *x, tn_rotation rotation);

// The row of a table for each token of x, from [batch, length] positions, checked in the run.
tn_dim tn_rotation_row(tn_lowering *op, tn_value *x, tn_value *table, tn_value *positions);
