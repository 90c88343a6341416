// Relative positions in attention. Models multiply the queries, or the keys, by a table of position
// embeddings, and gather from that product by some function of the distance from query to key. The
// product is as large as the scores. Gathering from the table instead gives a row for each
// distance, which attention multiplies as it goes.
//
// Transformer-XL and its heirs add one vector to the queries for the keys, and another for the
// table. The difference between the two, times a key, is a bias of that key.
#include "passes/pass.h"

enum { DEEPEST = 64 }; // maps that are looked through, in an index or in a sum

typedef struct search {
    tn_ir *ir;
    const tn_node *node;
    tn_dims at; // batch, query and key

    // The sum so far is scale * given + rest + each side's factor * gather.
    tn_expr *scale, *rest;
    tn_expr *gathers[2], *factors[2];
} search;

typedef struct expansion {
    uint64_t axes;
    int budget;
} expansion;

static tn_expr *expand(void *state, tn_expr *x) {
    expansion *e = state;
    if (x->op != TN_LOAD || (x->axes & e->axes) != e->axes || !tn_is_map(x->value) ||
        x->value->producer->body->holds & TN_HAS_REDUCE || --e->budget < 0)
        return x;
    return tn_rewrite(tn_inline(x->value, tn_load_index(x)), TN_HAS_LOAD, expand, e);
}

static tn_dim distance_count(const search *s) {
    tn_value *const *in = s->node->inputs.items;
    return tn_plus(tn_add(in[0]->shape.at[1], in[1]->shape.at[1]), -1);
}

// Whether x stays the same when the query and the key move together.
static bool follows_distance(const search *s, tn_expr *x) {
    expansion e = {s->at.at[1]->axes | s->at.at[2]->axes, DEEPEST};
    tn_dim distance = tn_axis(2, distance_count(s));
    tn_dim last_query = tn_plus(s->node->inputs.items[0]->shape.at[1], -1);
    x = tn_replace_axis(tn_rewrite(x, TN_HAS_LOAD, expand, &e), s->at.at[2],
                        tn_add(s->at.at[1], tn_subtract(distance, last_query)));
    return !(x->axes & s->at.at[1]->axes);
}

// The element less what is added to it alike for all rows, and that addend.
static tn_expr *without_addend(tn_value *x, tn_expr **addend) {
    tn_dims at = tn_axes(x->shape);
    tn_expr *load = tn_load(x, at);
    *addend = tn_like(load, 0);
    if (load->op != TN_LOAD || !tn_is_map(load->value)) return load;
    tn_expr *body = tn_inline(load->value, tn_load_index(load));
    for (int i = 0; i < 2 && body->op == TN_ADD; i++) {
        if (body->args[i]->axes & at.at[1]->axes || body->args[i]->holds & TN_HAS_REDUCE) continue;
        *addend = body->args[i];
        return body->args[1 - i];
    }
    return load;
}

static bool are_equal(tn_value *a, tn_value *b) {
    return tn_load(a, tn_axes(b->shape)) == tn_load(b, tn_axes(b->shape));
}

// a - b over their axes, if that is the same for all rows. Else NULL.
static tn_expr *difference(tn_value *a, tn_value *b) {
    tn_expr *addends[2];
    if (without_addend(a, &addends[0]) != without_addend(b, &addends[1])) return NULL;
    return tn_subtract(addends[0], addends[1]);
}

// 0 if x gathers so from a product of the queries, 1 if from one of the keys; else -1.
static int side_of(const search *s, tn_expr *x) {
    const tn_node *product = x->op == TN_LOAD ? x->value->producer : NULL;
    if (!product || product->primitive != TN_MATMUL_NODE || product->inputs.count != 2 ||
        x->args[0] != s->at.at[0])
        return -1;
    tn_value *left = product->inputs.items[0];
    for (int side = 0; side < 2; side++) {
        tn_value *own = s->node->inputs.items[side];
        if (!s->gathers[side] && x->args[1] == s->at.at[1 + side] &&
            tn_same_dims(left->shape, own->shape) && left->type == own->type &&
            (are_equal(left, own) || (side == 0 && difference(own, left))) &&
            follows_distance(s, x->args[2]))
            return side;
    }
    return -1;
}

static bool is_factor(tn_expr *x) {
    return x->op == TN_CONSTANT && x->constant.real > 1e-6 && x->constant.real < 1e6;
}

// Adds factor * x to the sum. What holds neither the given nor a gather is kept whole.
static void add_term(search *s, tn_expr *x, tn_expr *factor, int depth) {
    search before = *s;
    int side = side_of(s, x);
    if (side >= 0) {
        s->gathers[side] = x;
        s->factors[side] = factor;
    } else if (x->op == TN_GIVEN && !s->scale) {
        s->scale = factor;
    } else if (x->op == TN_ADD && depth < DEEPEST) {
        for (int i = 0; i < 2; i++) add_term(s, x->args[i], factor, depth + DEEPEST / 8);
    } else if ((x->op == TN_MULTIPLY || x->op == TN_DIVIDE) && is_factor(x->args[1])) {
        add_term(s, x->args[0], tn_binary(x->op, factor, x->args[1]), depth + 1);
    } else if (x->op == TN_LOAD && tn_is_map(x->value) && !x->value->fixed && depth < DEEPEST) {
        add_term(s, tn_inline(x->value, tn_load_index(x)), factor, depth + 1);
    }
    if (s->scale != before.scale || s->gathers[0] != before.gathers[0] ||
        s->gathers[1] != before.gathers[1])
        return;
    x = tn_multiply(x, factor);
    s->rest = before.rest ? tn_add(before.rest, x) : x;
}

