// Operators that compute on codes: the standard's integer products, and those that ONNX Runtime's
// quantisers write.
#include <string.h>

#include "ops/quantization.h"
#include "ops/window.h"

// ---- Products of codes ----

// x less its zero point: int32 for integer codes, else float32.
static tn_value *centered(tn_lowering *op, tn_value *x, tn_expr *zero) {
    if (tn_type_bits(x->type) > 16 || (!tn_is_integer(x->type) && !tn_is_float(x->type)))
        fail(op, "%s does not take %s as a quantised type", op->node->type, tn_type_name(x->type));
    tn_type type = tn_is_integer(x->type) ? TN_INT32 : TN_FLOAT32;
    return tn_map(type, x->shape, tn_subtract(tn_cast(element(x), type), tn_cast(zero, type)));
}

// A matmul's scale or zero point, for a map of `shape`. A vector goes with the rows of the first
// operand, and with the columns of the second.
static tn_expr *matmul_parameter(tn_lowering *op, tn_value *parameter, tn_dims shape, int side) {
    if (parameter && parameter->shape.rank > 1)
        return tn_cast(load_stretched(op, parameter, shape), TN_FLOAT32);
    return tn_parameter_element(op, parameter, shape, side - 2, 0);
}

static tn_value *matmul_operand(tn_lowering *op, tn_value *x, int zero_position, int side) {
    tn_value *zero = tn_zero_point_input(op, zero_position, x->type);
    return centered(op, x, matmul_parameter(op, zero, x->shape, side));
}

static tn_value *matrices(tn_lowering *op, int position) {
    return input_of_rank(op, position, 1, TN_MAX_RANK);
}

static tn_value *code_matmul(tn_lowering *op, tn_value *a, tn_value *b) {
    if (a->type != b->type) {
        a = tn_convert_value(a, TN_FLOAT32);
        b = tn_convert_value(b, TN_FLOAT32);
    }
    return tn_broadcast_matmul(op, a, b);
}

// The product of the scales at two positions, for an element of a matmul's result.
static tn_expr *both_scales(tn_lowering *op, int first, int second, const tn_value *product) {
    return tn_multiply(
        matmul_parameter(op, tn_scale_input(op, first, TN_NUMBER_SCALE), product->shape, 0),
        matmul_parameter(op, tn_scale_input(op, second, TN_NUMBER_SCALE), product->shape, 1));
}

static tn_expr *real_element(tn_value *x) {
    return tn_cast(element(x), TN_FLOAT32);
}

// Outputs `sum` * `scale`, quantised by the scale at `position` and the zero point after it.
static void requantize(tn_lowering *op, tn_dims shape, tn_expr *sum, tn_expr *scale, int position) {
    tn_value *zero = optional_input(op, position + 1);
    tn_type type = zero ? zero->type : input(op, 0)->type;
    tn_expr *step = tn_lone_parameter(op, tn_scale_input(op, position, TN_NONZERO_SCALE));
    tn_expr *steps =
        tn_is(scale, 1) ? tn_divide(sum, step) : tn_multiply(sum, tn_divide(scale, step));
    output(op, 0,
           tn_map(type, shape, tn_nearest_code(steps, tn_lone_parameter(op, zero), type, true)));
}

static void lower_matmul_integer(tn_lowering *op) {
    output(op, 0,
           tn_broadcast_matmul(op, matmul_operand(op, matrices(op, 0), 2, 0),
                               matmul_operand(op, matrices(op, 1), 3, 1)));
}

static void lower_qlinear_matmul(tn_lowering *op) {
    tn_value *product = code_matmul(op, matmul_operand(op, matrices(op, 0), 2, 0),
                                    matmul_operand(op, matrices(op, 3), 5, 1));
    requantize(op, product->shape, real_element(product), both_scales(op, 1, 4, product), 6);
}

static void output_with_bias(tn_lowering *op, tn_type type, tn_dims shape, tn_expr *y, int bias) {
    if (optional_input(op, bias))
        y = tn_add(y, tn_cast(load_stretched(op, input(op, bias), shape), y->type));
    output(op, 0, tn_map(type, shape, y));
}

