// Conversions between real numbers and codes. They are plain maps, whose arithmetic passes/codes.c
// recognises around matmuls and convolutions.
#include "ops/quantization.h"

#include <math.h>

// ---- Scales and zero points ----

// The constant that a scale is, or is a Cast of, as in a model that was converted to 16 bits; or
// NULL.
static const tn_value *constant_behind(tn_value *scale) {
    if (scale->constant) return scale;
    if (!tn_is_map(scale) || !tn_is_real_type(scale->type)) return NULL;
    tn_expr *x = scale->producer->body;
    if (x->op == TN_NARROW) x = x->args[0];
    bool is_cast = x->op == TN_LOAD && x->value->constant &&
                   tn_same_dims(x->value->shape, scale->shape) && x == element(x->value);
    return is_cast ? x->value : NULL;
}

tn_value *tn_scale_input(tn_lowering *op, int position, tn_scale_rule rule) {
    static const char *const demands[] = {"a number", "a number other than zero", "positive"};
    tn_value *scale = input(op, position);
    if (!tn_is_float(scale->type) && scale->type != TN_INT32)
        fail(op, "%s's scale is %s, not a float", op->node->type, tn_type_name(scale->type));
    const tn_value *source = constant_behind(scale);
    // In the microscaling formats, a NaN scale is how a block says that it holds NaN.
    if (!source || source->type == TN_FLOAT8_E8M0) return scale;
    int64_t count = tn_hint(tn_volume(op->ir, scale->shape));
    for (int64_t i = 0; i < count; i++) {
        tn_scalar stored = tn_read_element(source->type, source->data, i);
        if (source != scale) stored = tn_cast_scalar(source->type, stored, scale->type, false);
        double value = tn_is_float(scale->type) ? stored.real : (double)stored.integer;
        if (isnan(value) || (rule >= TN_NONZERO_SCALE && value == 0) ||
            (rule >= TN_POSITIVE_SCALE && value < 0))
            fail(op, "%s's scale '%s' is %g%s, and must be %s", op->node->type,
                 op->node->inputs.items[position], value,
                 count > 1 ? tn_format(op->ir->arena, " at element %lld", (long long)i) : "",
                 demands[rule]);
    }
    return scale;
}

tn_value *tn_zero_point_input(tn_lowering *op, int position, tn_type type) {
    tn_value *zero = optional_input(op, position);
    if (zero && zero->type != type)
        fail(op, "%s's zero point is %s, and its quantised tensor is %s", op->node->type,
             tn_type_name(zero->type), tn_type_name(type));
    return zero;
}

static bool has_one_element(tn_value *x) {
    return tn_ask(tn_equal(tn_volume(x->ir, x->shape), tn_size(x->ir, 1)), false);
}

tn_expr *tn_lone_parameter(tn_lowering *op, tn_value *parameter) {
    if (!parameter) return tn_number(op->ir, TN_FLOAT32, 0);
    tn_demand(tn_equal(tn_volume(op->ir, parameter->shape), size(op, 1)),
              "%s needs a scale or zero point of one element, and one has shape %s", op->node->type,
              shape_text(parameter));
    return tn_cast(tn_load_scalar(parameter), TN_FLOAT32);
}

// Symmetric quantisers write out a zero point of 0 for every channel.
static bool is_uniform(const tn_value *x) {
    int64_t count = x->constant ? tn_hint(tn_volume(x->ir, x->shape)) : 0;
    for (int64_t i = 1; i < count; i++)
        if (tn_read_element(x->type, x->data, i).raw[0] !=
            tn_read_element(x->type, x->data, 0).raw[0])
            return false;
    return count > 0;
}

static tn_dims first_index(tn_lowering *op, tn_dims index) {
    for (int k = 0; k < index.rank; k++) index.at[k] = size(op, 0);
    return index;
}

tn_expr *tn_parameter_element(tn_lowering *op, tn_value *parameter, tn_dims shape, int64_t axis,
                              int64_t block) {
    if (!parameter || has_one_element(parameter)) return tn_lone_parameter(op, parameter);
    if (block < 0) fail(op, "%s's block_size is %lld", op->node->type, (long long)block);
    int along = checked_axis(op, axis, shape.rank);
    tn_dims wanted = TN_DIMS(shape.at[along]), index = TN_DIMS(tn_axes(shape).at[along]);
    if (block) {
        wanted = tn_dims_set(shape, along, tn_ceil_quotient(shape.at[along], size(op, block)));
        index = tn_dims_set(tn_axes(shape), along, tn_quotient(index.at[0], size(op, block)));
    }
    bool fits = parameter->shape.rank == wanted.rank;
    for (int k = 0; fits && k < wanted.rank; k++)
        fits = tn_require(tn_equal(parameter->shape.at[k], wanted.at[k]));
    if (!fits)
        fail(op,
             "%s's scale or zero point has shape %s; along axis %d of %s%s it needs shape %s, or "
             "one element",
             op->node->type, shape_text(parameter), along, tn_shape_text(op->ir, shape),
             block ? tn_format(op->ir->arena, " in blocks of %lld", (long long)block) : "",
             tn_shape_text(op->ir, wanted));
    return tn_cast(tn_load(parameter, is_uniform(parameter) ? first_index(op, index) : index),
                   TN_FLOAT32);
}

