// Elementwise arithmetic, comparisons and logic.
#include <math.h>

#include "ops/lowering.h"

// An integer goes through float64 where the function is not one on integers.
static void lower_unary(tn_lowering *op) {
    tn_op function = (tn_op)op->row->detail;
    tn_expr *x = operand(op, 0);
    if (tn_is_integer(x->type) && function >= TN_SQRT)
        result(op, tn_cast(tn_unary(function, tn_cast(x, TN_FLOAT64)), x->type));
    else
        result(op, tn_unary(function, x));
}

static void lower_log(tn_lowering *op) {
    result(op, tn_logarithm(operand(op, 0)));
}

// Every so often the total becomes a map, so that fusion can choose how many operands a kernel
// reads.
static tn_expr *combined_operands(tn_lowering *op, tn_op combine) {
    enum { GROUP = 16 };
    tn_expr *total = operand(op, 0);
    for (int i = 1; i < op->input_count; i++) {
        if (i % GROUP == 0)
            total = tn_load(tn_map(total->type, op->shape, total), tn_axes(op->shape));
        total = tn_binary(combine, total, operand(op, i));
    }
    return total;
}

// Before opset 7, `broadcast` and `axis` say where the second operand lines up with the first.
static void align_old_operand(tn_lowering *op) {
    if (op->opset >= 7 || !attribute(op, "axis")) return;
    tn_value *a = input(op, 0), *b = input(op, 1);
    tn_dims shape = b->shape;
    for (int k = axis_attribute(op, 0, a->shape.rank) + shape.rank; k < a->shape.rank; k++)
        shape = tn_dims_append(shape, size(op, 1));
    op->inputs[1] = TN_COPY(op->ir->arena, tn_datum, &(tn_datum){.value = tn_reshape(b, shape)}, 1);
}

static void lower_binary(tn_lowering *op) {
    align_old_operand(op);
    result(op, tn_binary((tn_op)op->row->detail, operand(op, 0), operand(op, 1)));
}

static void lower_equal(tn_lowering *op) {
    (input(op, 0)->type == TN_STRING ? tn_lower_equal_strings : lower_binary)(op);
}

static void lower_swapped(tn_lowering *op) {
    align_old_operand(op);
    result(op, tn_binary((tn_op)op->row->detail, operand(op, 1), operand(op, 0)));
}

static void lower_variadic(tn_lowering *op) {
    result(op, combined_operands(op, (tn_op)op->row->detail));
}

static void lower_mean(tn_lowering *op) {
    tn_expr *total = combined_operands(op, TN_ADD);
    result(op, tn_divide(total, tn_like(total, op->input_count)));
}

static void lower_reciprocal(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, tn_divide(tn_like(x, 1), x));
}

// Sign keeps its input's type, integers included; NaN stays NaN.
static void lower_sign(tn_lowering *op) {
    tn_expr *x = operand(op, 0), *zero = tn_like(x, 0);
    tn_expr *not_positive = tn_select(tn_less(x, zero), tn_like(x, -1), x);
    result(op, tn_select(tn_less(zero, x), tn_like(x, 1), not_positive));
}

// Without `fmod`, the result takes the divisor's sign, even where it is zero.
static void lower_mod(tn_lowering *op) {
    tn_expr *divisor = operand(op, 1), *zero = tn_like(divisor, 0);
    tn_expr *rest = tn_binary(TN_MODULO, operand(op, 0), divisor);
    tn_expr *opposed = tn_or(tn_and(tn_less(rest, zero), tn_less(zero, divisor)),
                             tn_and(tn_less(zero, rest), tn_less(divisor, zero)));
    tn_expr *floored = tn_select(opposed, tn_add(rest, divisor), rest);
    if (tn_is_float(rest->type))
        floored = tn_select(tn_equal(rest, zero),
                            tn_select(tn_less(divisor, zero), tn_like(zero, -0.0), zero), floored);
    result(op, integer_attribute(op, "fmod", 0) ? rest : floored);
}

static tn_expr *power(tn_expr *x, tn_expr *exponent) {
    if (tn_is(exponent, 1)) return x;
    if (tn_is(exponent, 2)) return tn_multiply(x, x);
    if (tn_is(exponent, 3)) return tn_multiply(tn_multiply(x, x), x);
    if (tn_is_float(x->type) && tn_is(exponent, 0.5)) return tn_unary(TN_SQRT, x);
    if (tn_is_float(x->type) || tn_is_integer(exponent->type))
        return tn_binary(TN_POWER, x, tn_cast(exponent, x->type));
    return tn_cast(tn_binary(TN_POWER, tn_cast(x, TN_FLOAT64), tn_cast(exponent, TN_FLOAT64)),
                   x->type);
}

