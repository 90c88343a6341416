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

// PyTorch joins a tensor of shape [0] to one of any shape, and exports that as it is.
static bool is_placeholder(const tn_value *x) {
    return x->shape.rank == 1 && tn_is(x->shape.at[0], 0);
}

static void lower_concat(tn_lowering *op) {
    tn_value *first = input(op, 0), **parts = TN_NEW(op->ir->arena, tn_value *, op->input_count);
    for (int i = 1; i < op->input_count && is_placeholder(first); i++) first = input(op, i);
    int rank = first->shape.rank, axis = axis_attribute(op, 1, rank), count = 0;
    for (int i = 0; i < op->input_count; i++) {
        if (rank > 1 && is_placeholder(input(op, i))) continue;
        tn_value *part = parts[count++] = input_of_rank(op, i, rank, rank);
        for (int k = 0; k < rank; k++)
            if (k != axis) require_equal(op, first, k, part, k);
    }
    output(op, 0, tn_concat(parts, count, axis));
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

// A table of positions is cut to the input's length, and seldom is too short. Assuming so takes the
// clamps out of every size that follows. An input that reaches past it gets a variant of its own.
static void assume_within_table(tn_value *x, int axis, tn_dim end) {
    enum { LEAST_ROWS = 64 };
    tn_dim extent = x->shape.at[axis];
    if (x->fixed && !x->ir->unoptimized && tn_known(extent, NULL) && extent->low >= LEAST_ROWS)
        tn_hope(tn_inside(end, tn_plus(extent, 1)));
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
        tn_demand(tn_not(tn_equal(step, zero)), "Slice has a step of zero");
        bool forward = tn_ask(tn_less(zero, step), true);
        assume_within_table(x, k, starts[i]);
        assume_within_table(x, k, ends[i]);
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

// A channel of the deep form, as its place in a block and the channel of the spacious form.
static tn_dims block_order(tn_lowering *op, tn_dim row, tn_dim column, tn_dim channel) {
    bool channel_first = choice_attribute(op, "mode", (const char *[]){"DCR", "CRD", NULL});
    return channel_first ? TN_DIMS(channel, row, column) : TN_DIMS(row, column, channel);
}

static tn_dim block_size(tn_lowering *op) {
    int64_t side = required_attribute(op, "blocksize", TN_ATTRIBUTE_INT)->integers[0];
    if (side < 1 || side > INT32_MAX)
        fail(op, "%s's blocksize is %lld", op->node->type, (long long)side);
    return size(op, side);
}

static tn_dim divided_dimension(tn_lowering *op, tn_value *x, int axis, tn_dim divisor) {
    tn_demand(tn_equal(tn_remainder(x->shape.at[axis], divisor), size(op, 0)),
              "%s needs dimension %d of %s to be a multiple of %s", op->node->type, axis,
              shape_text(x), tn_dim_text(divisor));
    return tn_quotient(x->shape.at[axis], divisor);
}

static void lower_depth_to_space(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 4, 4);
    tn_dim side = block_size(op), channels = divided_dimension(op, x, 1, tn_multiply(side, side));
    tn_dims shape = TN_DIMS(x->shape.at[0], channels, tn_multiply(x->shape.at[2], side),
                            tn_multiply(x->shape.at[3], side));
    tn_dims at = tn_axes(shape);
    tn_dims place =
        block_order(op, tn_remainder(at.at[2], side), tn_remainder(at.at[3], side), at.at[1]);
    tn_dims index =
        TN_DIMS(at.at[0], tn_flatten(op->ir, place, block_order(op, side, side, channels)),
                tn_quotient(at.at[2], side), tn_quotient(at.at[3], side));
    output(op, 0, tn_map(x->type, shape, tn_load(x, index)));
}

static void lower_space_to_depth(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 4, 4);
    tn_dim side = block_size(op);
    tn_dims image = TN_DIMS(divided_dimension(op, x, 2, side), divided_dimension(op, x, 3, side));
    tn_dims deep = block_order(op, side, side, x->shape.at[1]);
    tn_dims shape = tn_dims_join(tn_dims_insert(deep, 0, x->shape.at[0]), image);
    tn_dims at = tn_axes(shape);
    int row = choice_attribute(op, "mode", (const char *[]){"DCR", "CRD", NULL}) ? 2 : 1;
    tn_dims index =
        TN_DIMS(at.at[0], at.at[row == 1 ? 3 : 1], tn_add(tn_multiply(at.at[4], side), at.at[row]),
                tn_add(tn_multiply(at.at[5], side), at.at[row + 1]));
    output(op, 0,
           tn_reshape(tn_map(x->type, shape, tn_load(x, index)),
                      tn_dims_join(TN_DIMS(x->shape.at[0], tn_volume(op->ir, deep)), image)));
}

static void lower_reverse_sequence(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, TN_MAX_RANK), *lengths = input_of_rank(op, 1, 1, 1);
    int time = checked_axis(op, integer_attribute(op, "time_axis", 0), 2);
    int batch = checked_axis(op, integer_attribute(op, "batch_axis", 1), 2);
    if (time == batch) fail(op, "ReverseSequence's time_axis and batch_axis are both %d", time);
    require_equal(op, x, batch, lengths, 0);
    tn_dims index = tn_axes(x->shape);
    tn_expr *length = tn_cast(tn_load(lengths, TN_DIMS(index.at[batch])), TN_INT64);
    tn_expr *step = tn_cast(index.at[time], TN_INT64);
    tn_expr *mirrored = tn_subtract(tn_subtract(length, step), tn_like(step, 1));
    index.at[time] =
        tn_checked(tn_select(tn_less(step, length), mirrored, step), x->shape.at[time]);
    output(op, 0, tn_map(x->type, x->shape, tn_load(x, index)));
}

const tn_operator tn_movement_operators[] = {
    {"Concat", lower_concat, 0},       {"DepthToSpace", lower_depth_to_space, 0},
    {"Expand", lower_expand, 0},       {"ReverseSequence", lower_reverse_sequence, 0},
    {"Slice", lower_slice, 0},         {"SpaceToDepth", lower_space_to_depth, 0},
    {"Split", lower_split, 0},         {"Tile", lower_tile, 0},
    {"Transpose", lower_transpose, 0}, {0},
};
