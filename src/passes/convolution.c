// Convolutions that are better done as something else, and the two general ways to do any of them.
#include "passes/codes.h"

// With fewer, an input is copied in any case, into the form that pads least.
enum { FEW_CHANNELS = 16 };

// How many windows must cover each pixel for a copy of the input to pay.
enum { LEAST_OVERLAP = 4 };

typedef struct convolution {
    tn_ir *ir;
    const tn_node *node;
    const tn_window *window;
    tn_value *x, *weights, *bias, *y;
} convolution;

static convolution read_convolution(const tn_node *node) {
    tn_value *const *in = node->inputs.items;
    return (convolution){in[0]->ir,
                         node,
                         &node->window,
                         in[0],
                         in[1],
                         node->inputs.count > 2 ? in[2] : NULL,
                         node->outputs.items[0]};
}

// The input under tap (r, s) of the window for output pixel (n, y, x), in the given channel.
static tn_expr *load_tap(const convolution *c, tn_dims pixel, tn_dims tap, tn_dim channel) {
    tn_expr *inside = tn_boolean(c->ir, true);
    for (int k = 0; k < 2; k++) {
        pixel.at[k + 1] = tn_subtract(tn_add(tn_times(pixel.at[k + 1], c->window->stride[k]),
                                             tn_times(tap.at[k], c->window->dilation[k])),
                                      c->node->sizes.items[k]);
        inside = tn_and(inside, tn_inside(pixel.at[k + 1], c->x->shape.at[k + 1]));
    }
    return tn_choose(inside, tn_load(c->x, tn_dims_append(pixel, channel)),
                     tn_number(c->ir, c->x->type, 0));
}

static tn_value *with_bias(const convolution *c, tn_expr *sum) {
    if (c->bias) sum = tn_add(sum, tn_load_broadcast(c->bias, c->y->shape));
    return tn_map(c->y->type, c->y->shape, sum);
}

tn_value *tn_conv_by_map(const tn_pass *pass, const tn_node *conv) {
    convolution c = read_convolution(conv);
    tn_dims at = tn_axes(c.y->shape), kernel = c.weights->shape;
    tn_dims tap = TN_DIMS(tn_fresh_axis(kernel.at[1]), tn_fresh_axis(kernel.at[2]),
                          tn_fresh_axis(kernel.at[3]));
    tn_dim group =
        tn_quotient(at.at[3], tn_quotient(kernel.at[0], tn_size(c.ir, c.window->groups)));
    // With the output channel last in the weights too, neighbouring outputs read neighbouring
    // weights.
    tn_type storage = tn_working_type(pass, pass->target->conv_types, c.weights->type);
    if (!storage || tn_stays_float32(pass, c.y)) storage = tn_wide_type(c.weights->type);
    tn_value *weights = tn_pinned_copy(tn_move_axis(c.weights, 0, 3), storage);
    tn_expr *sum = tn_multiply(load_tap(&c, tn_dims_range(at, 0, 3), tap,
                                        tn_add(tn_multiply(group, kernel.at[3]), tap.at[2])),
                               tn_load(weights, tn_dims_append(tap, at.at[3])));
    for (int k = 2; k >= 0; k--) sum = tn_reduce(TN_ADD, tap.at[k], sum);
    return with_bias(&c, sum);
}

static bool has_channels_last(tn_value *x) {
    tn_dims at = tn_axes(x->shape);
    tn_expr *load = tn_load(x, at);
    if (load->op != TN_LOAD || load->value->producer) return true;
    tn_dim stride = tn_stride(tn_flatten(x->ir, tn_load_index(load), load->value->shape), at.at[3]);
    return !stride || tn_is(stride, 1);
}

tn_value *tn_conv_by_matmul(const tn_node *conv) {
    convolution c = read_convolution(conv);
    tn_ir *ir = c.ir;
    tn_dim groups = tn_size(ir, c.window->groups), width = c.weights->shape.at[3];
    tn_dim outputs = tn_quotient(c.weights->shape.at[0], groups),
           depth = tn_span(ir, c.weights->shape, 1, 4);

    // A patch is ordered as the input is, so that gathering it reads runs of neighbours.
    int channel = has_channels_last(c.x) ? 2 : 0;
    tn_value *weights = tn_move_axis(c.weights, 3, 1 + channel);
    tn_dims shape = tn_dims_join(tn_dims_insert(tn_dims_range(c.y->shape, 0, 3), 0, groups),
                                 tn_dims_range(weights->shape, 1, 4));
    tn_dims at = tn_axes(shape), place = tn_dims_range(at, 4, 7);
    tn_value *patches = tn_map(c.x->type, shape,
                               load_tap(&c, tn_dims_range(at, 1, 4), tn_dims_remove(place, channel),
                                        tn_add(tn_multiply(at.at[0], width), place.at[channel])));

    tn_value *product =
        tn_matmul(tn_reshape(patches, TN_DIMS(groups, tn_span(ir, c.y->shape, 0, 3), depth)),
                  tn_move_axis(tn_reshape(weights, TN_DIMS(groups, outputs, depth)), 1, 2));
    tn_value *y = tn_reshape(tn_move_axis(product, 0, 1), c.y->shape);
    return with_bias(&c, tn_load(y, tn_axes(y->shape)));
}

