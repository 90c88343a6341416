// The quantisers of TensorRT's own domain. Transformer Engine's files declare every 8-bit float as
// uint8.
#include "ops/quantization.h"

enum { MX_BLOCK = 32 };

static tn_value *fp8_as_bytes(tn_dims shape, tn_expr *steps) {
    tn_value *codes = tn_map(TN_FLOAT8_E4M3FN, shape, tn_narrow(steps, TN_FLOAT8_E4M3FN, true));
    return tn_map(TN_UINT8, shape, tn_encode(element(codes), TN_FLOAT8_E4M3FN));
}

// An element of x, which holds floats of `type` or their bytes. Bytes that were made from such
// floats are bypassed, so that those alone are stored.
static tn_expr *load_as(tn_lowering *op, tn_value *x, tn_dims index, tn_type type) {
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
    tn_expr *real = tn_cast(tn_stored_element(op, x), TN_FLOAT32);
    output(op, 0, fp8_as_bytes(x->shape, tn_divide(real, scale)));
}

static void lower_fp8_dequantize(tn_lowering *op) {
    tn_value *x = input(op, 0), *scale = tn_scale_input(op, 1, TN_POSITIVE_SCALE);
    tn_type type = tn_is_real_type(scale->type) ? scale->type : TN_FLOAT32;
    tn_quantizer by = {tn_lone_parameter(op, scale), tn_lone_parameter(op, NULL)};
    tn_expr *code = load_as(op, x, tn_axes(x->shape), TN_FLOAT8_E4M3FN);
    output(op, 0, tn_map(type, x->shape, tn_dequantized(code, by, type)));
}

// The biased exponent of the least power of two that is at least x, which is not negative.
static tn_expr *exponent_above(tn_expr *x) {
    tn_expr *bits = tn_encode(x, TN_FLOAT32);
    tn_expr *exponent =
        tn_binary(TN_SHIFT_RIGHT, tn_add(bits, tn_like(bits, 0x7fffff)), tn_like(bits, 23));
    exponent = tn_select(tn_less_equal(x, tn_like(x, 0x1p-127)), tn_like(bits, 0),
                         tn_min(exponent, tn_like(bits, 254)));
    return tn_cast(tn_select(tn_equal(x, x), exponent, tn_like(bits, 255)), TN_UINT8);
}

static tn_dims block_index(tn_lowering *op, tn_dims shape) {
    tn_dims at = tn_axes(shape);
    return tn_dims_set(at, at.rank - 1, tn_quotient(at.at[at.rank - 1], size(op, MX_BLOCK)));
}

static void lower_mx_quantize(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 1, TN_MAX_RANK);
    x = tn_map(TN_FLOAT32, x->shape, tn_cast(tn_stored_element(op, x), TN_FLOAT32));
    int last = x->shape.rank - 1;
    tn_dims shape =
        tn_dims_set(x->shape, last, tn_ceil_quotient(x->shape.at[last], size(op, MX_BLOCK)));
    tn_dims at = tn_axes(shape);
    tn_dim k = tn_fresh_axis(size(op, MX_BLOCK));
    at.at[last] = tn_add(tn_times(at.at[last], MX_BLOCK), k);
    tn_expr *member = tn_load_padded(x, at, tn_number(op->ir, TN_FLOAT32, 0));
    tn_expr *peak = tn_reduce(TN_MAX, k, tn_unary(TN_ABS, member));
    tn_value *scales =
        tn_map(TN_UINT8, shape,
               exponent_above(tn_divide(peak, tn_like(peak, tn_float_max(TN_FLOAT8_E4M3FN)))));
    tn_expr *scale = tn_decode(tn_load(scales, block_index(op, x->shape)), TN_FLOAT8_E8M0);
    output(op, 0, fp8_as_bytes(x->shape, tn_divide(element(x), scale)));
    output(op, 1, scales);
}

// Stored scales may be a matrix, with a row for each of the data's, and padded both ways.
static void lower_mx_dequantize(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 1, TN_MAX_RANK), *scales = input(op, 1);
    int last = x->shape.rank - 1;
    tn_dims index = block_index(op, x->shape);
    tn_dims least =
        tn_dims_set(x->shape, last, tn_ceil_quotient(x->shape.at[last], size(op, MX_BLOCK)));
    if (scales->shape.rank == 2 && x->shape.rank != 2) {
        index = TN_DIMS(
            tn_flatten(op->ir, tn_dims_range(index, 0, last), tn_dims_range(least, 0, last)),
            index.at[last]);
        least = TN_DIMS(tn_span(op->ir, least, 0, last), least.at[last]);
    }
    bool fits = scales->shape.rank == least.rank;
    for (int k = 0; fits && k < least.rank; k++)
        fits = tn_require(tn_less_equal(least.at[k], scales->shape.at[k]));
    if (!fits)
        fail(op, "%s's scales have shape %s, and data of shape %s need at least %s", op->node->type,
             shape_text(scales), shape_text(x), tn_shape_text(op->ir, least));
    output(op, 0,
           tn_map(TN_FLOAT32, x->shape,
                  tn_multiply(load_as(op, x, tn_axes(x->shape), TN_FLOAT8_E4M3FN),
                              load_as(op, scales, index, TN_FLOAT8_E8M0))));
}

// TensorRT knows Transformer Engine's operators in any domain, so some files leave theirs out.
const tn_operator tn_tensorrt_codes_operators[] = {
    {"TRT_FP8DequantizeLinear", lower_fp8_dequantize, 0},
    {"TRT_FP8QuantizeLinear", lower_fp8_quantize, 0},
    {"TRT_MXFP8DequantizeLinear", lower_mx_dequantize, 0},
    {"TRT_MXFP8DynamicQuantize", lower_mx_quantize, 0},
    {"trt/TRT_FP8DequantizeLinear", lower_fp8_dequantize, 0},
    {"trt/TRT_FP8QuantizeLinear", lower_fp8_quantize, 0},
    {"trt/TRT_MXFP8DequantizeLinear", lower_mx_dequantize, 0},
    {"trt/TRT_MXFP8DynamicQuantize", lower_mx_quantize, 0},
    {0},
};
