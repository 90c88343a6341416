// ONNX Runtime's two forms of linear attention.
#include "ops/contrib/history.h"
#include "ops/contrib/ragged.h"
#include "ops/linear_rule.h"

// ---- LinearAttention ----

static tn_linear_rule some_tokens(tn_linear_rule rule, tn_dim first, tn_dim count) {
    tn_value **parts[] = {&rule.q, &rule.k, &rule.v, &rule.decay, &rule.rate};
    for (int i = 0; i < TN_COUNT(parts); i++)
        if (*parts[i]) *parts[i] = tn_slice(*parts[i], 2, first, count);
    return rule;
}

// The window's tokens have a loop of their own, so that no other token's state is stored.
static tn_linear_results with_last_states(tn_lowering *op, tn_linear_rule rule, tn_value *past) {
    tn_dim window = tn_state_window(op), tokens = rule.q->shape.at[2];
    tn_dim late = tn_min(tokens, window), early = tn_subtract(tokens, late);
    tn_linear_results before = tn_follow_rule(op, some_tokens(rule, size(op, 0), early), past);
    rule.keeps_states = true;
    tn_linear_results after = tn_follow_rule(op, some_tokens(rule, early, late), before.last);

    tn_value *states = tn_move_axis(after.states, 1, 0);
    tn_dims shape = tn_dims_set(states->shape, 0, window), at = tn_axes(shape);
    at.at[0] = tn_subtract(tn_add(at.at[0], late), window);
    tn_expr *state = tn_load_padded(states, at, tn_number(op->ir, TN_FLOAT32, 0));
    return (tn_linear_results){.y = tn_concat((tn_value *[]){before.y, after.y}, 2, 1),
                               .last = tn_map(TN_FLOAT32, shape, state)};
}

// Its kv_num_heads counts the values. The keys are as wide as the queries, and may be fewer.
static void lower_linear_attention(tn_lowering *op) {
    int64_t queries = tn_head_count(op, "q_num_heads"), heads = tn_head_count(op, "kv_num_heads");
    int64_t width = tn_settle(float_input(op, 0, 3, 3)->shape.at[2]) / queries;
    int64_t keys = width ? tn_settle(float_input(op, 1, 3, 3)->shape.at[2]) / width : heads;
    tn_linear_rule rule = tn_read_linear_rule(op, queries, keys, heads);
    if (queries < heads) rule.q = tn_repeat_heads(op, rule.q, size(op, heads));
    tn_value *past = tn_newest_state(op, 3, 4);
    tn_linear_results results = tn_is(tn_state_window(op), 0) ? tn_follow_rule(op, rule, past)
                                                              : with_last_states(op, rule, past);
    output(op, 0, tn_convert_value(tn_join_heads(tn_move_axis(results.y, 1, 2)), rule.q->type));
    output(op, 1, tn_convert_value(results.last, past ? past->type : rule.q->type));
}

// ---- GatedDeltaNet: its inputs, each as [tokens, heads, width] ----

enum { QUERIES, KEYS, VALUES, OFFSETS, DECAY, RATE, STATE, A_LOG, DT_BIAS, COUNTS, CAPTURES };
enum { PLAIN, SOFTPLUS, SIGMOID };

// The one or two axes that count the tokens.
static tn_dims token_axes(tn_lowering *op) {
    int inner = optional_input(op, KEYS) || optional_input(op, VALUES) ? 2 : 1;
    tn_value *q = float_input(op, QUERIES, inner + 1, inner + 2);
    return tn_dims_range(q->shape, 0, q->shape.rank - inner);
}

// An input with from `least` to 2 axes after the tokens'.
static tn_value *token_heads(tn_lowering *op, int position, int least) {
    tn_dims tokens = token_axes(op);
    tn_value *x = float_input(op, position, tokens.rank + least, tokens.rank + 2);
    for (int k = 0; k < tokens.rank; k++) require_equal(op, x, k, input(op, QUERIES), k);
    return tn_reshape(x, TN_DIMS(tn_volume(op->ir, tokens), x->shape.at[tokens.rank],
                                 tn_span(op->ir, x->shape, tokens.rank + 1, x->shape.rank)));
}

// Only the state's shape tells how one input divides into all three.
static void split_packed(tn_lowering *op, tn_value *x[3]) {
    tn_value *all = token_heads(op, QUERIES, 1), *state = float_input(op, STATE, 4, 4);
    int64_t heads = tn_settle(state->shape.at[1]), values = tn_settle(state->shape.at[2]);
    int64_t width = tn_settle(state->shape.at[3]);
    int64_t rest = tn_settle(all->shape.at[1]) - heads * values, first = 0;
    if (width < 1 || rest < 1 || rest % (2 * width))
        fail(op, "%s cannot split %s into queries, keys and values for a state of %s",
             op->node->type, shape_text(input(op, QUERIES)), shape_text(state));
    for (int i = 0; i < 3; i++) {
        int64_t count = i == VALUES ? heads : rest / 2 / width, each = i == VALUES ? values : width;
        x[i] = tn_reshape(tn_slice(all, 1, size(op, first), size(op, count * each)),
                          TN_DIMS(all->shape.at[0], size(op, count), size(op, each)));
        first += count * each;
    }
}

