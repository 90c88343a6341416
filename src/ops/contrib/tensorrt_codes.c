// TensorRT's forms of QuantizeLinear and DequantizeLinear, as Transformer Engine and Model
// Optimizer write them.
#include "ops/contrib/tensorrt_codes.h"

#include "ops/restated.h"

// ---- FP8 as bytes ----

tn_value *tn_as_bytes(tn_value *codes) {
    return tn_map(TN_UINT8, codes->shape, tn_encode(element(codes), codes->type));
}

// Bytes that were made from such floats are bypassed, so that those alone are stored.
tn_expr *tn_load_as(tn_lowering *op, tn_value *x, tn_dims index, tn_type type) {
    tn_expr *bits = tn_load(x, index);
    if (x->type == type) return bits;
    if (x->type != TN_UINT8 && x->type != TN_INT8)
        fail(op, "%s needs %s or its bytes, and was given %s", op->node->type, tn_type_name(type),
             tn_type_name(x->type));
    if (bits->op == TN_LOAD && tn_is_map(bits->value)) {
        tn_expr *made = tn_inline(bits->value, tn_load_index(bits));
        if (made->op == TN_ENCODE && made->detail == (int)type && made->args[0]->op == TN_LOAD)
            return made->args[0];
    }
    return tn_decode(tn_cast(bits, TN_UINT8), type);
}

static void lower_fp8_quantize(tn_lowering *op) {
    tn_value *x = input(op, 0);
    tn_expr *scale = tn_lone_parameter(op, tn_scale_input(op, 1, TN_POSITIVE_SCALE));
    tn_expr *steps = tn_divide(tn_cast(tn_stored_element(op, x), TN_FLOAT32), scale);
    output(
        op, 0,
        tn_as_bytes(tn_map(TN_FLOAT8_E4M3FN, x->shape, tn_narrow(steps, TN_FLOAT8_E4M3FN, true))));
}

static void lower_fp8_dequantize(tn_lowering *op) {
    tn_value *x = input(op, 0), *scale = tn_scale_input(op, 1, TN_POSITIVE_SCALE);
    tn_type type = tn_dequantized_type(op, scale->type);
    tn_quantizer by = {tn_lone_parameter(op, scale), tn_lone_parameter(op, NULL)};
    tn_expr *code = tn_load_as(op, x, tn_axes(x->shape), TN_FLOAT8_E4M3FN);
    output(op, 0, tn_map(type, x->shape, tn_dequantized(code, by, type)));
}

// ---- The standard's, by other names ----

// TensorRT finds blocks from the scale's shape, so a file may leave out their size, and Model
// Optimizer gives a wrong axis.
static tn_lowering *as_standard(tn_lowering *op, const char *name, tn_value *x, tn_value *scale) {
    tn_lowering *standard = restate(op, name, x, scale, optional_input(op, 2));
    if (x->shape.rank < 2 || scale->shape.rank != x->shape.rank) return standard;
    for (int k = 0; k < x->shape.rank; k++) {
        int64_t length, blocks;
        if (!tn_known(x->shape.at[k], &length) || !tn_known(scale->shape.at[k], &blocks) ||
            blocks == length)
            continue;
        set_integer(standard, "axis", k);
        if (!integer_attribute(op, "block_size", 0) && blocks && length % blocks == 0)
            set_integer(standard, "block_size", length / blocks);
    }
    return standard;
}

static void quantize_to(tn_lowering *op, tn_type usual) {
    tn_lowering *quantize = as_standard(op, "QuantizeLinear", input(op, 0), input(op, 1));
    if (!optional_input(op, 2) && !integer_attribute(op, "output_dtype", 0))
        set_integer(quantize, "output_dtype", usual);
    lowered(quantize);
}

static void lower_quantize(tn_lowering *op) {
    quantize_to(op, TN_INT8);
}

static void lower_int4_quantize(tn_lowering *op) {
    quantize_to(op, TN_INT4);
}

// A block of zeros has a scale of 0, and any codes will do.
static tn_value *int4_codes(tn_lowering *op, tn_value *x) {
    tn_value *scale = tn_scale_input(op, 1, TN_NUMBER_SCALE);
    tn_expr *step = tn_cast(element(scale), TN_FLOAT32);
    step = tn_select(tn_equal(step, tn_like(step, 0)), tn_like(step, 1), step);
    tn_lowering *quantize =
        as_standard(op, "QuantizeLinear", x, tn_map(TN_FLOAT32, scale->shape, step));
    set_integer(quantize, "output_dtype", TN_INT4);
    return lowered(quantize);
}

// On floats in blocks, this is Model Optimizer's mark on weights that it has yet to round to INT4.
static void lower_dequantize(tn_lowering *op) {
    tn_value *x = input(op, 0);
    if (tn_is_real_type(x->type) && attribute(op, "block_size")) x = int4_codes(op, x);
    lowered(as_standard(op, "DequantizeLinear", x, input(op, 1)));
}

// TensorRT knows its operators by name alone, so some files leave their domain out.
const tn_operator tn_tensorrt_codes_operators[] = {
    {"TRT_FP8DequantizeLinear", lower_fp8_dequantize, 0},
    {"TRT_FP8QuantizeLinear", lower_fp8_quantize, 0},
    {"TRT_INT4DequantizeLinear", lower_dequantize, 0},
    {"TRT_INT4QuantizeLinear", lower_int4_quantize, 0},
    {"trt/DequantizeLinear", lower_dequantize, 0},
    {"trt/QuantizeLinear", lower_quantize, 0},
    {"trt/TRT_FP8DequantizeLinear", lower_fp8_dequantize, 0},
    {"trt/TRT_FP8QuantizeLinear", lower_fp8_quantize, 0},
    {"trt/TRT_INT4DequantizeLinear", lower_dequantize, 0},
    {"trt/TRT_INT4QuantizeLinear", lower_int4_quantize, 0},
    {0},
};
