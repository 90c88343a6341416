#include "ops/heads.h"

#include <math.h>

tn_value *tn_split_heads(tn_lowering *op, tn_value *x, int64_t heads) {
    if (x->shape.rank != 3 || heads < 1 ||
        !tn_require(tn_equal(tn_remainder(x->shape.at[2], size(op, heads)), size(op, 0))))
        fail(op, "%s cannot split %s into %lld heads", op->node->type, shape_text(x),
             (long long)heads);
    tn_dim count = size(op, heads), width = tn_quotient(x->shape.at[2], count);
    return tn_move_axis(tn_reshape(x, TN_DIMS(x->shape.at[0], x->shape.at[1], count, width)), 2, 1);
}

tn_value *tn_join_heads(tn_value *x) {
    const tn_dim *at = x->shape.at;
    return tn_reshape(tn_move_axis(x, 1, 2), TN_DIMS(at[0], at[2], tn_multiply(at[1], at[3])));
}

int64_t tn_head_count(tn_lowering *op, const char *name) {
    int64_t count = required_attribute(op, name, TN_ATTRIBUTE_INT)->integers[0];
    if (count < 1 || count > INT32_MAX)
        fail(op, "%s's %s is %lld", op->node->type, name, (long long)count);
    return count;
}

tn_value *tn_after_past(tn_lowering *op, tn_value *past, tn_value *x) {
    if (!past) return x;
    if (past->shape.rank != 4 || past->type != x->type)
        fail(op, "%s cannot append %s %s to a past of %s %s", op->node->type, tn_type_name(x->type),
             shape_text(x), tn_type_name(past->type), shape_text(past));
    for (int k = 0; k < 4; k++)
        if (k != 2) require_equal(op, past, k, x, k);
    return tn_concat((tn_value *[]){past, x}, 2, 2);
}

tn_value *tn_repeat_heads(tn_lowering *op, tn_value *x, tn_dim heads) {
    if (x->shape.at[1] == heads) return x;
    int64_t have = tn_settle(x->shape.at[1]), wanted = tn_settle(heads);
    if (have < 1 || wanted < 1 || wanted % have)
        fail(op, "%s cannot share the %lld heads of %s among %lld", op->node->type, (long long)have,
             shape_text(x), (long long)wanted);
    tn_dims shape = tn_dims_set(x->shape, 1, heads), at = tn_axes(shape);
    at.at[1] = tn_quotient(at.at[1], size(op, wanted / have));
    return tn_map(x->type, shape, tn_load(x, at));
}

// ---- Scores ----

static tn_value *scaled(tn_value *x, tn_expr *factor) {
    return tn_map(x->type, x->shape, tn_multiply(element(x), factor));
}

tn_scores tn_score_heads(tn_lowering *op, tn_value *q, tn_value *k) {
    if (!tn_is_float(q->type))
        fail(op, "%s needs floats, not %s", op->node->type, tn_type_name(q->type));
    require_equal(op, q, 0, k, 0);
    require_equal(op, q, 3, k, 3);
    tn_type wide = tn_wide_type(q->type);
    double given = float_attribute(op, "scale", 0);
    tn_expr *one = tn_number(op->ir, wide, 1);
    tn_expr *scale = given != 0 ? tn_like(one, given)
                                : tn_divide(one, tn_unary(TN_SQRT, tn_cast(q->shape.at[3], wide)));
    // Where the product is stored, it could overflow a narrow type before it was scaled.
    if (q->type != wide && k->type == q->type && given >= 0) {
        tn_expr *root = tn_narrow(tn_unary(TN_SQRT, scale), q->type, false);
        q = scaled(q, root);
        k = scaled(k, root);
        scale = one;
    }
    k = tn_repeat_heads(op, k, q->shape.at[1]);
    tn_value *product = tn_broadcast_matmul(op, q, tn_move_axis(k, 2, 3));
    tn_dims at = tn_axes(product->shape);
    return (tn_scores){product->shape, tn_multiply(element(product), scale),
                       at.at[0],       at.at[1],
                       at.at[2],       at.at[3]};
}

void tn_cap_scores(tn_lowering *op, tn_scores *scores) {
    double given = float_attribute(op, "softcap", 0);
    if (given <= 0) return;
    tn_expr *cap = tn_like(scores->value, given);
    scores->value = tn_multiply(tn_unary(TN_TANH, tn_divide(scores->value, cap)), cap);
}

