// Attention, MultiHeadAttention and RotaryEmbedding, of ONNX Runtime's own domain.
#include "ops/contrib/positions.h"
#include "ops/heads.h"

static void refuse_if(tn_lowering *op, bool used, const char *feature) {
    if (used) unsupported(op, "Tenon does not run %s with %s", op->node->type, feature);
}

// `length` columns of x from `*start`, which moves past them.
static tn_value *next_columns(tn_lowering *op, tn_value *x, tn_dim *start, tn_dim length) {
    int last = x->shape.rank - 1;
    tn_dim first = *start;
    *start = tn_add(first, length);
    tn_demand(tn_inside(length, tn_plus(tn_subtract(x->shape.at[last], first), 1)),
              "%s cannot take %s columns from column %s of %s", op->node->type, tn_dim_text(length),
              tn_dim_text(first), shape_text(x));
    return tn_slice(x, last, first, length);
}

// Entry `which` of an axis, without that axis.
static tn_value *part(tn_lowering *op, tn_value *x, int axis, int which) {
    tn_demand(tn_less(size(op, which), x->shape.at[axis]),
              "%s needs more than %d entries in dimension %d of %s", op->node->type, which, axis,
              shape_text(x));
    return tn_reshape(tn_slice(x, axis, size(op, which), size(op, 1)),
                      tn_dims_remove(x->shape, axis));
}

static void add_bias(tn_lowering *op, tn_scores *scores, tn_value *bias) {
    if (!bias) return;
    if (bias->shape.rank == 4 && tn_ask(tn_less(scores->shape.at[3], bias->shape.at[3]), false))
        bias = tn_slice(bias, 3, size(op, 0), scores->shape.at[3]);
    scores->value = tn_add(scores->value,
                           tn_cast(load_stretched(op, bias, scores->shape), scores->value->type));
}

// ---- Attention and MultiHeadAttention ----

// A vector holds each sample's end, and then perhaps its start. Other masks hold a flag a key.
static tn_expr *is_real_key(tn_lowering *op, const tn_scores *s, tn_value *mask) {
    tn_dim batch = s->shape.at[0], one = size(op, 1);
    refuse_if(op, mask->shape.rank < 1 || mask->shape.rank > 3, "a mask of that rank");
    if (mask->shape.rank > 1) {
        tn_dims shape = mask->shape;
        while (shape.rank < 4) shape = tn_dims_insert(shape, 1, one);
        tn_expr *flag = load_stretched(op, tn_reshape(mask, shape), s->shape);
        return tn_less(tn_like(flag, 0), flag);
    }
    tn_demand(tn_less_equal(batch, mask->shape.at[0]),
              "%s's mask %s lacks a length for each sample", op->node->type, shape_text(mask));
    tn_expr *key = tn_cast(s->key, mask->type);
    tn_expr *real = tn_less(key, tn_load(mask, TN_DIMS(s->batch)));
    if (!tn_ask(tn_equal(mask->shape.at[0], tn_times(batch, 2)), false)) return real;
    return tn_and(real, tn_less_equal(tn_load(mask, TN_DIMS(tn_add(s->batch, batch))), key));
}

// Padding lowers a score by a finite amount, so a row of nothing else still has weights.
static tn_scores masked_scores(tn_lowering *op, tn_value *q, tn_value *k, tn_dim earlier,
                               tn_value *mask) {
    tn_scores s = tn_score_heads(op, q, k);
    add_bias(op, &s, optional_input(op, 5));
    if (mask) {
        tn_expr *penalty = tn_like(s.value, float_attribute(op, "mask_filter_value", -10000));
        s.value =
            tn_add(s.value, tn_select(is_real_key(op, &s, mask), tn_like(penalty, 0), penalty));
    }
    if (integer_attribute(op, "unidirectional", 0) &&
        tn_ask(tn_less(size(op, 1), q->shape.at[2]), true))
        tn_mask_scores(&s, tn_less_equal(s.key, tn_add(s.query, earlier)));
    return s;
}

static tn_value *stacked(tn_lowering *op, tn_value *k, tn_value *v) {
    require_equal(op, k, 3, v, 3);
    tn_dims shape = tn_dims_insert(k->shape, 0, size(op, 1));
    return tn_concat((tn_value *[]){tn_reshape(k, shape), tn_reshape(v, shape)}, 2, 0);
}

