// A convolution pads with code 0, where a quantised image is to be padded with its zero point. So
// the zero point's share of a sum is less at the edges: it goes only with the weights whose taps
// lie on the image. Few places differ in which those are, and a table has each kind's total.
#include "passes/codes.h"

enum { MOST_KINDS = 1024 };

// How many of the first and of the last taps along an axis miss the image.
static void count_misses(const tn_node *conv, int axis, tn_dim misses[2]) {
    const tn_window *window = &conv->window;
    const tn_value *x = conv->inputs.items[0], *y = conv->outputs.items[0];
    tn_dim start = tn_subtract(tn_times(tn_axes(y->shape).at[axis + 1], window->stride[axis]),
                               conv->sizes.items[axis]);
    tn_dim end = tn_plus(start, (window->size[axis] - 1) * window->dilation[axis] + 1);
    tn_dim beyond[] = {tn_times(start, -1), tn_subtract(end, x->shape.at[axis + 1])};
    for (int side = 0; side < 2; side++)
        misses[side] = tn_min(tn_ceil_quotient(tn_max(beyond[side], tn_size(x->ir, 0)),
                                               tn_size(x->ir, window->dilation[axis])),
                              tn_size(x->ir, window->size[axis]));
}

static int64_t at_most(tn_dim misses, int64_t taps) {
    tn_dim bound = tn_upper_bound(misses);
    return bound && bound->high < taps ? bound->high : taps;
}

tn_expr *tn_zero_points_share(const tn_node *conv, tn_expr *zero, tn_expr *weight) {
    const tn_value *weights = conv->inputs.items[1], *y = conv->outputs.items[0];
    tn_ir *ir = y->ir;
    tn_dims index = {.rank = 5}, shape = {.rank = 5}, kernel = weights->shape;
    int64_t kinds = 1;
    for (int k = 0; k < 4; k++) {
        if (k % 2 == 0) count_misses(conv, k / 2, index.at + k);
        int64_t most = at_most(index.at[k], conv->window.size[k / 2]);
        if (most >= MOST_KINDS) return NULL;
        shape.at[k] = tn_size(ir, most + 1);
        kinds *= most + 1;
    }
    if (kinds == 1 || kinds > MOST_KINDS) return NULL;
    index.at[4] = tn_axes(y->shape).at[3];
    shape.at[4] = kernel.at[0];

    tn_dims taps = tn_dims_range(kernel, 0, 3), at = tn_axes(shape);
    tn_dim channel = tn_fresh_axis(kernel.at[3]);
    weight = tn_substitute(weight, tn_dims_append(tn_axes(taps), channel));
    tn_value *by_tap = tn_map(TN_INT32, taps, tn_reduce(TN_ADD, channel, weight));
    tn_dims tap = TN_DIMS(at.at[4], tn_fresh_axis(kernel.at[1]), tn_fresh_axis(kernel.at[2]));
    tn_expr *total = tn_load(by_tap, tap);
    for (int k = 2; k > 0; k--) {
        tn_dim first = at.at[2 * k - 2], end = tn_subtract(kernel.at[k], at.at[2 * k - 1]);
        tn_expr *inside = tn_and(tn_less_equal(first, tap.at[k]), tn_less(tap.at[k], end));
        total = tn_reduce(TN_ADD, tap.at[k], tn_select(inside, total, tn_like(total, 0)));
    }
    tn_expr *share = tn_multiply(tn_cast(total, zero->type), zero);
    return tn_load(tn_pinned_copy(tn_map(zero->type, shape, share), zero->type), index);
}