static void lower_matmul_integer_to_float(tn_lowering *op) {
    tn_value *product = code_matmul(op, matmul_operand(op, matrices(op, 0), 4, 0),
                                    matmul_operand(op, matrices(op, 1), 5, 1));
    output_with_bias(op, input(op, 2)->type, product->shape,
                     tn_multiply(real_element(product), both_scales(op, 2, 3, product)), 6);
}

static void lower_dynamic_quantize_matmul(tn_lowering *op) {
    tn_dynamic_codes a = tn_quantize_dynamically(matrices(op, 0));
    tn_value *product = code_matmul(op, centered(op, a.codes, element(a.zero)),
                                    matmul_operand(op, matrices(op, 1), 3, 1));
    tn_expr *scale =
        matmul_parameter(op, tn_scale_input(op, 2, TN_NUMBER_SCALE), product->shape, 1);
    output_with_bias(op, TN_FLOAT32, product->shape,
                     tn_multiply(real_element(product), tn_multiply(element(a.scale), scale)), 4);
}

static tn_value *gemm_matrix(tn_lowering *op, int position, const char *transposed) {
    tn_value *x = input_of_rank(op, position, 2, 2);
    return integer_attribute(op, transposed, 0) ? tn_move_axis(x, 0, 1) : x;
}

static void lower_qgemm(tn_lowering *op) {
    tn_value *product = code_matmul(op, matmul_operand(op, gemm_matrix(op, 0, "transA"), 2, 0),
                                    matmul_operand(op, gemm_matrix(op, 3, "transB"), 5, 1));
    tn_expr *sum = real_element(product), *scale = both_scales(op, 1, 4, product);
    if (optional_input(op, 6))
        sum = tn_add(sum, tn_cast(load_stretched(op, input(op, 6), product->shape), TN_FLOAT32));
    scale = tn_multiply(scale, tn_like(scale, float_attribute(op, "alpha", 1)));
    if (optional_input(op, 7))
        requantize(op, product->shape, sum, scale, 7);
    else
        output(op, 0, tn_map(TN_FLOAT32, product->shape, tn_multiply(sum, scale)));
}

static tn_value *code_conv(tn_lowering *op, int x_zero, int weights_position, int weights_zero) {
    tn_value *x = input(op, 0), *weights = input(op, weights_position);
    tn_expr *zero = tn_parameter_element(op, tn_zero_point_input(op, weights_zero, weights->type),
                                         weights->shape, 0, 0);
    return tn_convolve(
        op, centered(op, x, tn_lone_parameter(op, tn_zero_point_input(op, x_zero, x->type))),
        centered(op, weights, zero), NULL);
}

static void lower_conv_integer(tn_lowering *op) {
    output(op, 0, code_conv(op, 2, 1, 3));
}

static void lower_qlinear_conv(tn_lowering *op) {
    tn_value *y = code_conv(op, 2, 3, 5), *bias = optional_input(op, 8);
    tn_expr *sum = real_element(y);
    if (bias) {
        require_equal(op, input_of_rank(op, 8, 1, 1), 0, y, 1);
        sum = tn_add(sum, tn_parameter_element(op, bias, y->shape, 1, 0));
    }
    tn_expr *scale = tn_multiply(
        tn_lone_parameter(op, tn_scale_input(op, 1, TN_NUMBER_SCALE)),
        tn_parameter_element(op, tn_scale_input(op, 4, TN_NUMBER_SCALE), y->shape, 1, 0));
    requantize(op, y->shape, sum, scale, 6);
}

// ---- Weights in blocks, packed into bytes ----

static int field_bits(tn_lowering *op) {
    int64_t bits = integer_attribute(op, "bits", 4);
    if (bits != 2 && bits != 4 && bits != 8)
        fail(op, "%s has %lld bits, not 2, 4 or 8", op->node->type, (long long)bits);
    return (int)bits;
}

