// TensorRT's quantisers with a scale for each block: MXFP8, NVFP4, and blocks of any shape. A
// dynamic one scales a block so that its peak is the greatest code. With a global scale, the
// blocks' scales are themselves codes of that.
#include <math.h>

#include "ops/contrib/tensorrt_codes.h"

enum { MX_BLOCK = 32, FP4_BLOCK = 16, WHOLE_AXIS = -1 };

static tn_value *real_input(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 1, TN_MAX_RANK);
    if (!tn_is_real_type(x->type))
        fail(op, "%s cannot quantise %s", op->node->type, tn_type_name(x->type));
    return x;
}

// An element of x as float32, rounded even where the kernel that makes it holds more bits.
static tn_expr *as_stored(const tn_value *x, tn_expr *member) {
    return tn_cast(tn_narrow(member, x->type, false), TN_FLOAT32);
}

// ---- Blocks ----

// A tensor's shape, cut up. The last block along an axis may be short.
typedef struct blocking {
    tn_dims shape;
    tn_dims block, grid; // a block's shape, and how many there are along each axis
    tn_dims index;       // in the grid, for a map of the tensor's shape
} blocking;

static blocking cut_into(tn_lowering *op, tn_dims shape, const int64_t *lengths) {
    blocking b = {shape, shape, shape, tn_axes(shape)};
    for (int k = 0; k < shape.rank; k++) {
        if (lengths[k] == WHOLE_AXIS || (shape.at[k]->low > 0 && lengths[k] >= shape.at[k]->high)) {
            b.grid.at[k] = size(op, 1);
            b.index.at[k] = size(op, 0);
            continue;
        }
        if (lengths[k] < 1 || lengths[k] > INT32_MAX)
            fail(op, "%s cannot make blocks of %lld", op->node->type, (long long)lengths[k]);
        b.block.at[k] = size(op, lengths[k]);
        b.grid.at[k] = tn_ceil_quotient(shape.at[k], b.block.at[k]);
        b.index.at[k] = tn_quotient(b.index.at[k], b.block.at[k]);
    }
    return b;
}

static blocking blocks_along_axis(tn_lowering *op, tn_dims shape, int usual_axis,
                                  int usual_length) {
    int64_t lengths[TN_MAX_RANK];
    for (int k = 0; k < TN_MAX_RANK; k++) lengths[k] = 1;
    lengths[axis_attribute(op, usual_axis, shape.rank)] =
        integer_attribute(op, "block_size", usual_length);
    return cut_into(op, shape, lengths);
}

static blocking blocks_of_shape(tn_lowering *op, tn_dims shape) {
    required_attribute(op, "block_shape", TN_ATTRIBUTE_INTS);
    return cut_into(op, shape, counted_attribute(op, "block_shape", shape.rank, 1));
}

// Each block's greatest magnitude, for a map of the grid.
static tn_expr *peak_of(tn_value *x, blocking b) {
    tn_dims at = tn_axes(b.grid), within = at;
    for (int k = 0; k < at.rank; k++) {
        if (tn_is(b.block.at[k], 1)) continue;
        within.at[k] = tn_fresh_axis(b.block.at[k]);
        at.at[k] = tn_add(tn_multiply(at.at[k], b.block.at[k]), within.at[k]);
    }
    tn_expr *member = tn_load_padded(x, at, tn_number(x->ir, x->type, 0));
    tn_expr *peak = tn_unary(TN_ABS, as_stored(x, member));
    for (int k = at.rank - 1; k >= 0; k--)
        if (!tn_is(b.block.at[k], 1)) peak = tn_reduce(TN_MAX, within.at[k], peak);
    return peak;
}

static void require_grid(tn_lowering *op, tn_value *scales, tn_dims grid, bool may_be_padded) {
    bool fits = scales->shape.rank == grid.rank;
    for (int k = 0; fits && k < grid.rank; k++)
        fits = tn_require(may_be_padded ? tn_less_equal(grid.at[k], scales->shape.at[k])
                                        : tn_equal(grid.at[k], scales->shape.at[k]));
    if (!fits)
        fail(op, "%s's scales have shape %s, and the blocks of %s need %s%s", op->node->type,
             shape_text(scales), shape_text(input(op, 0)), may_be_padded ? "at least " : "",
             tn_shape_text(op->ir, grid));
}

