// A three-dimensional convolution stays one only where the target's own kernels take it as it is.
// Any other becomes two-dimensional, over a copy that has the window's slices as more channels.
#include "passes/codes.h"

// Products of codes have no form with slices.
static bool keeps_slices(const tn_pass *pass, const tn_node *node) {
    const tn_value *x = node->inputs.items[0];
    tn_value *weights = node->inputs.items[1];
    const tn_target *target = pass->target;
    tn_type storage = tn_working_type(pass, target->conv_types, x->type);
    int64_t channels;
    tn_codes codes;
    if (!target->sliced_channels || !storage || tn_type_bits(x->type) < 16 ||
        !tn_known(x->shape.at[3], &channels) || tn_read_codes(weights, &codes))
        return false;
    if (node->window.groups > 1) return tn_takes_depthwise(target, node);
    return tn_is_tiled(target, storage) && channels >= target->sliced_channels &&
           channels % target->alignment == 0 && tn_known(weights->shape.at[3], NULL) &&
           (weights->fixed || storage != TN_FLOAT32);
}

void tn_stack_slices(tn_pass *pass, tn_node *node) {
    if (!tn_has_slices(node) || keeps_slices(pass, node)) return;
    tn_slicing slicing = tn_slicing_of(node);
    tn_value **x = &node->inputs.items[0];
    tn_dims volumes = tn_dims_insert(tn_dims_set((*x)->shape, 0, slicing.in), 0, slicing.volumes);
    *x = tn_stacked_slices(tn_reshape(*x, volumes), slicing, node->window.groups);
    node->window.size[2] = node->window.stride[2] = node->window.dilation[2] = 0;
    node->sizes.count = 2;
}
