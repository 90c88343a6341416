// A sum of products, as of a residual block's two projections or a layer and its adapter, is one
// product whose left operand is in parts. That spares a step, and the storing of one addend.
#include "base/hash.h"
#include "passes/parts.h"

enum { MOST_TERMS = 8 };

typedef struct sum {
    const tn_pass *pass;
    const tn_value *result;
    TN_VECTOR(tn_expr *) terms;
} sum;

// Whether the load takes each element of a narrow value once, and nothing else does.
static bool is_private(const tn_pass *pass, const tn_value *map, tn_expr *x) {
    const tn_value *value = x->op == TN_LOAD ? x->value : NULL;
    return value && value->producer && value->producer->block == map->producer->block &&
           !value->pinned && !value->fixed && value->type == map->type &&
           value->storage == map->storage && tn_readers(pass, value).count == 1 &&
           tn_volume(pass->ir, value->shape) == tn_volume(pass->ir, map->shape) &&
           tn_loads_in_place(map, x);
}

static bool is_addition(const tn_value *value) {
    return tn_is_map(value) && value->producer->body->op == TN_ADD;
}

// Whether it is a term of a longer sum, which is the one to join.
static bool goes_on(const tn_pass *pass, const tn_value *value) {
    tn_nodes readers = tn_readers(pass, value);
    const tn_node *next = readers.count == 1 ? readers.items[0] : NULL;
    if (!next || next->primitive != TN_MAP_NODE || next->body->op != TN_ADD) return false;
    for (int side = 0; side < 2; side++)
        if (is_private(pass, next->outputs.items[0], next->body->args[side]) &&
            next->body->args[side]->value == value)
            return true;
    return false;
}

static void add_terms(sum *s, tn_expr *x, int levels) {
    if (levels && is_private(s->pass, s->result, x) && is_addition(x->value))
        x = tn_inline(x->value, tn_load_index(x));
    if (levels && x->op == TN_ADD) {
        add_terms(s, x->args[0], levels - 1);
        add_terms(s, x->args[1], levels - 1);
    } else {
        TN_PUSH(x->ir->arena, s->terms, x);
    }
}

static bool is_read_once(const sum *s, int term) {
    for (int i = 0; i < s->terms.count; i++) {
        tn_exprs loads = i == term ? (tn_exprs){0} : tn_loads(s->terms.items[i]);
        for (int k = 0; k < loads.count; k++)
            if (loads.items[k]->value == s->terms.items[term]->value) return false;
    }
    return true;
}

// Such a convolution is a matmul of some of its input's pixels.
static bool picks_pixels(const tn_node *node) {
    return node->primitive == TN_CONV_NODE && node->window.size[0] == 1 &&
           node->window.size[1] == 1 && node->window.groups == 1 && !tn_has_slices(node) &&
           !node->part_alignment && tn_is(node->sizes.items[0], 0) &&
           tn_is(node->sizes.items[1], 0);
}

static tn_dim last_size(const tn_value *value) {
    return value->shape.at[value->shape.rank - 1];
}

static bool can_join(const sum *s, int term) {
    const tn_pass *pass = s->pass;
    tn_expr *x = s->terms.items[term];
    if (!is_private(pass, s->result, x) || !is_read_once(s, term)) return false;
    const tn_node *node = x->value->producer;
    if (node->primitive != TN_MATMUL_NODE && !picks_pixels(node)) return false;
    pass->ir->origin = node->origin;
    tn_type storage = tn_working_type(pass, pass->target->matmul_types, x->value->type);
    return storage == s->result->storage && last_size(x->value)->low > 0 &&
           last_size(node->inputs.items[0])->low > 0 && tn_can_take_parts(pass, node, storage) &&
           tn_is_multiple(last_size(node->inputs.items[0]), pass->target->alignment) &&
           (node->inputs.count < 3 || node->inputs.items[2]->fixed);
}

// ---- Joining ----

typedef struct joint {
    const tn_node *first;
    tn_values lefts, weights; // as matrices
    tn_values biases;
    int64_t depth;
} joint;

static tn_value *picked_pixels(const tn_node *conv) {
    tn_value *x = conv->inputs.items[0];
    tn_dims shape = tn_dims_set(conv->outputs.items[0]->shape, 3, last_size(x)),
            at = tn_axes(shape);
    for (int k = 0; k < 2; k++) at.at[k + 1] = tn_times(at.at[k + 1], conv->window.stride[k]);
    tn_value *picked = tn_map(x->type, shape, tn_load_padded(x, at, tn_number(x->ir, x->type, 0)));
    return tn_reshape(picked, TN_DIMS(tn_size(x->ir, 1), tn_span(x->ir, shape, 0, 3), shape.at[3]));
}

