// What the classical models share. Their inputs are [samples, features], and their scores
// [samples, classes].
#pragma once

#include "ops/lookup.h"

// In the order of TreeEnsemble's numbers.
typedef enum tn_transform {
    TN_UNTRANSFORMED,
    TN_BY_SOFTMAX,
    TN_BY_LOGISTIC,
    TN_BY_SOFTMAX_ZERO,
    TN_BY_PROBIT
} tn_transform;

// The first input in that type. A vector is one sample.
tn_value *tn_features(tn_lowering *op, tn_type type);

// A list of the node's as [rows, columns]. Fails unless that is its length.
tn_value *tn_list_as_matrix(tn_lowering *op, const char *name, int64_t rows, int64_t columns);

// x plus a list, which has one entry or one for each column, or is NULL.
tn_value *tn_add_list(tn_lowering *op, tn_value *x, tn_value *list);

tn_transform tn_post_transform(tn_lowering *op);
tn_value *tn_transform_scores(tn_value *scores, tn_transform transform);

// From one column s: `total` - s, and s.
tn_value *tn_with_complement(tn_value *scores, double total);

// Each sample's first best column, over axis 0.
tn_dim tn_best_column(tn_value *scores);

tn_value *tn_class_labels(tn_lowering *op);

// A classifier's outputs: the label of the class `chosen`, and the scores after the post_transform.
void tn_output_classes(tn_lowering *op, tn_dim chosen, tn_value *scores);