// ---- The arithmetic ----

static tn_value *codes_of(tn_value *x, tn_expr *scale, tn_type type) {
    tn_expr *steps = tn_divide(as_stored(x, element(x)), scale);
    return tn_map(type, x->shape, tn_nearest_code(steps, tn_like(steps, 0), type, true));
}

static tn_value *reals_of(tn_dims shape, tn_expr *code, tn_expr *scale, tn_type type) {
    return tn_map(type, shape,
                  tn_dequantized(code, (tn_quantizer){scale, tn_like(scale, 0)}, type));
}

static double greatest_code(tn_type type) {
    return tn_is_float(type) ? tn_float_max(type) : (double)tn_integer_max(type);
}

// The scale that takes each block's peak to the greatest code, in units of `global`.
static tn_expr *fitting_scale(tn_value *x, blocking b, tn_type type, tn_expr *global) {
    return tn_divide(peak_of(x, b), tn_multiply(global, tn_like(global, greatest_code(type))));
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

typedef struct quantized {
    tn_value *codes, *scales;
} quantized;

// The scales are the bytes of E8M0.
static quantized microscaled(tn_value *x, blocking b, tn_type type) {
    tn_expr *one = tn_number(x->ir, TN_FLOAT32, 1);
    tn_value *scales = tn_map(TN_UINT8, b.grid, exponent_above(fitting_scale(x, b, type, one)));
    tn_expr *scale = tn_decode(tn_load(scales, b.index), TN_FLOAT8_E8M0);
    return (quantized){codes_of(x, scale, type), scales};
}

// `scale` is over the grid, in units of `global`. A block where it rounds to 0 has codes of 0.
static quantized scaled_twice(tn_value *x, blocking b, tn_type type, tn_expr *scale,
                              tn_type scale_type, tn_expr *global) {
    tn_value *scales = tn_map(scale_type, b.grid, tn_narrow(scale, scale_type, true));
    scale = tn_multiply(tn_load(scales, b.index), global);
    scale = tn_select(tn_equal(scale, tn_like(scale, 0)), tn_like(scale, INFINITY), scale);
    return (quantized){codes_of(x, scale, type), scales};
}

// ---- MXFP8 ----

// Model Optimizer asks for FP8 by name, and Transformer Engine takes it as bytes.
static tn_value *as_declared(tn_lowering *op, tn_value *codes) {
    tn_type type = type_attribute(op, "output_dtype", TN_UINT8);
    if (type != codes->type && type != TN_UINT8)
        fail(op, "%s cannot give %s", op->node->type, tn_type_name(type));
    return type == TN_UINT8 ? tn_as_bytes(codes) : codes;
}

// Stored scales may be a matrix, with a row for each of the data's, and padded both ways.
static tn_expr *mx_scale(tn_lowering *op, tn_value *scales, blocking b) {
    int last = b.shape.rank - 1;
    if (scales->shape.rank == 2 && b.shape.rank != 2) {
        b.index = TN_DIMS(
            tn_flatten(op->ir, tn_dims_range(b.index, 0, last), tn_dims_range(b.grid, 0, last)),
            b.index.at[last]);
        b.grid = TN_DIMS(tn_span(op->ir, b.grid, 0, last), b.grid.at[last]);
    }
    require_grid(op, scales, b.grid, true);
    return tn_load_as(op, scales, b.index, TN_FLOAT8_E8M0);
}

static void lower_mx_dynamic_quantize(tn_lowering *op) {
    tn_value *x = real_input(op);
    quantized made =
        microscaled(x, blocks_along_axis(op, x->shape, -1, MX_BLOCK), TN_FLOAT8_E4M3FN);
    output(op, 0, as_declared(op, made.codes));
    output(op, 1, made.scales);
}

static void lower_mx_quantize(tn_lowering *op) {
    tn_value *x = real_input(op);
    tn_expr *scale = mx_scale(op, input(op, 1), blocks_along_axis(op, x->shape, -1, MX_BLOCK));
    output(op, 0, as_declared(op, codes_of(x, scale, TN_FLOAT8_E4M3FN)));
}

// On floats, with a scale of 1, this is Model Optimizer's mark on weights that it has yet to
// quantise.
static void lower_mx_dequantize(tn_lowering *op) {
    quantized q = {input_of_rank(op, 0, 1, TN_MAX_RANK), input(op, 1)};
    blocking b = blocks_along_axis(op, q.codes->shape, -1, MX_BLOCK);
    if (tn_is_real_type(q.codes->type) && tn_is_real_type(q.scales->type)) {
        if (!tn_is(tn_lone_parameter(op, q.scales), 1))
            fail(op, "%s takes %s only with a constant scale of 1, and '%s' is not that",
                 op->node->type, tn_type_name(q.codes->type), op->node->inputs.items[1]);
        q = microscaled(real_input(op), b, TN_FLOAT8_E4M3FN);
    }
    tn_expr *scale = mx_scale(op, q.scales, b);
    tn_expr *code = tn_load_as(op, q.codes, tn_axes(b.shape), TN_FLOAT8_E4M3FN);
    output(op, 0, reals_of(b.shape, code, scale, tn_dequantized_type(op, TN_FLOAT32)));
}

// ---- NVFP4 ----

static tn_expr *global_scale(tn_lowering *op) {
    return tn_lone_parameter(op, tn_scale_input(op, 1, TN_POSITIVE_SCALE));
}

static void lower_fp4_dynamic_quantize(tn_lowering *op) {
    tn_value *x = real_input(op);
    blocking b = blocks_along_axis(op, x->shape, 1, FP4_BLOCK);
    tn_type scale_type = type_attribute(op, "scale_type", TN_FLOAT8_E4M3FN);
    if (scale_type != TN_FLOAT8_E4M3FN)
        fail(op, "%s cannot give scales of %s", op->node->type, tn_type_name(scale_type));
    tn_expr *global = global_scale(op), *scale = fitting_scale(x, b, TN_FLOAT4_E2M1, global);
    quantized made = scaled_twice(x, b, TN_FLOAT4_E2M1, scale, scale_type, global);
    output(op, 0, made.codes);
    output(op, 1, made.scales);
}

// Model Optimizer's mark on weights that it has yet to quantise. Their peak sets the global scale,
// and no block's scale rounds to 0.
static void lower_fp4_round_trip(tn_lowering *op) {
    const double least_scale = 0x1p-9;
    tn_value *x = real_input(op);
    blocking b = blocks_along_axis(op, x->shape, -1, FP4_BLOCK);
    tn_value *sizes = tn_map(TN_FLOAT32, x->shape, tn_unary(TN_ABS, as_stored(x, element(x))));
    tn_expr *peak = tn_load_scalar(tn_reduce_axes(sizes, TN_MAX, axis_range(0, x->shape.rank)));
    tn_expr *global = tn_divide(
        peak, tn_like(peak, greatest_code(TN_FLOAT4_E2M1) * greatest_code(TN_FLOAT8_E4M3FN)));
    global = tn_select(tn_equal(global, tn_like(global, 0)), tn_like(global, 1), global);
    global = element(tn_pinned_copy(tn_map(TN_FLOAT32, (tn_dims){0}, global), TN_FLOAT32));

    tn_expr *scale =
        tn_max(fitting_scale(x, b, TN_FLOAT4_E2M1, global), tn_like(peak, least_scale));
    quantized q = scaled_twice(x, b, TN_FLOAT4_E2M1, scale, TN_FLOAT8_E4M3FN, global);
    scale = tn_multiply(tn_load(q.scales, b.index), global);
    output(op, 0, reals_of(x->shape, element(q.codes), scale, input(op, 0)->type));
}

// ---- Blocks of any shape ----

static tn_type checked_code_type(tn_lowering *op, tn_type type) {
    if (type != TN_FLOAT8_E4M3FN && type != TN_FLOAT4_E2M1 && type != TN_INT8 && type != TN_INT4)
        fail(op, "%s does not take %s as a quantised type", op->node->type, tn_type_name(type));
    return type;
}

static tn_expr *given_scale(tn_lowering *op, blocking b, tn_scale_rule rule) {
    tn_value *scales = tn_scale_input(op, 1, rule);
    require_grid(op, scales, b.grid, false);
    return tn_cast(tn_load(scales, b.index), TN_FLOAT32);
}

static void lower_block_quantize(tn_lowering *op) {
    tn_value *x = real_input(op);
    tn_type type = checked_code_type(op, type_attribute(op, "output_dtype", TN_FLOAT8_E4M3FN));
    tn_expr *scale = given_scale(op, blocks_of_shape(op, x->shape), TN_NONZERO_SCALE);
    output(op, 0, codes_of(x, scale, type));
}

static void lower_block_dequantize(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 1, TN_MAX_RANK);
    checked_code_type(op, x->type);
    tn_expr *scale = given_scale(op, blocks_of_shape(op, x->shape), TN_NUMBER_SCALE);
    output(op, 0,
           reals_of(x->shape, element(x), scale, tn_dequantized_type(op, input(op, 1)->type)));
}

