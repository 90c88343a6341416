// Activation functions.
#include <math.h>

#include "ops/lowering.h"

static tn_expr *parameter(tn_lowering *op, tn_expr *x, const char *name, double fallback) {
    return tn_like(x, float_attribute(op, name, fallback));
}

static tn_expr *if_negative(tn_expr *x, tn_expr *negative) {
    return tn_select(tn_less(x, tn_like(x, 0)), negative, x);
}

tn_expr *tn_sigmoid(tn_expr *x) {
    tn_expr *one = tn_like(x, 1);
    return tn_divide(one, tn_add(one, tn_unary(TN_EXP, tn_unary(TN_NEGATE, x))));
}

tn_expr *tn_gelu(tn_expr *x, bool by_tanh) {
    tn_expr *curve = tn_unary(TN_ERF, tn_multiply(x, tn_like(x, M_SQRT1_2)));
    if (by_tanh) {
        tn_expr *cubic = tn_multiply(tn_multiply(tn_multiply(x, x), x), tn_like(x, 0.044715));
        curve = tn_unary(TN_TANH, tn_multiply(tn_add(x, cubic), tn_like(x, sqrt(M_2_PI))));
    }
    return tn_multiply(tn_multiply(x, tn_like(x, 0.5)), tn_add(curve, tn_like(x, 1)));
}

// In a form that cannot overflow.
tn_expr *tn_softplus(tn_expr *x) {
    tn_expr *tail = tn_unary(TN_EXP, tn_unary(TN_NEGATE, tn_unary(TN_ABS, x)));
    return tn_add(tn_max(x, tn_like(x, 0)), tn_unary(TN_LOG1P, tail));
}

static tn_expr *hard_sigmoid(tn_expr *x, tn_expr *slope, tn_expr *offset) {
    return tn_clamp(tn_add(tn_multiply(x, slope), offset), tn_like(x, 0), tn_like(x, 1));
}

static void lower_relu(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, tn_max(x, tn_like(x, 0)));
}

static void lower_leaky_relu(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, if_negative(x, tn_multiply(x, parameter(op, x, "alpha", 0.01))));
}

// Before opset 7, a slope of one dimension goes with the channels.
static void lower_prelu(tn_lowering *op) {
    tn_value *x = input(op, 0), *slope = input(op, 1);
    if (op->opset < 7 && slope->shape.rank == 1)
        for (int k = 2; k < x->shape.rank; k++)
            slope = tn_reshape(slope, tn_dims_append(slope->shape, size(op, 1)));
    tn_expr *scaled = tn_multiply(element(x), load_stretched(op, slope, x->shape));
    output(op, 0, tn_map(x->type, x->shape, if_negative(element(x), scaled)));
}

static void lower_thresholded_relu(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, tn_select(tn_less(parameter(op, x, "alpha", 1), x), x, tn_like(x, 0)));
}

static void lower_elu(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, if_negative(x, tn_multiply(tn_unary(TN_EXPM1, x), parameter(op, x, "alpha", 1))));
}

static void lower_selu(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    tn_expr *tail =
        tn_multiply(tn_unary(TN_EXPM1, x), parameter(op, x, "alpha", 1.6732632423543772));
    result(op, tn_multiply(if_negative(x, tail), parameter(op, x, "gamma", 1.0507009873554805)));
}

static void lower_celu(tn_lowering *op) {
    tn_expr *x = operand(op, 0), *alpha = parameter(op, x, "alpha", 1);
    result(op, if_negative(x, tn_multiply(tn_unary(TN_EXPM1, tn_divide(x, alpha)), alpha)));
}

static void lower_sigmoid(tn_lowering *op) {
    result(op, tn_sigmoid(operand(op, 0)));
}

static void lower_hard_sigmoid(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, hard_sigmoid(x, parameter(op, x, "alpha", 0.2), parameter(op, x, "beta", 0.5)));
}

static void lower_hard_swish(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, tn_multiply(x, hard_sigmoid(x, tn_like(x, 1.0 / 6), tn_like(x, 0.5))));
}

