// ONNX Runtime's QOrdered operators: symmetric INT8, with each matrix in one of cuBLASLt's orders.
// They are spelled as dequantisers, float32 work and quantisers, which the passes know.
#include "ops/heads.h"
#include "ops/quantization.h"
#include "ops/restated.h"

// ---- Orders and scales ----

enum { BY_COLUMNS, BY_ROWS, LAST_ORDER = 4 };

static bool lies_by_columns(tn_lowering *op, const char *name) {
    int64_t order = integer_attribute(op, name, BY_ROWS);
    if (order < 0 || order > LAST_ORDER)
        fail(op, "%s's %s is %lld", op->node->type, name, (long long)order);
    if (order > BY_ROWS)
        unsupported(op, "Tenon does not run %s with %s=%lld, which is in tiles", op->node->type,
                    name, (long long)order);
    return order == BY_COLUMNS;
}

static tn_value *transposed(tn_value *x) {
    return tn_move_axis(x, x->shape.rank - 2, x->shape.rank - 1);
}

// A tensor has its matrices' shape whatever their order.
static tn_value *from_order(tn_lowering *op, tn_value *x, const char *name) {
    if (!lies_by_columns(op, name) || x->shape.rank < 2) return x;
    return transposed(tn_reshape(x, transposed(x)->shape));
}

static void output_in_order(tn_lowering *op, tn_value *x, const char *name) {
    bool by_columns = lies_by_columns(op, name) && x->shape.rank > 1;
    output(op, 0, by_columns ? tn_reshape(transposed(x), x->shape) : x);
}

static tn_value *codes_input(tn_lowering *op, int position, const char *order) {
    tn_value *x = input_of_rank(op, position, 1, TN_MAX_RANK);
    if (x->type != TN_INT8)
        fail(op, "%s needs int8 in input %d, not %s", op->node->type, position,
             tn_type_name(x->type));
    return from_order(op, x, order);
}

// The scale at that position has one element, or one for each column.
static tn_value *dequantized(tn_lowering *op, tn_value *codes, int position) {
    tn_value *scale = tn_scale_input(op, position, TN_NUMBER_SCALE);
    tn_quantizer by = {tn_parameter_element(op, scale, codes->shape, -1, 0),
                       tn_lone_parameter(op, NULL)};
    return tn_map(TN_FLOAT32, codes->shape, tn_dequantized(element(codes), by, TN_FLOAT32));
}

static tn_value *quantized(tn_lowering *op, tn_value *x, int position) {
    tn_expr *scale = tn_lone_parameter(op, tn_scale_input(op, position, TN_NONZERO_SCALE));
    tn_expr *steps = tn_divide(tn_cast(tn_stored_element(op, x), TN_FLOAT32), scale);
    return tn_map(TN_INT8, x->shape, tn_nearest_code(steps, tn_like(steps, 0), TN_INT8, true));
}

static tn_value *rounded(tn_lowering *op, tn_value *x, int position) {
    return dequantized(op, quantized(op, x, position), position);
}

// `added` may be NULL.
static tn_value *plus(tn_lowering *op, tn_value *x, tn_value *added) {
    if (!added) return x;
    return tn_map(x->type, x->shape,
                  tn_add(element(x), tn_cast(load_stretched(op, added, x->shape), x->type)));
}

// ---- The operators ----

static void lower_quantize(tn_lowering *op) {
    tn_value *x = from_order(op, float_input(op, 0, 0, TN_MAX_RANK), "order_input");
    output_in_order(op, quantized(op, x, 1), "order_output");
}

static void lower_dequantize(tn_lowering *op) {
    tn_type type = type_attribute(op, "to", TN_FLOAT32);
    if (!tn_is_real_type(type)) fail(op, "%s cannot give %s", op->node->type, tn_type_name(type));
    tn_value *x = dequantized(op, codes_input(op, 0, "order_input"), 1);
    output_in_order(op, tn_convert_value(x, type), "order_output");
}

