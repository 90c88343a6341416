// SparseAttention: GroupQueryAttention under a mask of square blocks, which the heads take in turn
// from a few layouts.
#include <math.h>

#include "ops/contrib/ragged.h"
#include "ops/heads.h"
#include "ops/restated.h"

enum { ROW_STARTS = 5, COLUMNS, TOTAL, LENGTHS, COSINES, SINES };

// From compressed rows to bool [layouts, blocks, blocks].
static tn_value *dense_layouts(tn_lowering *op) {
    tn_value *starts = input_of_rank(op, ROW_STARTS, 2, 2);
    tn_value *columns = input_of_rank(op, COLUMNS, 2, 2);
    require_equal(op, starts, 0, columns, 0);
    int64_t layouts = tn_settle(starts->shape.at[0]), heads = tn_head_count(op, "num_heads");
    tn_dim blocks = tn_plus(starts->shape.at[1], -1), entries = columns->shape.at[1];
    if (!tn_is_integer(starts->type) || !tn_is_integer(columns->type) || layouts < 1 ||
        heads % layouts || !tn_require(tn_less(size(op, 0), blocks)))
        fail(op, "%s cannot take %s %s as the rows of layouts for %lld heads", op->node->type,
             tn_type_name(starts->type), shape_text(starts), (long long)heads);

    tn_dims shape = TN_DIMS(size(op, layouts), blocks, blocks), at = tn_axes(shape);
    tn_dim first = tn_clamped_index(tn_load(starts, TN_DIMS(at.at[0], at.at[1])), entries);
    tn_dim end =
        tn_clamped_index(tn_load(starts, TN_DIMS(at.at[0], tn_plus(at.at[1], 1))), entries);
    tn_dim entry = tn_add(first, at.at[2]);
    tn_expr *column = tn_cast(tn_load(columns, TN_DIMS(at.at[0], entry)), TN_INT64);
    return tn_scatter(tn_map(TN_BOOL, shape, tn_boolean(op->ir, false)), shape,
                      tn_dims_set(at, 2, tn_checked(column, blocks)), tn_boolean(op->ir, true),
                      TN_GIVEN, tn_less(entry, end));
}

// [batch, heads, queries, keys], which is -infinity outside the layout.
static tn_value *layout_bias(tn_lowering *op, tn_value *q, tn_value *lengths) {
    int64_t side = tn_head_count(op, "sparse_block_size");
    tn_value *layouts = dense_layouts(op);
    tn_dim total = size_from(tn_load_scalar(input(op, TOTAL))), block = size(op, side);
    tn_dim covered = tn_times(layouts->shape.at[1], side);
    tn_demand(tn_inside(total, tn_plus(covered, 1)),
              "%s's total_sequence_length is %s, and its layouts cover %s tokens", op->node->type,
              tn_dim_text(total), tn_dim_text(covered));
    tn_dims shape = TN_DIMS(q->shape.at[0], size(op, tn_head_count(op, "num_heads")),
                            q->shape.at[1], tn_max(total, size(op, 0)));
    tn_dims at = tn_axes(shape);
    tn_dim end = tn_clamped_index(tn_load(lengths, TN_DIMS(at.at[0])), covered);
    tn_dim place = tn_add(tn_max(tn_subtract(end, shape.at[2]), size(op, 0)), at.at[2]);
    tn_dims index = TN_DIMS(tn_remainder(at.at[1], layouts->shape.at[0]), tn_quotient(place, block),
                            tn_quotient(at.at[3], block));
    tn_expr *zero = tn_number(op->ir, q->type, 0);
    tn_expr *allowed = tn_load_padded(layouts, index, tn_boolean(op->ir, false));
    return tn_map(q->type, shape, tn_select(allowed, zero, tn_like(zero, -INFINITY)));
}

static void lower_sparse_attention(tn_lowering *op) {
    tn_value *q = float_input(op, 0, 3, 3), *lengths = tn_counts_input(op, LENGTHS, q->shape.at[0]);
    tn_value *bias = layout_bias(op, q, lengths);
    tn_value *last_keys = tn_map(lengths->type, lengths->shape,
                                 tn_subtract(element(lengths), tn_like(element(lengths), 1)));
    lowered(restate(op, "com.microsoft/GroupQueryAttention", q, optional_input(op, 1),
                    optional_input(op, 2), input(op, 3), input(op, 4), last_keys, input(op, TOTAL),
                    optional_input(op, COSINES), optional_input(op, SINES), NULL, bias));
}

const tn_operator tn_sparse_attention_operators[] = {
    {"com.microsoft/SparseAttention", lower_sparse_attention, 0},
    {0},
};
