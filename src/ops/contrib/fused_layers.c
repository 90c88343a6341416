// The activations and normalisations that ONNX Runtime's optimiser writes into models.
#include "ops/restated.h"

static void lower_gelu(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    if (optional_input(op, 1)) x = tn_add(x, operand(op, 1));
    result(op, tn_gelu(x, op->row->detail));
}

static void lower_quick_gelu(tn_lowering *op) {
    tn_expr *x = operand(op, 0);
    result(op, tn_multiply(
                   x, tn_sigmoid(tn_multiply(x, tn_like(x, float_attribute(op, "alpha", 1.702))))));
}

// x plus the input at `position`, if there is one.
static tn_value *plus_input(tn_lowering *op, tn_value *x, int position) {
    if (!optional_input(op, position)) return x;
    return tn_map(x->type, x->shape,
                  tn_add(element(x), load_stretched(op, input(op, position), x->shape)));
}

static tn_value *biased(tn_lowering *op) {
    tn_value *x = float_input(op, 0, 1, TN_MAX_RANK);
    input(op, 1);
    return plus_input(op, x, 1);
}

static void lower_bias_add(tn_lowering *op) {
    input(op, 2);
    output(op, 0, plus_input(op, biased(op), 2));
}

static void lower_bias_dropout(tn_lowering *op) {
    tn_lowering *dropout =
        restate(op, "Dropout", biased(op), optional_input(op, 3), optional_input(op, 4));
    output(op, 0, plus_input(op, lowered(dropout), 2));
}

// The first (0) or second (1) half of x's last axis.
static tn_value *half_of(tn_lowering *op, tn_value *x, int which) {
    int last = x->shape.rank - 1;
    tn_dim half = tn_quotient(x->shape.at[last], size(op, 2));
    tn_demand(tn_equal(tn_times(half, 2), x->shape.at[last]),
              "%s cannot halve the last dimension of %s", op->node->type, shape_text(x));
    return tn_slice(x, last, tn_times(half, which), half);
}

static void lower_bias_split_gelu(tn_lowering *op) {
    tn_value *x = biased(op), *linear = half_of(op, x, 0);
    tn_expr *gate = tn_gelu(element(half_of(op, x, 1)), false);
    output(op, 0, tn_map(x->type, linear->shape, tn_multiply(element(linear), gate)));
}

// With one input, its first half is the gate.
static void lower_swiglu(tn_lowering *op) {
    tn_value *gates = float_input(op, 0, !optional_input(op, 1), TN_MAX_RANK);
    tn_value *values = optional_input(op, 1);
    if (!values) {
        values = half_of(op, gates, 1);
        gates = half_of(op, gates, 0);
    }
    tn_expr *gate = element(gates), *linear = load_stretched(op, values, gates->shape);
    double limit = float_attribute(op, "limit", 0);
    if (limit > 0) {
        gate = tn_min(gate, tn_like(gate, limit));
        linear = tn_clamp(linear, tn_like(linear, -limit), tn_like(linear, limit));
    }
    tn_expr *slope = tn_like(gate, float_attribute(op, "activation_alpha", 1));
    gate = tn_multiply(gate, tn_sigmoid(tn_multiply(gate, slope)));
    double offset = float_attribute(op, "activation_beta", 0);
    if (offset != 0) linear = tn_add(linear, tn_like(linear, offset));
    output(op, 0, tn_map(gates->type, gates->shape, tn_multiply(gate, linear)));
}

// The softmax spans every axis from `axis` on. The axes that a bias lacks are the first, or with
// `is_inner_broadcast` those just before `axis`.
static void lower_bias_softmax(tn_lowering *op) {
    tn_value *x = float_input(op, 0, 1, TN_MAX_RANK);
    int rank = x->shape.rank, axis = axis_attribute(op, 1, rank);
    tn_value *bias = float_input(op, 1, rank - axis, rank);
    bool inner = required_attribute(op, "is_inner_broadcast", TN_ATTRIBUTE_INT)->integers[0];
    tn_dims shape = bias->shape;
    while (inner && shape.rank < rank)
        shape = tn_dims_insert(shape, shape.rank - (rank - axis), size(op, 1));
    tn_expr *sum = tn_add(element(x), load_stretched(op, tn_reshape(bias, shape), x->shape));
    tn_lowering *softmax = restate(op, "Softmax", tn_map(x->type, x->shape, sum));
    softmax->opset = 11;
    lowered(softmax);
}