// Bytes as the fields that their last axis packs, lowest first. The result has `count` along it.
static tn_value *unpacked(tn_value *bytes, int bits, tn_dim count) {
    int last = bytes->shape.rank - 1;
    tn_dims shape = tn_dims_set(bytes->shape, last, count), at = tn_axes(shape);
    tn_dim each = tn_size(bytes->ir, 8 / bits);
    tn_expr *byte = tn_load(bytes, tn_dims_set(at, last, tn_quotient(at.at[last], each)));
    if (bits == 8) return tn_map(TN_UINT8, shape, byte);
    tn_expr *shift = tn_cast(tn_times(tn_remainder(at.at[last], each), bits), TN_UINT8);
    return tn_map(bits == 4 ? TN_UINT4 : TN_UINT2, shape,
                  tn_and(tn_binary(TN_SHIFT_RIGHT, byte, shift), tn_like(byte, (1 << bits) - 1)));
}

static tn_value *as_shape(tn_lowering *op, tn_value *x, const char *what, tn_dims shape) {
    tn_demand(tn_equal(tn_volume(op->ir, x->shape), tn_volume(op->ir, shape)),
              "%s's %s have shape %s, and need %s", op->node->type, what, shape_text(x),
              tn_shape_text(op->ir, shape));
    return tn_reshape(x, shape);
}

static tn_dim positive_size(tn_lowering *op, const char *name) {
    int64_t value = required_attribute(op, name, TN_ATTRIBUTE_INT)->integers[0];
    if (value < 1 || value > INT32_MAX)
        fail(op, "%s's %s is %lld", op->node->type, name, (long long)value);
    return size(op, value);
}

static tn_value *nbits_weights(tn_lowering *op, tn_type type, tn_dims shape) {
    int bits = field_bits(op);
    tn_dim block = positive_size(op, "block_size"), each = size(op, 8 / bits);
    tn_dim columns = shape.at[1], blocks = tn_ceil_quotient(shape.at[0], block);
    if (input(op, 1)->type != TN_UINT8 || !tn_is_multiple(block, 8 / bits) ||
        integer_attribute(op, "weight_prepacked", 0))
        fail(op, "%s needs uint8 weights in blocks of whole bytes, not prepacked", op->node->type);
    tn_dim bytes = tn_multiply(blocks, tn_quotient(block, each));
    tn_value *codes =
        unpacked(as_shape(op, input(op, 1), "weights", TN_DIMS(columns, bytes)), bits, shape.at[0]);
    tn_value *scales =
        as_shape(op, tn_scale_input(op, 2, TN_NUMBER_SCALE), "scales", TN_DIMS(columns, blocks));
    tn_value *zeros = optional_input(op, 3);
    if (zeros && zeros->type == TN_UINT8)
        zeros = unpacked(
            as_shape(op, zeros, "zero points", TN_DIMS(columns, tn_ceil_quotient(blocks, each))),
            bits, blocks);
    else if (zeros)
        zeros = as_shape(op, zeros, "zero points", scales->shape);

    tn_dims at = tn_axes(shape), place = TN_DIMS(at.at[1], tn_quotient(at.at[0], block));
    if (optional_input(op, 4)) {
        tn_value *groups = input_of_rank(op, 4, 1, 1);
        tn_demand(tn_less_equal(shape.at[0], groups->shape.at[0]),
                  "%s's g_idx %s is shorter than K", op->node->type, shape_text(groups));
        place.at[1] = tn_checked(tn_load(groups, TN_DIMS(at.at[0])), blocks);
    }
    tn_quantizer by = {tn_cast(tn_load(scales, place), TN_FLOAT32),
                       zeros ? tn_cast(tn_load(zeros, place), TN_FLOAT32)
                             : tn_number(op->ir, TN_FLOAT32, 1 << (bits - 1))};
    return tn_map(type, shape,
                  tn_dequantized(tn_load(codes, TN_DIMS(at.at[1], at.at[0])), by, type));
}

