// Resize, and Upsample before it. Each dimension that changes gets small tables, worked out in
// float64, of where each output's taps lie and what they weigh.
#include <math.h>

#include "ops/interpolation.h"

typedef enum resize_mode { NEAREST, LINEAR, CUBIC } resize_mode;
typedef enum rounding { PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL } rounding;
typedef enum aspect_policy { STRETCH, NOT_LARGER, NOT_SMALLER } aspect_policy;

typedef enum transform {
    HALF_PIXEL,
    HALF_PIXEL_SYMMETRIC,
    PYTORCH_HALF_PIXEL,
    ALIGN_CORNERS,
    ASYMMETRIC,
    CROP_AND_RESIZE,
    HALF_PIXEL_FOR_NEAREST
} transform;

typedef struct resize_axis {
    int dimension;
    tn_dim from, to;
    // The scale is kept as a fraction, so that a position which is exactly a tie comes out as one.
    tn_expr *numerator, *denominator;
    tn_expr *start, *end; // of the region that CROP_AND_RESIZE takes, from 0 to 1
} resize_axis;

typedef struct resize {
    tn_lowering *op;
    resize_mode mode;
    transform transform;
    rounding rounding;
    bool by_scales;
    int count;
    resize_axis axes[TN_MAX_RANK];
} resize;

static tn_expr *real(tn_expr *x) {
    return tn_cast(x, TN_FLOAT64);
}

// ---- Sizes ----

// An input with `each` entries for every resized axis; NULL if it is left out or empty.
static tn_value *list_input(const resize *r, int position, int each, const char *name) {
    tn_value *list = optional_input(r->op, position);
    int64_t length = list ? tn_settle(tn_volume(list->ir, list->shape)) : 0;
    if (length && length != (int64_t)each * r->count)
        fail(r->op, "%s's %s has %lld entries for %d axes", r->op->node->type, name,
             (long long)length, r->count);
    return length ? list : NULL;
}

// floor(extent * scale), the product being a float32. A scale in sixteenths stays a polynomial.
static tn_dim scaled_size(tn_lowering *op, tn_dim extent, tn_expr *scale) {
    if (scale->op == TN_CONSTANT) {
        double sixteenths = scale->constant.real * 16;
        if (!(sixteenths > 0))
            fail(op, "%s's scale %g is not positive", op->node->type, scale->constant.real);
        if (sixteenths == floor(sixteenths) && sixteenths < INT32_MAX)
            return tn_quotient(tn_times(extent, (int64_t)sixteenths), size(op, 16));
    }
    return size_from(tn_multiply(tn_cast(extent, TN_FLOAT32), tn_cast(scale, TN_FLOAT32)));
}

static void use_scales(resize *r, tn_value *scales) {
    r->by_scales = true;
    for (int i = 0; i < r->count; i++) {
        resize_axis *a = &r->axes[i];
        a->numerator = real(tn_load_flat(scales, size(r->op, i)));
        a->denominator = tn_like(a->numerator, 1);
        a->to = scaled_size(r->op, a->from, a->numerator);
    }
}

static void use_sizes(resize *r, const tn_dim *sizes) {
    aspect_policy policy = (aspect_policy)choice_attribute(
        r->op, "keep_aspect_ratio_policy",
        (const char *[]){"stretch", "not_larger", "not_smaller", NULL});
    tn_dim to = sizes[0], from = r->axes[0].from;
    for (int i = 1; i < r->count && policy != STRETCH; i++) {
        tn_dim own = tn_multiply(sizes[i], from), best = tn_multiply(to, r->axes[i].from);
        tn_expr *wins = policy == NOT_LARGER ? tn_less(own, best) : tn_less(best, own);
        to = tn_select(wins, sizes[i], to);
        from = tn_select(wins, r->axes[i].from, from);
    }
    for (int i = 0; i < r->count; i++) {
        resize_axis *a = &r->axes[i];
        a->numerator = real(policy == STRETCH ? sizes[i] : to);
        a->denominator = real(policy == STRETCH ? a->from : from);
        a->to = policy == STRETCH ? sizes[i]
                                  : tn_quotient(tn_add(tn_times(tn_multiply(a->from, to), 2), from),
                                                tn_times(tn_max(from, tn_like(from, 1)), 2));
    }
}

static tn_value *scales_attribute(const resize *r) {
    const tn_onnx_attribute *given = required_attribute(r->op, "scales", TN_ATTRIBUTE_FLOATS);
    int64_t count = given->count;
    if (count != r->count)
        fail(r->op, "Upsample has %d scales for %d axes", given->count, r->count);
    return tn_new_constant(r->op->ir, TN_FLOAT32, 1, &count, given->floats, true);
}

