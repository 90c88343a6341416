// Poolings: a reduce over a sliding window, or over the whole image; and their inverses.
#include "ops/window.h"

// One output element's window, as a nest of reduces sees it.
typedef struct pool {
    tn_value *x;
    tn_sliding window;
    tn_dims shape; // of the output
    tn_dims taps;  // the axes to reduce over
    tn_dims index; // into x, which may be outside it
} pool;

static tn_dims read_kernel(tn_lowering *op, int rank) {
    required_attribute(op, "kernel_shape", TN_ATTRIBUTE_INTS);
    const int64_t *sizes = counted_attribute(op, "kernel_shape", rank, 0);
    tn_dims kernel = {0};
    for (int k = 0; k < rank; k++) {
        if (sizes[k] < 1)
            fail(op, "%s's kernel_shape holds %lld", op->node->type, (long long)sizes[k]);
        kernel = tn_dims_append(kernel, size(op, sizes[k]));
    }
    return kernel;
}

static pool read_pool(tn_lowering *op) {
    pool p = {.x = input_of_rank(op, 0, 3, TN_MAX_RANK)};
    tn_dims kernel = read_kernel(op, p.x->shape.rank - 2);
    for (int k = 0; k < kernel.rank; k++)
        p.taps = tn_dims_append(p.taps, tn_fresh_axis(kernel.at[k]));
    p.window = tn_read_window(op, p.x, kernel);
    p.shape = tn_dims_join(tn_dims_range(p.x->shape, 0, 2), p.window.size);
    tn_dims at = tn_axes(p.shape);
    p.index = tn_dims_join(tn_dims_range(at, 0, 2),
                           tn_window_position(&p.window, tn_dims_range(at, 2, at.rank), p.taps));
    return p;
}

static tn_expr *over_window(const pool *p, tn_op combine, tn_expr *body) {
    for (int k = p->taps.rank - 1; k >= 0; k--)
        if (p->taps.at[k]->op == TN_AXIS) body = tn_reduce(combine, p->taps.at[k], body);
    return body;
}

// Where in x each window's first maximum is.
static tn_value *max_positions(tn_lowering *op, const pool *p, tn_value *peaks) {
    tn_ir *ir = op->ir;
    tn_dim row_major = tn_flatten(ir, p->index, p->x->shape);
    tn_expr *none = tn_identity(ir, TN_MIN, TN_INT64), *inside = tn_boolean(ir, true);
    for (int k = 2; k < p->index.rank; k++)
        inside = tn_and(inside, tn_inside(p->index.at[k], p->x->shape.at[k]));
    tn_expr *x = tn_load(p->x, p->index);
    tn_expr *is_peak = tn_or(tn_equal(x, element(peaks)), tn_not(tn_equal(x, x)));
    tn_expr *found =
        tn_choose(inside, tn_select(is_peak, tn_cast(row_major, TN_INT64), none), none);
    tn_value *positions = tn_map(TN_INT64, p->shape, over_window(p, TN_MIN, found));
    if (!integer_attribute(op, "storage_order", 0)) return positions;

    tn_dims index = tn_unflatten(tn_cast(element(positions), TN_INDEX), p->x->shape),
            shape = p->x->shape;
    tn_dims reversed_index = index, reversed_shape = shape;
    for (int k = 2; k < shape.rank; k++) {
        reversed_index.at[k] = index.at[shape.rank + 1 - k];
        reversed_shape.at[k] = shape.at[shape.rank + 1 - k];
    }
    return tn_map(TN_INT64, p->shape, tn_flatten(ir, reversed_index, reversed_shape));
}

// Combines each window. A large one that overlaps the next is taken an axis at a time, from rows of
// at least `least_row` taps.
static tn_expr *combined(const pool *p, tn_op combine, tn_expr *outside, int64_t least_row) {
    enum { LEAST_SAVING = 3 };
    int last = p->taps.rank - 1;
    double row = (double)tn_hint(p->window.kernel.at[last]), rows = 1, skipped = 1;
    for (int k = 0; k < last; k++) {
        rows *= (double)tn_hint(p->window.kernel.at[k]);
        // A lone window shares no rows.
        skipped *= (double)(tn_hint(p->window.size.at[k]) > 1 ? p->window.strides[k]
                                                              : tn_hint(p->window.kernel.at[k]));
    }
    if (row < (double)least_row || row * rows <= LEAST_SAVING * (row * skipped + rows) ||
        p->x->ir->unoptimized)
        return over_window(p, combine, tn_load_padded(p->x, p->index, outside));
    tn_dims shape = tn_dims_set(p->x->shape, last + 2, p->shape.at[last + 2]), at = tn_axes(shape);
    tn_expr *along =
        tn_load_padded(p->x, tn_dims_set(at, last + 2, p->index.at[last + 2]), outside);
    tn_value *lines = tn_map(combine == TN_ADD ? tn_wide_type(p->x->type) : p->x->type, shape,
                             tn_reduce(combine, p->taps.at[last], along));
    pool rest = *p;
    rest.taps.rank--;
    return over_window(
        &rest, combine,
        tn_load_padded(lines, tn_dims_set(p->index, last + 2, at.at[last + 2]), outside));
}