static int gate_activation(tn_lowering *op) {
    static const char *const names[] = {"none", "softplus", "qwen", "sigmoid", "kda", NULL};
    return (choice_attribute(op, "gate_activation", names) + 1) / 2;
}

static tn_value *of_unit_length(tn_lowering *op, tn_value *x) {
    if (!integer_attribute(op, "qk_l2_norm", 0)) return x;
    tn_expr *own = tn_cast(element(x), TN_FLOAT32);
    tn_value *squares = tn_map(TN_FLOAT32, x->shape, tn_multiply(own, own));
    tn_expr *sum = tn_load_broadcast(tn_reduce_axes(squares, TN_ADD, TN_AXIS_BIT(2)), x->shape);
    sum = tn_add(sum, tn_like(sum, gate_activation(op) == SIGMOID ? 1e-6 : 1e-12));
    return tn_map(TN_FLOAT32, x->shape, tn_divide(own, tn_unary(TN_SQRT, sum)));
}

// It has an entry for each head, or `width` for each.
static tn_value *gate_heads(tn_lowering *op, int position, tn_value *v, tn_dim width) {
    tn_value *x = token_heads(op, position, 1);
    require_equal(op, x, 1, v, 1);
    if (!tn_is(x->shape.at[2], 1))
        tn_demand(tn_equal(x->shape.at[2], width),
                  "%s cannot take the gate %s for %s places a head", op->node->type,
                  shape_text(input(op, position)), tn_dim_text(width));
    return tn_convert_value(x, TN_FLOAT32);
}

// The same for a parameter of a gate, as its element for a map of the gate's shape.
static tn_expr *gate_parameter(tn_lowering *op, int position, tn_value *gate) {
    tn_value *x = float_input(op, position, 1, 2);
    tn_dim count = tn_volume(op->ir, x->shape);
    tn_dims shape = tn_dims_remove(gate->shape, 0);
    if (tn_ask(tn_equal(count, shape.at[0]), true)) shape.at[1] = size(op, 1);
    tn_demand(tn_equal(count, tn_volume(op->ir, shape)), "%s cannot apply %s to the decay %s",
              op->node->type, shape_text(x), shape_text(input(op, DECAY)));
    return tn_cast(tn_load_broadcast(tn_reshape(x, shape), gate->shape), TN_FLOAT32);
}

static tn_value *read_decay(tn_lowering *op, tn_value *v, tn_dim width) {
    int activation = gate_activation(op);
    if (activation == PLAIN && (optional_input(op, A_LOG) || optional_input(op, DT_BIAS)))
        fail(op, "%s takes a_log and dt_bias only with a gate_activation", op->node->type);
    if (!tn_decay_input(op, DECAY)) return NULL;
    tn_value *raw = gate_heads(op, DECAY, v, width);
    if (activation == PLAIN) return raw;
    tn_expr *x = tn_add(element(raw), gate_parameter(op, DT_BIAS, raw));
    tn_expr *gain = tn_unary(TN_EXP, gate_parameter(op, A_LOG, raw));
    tn_expr *least = tn_like(x, float_attribute(op, "gate_lower_bound", -5));
    return tn_map(TN_FLOAT32, raw->shape,
                  activation == SOFTPLUS ? tn_unary(TN_NEGATE, tn_multiply(gain, tn_softplus(x)))
                                         : tn_multiply(least, tn_sigmoid(tn_multiply(gain, x))));
}

static tn_value *read_rate(tn_lowering *op, tn_value *v) {
    bool is_raw =
        choice_attribute(op, "beta_activation", (const char *[]){"none", "sigmoid", NULL});
    if (!tn_rate_input(op, RATE)) return NULL;
    tn_value *x = gate_heads(op, RATE, v, size(op, 1));
    return is_raw ? tn_map(TN_FLOAT32, x->shape, tn_sigmoid(element(x))) : x;
}

// ---- GatedDeltaNet: its sequences ----

// There are no offsets if all are of one length.
static tn_ragged find_sequences(tn_lowering *op) {
    tn_dims axes = token_axes(op);
    tn_dim tokens = tn_volume(op->ir, axes);
    if (optional_input(op, OFFSETS) && axes.rank == 2)
        fail(op, "%s cannot take cu_seqlens beside an axis of sequences", op->node->type);
    if (optional_input(op, OFFSETS)) return tn_read_ragged(op, OFFSETS, tokens);
    if (axes.rank == 2) return (tn_ragged){NULL, axes.at[0], tokens, axes.at[1]};
    tn_dim batch = float_input(op, STATE, 4, 4)->shape.at[0];
    tn_dim length = tn_quotient(tokens, tn_max(batch, size(op, 1)));
    tn_demand(tn_equal(tn_multiply(batch, length), tokens),
              "%s cannot share %s tokens among %s sequences", op->node->type, tn_dim_text(tokens),
              tn_dim_text(batch));
    return (tn_ragged){NULL, batch, tokens, length};
}

