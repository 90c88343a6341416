// The parts of GroupQueryAttention that its kin have too.
#pragma once

#include "ops/heads.h"

// An RMS norm of each head, if the input at `position` gives its gains. `name` is its epsilon's.
tn_value *tn_normalized_heads(tn_lowering *op, tn_value *x, int position, const char *name);

// The softmax of the scores, beside any sinks in input 11. A query with no key gets zeros.
tn_value *tn_weights_with_sink(tn_lowering *op, const tn_scores *scores);
