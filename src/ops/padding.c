// Operators that surround, crop or mask a tensor with a filler.
#include "ops/lowering.h"

typedef enum pad_mode { CONSTANT, REFLECT, EDGE, WRAP } pad_mode;

// The axes that an argument of `count` entries speaks of: those given, or else all.
static int *named_axes(tn_lowering *op, tn_integers axes, int rank, int *count) {
    axis_mask(op, axes, rank);
    *count = axes.count < 0 ? rank : axes.count;
    int *named = TN_NEW(op->ir->arena, int, *count);
    for (int i = 0; i < *count; i++)
        named[i] = axes.count < 0 ? i : checked_axis(op, axes.at[i], rank);
    return named;
}

// Mirrors about the first and last elements. One bounce on each side needs no division.
static tn_dim reflected(tn_dim position, tn_dim length, tn_dim margin) {
    tn_dim period = tn_times(tn_plus(length, -1), 2);
    tn_expr *once = tn_less(margin, length);
    if (!(once->holds & TN_HAS_LATE_SYMBOL) && tn_ask(once, true))
        position = tn_unary(TN_ABS, position);
    else
        position = tn_remainder(position, tn_max(period, tn_like(period, 1)));
    return tn_min(position, tn_subtract(period, position));
}

// The element of x that padding repeats. A negative pad crops first.
static tn_dim repeated(tn_lowering *op, pad_mode mode, tn_value *x, int axis, tn_dim at,
                       tn_dim before, tn_dim after) {
    tn_dim zero = size(op, 0), margin = tn_max(tn_max(before, after), zero);
    if (margin == zero) return tn_subtract(at, before);
    tn_dim start = tn_max(tn_times(before, -1), zero);
    tn_dim length = tn_add(tn_subtract(x->shape.at[axis], start), tn_min(after, zero));
    tn_demand(tn_or(tn_less(zero, length), tn_equal(margin, zero)),
              "Pad has no element to repeat in dimension %d of %s", axis, shape_text(x));
    length = tn_max(length, size(op, 1));
    tn_dim position = tn_subtract(at, tn_max(before, zero));
    return tn_add(start, mode == REFLECT ? reflected(position, length, margin)
                         : mode == WRAP  ? tn_remainder(position, length)
                                         : tn_clamp(position, zero, tn_plus(length, -1)));
}

static void lower_pad(tn_lowering *op) {
    tn_value *x = input(op, 0);
    pad_mode mode = (pad_mode)choice_attribute(
        op, "mode", (const char *[]){"constant", "reflect", "edge", "wrap", NULL});
    int count, pad_count;
    const int *axes = named_axes(op, integers_argument(op, 3, "axes"), x->shape.rank, &count);
    const tn_dim *pads = sizes_argument(op, 1, op->opset < 2 ? "paddings" : "pads", &pad_count);
    if (pad_count != 2 * count)
        fail(op, "Pad has %d pads for %d axes, and needs two for each", pad_count, count);

    tn_dims shape = x->shape, index = tn_axes(shape);
    for (int i = 0; i < count; i++) {
        int k = axes[i];
        tn_dim before = pads[i], after = pads[count + i];
        tn_dim extent = tn_add(shape.at[k], tn_add(before, after));
        shape.at[k] = checked_shape(op, &extent, 1).at[0];
        tn_dim at = tn_axis(k, shape.at[k]);
        index.at[k] = mode == CONSTANT ? tn_subtract(at, before)
                                       : repeated(op, mode, x, k, at, before, after);
    }
    tn_expr *filler = optional_input(op, 2)
                          ? tn_load_scalar(input(op, 2))
                          : tn_number(op->ir, x->type, float_attribute(op, "value", 0));
    tn_expr *body = mode == CONSTANT ? tn_load_padded(x, index, filler) : tn_load(x, index);
    output(op, 0, tn_map(x->type, shape, body));
}

static void lower_center_crop_pad(tn_lowering *op) {
    tn_value *x = input(op, 0);
    int count, size_count;
    const int *axes = named_axes(op, integers_attribute(op, "axes"), x->shape.rank, &count);
    const tn_dim *sizes = tn_sizes_of(input(op, 1), &size_count);
    if (size_count != count) fail(op, "CenterCropPad has %d sizes for %d axes", size_count, count);

    tn_dims wanted = checked_shape(op, sizes, count), shape = x->shape, index = tn_axes(shape);
    for (int i = 0; i < count; i++) {
        int k = axes[i];
        tn_dim excess = tn_subtract(shape.at[k], wanted.at[i]), zero = size(op, 0);
        tn_dim cropped = tn_quotient(tn_max(excess, zero), size(op, 2));
        tn_dim padded = tn_quotient(tn_max(tn_times(excess, -1), zero), size(op, 2));
        shape.at[k] = wanted.at[i];
        index.at[k] = tn_add(tn_axis(k, shape.at[k]), tn_subtract(cropped, padded));
    }
    output(op, 0, tn_map(x->type, shape, tn_load_padded(x, index, tn_number(op->ir, x->type, 0))));
}

static void lower_trilu(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, TN_MAX_RANK);
    tn_dims at = tn_axes(x->shape);
    tn_expr *diagonal = tn_cast(tn_subtract(at.at[at.rank - 1], at.at[at.rank - 2]), TN_INT64);
    tn_expr *k = optional_input(op, 1) ? tn_load_scalar(input(op, 1)) : tn_like(diagonal, 0);
    tn_expr *kept =
        integer_attribute(op, "upper", 1) ? tn_less_equal(k, diagonal) : tn_less_equal(diagonal, k);
    output(op, 0,
           tn_map(x->type, x->shape, tn_select(kept, element(x), tn_number(op->ir, x->type, 0))));
}

// An index that is out of range gives a row that is all off.
static void lower_one_hot(tn_lowering *op) {
    tn_value *indices = input(op, 0), *values = input(op, 2);
    tn_demand(tn_equal(tn_volume(op->ir, values->shape), size(op, 2)),
              "OneHot's values have shape %s, and must be [off, on]", shape_text(values));
    tn_dim depth = size_from(tn_load_scalar(input(op, 1)));
    depth = checked_shape(op, &depth, 1).at[0];
    int axis = axis_attribute(op, -1, indices->shape.rank + 1);
    tn_dims shape = tn_dims_insert(indices->shape, axis, depth), at = tn_axes(shape);
    tn_expr *index = tn_cast(tn_load(indices, tn_dims_remove(at, axis)), TN_INT64);
    tn_expr *on = tn_or(tn_equal(index, tn_cast(at.at[axis], TN_INT64)),
                        tn_equal(index, tn_cast(tn_subtract(at.at[axis], depth), TN_INT64)));
    tn_expr *body =
        tn_select(on, tn_load_flat(values, size(op, 1)), tn_load_flat(values, size(op, 0)));
    output(op, 0, tn_map(values->type, shape, body));
}

const tn_operator tn_padding_operators[] = {
    {"CenterCropPad", lower_center_crop_pad, 0},
    {"OneHot", lower_one_hot, 0},
    {"Pad", lower_pad, 0},
    {"Trilu", lower_trilu, 0},
    {0},
};
