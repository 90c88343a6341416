// Convolutions. The primitive is two-dimensional and has its channels last; the views that adapt
// ONNX's order cancel between one convolution and the next.
#include "ops/window.h"

static tn_value *channels_last(tn_value *x) {
    return tn_move_axis(x, 1, x->shape.rank - 1);
}

// Folds the first spatial axis away: each of its output positions becomes an image of the batch,
// and each of its kernel's taps more channels. x is [N, D, ..., C] and the weights [K, T, ..., C /
// groups].
static void fold_first_axis(tn_value **x, tn_value **weights, const tn_sliding *window, int axis,
                            int64_t groups) {
    tn_ir *ir = (*x)->ir;
    int last = (*x)->shape.rank - 1;
    tn_dim taps = window->kernel.at[axis], width = (*weights)->shape.at[last];
    tn_dims middle = tn_dims_range((*x)->shape, 2, last);
    tn_dims shape =
        tn_dims_join(tn_dims_join(TN_DIMS((*x)->shape.at[0], window->size.at[axis]), middle),
                     TN_DIMS(tn_size(ir, groups), taps, width));
    tn_dims at = tn_axes(shape), index = tn_dims_range(at, 0, last + 1);
    index.at[1] = tn_subtract(tn_add(tn_times(at.at[1], window->strides[axis]),
                                     tn_times(at.at[last + 1], window->dilations[axis])),
                              window->before.at[axis]);
    index.at[last] = tn_add(tn_multiply(at.at[last], width), at.at[last + 2]);
    tn_value *stacked =
        tn_map((*x)->type, shape, tn_load_padded(*x, index, tn_number(ir, (*x)->type, 0)));
    *x = tn_reshape(stacked, tn_dims_append(tn_dims_insert(middle, 0, tn_span(ir, shape, 0, 2)),
                                            tn_span(ir, shape, last, last + 3)));
    tn_value *moved = tn_move_axis(*weights, 1, last - 1);
    *weights = tn_reshape(
        moved, tn_dims_append(tn_dims_range(moved->shape, 0, last - 1), tn_multiply(taps, width)));
}

static void check_operands(tn_lowering *op, tn_value *x, tn_value *weights, tn_value *bias,
                           int64_t groups) {
    if (x->shape.rank < 3 || weights->shape.rank != x->shape.rank || x->type != weights->type)
        fail(op, "%s's weights, %s %s, do not go with its input, %s %s", op->node->type,
             tn_type_name(weights->type), shape_text(weights), tn_type_name(x->type),
             shape_text(x));
    if (groups < 1 ||
        !tn_require(tn_equal(x->shape.at[1], tn_times(weights->shape.at[1], groups))) ||
        !tn_require(tn_equal(tn_remainder(weights->shape.at[0], size(op, groups)), size(op, 0))))
        fail(op, "%s's weights %s, in %lld group(s), do not fit the channels of its input %s",
             op->node->type, shape_text(weights), (long long)groups, shape_text(x));
    if (bias && bias->shape.rank != 1)
        fail(op, "%s's bias has shape %s, not one dimension", op->node->type, shape_text(bias));
    if (bias) require_equal(op, bias, 0, weights, 0);
}

tn_value *tn_convolve(tn_lowering *op, tn_value *x, tn_value *weights, tn_value *bias) {
    int64_t groups = integer_attribute(op, "group", 1);
    check_operands(op, x, weights, bias, groups);
    int rank = x->shape.rank - 2;
    tn_dims kernel = tn_dims_range(weights->shape, 2, rank + 2);
    for (int k = 0; k < rank; k++) kernel.at[k] = size(op, tn_settle(kernel.at[k]));
    tn_sliding sliding = tn_read_window(op, x, kernel);
    tn_dims shape =
        tn_dims_append(tn_dims_insert(sliding.size, 0, x->shape.at[0]), weights->shape.at[0]);

    x = channels_last(x);
    weights = channels_last(weights);
    for (int k = 0; k < rank - 2; k++) fold_first_axis(&x, &weights, &sliding, k, groups);
    if (rank == 1) {
        x = tn_reshape(x, tn_dims_insert(x->shape, 1, size(op, 1)));
        weights = tn_reshape(weights, tn_dims_insert(weights->shape, 1, size(op, 1)));
    }
    tn_window window = {{1, 1}, {1, 1}, {1, 1}, groups};
    tn_dims padding = TN_DIMS(size(op, 0), size(op, 0)), extent = TN_DIMS(size(op, 1), size(op, 1));
    for (int to = 1, from = rank - 1; to >= 0 && from >= 0; to--, from--) {
        window.size[to] = kernel.at[from]->constant.integer;
        window.stride[to] = sliding.strides[from];
        window.dilation[to] = sliding.dilations[from];
        padding.at[to] = sliding.before.at[from];
        extent.at[to] = sliding.size.at[from];
    }
    tn_value *y = tn_conv(x, weights, bias, window, padding, extent);
    return tn_move_axis(tn_reshape(y, shape), rank + 1, 1);
}

static void lower_conv(tn_lowering *op) {
    output(op, 0, tn_convolve(op, input(op, 0), input(op, 1), optional_input(op, 2)));
}

const tn_operator tn_convolution_operators[] = {
    {"Conv", lower_conv, 0},
    {0},
};
