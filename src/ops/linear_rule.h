// The recurrence of linear attention: a loop over the tokens that carries each head's float32
// state.
#pragma once

#include "ops/heads.h"

// Each tensor is heads. The keys and the gates have one for each of the state's, and the queries a
// multiple of that.
typedef struct tn_linear_rule {
    tn_value *q, *k, *v;
    tn_value *decay; // its logarithm, for each place of a key; or NULL
    tn_value *rate;  // of width 1; or NULL, and then the state is not consulted for an update
    bool keeps_states, keeps_updates;
} tn_linear_rule;

// All are float32. What was not to be kept is NULL.
typedef struct tn_linear_results {
    tn_value *y;       // [batch, tokens, query heads, value width], times the node's `scale`
    tn_value *last;    // [batch, heads, key width, value width]
    tn_value *states;  // [batch, tokens, heads, key width, value width], after each token
    tn_value *updates; // [batch, tokens, heads, value width]: what each key was multiplied by
} tn_linear_results;

// `first` is the state before the tokens, or NULL for zeros.
tn_linear_results tn_follow_rule(tn_lowering *op, tn_linear_rule rule, tn_value *first);

// The input at `position`, which is a gate. Fails unless it is given just if the node's
// `update_rule` takes it.
tn_value *tn_decay_input(tn_lowering *op, int position);
tn_value *tn_rate_input(tn_lowering *op, int position);

// LinearAttention's inputs, each [batch, tokens, heads * width], for these counts of heads.
tn_linear_rule tn_read_linear_rule(tn_lowering *op, int64_t queries, int64_t keys, int64_t values);