// The product with a second input, for the rows whose detail says that they are gates.
static tn_expr *gated(tn_lowering *op, tn_expr *activated) {
    return op->row->detail ? tn_multiply(activated, operand(op, 1)) : activated;
}

static void lower_swish(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, gated(op, tn_multiply(x, tn_sigmoid(tn_multiply(x, parameter(op, x, "alpha", 1))))));
}

static void lower_gelu(tn_lowering *op) {
    bool by_tanh = choice_attribute(op, "approximate", (const char *[]){"none", "tanh", NULL});
    result(op, gated(op, tn_gelu(operand(op, 0), by_tanh)));
}

static void lower_softplus(tn_lowering *op) {
    result(op, tn_softplus(operand(op, 0)));
}

static void lower_softsign(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, tn_divide(x, tn_add(tn_unary(TN_ABS, x), tn_like(x, 1))));
}

static void lower_mish(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, tn_multiply(x, tn_unary(TN_TANH, tn_softplus(x))));
}

// An integer is shrunk as a float, since the bias and the threshold are floats.
static void lower_shrink(tn_lowering *op) {
    tn_expr *given = operand(op, 0);
    tn_expr *x = tn_is_float(given->type) ? given : tn_cast(given, TN_FLOAT64);
    tn_expr *bias = parameter(op, x, "bias", 0), *threshold = parameter(op, x, "lambd", 0.5);
    tn_expr *above = tn_select(tn_less(threshold, x), tn_subtract(x, bias), tn_like(x, 0));
    tn_expr *shrunk = tn_select(tn_less(x, tn_unary(TN_NEGATE, threshold)), tn_add(x, bias), above);
    result(op, tn_cast(shrunk, given->type));
}

// It drops nothing unless it is told that it is training. Before opset 10, its mask has x's type.
static void lower_dropout(tn_lowering *op) {
    tn_value *x = input(op, 0), *y = x;
    tn_expr *kept = tn_boolean(op->ir, true), *all = element(x);
    tn_expr *training = optional_input(op, 2) ? tn_load_scalar(input(op, 2)) : tn_not(kept);
    if (!tn_is(training, 0)) {
        tn_expr *ratio = optional_input(op, 1) ? tn_cast(tn_load_scalar(input(op, 1)), all->type)
                                               : tn_like(all, 0.5);
        ratio = tn_select(training, ratio, tn_like(ratio, 0));
        kept = tn_less_equal(ratio, tn_uniform(op, x->shape, all->type));
        tn_expr *scaled = tn_divide(all, tn_subtract(tn_like(ratio, 1), ratio));
        y = tn_map(x->type, x->shape, tn_select(kept, scaled, tn_like(all, 0)));
    }
    output(op, 0, y);
    tn_type mask = op->opset < 10 ? x->type : TN_BOOL;
    if (wants_output(op, 1)) output(op, 1, tn_map(mask, x->shape, tn_cast(kept, mask)));
}

const tn_operator tn_activation_operators[] = {
    {"Celu", lower_celu, 0},
    {"Dropout", lower_dropout, 0},
    {"Elu", lower_elu, 0},
    {"GeGLU", lower_gelu, true},
    {"Gelu", lower_gelu, 0},
    {"HardSigmoid", lower_hard_sigmoid, 0},
    {"HardSwish", lower_hard_swish, 0},
    {"LeakyRelu", lower_leaky_relu, 0},
    {"Mish", lower_mish, 0},
    {"PRelu", lower_prelu, 0},
    {"Relu", lower_relu, 0},
    {"Selu", lower_selu, 0},
    {"Shrink", lower_shrink, 0},
    {"Sigmoid", lower_sigmoid, 0},
    {"Softplus", lower_softplus, 0},
    {"Softsign", lower_softsign, 0},
    {"SwiGLU", lower_swish, true},
    {"Swish", lower_swish, 0},
    {"ThresholdedRelu", lower_thresholded_relu, 0},
    {0},
};