// The padding is zeros, which as keys and as a decay's logarithm leave the state as it is.
static tn_value *as_heads(tn_ragged r, tn_value *x) {
    if (!x) return NULL;
    x = r.offsets ? tn_pad_sequences(r, x, r.longest)
                  : tn_reshape(x, TN_DIMS(r.batch, r.longest, x->shape.at[1], x->shape.at[2]));
    return tn_move_axis(x, 1, 2);
}

// The first few tokens of x, which is [batch, length, heads, width], as a row for each sequence.
static tn_value *captured(tn_lowering *op, tn_ragged r, tn_value *x) {
    tn_dim capacity = tn_capture_capacity(op, COUNTS);
    tn_dims shape = tn_dims_set(x->shape, 1, capacity), at = tn_axes(shape);
    tn_dim count = r.offsets ? tn_min(tn_token_count(r, at.at[0]), r.longest) : r.longest;
    if (optional_input(op, COUNTS)) {
        tn_expr *asked = tn_load(tn_counts_input(op, COUNTS, r.batch), TN_DIMS(at.at[0]));
        count = tn_min(count, tn_clamped_index(asked, capacity));
    }
    tn_expr *is_wanted = tn_less(at.at[1], count), *own = tn_cast(tn_load(x, at), TN_FLOAT32);
    if (optional_input(op, CAPTURES)) {
        tn_expr *flag = tn_load_scalar(tn_counts_input(op, CAPTURES, size(op, 1)));
        is_wanted = tn_and(is_wanted, tn_not(tn_equal(flag, tn_like(flag, 0))));
    }
    return tn_reshape(tn_map(TN_FLOAT32, shape, tn_choose(is_wanted, own, tn_like(own, 0))),
                      TN_DIMS(r.batch, tn_span(op->ir, shape, 1, 4)));
}

// What replays the first tokens: the factors of decay, the keys, and the updates.
static tn_value *transitions(tn_lowering *op, tn_ragged r, tn_value *decay, tn_value *k,
                             tn_value *updates) {
    tn_expr *factor = decay ? tn_unary(TN_EXP, element(decay)) : tn_number(op->ir, TN_FLOAT32, 1);
    tn_dims shape =
        decay ? decay->shape : TN_DIMS(r.batch, updates->shape.at[2], r.longest, size(op, 1));
    tn_value *parts[] = {captured(op, r, tn_move_axis(tn_map(TN_FLOAT32, shape, factor), 1, 2)),
                         captured(op, r, tn_move_axis(k, 1, 2)), captured(op, r, updates)};
    return tn_concat(parts, TN_COUNT(parts), 1);
}

// The state has a row for each place of a value.
static tn_value *first_state(tn_lowering *op, tn_linear_rule rule) {
    if (!optional_input(op, STATE)) return NULL;
    tn_value *state = float_input(op, STATE, 4, 4);
    for (int k = 0; k < 3; k++) require_equal(op, state, k, rule.v, k + (k == 2));
    require_equal(op, state, 3, rule.k, 3);
    return tn_move_axis(state, 2, 3);
}

static void lower_delta_net(tn_lowering *op) {
    tn_value *x[3];
    if (!optional_input(op, KEYS) && !optional_input(op, VALUES))
        split_packed(op, x);
    else
        for (int i = 0; i < 3; i++) x[i] = token_heads(op, i, 2);
    for (int k = 1; k < 3; k++) require_equal(op, x[QUERIES], k, x[KEYS], k);
    tn_capture_capacity(op, COUNTS); // for its checks
    tn_dim heads = x[VALUES]->shape.at[1], width = x[KEYS]->shape.at[2];
    tn_ragged r = find_sequences(op);
    tn_value *k = as_heads(r, of_unit_length(op, x[KEYS]));
    tn_value *decay = as_heads(r, read_decay(op, x[VALUES], width));
    tn_linear_rule rule = {
        .q = tn_repeat_heads(op, as_heads(r, of_unit_length(op, x[QUERIES])), heads),
        .k = tn_repeat_heads(op, k, heads),
        .v = as_heads(r, x[VALUES]),
        .decay = decay ? tn_expand(decay, tn_dims_set(decay->shape, 3, width)) : NULL,
        .rate = as_heads(r, read_rate(op, x[VALUES])),
        .keeps_updates = wants_output(op, 2)};
    tn_linear_results results = tn_follow_rule(op, rule, first_state(op, rule));

    tn_value *y = r.offsets ? tn_join_sequences(r, results.y) : results.y;
    y = tn_reshape(y, tn_dims_join(token_axes(op), tn_dims_remove(x[VALUES]->shape, 0)));
    output(op, 0, tn_convert_value(y, x[QUERIES]->type));
    output(op, 1, tn_move_axis(results.last, 2, 3));
    if (results.updates) output(op, 2, transitions(op, r, decay, k, results.updates));
}

const tn_operator tn_delta_nets_operators[] = {
    {"com.microsoft/GatedDeltaNet", lower_delta_net, 0},
    {"com.microsoft/LinearAttention", lower_linear_attention, 0},
    {0},
};
