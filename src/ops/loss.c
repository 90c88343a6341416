// Losses over class scores of shape [N, C, ...].
#include "ops/lowering.h"

typedef enum loss_reduction { MEAN, SUM, NONE } loss_reduction;

static tn_expr *total(tn_dims shape, tn_expr *body) {
    tn_value *each = tn_map(body->type, shape, body);
    return tn_load_scalar(tn_reduce_axes(each, TN_ADD, axis_range(0, shape.rank)));
}

// The mean is weighted, and an ignored label weighs nothing.
static tn_value *likelihood_loss(tn_lowering *op, tn_value *scores, tn_type type) {
    int rank = scores->shape.rank;
    tn_value *labels = input_of_rank(op, 1, rank - 1, rank - 1);
    for (int k = 0; k < rank - 1; k++) require_equal(op, scores, k ? k + 1 : 0, labels, k);
    tn_dims shape = labels->shape;
    tn_dim classes = scores->shape.at[1], none = size(op, 0);
    tn_demand(tn_or(tn_less(none, classes), tn_equal(tn_volume(op->ir, shape), none)),
              "%s's scores %s have no classes", op->node->type, shape_text(scores));

    tn_expr *label = tn_cast(element(labels), TN_INT64), *ignored = tn_boolean(op->ir, false);
    if (attribute(op, "ignore_index"))
        ignored =
            tn_equal(label, tn_integer(op->ir, TN_INT64, integer_attribute(op, "ignore_index", 0)));
    tn_dim chosen = tn_checked(tn_select(ignored, tn_like(label, 0), label), classes);
    tn_expr *score = tn_load(scores, tn_dims_insert(tn_axes(shape), 1, chosen));
    tn_expr *weight = tn_like(score, 1), *zero = tn_like(score, 0);
    if (optional_input(op, 2)) {
        require_equal(op, input_of_rank(op, 2, 1, 1), 0, scores, 1);
        weight = tn_load(input(op, 2), TN_DIMS(chosen));
    }
    tn_expr *loss = tn_select(ignored, zero, tn_unary(TN_NEGATE, tn_multiply(score, weight)));

    loss_reduction reduction = (loss_reduction)choice_attribute(
        op, "reduction", (const char *[]){"mean", "sum", "none", NULL});
    if (reduction == NONE) return tn_map(type, shape, loss);
    loss = total(shape, loss);
    if (reduction == MEAN) loss = tn_divide(loss, total(shape, tn_select(ignored, zero, weight)));
    return tn_map(type, (tn_dims){0}, loss);
}

static void lower_negative_log_likelihood(tn_lowering *op) {
    tn_value *scores = input_of_rank(op, 0, 2, TN_MAX_RANK);
    output(op, 0, likelihood_loss(op, scores, scores->type));
}

static void lower_softmax_cross_entropy(tn_lowering *op) {
    tn_value *scores = input_of_rank(op, 0, 2, TN_MAX_RANK);
    tn_value *logarithms = tn_log_softmax(scores, TN_AXIS_BIT(1));
    output(op, 0, likelihood_loss(op, logarithms, scores->type));
    output(op, 1, logarithms);
}

const tn_operator tn_loss_operators[] = {
    {"NegativeLogLikelihoodLoss", lower_negative_log_likelihood, 0},
    {"SoftmaxCrossEntropyLoss", lower_softmax_cross_entropy, 0},
    {0},
};