// Makes the channels a multiple of `alignment`. Each cell of stride by stride pixels first becomes
// one pixel, so that the few channels of an image need little padding.
static tn_value *with_aligned_channels(const convolution *c, int alignment) {
    tn_ir *ir = c->ir;
    tn_window window = *c->window;
    tn_dims cell = TN_DIMS(tn_size(ir, 1), tn_size(ir, 1), c->x->shape.at[3]);
    tn_dims image = c->x->shape, kernel = c->weights->shape;
    for (int k = 0; k < 2; k++) {
        if (window.dilation[k] == 1 && window.stride[k] <= window.size[k]) {
            cell.at[k] = tn_size(ir, window.stride[k]);
            window.size[k] = (window.size[k] + window.stride[k] - 1) / window.stride[k];
            window.stride[k] = 1;
        }
        kernel.at[k + 1] = tn_size(ir, window.size[k]);
        image.at[k + 1] = tn_plus(tn_times(tn_plus(c->y->shape.at[k + 1], -1), window.stride[k]),
                                  (window.size[k] - 1) * window.dilation[k] + 1);
    }
    tn_dim channels = tn_volume(ir, cell);
    image.at[3] = kernel.at[3] =
        tn_times(tn_ceil_quotient(channels, tn_size(ir, alignment)), alignment);

    tn_value *operands[2] = {c->x, c->weights};
    for (int i = 0; i < 2; i++) {
        tn_dims shape = i ? kernel : image, index = tn_axes(shape);
        tn_expr *real = tn_less(index.at[3], channels), *zero = tn_number(ir, c->x->type, 0);
        tn_dims place = tn_unflatten(index.at[3], cell);
        index.at[3] = place.at[2];
        for (int k = 0; k < 2; k++) {
            index.at[k + 1] = tn_add(tn_multiply(index.at[k + 1], cell.at[k]), place.at[k]);
            if (!i) index.at[k + 1] = tn_subtract(index.at[k + 1], c->node->sizes.items[k]);
        }
        operands[i] = tn_map(c->x->type, shape,
                             tn_choose(real, tn_load_padded(operands[i], index, zero), zero));
    }
    return tn_conv(operands[0], operands[1], c->bias, window,
                   TN_DIMS(tn_size(ir, 0), tn_size(ir, 0)), tn_dims_range(c->y->shape, 1, 3));
}

// Whether the windows tile the input, so that gathering the patches copies nothing twice.
static bool tiles_input(const convolution *c) {
    for (int k = 0; k < 2; k++)
        if (c->window->size[k] != c->window->stride[k] || !tn_is(c->node->sizes.items[k], 0) ||
            (c->window->size[k] > 1 && c->window->dilation[k] > 1))
            return false;
    return true;
}

// Whether the target reads such patches where they lie as fast as it would a copy of them.
static bool reads_tiles_in_place(const tn_pass *pass, const convolution *c) {
    const int64_t *size = c->window->size, widest = pass->target->widest_tile;
    tn_type storage = tn_working_type(pass, pass->target->conv_types, c->x->type);
    return size[0] <= widest && size[1] <= widest && size[0] * size[1] > 1 &&
           tn_is_tiled(pass->target, storage) && has_channels_last(c->x) &&
           tn_is_multiple(c->x->shape.at[3], pass->target->tiled_channels);
}

static double covered_pixels(const tn_window *window) {
    double pixels = 1;
    for (int k = 0; k < 2; k++)
        pixels *= (double)(window->size[k] - 1) * (double)window->dilation[k] + 1;
    return pixels;
}

