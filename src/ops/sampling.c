// Operators that sample an image at positions held in another tensor.
#include "ops/interpolation.h"

static void require_elements(tn_lowering *op, tn_value *x, tn_dims shape) {
    tn_dim zero = size(op, 0), image = tn_span(op->ir, x->shape, 2, x->shape.rank);
    tn_demand(tn_or(tn_less(zero, tn_multiply(x->shape.at[0], image)),
                    tn_equal(tn_volume(op->ir, shape), zero)),
              "%s samples an input of shape %s, which is empty", op->node->type, shape_text(x));
}

static void output_samples(tn_lowering *op, tn_dims shape, tn_expr *sample) {
    tn_value *samples = tn_map(input(op, 0)->type, shape, sample);
    output(op, 0, tn_stored_along(samples, 1, TN_ARRANGED_RESULT));
}

// ---- Grids ----

typedef enum grid_mode { LINEAR, NEAREST, CUBIC } grid_mode;
typedef enum grid_padding { ZEROS, BORDER, REFLECTION } grid_padding;

// From -1 to 1 are the centres of the end pixels if `aligned`, and else their outer edges.
static tn_expr *to_pixels(tn_expr *unit, tn_dim extent, bool aligned) {
    tn_expr *one = tn_like(unit, 1), *half = tn_like(unit, 0.5), *shifted = tn_add(unit, one);
    if (aligned)
        return tn_multiply(tn_multiply(shifted, half), tn_cast(tn_plus(extent, -1), unit->type));
    return tn_multiply(tn_subtract(tn_multiply(shifted, tn_cast(extent, unit->type)), one), half);
}

static tn_taps cubic_taps(int dimension, tn_expr *position) {
    tn_dim tap = tn_fresh_axis(tn_size(position->ir, 4));
    tn_expr *below = tn_unary(TN_FLOOR, position), *fraction = tn_subtract(position, below);
    tn_expr *distance =
        tn_unary(TN_ABS, tn_subtract(fraction, tn_cast(tn_plus(tap, -1), position->type)));
    tn_expr *weight = tn_select(tn_inside(tn_plus(tap, -1), tn_like(tap, 2)),
                                tn_cubic_near(distance, -0.75), tn_cubic_far(distance, -0.75));
    return (tn_taps){dimension, tap, tn_add(tn_whole_index(below), tn_plus(tap, -1)), weight, NULL};
}

static tn_taps grid_taps(grid_mode mode, int dimension, tn_expr *position) {
    if (mode == LINEAR) return tn_linear_taps(dimension, position);
    if (mode == CUBIC) return cubic_taps(dimension, position);
    return (tn_taps){.dimension = dimension, .index = tn_whole_index(tn_unary(TN_RINT, position))};
}

static tn_taps confine(tn_taps taps, grid_padding padding, tn_dim extent, bool aligned) {
    if (padding == ZEROS) return tn_pad_with_zeros(taps, extent);
    if (padding == REFLECTION) {
        tn_dim period = tn_max(tn_times(tn_plus(extent, -aligned), 2), tn_like(extent, 1));
        tn_dim phase = tn_remainder(taps.index, period);
        taps.index = tn_min(phase, tn_subtract(tn_plus(period, aligned - 1), phase));
    }
    taps.index = tn_clamp(taps.index, tn_like(extent, 0), tn_plus(extent, -1));
    return taps;
}

static void lower_grid_sample(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 3, TN_MAX_RANK);
    int rank = x->shape.rank;
    tn_value *grid = input_of_rank(op, 1, rank, rank);
    require_equal(op, x, 0, grid, 0);
    tn_demand(tn_equal(grid->shape.at[rank - 1], size(op, rank - 2)),
              "GridSample's grid %s needs %d coordinates for each point", shape_text(grid),
              rank - 2);
    // The last three are the names before opset 20.
    const char *modes[] = {"linear", "nearest", "cubic", "bilinear", "nearest", "bicubic", NULL};
    grid_mode mode = (grid_mode)(choice_attribute(op, "mode", modes) % 3);
    grid_padding padding = (grid_padding)choice_attribute(
        op, "padding_mode", (const char *[]){"zeros", "border", "reflection", NULL});
    bool aligned = integer_attribute(op, "align_corners", 0);

    tn_dims shape =
        tn_dims_join(tn_dims_range(x->shape, 0, 2), tn_dims_range(grid->shape, 1, rank - 1));
    require_elements(op, x, shape);
    tn_dims at = tn_axes(shape), point = tn_dims_remove(at, 1);
    tn_taps taps[TN_MAX_RANK];
    for (int k = 2; k < rank; k++) {
        tn_expr *unit = tn_load(grid, tn_dims_append(point, size(op, rank - 1 - k)));
        if (tn_weight_type(x->type) == TN_FLOAT64 && mode != NEAREST)
            unit = tn_cast(unit, TN_FLOAT64);
        tn_expr *position = to_pixels(unit, x->shape.at[k], aligned);
        taps[k - 2] = confine(grid_taps(mode, k, position), padding, x->shape.at[k], aligned);
    }
    tn_expr *sample =
        tn_interpolate(tn_stored_along(x, 1, TN_ARRANGED_OPERAND), at, taps, rank - 2, TN_ADD);
    output_samples(op, shape, tn_cast(sample, x->type));
}