// Both of its tensors have one order, which therefore does not matter.
static void lower_gelu(tn_lowering *op) {
    int64_t order = integer_attribute(op, "order_X", integer_attribute(op, "order_Y", BY_ROWS));
    if (input(op, 0)->type != TN_INT8 || order != integer_attribute(op, "order_Y", order))
        fail(op, "%s needs int8, in the order of its output", op->node->type);
    tn_value *x = dequantized(op, input(op, 0), 1);
    output(op, 0, quantized(op, tn_map(TN_FLOAT32, x->shape, tn_gelu(element(x), false)), 2));
}

static void lower_layer_norm(tn_lowering *op) {
    tn_value *x = dequantized(op, codes_input(op, 0, "order_X"), 1), *bias = optional_input(op, 3);
    tn_lowering *norm =
        restate(op, "LayerNormalization", x, tn_convert_value(input(op, 2), TN_FLOAT32),
                bias ? tn_convert_value(bias, TN_FLOAT32) : NULL);
    norm->output_count = 1;
    output_in_order(op, quantized(op, lowered(norm), 4), "order_Y");
}

static void lower_matmul(tn_lowering *op) {
    tn_value *a = dequantized(op, codes_input(op, 0, "order_A"), 1);
    tn_value *y = tn_broadcast_matmul(op, a, dequantized(op, codes_input(op, 2, "order_B"), 3));
    y = plus(op, y, optional_input(op, 5));
    if (optional_input(op, 6)) y = plus(op, y, dequantized(op, codes_input(op, 6, "order_Y"), 7));
    output_in_order(op, quantized(op, y, 4), "order_Y");
}

// The first four are each the queries', followed by the keys' and the values'.
enum {
    PROJECTED = 2,
    WEIGHTS = 5,
    WEIGHT_SCALES = 8,
    BIASES = 11,
    SCORES = 14,
    SHARES,
    RESULT,
    MASK
};

// Its scores are rounded before they are divided by the root of the width.
static void lower_attention(tn_lowering *op) {
    if (optional_input(op, MASK + 1) || optional_input(op, MASK + 2) ||
        integer_attribute(op, "unidirectional", 0))
        unsupported(op, "Tenon does not run %s with a past, a bias or unidirectional",
                    op->node->type);
    tn_value *x = dequantized(op, codes_input(op, 0, "order_input"), 1), *heads[3];
    for (int i = 0; i < 3; i++) {
        tn_value *weights =
            dequantized(op, codes_input(op, WEIGHTS + i, "order_weight"), WEIGHT_SCALES + i);
        tn_value *y = plus(op, tn_broadcast_matmul(op, x, weights), input(op, BIASES + i));
        heads[i] =
            tn_split_heads(op, rounded(op, y, PROJECTED + i), tn_head_count(op, "num_heads"));
    }
    tn_value *products =
        rounded(op, tn_broadcast_matmul(op, heads[0], transposed(heads[1])), SCORES);
    tn_expr *root = tn_unary(TN_SQRT, tn_cast(heads[0]->shape.at[3], TN_FLOAT32));
    tn_scores scores = {.shape = products->shape, .value = tn_divide(element(products), root)};
    if (optional_input(op, MASK)) {
        tn_value *mask = input_of_rank(op, MASK, 2, 2);
        mask = tn_reshape(mask,
                          TN_DIMS(mask->shape.at[0], size(op, 1), size(op, 1), mask->shape.at[1]));
        tn_expr *flag = load_stretched(op, mask, scores.shape);
        tn_mask_scores(&scores, tn_not(tn_equal(flag, tn_like(flag, 0))));
    }
    tn_value *y =
        tn_attend(op, rounded(op, tn_weigh_scores(&scores, false), SHARES), heads[2], TN_FLOAT32);
    output_in_order(op, quantized(op, tn_join_heads(y), RESULT), "order_output");
}

const tn_operator tn_qordered_operators[] = {
    {"com.microsoft/DequantizeWithOrder", lower_dequantize, 0},
    {"com.microsoft/QOrderedAttention", lower_attention, 0},
    {"com.microsoft/QOrderedGelu", lower_gelu, 0},
    {"com.microsoft/QOrderedLayerNormalization", lower_layer_norm, 0},
    {"com.microsoft/QOrderedMatMul", lower_matmul, 0},
    {"com.microsoft/QuantizeWithOrder", lower_quantize, 0},
    {0},
};
