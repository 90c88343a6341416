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
    {"com.microsoft/BiasGelu", lower_gelu, false},
    {"com.microsoft/EmbedLayerNormalization", lower_embed_normalization, 0},
    {"com.microsoft/FastGelu", lower_gelu, true},
    {"com.microsoft/Gelu", lower_gelu, false},
    {"com.microsoft/QuickGelu", lower_quick_gelu, 0},
    {"com.microsoft/SkipLayerNormalization", lower_skip_normalization, false},
    {"com.microsoft/SkipSimplifiedLayerNormalization", lower_skip_normalization, true},
    {0},
};
