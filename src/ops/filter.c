// The tables of signal processing: tapering windows and the mel filter bank, made in float64.
#include <math.h>

#include "ops/lowering.h"

static tn_expr *real_input(tn_lowering *op, int position) {
    return tn_cast(tn_load_scalar(input(op, position)), TN_FLOAT64);
}

static tn_dim size_input(tn_lowering *op, int position) {
    tn_dim given = size_from(tn_load_scalar(input(op, position)));
    return checked_shape(op, &given, 1).at[0];
}

static void output_table(tn_lowering *op, tn_dims shape, tn_expr *entry) {
    tn_type type = type_attribute(op, "output_datatype", TN_FLOAT32);
    output(op, 0, tn_map(type, shape, tn_cast(entry, type)));
}

// a - b cos(phase) + c cos(2 phase).
static void cosine_window(tn_lowering *op, double a, double b, double c) {
    tn_dim length = size_input(op, 0);
    tn_dim period = tn_plus(length, integer_attribute(op, "periodic", 1) ? 0 : -1);
    tn_expr *n = tn_cast(tn_axis(0, length), TN_FLOAT64);
    tn_expr *phase = tn_divide(tn_multiply(n, tn_like(n, 2 * M_PI)), tn_cast(period, TN_FLOAT64));
    tn_expr *entry =
        tn_subtract(tn_like(n, a), tn_multiply(tn_unary(TN_COS, phase), tn_like(n, b)));
    if (c != 0)
        entry = tn_add(entry, tn_multiply(tn_unary(TN_COS, tn_add(phase, phase)), tn_like(n, c)));
    output_table(op, TN_DIMS(length), entry);
}

static void lower_hann_window(tn_lowering *op) {
    cosine_window(op, 0.5, 0.5, 0);
}

static void lower_hamming_window(tn_lowering *op) {
    bool old = op->opset < 29;
    cosine_window(op, float_attribute(op, "alpha", old ? 25.0 / 46 : 0.54),
                  float_attribute(op, "beta", old ? 21.0 / 46 : 0.46), 0);
}

static void lower_blackman_window(tn_lowering *op) {
    cosine_window(op, 0.42, 0.5, 0.08);
}

// The frequency bin of one of `count` points that are evenly spaced in mels. Only their spacing
// matters, so the scale's constant factor is left out.
static tn_expr *mel_point(tn_lowering *op, tn_dim point, tn_dim count) {
    tn_expr *knee = tn_number(op->ir, TN_FLOAT64, 700);
    tn_expr *low = tn_unary(TN_LOG1P, tn_divide(real_input(op, 3), knee));
    tn_expr *high = tn_unary(TN_LOG1P, tn_divide(real_input(op, 4), knee));
    tn_expr *step = tn_divide(tn_subtract(high, low), tn_cast(count, TN_FLOAT64));
    tn_expr *mel = tn_add(low, tn_multiply(tn_cast(point, TN_FLOAT64), step));
    tn_expr *hertz = tn_multiply(tn_unary(TN_EXPM1, mel), knee);
    tn_expr *length = tn_add(real_input(op, 1), tn_like(knee, 1));
    return tn_unary(TN_FLOOR, tn_divide(tn_multiply(length, hertz), real_input(op, 2)));
}

// Each column is a triangle, which rises from one point to 1 at the next and falls to the third.
static void lower_mel_weight_matrix(tn_lowering *op) {
    tn_dim bands = size_input(op, 0), count = tn_plus(bands, 2);
    tn_value *points = tn_map(TN_FLOAT64, TN_DIMS(count), mel_point(op, tn_axis(0, count), count));
    tn_dims shape = TN_DIMS(tn_plus(tn_quotient(size_input(op, 1), size(op, 2)), 1), bands);
    tn_dims at = tn_axes(shape);
    tn_expr *bin = tn_cast(at.at[0], TN_FLOAT64), *left = tn_load(points, TN_DIMS(at.at[1]));
    tn_expr *peak = tn_load(points, TN_DIMS(tn_plus(at.at[1], 1)));
    tn_expr *right = tn_load(points, TN_DIMS(tn_plus(at.at[1], 2)));
    tn_expr *foot = tn_select(tn_less(bin, peak), left, right);
    tn_expr *slope = tn_divide(tn_subtract(bin, foot), tn_subtract(peak, foot));
    tn_expr *side =
        tn_select(tn_and(tn_less(left, bin), tn_less(bin, right)), slope, tn_like(bin, 0));
    output_table(op, shape, tn_select(tn_equal(bin, peak), tn_like(bin, 1), side));
}

const tn_operator tn_filter_operators[] = {
    {"BlackmanWindow", lower_blackman_window, 0},
    {"HammingWindow", lower_hamming_window, 0},
    {"HannWindow", lower_hann_window, 0},
    {"MelWeightMatrix", lower_mel_weight_matrix, 0},
    {0},
};