static tn_quantizer read_quantizer(tn_lowering *op, tn_value *scale, tn_value *zero,
                                   tn_dims shape) {
    int64_t axis = integer_attribute(op, "axis", 1), block = integer_attribute(op, "block_size", 0);
    return (tn_quantizer){tn_parameter_element(op, scale, shape, axis, block),
                          tn_parameter_element(op, zero, shape, axis, block)};
}

// ---- The arithmetic ----

// The limits are whole, so clamping first changes no result. It leaves a small number to round.
tn_expr *tn_nearest_code(tn_expr *steps, tn_expr *zero, tn_type type, bool saturate) {
    zero = tn_cast(zero, steps->type);
    if (tn_is_float(type)) return tn_narrow(tn_add(steps, zero), type, saturate);
    tn_expr *low = tn_like(steps, (double)tn_integer_min(type));
    tn_expr *high = tn_like(steps, (double)tn_integer_max(type));
    if (zero->op != TN_CONSTANT)
        return tn_cast(tn_clamp(tn_add(tn_unary(TN_RINT, steps), zero), low, high), type);
    steps = tn_clamp(steps, tn_subtract(low, zero), tn_subtract(high, zero));
    return tn_cast(tn_add(tn_unary(TN_RINT, steps), zero), type);
}

tn_expr *tn_dequantized(tn_expr *code, tn_quantizer by, tn_type type) {
    return tn_narrow(tn_multiply(tn_subtract(tn_cast(code, TN_FLOAT32), by.zero), by.scale), type,
                     false);
}

void tn_requantize(tn_lowering *op, tn_dims shape, tn_expr *sum, tn_expr *scale, int position) {
    tn_value *zero = optional_input(op, position + 1);
    tn_type type = zero ? zero->type : input(op, 0)->type;
    tn_expr *step = tn_lone_parameter(op, tn_scale_input(op, position, TN_NONZERO_SCALE));
    tn_expr *steps =
        tn_is(scale, 1) ? tn_divide(sum, step) : tn_multiply(sum, tn_divide(scale, step));
    output(op, 0,
           tn_map(type, shape, tn_nearest_code(steps, tn_lone_parameter(op, zero), type, true)));
}

void tn_output_with_bias(tn_lowering *op, tn_type type, tn_dims shape, tn_expr *y, int bias) {
    if (optional_input(op, bias))
        y = tn_add(y, tn_cast(load_stretched(op, input(op, bias), shape), y->type));
    output(op, 0, tn_map(type, shape, y));
}

// ---- The standard's operators ----

static void check_code_type(tn_lowering *op, tn_type type, int most_integer_bits) {
    int bits = tn_type_bits(type);
    if (tn_is_integer(type) ? bits > most_integer_bits : !tn_is_float(type) || bits > 8)
        fail(op, "%s does not take %s as a quantised type", op->node->type, tn_type_name(type));
}

bool tn_is_real_type(tn_type type) {
    return tn_is_float(type) && tn_type_bits(type) >= 16;
}

tn_expr *tn_stored_element(tn_lowering *op, tn_value *x) {
    if (!tn_is_real_type(x->type) && x->type != TN_INT32)
        fail(op, "%s cannot quantise %s", op->node->type, tn_type_name(x->type));
    return tn_narrow(element(x), x->type, false);
}

static void lower_quantize(tn_lowering *op) {
    tn_value *x = input(op, 0), *scale = tn_scale_input(op, 1, TN_NONZERO_SCALE);
    tn_type type =
        type_attribute(op, "output_dtype", optional_input(op, 2) ? input(op, 2)->type : TN_UINT8);
    check_code_type(op, type, 16);
    tn_quantizer by = read_quantizer(op, scale, tn_zero_point_input(op, 2, type), x->shape);
    tn_type precision =
        type_attribute(op, "precision", tn_is_real_type(scale->type) ? scale->type : TN_FLOAT32);
    if (!tn_is_real_type(precision))
        fail(op, "%s cannot divide in %s", op->node->type, tn_type_name(precision));
    tn_expr *steps = tn_divide(tn_narrow(tn_stored_element(op, x), precision, false),
                               tn_narrow(by.scale, precision, false));
    tn_expr *code = tn_nearest_code(tn_narrow(steps, precision, false), by.zero, type,
                                    integer_attribute(op, "saturate", 1));
    output(op, 0, tn_map(type, x->shape, code));
}

