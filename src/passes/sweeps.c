// A reduce of a whole tensor takes its elements in the order that they lie in, if they are
// channels-last. This comes before it is split, since each part would be a channel of every pixel.
#include "passes/pass.h"

// Whether the load goes through its whole value as `axis` grows, with the last axis at `place`.
static bool sweeps(tn_expr *load, tn_dim axis, int place) {
    tn_dims both[] = {tn_load_index(load), load->value->shape};
    int last = load->count - 1;
    for (int i = 0; i < 2; i++)
        both[i] = tn_dims_insert(tn_dims_remove(both[i], last), place, both[i].at[last]);
    return tn_flatten(load->ir, both[0], both[1]) == axis;
}

// For a view that is not its whole source, such as a resize, a reflection or a slice. If its
// channel is an outer digit of `axis`, returns the load with that digit made the last. Else NULL.
static tn_expr *with_channels_last(tn_expr *load, tn_dim axis) {
    tn_dim channel = load->count ? load->args[load->count - 1] : axis, extent = axis->args[0];
    if (channel->op == TN_SUM && channel->count == 1) channel = channel->args[0];
    tn_dim digits = channel->op == TN_REMAINDER ? channel->args[0] : channel;
    if (digits->op != TN_QUOTIENT || digits->args[0] != axis) return NULL;
    tn_dim pixels = digits->args[1], planes = tn_exact_quotient(extent, pixels);
    tn_dim channels = digits == channel ? planes : channel->args[1];
    tn_dim images = planes ? tn_exact_quotient(planes, channels) : NULL;
    if (!images) return NULL;
    // By way of an axis for each digit, so that the old divisions cancel.
    tn_dims own = TN_DIMS(tn_fresh_axis(images), tn_fresh_axis(channels), tn_fresh_axis(pixels));
    load =
        tn_replace_axis(load, axis, tn_flatten(load->ir, own, TN_DIMS(images, channels, pixels)));
    tn_dims at = tn_unflatten(axis, TN_DIMS(images, pixels, channels));
    at = TN_DIMS(at.at[0], at.at[2], at.at[1]);
    for (int k = 0; k < own.rank; k++)
        if (own.at[k]->op == TN_AXIS) load = tn_replace_axis(load, own.at[k], at.at[k]);
    return load;
}

static tn_expr *in_memory_order(tn_expr *load, tn_dim axis) {
    tn_value *x = load->value;
    if (tn_volume(load->ir, x->shape) == axis->args[0]) {
        if (tn_flatten(load->ir, tn_load_index(load), x->shape) == axis) return NULL;
        for (int place = 0; place < x->shape.rank - 1; place++)
            if (sweeps(load, axis, place)) return tn_load_flat(x, axis);
    }
    return with_channels_last(load, axis);
}

void tn_sweep_in_memory_order(tn_pass *pass, tn_node *node) {
    (void)pass;
    if (node->primitive != TN_MAP_NODE || node->body->op != TN_REDUCE || node->body->axes) return;
    tn_dim axis = node->body->args[0];
    tn_expr *load = node->body->args[1];
    if (load->op != TN_LOAD || load->value->fixed || node->outputs.items[0]->pinned) return;
    load = in_memory_order(load, axis);
    if (load) node->body = tn_reduce((tn_op)node->body->detail, axis, load);
}
