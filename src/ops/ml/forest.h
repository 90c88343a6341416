// Decision trees in one form, whichever operator spelt them, and their evaluation on the device.
#pragma once

#include "ops/ml/scores.h"

// How a feature compares with a branch's threshold.
enum { TN_BELOW, TN_LEVEL, TN_ABOVE, TN_MISSING, TN_OUTCOMES };

// A link is a branch's number, or the complement (~) of a leaf's.
typedef struct tn_branch {
    int64_t feature;
    double threshold;
    int32_t links[TN_OUTCOMES];
} tn_branch;

typedef struct tn_vote {
    int32_t leaf;
    int64_t target;
    double weight;
} tn_vote;

// In the order of TreeEnsemble's numbers.
typedef enum tn_aggregate { TN_BY_MEAN, TN_BY_SUM, TN_BY_LEAST, TN_BY_GREATEST } tn_aggregate;

// Every link must be in range. Features, targets and cycles are checked here.
typedef struct tn_forest {
    TN_VECTOR(int32_t) roots; // links
    TN_VECTOR(tn_branch) branches;
    TN_VECTOR(tn_vote) votes;
    int32_t leaf_count;
    int64_t target_count;
    tn_aggregate aggregate;
} tn_forest;

// [samples, targets], in x's type, which is float32 or float64. A target with no vote gets zero.
tn_value *tn_evaluate_forest(tn_lowering *op, const tn_forest *forest, tn_value *x);
