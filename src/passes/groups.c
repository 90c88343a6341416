// Joins a convolution's narrow groups, so that each fills the target's vectors. A filter gets zeros
// for the channels of the groups that join its own.
#include "passes/pass.h"

// How many neighbouring groups to take as one: the most whose channels are aligned, if any are.
static int64_t groups_to_join(const tn_pass *pass, const tn_node *conv) {
    const tn_target *target = pass->target;
    const tn_value *weights = conv->inputs.items[1];
    int64_t filters, groups = conv->window.groups;
    tn_type storage = tn_multiplies_codes(conv)
                          ? weights->type
                          : tn_working_type(pass, target->conv_types, weights->type);
    if (!weights->fixed || !(target->group_types & TN_TYPE_BIT(storage)) ||
        weights->shape.at[3]->low < 2 || !tn_known(weights->shape.at[0], &filters) ||
        filters < groups)
        return 1;
    int64_t most = 1;
    for (int64_t joined = target->group_width / (filters / groups); joined > 1; joined--) {
        if (groups % joined) continue;
        if (tn_is_multiple(tn_times(weights->shape.at[3], joined), target->alignment))
            return joined;
        if (most == 1) most = joined;
    }
    return most;
}

void tn_join_groups(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_CONV_NODE || tn_has_slices(node)) return;
    int64_t joined = groups_to_join(pass, node);
    if (joined < 2) return;
    tn_ir *ir = pass->ir;
    tn_value *weights = node->inputs.items[1], *old = node->outputs.items[0];
    tn_dim channels = weights->shape.at[3];
    tn_dim filters = tn_quotient(weights->shape.at[0], tn_size(ir, node->window.groups));
    tn_dims shape = tn_dims_set(weights->shape, 3, tn_times(channels, joined)), at = tn_axes(shape);
    tn_expr *own = tn_equal(tn_remainder(tn_quotient(at.at[0], filters), tn_size(ir, joined)),
                            tn_quotient(at.at[3], channels));
    tn_expr *weight = tn_load(weights, tn_dims_set(at, 3, tn_remainder(at.at[3], channels)));
    weights = tn_map(weights->type, shape, tn_select(own, weight, tn_like(weight, 0)));
    tn_node *clone = tn_clone_node(ir, node);
    clone->inputs.items[1] = weights;
    clone->window.groups /= joined;
    tn_replace_value(pass, old, tn_new_output(ir, clone, old->type, old->shape));
}
