// Poolings: a reduce over a sliding window, or over the whole image.
#include "ops/window.h"

// One output element's window, as a nest of reduces sees it.
typedef struct pool {
    tn_value *x;
    tn_sliding window;
    tn_dims shape; // of the output
    tn_dims taps;  // the axes to reduce over
    tn_dims index; // into x, which may be outside it
} pool;

static pool read_pool(tn_lowering *op) {
    pool p = {.x = input_of_rank(op, 0, 3, TN_MAX_RANK)};
    int rank = p.x->shape.rank - 2;
    required_attribute(op, "kernel_shape", TN_ATTRIBUTE_INTS);
    const int64_t *sizes = counted_attribute(op, "kernel_shape", rank, 0);
    tn_dims kernel = {0};
    for (int k = 0; k < rank; k++) {
        if (sizes[k] < 1)
            fail(op, "%s's kernel_shape holds %lld", op->node->type, (long long)sizes[k]);
        kernel = tn_dims_append(kernel, size(op, sizes[k]));
        p.taps = tn_dims_append(p.taps, tn_fresh_axis(kernel.at[k]));
    }
    p.window = tn_read_window(op, p.x, kernel);
    p.shape = tn_dims_join(tn_dims_range(p.x->shape, 0, 2), p.window.size);
    tn_dims at = tn_axes(p.shape);
    p.index = tn_dims_join(tn_dims_range(at, 0, 2),
                           tn_window_position(&p.window, tn_dims_range(at, 2, at.rank), p.taps));
    return p;
}

static tn_expr *over_window(const pool *p, tn_op combine, tn_expr *body) {
    for (int k = p->taps.rank - 1; k >= 0; k--) body = tn_reduce(combine, p->taps.at[k], body);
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

static void lower_max_pool(tn_lowering *op) {
    pool p = read_pool(op);
    tn_expr *x = tn_load_padded(p.x, p.index, tn_identity(op->ir, TN_MAX, p.x->type));
    tn_value *peaks = tn_map(p.x->type, p.shape, over_window(&p, TN_MAX, x));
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
    tn_expr *sum =
        over_window(&p, TN_ADD, tn_load_padded(p.x, p.index, tn_number(op->ir, p.x->type, 0)));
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

const tn_operator tn_pooling_operators[] = {
    {"AveragePool", lower_average_pool, 0},
    {"GlobalAveragePool", lower_global_pool, TN_ADD},
    {"GlobalMaxPool", lower_global_pool, TN_MAX},
    {"MaxPool", lower_max_pool, 0},
    {0},
};
