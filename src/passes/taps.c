// A convolution with a few filters, as at the end of an upscaler or a vocoder, leaves most of a
// panel empty. Each tap of a filter becomes a filter of its own there, and a map adds up their
// results, each from its tap's place.
#include "passes/codes.h"

// With fewer, the map costs what the convolution saves.
enum { FEWEST_CHANNELS = 16, FEWEST_PIXELS = 4096 };
enum { MOST_FILTERS = 6, MOST_SHRINKING = 3 };

// Along the height and the width: all of the window's taps, or 1. False if neither side is taken.
static bool choose_taps(const tn_target *target, const tn_node *conv, int64_t taps[2]) {
    int64_t filters;
    if (!tn_known(conv->outputs.items[0]->shape.at[3], &filters) || filters < 1 ||
        filters > MOST_FILTERS)
        return false;
    for (int k = 1; k >= 0; k--) {
        int64_t size = conv->window.size[k];
        bool takes = conv->window.stride[k] == 1 && size <= target->panel / filters;
        taps[k] = takes ? size : 1;
        filters *= taps[k];
    }
    return taps[0] * taps[1] > 1;
}

// Its filters are `filters`: [taps down, taps across, the convolution's own].
static tn_value *convolve_taps(const tn_node *conv, tn_dims filters) {
    tn_value *x = conv->inputs.items[0], *weights = conv->inputs.items[1];
    tn_ir *ir = x->ir;
    tn_window window = conv->window;
    tn_dims padding = TN_DIMS(conv->sizes.items[0], conv->sizes.items[1]);
    tn_dims size = tn_dims_range(conv->outputs.items[0]->shape, 1, 3);
    tn_dims shape = tn_dims_set(weights->shape, 0, tn_volume(ir, filters));
    for (int k = 0; k < 2; k++) {
        if (tn_is(filters.at[k], 1)) continue;
        window.size[k] = window.dilation[k] = 1;
        shape.at[k + 1] = tn_size(ir, 1);
        padding.at[k] = tn_size(ir, 0);
        size.at[k] = x->shape.at[k + 1];
    }
    tn_dims at = tn_axes(shape), filter = tn_unflatten(at.at[0], filters);
    at.at[0] = filter.at[2];
    for (int k = 0; k < 2; k++) at.at[k + 1] = tn_add(at.at[k + 1], filter.at[k]);
    weights = tn_map(weights->type, shape, tn_load(weights, at));
    tn_value *sums = tn_conv(x, weights, NULL, window, padding, size);
    sums->producer->border = conv->border;
    return sums;
}

void tn_unfold_taps(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_CONV_NODE || tn_has_slices(node)) return;
    tn_ir *ir = pass->ir;
    tn_value *x = node->inputs.items[0], *weights = node->inputs.items[1];
    tn_value *old = node->outputs.items[0];
    // Stored narrower, the taps' sums would lose what cancels among them.
    bool is_float32 = old->type == TN_FLOAT32 && tn_narrow_type(pass, node->origin) == TN_FLOAT32;
    int64_t taps[2];
    tn_codes codes;
    if (node->window.groups > 1 || !weights->fixed || !is_float32 ||
        tn_hint(tn_span(ir, old->shape, 1, 3)) <
            tn_hint(tn_span(ir, x->shape, 1, 3)) / MOST_SHRINKING ||
        x->shape.at[3]->low < FEWEST_CHANNELS ||
        tn_hint(tn_span(ir, old->shape, 0, 3)) < FEWEST_PIXELS ||
        !choose_taps(pass->target, node, taps) || tn_read_codes(weights, &codes))
        return;
    tn_dims filters = TN_DIMS(tn_size(ir, taps[0]), tn_size(ir, taps[1]), old->shape.at[3]);
    tn_value *sums = convolve_taps(node, filters);
    tn_expr *zero = tn_number(ir, old->type, 0);
    tn_expr *total =
        node->inputs.count > 2 ? tn_load_broadcast(node->inputs.items[2], old->shape) : zero;
    for (int64_t i = 0; i < taps[0] * taps[1]; i++) {
        tn_dims index = tn_axes(old->shape);
        const int64_t tap[] = {i / taps[1], i % taps[1]};
        for (int k = 0; k < 2; k++)
            if (taps[k] > 1)
                index.at[k + 1] =
                    tn_subtract(tn_plus(index.at[k + 1], tap[k] * node->window.dilation[k]),
                                node->sizes.items[k]);
        index.at[3] = tn_add(tn_times(filters.at[2], i), index.at[3]);
        total = tn_add(total, tn_load_padded(sums, index, zero));
    }
    tn_replace_value(pass, old, tn_map(old->type, old->shape, total));
}
