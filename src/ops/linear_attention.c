// LinearAttention: a loop over the tokens that carries each head's float32 state.
#include "ops/heads.h"
#include "ops/loop.h"

// Each is heads. The keys, and the gates unless they are NULL, have one for each of the state's.
typedef struct recurrence {
    tn_value *q, *k, *v, *decay, *rate;
    tn_expr *scale;
} recurrence;

// Element `place` of a head at a token, over a map's batch and head axes. A width of 1 broadcasts.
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

static void take_token(const tn_loop *loop, tn_iteration *iteration) {
    const recurrence *r = loop->state;
    tn_value *state = iteration->carried->value;
    tn_dims shape = state->shape, at = tn_axes(shape);
    tn_dim token = iteration->number;
    if (r->decay)
        state =
            tn_map(TN_FLOAT32, shape,
                   tn_multiply(element(state), tn_unary(TN_EXP, entry(r->decay, token, at.at[2]))));
    tn_expr *update = entry(r->v, token, at.at[3]);
    if (r->rate) {
        tn_expr *recalled = tn_load(read_state(r->k, token, state), tn_dims_remove(at, 2));
        update = tn_multiply(entry(r->rate, token, at.at[2]), tn_subtract(update, recalled));
    }
    state = tn_map(TN_FLOAT32, shape,
                   tn_add(element(state), tn_multiply(entry(r->k, token, at.at[2]), update)));
    iteration->next[0] = (tn_datum){.value = state};

    tn_value *y = read_state(r->q, token, tn_repeat_heads(loop->op, state, r->q->shape.at[1]));
    iteration->pieces[0] =
        as_piece(tn_map(TN_FLOAT32, y->shape, tn_multiply(element(y), r->scale)));
    if (loop->piece_count > 1) iteration->pieces[1] = as_piece(state);
}

static tn_value *token_input(tn_lowering *op, int position) {
    tn_value *x = input_of_rank(op, position, 3, 3);
    for (int k = 0; k < 2; k++) require_equal(op, input_of_rank(op, 0, 3, 3), k, x, k);
    return x;
}

// A gate has one entry for all heads, one for each, or one for each of `width` places in each.
static tn_value *gate(tn_lowering *op, int position, bool used, int64_t heads, tn_dim width) {
    if (used != (optional_input(op, position) != NULL))
        fail(op, "LinearAttention's update_rule %s input %d", used ? "needs" : "does not take",
             position);
    if (!used) return NULL;
    tn_value *x = token_input(op, position);
    bool is_shared = tn_ask(tn_equal(x->shape.at[2], size(op, 1)), false);
    x = tn_split_heads(op, x, is_shared ? 1 : heads);
    tn_dims shape = TN_DIMS(x->shape.at[0], size(op, heads), x->shape.at[2], width);
    return tn_map(x->type, shape, load_stretched(op, x, shape));
}

// The loop's pieces as [batch, tokens, ...], each token's being of `shape`.
static tn_value *by_token(tn_lowering *op, tn_value *joined, tn_dims shape, tn_type type) {
    shape = tn_dims_insert(shape, 0, input(op, 0)->shape.at[1]);
    joined = joined ? tn_reshape(joined, shape) : tn_map(type, shape, tn_number(op->ir, type, 0));
    return tn_convert_value(tn_move_axis(joined, 0, 1), type);
}

static void lower_linear_attention(tn_lowering *op) {
    int rule = choice_attribute(op, "update_rule",
                                (const char *[]){"gated_delta", "gated", "delta", "linear", NULL});
    int64_t queries = tn_head_count(op, "q_num_heads"), keys = tn_head_count(op, "kv_num_heads");
    int64_t heads =
        integer_attribute(op, "v_num_heads", 0) ? tn_head_count(op, "v_num_heads") : keys;
    recurrence r = {.q = tn_split_heads(op, token_input(op, 0), queries),
                    .k = tn_split_heads(op, token_input(op, 1), keys),
                    .v = tn_split_heads(op, token_input(op, 2), heads)};
    require_equal(op, r.q, 3, r.k, 3);
    r.k = tn_repeat_heads(op, r.k, size(op, heads));
    if (heads != keys) r.q = tn_repeat_heads(op, r.q, size(op, heads));
    tn_dim width = r.k->shape.at[3];
    r.decay = gate(op, 4, rule <= 1, heads, width);
    r.rate = gate(op, 5, rule % 2 == 0, heads, size(op, 1));
    double scale = float_attribute(op, "scale", 0);
    tn_expr *root = tn_unary(TN_SQRT, tn_cast(width, TN_FLOAT32));
    r.scale = scale != 0 ? tn_like(root, scale) : tn_divide(tn_like(root, 1), root);

    tn_dims shape = tn_dims_set(r.v->shape, 2, width);
    tn_value *past = optional_input(op, 3);
    tn_expr *first = past ? tn_cast(load_stretched(op, past, shape), TN_FLOAT32) : tn_like(root, 0);
    tn_datum state = {.value = tn_map(TN_FLOAT32, shape, first)};
    tn_loop loop = {.op = op,
                    .limit = r.q->shape.at[2],
                    .carried_count = 1,
                    .piece_count = 1 + wants_output(op, 2),
                    .carried = &state,
                    .body = take_token,
                    .state = &r};
    tn_lower_loop(&loop);

    tn_type state_type = past ? past->type : r.q->type;
    tn_dims flat = TN_DIMS(shape.at[0], tn_multiply(r.q->shape.at[1], shape.at[3]));
    output(op, 0, by_token(op, loop.joined[0], flat, r.q->type));
    output(op, 1, tn_convert_value(loop.carried->value, state_type));
    if (wants_output(op, 2)) output(op, 2, by_token(op, loop.joined[1], shape, state_type));
}

const tn_operator tn_linear_attention_operators[] = {
    {"LinearAttention", lower_linear_attention, 0},
    {0},
};