// The inverse of to_pixels. A single pixel is at 0.
static tn_expr *to_unit(tn_dim pixel, tn_dim extent, bool aligned, tn_type type) {
    tn_dim steps = tn_max(tn_plus(extent, -aligned), tn_like(extent, 1));
    tn_dim from_centre = tn_subtract(tn_plus(tn_times(pixel, 2), 1), extent);
    return tn_divide(tn_cast(from_centre, type), tn_cast(steps, type));
}

static void lower_affine_grid(tn_lowering *op) {
    tn_value *theta = input_of_rank(op, 0, 3, 3);
    int count;
    const tn_dim *sizes = tn_sizes_of(input(op, 1), &count);
    tn_dims image = checked_shape(op, sizes, count);
    int rank = count - 2;
    if (rank < 1 || !tn_require(tn_equal(theta->shape.at[0], image.at[0])) ||
        !tn_require(tn_equal(theta->shape.at[1], size(op, rank))) ||
        !tn_require(tn_equal(theta->shape.at[2], size(op, rank + 1))))
        fail(op, "AffineGrid's matrices %s do not go with the size %s", shape_text(theta),
             tn_shape_text(op->ir, image));
    tn_dims shape = tn_dims_append(
        tn_dims_insert(tn_dims_range(image, 2, count), 0, theta->shape.at[0]), size(op, rank));
    tn_dims at = tn_axes(shape), row = TN_DIMS(at.at[0], at.at[rank + 1]);
    bool aligned = integer_attribute(op, "align_corners", 0);
    tn_expr *sum = tn_number(op->ir, theta->type, 0);
    for (int j = 0; j <= rank; j++) {
        tn_expr *unit = j < rank ? to_unit(at.at[rank - j], shape.at[rank - j], aligned, sum->type)
                                 : tn_like(sum, 1);
        sum = tn_add(sum, tn_multiply(tn_load(theta, tn_dims_append(row, size(op, j))), unit));
    }
    output(op, 0, tn_map(theta->type, shape, sum));
}

// ---- Regions of interest ----

static tn_value *read_regions(tn_lowering *op, int columns) {
    tn_value *regions = input_of_rank(op, 1, 2, 2);
    tn_demand(tn_equal(regions->shape.at[1], size(op, columns)),
              "%s's regions have shape %s, and need %d columns", op->node->type,
              shape_text(regions), columns);
    return regions;
}

static tn_dims pooled_shape(tn_lowering *op, tn_value *x, tn_value *regions, int64_t height,
                            int64_t width) {
    if (height < 1 || width < 1)
        fail(op, "%s cannot pool to %lld by %lld", op->node->type, (long long)height,
             (long long)width);
    tn_dims shape =
        TN_DIMS(regions->shape.at[0], x->shape.at[1], size(op, height), size(op, width));
    require_elements(op, x, shape);
    return shape;
}

// A coordinate of the output's region, on the image's scale.
static tn_expr *corner(tn_lowering *op, tn_value *regions, int column) {
    tn_expr *given = tn_load(regions, TN_DIMS(tn_axis(0, regions->shape.at[0]), size(op, column)));
    return tn_multiply(given, tn_like(given, float_attribute(op, "spatial_scale", 1)));
}

// The samples of one output bin, along one dimension.
typedef struct bin_samples {
    tn_dim count, sample;
    tn_expr *position;
} bin_samples;

static bin_samples sample_bin(tn_lowering *op, tn_value *regions, tn_dims shape, int dimension) {
    const char *modes[] = {"half_pixel", "output_half_pixel", NULL};
    bool half_pixel =
        op->opset >= 16 && !choice_attribute(op, "coordinate_transformation_mode", modes);
    tn_expr *start = corner(op, regions, 3 - dimension), *end = corner(op, regions, 5 - dimension);
    tn_expr *half = tn_like(start, 0.5), *offset = tn_like(start, half_pixel ? 0.5 : 0);
    start = tn_subtract(start, offset);
    tn_expr *length = tn_subtract(tn_subtract(end, offset), start);
    if (!half_pixel) length = tn_max(length, tn_like(length, 1));
    tn_type type = start->type;
    tn_expr *bin = tn_divide(length, tn_cast(shape.at[dimension], type));

    // The limit keeps a region of garbage from running for hours.
    const int64_t most = 4096;
    int64_t ratio = integer_attribute(op, "sampling_ratio", 0);
    tn_dim count =
        ratio > 0 ? size(op, ratio)
                  : tn_clamp(tn_whole_index(tn_unary(TN_CEIL, bin)), size(op, 0), size(op, most));
    tn_dim sample = tn_fresh_axis(count);
    tn_expr *first = tn_add(start, tn_multiply(tn_cast(tn_axes(shape).at[dimension], type), bin));
    tn_expr *within =
        tn_divide(tn_multiply(tn_add(tn_cast(sample, type), half), bin), tn_cast(count, type));
    return (bin_samples){count, sample, tn_add(first, within)};
}

