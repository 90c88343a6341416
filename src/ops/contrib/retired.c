// The experimental operators that the standard dropped at opset 10, and that old models still hold.
#include "ops/restated.h"

static tn_value *any_float(tn_lowering *op) {
    return float_input(op, 0, 0, TN_MAX_RANK);
}

static tn_value *times(tn_value *x, double factor) {
    return tn_map(x->type, x->shape, tn_multiply(element(x), tn_like(element(x), factor)));
}

static void lower_scale(tn_lowering *op) {
    output(op, 0, times(any_float(op), float_attribute(op, "scale", 1)));
}

static void lower_affine(tn_lowering *op) {
    tn_value *x = any_float(op);
    tn_expr *y = element(times(x, float_attribute(op, "alpha", 1)));
    output(op, 0, tn_map(x->type, x->shape, tn_add(y, tn_like(y, float_attribute(op, "beta", 0)))));
}

// alpha * curve(beta * x). Neither has a default.
static void scale_curve(tn_lowering *op, const char *curve) {
    double alpha = required_attribute(op, "alpha", TN_ATTRIBUTE_FLOAT)->floats[0];
    double beta = required_attribute(op, "beta", TN_ATTRIBUTE_FLOAT)->floats[0];
    tn_value *x = any_float(op), *inner = times(tn_convert_value(x, tn_wide_type(x->type)), beta);
    output(op, 0, tn_convert_value(times(lowered(restate(op, curve, inner)), alpha), x->type));
}

static void lower_parametric_softplus(tn_lowering *op) {
    scale_curve(op, "Softplus");
}

static void lower_scaled_tanh(tn_lowering *op) {
    scale_curve(op, "Tanh");
}

static void lower_image_scaler(tn_lowering *op) {
    tn_value *x = float_input(op, 0, 4, 4);
    tn_expr *y = element(times(x, float_attribute(op, "scale", 1)));
    const tn_onnx_attribute *given =
        attribute(op, "bias") ? required_attribute(op, "bias", TN_ATTRIBUTE_FLOATS) : NULL;
    if (given && given->count) {
        tn_demand(tn_equal(x->shape.at[1], size(op, given->count)),
                  "ImageScaler has %d biases for the channels of %s", given->count, shape_text(x));
        const int64_t shape[] = {given->count, 1, 1};
        tn_value *bias = tn_new_constant(op->ir, TN_FLOAT32, 3, shape, given->floats, false);
        y = tn_add(y, tn_cast(load_stretched(op, bias, x->shape), y->type));
    }
    output(op, 0, tn_map(x->type, x->shape, y));
}

static tn_dim pixels(tn_lowering *op, const char *name, int count, int which) {
    int64_t value = counted_attribute(op, name, count, 0)[which];
    if (value < 0 || value > INT32_MAX)
        fail(op, "Crop's %s holds %lld; each must be from 0 to 2^31 - 1", name, (long long)value);
    return size(op, value);
}

// The border is left, top, right, bottom. `scale` is the height and the width of what is kept.
static void lower_crop(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 4, 4), *y = x;
    bool sized = integers_attribute(op, "scale").count > 0;
    for (int k = 0; k < 2; k++) {
        tn_dim start = pixels(op, "border", 4, 1 - k);
        tn_dim rest = tn_subtract(x->shape.at[2 + k], start);
        tn_dim length =
            sized ? pixels(op, "scale", 2, k) : tn_subtract(rest, pixels(op, "border", 4, 3 - k));
        tn_demand(tn_inside(length, tn_plus(rest, 1)),
                  "Crop cannot keep %s pixels from pixel %s in dimension %d of %s",
                  tn_dim_text(length), tn_dim_text(start), 2 + k, shape_text(x));
        y = tn_slice(y, 2 + k, start, checked_shape(op, &length, 1).at[0]);
    }
    output(op, 0, y);
}

static void lower_dynamic_slice(tn_lowering *op) {
    lowered(restate(op, "Slice", input(op, 0), input(op, 1), input(op, 2), optional_input(op, 3)));
}

const tn_operator tn_retired_operators[] = {
    {"Affine", lower_affine, 0},
    {"Crop", lower_crop, 0},
    {"DynamicSlice", lower_dynamic_slice, 0},
    {"ImageScaler", lower_image_scaler, 0},
    {"ParametricSoftplus", lower_parametric_softplus, 0},
    {"Scale", lower_scale, 0},
    {"ScaledTanh", lower_scaled_tanh, 0},
    {0},
};