static void read_sizes(resize *r) {
    tn_lowering *op = r->op;
    tn_value *scales =
        op->opset < 9 ? scales_attribute(r) : list_input(r, op->opset < 11 ? 1 : 2, 1, "scales");
    tn_value *sizes = list_input(r, 3, 1, "sizes");
    if (!scales == !sizes) fail(op, "%s needs either scales or sizes", op->node->type);
    if (scales)
        use_scales(r, scales);
    else
        use_sizes(r, tn_sizes_of(sizes, NULL));

    tn_value *region = r->transform == CROP_AND_RESIZE ? list_input(r, 1, 2, "roi") : NULL;
    for (int i = 0; i < r->count; i++) {
        resize_axis *a = &r->axes[i];
        tn_dim zero = size(op, 0);
        a->to = checked_shape(op, &a->to, 1).at[0];
        if (a->to != a->from && !tn_require(tn_or(tn_less(zero, a->from), tn_equal(a->to, zero))))
            fail(op, "%s cannot stretch dimension %d, which is empty", op->node->type,
                 a->dimension);
        a->start = real(region ? tn_load_flat(region, size(op, i)) : zero);
        a->end = real(region ? tn_load_flat(region, size(op, r->count + i)) : size(op, 1));
    }
}

static resize read_resize(tn_lowering *op, tn_value *x) {
    const char *modes[] = {"nearest", "linear", "cubic", "nearest", "bilinear", NULL};
    const char *transforms[] = {
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",   "align_corners",
        "asymmetric", "tf_crop_and_resize",   "tf_half_pixel_for_nn", NULL};
    const char *roundings[] = {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil", NULL};
    resize r = {.op = op,
                .mode = (resize_mode)(choice_attribute(op, "mode", modes) % 3),
                .transform = ASYMMETRIC,
                .rounding = FLOOR};
    if (op->opset >= 11) {
        r.transform = (transform)choice_attribute(op, "coordinate_transformation_mode", transforms);
        r.rounding = (rounding)choice_attribute(op, "nearest_mode", roundings);
    }
    tn_integers axes = integers_attribute(op, "axes");
    axis_mask(op, axes, x->shape.rank);
    r.count = axes.count > 0 ? axes.count : x->shape.rank;
    for (int i = 0; i < r.count; i++) {
        int k = axes.count > 0 ? checked_axis(op, axes.at[i], x->shape.rank) : i;
        r.axes[i] = (resize_axis){.dimension = k, .from = x->shape.at[k]};
    }
    read_sizes(&r);
    return r;
}

static bool is_unchanged(const resize_axis *a) {
    return a->numerator == a->denominator && tn_is(a->start, 0) && tn_is(a->end, 1);
}

// ---- Positions ----

// A scale such as 0.6 is a float32 near it. Rounding the quotient as one too puts 3 / 0.6 at 5.
static tn_expr *snapped(const resize *r, tn_expr *x) {
    return r->by_scales && r->mode == NEAREST ? real(tn_cast(x, TN_FLOAT32)) : x;
}

static tn_expr *unscaled(const resize *r, const resize_axis *a, tn_expr *x) {
    return snapped(r, tn_divide(tn_multiply(x, a->denominator), a->numerator));
}

// Where in the input an output lies.
static tn_expr *source_position(const resize *r, const resize_axis *a, tn_dim output) {
    tn_expr *x = real(output), *half = tn_like(x, 0.5), *zero = tn_like(x, 0);
    tn_expr *several = tn_less(size(r->op, 1), a->to), *last = real(tn_plus(a->from, -1));
    tn_expr *centred = tn_subtract(unscaled(r, a, tn_add(x, half)), half);
    switch (r->transform) {
    case HALF_PIXEL: return centred;
    case PYTORCH_HALF_PIXEL: return tn_select(several, centred, zero);
    case ASYMMETRIC: return unscaled(r, a, x);
    case HALF_PIXEL_FOR_NEAREST: return tn_add(centred, half);
    case HALF_PIXEL_SYMMETRIC: {
        tn_expr *covered = tn_divide(tn_multiply(real(a->to), a->denominator), a->numerator);
        return snapped(r, tn_add(centred, tn_multiply(tn_subtract(real(a->from), covered), half)));
    }
    default: {
        tn_expr *span = tn_multiply(tn_subtract(a->end, a->start), last);
        tn_expr *along = tn_divide(tn_multiply(x, span), real(tn_plus(a->to, -1)));
        tn_expr *alone = r->transform == ALIGN_CORNERS ? zero : tn_multiply(span, half);
        return tn_add(tn_select(several, along, alone), tn_multiply(a->start, last));
    }
    }
}

// The entry of a table over one dimension of the output, for the output's map.
static tn_expr *tabulated(const resize_axis *a, tn_type type, tn_expr *entry) {
    return tn_load(tn_map(type, TN_DIMS(a->to), entry), TN_DIMS(tn_axis(a->dimension, a->to)));
}

static tn_dim confined(const resize_axis *a, tn_dim index) {
    return tn_clamp(index, tn_like(index, 0), tn_plus(a->from, -1));
}

// ---- Taps ----

// The whole number by which the usual modes just repeat each element; else NULL.
static tn_dim repetitions(const resize *r, const resize_axis *a) {
    bool centred = r->transform <= PYTORCH_HALF_PIXEL && r->rounding <= PREFER_CEIL;
    bool floored = (r->transform == ASYMMETRIC || r->transform == HALF_PIXEL_FOR_NEAREST) &&
                   r->rounding == FLOOR;
    tn_dim factor = tn_is(a->from, 0) ? NULL : tn_exact_quotient(a->to, a->from);
    if (!(centred || floored) || !factor || !tn_known(factor, NULL) || factor->low < 1) return NULL;
    bool exact = r->by_scales ? a->numerator == real(factor) : a->denominator == real(a->from);
    return exact ? factor : NULL;
}

static tn_taps nearest_tap(const resize *r, const resize_axis *a) {
    tn_dim factor = repetitions(r, a);
    if (factor)
        return (tn_taps){.dimension = a->dimension,
                         .index = tn_quotient(tn_axis(a->dimension, a->to), factor)};
    tn_expr *position = source_position(r, a, tn_axis(0, a->to)), *half = tn_like(position, 0.5);
    if (r->rounding == PREFER_FLOOR) position = tn_subtract(position, half);
    if (r->rounding == PREFER_CEIL) position = tn_add(position, half);
    tn_expr *up = tn_boolean(position->ir, r->rounding == PREFER_FLOOR || r->rounding == CEIL);
    // Opset 10 leaves the rounding open. ONNX Runtime rounds up where it shrinks.
    if (r->op->opset < 11) up = tn_less(a->numerator, a->denominator);
    position = tn_select(up, tn_unary(TN_CEIL, position), tn_unary(TN_FLOOR, position));
    tn_expr *index = tabulated(a, TN_INT32, confined(a, tn_whole_index(position)));
    return (tn_taps){.dimension = a->dimension, .index = confined(a, tn_cast(index, TN_INDEX))};
}

static tn_expr *filter(const resize *r, tn_expr *distance) {
    tn_expr *one = tn_like(distance, 1), *zero = tn_like(distance, 0);
    if (r->mode == LINEAR) return tn_max(tn_subtract(one, distance), zero);
    double a = float_attribute(r->op, "cubic_coeff_a", -0.75);
    return tn_select(
        tn_less_equal(distance, one), tn_cubic_near(distance, a),
        tn_select(tn_less(distance, tn_like(one, 2)), tn_cubic_far(distance, a), zero));
}

static tn_taps filter_taps(const resize *r, const resize_axis *a, tn_type type) {
    tn_lowering *op = r->op;
    bool antialias = integer_attribute(op, "antialias", 0);
    bool exclude = integer_attribute(op, "exclude_outside", 0);
    tn_expr *position = source_position(r, a, tn_axis(0, a->to)), *width = tn_like(position, 1);
    if (antialias) width = tn_max(tn_divide(a->denominator, a->numerator), width);
    // With no outputs the scale may be zero, and no taps are needed.
    tn_expr *reach =
        tn_unary(TN_CEIL, tn_multiply(width, tn_like(width, r->mode == CUBIC ? 2 : 1)));
    if (antialias) reach = tn_select(tn_less(size(op, 0), a->to), reach, tn_like(reach, 1));
    tn_dim radius = tn_max(size_from(reach), size(op, 1));

    tn_dims shape = TN_DIMS(a->to, tn_times(radius, 2));
    tn_dim first = tn_subtract(tn_whole_index(tn_unary(TN_FLOOR, position)), tn_plus(radius, -1));
    tn_dim index = tn_add(first, tn_axes(shape).at[1]);
    tn_expr *weight =
        filter(r, tn_divide(tn_unary(TN_ABS, tn_subtract(real(index), position)), width));
    if (exclude) weight = tn_select(tn_inside(index, a->from), weight, tn_like(weight, 0));
    if (exclude || antialias) {
        tn_value *totals =
            tn_reduce_axes(tn_map(TN_FLOAT64, shape, weight), TN_ADD, TN_AXIS_BIT(1));
        weight = tn_divide(weight, tn_load_broadcast(totals, shape));
    }

    // Further out, all taps are at the edge in any case. This gives the table a range.
    first = tn_clamp(first, tn_times(radius, -2), a->from);
    tn_taps taps = {.dimension = a->dimension, .tap = tn_fresh_axis(shape.at[1])};
    taps.index = confined(a, tn_add(tn_cast(tabulated(a, TN_INT32, first), TN_INDEX), taps.tap));
    taps.weight = tn_load(tn_map(type, shape, tn_cast(weight, type)),
                          TN_DIMS(tn_axis(a->dimension, a->to), taps.tap));
    // The scale of a batch may turn out to be 1, and one image's NaN must not reach the next.
    if (a->dimension < 2) taps.used = tn_not(tn_equal(taps.weight, tn_like(taps.weight, 0)));
    return taps;
}

static tn_expr *extrapolated(const resize *r, tn_expr *sample) {
    tn_expr *outside = tn_like(sample, float_attribute(r->op, "extrapolation_value", 0));
    for (int i = 0; i < r->count; i++) {
        const resize_axis *a = &r->axes[i];
        if (is_unchanged(a)) continue;
        tn_expr *position = source_position(r, a, tn_axis(0, a->to));
        tn_expr *beyond = tn_or(tn_less(position, tn_like(position, 0)),
                                tn_less(real(tn_plus(a->from, -1)), position));
        sample = tn_select(tabulated(a, TN_BOOL, beyond), outside, sample);
    }
    return sample;
}

// An interpolated integer is rounded, and saturates.
static tn_expr *as_element(tn_expr *sample, tn_type type) {
    if (tn_is_float(sample->type) && tn_is_integer(type))
        sample = tn_clamp(tn_unary(TN_RINT, sample), tn_like(sample, (double)tn_integer_min(type)),
                          tn_like(sample, (double)tn_integer_max(type)));
    return tn_cast(sample, type);
}

// Whether many rows come of each, and the channels do not suit vectors, as with a segmentation's
// classes. Rows that are stored at their new width then leave whole vectors to blend.
static bool widens_first(const resize *r, const tn_value *x) {
    enum { LEAST_GROWTH = 4, VECTOR = 8, LEAST_ELEMENTS = 1 << 20 };
    if (r->mode == NEAREST || r->count < 2 || x->shape.rank != 4 || x->ir->unoptimized)
        return false;
    const resize_axis *down = &r->axes[r->count - 2], *across = down + 1;
    tn_dims shape = tn_dims_set(tn_dims_set(x->shape, 2, down->to), 3, across->to);
    return down->dimension == 2 && across->dimension == 3 && !is_unchanged(across) &&
           tn_hint(down->to) / LEAST_GROWTH >= tn_hint(down->from) &&
           !tn_is_multiple(x->shape.at[1], VECTOR) &&
           tn_hint(tn_volume(x->ir, shape)) >= LEAST_ELEMENTS;
}

// Dimensions are resized together while their taps multiply to few, and else one after another.
static void lower_resize(tn_lowering *op) {
    enum { MOST_TAPS = 16 };
    tn_value *x = input_of_rank(op, 0, 1, TN_MAX_RANK);
    tn_type type = x->type, wide = tn_weight_type(type);
    resize r = read_resize(op, x);
    tn_dims shape = x->shape;
    tn_taps taps[TN_MAX_RANK];
    int count = 0;
    int64_t loads = 1;
    bool widened = widens_first(&r, x);
    if (widened) {
        tn_taps across = filter_taps(&r, &r.axes[r.count - 1], wide);
        shape.at[3] = r.axes[r.count - 1].to;
        x = tn_map(wide, shape, tn_interpolate(x, tn_axes(shape), &across, 1, TN_ADD));
        x = tn_pinned_copy(x, wide);
    }
    for (int i = 0; i < r.count - widened; i++) {
        const resize_axis *a = &r.axes[i];
        if (is_unchanged(a)) continue;
        tn_taps next = r.mode == NEAREST ? nearest_tap(&r, a) : filter_taps(&r, a, wide);
        int64_t more = 1;
        if (next.weight && !tn_known(next.tap->args[0], &more)) more = MOST_TAPS;
        if (count && more > MOST_TAPS / loads) {
            x = tn_map(wide, shape, tn_interpolate(x, tn_axes(shape), taps, count, TN_ADD));
            count = 0;
            loads = 1;
        }
        loads *= more;
        taps[count++] = next;
        shape.at[a->dimension] = a->to;
    }
    tn_expr *sample = tn_interpolate(x, tn_axes(shape), taps, count, TN_ADD);
    if (r.transform == CROP_AND_RESIZE) sample = extrapolated(&r, sample);
    output(op, 0, tn_map(type, shape, as_element(sample, type)));
}

const tn_operator tn_resize_operators[] = {
    {"Resize", lower_resize, 0},
    {"Upsample", lower_resize, 0},
    {0},
};
