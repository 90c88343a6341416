// Has the prepare plan spread a 3 x 3 convolution's weights to Winograd's 6 x 6 points. The plain
// weights stay, for the sizes at which the direct sum is faster.
#include <math.h>

#include "passes/pass.h"

static bool suits(const tn_pass *pass, const tn_node *conv, const tn_value *packed) {
    const tn_window *window = &conv->window;
    for (int k = 0; k < 2; k++)
        if (window->size[k] != 3 || window->stride[k] != 1 || window->dilation[k] != 1)
            return false;
    const tn_dims *output = &conv->outputs.items[0]->shape;
    int64_t channels, height = tn_hint(output->at[1]), width = tn_hint(output->at[2]);
    // With few patches, reading the larger weights takes longer than the direct sum.
    double patches =
        (double)tn_hint(output->at[0]) * ceil((double)height / 4) * ceil((double)width / 4);
    return pass->target->winograd && packed->fixed && packed->storage == TN_FLOAT32 &&
           window->groups == 1 && tn_known(conv->inputs.items[0]->shape.at[3], &channels) &&
           channels % 16 == 0 && channels >= 32 && channels <= 512 &&
           tn_hint(output->at[3]) >= 32 && patches >= 12 && height > 1 && width > 1;
}

void tn_spread_weights(tn_pass *pass, tn_node *conv) {
    if (conv->primitive != TN_CONV_NODE || !suits(pass, conv, conv->inputs.items[1])) return;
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
