// The gates around linear attention and shared experts, which ONNX Runtime has as single operators.
#include "ops/lowering.h"

static tn_value *input_like(tn_lowering *op, int position, tn_value *x, int equal_axes) {
    tn_value *other = float_input(op, position, x->shape.rank, x->shape.rank);
    for (int k = 0; k < equal_axes; k++) require_equal(op, x, k, other, k);
    return other;
}

// The last axis holds several heads, each as long as the scale.
static void lower_gated_norm(tn_lowering *op) {
    tn_value *x = float_input(op, 0, 1, TN_MAX_RANK - 1), *scale = float_input(op, 1, 1, 1);
    int last = x->shape.rank - 1;
    tn_value *gate = input_like(op, 2, x, x->shape.rank);
    int64_t width = tn_settle(scale->shape.at[0]);
    if (width < 1 ||
        !tn_require(tn_equal(tn_remainder(x->shape.at[last], size(op, width)), size(op, 0))))
        fail(op, "%s cannot split %s into heads of %lld", op->node->type, shape_text(x),
             (long long)width);
    tn_dims shape = tn_dims_set(x->shape, last, tn_quotient(x->shape.at[last], size(op, width)));
    shape = tn_dims_append(shape, size(op, width));
    tn_expr *own = element(tn_reshape(x, shape)), *z = element(tn_reshape(gate, shape));

    tn_value *squares = tn_map(tn_wide_type(x->type), shape, tn_multiply(own, own));
    tn_expr *power = tn_load_broadcast(tn_mean(squares, TN_AXIS_BIT(last + 1)), shape);
    power = tn_add(power, tn_like(power, float_attribute(op, "epsilon", 1e-5)));
    tn_expr *y =
        tn_multiply(tn_divide(own, tn_unary(TN_SQRT, power)), load_stretched(op, scale, shape));
    bool is_silu =
        choice_attribute(op, "activation", (const char *[]){"silu", "swish", "sigmoid", NULL}) < 2;
    y = tn_multiply(y, is_silu ? tn_multiply(z, tn_sigmoid(z)) : tn_sigmoid(z));
    output(op, 0, tn_reshape(tn_map(x->type, shape, y), x->shape));
}

static void lower_gated_add(tn_lowering *op) {
    tn_value *x = float_input(op, 0, 1, TN_MAX_RANK), *y = input_like(op, 1, x, x->shape.rank);
    int last = x->shape.rank - 1;
    tn_value *gate = input_like(op, 2, x, last);
    if (optional_input(op, 3)) {
        gate = tn_broadcast_matmul(op, gate, float_input(op, 3, 2, 2));
        gate = tn_map(x->type, gate->shape, tn_sigmoid(tn_narrow(element(gate), x->type, false)));
    }
    tn_demand(tn_equal(gate->shape.at[last], size(op, 1)), "%s needs one gate for each row, not %s",
              op->node->type, shape_text(gate));
    tn_expr *factor = tn_narrow(tn_load_broadcast(gate, x->shape), x->type, false);
    tn_expr *added = tn_narrow(tn_multiply(element(y), factor), x->type, false);
    output(op, 0, tn_map(x->type, x->shape, tn_add(element(x), added)));
}

static tn_expr *per_head(tn_lowering *op, int position, tn_value *x) {
    tn_value *vector = float_input(op, position, 1, 1);
    require_equal(op, x, x->shape.rank - 1, vector, 0);
    return tn_cast(tn_load_broadcast(vector, x->shape), x->type);
}

static void lower_attention_gates(tn_lowering *op) {
    tn_value *a = float_input(op, 0, 1, TN_MAX_RANK);
    tn_expr *step = tn_softplus(tn_add(element(a), per_head(op, 1, a)));
    output(op, 0, tn_map(a->type, a->shape, tn_multiply(per_head(op, 2, a), step)));
    if (!wants_output(op, 1)) return;
    tn_value *b = input_like(op, 3, a, a->shape.rank);
    output(op, 1, tn_map(a->type, b->shape, tn_sigmoid(element(b))));
}

const tn_operator tn_gates_operators[] = {
    {"com.microsoft/GatedAdd", lower_gated_add, 0},
    {"com.microsoft/GatedRMSNorm", lower_gated_norm, 0},
    {"com.microsoft/LinearAttentionGate", lower_attention_gates, 0},
    {0},
};