// Lowers the node as one of the standard's normalisations, of x by a gain and perhaps a shift.
static void normalize_as(tn_lowering *op, const char *type, float epsilon, tn_value *x,
                         tn_value *gain, tn_value *shift) {
    tn_lowering *standard = restate(op, type, x, gain, shift);
    set_float(standard, "epsilon", float_attribute(op, "epsilon", epsilon));
    lowered(standard);
}

static void lower_simplified_normalization(tn_lowering *op) {
    normalize_as(op, "RMSNormalization", 1e-5F, input(op, 0), input(op, 1), NULL);
}

// The simplified form has no shift, and so its bias comes one input sooner.
static void lower_skip_normalization(tn_lowering *op) {
    bool simplified = op->row->detail;
    tn_value *x = input(op, 0), *bias = optional_input(op, simplified ? 3 : 4);
    tn_expr *sum = tn_add(element(x), load_stretched(op, input(op, 1), x->shape));
    if (bias) sum = tn_add(sum, load_stretched(op, bias, x->shape));
    x = tn_map(x->type, x->shape, sum);
    normalize_as(op, simplified ? "RMSNormalization" : "LayerNormalization", 1e-12F, x,
                 input(op, 2), simplified ? NULL : optional_input(op, 3));
    output(op, 3, x);
}

// A skip of [batch, channels] goes to every pixel, as the bias does.
static tn_value *with_skip(tn_lowering *op, tn_value *x, int channel_axis) {
    tn_dims ones = x->shape;
    for (int k = 0; k < ones.rank; k++) ones.at[k] = size(op, 1);
    tn_value *skip = input(op, 3);
    if (skip->shape.rank == 2)
        skip = tn_reshape(skip, tn_dims_set(tn_dims_set(ones, 0, skip->shape.at[0]), channel_axis,
                                            skip->shape.at[1]));
    else
        input_of_rank(op, 3, ones.rank, ones.rank);
    tn_expr *sum = element(x);
    if (optional_input(op, 4)) {
        tn_value *bias = input_of_rank(op, 4, 1, 1);
        bias = tn_reshape(bias, tn_dims_set(ones, channel_axis, bias->shape.at[0]));
        sum = tn_add(sum, load_stretched(op, bias, x->shape));
    }
    return tn_map(x->type, x->shape, tn_add(sum, load_stretched(op, skip, x->shape)));
}

// As PyTorch exports it, with each group one row. The result then has its channels whole again, and
// a kernel's loads along them do not end with each group.
static tn_value *normalized_groups(tn_lowering *op, tn_value *x) {
    int64_t count = required_attribute(op, "groups", TN_ATTRIBUTE_INT)->integers[0];
    tn_dim groups = size(op, count), channels = x->shape.at[1];
    if (count < 1 || !tn_require(tn_equal(tn_remainder(channels, groups), size(op, 0))))
        fail(op, "%s cannot split %s channels into %lld groups", op->node->type,
             tn_dim_text(channels), (long long)count);
    tn_dim length =
        tn_multiply(tn_quotient(channels, groups), tn_span(op->ir, x->shape, 2, x->shape.rank));
    tn_value *rows = tn_reshape(x, TN_DIMS(x->shape.at[0], groups, length));
    tn_value *ones = tn_map(x->type, TN_DIMS(groups), tn_number(op->ir, x->type, 1));
    tn_value *zeros = tn_map(x->type, TN_DIMS(groups), tn_number(op->ir, x->type, 0));
    return tn_reshape(lowered(restate(op, "InstanceNormalization", rows, ones, zeros)), x->shape);
}

// An input's entry for each element of x, which has its channels first.
static tn_expr *per_channel(tn_lowering *op, int position, tn_value *x) {
    tn_value *given = float_input(op, position, 1, 1);
    tn_demand(tn_equal(given->shape.at[0], x->shape.at[1]),
              "%s's input %d has shape %s, and needs %s entries", op->node->type, position,
              shape_text(given), tn_dim_text(x->shape.at[1]));
    return tn_cast(tn_load(given, TN_DIMS(tn_axes(x->shape).at[1])), x->type);
}

