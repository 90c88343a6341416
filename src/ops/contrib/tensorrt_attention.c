// TensorRT's attention with quantised weights. Its queries, keys and values come dequantised.
#include "ops/heads.h"
#include "ops/quantization.h"

// The scale comes last, after the mask if there is one.
static tn_value *rounded_weights(tn_lowering *op, tn_value *weights) {
    tn_type type = type_attribute(op, "normalization_quantize_to_type", TN_FLOAT8_E4M3FN);
    if (type != TN_FLOAT8_E4M3FN && type != TN_INT8)
        fail(op, "%s cannot quantise its softmax to %s", op->node->type, tn_type_name(type));
    tn_value *scale = tn_scale_input(op, op->input_count > 4 ? 4 : 3, TN_POSITIVE_SCALE);
    tn_quantizer by = {tn_lone_parameter(op, scale), tn_lone_parameter(op, NULL)};
    tn_expr *steps = tn_divide(tn_cast(element(weights), TN_FLOAT32), by.scale);
    tn_value *codes = tn_map(type, weights->shape, tn_nearest_code(steps, by.zero, type, true));
    tn_type real = input(op, 0)->type;
    return tn_map(real, weights->shape, tn_dequantized(element(codes), by, real));
}

static void lower_quantized_attention(tn_lowering *op) {
    if (choice_attribute(op, "TRT_normalization_op", (const char *[]){"softmax", "none", NULL}))
        unsupported(op, "%s needs a softmax", op->node->type);
    tn_value *q = input_of_rank(op, 0, 4, 4);
    tn_value *mask = op->input_count > 4 ? optional_input(op, 3) : NULL;
    tn_scores scores = tn_score_heads(op, q, input_of_rank(op, 1, 4, 4));
    tn_expr *entry = mask ? load_stretched(op, mask, scores.shape) : NULL;
    if (mask && mask->type == TN_BOOL)
        tn_mask_scores(&scores, entry);
    else if (mask)
        scores.value = tn_add(scores.value, tn_cast(entry, scores.value->type));
    if (integer_attribute(op, "is_causal", 0))
        tn_mask_scores(&scores, tn_less_equal(scores.key, scores.query));
    tn_value *weights = rounded_weights(op, tn_weigh_scores(&scores, mask));
    output(op, 0, tn_attend(op, weights, input_of_rank(op, 2, 4, 4), q->type));
}

const tn_operator tn_tensorrt_attention_operators[] = {
    {"TRT_QuantizedAttention", lower_quantized_attention, 0},
    {"trt/TRT_QuantizedAttention", lower_quantized_attention, 0},
    {0},
};
