#include "ops/ml/scores.h"

#include <math.h>

tn_value *tn_features(tn_lowering *op, tn_type type) {
    tn_value *x = input_of_rank(op, 0, 1, 2);
    if (!tn_is_float(x->type) && !tn_is_integer(x->type))
        fail(op, "%s needs numbers, not %s", op->node->type, tn_type_name(x->type));
    if (x->shape.rank == 1) x = tn_reshape(x, TN_DIMS(size(op, 1), x->shape.at[0]));
    return tn_convert_value(x, type);
}

tn_value *tn_list_as_matrix(tn_lowering *op, const char *name, int64_t rows, int64_t columns) {
    tn_value *list = REQUIRED_LIST(op, name);
    if (list->type != TN_FLOAT32 ||
        tn_element_count(2, (int64_t[]){rows, columns}) != list_length(list))
        fail(op, "%s's %s have %lld entries, where %lld times %lld floats are needed",
             op->node->type, name, (long long)list_length(list), (long long)rows,
             (long long)columns);
    return tn_reshape(list, TN_DIMS(size(op, rows), size(op, columns)));
}

tn_value *tn_add_list(tn_lowering *op, tn_value *x, tn_value *list) {
    if (!list) return x;
    return tn_map(x->type, x->shape,
                  tn_add(element(x), tn_cast(load_stretched(op, list, x->shape), x->type)));
}

tn_transform tn_post_transform(tn_lowering *op) {
    return (tn_transform)choice_attribute(
        op, "post_transform",
        (const char *[]){"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT", NULL});
}

// By Winitzki's approximation of the inverse of erf, as in ONNX Runtime and the reference
// evaluator.
static tn_expr *probit(tn_expr *p) {
    const double a = 0.147;
    tn_expr *one = tn_like(p, 1), *x = tn_subtract(tn_add(p, p), one);
    tn_expr *logarithm = tn_unary(TN_LOG, tn_multiply(tn_subtract(one, x), tn_add(one, x)));
    tn_expr *v = tn_add(tn_like(p, 2 / (M_PI * a)), tn_multiply(logarithm, tn_like(p, 0.5)));
    tn_expr *root =
        tn_unary(TN_SQRT, tn_subtract(tn_multiply(v, v), tn_divide(logarithm, tn_like(p, a))));
    tn_expr *sign = tn_select(tn_less(x, tn_like(p, 0)), tn_like(p, -M_SQRT2), tn_like(p, M_SQRT2));
    return tn_multiply(sign, tn_unary(TN_SQRT, tn_subtract(root, v)));
}

// Scores of zero take no part, and stay zero.
static tn_value *softmax_zero(tn_value *scores) {
    tn_expr *s = element(scores), *absent = tn_less_equal(tn_unary(TN_ABS, s), tn_like(s, 1e-7));
    tn_value *others =
        tn_map(scores->type, scores->shape, tn_select(absent, tn_like(s, -INFINITY), s));
    return tn_map(scores->type, scores->shape,
                  tn_select(absent, tn_like(s, 0), element(tn_softmax(others, TN_AXIS_BIT(1)))));
}

tn_value *tn_transform_scores(tn_value *scores, tn_transform transform) {
    switch (transform) {
    case TN_BY_SOFTMAX: return tn_softmax(scores, TN_AXIS_BIT(1));
    case TN_BY_LOGISTIC: return tn_map(scores->type, scores->shape, tn_sigmoid(element(scores)));
    case TN_BY_SOFTMAX_ZERO: return softmax_zero(scores);
    case TN_BY_PROBIT: return tn_map(scores->type, scores->shape, probit(element(scores)));
    default: return scores;
    }
}

tn_value *tn_with_complement(tn_value *scores, double total) {
    tn_expr *s = element(scores);
    tn_value *other = tn_map(scores->type, scores->shape, tn_subtract(tn_like(s, total), s));
    return tn_concat((tn_value *[]){other, scores}, 2, 1);
}

tn_dim tn_best_column(tn_value *scores) {
    tn_dim sample = tn_axis(0, scores->shape.at[0]), columns = scores->shape.at[1];
    tn_dim column = tn_fresh_axis(columns), zero = tn_like(column, 0);
    tn_expr *best = tn_load(tn_reduce_axes(scores, TN_MAX, TN_AXIS_BIT(1)), TN_DIMS(sample, zero));
    tn_expr *is_worse = tn_less(tn_load(scores, TN_DIMS(sample, column)), best);
    tn_expr *first =
        tn_reduce(TN_MIN, column, tn_cast(tn_select(is_worse, columns, column), TN_INT32));
    return place_below(element(tn_map(TN_INT32, TN_DIMS(scores->shape.at[0]), first)),
                       tn_settle(columns));
}

tn_value *tn_class_labels(tn_lowering *op) {
    return REQUIRED_LIST(op, "classlabels_strings", "classlabels_int64s", "classlabels_ints");
}

void tn_output_classes(tn_lowering *op, tn_dim chosen, tn_value *scores) {
    tn_value *labels = tn_class_labels(op);
    if (chosen->high >= list_length(labels))
        fail(op, "%s has %lld classes, and labels for %lld", op->node->type,
             (long long)chosen->high + 1, (long long)list_length(labels));
    output(op, 0,
           tn_map(labels->type, TN_DIMS(scores->shape.at[0]), tn_load(labels, TN_DIMS(chosen))));
    output(op, 1, tn_convert_value(tn_transform_scores(scores, tn_post_transform(op)), TN_FLOAT32));
}