bool tn_is_depthwise(const tn_node *conv) {
    const tn_dims *kernel = &conv->inputs.items[1]->shape;
    return tn_is(kernel->at[3], (double)tn_slicing_of(conv).taps) &&
           tn_is(kernel->at[0], (double)conv->window.groups);
}

bool tn_takes_depthwise(const tn_target *target, const tn_node *conv) {
    tn_window held = conv->window;
    if (target->depthwise_by_rows && held.dilation[0] == 1 && held.dilation[1] == 1)
        held.size[0] = 1;
    return tn_is_depthwise(conv) && covered_pixels(&held) <= (double)target->depthwise_window;
}

// A few filters for each channel are one for each channel of a repeated input. NULL for more.
static tn_value *with_channels_repeated(const convolution *c) {
    enum { MOST_FILTERS = 8 };
    int64_t filters;
    if (!tn_known(c->weights->shape.at[0], &filters) || filters < 1 ||
        filters / c->window->groups > MOST_FILTERS)
        return NULL;
    tn_dims shape = tn_dims_set(c->x->shape, 3, c->weights->shape.at[0]), at = tn_axes(shape);
    at.at[3] = tn_quotient(at.at[3], tn_size(c->ir, filters / c->window->groups));
    tn_window window = *c->window;
    window.groups = filters;
    return tn_conv(tn_map(c->x->type, shape, tn_load(c->x, at)), c->weights, c->bias, window,
                   TN_DIMS(c->node->sizes.items[0], c->node->sizes.items[1]),
                   tn_dims_range(c->y->shape, 1, 3));
}

// A blur or a FIR filter leaves a panel nearly empty. As a map, its vectors run along the rows.
static bool is_plain_filter(const tn_pass *pass, const convolution *c) {
    enum { MOST_FILTERS = 3, SMALL_WINDOW = 9, LEAST_ROW = 128 };
    bool is_small = (double)c->window->size[0] * (double)c->window->size[1] <= SMALL_WINDOW;
    tn_codes codes;
    return pass->target->panel && c->y->type == TN_FLOAT32 && tn_is(c->x->shape.at[3], 1) &&
           c->weights->shape.at[0]->high <= (is_small ? MOST_FILTERS : 1) &&
           c->window->stride[1] == 1 && tn_hint(c->y->shape.at[2]) >= LEAST_ROW &&
           !tn_read_codes(c->weights, &codes);
}

// Float32 pixels are not joined, since that spreads a NaN. A tile of theirs is then nearly all
// padding.
static bool wastes_tiles(const tn_pass *pass, const convolution *c) {
    enum { MOST_PAIRS = 9 }; // of a channel and a filter
    tn_codes codes;
    return pass->target->joining_types && c->window->groups == 1 &&
           tn_working_type(pass, pass->target->conv_types, c->y->type) == TN_FLOAT32 &&
           (double)c->x->shape.at[3]->high * (double)c->weights->shape.at[0]->high <= MOST_PAIRS &&
           c->window->stride[1] == 1 && !tn_read_codes(c->weights, &codes);
}

void tn_simplify_convolution(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_CONV_NODE || tn_has_slices(node)) return;
    convolution c = read_convolution(node);
    int alignment = pass->target->alignment;
    if (is_plain_filter(pass, &c) || wastes_tiles(pass, &c)) {
        tn_replace_value(pass, c.y, tn_conv_by_map(pass, node));
    } else if (c.window->groups > 1) {
        bool fits = covered_pixels(c.window) <= (double)pass->target->depthwise_window;
        if (!tn_is(c.weights->shape.at[3], 1) || tn_takes_depthwise(pass->target, node)) return;
        bool overlaps = (double)c.window->size[0] * (double)c.window->size[1] >=
                        LEAST_OVERLAP * (double)c.window->stride[0] * (double)c.window->stride[1];
        int least = pass->target->repeated_channels;
        bool repeats = fits && overlaps && least && c.window->groups >= least &&
                       (!pass->target->panel || has_channels_last(c.x));
        tn_value *repeated = repeats ? with_channels_repeated(&c) : NULL;
        tn_replace_value(pass, c.y, repeated ? repeated : tn_conv_by_map(pass, node));
    } else if (tiles_input(&c) && !reads_tiles_in_place(pass, &c)) {
        tn_replace_value(pass, c.y, tn_conv_by_matmul(node));
    } else if (!tn_is_multiple(c.x->shape.at[3], alignment) &&
               c.x->shape.at[3]->low < FEW_CHANNELS) {
        tn_replace_value(pass, c.y, with_aligned_channels(&c, alignment));
    }
}
