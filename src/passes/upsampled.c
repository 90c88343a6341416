// A convolution of an image whose pixels are repeated, as after a nearest Resize, meets one pixel
// under several taps. With those taps' weights added up, a smaller window serves on the image as
// it was, with filters of their own for each phase: each place in a repeated pixel.
#include "passes/codes.h"

enum {
    LARGEST_FACTOR = 4,
    FEWEST_PIXELS = 512, // with fewer, the time is in the weights, which grow
};

// For the height or the width. Output o is phase (o + shift) % factor of place (o + shift) /
// factor.
typedef struct side {
    int64_t factor, phases, taps, padding, shift;
    tn_dim places;
} side;

static bool repeats_by(tn_value *x, int axis, int64_t factor) {
    if (!tn_is_multiple(x->shape.at[axis], factor)) return false;
    tn_dim size = tn_size(x->ir, factor), within = tn_axis(x->shape.rank, size);
    tn_dims at = tn_axes(tn_dims_set(x->shape, axis, tn_quotient(x->shape.at[axis], size)));
    at.at[axis] = tn_add(tn_times(at.at[axis], factor), within);
    return !(tn_load(x, at)->axes & within->axes);
}

static bool read_side(const tn_node *conv, int k, side *s) {
    tn_value *x = conv->inputs.items[0];
    int64_t before, factor = LARGEST_FACTOR, taps = conv->window.size[k];
    if (conv->window.stride[k] != 1 || conv->window.dilation[k] != 1 ||
        !tn_known(conv->sizes.items[k], &before) || before < 0 || before > taps)
        return false;
    while (factor > 1 && !repeats_by(x, k + 1, factor)) factor--;
    // Or some phases would meet a pixel with a weight of 0, and an infinity would spread.
    if ((taps - 1) % factor) return false;
    *s = (side){.factor = factor,
                .phases = taps > 1 ? factor : 1,
                .taps = (taps - 1) / factor + 1,
                .padding = (before + factor - 1) / factor};
    s->shift = s->padding * factor - before;
    s->places = tn_ceil_quotient(tn_plus(conv->outputs.items[0]->shape.at[k + 1], s->shift),
                                 tn_size(x->ir, factor));
    return true;
}

static bool pays(const tn_target *target, const tn_node *conv, const side sides[2]) {
    // Winograd's method saves as much.
    if (target->winograd && conv->window.size[0] == 3 && conv->window.size[1] == 3) return false;
    tn_dims in = conv->inputs.items[0]->shape, out = conv->outputs.items[0]->shape;
    double channels = (double)tn_hint(in.at[3]), filters = (double)tn_hint(out.at[3]);
    double before = (double)tn_hint(out.at[0]), after = before, pixels = before, area = before;
    for (int k = 0; k < 2; k++) {
        area *= (double)tn_hint(out.at[k + 1]);
        before *= (double)tn_hint(out.at[k + 1]) * (double)conv->window.size[k];
        pixels *= (double)tn_hint(sides[k].places);
        after *= (double)tn_hint(sides[k].places) * (double)(sides[k].phases * sides[k].taps);
    }
    bool has_phases = sides[0].phases * sides[1].phases > 1;
    before = before * channels * filters + area * channels * TN_WRITE_COST;
    after =
        after * channels * filters + area * filters * (has_phases ? TN_COPY_COST : TN_WRITE_COST);
    return sides[0].factor * sides[1].factor > 1 && pixels >= FEWEST_PIXELS &&
           after < 0.85 * before;
}

