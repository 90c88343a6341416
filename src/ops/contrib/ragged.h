// Sequences of differing lengths whose tokens lie end to end along a tensor's first axis.
#pragma once

#include "ops/lowering.h"

typedef struct tn_ragged {
    tn_value *offsets; // [batch + 1]: where each sequence starts, and then the count of tokens
    tn_dim batch, tokens;
    tn_dim longest;
} tn_ragged;

// From the input at `position`. The run waits for it, once for all nodes, and fails unless it rises
// from 0 to `tokens`.
tn_ragged tn_read_ragged(tn_lowering *op, int position, tn_dim tokens);

// An input that has an integer for each of `count` things.
tn_value *tn_counts_input(tn_lowering *op, int position, tn_dim count);

// An integer from data, as an index from 0 to `most`.
tn_dim tn_clamped_index(tn_expr *x, tn_dim most);

// The greatest element of the integer map `x` over `count` places, as a size. It is 0 if there are
// none, and -1 if any is outside 0 to `most`.
tn_dim tn_read_greatest(tn_expr *x, tn_dim count, tn_dim most);

tn_dim tn_first_token(tn_ragged r, tn_dim sequence);
tn_dim tn_token_count(tn_ragged r, tn_dim sequence);

// A token's sequence, and its place in that.
tn_dims tn_token_place(tn_ragged r, tn_dim token);

// [tokens, ...] as [batch, length, ...], with zeros past each sequence's end; and back.
tn_value *tn_pad_sequences(tn_ragged r, tn_value *x, tn_dim length);
tn_value *tn_join_sequences(tn_ragged r, tn_value *x);
