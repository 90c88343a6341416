// ONNX Runtime's QLinear forms of float operators: dequantise, do the operator, quantise.
#include <string.h>

#include "ops/quantization.h"
#include "ops/restated.h"

// The input at `position`, by the scale and zero point that follow it.
static tn_value *dequantized_input(tn_lowering *op, int position) {
    tn_value *x = input(op, position);
    tn_quantizer by = {tn_lone_parameter(op, tn_scale_input(op, position + 1, TN_NUMBER_SCALE)),
                       tn_lone_parameter(op, tn_zero_point_input(op, position + 2, x->type))};
    return tn_map(TN_FLOAT32, x->shape, tn_dequantized(element(x), by, TN_FLOAT32));
}

// The result of the operator whose name follows "QLinear", with this node's attributes.
static tn_value *float_form(tn_lowering *op, int count, tn_value *const *inputs) {
    tn_lowering *standard = tn_restate(op, op->node->type + strlen("QLinear"), count, inputs);
    standard->opset = (int)integer_attribute(op, "opset", 13);
    standard->output_count = 1;
    return lowered(standard);
}

static void output_codes(tn_lowering *op, tn_value *y, int position) {
    tn_requantize(op, y->shape, element(y), tn_number(op->ir, TN_FLOAT32, 1), position);
}

// The row's detail is the number of operands.
static void lower_qlinear(tn_lowering *op) {
    int count = op->row->detail;
    bool channels_last = integer_attribute(op, "channels_last", 0);
    tn_value *inputs[2];
    for (int i = 0; i < count; i++) {
        tn_value *x = dequantized_input(op, 3 * i);
        if (channels_last)
            x = tn_move_axis(x, checked_axis(op, -1, x->shape.rank),
                             checked_axis(op, 1, x->shape.rank));
        inputs[i] = x;
    }
    tn_value *y = float_form(op, count, inputs);
    output_codes(op, channels_last ? tn_move_axis(y, 1, y->shape.rank - 1) : y, 3 * count);
}

static void lower_qlinear_concat(tn_lowering *op) {
    int count = op->input_count / 3;
    tn_value **inputs = TN_NEW(op->ir->arena, tn_value *, count);
    input(op, 1);
    for (int i = 0; i < count; i++) inputs[i] = dequantized_input(op, 2 + 3 * i);
    output_codes(op, float_form(op, count, inputs), 0);
}

static void lower_qlinear_where(tn_lowering *op) {
    tn_value *inputs[] = {input(op, 0), dequantized_input(op, 1), dequantized_input(op, 4)};
    input(op, 8);
    output_codes(op, float_form(op, 3, inputs), 7);
}

const tn_operator tn_qlinear_operators[] = {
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