// A sample up to one pixel outside the image takes its edge, and one further out is zero. The mode
// `max` takes the greatest weighted corner, as the standard's cases and ONNX Runtime do.
static void lower_roi_align(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 4, 4), *regions = read_regions(op, 4);
    tn_value *images = input_of_rank(op, 2, 1, 1);
    require_equal(op, regions, 0, images, 0);
    tn_op combine =
        choice_attribute(op, "mode", (const char *[]){"avg", "max", NULL}) ? TN_MAX : TN_ADD;
    tn_dims shape = pooled_shape(op, x, regions, integer_attribute(op, "output_height", 1),
                                 integer_attribute(op, "output_width", 1));
    tn_dims index = tn_axes(shape);
    index.at[0] = tn_checked(tn_load(images, TN_DIMS(index.at[0])), x->shape.at[0]);

    bin_samples bins[2];
    tn_taps taps[2];
    for (int i = 0; i < 2; i++) {
        bins[i] = sample_bin(op, regions, shape, 2 + i);
        tn_expr *position = bins[i].position;
        tn_dim extent = x->shape.at[2 + i], last = tn_plus(extent, -1);
        taps[i] = tn_linear_taps(
            2 + i, tn_clamp(position, tn_like(position, 0), tn_cast(last, position->type)));
        taps[i].index = tn_clamp(taps[i].index, size(op, 0), last);
        taps[i].used = tn_and(tn_less_equal(tn_like(position, -1), position),
                              tn_less_equal(position, tn_cast(extent, position->type)));
    }
    tn_expr *pooled =
        tn_interpolate(tn_stored_along(x, 1, TN_ARRANGED_OPERAND), index, taps, 2, combine);
    pooled = tn_reduce(combine, bins[0].sample, tn_reduce(combine, bins[1].sample, pooled));
    tn_dim count = tn_multiply(bins[0].count, bins[1].count);
    if (combine == TN_ADD) pooled = tn_divide(pooled, tn_cast(count, pooled->type));
    pooled = tn_select(tn_less(size(op, 0), count), pooled, tn_like(pooled, 0));
    output_samples(op, shape, pooled);
}

static tn_dim round_half_away(tn_expr *x) {
    tn_dim magnitude =
        tn_whole_index(tn_unary(TN_FLOOR, tn_add(tn_unary(TN_ABS, x), tn_like(x, 0.5))));
    return tn_select(tn_less(x, tn_like(x, 0)), tn_times(magnitude, -1), magnitude);
}

// A bin that holds no pixel is zero.
static void lower_max_roi_pool(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 4, 4), *regions = read_regions(op, 5);
    const int64_t *pooled = counted_attribute(op, "pooled_shape", 2, 0);
    tn_dims shape = pooled_shape(op, x, regions, pooled[0], pooled[1]);
    tn_dims at = tn_axes(shape), index = at, pixels = at;
    tn_dim zero = size(op, 0);
    index.at[0] =
        tn_checked(tn_cast(tn_load(regions, TN_DIMS(at.at[0], zero)), TN_INT64), x->shape.at[0]);
    tn_expr *filled = tn_boolean(op->ir, true);
    for (int k = 2; k < 4; k++) {
        tn_dim start = round_half_away(corner(op, regions, 4 - k));
        tn_dim end = tn_plus(round_half_away(corner(op, regions, 6 - k)), 1);
        tn_expr *bin = tn_divide(tn_cast(tn_max(tn_subtract(end, start), size(op, 1)), TN_FLOAT32),
                                 tn_cast(shape.at[k], TN_FLOAT32));
        tn_expr *low = tn_unary(TN_FLOOR, tn_multiply(tn_cast(at.at[k], TN_FLOAT32), bin));
        tn_expr *high =
            tn_unary(TN_CEIL, tn_multiply(tn_cast(tn_plus(at.at[k], 1), TN_FLOAT32), bin));
        tn_dim first = tn_clamp(tn_add(start, tn_whole_index(low)), zero, x->shape.at[k]);
        tn_dim past = tn_clamp(tn_add(start, tn_whole_index(high)), zero, x->shape.at[k]);
        pixels.at[k] = tn_fresh_axis(tn_max(tn_subtract(past, first), zero));
        index.at[k] = tn_add(first, pixels.at[k]);
        filled = tn_and(filled, tn_less(first, past));
    }
    tn_expr *pixel = tn_load(tn_stored_along(x, 1, TN_ARRANGED_OPERAND), index);
    tn_expr *peak = tn_reduce(TN_MAX, pixels.at[2], tn_reduce(TN_MAX, pixels.at[3], pixel));
    output_samples(op, shape, tn_select(filled, peak, tn_like(peak, 0)));
}

const tn_operator tn_sampling_operators[] = {
    {"AffineGrid", lower_affine_grid, 0},
    {"GridSample", lower_grid_sample, 0},
    {"MaxRoiPool", lower_max_roi_pool, 0},
    {"RoiAlign", lower_roi_align, 0},
    {0},
};
