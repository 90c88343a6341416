// The standard's attention operators and its rotary embedding.
#include <math.h>

#include "ops/heads.h"

static tn_value *heads_input(tn_lowering *op, int position, const char *count) {
    tn_value *x = input_of_rank(op, position, 3, 4);
    return x->shape.rank == 4 ? x : tn_split_heads(op, x, tn_head_count(op, count));
}

// A mask that has too few keys forbids the rest.
static void apply_mask(tn_lowering *op, tn_scores *scores, tn_value *mask) {
    int last = mask->shape.rank - 1;
    tn_dim keys = scores->shape.at[3];
    bool is_flag = mask->type == TN_BOOL;
    if (!is_flag) mask = tn_convert_value(mask, scores->value->type);
    if (last >= 0 && tn_ask(tn_less(mask->shape.at[last], keys), false)) {
        tn_dims shape = tn_dims_set(mask->shape, last, keys);
        tn_expr *forbidden = tn_number(op->ir, mask->type, is_flag ? 0 : -INFINITY);
        mask = tn_map(mask->type, shape, tn_load_padded(mask, tn_axes(shape), forbidden));
    }
    tn_expr *entry = load_stretched(op, mask, scores->shape);
    if (is_flag)
        tn_mask_scores(scores, entry);
    else
        scores->value = tn_add(scores->value, entry);
}

static int64_t window_attribute(tn_lowering *op, const char *name) {
    int64_t reach = integer_attribute(op, name, -1);
    if (reach < -1) fail(op, "Attention's %s is %lld", name, (long long)reach);
    return reach > INT32_MAX / 2 ? -1 : reach;
}

// Keeps each query to the keys near its own place, which follows `earlier` keys, or else ends with
// its sample's count of real ones. Returns whether that may leave a query with none.
static bool apply_windows(tn_lowering *op, tn_scores *scores, tn_dim earlier) {
    int64_t left = window_attribute(op, "left_window_size");
    int64_t right =
        integer_attribute(op, "is_causal", 0) ? 0 : window_attribute(op, "right_window_size");
    tn_expr *allowed = tn_boolean(op->ir, true);
    if (optional_input(op, 6)) {
        tn_value *counts = input_of_rank(op, 6, 1, 1);
        tn_demand(tn_equal(counts->shape.at[0], scores->shape.at[0]),
                  "Attention needs a count of keys for each sample, not %s", shape_text(counts));
        tn_expr *count = tn_cast(tn_load(counts, TN_DIMS(scores->batch)), TN_INT64);
        count = tn_clamp(count, tn_like(count, 0), tn_cast(scores->shape.at[3], TN_INT64));
        allowed = tn_less(scores->key, tn_cast(count, TN_INDEX));
        earlier = tn_subtract(tn_cast(count, TN_INDEX), scores->shape.at[2]);
    }
    tn_dim place = tn_add(scores->query, earlier);
    if (left >= 0) allowed = tn_and(allowed, tn_less_equal(tn_plus(place, -left), scores->key));
    if (right >= 0) allowed = tn_and(allowed, tn_less_equal(scores->key, tn_plus(place, right)));
    tn_mask_scores(scores, allowed);
    return left >= 0 || optional_input(op, 6);
}

static void widen_for_softmax(tn_lowering *op, tn_scores *scores) {
    if (type_attribute(op, "softmax_precision", TN_FLOAT32) == TN_FLOAT64)
        scores->value = tn_cast(scores->value, TN_FLOAT64);
}

