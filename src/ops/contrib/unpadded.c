// ONNX Runtime's packing mode, in which an encoder's layers see only the tokens that are not
// padding. Attention puts the padding back for its own work.
#include <math.h>

#include "ops/contrib/ragged.h"
#include "ops/restated.h"

// ---- Taking padding off, and putting it back ----

// Where each token lay in the padded batch, followed by where the padding did.
static tn_value *padded_places(tn_lowering *op, tn_ragged r) {
    tn_dims shape = TN_DIMS(r.batch, r.longest), at = tn_axes(shape);
    tn_dim place = tn_flatten(op->ir, at, shape), count = tn_volume(op->ir, shape);
    tn_dim token = tn_add(tn_first_token(r, at.at[0]), at.at[1]);
    tn_dim end = tn_first_token(r, tn_plus(at.at[0], 1));
    tn_dim entry = tn_select(tn_less(token, end), token, tn_add(r.tokens, tn_subtract(place, end)));
    tn_value *places = tn_map(TN_INT32, TN_DIMS(count), tn_number(op->ir, TN_INT32, 0));
    places = tn_scatter(places, shape, TN_DIMS(entry), tn_cast(place, TN_INT32), TN_GIVEN,
                        tn_inside(entry, count));
    return tn_reshape(places, shape);
}

static void lower_remove_padding(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 3, 3);
    tn_dim batch = x->shape.at[0], length = x->shape.at[1], one = size(op, 1);
    tn_value *counts = tn_counts_input(op, 1, batch);
    counts = tn_map(TN_INT64, TN_DIMS(batch),
                    tn_cast(tn_clamped_index(element(counts), length), TN_INT64));
    tn_dims pairs = TN_DIMS(tn_plus(batch, 1), batch), at = tn_axes(pairs);
    tn_expr *zero = tn_number(op->ir, TN_INT64, 0);
    tn_value *before =
        tn_map(TN_INT64, pairs,
               tn_select(tn_less(at.at[1], at.at[0]), tn_load(counts, TN_DIMS(at.at[1])), zero));
    tn_value *offsets = flattened(tn_reduce_axes(before, TN_ADD, TN_AXIS_BIT(1)));
    tn_value *total = tn_map(TN_INT64, (tn_dims){0}, tn_load(offsets, TN_DIMS(batch)));
    tn_ragged r = {offsets, batch, tn_read_count(total, tn_multiply(batch, length)), length};

    tn_expr *longest = tn_max(tn_load_scalar(tn_reduce_axes(counts, TN_MAX, TN_AXIS_BIT(0))), zero);
    output(op, 0, tn_join_sequences(r, x));
    output(op, 1, padded_places(op, r));
    output(op, 2, tn_convert_value(offsets, TN_INT32));
    output(op, 3, tn_map(TN_INT32, TN_DIMS(one), tn_cast(longest, TN_INT32)));
}

static void lower_restore_padding(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, 2), *places = input_of_rank(op, 1, 2, 2);
    tn_dim count = tn_volume(op->ir, places->shape);
    if (!tn_is_integer(places->type))
        fail(op, "%s needs integer offsets, not %s", op->node->type, tn_type_name(places->type));
    tn_demand(tn_less_equal(x->shape.at[0], count), "%s has no room for %s in a batch of %s",
              op->node->type, shape_text(x), shape_text(places));
    tn_dims at = tn_axes(x->shape);
    tn_value *rows = tn_map(x->type, TN_DIMS(count, x->shape.at[1]), tn_like(element(x), 0));
    at.at[0] = tn_checked(tn_load_flat(places, at.at[0]), count);
    rows = tn_scatter(rows, x->shape, at, element(x), TN_GIVEN, NULL);
    output(op, 0, tn_reshape(rows, tn_dims_append(places->shape, x->shape.at[1])));
}

// ---- Attention ----

// The node's inputs from `first` on are the tokens' places, their offsets, and a bias of the
// scores.
static void attend(tn_lowering *op, tn_value *x[3], tn_value *bias, int first) {
    tn_value *places = input_of_rank(op, first, 2, 2);
    tn_ragged r = tn_read_ragged(op, first + 1, x[0]->shape.at[0]);
    tn_demand(tn_and(tn_equal(r.batch, places->shape.at[0]),
                     tn_less_equal(r.longest, places->shape.at[1])),
              "%s has %s sequences of up to %s tokens, and a token_offset of %s", op->node->type,
              tn_dim_text(r.batch), tn_dim_text(r.longest), shape_text(places));
    for (int i = 2; i >= 0; i--) {
        if (!x[i]) continue;
        require_equal(op, x[i], 0, x[0], 0);
        x[i] = tn_pad_sequences(r, x[i], places->shape.at[1]);
    }
    tn_value *lengths = tn_map(TN_INT32, TN_DIMS(r.batch),
                               tn_cast(tn_token_count(r, tn_axis(0, r.batch)), TN_INT32));
    tn_lowering *padded = restate(op, "com.microsoft/MultiHeadAttention", x[0], x[1], x[2], bias,
                                  lengths, optional_input(op, first + 2));
    set_float(padded, "mask_filter_value", -INFINITY);
    output(op, 0, tn_join_sequences(r, lowered(padded)));
}

static void lower_multi_head_attention(tn_lowering *op) {
    tn_value *x[3] = {
        float_input(op, 0, optional_input(op, 1) ? 2 : 4, optional_input(op, 1) ? 2 : 4)};
    for (int i = 1; i < 3 && optional_input(op, 1); i++) x[i] = float_input(op, i, 2, 2);
    attend(op, x, optional_input(op, 3), 4);
}

static void lower_projecting_attention(tn_lowering *op) {
    tn_value *all = tn_broadcast_matmul(op, float_input(op, 0, 2, 2), float_input(op, 1, 2, 2));
    all = tn_map(all->type, all->shape,
                 tn_add(element(all), load_stretched(op, input(op, 2), all->shape)));
    int64_t columns = tn_settle(all->shape.at[1]), start = 0;
    const int64_t *widths = counted_attribute(op, "qkv_hidden_sizes", 3, columns / 3);
    tn_value *x[3];
    for (int i = 0; i < 3; start += widths[i++]) {
        if (widths[i] < 1 || widths[i] > columns - start ||
            (i == 2 && start + widths[i] != columns))
            fail(op, "%s cannot divide %lld columns among queries, keys and values", op->node->type,
                 (long long)columns);
        x[i] = tn_slice(all, 1, size(op, start), size(op, widths[i]));
    }
    attend(op, x, NULL, 3);
}

const tn_operator tn_unpadded_operators[] = {
    {"com.microsoft/PackedAttention", lower_projecting_attention, 0},
    {"com.microsoft/PackedMultiHeadAttention", lower_multi_head_attention, 0},
    {"com.microsoft/RemovePadding", lower_remove_padding, 0},
    {"com.microsoft/RestorePadding", lower_restore_padding, 0},
    {0},
};
