// Operators that move elements by a rule on their indices.
#include "ops/lowering.h"

static void lower_transpose(tn_lowering *op) {
    tn_value *x = input(op, 0);
    int rank = x->shape.rank, order[TN_MAX_RANK];
    tn_integers perm = integers_attribute(op, "perm");
    if (perm.count > 0 && (perm.count != rank || !axis_mask(op, perm, rank)))
        fail(op, "Transpose's perm has %d entries, and its input has shape %s", perm.count,
             shape_text(x));
    for (int k = 0; k < rank; k++)
        order[k] = perm.count > 0 ? checked_axis(op, perm.at[k], rank) : rank - 1 - k;
    output(op, 0, tn_transpose(x, order));
}

static void lower_expand(tn_lowering *op) {
    tn_value *x = input(op, 0);
    int rank;
    const tn_dim *sizes = tn_sizes_of(input(op, 1), &rank);
    output(op, 0, tn_expand(x, broadcast_or_fail(op, x->shape, checked_shape(op, sizes, rank))));
}

static void lower_tile(tn_lowering *op) {
    tn_value *x = input(op, 0);
    int rank;
    const tn_dim *sizes = tn_sizes_of(input(op, 1), &rank);
    if (rank != x->shape.rank)
        fail(op, "Tile has %d repeats for an input of shape %s", rank, shape_text(x));
    tn_dims shape = checked_shape(op, sizes, rank), index = shape;
    for (int k = 0; k < rank; k++) {
        shape.at[k] = tn_multiply(shape.at[k], x->shape.at[k]);
        index.at[k] = tn_remainder(tn_axis(k, shape.at[k]), x->shape.at[k]);
    }
    output(op, 0, tn_map(x->type, shape, tn_load(x, index)));
}

static void lower_concat(tn_lowering *op) {
    tn_value *first = input(op, 0), **parts = TN_NEW(op->ir->arena, tn_value *, op->input_count);
    int rank = first->shape.rank, axis = axis_attribute(op, 1, rank);
    for (int i = 0; i < op->input_count; i++) {
        parts[i] = input_of_rank(op, i, rank, rank);
        for (int k = 0; k < rank; k++)
            if (k != axis) require_equal(op, first, k, parts[i], k);
    }
    output(op, 0, tn_concat(parts, op->input_count, axis));
}

static void lower_split(tn_lowering *op) {
    tn_value *x = input(op, 0);
    int axis = axis_attribute(op, 0, x->shape.rank), count;
    const tn_dim *lengths = sizes_argument(op, 1, "split", &count);
    if (count && count != op->output_count)
        fail(op, "Split has %d lengths for %d outputs", count, op->output_count);
    tn_dim extent = x->shape.at[axis], start = size(op, 0);
    tn_dim share = tn_ceil_quotient(extent, size(op, op->output_count));
    for (int i = 0; i < op->output_count; i++) {
        tn_dim length = count ? checked_shape(op, &lengths[i], 1).at[0]
                              : tn_min(share, tn_subtract(extent, start));
        tn_dim end = tn_add(start, length);
        if (count &&
            !tn_require(i + 1 < count ? tn_less_equal(end, extent) : tn_equal(end, extent)))
            fail(op, "Split's lengths do not add up to dimension %d of %s", axis, shape_text(x));
        output(op, i, tn_slice(x, axis, start, length));
        start = end;
    }
}

// One end of a slice: counted from the end if negative, and kept from `low` to extent + `low`.
static tn_dim slice_end(tn_dim end, tn_dim extent, int64_t low) {
    // Exporters write "to the end" as one of these, or as any larger number.
    const int64_t endless = INT32_MAX;
    tn_dim first = tn_like(end, (double)low), last = tn_plus(extent, low);
    if (end->low >= endless && end->low >= extent->high) return last;
    if (end->high < -endless && end->high < -extent->high) return first;
    tn_expr *from_back = tn_less(end, tn_like(end, 0));
    return tn_select(from_back, tn_max(tn_add(end, extent), first), tn_min(end, last));
}

static void lower_slice(tn_lowering *op) {
    tn_value *x = input(op, 0);
    int count, end_count, step_count;
    const tn_dim *starts = sizes_argument(op, 1, "starts", &count);
    const tn_dim *ends = sizes_argument(op, 2, "ends", &end_count);
    tn_integers axes = integers_argument(op, 3, "axes");
    const tn_dim *steps = sizes_argument(op, 4, "steps", &step_count);
    if (!starts || !ends || end_count != count || (axes.count >= 0 && axes.count != count) ||
        (steps && step_count != count))
        fail(op, "Slice needs starts and ends, and any axes and steps, all of one length");
    axis_mask(op, axes, x->shape.rank);

    tn_dims shape = x->shape, index = tn_axes(shape);
    for (int i = 0; i < count; i++) {
        int k = checked_axis(op, axes.count >= 0 ? axes.at[i] : i, shape.rank);
        tn_dim extent = x->shape.at[k], zero = size(op, 0), step = steps ? steps[i] : size(op, 1);
        if (!tn_require(tn_not(tn_equal(step, zero)))) fail(op, "Slice has a step of zero");
        bool forward = tn_ask(tn_less(zero, step), true);
        tn_dim start = slice_end(starts[i], extent, forward ? 0 : -1);
        if (!forward) start = tn_min(tn_max(start, zero), tn_plus(extent, -1));
        tn_dim end = slice_end(ends[i], extent, forward ? 0 : -1);
        // A step beyond any tensor's length takes one element, and is kept from overflowing.
        tn_dim stride = tn_min(tn_times(step, forward ? 1 : -1), size(op, (int64_t)1 << 40));
        tn_dim distance = tn_times(tn_subtract(end, start), forward ? 1 : -1);
        shape.at[k] = tn_ceil_quotient(tn_max(distance, zero), stride);
        index.at[k] =
            tn_add(start, tn_multiply(tn_axis(k, shape.at[k]), tn_times(stride, forward ? 1 : -1)));
    }
    output(op, 0, tn_map(x->type, shape, tn_load(x, index)));
}

const tn_operator tn_movement_operators[] = {
    {"Concat", lower_concat, 0},
    {"Expand", lower_expand, 0},
    {"Slice", lower_slice, 0},
    {"Split", lower_split, 0},
    {"Tile", lower_tile, 0},
    {"Transpose", lower_transpose, 0},
    {0},
};
