// What the operators on quantised tensors share. A code stands for (code - zero point) * scale.
#pragma once

#include "ops/lowering.h"

// A scale and its zero point, as elements for a map of the quantised tensor's shape.
typedef struct tn_quantizer {
    tn_expr *scale; // float32
    tn_expr *zero;  // float32; 0 if there is none
} tn_quantizer;

// What a constant scale must be. Each level includes those before it.
typedef enum tn_scale_rule { TN_NUMBER_SCALE, TN_NONZERO_SCALE, TN_POSITIVE_SCALE } tn_scale_rule;

// An input that is a scale. Fails if it is a constant that breaks the rule.
tn_value *tn_scale_input(tn_lowering *op, int position, tn_scale_rule rule);

// An optional input that is the zero point for codes of `type`.
tn_value *tn_zero_point_input(tn_lowering *op, int position, tn_type type);

// The element of a scale or zero point, which may be NULL for 0, for a map of `shape`. It has one
// element, or one for each place along `axis`, or, if `block` is not 0, one for each block along
// it.
tn_expr *tn_parameter_element(tn_lowering *op, tn_value *parameter, tn_dims shape, int64_t axis,
                              int64_t block);

// Fails unless the value, which may be NULL for 0, has one element. Returns that as float32.
tn_expr *tn_lone_parameter(tn_lowering *op, tn_value *parameter);

bool tn_is_real_type(tn_type type);

// x's element as it would be stored, even where the kernel that makes it holds more bits.
tn_expr *tn_stored_element(tn_lowering *op, tn_value *x);

// The code of `type` that is nearest to `steps` + `zero`. A half rounds before `zero` is added.
tn_expr *tn_nearest_code(tn_expr *steps, tn_expr *zero, tn_type type, bool saturate);

// What a dequantiser with a scale of this type gives: its `output_dtype`, or the scale's, or
// float32.
tn_type tn_dequantized_type(tn_lowering *op, tn_type scale);

tn_expr *tn_dequantized(tn_expr *code, tn_quantizer by, tn_type type);

// Outputs `sum` * `scale`, quantised by the scale at `position` and the zero point after it.
void tn_requantize(tn_lowering *op, tn_dims shape, tn_expr *sum, tn_expr *scale, int position);

// Outputs y, plus the input at position `bias` if there is one.
void tn_output_with_bias(tn_lowering *op, tn_type type, tn_dims shape, tn_expr *y, int bias);

// DynamicQuantizeLinear's three outputs.
typedef struct tn_dynamic_codes {
    tn_value *codes, *scale, *zero;
} tn_dynamic_codes;

tn_dynamic_codes tn_quantize_dynamically(tn_value *x);

void tn_lower_dequantize_packed(tn_lowering *op);
