// ONNX Runtime's products and windows: a standard one, with a transposition before it or an
// activation after it.
#include <string.h>

#include "ops/quantization.h"
#include "ops/restated.h"

// ---- Activations ----

typedef struct activation {
    const char *name;
    const char *parameters[2]; // its attributes, in the order of `activation_params`
    const char *row;           // if that is not its name
} activation;

static const activation activations[] = {
    {.name = "Clip", {"min", "max"}},
    {.name = "Elu", {"alpha"}},
    {.name = "Gelu"},
    {.name = "HardSigmoid", {"alpha", "beta"}},
    {.name = "HardSwish"},
    {.name = "LeakyRelu", {"alpha"}},
    {.name = "ParametricSoftplus", {"alpha", "beta"}},
    {.name = "QuickGelu", {"alpha"}, "com.microsoft/QuickGelu"},
    {.name = "Relu"},
    {.name = "ScaledTanh", {"alpha", "beta"}},
    {.name = "Selu", {"alpha", "gamma"}},
    {.name = "Sigmoid"},
    {.name = "Silu", .row = "Swish"},
    {.name = "Softmax"},
    {.name = "Softplus"},
    {.name = "Softsign"},
    {.name = "Tanh"},
    {.name = "ThresholdedRelu", {"alpha"}},
};

// NULL if the node has none.
static const activation *find_activation(tn_lowering *op) {
    if (!*string_attribute(op, "activation", "")) return NULL;
    const char *names[TN_COUNT(activations) + 1] = {0};
    for (int i = 0; i < TN_COUNT(activations); i++) names[i] = activations[i].name;
    return &activations[choice_attribute(op, "activation", names)];
}

// The activation is read at the model's opset, as it was before it was fused.
static tn_lowering *restate_activation(tn_lowering *op, const activation *kind, tn_value *x) {
    tn_lowering *alone = restate(op, kind->row ? kind->row : kind->name, x);
    int opset = tn_opset_version(&op->scope->network->opsets, "");
    if (opset) alone->opset = opset;
    drop_attributes(alone);
    return alone;
}

// For a matrix product, which has the activation's attributes with a prefix.
static void activate_by_names(tn_lowering *op, tn_value *x) {
    const activation *kind = find_activation(op);
    output(op, 0, x);
    if (!kind) return;
    tn_lowering *alone = restate_activation(op, kind, x);
    const char *prefix = "activation_";
    for (int i = 0; i < op->node->attributes.count; i++) {
        tn_onnx_attribute given = op->node->attributes.items[i];
        if (strncmp(given.name, prefix, strlen(prefix)) != 0) continue;
        given.name += strlen(prefix);
        set_attribute(alone, given);
    }
    lowered(alone);
}

// For a convolution, which has them in a list.
static tn_value *activated_by_list(tn_lowering *op, tn_value *x) {
    const activation *kind = find_activation(op);
    if (!kind) return x;
    tn_lowering *alone = restate_activation(op, kind, x);
    int count = !!kind->parameters[0] + !!kind->parameters[1];
    if (!count && !attribute(op, "activation_params")) return lowered(alone);
    const tn_onnx_attribute *list =
        required_attribute(op, "activation_params", TN_ATTRIBUTE_FLOATS);
    if (list->count != count)
        fail(op, "%s has %d activation_params, and %s takes %d", op->node->type, list->count,
             kind->name, count);
    for (int i = 0; i < count; i++) set_float(alone, kind->parameters[i], list->floats[i]);
    return lowered(alone);
}

// ---- Matrix products ----

// With `batch_flag`, the matrix's first axis comes before those of the batch.
static tn_value *factor(tn_lowering *op, int position, const char *batch_flag, const char *flag) {
    bool batch_inside = integer_attribute(op, batch_flag, 0);
    tn_value *x = float_input(op, position, batch_inside ? 3 : 1, TN_MAX_RANK);
    int rank = x->shape.rank;
    if (batch_inside) x = tn_move_axis(x, 0, rank - 2);
    return rank > 1 && integer_attribute(op, flag, 0) ? tn_move_axis(x, rank - 2, rank - 1) : x;
}

static void lower_fused_matmul(tn_lowering *op) {
    tn_value *a = factor(op, 0, "transBatchA", "transA");
    tn_value *product = tn_broadcast_matmul(op, a, factor(op, 1, "transBatchB", "transB"));
    tn_expr *y = element(product);
    y = tn_multiply(y, tn_like(y, float_attribute(op, "alpha", 1)));
    activate_by_names(op, tn_map(product->type, product->shape, y));
}

static void lower_fused_gemm(tn_lowering *op) {
    tn_value *a = float_input(op, 0, 1, 2);
    activate_by_names(op, lowered(restate(op, "Gemm", a, input(op, 1), optional_input(op, 2))));
}

static void lower_gemm_fast_gelu(tn_lowering *op) {
    tn_value *x = float_input(op, 0, 1, TN_MAX_RANK);
    tn_value *product = tn_broadcast_matmul(op, x, input_of_rank(op, 1, 1, TN_MAX_RANK));
    tn_expr *y = element(product);
    if (optional_input(op, 2)) y = tn_add(y, load_stretched(op, input(op, 2), product->shape));
    output(op, 0, tn_map(product->type, product->shape, tn_gelu(y, true)));
}

