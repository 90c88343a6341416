// Linear attention sums over all tokens, and multiplies by those sums before it divides by their
// like. They outgrow float16, and their products sooner. So both stay float32. Sums that are too
// large enter the product divided by a scale, which then multiplies its result.
#include <float.h>

#include "passes/pass.h"

enum { LEAST_TERMS = 32, WIDEST_SUMS = 512, GREATEST_OPERAND = 1 << 15 };

static bool has_weights(const tn_node *matmul) {
    return matmul->inputs.items[0]->fixed || matmul->inputs.items[1]->fixed;
}

// The node that makes what x loads, if that is all that x does. Else NULL.
static const tn_node *maker_of(tn_expr *x) {
    return x->op == TN_LOAD ? x->value->producer : NULL;
}

static bool is_sum(const tn_node *node) {
    return node && node->primitive == TN_MAP_NODE && node->body->op == TN_REDUCE &&
           node->body->detail == TN_ADD;
}

// Whether it is shares of a total along the axis, as a softmax gives. Under those, a sum is a mean.
static bool is_shares(tn_value *x, int axis) {
    tn_expr *load = tn_load(x, tn_axes(x->shape));
    if (load->op != TN_LOAD || !tn_is_map(load->value)) return false;
    tn_expr *share = tn_inline(load->value, tn_load_index(load));
    return share->op == TN_DIVIDE && is_sum(maker_of(share->args[1])) &&
           !(share->args[1]->axes & TN_AXIS_BIT(axis));
}

// However few they are. A residual stream adds products with weights instead.
static bool sums_tokens(const tn_node *node) {
    if (!node || is_sum(node)) return node;
    return node->primitive == TN_MATMUL_NODE && !has_weights(node) &&
           !is_shares(node->inputs.items[0], 2) && !is_shares(node->inputs.items[1], 1);
}

static bool makes_long_sums(const tn_node *node) {
    if (!sums_tokens(node) || !node->origin) return false;
    tn_dim terms = is_sum(node) ? node->body->args[0]->args[0] : node->inputs.items[0]->shape.at[2];
    return terms->high >= LEAST_TERMS;
}

// ---- States, to which each chunk of tokens adds its sums ----

// The two values that a node adds, if that is all it does.
static bool read_addition(const tn_node *node, tn_value *terms[2]) {
    if (!node || !node->origin || node->primitive != TN_MAP_NODE || node->body->op != TN_ADD)
        return false;
    for (int i = 0; i < 2; i++) {
        if (node->body->args[i]->op != TN_LOAD) return false;
        terms[i] = node->body->args[i]->value;
    }
    return true;
}

static bool is_handed_on(const tn_pass *pass, const tn_value *x) {
    tn_nodes readers = tn_readers(pass, x);
    for (int i = 0; i < readers.count; i++) {
        const tn_node *reader = readers.items[i];
        if (!reader || (reader->primitive == TN_MAP_NODE && reader->outputs.items[0]->pinned))
            return true;
    }
    return false;
}

static bool is_given(const tn_value *x) {
    return !x->producer && !x->fixed;
}

// Of one token's key and value.
static bool is_outer_product(const tn_node *node) {
    if (!node || node->primitive != TN_MAP_NODE || node->body->op != TN_MULTIPLY) return false;
    tn_expr *const *sides = node->body->args;
    return sides[0]->op == TN_LOAD && sides[1]->op == TN_LOAD && !sides[0]->value->fixed &&
           !sides[1]->value->fixed && sides[0]->axes & ~sides[1]->axes &&
           sides[1]->axes & ~sides[0]->axes;
}

typedef struct search {
    const tn_pass *pass;
    const tn_node *goal;
    bool stops_at_sums;
    tn_table seen;
    int budget;
} search;

// Whether the goal is found to depend on x. A search that gives up costs only a wider type.
static bool feeds(search *s, const tn_value *x) {
    tn_nodes readers = tn_readers(s->pass, x);
    for (int i = 0; i < readers.count && s->budget > 0; i++) {
        const tn_node *reader = readers.items[i];
        if (reader == s->goal) return true;
        if (!reader || tn_pointer_get(&s->seen, reader) ||
            (s->stops_at_sums && sums_tokens(reader)) ||
            (reader->origin && s->goal->origin && reader->origin->id > s->goal->origin->id))
            continue;
        tn_pointer_set(&s->seen, reader, reader);
        s->budget--;
        for (int k = 0; k < reader->outputs.count; k++)
            if (feeds(s, reader->outputs.items[k])) return true;
    }
    return false;
}

// A residual block is made from its stream. Sums may take a state too, as in the delta rule, but
// only by looking it up, which is another sum.
static bool is_stream(const tn_pass *pass, const tn_value *x, const tn_node *block, bool sums) {
    enum { MOST_NODES = 256 };
    return block && feeds(&(search){pass, block, sums, {.arena = pass->ir->arena}, MOST_NODES}, x);
}

// A bias is stretched over the sum. A first state may be so only over the batch.
static bool fills(const tn_value *x, const tn_value *sum) {
    if (x->shape.rank != sum->shape.rank) return false;
    for (int k = sum->shape.rank > 1; k < sum->shape.rank; k++)
        if (tn_is(x->shape.at[k], 1) && !tn_is(sum->shape.at[k], 1)) return false;
    return true;
}

