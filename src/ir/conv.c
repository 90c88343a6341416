// Builds CONV nodes, and says what their slices mean.
#include "ir/tensor.h"

static tn_node *new_conv(tn_value *x, tn_value *weights, tn_value *bias, tn_window window,
                         tn_dims padding) {
    if (bias) bias = tn_convert_value(bias, tn_wide_type(bias->type));
    tn_node *node = tn_new_node(x->ir, TN_CONV_NODE, 3, (tn_value *[]){x, weights, bias});
    node->window = window;
    for (int k = 0; k < 2; k++) TN_PUSH(x->ir->arena, node->sizes, padding.at[k]);
    return node;
}

tn_value *tn_conv(tn_value *x, tn_value *weights, tn_value *bias, tn_window window, tn_dims padding,
                  tn_dims size) {
    return tn_new_output(x->ir, new_conv(x, weights, bias, window, padding), x->type,
                         TN_DIMS(x->shape.at[0], size.at[0], size.at[1], weights->shape.at[0]));
}

tn_value *tn_sliced_conv(tn_value *x, tn_value *weights, tn_value *bias, tn_window window,
                         tn_dims padding, tn_dims size, tn_slicing slicing) {
    window.size[2] = slicing.taps;
    window.stride[2] = slicing.stride;
    window.dilation[2] = slicing.dilation;
    tn_dims images = tn_dims_set(tn_dims_remove(x->shape, 0), 0, tn_span(x->ir, x->shape, 0, 2));
    tn_node *node = new_conv(tn_reshape(x, images), weights, bias, window, padding);
    tn_dim sizes[] = {slicing.padding, slicing.volumes, slicing.in, slicing.out};
    for (int i = 0; i < TN_COUNT(sizes); i++) TN_PUSH(x->ir->arena, node->sizes, sizes[i]);
    return tn_new_output(x->ir, node, x->type,
                         TN_DIMS(tn_multiply(slicing.volumes, slicing.out), size.at[0], size.at[1],
                                 weights->shape.at[0]));
}

tn_slicing tn_slicing_of(const tn_node *conv) {
    const tn_value *x = conv->inputs.items[0];
    const tn_window *window = &conv->window;
    tn_dim const *sizes = conv->sizes.items, one = tn_size(x->ir, 1);
    if (!tn_has_slices(conv))
        return (tn_slicing){1, 1, 1, tn_size(x->ir, 0), x->shape.at[0], one, one};
    return (tn_slicing){window->size[2], window->stride[2], window->dilation[2], sizes[2], sizes[3],
                        sizes[4],        sizes[5]};
}

tn_value *tn_stacked_slices(tn_value *x, tn_slicing slicing, int64_t groups) {
    tn_ir *ir = x->ir;
    int last = x->shape.rank - 1;
    tn_dim width = tn_quotient(x->shape.at[last], tn_size(ir, groups));
    tn_dims middle = tn_dims_range(x->shape, 2, last);
    tn_dims shape = tn_dims_join(tn_dims_join(TN_DIMS(slicing.volumes, slicing.out), middle),
                                 TN_DIMS(tn_size(ir, groups), tn_size(ir, slicing.taps), width));
    tn_dims at = tn_axes(shape), index = tn_dims_range(at, 0, last + 1);
    index.at[1] = tn_subtract(
        tn_add(tn_times(at.at[1], slicing.stride), tn_times(at.at[last + 1], slicing.dilation)),
        slicing.padding);
    index.at[last] = tn_add(tn_multiply(at.at[last], width), at.at[last + 2]);
    tn_value *stacked = tn_map(x->type, shape, tn_load_padded(x, index, tn_number(ir, x->type, 0)));
    return tn_reshape(stacked, tn_dims_append(tn_dims_insert(middle, 0, tn_span(ir, shape, 0, 2)),
                                              tn_span(ir, shape, last, last + 3)));
}
