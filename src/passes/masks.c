// A mask over queries and keys is read again by every head, and usually by every layer. As
// bits it is an eighth of the size, and one word serves a thread for a whole group of keys.
#include "passes/pass.h"

enum { WORD_BITS = 32 };

static tn_value *packed(tn_value *mask) {
    int last = mask->shape.rank - 1;
    tn_dim bits = tn_size(mask->ir, WORD_BITS), bit = tn_fresh_axis(bits);
    tn_dims shape = tn_dims_set(mask->shape, last, tn_quotient(mask->shape.at[last], bits));
    tn_dims at = tn_axes(shape);
    at.at[last] = tn_add(tn_multiply(at.at[last], bits), bit);
    tn_expr *placed =
        tn_binary(TN_SHIFT_LEFT, tn_cast(tn_load(mask, at), TN_UINT32), tn_cast(bit, TN_UINT32));
    return tn_map(TN_UINT32, shape, tn_reduce(TN_OR, bit, placed));
}

// One that is given takes a step to pack, which pays only if many heads read it.
static bool is_worth_packing(const tn_value *mask, tn_dims at) {
    enum { LEAST_READINGS = 4, LEAST_QUERIES = 128 };
    if (tn_is_map(mask)) return mask->producer->body->holds & TN_HAS_LOAD;
    double scores = 1;
    for (int k = 0; k < at.rank; k++)
        if (at.at[k]->op == TN_AXIS) scores *= (double)tn_hint(at.at[k]->args[0]);
    return mask->shape.at[mask->shape.rank - 2]->low >= LEAST_QUERIES &&
           scores >= LEAST_READINGS * (double)tn_hint(tn_volume(mask->ir, mask->shape));
}

// Whether it is a map that picks one of two numbers by a mask.
static bool picks_by_mask(const tn_value *value) {
    tn_expr *body = tn_is_map(value) && !value->pinned ? value->producer->body : NULL;
    return body && body->op == TN_SELECT && body->args[0]->op == TN_LOAD &&
           body->args[1]->op == TN_CONSTANT && body->args[2]->op == TN_CONSTANT;
}

static tn_expr *load_bit(void *state, tn_expr *x) {
    const tn_dims *at = state;
    if (x->op != TN_LOAD || x->count < 2) return x;
    if (x->type != TN_BOOL && picks_by_mask(x->value)) {
        tn_expr *picked = tn_inline(x->value, tn_load_index(x));
        tn_expr *by_bits = tn_rewrite(picked, TN_HAS_LOAD, load_bit, state);
        return by_bits != picked ? by_bits : x;
    }
    if (x->type != TN_BOOL || !is_worth_packing(x->value, *at)) return x;
    int last = x->count - 1;
    tn_dim key = x->args[last], bits = tn_size(x->ir, WORD_BITS);
    if (key != at->at[2] || !(x->axes & at->at[1]->axes) ||
        !tn_is_multiple(x->value->shape.at[last], WORD_BITS))
        return x;
    tn_expr *word =
        tn_load(packed(x->value), tn_dims_set(tn_load_index(x), last, tn_quotient(key, bits)));
    tn_expr *moved = tn_binary(TN_SHIFT_RIGHT, word, tn_cast(tn_remainder(key, bits), TN_UINT32));
    return tn_equal(tn_and(moved, tn_like(moved, 1)), tn_like(moved, 1));
}

void tn_pack_masks(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_ATTENTION_NODE || !pass->target->packs_masks) return;
    tn_dims at = tn_axes(tn_domain_of_scores(node));
    node->body = tn_rewrite(node->body, TN_HAS_LOAD, load_bit, &at);
}