// Empty weights stand for a projection that is left out.
static void lower_matmul_nbits(tn_lowering *op) {
    tn_value *a = matrices(op, 0);
    if (!tn_is_float(a->type)) fail(op, "%s cannot take %s", op->node->type, tn_type_name(a->type));
    tn_dims shape = TN_DIMS(positive_size(op, "K"), positive_size(op, "N"));
    tn_value *product;
    if (tn_ask(tn_equal(tn_volume(op->ir, input(op, 1)->shape), size(op, 0)), false))
        product = tn_map(a->type, tn_dims_set(a->shape, a->shape.rank - 1, shape.at[1]),
                         tn_number(op->ir, a->type, 0));
    else
        product = tn_broadcast_matmul(op, a, nbits_weights(op, a->type, shape));
    output_with_bias(op, a->type, product->shape, element(product), 5);
}

// An index that is out of range gives zeros.
static void lower_gather_block_quantized(tn_lowering *op) {
    tn_value *data = matrices(op, 0), *indices = input(op, 1);
    tn_value *scales = tn_scale_input(op, 2, TN_NUMBER_SCALE);
    tn_value *zeros = tn_zero_point_input(op, 3, data->type);
    int rank = data->shape.rank, last = rank - 1;
    int axis = checked_axis(op, integer_attribute(op, "gather_axis", 0), rank);
    int along = checked_axis(op, integer_attribute(op, "quantize_axis", 1), rank);
    double middle = 0;
    if (data->type == TN_UINT8) {
        int bits = field_bits(op);
        middle = 1 << (bits - 1);
        data = unpacked(data, bits, tn_times(data->shape.at[last], 8 / bits));
        if (zeros && zeros->shape.rank == rank && scales->shape.rank == rank) {
            tn_dim count = scales->shape.at[last],
                   bytes = tn_ceil_quotient(count, size(op, 8 / bits));
            zeros = unpacked(
                as_shape(op, zeros, "zero points", tn_dims_set(scales->shape, last, bytes)), bits,
                count);
        }
    }
    int64_t block = integer_attribute(op, "block_size", 128);
    if (!block) block = tn_settle(data->shape.at[along]);
    if (scales->shape.rank == rank) {
        tn_dims whole = tn_dims_set(data->shape, along, scales->shape.at[along]);
        scales = tn_map(scales->type, whole, load_stretched(op, scales, whole));
    }
    tn_quantizer by = {tn_parameter_element(op, scales, data->shape, along, block),
                       zeros ? tn_parameter_element(op, zeros, data->shape, along, block)
                             : tn_number(op->ir, TN_FLOAT32, middle)};

    int end = axis + indices->shape.rank;
    tn_dims shape = tn_dims_join(tn_dims_join(tn_dims_range(data->shape, 0, axis), indices->shape),
                                 tn_dims_range(data->shape, axis + 1, rank));
    tn_dims at = tn_axes(shape);
    tn_expr *index = tn_cast(tn_load(indices, tn_dims_range(at, axis, end)), TN_INT64);
    tn_expr *extent = tn_cast(data->shape.at[axis], TN_INT64), *first = tn_like(index, 0);
    index = tn_select(tn_less(index, first), tn_add(index, extent), index);
    tn_dims source = tn_dims_join(tn_dims_append(tn_dims_range(at, 0, axis),
                                                 tn_cast(tn_clamp(index, first, extent), TN_INDEX)),
                                  tn_dims_range(at, end, shape.rank));
    tn_expr *y = tn_substitute(tn_dequantized(element(data), by, scales->type), source);
    tn_expr *present = tn_and(tn_less_equal(first, index), tn_less(index, extent));
    output(op, 0, tn_map(scales->type, shape, tn_choose(present, y, tn_like(y, 0))));
}

// ---- QLinear forms of float operators: dequantise, do the operator, quantise ----

static tn_datum *as_datum(tn_lowering *op, tn_value *x) {
    return TN_COPY(op->ir->arena, tn_datum, &(tn_datum){.value = x}, 1);
}

// The input at `position`, by the scale and zero point that follow it.
static tn_value *dequantized_input(tn_lowering *op, int position) {
    tn_value *x = input(op, position);
    tn_quantizer by = {tn_lone_parameter(op, tn_scale_input(op, position + 1, TN_NUMBER_SCALE)),
                       tn_lone_parameter(op, tn_zero_point_input(op, position + 2, x->type))};
    return tn_map(TN_FLOAT32, x->shape, tn_dequantized(element(x), by, TN_FLOAT32));
}