static void lower_group_norm(tn_lowering *op) {
    tn_value *x = float_input(op, 0, 3, TN_MAX_RANK);
    int channel_axis = integer_attribute(op, "channels_last", 1) ? x->shape.rank - 1 : 1;
    int64_t activation = required_attribute(op, "activation", TN_ATTRIBUTE_INT)->integers[0];
    if (activation != 0 && activation != 1)
        fail(op, "%s's activation is %lld, not 0 for none or 1 for SiLU", op->node->type,
             (long long)activation);
    if (op->row->detail) {
        x = with_skip(op, x, channel_axis);
        output(op, 1, x);
    }
    tn_value *y = normalized_groups(op, tn_move_axis(x, channel_axis, 1));
    tn_expr *scaled = tn_multiply(element(y), per_channel(op, 1, y));
    y = tn_map(y->type, y->shape, tn_add(scaled, per_channel(op, 2, y)));
    if (activation) y = tn_map(y->type, y->shape, tn_multiply(element(y), tn_sigmoid(element(y))));
    output(op, 0, tn_move_axis(y, 1, channel_axis));
}

// The table's row for each of [batch, length] numbers, over `shape`.
static tn_expr *embedded(tn_lowering *op, int position, tn_value *numbers, tn_dims shape) {
    tn_value *table = input_of_rank(op, position, 2, 2);
    require_equal(op, table, 1, input(op, 2), 1);
    tn_expr *number = load_stretched(op, numbers, tn_dims_range(shape, 0, 2));
    return tn_load(table,
                   TN_DIMS(tn_index_into(op, table, 0, number, shape), tn_axes(shape).at[2]));
}

static void lower_embed_normalization(tn_lowering *op) {
    tn_value *words = input_of_rank(op, 0, 2, 2), *table = input_of_rank(op, 2, 2, 2);
    tn_dims tokens = words->shape, shape = tn_dims_append(tokens, table->shape.at[1]);
    tn_value *positions = optional_input(op, 8);
    if (!positions) positions = tn_map(TN_INT64, tokens, tn_axes(tokens).at[1]);
    tn_expr *sum = tn_add(embedded(op, 2, words, shape), embedded(op, 3, positions, shape));
    if (optional_input(op, 1)) sum = tn_add(sum, embedded(op, 4, input(op, 1), shape));
    tn_value *x = tn_map(table->type, shape, sum);
    normalize_as(op, "LayerNormalization", 1e-12F, x, input(op, 5), optional_input(op, 6));

    tn_expr *counted = tn_integer(op->ir, TN_INT32, 0);
    if (optional_input(op, 7)) {
        tn_expr *flag = load_stretched(op, input(op, 7), tokens);
        counted = tn_cast(tn_equal(flag, tn_like(flag, 1)), TN_INT32);
    }
    tn_value *lengths = tn_reduce_axes(tn_map(TN_INT32, tokens, counted), TN_ADD, TN_AXIS_BIT(1));
    output(op, 1, flattened(lengths));
    output(op, 2, x);
}

const tn_operator tn_fused_layers_operators[] = {
    {"SimplifiedLayerNormalization", lower_simplified_normalization, 0},
    {"com.microsoft/BiasAdd", lower_bias_add, 0},
    {"com.microsoft/BiasDropout", lower_bias_dropout, 0},
    {"com.microsoft/BiasGelu", lower_gelu, false},
    {"com.microsoft/BiasSoftmax", lower_bias_softmax, 0},
    {"com.microsoft/BiasSplitGelu", lower_bias_split_gelu, 0},
    {"com.microsoft/EmbedLayerNormalization", lower_embed_normalization, 0},
    {"com.microsoft/FastGelu", lower_gelu, true},
    {"com.microsoft/Gelu", lower_gelu, false},
    {"com.microsoft/GroupNorm", lower_group_norm, false},
    {"com.microsoft/QuickGelu", lower_quick_gelu, 0},
    {"com.microsoft/SkipGroupNorm", lower_group_norm, true},
    {"com.microsoft/SkipLayerNormalization", lower_skip_normalization, false},
    {"com.microsoft/SkipSimplifiedLayerNormalization", lower_skip_normalization, true},
    {"com.microsoft/SwiGLU", lower_swiglu, 0},
    {0},
};
