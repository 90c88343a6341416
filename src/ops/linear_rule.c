#include "ops/linear_rule.h"

#include "ops/loop.h"

// ---- The loop ----

// Element `place` of a head at a token, over a map's batch and head axes.
static tn_expr *entry(tn_value *x, tn_dim token, tn_dim place) {
    tn_dims at = tn_axes(x->shape);
    return tn_cast(tn_load(x, TN_DIMS(at.at[0], at.at[1], token, place)), TN_FLOAT32);
}

// [batch, heads, value width]: a token's vector from each head of x, times that head's matrix.
static tn_value *read_state(tn_value *x, tn_dim token, tn_value *state) {
    tn_dims shape = tn_dims_remove(state->shape, 2), at = tn_axes(shape);
    tn_dim row = tn_fresh_axis(state->shape.at[2]);
    tn_expr *term = tn_multiply(entry(x, token, row), tn_load(state, tn_dims_insert(at, 2, row)));
    return tn_map(TN_FLOAT32, shape, tn_reduce(TN_ADD, row, term));
}

static tn_value *as_piece(tn_value *x) {
    return tn_reshape(x, tn_dims_insert(x->shape, 0, tn_size(x->ir, 1)));
}

static tn_expr *output_scale(tn_lowering *op, tn_dim width) {
    double scale = float_attribute(op, "scale", 0);
    tn_expr *root = tn_unary(TN_SQRT, tn_cast(width, TN_FLOAT32));
    return scale != 0 ? tn_like(root, scale) : tn_divide(tn_like(root, 1), root);
}

static tn_value *update_for(const tn_linear_rule *r, tn_dim token, tn_value *state) {
    tn_dims shape = tn_dims_remove(state->shape, 2);
    tn_expr *update = entry(r->v, token, tn_axes(shape).at[2]);
    if (r->rate)
        update = tn_multiply(entry(r->rate, token, tn_size(state->ir, 0)),
                             tn_subtract(update, element(read_state(r->k, token, state))));
    return tn_map(TN_FLOAT32, shape, update);
}

static void take_token(const tn_loop *loop, tn_iteration *iteration) {
    const tn_linear_rule *r = loop->state;
    tn_value *state = iteration->carried->value, **piece = iteration->pieces;
    tn_dims shape = state->shape, at = tn_axes(shape);
    tn_dim token = iteration->number;
    if (r->decay)
        state =
            tn_map(TN_FLOAT32, shape,
                   tn_multiply(element(state), tn_unary(TN_EXP, entry(r->decay, token, at.at[2]))));
    tn_value *update = update_for(r, token, state);
    tn_expr *change =
        tn_multiply(entry(r->k, token, at.at[2]), tn_load(update, tn_dims_remove(at, 2)));
    state = tn_map(TN_FLOAT32, shape, tn_add(element(state), change));
    iteration->next[0] = (tn_datum){.value = state};

    tn_value *y = read_state(r->q, token, tn_repeat_heads(loop->op, state, r->q->shape.at[1]));
    tn_expr *scale = output_scale(loop->op, shape.at[2]);
    *piece++ = as_piece(tn_map(TN_FLOAT32, y->shape, tn_multiply(element(y), scale)));
    if (r->keeps_states) *piece++ = as_piece(state);
    if (r->keeps_updates) *piece = as_piece(update);
}

// The loop's pieces as [batch, tokens, ...], each token's being of `shape`.
static tn_value *by_token(const tn_loop *loop, int piece, tn_dims shape) {
    const tn_linear_rule *r = loop->state;
    shape = tn_dims_insert(shape, 0, r->q->shape.at[2]);
    tn_value *joined = loop->joined[piece]
                           ? tn_reshape(loop->joined[piece], shape)
                           : tn_map(TN_FLOAT32, shape, tn_number(loop->op->ir, TN_FLOAT32, 0));
    return tn_move_axis(joined, 0, 1);
}

tn_linear_results tn_follow_rule(tn_lowering *op, tn_linear_rule rule, tn_value *first) {
    tn_dims shape = tn_dims_set(rule.v->shape, 2, rule.k->shape.at[3]);
    tn_expr *start = first ? tn_cast(load_stretched(op, first, shape), TN_FLOAT32)
                           : tn_number(op->ir, TN_FLOAT32, 0);
    tn_datum state = {.value = tn_map(TN_FLOAT32, shape, start)};
    tn_loop loop = {.op = op,
                    .limit = rule.q->shape.at[2],
                    .carried_count = 1,
                    .piece_count = 1 + rule.keeps_states + rule.keeps_updates,
                    .carried = &state,
                    .body = take_token,
                    .state = &rule};
    tn_lower_loop(&loop);

    tn_dims vectors = tn_dims_remove(shape, 2);
    tn_linear_results results = {.last = loop.carried->value};
    results.y = by_token(&loop, 0, tn_dims_set(vectors, 1, rule.q->shape.at[1]));
    if (rule.keeps_states) results.states = by_token(&loop, 1, shape);
    if (rule.keeps_updates) results.updates = by_token(&loop, loop.piece_count - 1, vectors);
    return results;
}

// ---- Inputs ----

enum { GATED_DELTA, GATED, DELTA };

static tn_value *gate_input(tn_lowering *op, int position, int sole_rule) {
    int rule = choice_attribute(op, "update_rule",
                                (const char *[]){"gated_delta", "gated", "delta", "linear", NULL});
    bool used = rule == GATED_DELTA || rule == sole_rule;
    if (used != (optional_input(op, position) != NULL))
        fail(op, "%s's update_rule %s input %d", op->node->type, used ? "needs" : "does not take",
             position);
    return optional_input(op, position);
}

tn_value *tn_decay_input(tn_lowering *op, int position) {
    return gate_input(op, position, GATED);
}

tn_value *tn_rate_input(tn_lowering *op, int position) {
    return gate_input(op, position, DELTA);
}

static tn_value *token_input(tn_lowering *op, int position) {
    tn_value *x = input_of_rank(op, position, 3, 3);
    for (int k = 0; k < 2; k++) require_equal(op, input_of_rank(op, 0, 3, 3), k, x, k);
    return x;
}

// A gate has one entry for all heads, one for each, or one for each of `width` places in each.
static tn_value *gate_heads(tn_lowering *op, int position, int64_t heads, tn_dim width) {
    tn_value *x = token_input(op, position);
    bool is_shared = tn_ask(tn_equal(x->shape.at[2], size(op, 1)), false);
    x = tn_split_heads(op, x, is_shared ? 1 : heads);
    tn_dims shape = TN_DIMS(x->shape.at[0], size(op, heads), x->shape.at[2], width);
    return tn_map(x->type, shape, load_stretched(op, x, shape));
}

tn_linear_rule tn_read_linear_rule(tn_lowering *op, int64_t queries, int64_t keys, int64_t values) {
    tn_linear_rule r = {.q = tn_split_heads(op, token_input(op, 0), queries),
                        .k = tn_split_heads(op, token_input(op, 1), keys),
                        .v = tn_split_heads(op, token_input(op, 2), values)};
    require_equal(op, r.q, 3, r.k, 3);
    r.k = tn_repeat_heads(op, r.k, size(op, values));
    if (tn_decay_input(op, 4)) r.decay = gate_heads(op, 4, values, r.k->shape.at[3]);
    if (tn_rate_input(op, 5)) r.rate = gate_heads(op, 5, values, size(op, 1));
    return r;
}
