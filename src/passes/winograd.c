// Has the prepare plan spread a 3 x 3 convolution's weights to Winograd's 6 x 6 points. The plain
// weights stay, for the sizes at which the direct sum is faster. A dilated one is first restated
// without its dilation.
#include <math.h>

#include "passes/pass.h"

// For a dilated window, in each of its grids.
static bool suits(const tn_pass *pass, const tn_node *conv) {
    const tn_window *window = &conv->window;
    const tn_dims *output = &conv->outputs.items[0]->shape;
    // With few patches, reading the larger weights takes longer than the direct sum.
    double patches = (double)tn_hint(output->at[0]);
    for (int k = 0; k < 2; k++) {
        double grids = (double)window->dilation[k],
               side = (double)tn_hint(output->at[k + 1]) / grids;
        if (window->size[k] != 3 || window->stride[k] != 1 || side <= (grids > 1 ? 6 : 1))
            return false;
        patches *= grids * ceil(side / 4);
    }
    int64_t channels;
    return pass->target->winograd && conv->inputs.items[1]->fixed && window->groups == 1 &&
           tn_known(conv->inputs.items[0]->shape.at[3], &channels) && channels % 16 == 0 &&
           channels >= 32 && channels <= 512 && tn_hint(output->at[3]) >= 32 && patches >= 12;
}

static bool is_dilated(const tn_node *conv) {
    return conv->window.dilation[0] > 1 || conv->window.dilation[1] > 1;
}

// A dilated window sees one grid of the image's pixels. Each grid becomes an image of its own.
void tn_separate_grids(tn_pass *pass, tn_node *conv) {
    if (conv->primitive != TN_CONV_NODE || !is_dilated(conv) || !suits(pass, conv) ||
        tn_multiplies_codes(conv) || !tn_is_float(conv->outputs.items[0]->type))
        return;
    tn_ir *ir = pass->ir;
    tn_value *x = conv->inputs.items[0], *old = conv->outputs.items[0];
    tn_dims grids = TN_DIMS(x->shape.at[0], tn_size(ir, conv->window.dilation[0]),
                            tn_size(ir, conv->window.dilation[1]));
    tn_dims in = tn_dims_set(x->shape, 0, tn_volume(ir, grids)),
            out = tn_dims_set(old->shape, 0, in.at[0]);
    tn_exprs padding = {0};
    for (int k = 1; k < 3; k++) {
        if (!tn_is_multiple(conv->sizes.items[k - 1], conv->window.dilation[k - 1])) return;
        TN_PUSH(ir->arena, padding, tn_quotient(conv->sizes.items[k - 1], grids.at[k]));
        in.at[k] = tn_ceil_quotient(in.at[k], grids.at[k]);
        out.at[k] = tn_ceil_quotient(out.at[k], grids.at[k]);
    }
    tn_dims pixel = tn_axes(in), grid = tn_unflatten(pixel.at[0], grids),
            place = tn_axes(old->shape);
    tn_dims own = TN_DIMS(place.at[0], NULL, NULL);
    for (int k = 1; k < 3; k++) {
        pixel.at[k] = tn_add(tn_multiply(pixel.at[k], grids.at[k]), grid.at[k]);
        own.at[k] = tn_remainder(place.at[k], grids.at[k]);
        place.at[k] = tn_quotient(place.at[k], grids.at[k]);
    }
    pixel.at[0] = grid.at[0];
    place.at[0] = tn_flatten(ir, own, grids);
    tn_value *images = tn_map(x->type, in, tn_load_padded(x, pixel, tn_number(ir, x->type, 0)));
    tn_node *clone = tn_clone_node(ir, conv);
    clone->inputs.items[0] = images;
    clone->sizes = padding;
    clone->window.dilation[0] = clone->window.dilation[1] = 1;
    tn_value *sums = tn_new_output(ir, clone, old->type, out);
    tn_replace_value(pass, old, tn_map(old->type, old->shape, tn_load(sums, place)));
}

void tn_spread_weights(tn_pass *pass, tn_node *conv) {
    if (conv->primitive != TN_CONV_NODE || is_dilated(conv) || !suits(pass, conv) ||
        conv->inputs.items[1]->storage != TN_FLOAT32)
        return;
    tn_value *packed = conv->inputs.items[1];
    tn_ir *ir = pass->ir;
    tn_value *factors =
        tn_new_constant(ir, TN_FLOAT64, 2, (int64_t[]){6, 3}, pass->target->winograd, true);
    tn_dim panels = packed->shape.at[0], three = tn_size(ir, 3), six = tn_size(ir, 6);
    tn_dim plane = tn_multiply(conv->inputs.items[0]->shape.at[3], packed->shape.at[2]);
    tn_value *taps = tn_reshape(packed, TN_DIMS(panels, three, three, plane));

    tn_dims shape = TN_DIMS(tn_times(panels, 45), plane), at = tn_axes(shape);
    tn_dim own = tn_times(panels, 9);
    tn_dims point =
        tn_unflatten(tn_max(tn_subtract(at.at[0], own), tn_size(ir, 0)), TN_DIMS(panels, six, six));
    tn_expr *sum = tn_number(ir, TN_FLOAT64, 0);
    for (int tap = 0; tap < 9; tap++) {
        tn_dim y = tn_size(ir, tap / 3), x = tn_size(ir, tap % 3);
        tn_expr *factor = tn_multiply(tn_load(factors, TN_DIMS(point.at[1], y)),
                                      tn_load(factors, TN_DIMS(point.at[2], x)));
        tn_expr *weight = tn_load(taps, TN_DIMS(point.at[0], y, x, at.at[1]));
        sum = tn_add(sum, tn_multiply(factor, tn_cast(weight, TN_FLOAT64)));
    }
    tn_expr *body =
        tn_choose(tn_less(at.at[0], own), tn_load_flat(packed, tn_flatten(ir, at, shape)),
                  tn_cast(sum, TN_FLOAT32));
    conv->spread = true;
    tn_value *both = tn_pinned_copy(tn_map(TN_FLOAT32, shape, body), TN_FLOAT32);
    conv->inputs.items[1] = tn_reshape(both, tn_dims_set(packed->shape, 0, tn_times(panels, 5)));
}