static void lower_attention(tn_lowering *op) {
    tn_value *q = heads_input(op, 0, "q_num_heads"), *past = optional_input(op, 4);
    if (!past != !optional_input(op, 5) || (past && optional_input(op, 6)))
        fail(op, "Attention takes past keys with past values, and neither with nonpad_kv_seqlen");
    tn_value *k = tn_after_past(op, past, heads_input(op, 1, "kv_num_heads"));
    tn_value *v = tn_after_past(op, optional_input(op, 5), heads_input(op, 2, "kv_num_heads"));
    int64_t shown = wants_output(op, 3) ? integer_attribute(op, "qk_matmul_output_mode", 0) : -1;
    if (wants_output(op, 3) && (shown < 0 || shown > 3))
        fail(op, "Attention's qk_matmul_output_mode is %lld", (long long)shown);

    tn_scores scores = tn_score_heads(op, q, k);
    if (shown == 0) output(op, 3, tn_scores_as(&scores, q->type));
    tn_cap_scores(op, &scores);
    if (shown == 1) output(op, 3, tn_scores_as(&scores, q->type));
    if (optional_input(op, 3)) apply_mask(op, &scores, input(op, 3));
    bool may_be_empty = apply_windows(op, &scores, past ? past->shape.at[2] : size(op, 0));
    if (shown == 2) output(op, 3, tn_scores_as(&scores, q->type));
    widen_for_softmax(op, &scores);
    tn_value *weights = tn_weigh_scores(&scores, may_be_empty || optional_input(op, 3));
    if (shown == 3) output(op, 3, tn_convert_value(weights, q->type));

    tn_value *y = tn_attend(op, weights, v, q->type);
    output(op, 0, input(op, 0)->shape.rank == 3 ? tn_join_heads(y) : y);
    output(op, 1, k);
    output(op, 2, v);
}

// x after the subgraph in the attribute, if there is one.
static tn_value *modified(tn_lowering *op, const char *name, tn_value *x) {
    if (!attribute(op, name)) return x;
    const tn_onnx_graph *graph = required_attribute(op, name, TN_ATTRIBUTE_GRAPH)->graph;
    if (graph->inputs.count != 1 || graph->outputs.count != 1)
        fail(op, "FlexAttention's %s must have one input and one output", name);
    x = tn_convert_value(x, type_attribute(op, "softmax_precision", x->type));
    tn_value *y = tn_lower_subgraph(op, graph, &(tn_datum){.value = x})->value;
    if (!y || y->sequence || y->type != x->type)
        fail(op, "FlexAttention's %s must give a tensor of %s", name, tn_type_name(x->type));
    return tn_map(tn_wide_type(x->type), x->shape, load_stretched(op, y, x->shape));
}

static void lower_flex_attention(tn_lowering *op) {
    tn_value *q = input_of_rank(op, 0, 4, 4);
    tn_scores scores = tn_score_heads(op, q, input_of_rank(op, 1, 4, 4));
    widen_for_softmax(op, &scores);
    scores.value = element(modified(op, "score_mod", tn_scores_as(&scores, scores.value->type)));
    tn_value *weights = modified(op, "prob_mod", tn_weigh_scores(&scores, false));
    output(op, 0, tn_attend(op, weights, input_of_rank(op, 2, 4, 4), q->type));
}

// A table with a row for each token, which may serve every sample.
static tn_value *token_table(tn_lowering *op, int position, tn_value *x) {
    tn_value *table = input_of_rank(op, position, 3, 3);
    tn_dims shape = TN_DIMS(x->shape.at[0], x->shape.at[2], table->shape.at[2]);
    table = tn_map(table->type, shape, load_stretched(op, table, shape));
    return tn_reshape(table, TN_DIMS(tn_span(op->ir, shape, 0, 2), shape.at[2]));
}

static void lower_rotary_embedding(tn_lowering *op) {
    tn_value *x = heads_input(op, 0, "num_heads");
    int64_t width = integer_attribute(op, "rotary_embedding_dim", 0);
    tn_rotation r = {.width = width ? size(op, width) : x->shape.at[3],
                     .interleaved = integer_attribute(op, "interleaved", 0)};
    if (optional_input(op, 3)) {
        r.cosines = input_of_rank(op, 1, 2, 2);
        r.sines = input_of_rank(op, 2, 2, 2);
        r.row = tn_rotation_row(op, x, r.cosines, input(op, 3));
    } else {
        r.cosines = token_table(op, 1, x);
        r.sines = token_table(op, 2, x);
        tn_dims at = tn_axes(x->shape);
        r.row = tn_add(tn_multiply(at.at[0], x->shape.at[2]), at.at[2]);
    }
    tn_value *y = tn_rotate_heads(op, x, r);
    output(op, 0, input(op, 0)->shape.rank == 3 ? tn_join_heads(y) : y);
}

const tn_operator tn_attention_operators[] = {
    {"Attention", lower_attention, 0},
    {"RotaryEmbedding", lower_rotary_embedding, 0},
    {"ai.onnx.preview/FlexAttention", lower_flex_attention, 0},
    {0},
};