typedef struct finding {
    search empty, found;
    tn_expr *sum;
} finding;

static bool find_sum(void *state, tn_expr *x) {
    finding *f = state;
    if (f->sum || !(x->axes & TN_GIVEN_BIT)) return false;
    if (x->op != TN_ADD) return true;
    search *s = &f->found;
    *s = f->empty;
    add_term(s, x, tn_like(x, 1), 0);
    if (s->scale && (s->gathers[0] || s->gathers[1])) f->sum = x;
    return !f->sum;
}

// The batch is split into samples and heads, so that a table is stored once for all samples.
static tn_value *table_for(const search *s, int side) {
    tn_value *q = s->node->inputs.items[0];
    tn_expr *gather = s->gathers[side];
    tn_dim heads = s->node->sizes.items[0], zero = tn_size(s->ir, 0);
    tn_dims shape =
        TN_DIMS(tn_quotient(q->shape.at[0], heads), heads, distance_count(s), q->shape.at[2]);
    tn_dims at = tn_axes(shape);
    tn_dim batch = tn_add(tn_multiply(at.at[0], heads), at.at[1]);
    tn_dim distance = tn_subtract(at.at[2], tn_plus(q->shape.at[1], -1));
    // An index that is loaded needs a query and a key that exist.
    tn_dims pair = TN_DIMS(batch, zero, distance);
    if (gather->args[2]->holds & TN_HAS_LOAD)
        pair = TN_DIMS(batch, tn_max(tn_times(distance, -1), zero), tn_max(distance, zero));
    tn_expr *element = tn_load(gather->value->producer->inputs.items[1],
                               TN_DIMS(batch, at.at[3], tn_substitute(gather->args[2], pair)));
    element = tn_multiply(element, tn_divide(s->factors[side], s->scale));
    return tn_reshape(tn_map(q->type, shape, element),
                      TN_DIMS(q->shape.at[0], shape.at[2], shape.at[3]));
}

// What the score loses if its queries are these instead.
static tn_expr *bias_of_keys(const search *s, tn_value *queries) {
    tn_value *own = s->node->inputs.items[0], *k = s->node->inputs.items[1];
    tn_dims shape = tn_dims_range(k->shape, 0, 2);
    tn_dims index = tn_dims_append(tn_axes(shape), tn_fresh_axis(k->shape.at[2]));
    tn_expr *term = tn_multiply(tn_substitute(difference(own, queries), index), tn_load(k, index));
    tn_value *bias = tn_map(TN_FLOAT32, shape, tn_reduce(TN_ADD, index.at[2], term));
    return tn_load(tn_pinned_copy(bias, TN_FLOAT32), TN_DIMS(s->at.at[0], s->at.at[2]));
}

void tn_absorb_relative_positions(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_ATTENTION_NODE || !pass->target->relative_row_bytes ||
        node->weighting || node->has_sinks)
        return;
    tn_ir *ir = pass->ir;
    tn_value *const *in = node->inputs.items, *old = node->outputs.items[0];
    tn_type storage = tn_working_type(pass, pass->target->attention_types, in[0]->type);
    int widest = 8 * pass->target->relative_row_bytes / tn_type_bits(storage);
    if (in[0]->shape.at[2]->high > widest || in[2]->shape.at[2]->high > widest) return;
    tn_dims at = tn_axes(tn_domain_of_scores(node));
    if (at.at[1]->op != TN_AXIS || at.at[2]->op != TN_AXIS || in[0]->shape.at[1]->low < 1) return;
    finding f = {.empty = {ir, node, .at = at}};
    tn_visit(node->body, find_sum, &f);
    const search *s = &f.found;
    // The given is about to mean more, so nothing else may read it.
    if (!f.sum || tn_replace(node->body, f.sum, s->rest ? s->rest : s->scale)->axes & TN_GIVEN_BIT)
        return;

    tn_value *tables[2];
    for (int side = 0; side < 2; side++)
        tables[side] = s->gathers[side] ? table_for(s, side) : NULL;
    tn_value *queries = s->gathers[0] ? s->gathers[0]->value->producer->inputs.items[0] : in[0];
    tn_expr *sum = tn_given(ir, TN_FLOAT32);
    if (are_equal(queries, in[0]))
        queries = in[0];
    else
        sum = tn_add(sum, bias_of_keys(s, queries));
    sum = tn_multiply(sum, s->scale);
    tn_node *clone = tn_clone_node(ir, node);
    clone->inputs.items[0] = queries;
    clone->body = tn_replace(node->body, f.sum, s->rest ? tn_add(sum, s->rest) : sum);
    for (int side = 0; side < 2; side++) {
        clone->relative[side] = tables[side] != NULL;
        if (tables[side]) TN_PUSH(ir->arena, clone->inputs, tables[side]);
    }
    tn_replace_value(pass, old, tn_new_output(ir, clone, old->type, old->shape));
}