// Whether the node adds to a state, which is `only` unless that is NULL. One that decays is
// multiplied first, and stays in range by itself.
static bool adds_to_state(const tn_pass *pass, const tn_node *node, const tn_value *only) {
    tn_value *terms[2], *earlier[2];
    if (!read_addition(node, terms)) return false;
    const tn_value *sum = node->outputs.items[0];
    for (int i = 0; i < 2; i++) {
        const tn_value *state = terms[i], *added = terms[1 - i];
        if ((only && state != only) || added->fixed || !fills(state, sum)) continue;
        bool sums = sums_tokens(added->producer) || is_outer_product(added->producer);
        bool grows = sums ? is_given(state) || makes_long_sums(state->producer) ||
                                read_addition(state->producer, earlier)
                          : is_given(state) && is_handed_on(pass, sum);
        if (grows && !is_stream(pass, state, added->producer, sums)) return true;
    }
    return false;
}

// The node that makes x, or that adds to it, if it holds long sums. Else NULL.
static const tn_node *summer_of(const tn_pass *pass, const tn_value *x) {
    if (makes_long_sums(x->producer) || adds_to_state(pass, x->producer, NULL)) return x->producer;
    tn_nodes readers = is_given(x) ? tn_readers(pass, x) : (tn_nodes){0};
    for (int i = 0; i < readers.count; i++)
        if (adds_to_state(pass, readers.items[i], x)) return readers.items[i];
    return NULL;
}

static void keep_wide(tn_pass *pass, const tn_node *summer) {
    tn_value *terms[2];
    pass->float32_results[summer->origin->id] = true;
    if (!read_addition(summer, terms)) return;
    for (int i = 0; i < 2; i++) {
        const tn_node *maker = terms[i]->producer;
        if (maker && maker->origin) pass->float32_results[maker->origin->id] = true;
    }
}

// ---- Scaling ----

// What sums an operand, if it is long sums, and few enough to be scaled in a small step. Else NULL.
static const tn_node *needs_scaling(const tn_pass *pass, tn_value *operand) {
    tn_expr *load = tn_load(operand, tn_axes(operand->shape));
    bool suits = load->op == TN_LOAD && load->value->type == TN_FLOAT32 &&
                 operand->shape.at[1]->high <= WIDEST_SUMS &&
                 operand->shape.at[2]->high <= WIDEST_SUMS;
    return suits ? summer_of(pass, load->value) : NULL;
}

// Of a row of x [B, rows, depth], at the place of a map whose first axes are those. It is 1 unless
// the row is too large, and finite.
static tn_expr *scale_of_row(tn_value *x) {
    tn_dim step = tn_fresh_axis(x->shape.at[2]);
    tn_expr *size = tn_unary(TN_ABS, tn_load(x, tn_dims_set(tn_axes(x->shape), 2, step)));
    tn_expr *peak = tn_reduce(TN_MAX, step, size), *one = tn_like(peak, 1);
    tn_expr *excess = tn_multiply(peak, tn_like(peak, 1.0 / GREATEST_OPERAND));
    return tn_select(tn_less_equal(peak, tn_like(peak, FLT_MAX)), tn_max(excess, one), one);
}

void tn_scale_long_sums(tn_pass *pass, tn_node *node) {
    // A divisor's state may be read by a short sum, and by no product.
    if (adds_to_state(pass, node, NULL) && is_handed_on(pass, node->outputs.items[0]) &&
        tn_narrow_type(pass, node->origin) == TN_FLOAT16)
        pass->float32_results[node->origin->id] = true;
    if (node->primitive != TN_MATMUL_NODE || node->inputs.count != 2 || has_weights(node) ||
        !node->origin || tn_narrow_type(pass, node->origin) != TN_FLOAT16)
        return;
    tn_value *old = node->outputs.items[0];
    tn_value *operands[] = {node->inputs.items[0], node->inputs.items[1]};
    int side = needs_scaling(pass, operands[1]) != NULL;
    const tn_node *summer = needs_scaling(pass, operands[side]);
    if (old->type != TN_FLOAT32 || operands[0]->shape.at[2]->high < 1 || !summer) return;
    keep_wide(pass, summer);
    pass->float32_results[node->origin->id] = true;
    pass->ir->scaling_origins[node->origin->id] = true;

    // Each of the two maps finds the scales for itself, so that they can be one step.
    tn_value *rows = side ? tn_move_axis(operands[1], 1, 2) : operands[0];
    tn_expr *scale = scale_of_row(rows);
    tn_value *scales = tn_map(TN_FLOAT32, tn_dims_range(rows->shape, 0, 2), scale);
    tn_value *scaled =
        tn_map(TN_FLOAT32, rows->shape, tn_divide(tn_load(rows, tn_axes(rows->shape)), scale));
    operands[side] = side ? tn_move_axis(scaled, 1, 2) : scaled;
    tn_value *product = tn_matmul(operands[0], operands[1]);
    tn_dims at = tn_axes(old->shape);
    tn_expr *factor = tn_load(scales, TN_DIMS(at.at[0], at.at[1 + side]));
    tn_replace_value(pass, old,
                     tn_map(TN_FLOAT32, old->shape, tn_multiply(tn_load(product, at), factor)));
}