// Its filters are [phases down, phases across, filters].
static tn_value *phase_weights(tn_value *weights, const side sides[2], tn_dims filters) {
    tn_ir *ir = weights->ir;
    tn_dims shape = TN_DIMS(tn_volume(ir, filters), tn_size(ir, sides[0].taps),
                            tn_size(ir, sides[1].taps), weights->shape.at[3]);
    tn_dims at = tn_axes(shape), filter = tn_unflatten(at.at[0], filters);
    tn_dims index = tn_dims_set(at, 0, filter.at[2]), within = {2, {0}};
    for (int k = 0; k < 2; k++) {
        within.at[k] = tn_fresh_axis(filters.at[k]);
        index.at[k + 1] = tn_subtract(tn_add(tn_times(at.at[k + 1], sides[k].factor), within.at[k]),
                                      filter.at[k]);
    }
    tn_expr *sum = tn_load_padded(weights, index, tn_number(ir, weights->type, 0));
    for (int k = 0; k < 2; k++) sum = tn_reduce(TN_ADD, within.at[k], sum);
    return tn_map(weights->type, shape, sum);
}

static tn_value *without_repeats(tn_value *x, const side sides[2]) {
    tn_dims shape = x->shape;
    for (int k = 0; k < 2; k++)
        shape.at[k + 1] = tn_quotient(shape.at[k + 1], tn_size(x->ir, sides[k].factor));
    tn_dims at = tn_axes(shape);
    for (int k = 0; k < 2; k++) at.at[k + 1] = tn_times(at.at[k + 1], sides[k].factor);
    return tn_map(x->type, shape, tn_load(x, at));
}

static tn_value *convolve_phases(const tn_node *conv, const side sides[2], tn_dims filters) {
    tn_value *const *in = conv->inputs.items, *bias = NULL;
    tn_ir *ir = in[0]->ir;
    tn_window window = conv->window;
    for (int k = 0; k < 2; k++) window.size[k] = sides[k].taps;
    if (conv->inputs.count > 2)
        bias = tn_reshape(tn_expand(in[2], filters), TN_DIMS(tn_volume(ir, filters)));
    tn_value *x = without_repeats(in[0], sides), *weights = phase_weights(in[1], sides, filters);
    tn_value *sums = tn_conv(x, weights, bias, window,
                             TN_DIMS(tn_size(ir, sides[0].padding), tn_size(ir, sides[1].padding)),
                             TN_DIMS(sides[0].places, sides[1].places));
    sums->producer->border = conv->border;
    return sums;
}

void tn_convolve_before_repeating(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_CONV_NODE || !pass->target->fuses || tn_has_slices(node)) return;
    tn_value *weights = node->inputs.items[1], *old = node->outputs.items[0];
    // A target that multiplies 16-bit floats in float32 would lose by weights that are rounded.
    tn_type storage = tn_working_type(pass, pass->target->conv_types, old->type);
    if (!storage || tn_type_bits(storage) > tn_type_bits(old->type)) return;
    side sides[2];
    tn_codes codes;
    if (node->window.groups > 1 || !weights->fixed || !tn_is_float(old->type) ||
        tn_type_bits(old->type) < 16 || tn_stays_float32(pass, old) ||
        !read_side(node, 0, &sides[0]) || !read_side(node, 1, &sides[1]) ||
        !pays(pass->target, node, sides) || tn_read_codes(weights, &codes))
        return;
    tn_ir *ir = pass->ir;
    tn_dims filters =
        TN_DIMS(tn_size(ir, sides[0].phases), tn_size(ir, sides[1].phases), old->shape.at[3]);
    tn_value *sums = convolve_phases(node, sides, filters);
    tn_dims index = tn_axes(old->shape), filter = tn_dims_set(filters, 2, index.at[3]);
    for (int k = 0; k < 2; k++) {
        tn_dim shifted = tn_plus(index.at[k + 1], sides[k].shift);
        filter.at[k] = tn_remainder(shifted, filters.at[k]);
        index.at[k + 1] = tn_quotient(shifted, tn_size(ir, sides[k].factor));
    }
    index.at[3] = tn_flatten(ir, filter, filters);
    tn_value *y = tn_map(old->type, old->shape, tn_load(sums, index));
    // A norm's sweeps want their pixels in order.
    if (tn_readers(pass, old).count > 1) {
        y = tn_pinned_copy(y, y->type);
        y->arrangement = TN_ARRANGED_RESULT;
    }
    tn_replace_value(pass, old, y);
}
