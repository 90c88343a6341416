// Convolutions of one input that are added up, as RepVGG and its heirs are trained, are one
// convolution if one's window holds the others'.
#include <string.h>

#include "passes/codes.h"

enum { MOST_LEVELS = 6, MOST_TERMS = 16 };

// Looks through the additions that nothing else reads.
static void add_terms(const tn_pass *pass, tn_expr *x, int levels, tn_exprs *terms) {
    tn_value *value = x->op == TN_LOAD ? x->value : NULL;
    bool goes_on = levels && terms->count < MOST_TERMS;
    if (goes_on && value && tn_is_map(value) && value->producer->body->op == TN_ADD &&
        !value->pinned && !value->fixed && !tn_stays_float32(pass, value) &&
        value->producer->block == pass->ir->block && tn_readers(pass, value).count == 1 &&
        tn_same_dims(tn_load_index(x), tn_axes(value->shape)))
        x = value->producer->body;
    if (goes_on && x->op == TN_ADD)
        for (int i = 0; i < 2; i++) add_terms(pass, x->args[i], levels - 1, terms);
    else
        TN_PUSH(pass->ir->arena, *terms, x);
}

static const tn_node *convolution_of(const tn_pass *pass, tn_expr *term) {
    const tn_node *node = term && term->op == TN_LOAD ? term->value->producer : NULL;
    tn_codes codes;
    if (!node || node->primitive != TN_CONV_NODE || tn_has_slices(node) ||
        node->block != pass->ir->block || tn_type_bits(term->value->type) < 16 ||
        tn_readers(pass, term->value).count != 1 || tn_stays_float32(pass, term->value))
        return NULL;
    for (int i = 1; i < node->inputs.count; i++)
        if (!node->inputs.items[i]->fixed) return NULL;
    return tn_read_codes(node->inputs.items[1], &codes) ? NULL : node;
}

// Finds the tap of `large` that is the first of `small`.
static bool find_corner(const tn_node *large, const tn_node *small, int64_t corner[2]) {
    const tn_window *outer = &large->window, *inner = &small->window;
    if (large == small || large->inputs.items[0] != small->inputs.items[0] ||
        outer->groups != inner->groups ||
        memcmp(outer->stride, inner->stride, sizeof outer->stride) != 0 ||
        !tn_same_dims(large->outputs.items[0]->shape, small->outputs.items[0]->shape))
        return false;
    for (int k = 0; k < 2; k++) {
        int64_t pixels;
        if (!tn_known(tn_subtract(large->sizes.items[k], small->sizes.items[k]), &pixels) ||
            pixels < 0 || pixels % outer->dilation[k] ||
            (inner->size[k] > 1 && inner->dilation[k] != outer->dilation[k]))
            return false;
        corner[k] = pixels / outer->dilation[k];
        if (corner[k] > outer->size[k] - inner->size[k]) return false;
    }
    return true;
}

static tn_expr *bias_of(const tn_node *conv, tn_type type) {
    tn_value *bias = conv->inputs.count > 2 ? conv->inputs.items[2] : NULL;
    return bias ? tn_load(bias, tn_axes(bias->shape))
                : tn_number(conv->inputs.items[0]->ir, type, 0);
}

static tn_value *merged(const tn_node *large, const tn_node *small, const int64_t corner[2]) {
    tn_value *weights = large->inputs.items[1], *old = large->outputs.items[0];
    tn_ir *ir = old->ir;
    ir->origin = small->origin;
    tn_dims at = tn_axes(weights->shape), index = at;
    for (int k = 0; k < 2; k++) index.at[k + 1] = tn_plus(at.at[k + 1], -corner[k]);
    tn_expr *own = tn_load(weights, at);
    tn_expr *added = tn_load_padded(small->inputs.items[1], index, tn_like(own, 0));
    weights = tn_map(weights->type, weights->shape, tn_add(own, added));
    tn_type wide = tn_wide_type(old->type);
    tn_value *bias = tn_map(wide, TN_DIMS(weights->shape.at[0]),
                            tn_add(bias_of(large, wide), bias_of(small, wide)));

    ir->origin = large->origin;
    tn_node *clone = tn_clone_node(ir, large);
    clone->inputs.items[1] = weights;
    clone->inputs.count = 2;
    TN_PUSH(ir->arena, clone->inputs, bias);
    return tn_new_output(ir, clone, old->type, old->shape);
}

// Replaces two of the terms by one, which it returns, and a NULL. NULL if no two fit.
static tn_value *merge_a_pair(tn_pass *pass, tn_exprs terms) {
    for (int i = 0; i < terms.count; i++) {
        const tn_node *large = convolution_of(pass, terms.items[i]);
        for (int j = 0; large && j < terms.count; j++) {
            const tn_node *small = convolution_of(pass, terms.items[j]);
            int64_t corner[2];
            if (!small || !find_corner(large, small, corner) ||
                !tn_same_dims(tn_load_index(terms.items[i]), tn_load_index(terms.items[j])))
                continue;
            tn_value *both = merged(large, small, corner);
            tn_inherit_readers(pass, both, terms.items[i]->value);
            terms.items[i] = tn_load(both, tn_load_index(terms.items[i]));
            terms.items[j] = NULL;
            return both;
        }
    }
    return NULL;
}

void tn_merge_windows(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MAP_NODE || node->body->op != TN_ADD || !pass->target->fuses) return;
    tn_value *result = node->outputs.items[0], *last = NULL;
    if (!tn_is_float(result->type) || result->pinned || tn_stays_float32(pass, result)) return;
    tn_exprs terms = {0};
    add_terms(pass, node->body, MOST_LEVELS, &terms);
    for (tn_value *both; (both = merge_a_pair(pass, terms));) last = both;
    if (!last) return;
    pass->ir->origin = node->origin;
    tn_expr *sum = NULL;
    for (int i = 0; i < terms.count; i++)
        if (terms.items[i]) sum = sum ? tn_add(sum, terms.items[i]) : terms.items[i];
    tn_value *total = tn_map(result->type, result->shape, sum);
    if (sum->op == TN_LOAD) last->origin = node->origin;
    if (total != last) tn_inherit_readers(pass, total, result);
    tn_replace_value(pass, result, total);
}
