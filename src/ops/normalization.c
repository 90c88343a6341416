// Normalisations. Their statistics are taken in at least float32, and the variance about the mean.
#include <math.h>

#include "ops/lowering.h"

typedef struct statistics {
    tn_value *mean, *variance;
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
    return (statistics){mean, variance, scale,
                        tn_multiply(centred, tn_load_broadcast(scale, x->shape))};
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

// The output has the scale's type.
static void lower_rms_normalization(tn_lowering *op) {
    tn_value *x = input(op, 0), *gain = input(op, 1);
    uint64_t mask = axis_range(axis_attribute(op, -1, x->shape.rank), x->shape.rank);
    tn_value *power =
        tn_mean(tn_map(tn_wide_type(x->type), x->shape, tn_lp_power(element(x), 2)), mask);
    tn_value *scale = tn_map(power->type, power->shape, inverse_deviation(op, element(power)));
    tn_expr *y = tn_cast(tn_multiply(element(x), tn_load_broadcast(scale, x->shape)), gain->type);
    output(op, 0, tn_map(gain->type, x->shape, tn_multiply(y, load_stretched(op, gain, x->shape))));
}

// An input with an entry for each place in `shape`, as a value of that shape. Its type is wide
// enough for x.
static tn_value *parameter(tn_lowering *op, int position, tn_value *x, tn_dims shape) {
    tn_value *given = input(op, position);
    tn_demand(tn_equal(tn_volume(op->ir, given->shape), tn_volume(op->ir, shape)),
              "%s's input %d has shape %s, and needs %s entries for %s", op->node->type, position,
              shape_text(given), tn_dim_text(tn_volume(op->ir, shape)), shape_text(x));
    return tn_convert_value(tn_reshape(given, shape), tn_wide_type(x->type));
}

// The shape that is 1 wherever `mask` has a bit.
static tn_dims collapsed(tn_lowering *op, tn_dims shape, uint64_t mask) {
    for (int k = 0; k < shape.rank; k++)
        if (mask >> k & 1) shape.at[k] = size(op, 1);
    return shape;
}

// Normalises x over `mask`, then applies inputs 1 and 2, which vary along the axes in `varying`.
static tn_value *normalize_and_adjust(tn_lowering *op, tn_value *x, uint64_t mask,
                                      uint64_t varying) {
    tn_dims shape = collapsed(op, x->shape, ~varying);
    tn_expr *gain = tn_load_broadcast(parameter(op, 1, input(op, 0), shape), x->shape);
    tn_expr *shift = tn_load_broadcast(parameter(op, 2, input(op, 0), shape), x->shape);
    return tn_map(x->type, x->shape,
                  tn_add(tn_multiply(normalize(op, x, mask).normalized, gain), shift));
}

static void lower_instance_normalization(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, TN_MAX_RANK);
    output(op, 0, normalize_and_adjust(op, x, axis_range(2, x->shape.rank), TN_AXIS_BIT(1)));
}

// Before opset 21, the gain and the shift have an entry for each group, not each channel.
static void lower_group_normalization(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, TN_MAX_RANK);
    int64_t count = required_attribute(op, "num_groups", TN_ATTRIBUTE_INT)->integers[0];
    tn_dim groups = size(op, count), channels = x->shape.at[1];
    if (count < 1 || !tn_require(tn_equal(tn_remainder(channels, groups), size(op, 0))))
        fail(op, "GroupNormalization cannot split the channels of %s into %lld groups",
             shape_text(x), (long long)count);
    tn_dims shape =
        tn_dims_insert(tn_dims_set(x->shape, 1, tn_quotient(channels, groups)), 1, groups);
    tn_value *y = normalize_and_adjust(op, tn_reshape(x, shape), axis_range(2, shape.rank),
                                       axis_range(1, op->opset < 21 ? 2 : 3));
    output(op, 0, tn_reshape(y, x->shape));
}

// Outputs a statistic in the shape and type of the input that holds its running value.
static void output_like(tn_lowering *op, int position, tn_value *statistic, tn_value *like) {
    if (wants_output(op, position))
        output(op, position, tn_reshape(tn_convert_value(statistic, like->type), like->shape));
}

static void output_statistic(tn_lowering *op, int number, tn_value *x, tn_value *batch) {
    tn_expr *old = element(parameter(op, 3 + number, x, batch->shape));
    double momentum = float_attribute(op, "momentum", 0.9);
    tn_expr *running = tn_add(tn_multiply(old, tn_like(old, momentum)),
                              tn_multiply(element(batch), tn_like(old, 1 - momentum)));
    output_like(op, 1 + number, tn_map(batch->type, batch->shape, running), input(op, 3 + number));
    output_like(op, 3 + number, batch, input(op, 3 + number));
}