static void lower_pow(tn_lowering *op) {
    align_old_operand(op);
    result(op, power(operand(op, 0), operand(op, 1)));
}

static void lower_bit_shift(tn_lowering *op) {
    required_attribute(op, "direction", TN_ATTRIBUTE_STRING);
    bool right = choice_attribute(op, "direction", (const char *[]){"LEFT", "RIGHT", NULL});
    result(op, tn_binary(right ? TN_SHIFT_RIGHT : TN_SHIFT_LEFT, operand(op, 0), operand(op, 1)));
}

static void lower_is_nan(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, tn_not(tn_equal(x, x)));
}

static void lower_is_inf(tn_lowering *op) {
    tn_expr *x = operand(op, 0), *found = tn_boolean(op->ir, false);
    if (integer_attribute(op, "detect_positive", 1)) found = tn_equal(x, tn_like(x, INFINITY));
    if (integer_attribute(op, "detect_negative", 1))
        found = tn_or(found, tn_equal(x, tn_like(x, -INFINITY)));
    result(op, found);
}

static void lower_where(tn_lowering *op) {
    tn_expr *chosen = tn_select(operand(op, 0), operand(op, 1), operand(op, 2));
    output(op, 0, tn_map(input(op, 1)->type, op->shape, chosen));
}

static void lower_clip(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    if (optional_input(op, 1)) x = tn_max(x, operand(op, 1));
    if (attribute(op, "min")) x = tn_max(x, tn_like(x, float_attribute(op, "min", 0)));
    if (optional_input(op, 2)) x = tn_min(x, operand(op, 2));
    if (attribute(op, "max")) x = tn_min(x, tn_like(x, float_attribute(op, "max", 0)));
    result(op, x);
}

const tn_operator tn_arithmetic_operators[] = {
    {"Abs", lower_unary, TN_ABS},
    {"Acos", lower_unary, TN_ACOS},
    {"Acosh", lower_unary, TN_ACOSH},
    {"Add", lower_binary, TN_ADD},
    {"And", lower_binary, TN_AND},
    {"Asin", lower_unary, TN_ASIN},
    {"Asinh", lower_unary, TN_ASINH},
    {"Atan", lower_unary, TN_ATAN},
    {"Atanh", lower_unary, TN_ATANH},
    {"BitShift", lower_bit_shift, 0},
    {"BitwiseAnd", lower_binary, TN_AND},
    {"BitwiseNot", lower_unary, TN_NOT},
    {"BitwiseOr", lower_binary, TN_OR},
    {"BitwiseXor", lower_binary, TN_XOR},
    {"Ceil", lower_unary, TN_CEIL},
    {"Clip", lower_clip, 0},
    {"Cos", lower_unary, TN_COS},
    {"Cosh", lower_unary, TN_COSH},
    {"Div", lower_binary, TN_DIVIDE},
    {"Equal", lower_equal, TN_EQUAL},
    {"Erf", lower_unary, TN_ERF},
    {"Exp", lower_unary, TN_EXP},
    {"Expm1", lower_unary, TN_EXPM1},
    {"Floor", lower_unary, TN_FLOOR},
    {"Greater", lower_swapped, TN_LESS},
    {"GreaterOrEqual", lower_swapped, TN_LESS_EQUAL},
    {"IsInf", lower_is_inf, 0},
    {"IsNaN", lower_is_nan, 0},
    {"Less", lower_binary, TN_LESS},
    {"LessOrEqual", lower_binary, TN_LESS_EQUAL},
    {"Log", lower_log, 0},
    {"Log1p", lower_unary, TN_LOG1P},
    {"Max", lower_variadic, TN_MAX},
    {"Mean", lower_mean, 0},
    {"Min", lower_variadic, TN_MIN},
    {"Mod", lower_mod, 0},
    {"Mul", lower_binary, TN_MULTIPLY},
    {"Neg", lower_unary, TN_NEGATE},
    {"Not", lower_unary, TN_NOT},
    {"Or", lower_binary, TN_OR},
    {"Pow", lower_pow, 0},
    {"Reciprocal", lower_reciprocal, 0},
    {"Round", lower_unary, TN_RINT},
    {"Sign", lower_sign, 0},
    {"Sin", lower_unary, TN_SIN},
    {"Sinh", lower_unary, TN_SINH},
    {"Sqrt", lower_unary, TN_SQRT},
    {"Sub", lower_binary, TN_SUBTRACT},
    {"Sum", lower_variadic, TN_ADD},
    {"Tan", lower_unary, TN_TAN},
    {"Tanh", lower_unary, TN_TANH},
    {"Where", lower_where, 0},
    {"Xor", lower_binary, TN_XOR},
    {0},
};
