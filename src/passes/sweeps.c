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

void tn_sweep_in_memory_order(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MAP_NODE || node->body->op != TN_REDUCE || node->body->axes) return;
    tn_dim axis = node->body->args[0];
    tn_expr *load = node->body->args[1];
    if (load->op != TN_LOAD || load->value->fixed || node->outputs.items[0]->pinned) return;
    tn_value *x = load->value;
    if (tn_volume(pass->ir, x->shape) != axis->args[0] ||
        tn_flatten(pass->ir, tn_load_index(load), x->shape) == axis)
        return;
    for (int place = 0; place < x->shape.rank - 1; place++)
        if (sweeps(load, axis, place)) {
            node->body = tn_reduce((tn_op)node->body->detail, axis, tn_load_flat(x, axis));
            return;
        }
}
