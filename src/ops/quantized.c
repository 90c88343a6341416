// Products of codes: the standard's, and those that ONNX Runtime's quantisers write.
#include "ops/quantization.h"
#include "ops/restated.h"
#include "ops/window.h"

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

static void lower_matmul_integer(tn_lowering *op) {
    output(op, 0,
           tn_broadcast_matmul(op, matmul_operand(op, matrices(op, 0), 2, 0),
                               matmul_operand(op, matrices(op, 1), 3, 1)));
}

static void lower_qlinear_matmul(tn_lowering *op) {
    tn_value *product = code_matmul(op, matmul_operand(op, matrices(op, 0), 2, 0),
                                    matmul_operand(op, matrices(op, 3), 5, 1));
    tn_requantize(op, product->shape, real_element(product), both_scales(op, 1, 4, product), 6);
}

static void lower_matmul_integer_to_float(tn_lowering *op) {
    tn_value *product = code_matmul(op, matmul_operand(op, matrices(op, 0), 4, 0),
                                    matmul_operand(op, matrices(op, 1), 5, 1));
    tn_output_with_bias(op, input(op, 2)->type, product->shape,
                        tn_multiply(real_element(product), both_scales(op, 2, 3, product)), 6);
}

static void lower_dynamic_quantize_matmul(tn_lowering *op) {
    tn_dynamic_codes a = tn_quantize_dynamically(matrices(op, 0));
    tn_value *product = code_matmul(op, centered(op, a.codes, element(a.zero)),
                                    matmul_operand(op, matrices(op, 1), 3, 1));
    tn_expr *scale =
        matmul_parameter(op, tn_scale_input(op, 2, TN_NUMBER_SCALE), product->shape, 1);
    tn_output_with_bias(op, TN_FLOAT32, product->shape,
                        tn_multiply(real_element(product), tn_multiply(element(a.scale), scale)),
                        4);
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
        tn_requantize(op, product->shape, sum, scale, 7);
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
    tn_requantize(op, y->shape, sum, scale, 6);
}

static void lower_qlinear_conv_in_any_layout(tn_lowering *op) {
    int last = input_of_rank(op, 0, 3, TN_MAX_RANK)->shape.rank - 1;
    int channels = integer_attribute(op, "channels_last", 0) ? last : 1;
    tn_value *inputs[9] = {tn_move_axis(input(op, 0), channels, 1)};
    for (int i = 1; i < TN_COUNT(inputs); i++) inputs[i] = optional_input(op, i);
    tn_value *y = lowered(tn_restate(op, "QLinearConv", TN_COUNT(inputs), inputs));
    output(op, 0, tn_move_axis(y, 1, channels));
}

const tn_operator tn_quantized_operators[] = {
    {"ConvInteger", lower_conv_integer, 0},
    {"MatMulInteger", lower_matmul_integer, 0},
    {"QLinearConv", lower_qlinear_conv, 0},
    {"QLinearMatMul", lower_qlinear_matmul, 0},
    {"com.microsoft/DynamicQuantizeMatMul", lower_dynamic_quantize_matmul, 0},
    {"com.microsoft/MatMulIntegerToFloat", lower_matmul_integer_to_float, 0},
    {"com.microsoft/QGemm", lower_qgemm, 0},
    {"com.microsoft/QLinearConv", lower_qlinear_conv_in_any_layout, 0},
    {0},
};
