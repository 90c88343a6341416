// Whole layers on quantised weights, as ONNX Runtime's dynamic quantiser writes them.
#include "ops/quantization.h"
#include "ops/recurrent.h"
#include "ops/restated.h"

// The codes at one position, by the scale and the zero point at two others. Each of those has one
// element, or one for each place along the last axis.
static tn_value *real_input(tn_lowering *op, int position, int scale_position, int zero_position) {
    if (!optional_input(op, position)) return NULL;
    tn_value *x = input(op, position), *scale = tn_scale_input(op, scale_position, TN_NUMBER_SCALE);
    if (x->type != TN_INT8 && x->type != TN_UINT8)
        fail(op, "%s needs input %d to be int8 or uint8, and it is %s", op->node->type, position,
             tn_type_name(x->type));
    tn_value *zero = tn_zero_point_input(op, zero_position, x->type);
    tn_quantizer by = {tn_parameter_element(op, scale, x->shape, -1, 0),
                       tn_parameter_element(op, zero, x->shape, -1, 0)};
    tn_type type = tn_is_real_type(scale->type) ? scale->type : TN_FLOAT32;
    return tn_map(type, x->shape, tn_dequantized(element(x), by, type));
}

static void lower_attention(tn_lowering *op) {
    lowered(restate(op, "com.microsoft/Attention", real_input(op, 0, 3, 6), real_input(op, 1, 4, 7),
                    input(op, 2), optional_input(op, 5), optional_input(op, 8)));
}

static void lower_embed_normalization(tn_lowering *op) {
    enum { FIRST = 2, TABLES = 5, MASK = 7, SCALES = 8 };
    tn_value *inputs[] = {input(op, 0), optional_input(op, 1), [MASK] = optional_input(op, MASK)};
    for (int i = 0; i < TABLES; i++)
        inputs[FIRST + i] = real_input(op, FIRST + i, SCALES + i, SCALES + TABLES + i);
    lowered(tn_restate(op, "com.microsoft/EmbedLayerNormalization", TN_COUNT(inputs), inputs));
}

// ---- DynamicQuantizeLSTM ----

// Of weights [directions, depth, rows]: one for each direction, or for each of its rows.
static tn_expr *lstm_parameter(tn_lowering *op, tn_value *parameter, tn_dims shape) {
    if (parameter->shape.rank != 2) return tn_parameter_element(op, parameter, shape, 0, 0);
    parameter = tn_reshape(parameter, tn_dims_insert(parameter->shape, 1, size(op, 1)));
    return tn_cast(load_stretched(op, parameter, shape), TN_FLOAT32);
}

static tn_value *lstm_weights(tn_lowering *op, int position, int scale_position) {
    tn_value *x = input_of_rank(op, position, 3, 3);
    input(op, scale_position + 1);
    tn_quantizer by = {
        lstm_parameter(op, tn_scale_input(op, scale_position, TN_NUMBER_SCALE), x->shape),
        lstm_parameter(op, tn_zero_point_input(op, scale_position + 1, x->type), x->shape)};
    return tn_move_axis(tn_map(TN_FLOAT32, x->shape, tn_dequantized(element(x), by, TN_FLOAT32)), 1,
                        2);
}

static tn_value *through_codes(tn_value *x) {
    tn_dynamic_codes made = tn_quantize_dynamically(x);
    tn_quantizer by = {element(made.scale), tn_cast(element(made.zero), TN_FLOAT32)};
    return tn_map(TN_FLOAT32, x->shape, tn_dequantized(element(made.codes), by, TN_FLOAT32));
}

// Quantising the state takes several launches for each step. In 16 bits, which round otherwise in
// any case, activations are left as they are.
static void lower_lstm(tn_lowering *op) {
    enum { INPUTS = 8 };
    tn_value *inputs[INPUTS] = {input(op, 0), lstm_weights(op, 1, 8), lstm_weights(op, 2, 10)};
    for (int i = 3; i < INPUTS; i++) inputs[i] = optional_input(op, i);
    tn_lower_recurrent(tn_restate(op, "LSTM", INPUTS, inputs),
                       op->ir->narrows ? NULL : through_codes);
}

const tn_operator tn_quantized_layers_operators[] = {
    {"com.microsoft/DynamicQuantizeLSTM", lower_lstm, 0},
    {"com.microsoft/QAttention", lower_attention, 0},
    {"com.microsoft/QEmbedLayerNormalization", lower_embed_normalization, 0},
    {0},
};