static void lower_projecting_attention(tn_lowering *op) {
    refuse_if(op, integer_attribute(op, "past_present_share_buffer", 0), "a shared cache");
    tn_value *all = tn_broadcast_matmul(op, input_of_rank(op, 0, 3, 3), input_of_rank(op, 1, 2, 2));
    if (optional_input(op, 2))
        all = tn_map(all->type, all->shape,
                     tn_add(element(all), load_stretched(op, input(op, 2), all->shape)));
    const int64_t *widths = counted_attribute(op, "qkv_hidden_sizes", 3, 0);
    tn_dim start = size(op, 0), third = tn_quotient(all->shape.at[2], size(op, 3));
    tn_value *past = optional_input(op, 4) ? input_of_rank(op, 4, 5, 5) : NULL, *x[3];
    for (int i = 0; i < 3; i++) {
        x[i] = next_columns(op, all, &start, widths[i] ? size(op, widths[i]) : third);
        x[i] = tn_split_heads(op, x[i], tn_head_count(op, "num_heads"));
        if (i < 2) x[i] = tn_rotated_by_place(op, x[i], past ? past->shape.at[3] : size(op, 0));
        if (i && past) x[i] = tn_after_past(op, part(op, past, 0, i - 1), x[i]);
    }
    tn_scores scores = masked_scores(op, x[0], x[1], past ? past->shape.at[3] : size(op, 0),
                                     optional_input(op, 3));
    output(op, 0, tn_join_heads(tn_attend(op, tn_weigh_scores(&scores, false), x[2], all->type)));
    if (wants_output(op, 1)) output(op, 1, stacked(op, x[1], x[2]));
}

// The queries (0), keys (1) or values (2) as [batch, length, hidden], or as heads if they come so.
// An input of five dimensions packs itself and those after it.
static tn_value *unpacked(tn_lowering *op, int which) {
    for (int i = 0; i <= which; i++) {
        tn_value *x = input_of_rank(op, i, 3, 5);
        if (x->shape.rank == 5) return tn_join_heads(tn_move_axis(part(op, x, 3, which - i), 2, 1));
    }
    return input(op, which);
}

static void lower_multi_head_attention(tn_lowering *op) {
    refuse_if(op, optional_input(op, 8) || optional_input(op, 9), "a shared cache");
    tn_value *x[3], *past = optional_input(op, 6);
    tn_dim start = size(op, 0);
    for (int i = 0; i < 3; i++) {
        x[i] = unpacked(op, i);
        if (x[i]->shape.rank == 4) continue;
        if (optional_input(op, 3)) {
            tn_value *bias =
                next_columns(op, input_of_rank(op, 3, 1, 1), &start, x[i]->shape.at[2]);
            x[i] = tn_map(x[i]->type, x[i]->shape,
                          tn_add(element(x[i]), load_stretched(op, bias, x[i]->shape)));
        }
        x[i] = tn_split_heads(op, x[i], tn_head_count(op, "num_heads"));
    }
    tn_value *k = tn_after_past(op, past, x[1]),
             *v = tn_after_past(op, optional_input(op, 7), x[2]);
    tn_scores scores =
        masked_scores(op, x[0], k, past ? past->shape.at[2] : size(op, 0), optional_input(op, 4));
    output(op, 0, tn_join_heads(tn_attend(op, tn_weigh_scores(&scores, false), v, x[0]->type)));
    output(op, 1, k);
    output(op, 2, v);
    if (wants_output(op, 3)) output(op, 3, tn_scores_as(&scores, x[0]->type));
}

// ---- RotaryEmbedding ----

// A single position is that of the first token.
static void lower_rotary_embedding(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 3, 4), *positions = input(op, 1);
    tn_rotation r = {input_of_rank(op, 2, 2, 2), input_of_rank(op, 3, 2, 2),
                     .interleaved = integer_attribute(op, "interleaved", 0)};
    int64_t width = integer_attribute(op, "rotary_embedding_dim", 0);
    if (!width) width = 2 * tn_settle(r.cosines->shape.at[1]);
    if (x->shape.rank == 3) {
        int64_t heads = integer_attribute(op, "num_heads", 0);
        x = tn_split_heads(op, x, heads || width < 1 ? heads : tn_settle(x->shape.at[2]) / width);
    }
    if (positions->shape.rank < 2) {
        tn_dims tokens = TN_DIMS(size(op, 1), x->shape.at[2]);
        positions = tn_map(TN_INT64, tokens,
                           tn_add(tn_cast(tn_load_scalar(positions), TN_INT64),
                                  tn_cast(tn_axes(tokens).at[1], TN_INT64)));
    }
    r.width = size(op, width);
    r.row = tn_rotation_row(op, x, r.cosines, positions);
    tn_value *y = tn_rotate_heads(op, x, r);
    output(op, 0, input(op, 0)->shape.rank == 3 ? tn_join_heads(y) : y);
}

const tn_operator tn_fused_attention_operators[] = {
    {"com.microsoft/Attention", lower_projecting_attention, 0},
    {"com.microsoft/MultiHeadAttention", lower_multi_head_attention, 0},
    {"com.microsoft/RotaryEmbedding", lower_rotary_embedding, 0},
    {0},
};