// As a dequantiser would give it, so that the passes find a product of codes.
static tn_value *scaled_factor(tn_lowering *op, int which, tn_type type) {
    tn_value *x = float_input(op, which, 2, 2);
    tn_quantizer by = {tn_number(op->ir, TN_FLOAT32, 1), tn_lone_parameter(op, NULL)};
    if (optional_input(op, 3 + which))
        by.scale = tn_lone_parameter(op, tn_scale_input(op, 3 + which, TN_NUMBER_SCALE));
    if (x->type != type || !tn_is(by.scale, 1))
        x = tn_map(type, x->shape, tn_dequantized(element(x), by, type));
    return integer_attribute(op, which ? "transB" : "transA", 0) ? tn_move_axis(x, 0, 1) : x;
}

// This is cuBLASLt's product: scaleY multiplies, GELU is by tanh, and an FP8 result saturates.
static void lower_gemm_float8(tn_lowering *op) {
    tn_type type = type_attribute(op, "dtype", TN_FLOAT32);
    if (!tn_is_float(type)) fail(op, "%s cannot give %s", op->node->type, tn_type_name(type));
    bool is_plain = tn_is_real_type(type) && input(op, 0)->type == type &&
                    input(op, 1)->type == type && !optional_input(op, 3) && !optional_input(op, 4);
    tn_value *a = scaled_factor(op, 0, is_plain ? type : TN_FLOAT32);
    tn_value *product = tn_broadcast_matmul(op, a, scaled_factor(op, 1, a->type));
    tn_expr *y = element(product);
    y = tn_multiply(y, tn_like(y, float_attribute(op, "alpha", 1)));
    double beta = float_attribute(op, "beta", 0);
    if (optional_input(op, 2) && beta != 0) {
        tn_expr *c = tn_cast(load_stretched(op, input(op, 2), product->shape), y->type);
        y = tn_add(y, tn_multiply(c, tn_like(c, beta)));
    }
    enum { NONE, RELU, GELU };
    int kind = choice_attribute(op, "activation", (const char *[]){"NONE", "RELU", "GELU", NULL});
    if (kind != NONE) y = kind == RELU ? tn_max(y, tn_like(y, 0)) : tn_gelu(y, true);
    if (optional_input(op, 5))
        y = tn_multiply(
            y, tn_cast(tn_lone_parameter(op, tn_scale_input(op, 5, TN_NUMBER_SCALE)), y->type));
    output(op, 0,
           tn_map(type, product->shape,
                  tn_is_real_type(type) ? tn_cast(y, type) : tn_narrow(y, type, true)));
}

// ---- Windows ----

// Which of a node's tensors have their channels last.
enum { LAST_IN_IMAGES = 1, LAST_IN_WEIGHTS = 2 };

static tn_value *channels_first(tn_value *x) {
    return tn_move_axis(x, x->shape.rank - 1, 1);
}

static tn_value *channels_last(tn_value *x) {
    return tn_move_axis(x, 1, x->shape.rank - 1);
}

// A fourth input is added before the activation.
static void lower_fused_conv(tn_lowering *op) {
    int layout = op->row->detail;
    tn_value *x = float_input(op, 0, 3, TN_MAX_RANK);
    tn_value *weights = float_input(op, 1, x->shape.rank, x->shape.rank);
    if (layout & LAST_IN_IMAGES) x = channels_first(x);
    if (layout & LAST_IN_WEIGHTS) weights = channels_first(weights);
    tn_value *y = lowered(restate(op, "Conv", x, weights, optional_input(op, 2)));
    if (layout & LAST_IN_IMAGES) y = channels_last(y);
    if (optional_input(op, 3))
        y = tn_map(y->type, y->shape,
                   tn_add(element(y), load_stretched(op, input(op, 3), y->shape)));
    output(op, 0, activated_by_list(op, y));
}

static void lower_channels_last_max_pool(tn_lowering *op) {
    tn_lowering *pool =
        restate(op, "MaxPool", channels_first(input_of_rank(op, 0, 3, TN_MAX_RANK)));
    pool->output_count = 1;
    output(op, 0, channels_last(lowered(pool)));
}

const tn_operator tn_fused_products_operators[] = {
    {"com.microsoft/FusedConv", lower_fused_conv, 0},
    {"com.microsoft/FusedGemm", lower_fused_gemm, 0},
    {"com.microsoft/FusedMatMul", lower_fused_matmul, 0},
    {"com.microsoft/FusedMatMulActivation", lower_fused_matmul, 0},
    {"com.microsoft/GemmFastGelu", lower_gemm_fast_gelu, 0},
    {"com.microsoft/GemmFloat8", lower_gemm_float8, 0},
    {"com.microsoft/NhwcConv", lower_fused_conv, LAST_IN_IMAGES | LAST_IN_WEIGHTS},
    {"com.microsoft/NhwcFusedConv", lower_fused_conv, LAST_IN_IMAGES},
    {"com.microsoft/NhwcMaxPool", lower_channels_last_max_pool, 0},
    {"com.microsoft/TransposeMatMul", lower_fused_matmul, 0},
    {0},
};
