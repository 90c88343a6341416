// GroupQueryAttention: a decoder's attention, with its norms, its rotation and its caches.
#include "ops/contrib/grouped_attention.h"

#include "ops/contrib/grouped_caches.h"

tn_value *tn_normalized_heads(tn_lowering *op, tn_value *x, int position, const char *name) {
    if (!optional_input(op, position)) return x;
    tn_value *squares = tn_map(tn_wide_type(x->type), x->shape, tn_lp_power(element(x), 2));
    tn_expr *power = tn_load_broadcast(tn_mean(squares, TN_AXIS_BIT(3)), x->shape);
    double epsilon = float_attribute(op, name, float_attribute(op, "qk_norm_epsilon", 1e-6));
    tn_expr *y = tn_divide(element(x), tn_unary(TN_SQRT, tn_add(power, tn_like(power, epsilon))));
    return tn_map(x->type, x->shape,
                  tn_multiply(y, load_stretched(op, input(op, position), x->shape)));
}

// Each sample's last row in the rotary tables, which is at least `least`. One step checks it for
// all layers, since kernels that may fail are not launched together.
static tn_dim checked_row(tn_lowering *op, tn_dims batch, tn_dim wanted, tn_dim least,
                          tn_dim rows) {
    tn_expr *key = tn_less(wanted, rows);
    if (tn_is_symbolic(key)) {
        tn_demand(key, "GroupQueryAttention's seqlens_k pass the %s rows of its cos_cache",
                  tn_dim_text(rows));
        return wanted;
    }
    tn_value *last = tn_pointer_get(&op->ir->remembered, key);
    if (!last || !tn_same_dims(last->shape, batch) || !last->producer->block ||
        !tn_in_scope(op->ir, last->producer->block)) {
        tn_dim row = tn_checked(tn_cast(wanted, TN_INT64), rows);
        last = tn_pinned_copy(tn_map(TN_INT64, batch, row), TN_INT64);
        tn_pointer_set(&op->ir->remembered, key, last);
    }
    tn_expr *row = tn_load(last, tn_axes(batch));
    row = tn_clamp(row, tn_cast(least, TN_INT64), tn_cast(tn_plus(rows, -1), TN_INT64));
    return tn_cast(row, TN_INDEX);
}

// The padding after a sample's query_seqlens may lie past the tables, and takes its last row.
static tn_dim rotary_row(tn_lowering *op, const tn_value *x, tn_cache_span span, tn_dim rows) {
    tn_dims batch = TN_DIMS(x->shape.at[0]);
    tn_dim token = tn_axes(x->shape).at[2], zero = size(op, 0);
    if (optional_input(op, 16))
        return tn_min(tn_add(span.earlier, token),
                      checked_row(op, batch, tn_max(tn_plus(span.end, -1), zero), zero, rows));
    tn_dim before_last = tn_max(tn_plus(x->shape.at[2], -1), zero);
    tn_dim last = checked_row(op, batch, tn_add(span.earlier, before_last), before_last, rows);
    return tn_add(tn_subtract(last, before_last), token);
}

static tn_value *rotated_heads(tn_lowering *op, tn_value *x, tn_cache_span span) {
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
        r.row = rotary_row(op, x, span, rows);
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
    require_equal(op, x[1], 2, x[2], 2);
}

// Its columns are positions.
static void add_bias(tn_lowering *op, tn_scores *s, tn_cache_span span) {
    if (!optional_input(op, 10)) return;
    tn_value *bias = input_of_rank(op, 10, 4, 4);
    tn_dims shape = tn_dims_set(s->shape, 3, bias->shape.at[3]);
    bias = tn_map(bias->type, shape, load_stretched(op, bias, shape));
    tn_dims index = TN_DIMS(s->batch, s->head, s->query, tn_add(s->key, span.first));
    tn_expr *entry = tn_load_padded(bias, index, tn_number(op->ir, bias->type, 0));
    s->value = tn_add(s->value, tn_cast(entry, s->value->type));
}

static void mask_scores(tn_lowering *op, tn_scores *s, tn_cache_span span) {
    tn_dim place = tn_add(s->query, span.earlier), key = tn_add(s->key, span.first);
    int64_t window = integer_attribute(op, "local_window_size", -1);
    tn_expr *allowed = tn_less(key, span.end);
    if (integer_attribute(op, "causal", 1)) allowed = tn_and(allowed, tn_less_equal(key, place));
    if (window >= 0 && window < INT32_MAX / 2)
        allowed = tn_and(allowed, tn_less(tn_plus(place, -window), key));
    tn_mask_scores(s, allowed);
}

static void lower_group_query_attention(tn_lowering *op) {
    tn_value *x[3];
    split_grouped(op, x);
    tn_cache_span span = tn_find_cache_span(op, x[0]);
    int64_t shown = wants_output(op, 3) ? integer_attribute(op, "qk_output", 0) : 0;
    if (shown && span.is_windowed)
        unsupported(op, "Tenon does not run %s with both qk_output and sliding_window_cache",
                    op->node->type);
    tn_value *q = rotated_heads(op, tn_normalized_heads(op, x[0], 14, "q_norm_epsilon"), span);
    tn_value *k = rotated_heads(op, tn_normalized_heads(op, x[1], 15, "k_norm_epsilon"), span);
    tn_value *keys = tn_update_cache(op, span, 0, k);
    tn_value *values = tn_update_cache(op, span, 1, x[2]);

    tn_scores s = tn_score_heads(op, q, keys);
    tn_cap_scores(op, &s);
    add_bias(op, &s, span);
    if (shown == 1) output(op, 3, tn_scores_as(&s, q->type));
    mask_scores(op, &s, span);
    tn_value *weights = tn_weights_with_sink(op, &s);
    if (shown == 2) output(op, 3, tn_convert_value(weights, q->type));
    output(op, 0, tn_join_heads(tn_attend(op, weights, values, q->type)));
}

const tn_operator tn_grouped_attention_operators[] = {
    {"com.microsoft/GroupQueryAttention", lower_group_query_attention, 0},
    {0},
};