static void lower_max_pool(tn_lowering *op) {
    pool p = read_pool(op);
    tn_expr *lowest = tn_identity(op->ir, TN_MAX, p.x->type);
    tn_value *peaks = tn_map(p.x->type, p.shape, combined(&p, TN_MAX, lowest, 2));
    output(op, 0, peaks);
    if (wants_output(op, 1)) output(op, 1, max_positions(op, &p, peaks));
}

// How many of a window's taps fall in the input, or in the input and its padding.
static tn_dim taps_counted(const pool *p, bool with_padding) {
    tn_dim count = tn_size(p->x->ir, 1), zero = tn_like(count, 0);
    for (int k = 0; k < p->taps.rank; k++) {
        tn_dim start = tn_replace_axis(p->index.at[2 + k], p->taps.at[k], zero);
        tn_dim dilation = tn_like(count, (double)p->window.dilations[k]);
        tn_dim end = tn_add(p->x->shape.at[2 + k], with_padding ? p->window.after.at[k] : zero);
        tn_dim past =
            tn_min(tn_ceil_quotient(tn_subtract(end, start), dilation), p->window.kernel.at[k]);
        tn_dim first =
            with_padding ? zero : tn_max(tn_ceil_quotient(tn_times(start, -1), dilation), zero);
        count = tn_multiply(count, tn_subtract(past, first));
    }
    return count;
}

static void lower_average_pool(tn_lowering *op) {
    pool p = read_pool(op);
    // A lower precision would store shorter sums narrow.
    tn_expr *sum = combined(&p, TN_ADD, tn_number(op->ir, p.x->type, 0), 17);
    tn_dim count = taps_counted(&p, integer_attribute(op, "count_include_pad", 0));
    output(op, 0, tn_map(p.x->type, p.shape, tn_divide(sum, tn_cast(count, sum->type))));
}

static void lower_global_pool(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, TN_MAX_RANK);
    uint64_t image = axis_range(2, x->shape.rank);
    tn_value *pooled =
        op->row->detail == TN_MAX ? tn_reduce_axes(x, TN_MAX, image) : tn_mean(x, image);
    output(op, 0, tn_map(x->type, pooled->shape, element(pooled)));
}

// A float in opset 1, and an integer since.
static double norm_order(tn_lowering *op) {
    double p = op->opset < 2 ? float_attribute(op, "p", 2) : (double)integer_attribute(op, "p", 2);
    if (!(p > 0)) fail(op, "%s's p is %g, and must be positive", op->node->type, p);
    return p;
}

static void lower_lp_pool(tn_lowering *op) {
    pool p = read_pool(op);
    tn_expr *x = tn_load_padded(p.x, p.index, tn_number(op->ir, p.x->type, 0));
    tn_expr *sum = over_window(&p, TN_ADD, tn_lp_power(x, norm_order(op)));
    output(op, 0, tn_map(p.x->type, p.shape, tn_lp_root(sum, norm_order(op))));
}

static void lower_global_lp_pool(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, TN_MAX_RANK);
    tn_value *powers =
        tn_map(tn_wide_type(x->type), x->shape, tn_lp_power(element(x), norm_order(op)));
    tn_value *sum = tn_reduce_axes(powers, TN_ADD, axis_range(2, x->shape.rank));
    output(op, 0, tn_map(x->type, sum->shape, tn_lp_root(element(sum), norm_order(op))));
}

static tn_dims unpooled_shape(tn_lowering *op, tn_value *x) {
    int rank = x->shape.rank - 2, count = x->shape.rank;
    if (optional_input(op, 2)) {
        const tn_dim *sizes = tn_sizes_of(input(op, 2), &count);
        if (count != x->shape.rank)
            fail(op, "MaxUnpool's output_shape has %d entries for %s", count, shape_text(x));
        return checked_shape(op, sizes, count);
    }
    tn_dims kernel = read_kernel(op, rank), shape = x->shape;
    const int64_t *strides = tn_positive_attribute(op, "strides", rank);
    const int64_t *pads = counted_attribute(op, "pads", 2 * rank, 0);
    for (int k = 0; k < rank; k++) {
        tn_dim covered = tn_add(tn_times(tn_plus(shape.at[2 + k], -1), strides[k]), kernel.at[k]);
        shape.at[2 + k] = tn_subtract(covered, tn_plus(size(op, pads[k]), pads[rank + k]));
    }
    return checked_shape(op, shape.at, count);
}

