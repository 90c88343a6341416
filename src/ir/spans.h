// A masked score, restated so that attention can pass over what the mask hides.
//
// A query's span is the keys from the first that it sees to the last. It is an int64: the low 31
// bits count the keys before it, the 31 from bit 32 those after it, and the sign says that it has
// holes. So 0 means that nothing is masked. In an empty span the two counts overlap.
#pragma once

#include "ir/expr.h"

// Outside the span the score is -infinity. Inside, it is `masked` if there are holes, else `plain`.
typedef struct tn_spanned {
    tn_expr *span, *masked, *plain;
} tn_spanned;

#define TN_MOST_SKIPPED_KEYS INT32_MAX

// From two int64 counts, of at most TN_MOST_SKIPPED_KEYS, and a bool.
tn_expr *tn_span_of_keys(tn_expr *before, tn_expr *after, tn_expr *holes);

// The score over `domain`, which is batch, query and key.
tn_expr *tn_spanned_score(tn_spanned parts, tn_dims domain);

// The parts of a score that was made so. For any other, `span` is NULL and the rest are the score.
tn_spanned tn_parts_of_score(tn_expr *score, tn_dims domain);
