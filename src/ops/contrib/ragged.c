#include "ops/contrib/ragged.h"

tn_value *tn_counts_input(tn_lowering *op, int position, tn_dim count) {
    tn_value *x = input_of_rank(op, position, 1, 1);
    const char *name = op->node->inputs.items[position];
    if (!tn_is_integer(x->type))
        fail(op, "%s needs integers in '%s', not %s", op->node->type, name, tn_type_name(x->type));
    tn_demand(tn_equal(x->shape.at[0], count), "%s needs %s entries in input %d, which is %s",
              op->node->type, tn_dim_text(count), position, shape_text(x));
    return x;
}

tn_dim tn_clamped_index(tn_expr *x, tn_dim most) {
    x = tn_cast(x, TN_INT64);
    return tn_cast(tn_clamp(x, tn_like(x, 0), tn_cast(most, TN_INT64)), TN_INDEX);
}

// An element that is too small counts as too great, so that one maximum tells all.
tn_dim tn_read_greatest(tn_expr *x, tn_dim count, tn_dim most) {
    x = tn_cast(x, TN_INT64);
    tn_expr *zero = tn_like(x, 0), *past = tn_cast(tn_plus(most, 1), TN_INT64);
    tn_value *all = tn_map(TN_INT64, TN_DIMS(count), tn_select(tn_less(x, zero), past, x));
    tn_expr *peak = tn_max(tn_load_scalar(tn_reduce_axes(all, TN_MAX, TN_AXIS_BIT(0))), zero);
    return size_from(tn_select(tn_less(peak, past), peak, tn_like(x, -1)));
}

tn_ragged tn_read_ragged(tn_lowering *op, int position, tn_dim tokens) {
    tn_dim entries = input_of_rank(op, position, 1, 1)->shape.at[0], none = size(op, 0);
    tn_value *offsets = tn_counts_input(op, position, entries);
    tn_demand(tn_less(size(op, 1), entries), "%s needs at least two offsets, and has %s",
              op->node->type, tn_dim_text(entries));
    offsets = tn_convert_value(offsets, TN_INT64);
    tn_dim batch = tn_plus(entries, -1), sequence = tn_axis(0, batch);
    tn_expr *first = tn_load(offsets, TN_DIMS(none));
    tn_expr *spans_all =
        tn_and(tn_equal(first, tn_like(first, 0)),
               tn_equal(tn_load(offsets, TN_DIMS(batch)), tn_cast(tokens, TN_INT64)));
    tn_expr *length = tn_subtract(tn_load(offsets, TN_DIMS(tn_plus(sequence, 1))),
                                  tn_load(offsets, TN_DIMS(sequence)));
    tn_dim longest =
        tn_read_greatest(tn_select(spans_all, length, tn_like(length, -1)), batch, tokens);
    tn_demand(tn_less_equal(none, longest),
              "%s's cumulative sequence lengths must rise from 0 to its %s tokens", op->node->type,
              tn_dim_text(tokens));
    return (tn_ragged){offsets, batch, tokens, tn_clamp(longest, none, tokens)};
}

tn_dim tn_first_token(tn_ragged r, tn_dim sequence) {
    return tn_clamped_index(tn_load(r.offsets, TN_DIMS(sequence)), r.tokens);
}

tn_dim tn_token_count(tn_ragged r, tn_dim sequence) {
    tn_dim count =
        tn_subtract(tn_first_token(r, tn_plus(sequence, 1)), tn_first_token(r, sequence));
    return tn_max(count, tn_size(count->ir, 0));
}

// A token's sequence is numbered by how many end before it.
tn_dims tn_token_place(tn_ragged r, tn_dim token) {
    tn_dims pairs = TN_DIMS(r.tokens, r.batch), at = tn_axes(pairs);
    tn_expr *has_ended = tn_less_equal(tn_load(r.offsets, TN_DIMS(tn_plus(at.at[1], 1))),
                                       tn_cast(at.at[0], TN_INT64));
    tn_value *ended = tn_map(TN_INT32, pairs, tn_cast(has_ended, TN_INT32));
    tn_value *owners = flattened(tn_reduce_axes(ended, TN_ADD, TN_AXIS_BIT(1)));
    tn_dim sequence = tn_clamped_index(tn_load(owners, TN_DIMS(token)), tn_plus(r.batch, -1));
    tn_dim place = tn_subtract(token, tn_first_token(r, sequence));
    return TN_DIMS(sequence, tn_max(place, tn_size(place->ir, 0)));
}

tn_value *tn_pad_sequences(tn_ragged r, tn_value *x, tn_dim length) {
    tn_dims shape = tn_dims_insert(tn_dims_set(x->shape, 0, length), 0, r.batch);
    tn_dims at = tn_axes(shape);
    tn_dim token = tn_add(tn_first_token(r, at.at[0]), at.at[1]);
    tn_expr *own = tn_load(x, tn_dims_set(tn_dims_remove(at, 0), 0, token));
    tn_expr *is_real = tn_less(token, tn_first_token(r, tn_plus(at.at[0], 1)));
    return tn_map(x->type, shape, tn_choose(is_real, own, tn_like(own, 0)));
}

tn_value *tn_join_sequences(tn_ragged r, tn_value *x) {
    tn_dims shape = tn_dims_set(tn_dims_remove(x->shape, 0), 0, r.tokens), at = tn_axes(shape);
    tn_dims place = tn_token_place(r, at.at[0]);
    tn_expr *own = tn_load(x, tn_dims_join(place, tn_dims_remove(at, 0)));
    return tn_map(x->type, shape,
                  tn_choose(tn_less(place.at[1], x->shape.at[1]), own, tn_like(own, 0)));
}