static void lower_max_unpool(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, TN_MAX_RANK);
    tn_value *positions = input_of_rank(op, 1, x->shape.rank, x->shape.rank);
    for (int k = 0; k < x->shape.rank; k++) require_equal(op, x, k, positions, k);
    tn_dims shape = unpooled_shape(op, x);
    tn_dim volume = tn_volume(op->ir, shape), none = size(op, 0);
    tn_demand(tn_or(tn_less(none, volume), tn_equal(tn_volume(op->ir, x->shape), none)),
              "MaxUnpool's output %s is empty", tn_shape_text(op->ir, shape));
    tn_value *zeros = tn_map(x->type, TN_DIMS(volume), tn_number(op->ir, x->type, 0));
    tn_dims index = TN_DIMS(tn_checked(element(positions), volume));
    output(op, 0,
           tn_reshape(tn_scatter(zeros, x->shape, index, element(x), TN_GIVEN, NULL), shape));
}

// Each pixel sums the blocks that cover it. Without dilation it visits just those, one stride of
// the kernel apart; with it, every tap.
static void lower_col2im(tn_lowering *op) {
    tn_ir *ir = op->ir;
    tn_value *x = input_of_rank(op, 0, 3, 3);
    int rank, block_rank;
    const tn_dim *image = tn_sizes_of(input(op, 1), &rank);
    const tn_dim *block = tn_sizes_of(input(op, 2), &block_rank);
    if (block_rank != rank)
        fail(op, "Col2Im's image has %d dimensions, and its block %d", rank, block_rank);
    tn_dims kernel = checked_shape(op, block, rank);
    tn_dim area = tn_volume(ir, kernel),
           channels = tn_quotient(x->shape.at[1], tn_max(area, size(op, 1)));
    tn_dims shape = tn_dims_join(TN_DIMS(x->shape.at[0], channels), checked_shape(op, image, rank));
    pool p = {.window = tn_slide_over(op, shape, kernel), .taps = kernel};
    if (!tn_require(tn_equal(tn_multiply(channels, area), x->shape.at[1])) ||
        !tn_require(tn_equal(tn_volume(ir, p.window.size), x->shape.at[2])))
        fail(op, "Col2Im's input %s does not hold %s blocks of %s", shape_text(x),
             tn_shape_text(ir, p.window.size), tn_shape_text(ir, kernel));

    tn_dims at = tn_axes(shape), tap = kernel, place = kernel;
    tn_expr *covers = tn_boolean(ir, true);
    for (int k = 0; k < rank; k++) {
        tn_dim stride = size(op, p.window.strides[k]),
               padded = tn_add(at.at[2 + k], p.window.before.at[k]);
        tn_dim step = p.window.dilations[k] == 1 ? stride : size(op, 1);
        p.taps.at[k] = tn_fresh_axis(tn_ceil_quotient(kernel.at[k], step));
        tap.at[k] = tn_add(tn_remainder(padded, step), tn_multiply(p.taps.at[k], step));
        tn_dim start = tn_subtract(padded, tn_times(tap.at[k], p.window.dilations[k]));
        place.at[k] = tn_quotient(start, stride);
        covers = tn_and(covers, tn_and(tn_less(tap.at[k], kernel.at[k]),
                                       tn_inside(place.at[k], p.window.size.at[k])));
        if (step != stride)
            covers = tn_and(covers, tn_equal(tn_remainder(start, stride), size(op, 0)));
    }
    tn_dims index =
        TN_DIMS(at.at[0], tn_add(tn_multiply(at.at[1], area), tn_flatten(ir, tap, kernel)),
                tn_flatten(ir, place, p.window.size));
    tn_expr *term = tn_choose(covers, tn_load(x, index), tn_number(ir, x->type, 0));
    output(op, 0,
           tn_map(x->type, shape, over_window(&p, x->type == TN_BOOL ? TN_OR : TN_ADD, term)));
}

const tn_operator tn_pooling_operators[] = {
    {"AveragePool", lower_average_pool, 0},
    {"Col2Im", lower_col2im, 0},
    {"GlobalAveragePool", lower_global_pool, TN_ADD},
    {"GlobalLpPool", lower_global_lp_pool, 0},
    {"GlobalMaxPool", lower_global_pool, TN_MAX},
    {"LpPool", lower_lp_pool, 0},
    {"MaxPool", lower_max_pool, 0},
    {"MaxUnpool", lower_max_unpool, 0},
    {0},
};
