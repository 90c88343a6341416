// Tensors made from attributes and sizes alone.
#include "ops/lowering.h"

static tn_value *attribute_constant(tn_lowering *op, const tn_onnx_attribute *given) {
    int64_t count = given->count;
    int rank = given->kind >= TN_ATTRIBUTE_FLOATS;
    switch (given->kind) {
    case TN_ATTRIBUTE_TENSOR: return tn_tensor_constant(op->ir, given->tensor);
    case TN_ATTRIBUTE_FLOAT:
    case TN_ATTRIBUTE_FLOATS:
        return tn_new_constant(op->ir, TN_FLOAT32, rank, &count, given->floats, true);
    case TN_ATTRIBUTE_INT:
    case TN_ATTRIBUTE_INTS:
        return tn_new_constant(op->ir, TN_INT64, rank, &count, given->integers, true);
    case TN_ATTRIBUTE_STRING:
    case TN_ATTRIBUTE_STRINGS:
        return tn_new_constant(op->ir, TN_STRING, rank, &count, given->strings, true);
    default: fail(op, "Constant's attribute '%s' is of the wrong kind", given->name);
    }
}

static void lower_constant(tn_lowering *op) {
    if (op->node->attributes.count != 1) fail(op, "Constant needs exactly one attribute");
    output(op, 0, attribute_constant(op, &op->node->attributes.items[0]));
}

static void lower_constant_of_shape(tn_lowering *op) {
    int rank;
    const tn_dim *sizes = tn_sizes_of(input(op, 0), &rank);
    tn_dims shape = checked_shape(op, sizes, rank);
    if (!attribute(op, "value")) {
        output(op, 0, tn_map(TN_FLOAT32, shape, tn_number(op->ir, TN_FLOAT32, 0)));
        return;
    }
    tn_value *fill = attribute_constant(op, required_attribute(op, "value", TN_ATTRIBUTE_TENSOR));
    output(op, 0, tn_map(fill->type, shape, tn_load_scalar(fill)));
}

static tn_dim size_of(tn_value *x) {
    tn_load_scalar(x);
    return tn_sizes_of(x, NULL)[0];
}

// The number of steps from start to limit, rounded up; less than zero if they lead away.
static tn_dim integer_steps(tn_lowering *op) {
    tn_dim distance = tn_subtract(size_of(input(op, 1)), size_of(input(op, 0)));
    tn_dim delta = size_of(input(op, 2));
    tn_demand(tn_not(tn_equal(delta, size(op, 0))), "Range's delta is zero");
    distance = tn_select(tn_less(delta, size(op, 0)), tn_times(distance, -1), distance);
    return tn_ceil_quotient(distance, tn_unary(TN_ABS, delta));
}

static tn_dim float_steps(tn_lowering *op) {
    tn_expr *distance = tn_subtract(tn_load_scalar(input(op, 1)), tn_load_scalar(input(op, 0)));
    tn_expr *delta = tn_load_scalar(input(op, 2)), *zero = tn_like(delta, 0);
    tn_expr *steps = tn_unary(TN_CEIL, tn_divide(distance, delta));
    if (delta->op == TN_CONSTANT && !tn_is(delta, 0)) return size_from(steps);
    // One number from the device tells both: it is -1 for a delta of zero.
    tn_dim count =
        size_from(tn_select(tn_equal(delta, zero), tn_like(zero, -1), tn_max(steps, zero)));
    tn_demand(tn_not(tn_equal(count, size(op, -1))), "Range's delta is zero");
    return count;
}

static void lower_range(tn_lowering *op) {
    tn_type type = input(op, 0)->type;
    tn_dims shape =
        TN_DIMS(tn_max(tn_is_float(type) ? float_steps(op) : integer_steps(op), size(op, 0)));
    tn_expr *steps = tn_multiply(tn_cast(tn_axes(shape).at[0], type), tn_load_scalar(input(op, 2)));
    output(op, 0, tn_map(type, shape, tn_add(tn_load_scalar(input(op, 0)), steps)));
}

static void lower_eye_like(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, 2);
    tn_type type = type_attribute(op, "dtype", x->type);
    tn_dims at = tn_axes(x->shape);
    tn_expr *on_diagonal = tn_equal(tn_plus(at.at[0], integer_attribute(op, "k", 0)), at.at[1]);
    output(op, 0, tn_map(type, x->shape, tn_cast(on_diagonal, type)));
}

const tn_operator tn_constant_operators[] = {
    {"Constant", lower_constant, 0},
    {"ConstantOfShape", lower_constant_of_shape, 0},
    {"EyeLike", lower_eye_like, 0},
    {"Range", lower_range, 0},
    {0},
};