static void lower_dynamic_quantize(tn_lowering *op) {
    tn_value *x = real_input(op);
    blocking b = blocks_of_shape(op, x->shape);
    tn_type type = checked_code_type(op, type_attribute(op, "output_type", TN_FLOAT32));
    tn_type scale_type = type_attribute(op, "scale_type", TN_FLOAT32);
    quantized made;
    if (scale_type == TN_FLOAT8_E8M0) {
        if (optional_input(op, 1))
            fail(op, "%s takes no global scale beside scales of E8M0", op->node->type);
        made = microscaled(x, b, type);
        made.scales = tn_map(scale_type, b.grid, tn_decode(element(made.scales), scale_type));
    } else {
        if (scale_type != TN_FLOAT32 && scale_type != TN_FLOAT8_E4M3FN)
            fail(op, "%s cannot give scales of %s", op->node->type, tn_type_name(scale_type));
        tn_expr *global =
            optional_input(op, 1) ? global_scale(op) : tn_number(op->ir, TN_FLOAT32, 1);
        made = scaled_twice(x, b, type, fitting_scale(x, b, type, global), scale_type, global);
    }
    output(op, 0, made.codes);
    output(op, 1, made.scales);
}

const tn_operator tn_tensorrt_blocks_operators[] = {
    {"TRT_BlockDequantize", lower_block_dequantize, 0},
    {"TRT_BlockQuantize", lower_block_quantize, 0},
    {"TRT_DynamicQuantize", lower_dynamic_quantize, 0},
    {"TRT_FP4DynamicQuantize", lower_fp4_dynamic_quantize, 0},
    {"TRT_FP4QDQ", lower_fp4_round_trip, 0},
    {"TRT_MXFP8DequantizeLinear", lower_mx_dequantize, 0},
    {"TRT_MXFP8DynamicQuantize", lower_mx_dynamic_quantize, 0},
    {"TRT_MXFP8QuantizeLinear", lower_mx_quantize, 0},
    {"trt/TRT_BlockDequantize", lower_block_dequantize, 0},
    {"trt/TRT_BlockQuantize", lower_block_quantize, 0},
    {"trt/TRT_DynamicQuantize", lower_dynamic_quantize, 0},
    {"trt/TRT_FP4DynamicQuantize", lower_fp4_dynamic_quantize, 0},
    {"trt/TRT_FP4QDQ", lower_fp4_round_trip, 0},
    {"trt/TRT_MXFP8DequantizeLinear", lower_mx_dequantize, 0},
    {"trt/TRT_MXFP8DynamicQuantize", lower_mx_dynamic_quantize, 0},
    {"trt/TRT_MXFP8QuantizeLinear", lower_mx_quantize, 0},
    {0},
};
