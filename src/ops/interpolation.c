#include "ops/interpolation.h"

tn_type tn_weight_type(tn_type type) {
    if (tn_is_float(type)) return tn_wide_type(type);
    return tn_type_bits(type) <= 16 ? TN_FLOAT32 : TN_FLOAT64;
}

// The second clamp shows the range, and holds whatever NaN became.
tn_dim tn_whole_index(tn_expr *x) {
    const double far = 1 << 29;
    x = tn_cast(tn_clamp(x, tn_like(x, -far), tn_like(x, far)), TN_INT32);
    return tn_cast(tn_clamp(x, tn_like(x, -far), tn_like(x, far)), TN_INDEX);
}

static tn_expr *cubic(tn_expr *x, const double coefficients[4]) {
    tn_expr *sum = tn_like(x, coefficients[0]);
    for (int i = 1; i < 4; i++) sum = tn_add(tn_multiply(sum, x), tn_like(x, coefficients[i]));
    return sum;
}

tn_expr *tn_cubic_near(tn_expr *distance, double a) {
    return cubic(distance, (double[]){a + 2, -(a + 3), 0, 1});
}

tn_expr *tn_cubic_far(tn_expr *distance, double a) {
    return cubic(distance, (double[]){a, -5 * a, 8 * a, -4 * a});
}

tn_taps tn_linear_taps(int dimension, tn_expr *position) {
    tn_dim tap = tn_fresh_axis(tn_size(position->ir, 2));
    tn_expr *below = tn_unary(TN_FLOOR, position), *fraction = tn_subtract(position, below);
    tn_expr *weight = tn_select(tn_equal(tap, tn_like(tap, 0)),
                                tn_subtract(tn_like(fraction, 1), fraction), fraction);
    return (tn_taps){dimension, tap, tn_add(tn_whole_index(below), tap), weight, NULL};
}

tn_taps tn_pad_with_zeros(tn_taps taps, tn_dim extent) {
    taps.used = tn_inside(taps.index, extent);
    taps.index = tn_clamp(taps.index, tn_like(extent, 0), tn_plus(extent, -1));
    return taps;
}

// A few taps are written out, as long as the sample stays within `budget` loads.
static tn_expr *combine_taps(tn_op combine, tn_dim tap, tn_expr *body, int64_t *budget) {
    int64_t count;
    if (tap->op != TN_AXIS || !tn_known(tap->args[0], &count) || count < 1 || count > *budget)
        return tn_reduce(combine, tap, body);
    *budget /= count;
    tn_expr *total = tn_replace_axis(body, tap, tn_like(tap, 0));
    for (int64_t i = 1; i < count; i++)
        total = tn_binary(combine, total, tn_replace_axis(body, tap, tn_size(tap->ir, i)));
    return total;
}

tn_expr *tn_interpolate(tn_value *x, tn_dims index, const tn_taps *taps, int count, tn_op combine) {
    for (int i = 0; i < count; i++) index.at[taps[i].dimension] = taps[i].index;
    tn_expr *sample = tn_load(x, index);
    int64_t budget = 16;
    for (int i = count - 1; i >= 0; i--) {
        if (taps[i].used) sample = tn_select(taps[i].used, sample, tn_like(sample, 0));
        if (!taps[i].weight) continue;
        sample = tn_multiply(tn_cast(sample, taps[i].weight->type), taps[i].weight);
        sample = combine_taps(combine, taps[i].tap, sample, &budget);
    }
    return sample;
}

tn_value *tn_stored_along(tn_value *x, int axis, tn_arrangement arrangement) {
    enum { WORTH_VECTORS = 16 };
    int last = x->shape.rank - 1;
    if (tn_hint(x->shape.at[axis]) < WORTH_VECTORS) return x;
    tn_value *copy = tn_pinned_copy(tn_move_axis(x, axis, last), x->type);
    copy->arrangement = arrangement;
    return tn_move_axis(copy, last, axis);
}