// False, with nothing changed, if the product does not fit with those so far.
static bool take(const tn_pass *pass, joint *j, const tn_node *node) {
    tn_ir *ir = pass->ir;
    bool is_conv = node->primitive == TN_CONV_NODE;
    tn_value *weights = node->inputs.items[1];
    tn_dim columns = last_size(node->outputs.items[0]);
    int64_t depth = tn_hint(weights->shape.at[is_conv ? 3 : 1]);
    int parts = node->inputs.count > 3 ? node->inputs.count - 2 : 1;
    if ((j->first && last_size(j->first->outputs.items[0]) != columns) ||
        j->lefts.count + parts > TN_MOST_PARTS || j->depth + depth > pass->target->summed_depth)
        return false;
    if (!j->first) j->first = node;
    j->depth += depth;
    if (is_conv) {
        tn_dims filters = TN_DIMS(tn_size(ir, 1), columns, last_size(weights));
        weights = tn_move_axis(tn_reshape(weights, filters), 1, 2);
    }
    TN_PUSH(ir->arena, j->weights, weights);
    for (int i = 0; i < node->inputs.count; i++)
        if (tn_is_left_input(i))
            TN_PUSH(ir->arena, j->lefts, is_conv ? picked_pixels(node) : node->inputs.items[i]);
    if (node->inputs.count > 2) TN_PUSH(ir->arena, j->biases, node->inputs.items[2]);
    return true;
}

static const tn_value *source_of(const tn_value *weights) {
    bool is_view = tn_is_transparent(weights) && weights->producer->body->op == TN_LOAD;
    return is_view ? weights->producer->body->value : weights;
}

// Weights that several sums share would be copied into each, so they keep to their first partners.
static bool claim_weights(tn_pass *pass, const joint *j) {
    tn_table *partners = tn_pass_table(pass);
    tn_hash *all = TN_NEW(pass->ir->arena, tn_hash, 1);
    for (int i = 0; i < j->weights.count; i++)
        *all = tn_hash_integer(*all, source_of(j->weights.items[i])->id);
    for (int i = 0; i < j->weights.count; i++) {
        const tn_hash *first = tn_pointer_get(partners, source_of(j->weights.items[i]));
        if (first && !tn_hash_equal(*first, *all)) return false;
    }
    for (int i = 0; i < j->weights.count; i++)
        tn_pointer_set(partners, source_of(j->weights.items[i]), all);
    return true;
}

static tn_value *joined_product(const tn_pass *pass, const joint *j, const tn_value *result) {
    tn_ir *ir = pass->ir;
    ir->origin = j->first->origin;
    tn_dims columns = TN_DIMS(last_size(j->weights.items[0]));
    tn_expr *bias = tn_number(ir, TN_FLOAT32, 0);
    for (int i = 0; i < j->biases.count; i++)
        bias = tn_add(bias, tn_load(j->biases.items[i], tn_axes(columns)));
    int alignment = tn_part_alignment(pass, result->storage);
    tn_value *inputs[TN_MOST_PARTS + 2] = {j->lefts.items[0],
                                           tn_spaced_weights(j->weights, alignment),
                                           tn_map(TN_FLOAT32, columns, bias)};
    for (int i = 1; i < j->lefts.count; i++) inputs[i + 2] = j->lefts.items[i];
    tn_node *node = tn_new_node(ir, TN_MATMUL_NODE, j->lefts.count + 2, inputs);
    node->part_alignment = alignment;
    node->fallback = j->first->fallback;
    tn_value *product =
        tn_new_output(ir, node, result->type, tn_dims_set(inputs[0]->shape, 2, columns.at[0]));
    product->storage = result->storage;
    return product;
}

void tn_join_addends(tn_pass *pass, tn_node *node) {
    if (!pass->target->summed_depth || node->primitive != TN_MAP_NODE || node->body->op != TN_ADD)
        return;
    tn_value *result = node->outputs.items[0];
    if (!tn_is_float(result->type) || !tn_is_tiled(pass->target, result->storage) ||
        result->fixed || result->pinned || goes_on(pass, result))
        return;
    sum s = {pass, .result = result};
    add_terms(&s, node->body, MOST_TERMS);
    joint j = {0};
    tn_expr *rest = NULL;
    for (int i = 0; i < s.terms.count; i++) {
        tn_expr *term = s.terms.items[i];
        if (!can_join(&s, i) || !take(pass, &j, term->value->producer))
            rest = rest ? tn_add(rest, term) : term;
    }
    if (j.weights.count < 2 || !claim_weights(pass, &j)) return;
    tn_value *product = joined_product(pass, &j, result);
    tn_value *total = tn_reshape(product, result->shape);
    pass->ir->origin = node->origin;
    if (rest) {
        total = tn_map(result->type, result->shape,
                       tn_add(tn_load(total, tn_axes(total->shape)), rest));
        total->storage = result->storage;
    }
    (rest ? total : product)->origin = result->origin;
    tn_replace_value(pass, result, total);
}