// As one gain and one shift for each channel, which a convolution before it can take in. Before
// opset 14, it is training if it has further outputs.
static void lower_batch_normalization(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 1, TN_MAX_RANK);
    uint64_t mask = TN_AXIS_BIT(0);
    if (x->shape.rank > 2 && integer_attribute(op, "spatial", 1))
        mask |= axis_range(2, x->shape.rank);
    tn_dims shape = collapsed(op, x->shape, mask);
    statistics s = {.mean = parameter(op, 3, x, shape), .variance = parameter(op, 4, x, shape)};
    if (integer_attribute(op, "training_mode", op->opset < 14 && wants_output(op, 1))) {
        s = normalize(op, x, mask);
        output_statistic(op, 0, x, s.mean);
        output_statistic(op, 1, x, s.variance);
    }
    tn_value *gain = tn_map(s.mean->type, shape,
                            tn_multiply(element(parameter(op, 1, x, shape)),
                                        inverse_deviation(op, element(s.variance))));
    tn_value *shift = tn_map(gain->type, shape,
                             tn_subtract(element(parameter(op, 2, x, shape)),
                                         tn_multiply(element(s.mean), element(gain))));
    tn_expr *scaled = tn_multiply(element(x), tn_load_broadcast(gain, x->shape));
    output(op, 0, tn_map(x->type, x->shape, tn_add(scaled, tn_load_broadcast(shift, x->shape))));
}

// Here epsilon is added to the deviation. Before opset 9, two flags stood in place of the axes.
static void lower_mean_variance_normalization(tn_lowering *op) {
    tn_value *x = input(op, 0);
    tn_integers axes = integers_attribute(op, "axes");
    if (integer_attribute(op, "across_channels", 0)) axes.count = 0;
    if (axes.count < 0)
        axes = (tn_integers){3, TN_COPY(op->ir->arena, int64_t, ((int64_t[]){0, 2, 3}), 3)};
    statistics s = normalize(
        op, x, axes.count ? axis_mask(op, axes, x->shape.rank) : axis_range(0, x->shape.rank));
    tn_expr *deviation = tn_unary(TN_SQRT, tn_load_broadcast(s.variance, x->shape));
    deviation = tn_add(deviation, tn_like(deviation, float_attribute(op, "epsilon", 1e-9)));
    tn_expr *centred = tn_subtract(element(x), tn_load_broadcast(s.mean, x->shape));
    if (integer_attribute(op, "normalize_variance", 1)) centred = tn_divide(centred, deviation);
    output(op, 0, tn_map(x->type, x->shape, centred));
}

// A row is first divided by its greatest magnitude, so that no power overflows or vanishes. A row
// of zeros stays zero.
static void lower_lp_normalization(tn_lowering *op) {
    tn_value *x = input(op, 0);
    uint64_t mask = TN_AXIS_BIT(axis_attribute(op, -1, x->shape.rank));
    double p = (double)integer_attribute(op, "p", 2);
    if (p < 1) fail(op, "LpNormalization's p is %g, and must be positive", p);
    tn_type wide = tn_wide_type(x->type);
    tn_value *peaks =
        tn_reduce_axes(tn_map(wide, x->shape, tn_lp_power(element(x), 1)), TN_MAX, mask);
    tn_expr *peak = tn_load_broadcast(peaks, x->shape), *zero = tn_like(peak, 0);
    tn_expr *scaled =
        tn_select(tn_less(peak, tn_like(peak, INFINITY)), tn_divide(element(x), peak), element(x));
    tn_value *sum = tn_reduce_axes(tn_map(wide, x->shape, tn_lp_power(scaled, p)), TN_ADD, mask);
    tn_expr *y = tn_divide(scaled, tn_lp_root(tn_load_broadcast(sum, x->shape), p));
    output(op, 0, tn_map(x->type, x->shape, tn_select(tn_equal(peak, zero), zero, y)));
}

static void lower_lrn(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, TN_MAX_RANK);
    int64_t width = required_attribute(op, "size", TN_ATTRIBUTE_INT)->integers[0];
    if (width < 1) fail(op, "LRN's size is %lld", (long long)width);
    tn_dim tap = tn_fresh_axis(size(op, width));
    tn_dims index = tn_axes(x->shape);
    index.at[1] = tn_plus(tn_add(index.at[1], tap), -((width - 1) / 2));
    tn_expr *neighbour = tn_load_padded(x, index, tn_number(op->ir, x->type, 0));
    tn_expr *sum = tn_reduce(TN_ADD, tap, tn_lp_power(neighbour, 2));
    sum = tn_multiply(sum, tn_like(sum, float_attribute(op, "alpha", 1e-4) / (double)width));
    sum = tn_add(sum, tn_like(sum, float_attribute(op, "bias", 1)));
    tn_expr *divisor = tn_binary(TN_POWER, sum, tn_like(sum, float_attribute(op, "beta", 0.75)));
    output(op, 0, tn_map(x->type, x->shape, tn_divide(element(x), divisor)));
}

const tn_operator tn_normalization_operators[] = {
    {"BatchNormalization", lower_batch_normalization, 0},
    {"GroupNormalization", lower_group_normalization, 0},
    {"InstanceNormalization", lower_instance_normalization, 0},
    {"LRN", lower_lrn, 0},
    {"LayerNormalization", lower_layer_normalization, 0},
    {"LpNormalization", lower_lp_normalization, 0},
    {"MeanVarianceNormalization", lower_mean_variance_normalization, 0},
    {"RMSNormalization", lower_rms_normalization, 0},
    {0},
};
