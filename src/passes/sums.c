// The sums of a product of codes are float32, up to four times as wide as what is made of them.
// Fusion would as soon store the sums and carry the rest into a later kernel, so this pins the
// value that is best stored, which makes all before it the product's epilogue.
#include "passes/pass.h"

// The one map that reads x, if it takes each element once and in place. Else NULL.
static tn_value *next_in_place(const tn_pass *pass, const tn_value *x) {
    tn_nodes readers = tn_readers(pass, x);
    const tn_node *reader = readers.count == 1 ? readers.items[0] : NULL;
    if (x->pinned || !reader || reader->primitive != TN_MAP_NODE ||
        reader->block != x->producer->block || reader->body->holds & TN_HAS_REDUCE)
        return NULL;
    tn_value *y = reader->outputs.items[0];
    if (tn_is_transparent(y) || tn_volume(x->ir, x->shape) != tn_volume(x->ir, y->shape))
        return NULL;
    tn_exprs loads = tn_loads(reader->body);
    for (int i = 0; i < loads.count; i++)
        if (loads.items[i]->value == x && !tn_loads_in_place(y, loads.items[i])) return NULL;
    return y;
}

void tn_pin_epilogues(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE && node->primitive != TN_CONV_NODE) return;
    tn_value *last = node->outputs.items[0], *before = NULL;
    if (last->type == node->inputs.items[0]->type) return;
    // A map is the epilogue of one product at most.
    tn_table *taken = tn_pass_table(pass);
    for (tn_value *next; (next = next_in_place(pass, last)) && !tn_pointer_get(taken, next);) {
        tn_pointer_set(taken, next, node);
        before = last;
        last = next;
    }
    // Whatever reads a dequantised value can as well read its codes.
    if (before && !last->pinned && tn_type_bits(before->storage) < tn_type_bits(last->storage))
        last = before;
    if (tn_type_bits(last->storage) < 32) last->pinned = true;
}