// The result of the operator whose name follows "QLinear", with this node's attributes.
static tn_value *float_form(tn_lowering *op, int count, const tn_datum **inputs) {
    tn_onnx_node node = *op->node;
    node.domain = "";
    node.type += strlen("QLinear");
    tn_datum made = {0};
    tn_lowering inner = {.ir = op->ir,
                         .node = &node,
                         .row = tn_find_operator(&node),
                         .opset = (int)integer_attribute(op, "opset", 13),
                         .scope = op->scope,
                         .input_count = count,
                         .output_count = 1,
                         .inputs = inputs,
                         .outputs = &made};
    inner.row->lower(&inner);
    return made.value;
}

static void output_codes(tn_lowering *op, tn_value *y, int position) {
    requantize(op, y->shape, element(y), tn_number(op->ir, TN_FLOAT32, 1), position);
}

// The row's detail is the number of operands.
static void lower_qlinear(tn_lowering *op) {
    int count = op->row->detail;
    bool channels_last = integer_attribute(op, "channels_last", 0);
    const tn_datum *inputs[2];
    for (int i = 0; i < count; i++) {
        tn_value *x = dequantized_input(op, 3 * i);
        if (channels_last)
            x = tn_move_axis(x, checked_axis(op, -1, x->shape.rank),
                             checked_axis(op, 1, x->shape.rank));
        inputs[i] = as_datum(op, x);
    }
    tn_value *y = float_form(op, count, inputs);
    output_codes(op, channels_last ? tn_move_axis(y, 1, y->shape.rank - 1) : y, 3 * count);
}

static void lower_qlinear_concat(tn_lowering *op) {
    int count = op->input_count / 3;
    const tn_datum **inputs = TN_NEW(op->ir->arena, const tn_datum *, count);
    input(op, 1);
    for (int i = 0; i < count; i++) inputs[i] = as_datum(op, dequantized_input(op, 2 + 3 * i));
    output_codes(op, float_form(op, count, inputs), 0);
}

static void lower_qlinear_where(tn_lowering *op) {
    const tn_datum *inputs[] = {as_datum(op, input(op, 0)), as_datum(op, dequantized_input(op, 1)),
                                as_datum(op, dequantized_input(op, 4))};
    input(op, 8);
    output_codes(op, float_form(op, 3, inputs), 7);
}

const tn_operator tn_quantized_operators[] = {
    {"ConvInteger", lower_conv_integer, 0},
    {"MatMulInteger", lower_matmul_integer, 0},
    {"QLinearConv", lower_qlinear_conv, 0},
    {"QLinearMatMul", lower_qlinear_matmul, 0},
    {"com.microsoft/DynamicQuantizeMatMul", lower_dynamic_quantize_matmul, 0},
    {"com.microsoft/GatherBlockQuantized", lower_gather_block_quantized, 0},
    {"com.microsoft/MatMulIntegerToFloat", lower_matmul_integer_to_float, 0},
    {"com.microsoft/MatMulNBits", lower_matmul_nbits, 0},
    {"com.microsoft/QGemm", lower_qgemm, 0},
    {"com.microsoft/QLinearAdd", lower_qlinear, 2},
    {"com.microsoft/QLinearAveragePool", lower_qlinear, 1},
    {"com.microsoft/QLinearConcat", lower_qlinear_concat, 0},
    {"com.microsoft/QLinearGlobalAveragePool", lower_qlinear, 1},
    {"com.microsoft/QLinearLeakyRelu", lower_qlinear, 1},
    {"com.microsoft/QLinearMul", lower_qlinear, 2},
    {"com.microsoft/QLinearSigmoid", lower_qlinear, 1},
    {"com.microsoft/QLinearSoftmax", lower_qlinear, 1},
    {"com.microsoft/QLinearWhere", lower_qlinear_where, 0},
    {0},
};