tn_type tn_dequantized_type(tn_lowering *op, tn_type scale) {
    tn_type type = type_attribute(op, "output_dtype", tn_is_real_type(scale) ? scale : TN_FLOAT32);
    if (!tn_is_real_type(type)) fail(op, "%s cannot give %s", op->node->type, tn_type_name(type));
    return type;
}

static void lower_dequantize(tn_lowering *op) {
    tn_value *x = input(op, 0), *scale = tn_scale_input(op, 1, TN_NUMBER_SCALE);
    check_code_type(op, x->type, 32);
    tn_type type = tn_dequantized_type(op, scale->type);
    tn_quantizer by = read_quantizer(op, scale, tn_zero_point_input(op, 2, x->type), x->shape);
    output(op, 0, tn_map(type, x->shape, tn_dequantized(element(x), by, type)));
}

tn_dynamic_codes tn_quantize_dynamically(tn_value *x) {
    tn_expr *zero = tn_number(x->ir, TN_FLOAT32, 0), *top = tn_like(zero, 255);
    tn_expr *ends[2];
    for (int i = 0; i < 2; i++) {
        tn_op combine = i ? TN_MAX : TN_MIN;
        tn_value *end = tn_reduce_axes(x, combine, axis_range(0, x->shape.rank));
        ends[i] = tn_binary(combine, tn_cast(tn_load_scalar(end), TN_FLOAT32), zero);
    }
    tn_expr *step = tn_select(tn_equal(ends[0], ends[1]), tn_like(zero, 1),
                              tn_divide(tn_subtract(ends[1], ends[0]), top));
    tn_expr *shift =
        tn_nearest_code(tn_unary(TN_NEGATE, tn_divide(ends[0], step)), zero, TN_UINT8, true);
    // As one value, the two take one step. The zero point is its float's low byte, which a
    // product's epilogue reads with no conversion.
    tn_dims scalar = {0}, two = TN_DIMS(tn_size(x->ir, 2));
    tn_expr *is_first = tn_less(tn_axes(two).at[0], tn_size(x->ir, 1));
    shift = tn_cast(tn_cast(shift, TN_UINT8), TN_UINT32);
    shift = tn_decode(tn_or(shift, tn_encode(tn_like(step, 1), TN_FLOAT32)), TN_FLOAT32);
    tn_value *both = tn_map(TN_FLOAT32, two, tn_select(is_first, step, shift));
    both = tn_pinned_copy(both, TN_FLOAT32);
    both->quantizes = true;
    step = tn_load(both, TN_DIMS(tn_size(x->ir, 0)));
    tn_value *scale = tn_map(TN_FLOAT32, scalar, step);
    tn_expr *bits = tn_encode(tn_load(both, TN_DIMS(tn_size(x->ir, 1))), TN_FLOAT32);
    tn_value *offset = tn_map(TN_UINT8, scalar, tn_cast(bits, TN_UINT8));
    tn_expr *code = tn_nearest_code(tn_divide(tn_cast(element(x), TN_FLOAT32), step),
                                    element(offset), TN_UINT8, true);
    return (tn_dynamic_codes){tn_map(TN_UINT8, x->shape, code), scale, offset};
}

static void lower_dynamic_quantize(tn_lowering *op) {
    tn_value *x = input(op, 0);
    if (!tn_is_real_type(x->type))
        fail(op, "%s cannot quantise %s", op->node->type, tn_type_name(x->type));
    tn_dynamic_codes made = tn_quantize_dynamically(x);
    output(op, 0, made.codes);
    output(op, 1, made.scale);
    output(op, 2, made.zero);
}

const tn_operator tn_quantization_operators[] = {
    {"DequantizeLinear", lower_dequantize, 0},
    {"DequantizePacked", tn_lower_dequantize_packed, 0},
    {"DynamicQuantizeLinear", lower_dynamic_quantize, 0},
    {"QuantizeLinear", lower_quantize, 0},
    {"com.microsoft/DequantizeLinear", lower_dequantize, 0},
    {"com.microsoft/QuantizeLinear", lower_quantize, 0},
    {0},
};
