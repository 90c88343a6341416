// GroupQueryAttention: a decoder's attention, with its norms, its rotation and its caches.
#include "ops/contrib/grouped_attention.h"

// Where each sample's tokens lie in the cache, over axis 0.
typedef struct cache_span {
    tn_dim total, capacity;
    tn_dim earlier, end;
} cache_span;

static tn_dim count_per_sample(tn_lowering *op, int position, tn_dim batch, int added,
                               tn_dim most) {
    tn_value *counts = flattened(input(op, position));
    tn_expr *count = tn_cast(load_stretched(op, counts, TN_DIMS(batch)), TN_INT64);
    count = tn_add(count, tn_like(count, added));
    return tn_cast(tn_clamp(count, tn_like(count, 0), tn_cast(most, TN_INT64)), TN_INDEX);
}

static cache_span find_span(tn_lowering *op, tn_value *q, tn_value *past) {
    tn_dim batch = q->shape.at[0], fresh = q->shape.at[2];
    tn_dim total = size_from(tn_load_scalar(input(op, 6)));
    tn_demand(tn_less_equal(fresh, total),
              "GroupQueryAttention's total_sequence_length is %s, for %s new tokens",
              tn_dim_text(total), tn_dim_text(fresh));
    tn_dim capacity = tn_max(tn_max(total, fresh), past ? past->shape.at[2] : fresh);
    tn_dim end = count_per_sample(op, 5, batch, 1, capacity);
    if (optional_input(op, 16)) fresh = count_per_sample(op, 16, batch, 0, fresh);
    return (cache_span){total, capacity, tn_max(tn_subtract(end, fresh), size(op, 0)), end};
}

static tn_value *updated_cache(tn_lowering *op, tn_value *past, tn_value *x, cache_span span) {
    tn_dims shape = tn_dims_set(x->shape, 2, span.capacity), at = tn_axes(shape);
    tn_expr *zero = tn_number(op->ir, x->type, 0), *old = zero;
    if (past) {
        tn_after_past(op, past, x); // for its checks
        old = tn_choose(tn_less(at.at[2], span.earlier), tn_load_padded(past, at, zero), zero);
        past->is_cache = true;
    }
    return tn_map(x->type, shape,
                  tn_load_padded(x, tn_dims_set(at, 2, tn_subtract(at.at[2], span.earlier)), old));
}

tn_value *tn_normalized_heads(tn_lowering *op, tn_value *x, int position, const char *name) {
    if (!optional_input(op, position)) return x;
    tn_value *squares = tn_map(tn_wide_type(x->type), x->shape, tn_lp_power(element(x), 2));
    tn_expr *power = tn_load_broadcast(tn_mean(squares, TN_AXIS_BIT(3)), x->shape);
    double epsilon = float_attribute(op, name, float_attribute(op, "qk_norm_epsilon", 1e-6));
    tn_expr *y = tn_divide(element(x), tn_unary(TN_SQRT, tn_add(power, tn_like(power, epsilon))));
    return tn_map(x->type, x->shape,
                  tn_multiply(y, load_stretched(op, input(op, position), x->shape)));
}

// Of each sample's tokens in the rotary tables. One step checks it for all layers, since kernels
// that may fail are not launched together.
static tn_dim first_row(tn_lowering *op, const tn_value *x, tn_dim earlier, tn_dim rows) {
    tn_dims batch = TN_DIMS(x->shape.at[0]);
    tn_dim before_last = tn_max(tn_plus(x->shape.at[2], -1), size(op, 0));
    tn_expr *key = tn_less(tn_add(earlier, before_last), rows);
    if (tn_is_symbolic(key)) {
        tn_demand(key, "GroupQueryAttention's seqlens_k pass the %s rows of its cos_cache",
                  tn_dim_text(rows));
        return earlier;
    }
    tn_value *last = tn_pointer_get(&op->ir->remembered, key);
    if (!last || !tn_same_dims(last->shape, batch) || !last->producer->block ||
        !tn_in_scope(op->ir, last->producer->block)) {
        tn_dim row = tn_checked(tn_cast(tn_add(earlier, before_last), TN_INT64), rows);
        last = tn_pinned_copy(tn_map(TN_INT64, batch, row), TN_INT64);
        tn_pointer_set(&op->ir->remembered, key, last);
    }
    tn_expr *row = tn_load(last, tn_axes(batch));
    row = tn_clamp(row, tn_cast(before_last, TN_INT64), tn_cast(tn_plus(rows, -1), TN_INT64));
    return tn_subtract(tn_cast(row, TN_INDEX), before_last);
}

