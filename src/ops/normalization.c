// Normalisations. Their statistics are taken in at least float32, and the variance about the mean.
#include "ops/lowering.h"

typedef struct statistics {
    tn_value *mean;
    tn_value *scale; // 1 / sqrt(variance + epsilon)
    tn_expr *normalized;
} statistics;

static tn_expr *inverse_deviation(tn_lowering *op, tn_expr *variance) {
    tn_expr *padded = tn_add(variance, tn_like(variance, float_attribute(op, "epsilon", 1e-5)));
    return tn_divide(tn_like(variance, 1), tn_unary(TN_SQRT, padded));
}

static statistics normalize(tn_lowering *op, tn_value *x, uint64_t mask) {
    tn_value *mean = tn_mean(x, mask);
    tn_expr *centred = tn_subtract(element(x), tn_load_broadcast(mean, x->shape));
    tn_value *variance = tn_mean(tn_map(mean->type, x->shape, tn_multiply(centred, centred)), mask);
    tn_value *scale = tn_map(mean->type, mean->shape, inverse_deviation(op, element(variance)));
    return (statistics){mean, scale, tn_multiply(centred, tn_load_broadcast(scale, x->shape))};
}

static void lower_layer_normalization(tn_lowering *op) {
    tn_value *x = input(op, 0);
    statistics s =
        normalize(op, x, axis_range(axis_attribute(op, -1, x->shape.rank), x->shape.rank));
    tn_expr *y = tn_multiply(s.normalized, load_stretched(op, input(op, 1), x->shape));
    if (optional_input(op, 2)) y = tn_add(y, load_stretched(op, input(op, 2), x->shape));
    output(op, 0, tn_map(x->type, x->shape, y));
    tn_type stash = type_attribute(op, "stash_type", TN_FLOAT32);
    if (wants_output(op, 1)) output(op, 1, tn_convert_value(s.mean, stash));
    if (wants_output(op, 2)) output(op, 2, tn_convert_value(s.scale, stash));
}

// An input with an entry for each of x's channels, for a map over the channels.
static tn_expr *per_channel(tn_lowering *op, int position, tn_value *x) {
    tn_value *parameter = input_of_rank(op, position, 1, 1);
    require_equal(op, parameter, 0, x, 1);
    return tn_cast(tn_load(parameter, TN_DIMS(tn_axis(0, x->shape.at[1]))), x->type);
}

// As one gain and one shift for each channel, which a convolution before it can take in.
static void lower_batch_normalization(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, TN_MAX_RANK);
    if (integer_attribute(op, "training_mode", 0))
        fail(op, "BatchNormalization is in training mode\nexport the model in eval mode");
    tn_dims channels = TN_DIMS(x->shape.at[1]), channel = TN_DIMS(tn_axes(x->shape).at[1]);
    tn_value *gain =
        tn_map(tn_wide_type(x->type), channels,
               tn_multiply(per_channel(op, 1, x), inverse_deviation(op, per_channel(op, 4, x))));
    tn_value *shift = tn_map(
        gain->type, channels,
        tn_subtract(per_channel(op, 2, x), tn_multiply(per_channel(op, 3, x), element(gain))));
    output(
        op, 0,
        tn_map(x->type, x->shape,
               tn_add(tn_multiply(element(x), tn_load(gain, channel)), tn_load(shift, channel))));
}

const tn_operator tn_normalization_operators[] = {
    {"BatchNormalization", lower_batch_normalization, 0},
    {"LayerNormalization", lower_layer_normalization, 0},
    {0},
};