void tn_mask_scores(tn_scores *scores, tn_expr *allowed) {
    scores->value = tn_select(allowed, scores->value, tn_like(scores->value, -INFINITY));
}

tn_value *tn_scores_as(const tn_scores *scores, tn_type type) {
    return tn_map(type, scores->shape, tn_narrow(scores->value, type, false));
}

tn_value *tn_weigh_scores(const tn_scores *scores, bool may_be_empty) {
    tn_value *all = tn_scores_as(scores, scores->value->type);
    tn_value *weights = tn_softmax(all, TN_AXIS_BIT(3));
    if (!may_be_empty) return weights;
    tn_expr *peak = tn_load_broadcast(tn_reduce_axes(all, TN_MAX, TN_AXIS_BIT(3)), all->shape);
    tn_expr *is_empty = tn_equal(peak, tn_like(peak, -INFINITY));
    return tn_map(all->type, all->shape, tn_select(is_empty, tn_like(peak, 0), element(weights)));
}

tn_value *tn_attend(tn_lowering *op, tn_value *weights, tn_value *v, tn_type type) {
    require_equal(op, weights, 0, v, 0);
    v = tn_repeat_heads(op, v, weights->shape.at[1]);
    if (v->type != type) v = tn_convert_value(v, weights->type);
    return tn_convert_value(tn_broadcast_matmul(op, tn_convert_value(weights, v->type), v), type);
}

// ---- Rotary embedding ----

tn_dim tn_rotation_row(tn_lowering *op, tn_value *x, tn_value *table, tn_value *positions) {
    if (positions->shape.rank != 2 || !tn_is_integer(positions->type))
        fail(op, "%s needs integer positions of [batch, length], not %s %s", op->node->type,
             tn_type_name(positions->type), shape_text(positions));
    tn_dims tokens = TN_DIMS(x->shape.at[0], x->shape.at[2]), at = tn_axes(x->shape);
    tn_expr *position =
        tn_substitute(load_stretched(op, positions, tokens), TN_DIMS(at.at[0], at.at[2]));
    return tn_index_into(op, table, 0, position, x->shape);
}

tn_value *tn_rotate_heads(tn_lowering *op, tn_value *x, tn_rotation r) {
    tn_dim two = size(op, 2), half = tn_quotient(r.width, two), one = size(op, 1);
    require_equal(op, r.cosines, 0, r.sines, 0);
    require_equal(op, r.cosines, 1, r.sines, 1);
    if (!tn_is_float(x->type) || !tn_require(tn_equal(tn_times(half, 2), r.width)) ||
        !tn_require(tn_inside(r.width, tn_plus(x->shape.at[3], 1))) ||
        !tn_require(tn_less_equal(half, r.cosines->shape.at[1])))
        fail(op, "%s cannot rotate %s elements of the heads %s by tables of %s", op->node->type,
             tn_dim_text(r.width), shape_text(x), shape_text(r.cosines));
    if (!tn_ask(tn_less(size(op, 0), half), true)) return x;

    tn_dims at = tn_axes(x->shape);
    tn_dim place = at.at[3], step = r.interleaved ? one : half;
    tn_dim pair = r.interleaved ? tn_quotient(place, two) : tn_remainder(place, half);
    tn_dim second = r.interleaved ? tn_remainder(place, two) : tn_quotient(place, half);
    tn_dim partner = tn_add(place, tn_multiply(tn_subtract(one, tn_times(second, 2)), step));
    tn_expr *own = element(x), *other = tn_load(x, tn_dims_set(at, 3, partner));
    tn_expr *cosine = tn_cast(tn_load(r.cosines, TN_DIMS(r.row, pair)), own->type);
    tn_expr *sine = tn_cast(tn_load(r.sines, TN_DIMS(r.row, pair)), own->type);
    other = tn_select(tn_less(second, one), tn_unary(TN_NEGATE, other), other);
    tn_expr *turned = tn_add(tn_multiply(own, cosine), tn_multiply(other, sine));
    return tn_map(x->type, x->shape, tn_choose(tn_less(place, r.width), turned, own));
}