static tn_value *rotated_heads(tn_lowering *op, tn_value *x, cache_span span) {
    if (!integer_attribute(op, "do_rotary", 0)) return x;
    tn_rotation r = {input_of_rank(op, 7, 2, 2), input_of_rank(op, 8, 2, 2),
                     .interleaved = integer_attribute(op, "rotary_interleaved", 0)};
    r.width = tn_times(r.cosines->shape.at[1], 2);
    if (optional_input(op, 9)) {
        r.row = tn_rotation_row(op, x, r.cosines, input(op, 9));
    } else {
        tn_dim rows = r.cosines->shape.at[0];
        tn_demand(
            tn_less_equal(tn_max(span.total, size(op, 1)), rows),
            "GroupQueryAttention's total_sequence_length is %s, and its cos_cache has %s rows",
            tn_dim_text(span.total), tn_dim_text(rows));
        r.row = tn_add(first_row(op, x, span.earlier, rows), tn_axes(x->shape).at[2]);
    }
    return tn_rotate_heads(op, x, r);
}

// A sink is one more score, whose weight is dropped.
tn_value *tn_weights_with_sink(tn_lowering *op, const tn_scores *scores) {
    tn_value *sinks = optional_input(op, 11);
    if (!sinks && integer_attribute(op, "smooth_softmax", 0) != 1)
        return tn_weigh_scores(scores, true);
    tn_type type = scores->value->type;
    tn_dims column = tn_dims_set(scores->shape, 3, size(op, 1));
    tn_expr *sink = tn_like(scores->value, 0);
    if (sinks) {
        tn_dims shape = TN_DIMS(tn_volume(op->ir, sinks->shape), size(op, 1), size(op, 1));
        sink = tn_cast(load_stretched(op, tn_reshape(sinks, shape), column), type);
    }
    tn_value *parts[] = {tn_scores_as(scores, type), tn_map(type, column, sink)};
    return tn_slice(tn_softmax(tn_concat(parts, 2, 3), TN_AXIS_BIT(3)), 3, size(op, 0),
                    scores->shape.at[3]);
}

static void split_grouped(tn_lowering *op, tn_value *x[3]) {
    int64_t shared = tn_head_count(op, "kv_num_heads");
    int64_t heads[] = {tn_head_count(op, "num_heads"), shared, shared}, first = 0;
    tn_value *packed =
        optional_input(op, 1) ? NULL : tn_split_heads(op, input(op, 0), heads[0] + 2 * shared);
    for (int i = 0; i < 3; first += heads[i++])
        x[i] = packed ? tn_slice(packed, 1, size(op, first), size(op, heads[i]))
                      : tn_split_heads(op, input(op, i), heads[i]);
    for (int i = 1; i < 3; i++) require_equal(op, x[0], 0, x[i], 0);
}

static void lower_group_query_attention(tn_lowering *op) {
    if (optional_input(op, 12) || optional_input(op, 13))
        unsupported(op, "Tenon does not run %s with a quantised cache", op->node->type);
    if (integer_attribute(op, "sliding_window_cache", 0))
        unsupported(op, "Tenon does not run %s with sliding_window_cache", op->node->type);
    tn_value *x[3], *past = optional_input(op, 3) ? input_of_rank(op, 3, 4, 4) : NULL;
    split_grouped(op, x);
    cache_span span = find_span(op, x[0], past);
    tn_value *q = rotated_heads(op, tn_normalized_heads(op, x[0], 14, "q_norm_epsilon"), span);
    tn_value *k = rotated_heads(op, tn_normalized_heads(op, x[1], 15, "k_norm_epsilon"), span);
    k = updated_cache(op, past, k, span);
    tn_value *v = updated_cache(op, optional_input(op, 4), x[2], span);

    tn_scores s = tn_score_heads(op, q, k);
    tn_cap_scores(op, &s);
    tn_value *bias = optional_input(op, 10) ? input_of_rank(op, 10, 4, 4) : NULL;
    if (bias) {
        tn_dims shape = tn_dims_set(bias->shape, 3, span.capacity);
        tn_expr *entry = tn_load_padded(bias, tn_axes(shape), tn_number(op->ir, bias->type, 0));
        entry = load_stretched(op, tn_map(bias->type, shape, entry), s.shape);
        s.value = tn_add(s.value, tn_cast(entry, s.value->type));
    }
    int64_t shown = integer_attribute(op, "qk_output", 0);
    if (shown == 1) output(op, 3, tn_scores_as(&s, q->type));
    tn_dim place = tn_add(s.query, span.earlier);
    int64_t window = integer_attribute(op, "local_window_size", -1);
    tn_expr *allowed = tn_less(s.key, span.end);
    if (integer_attribute(op, "causal", 1)) allowed = tn_and(allowed, tn_less_equal(s.key, place));
    if (window >= 0 && window < INT32_MAX / 2)
        allowed = tn_and(allowed, tn_less(tn_plus(place, -window), s.key));
    tn_mask_scores(&s, allowed);
    tn_value *weights = tn_weights_with_sink(op, &s);
    if (shown == 2) output(op, 3, tn_convert_value(weights, q->type));
    output(op, 0, tn_join_heads(tn_attend(op, weights, v, q->type)));
    output(op, 1, k);
    output(op, 2, v);
}

const tn_operator tn_grouped_attention_operators[] = {
    {"com.microsoft/GroupQueryAttention", lower_group_query_attention, 0},
    {0},
};
