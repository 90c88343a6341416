#include "ir/order.h"

#include "ir/guards.h"
#include "ir/tensor.h"

static bool is_empty(const tn_value *x) {
    return tn_is(tn_volume(x->ir, x->shape), 0);
}

static tn_value *new_positions(tn_node *node, tn_type type, tn_dims shape, tn_dim extent) {
    tn_value *positions = tn_new_output(extent->ir, node, type, shape);
    positions->low = 0;
    if (extent->high < positions->high) positions->high = extent->high - 1;
    return positions;
}

tn_dim tn_position(tn_value *positions, tn_dims index) {
    return tn_cast(tn_load(positions, index), TN_INDEX);
}

tn_value *tn_scan(tn_value *x, int axis, tn_op combine) {
    tn_ir *ir = x->ir;
    x = tn_convert_value(x, tn_wide_type(x->type));
    if (is_empty(x) || tn_is(x->shape.at[axis], 1)) return x;
    tn_value *lines = tn_reshape(x, TN_DIMS(tn_span(ir, x->shape, 0, axis), x->shape.at[axis],
                                            tn_span(ir, x->shape, axis + 1, x->shape.rank)));
    tn_node *node = tn_new_node(ir, TN_SCAN_NODE, 1, &lines);
    node->combine = combine;
    return tn_reshape(tn_new_output(ir, node, x->type, lines->shape), x->shape);
}

tn_value *tn_sort_order(tn_value *x, int axis, tn_dim count, bool descending) {
    tn_ir *ir = x->ir;
    int last = x->shape.rank - 1;
    tn_dim length = x->shape.at[axis];
    if (is_empty(x) || tn_is(count, 0) || tn_is(length, 1))
        return tn_map(TN_INT64, tn_dims_set(x->shape, axis, count), tn_size(ir, 0));
    x = tn_move_axis(x, axis, last);
    tn_value *rows = tn_reshape(x, TN_DIMS(tn_span(ir, x->shape, 0, last), length));
    tn_node *node = tn_new_node(ir, TN_SORT_NODE, 1, &rows);
    node->descending = descending;
    tn_value *order = new_positions(node, TN_INT64, tn_dims_set(rows->shape, 1, count), length);
    return tn_move_axis(tn_reshape(order, tn_dims_set(x->shape, last, count)), last, axis);
}

static tn_value *constant_positions(const tn_value *mask, int64_t length) {
    int64_t *positions = TN_NEW(mask->ir->arena, int64_t, length), count = 0;
    for (int64_t i = 0; i < length; i++)
        if (tn_read_element(TN_BOOL, mask->data, i).integer) positions[count++] = i;
    return tn_new_constant(mask->ir, TN_INT64, 1, &count, positions, false);
}

// Positions are written and read once each, so their width is much of the cost.
static tn_type position_type(tn_dim length) {
    tn_dim bound = tn_upper_bound(length);
    bool narrow = bound && tn_ask(tn_less_equal(bound, tn_size(length->ir, INT32_MAX)), true);
    return narrow ? TN_INT32 : TN_INT64;
}

typedef struct compaction {
    const tn_node *node;
    tn_value *positions;
} compaction;

tn_value *tn_true_positions(tn_value *mask) {
    tn_ir *ir = mask->ir;
    tn_dim length = mask->shape.at[0];
    tn_expr *test = tn_load(mask, tn_axes(mask->shape));
    if (tn_is_symbolic(test)) {
        tn_dim count = tn_select(test, length, tn_size(ir, 0));
        return tn_map(TN_INT64, TN_DIMS(count), tn_axis(0, count));
    }
    if (mask->constant) return constant_positions(mask, length->constant.integer);

    // An exporter writes a NonZero for each use of a mask. As one, they wait once and share a size.
    const compaction *earlier = tn_pointer_get(&ir->remembered, mask);
    if (earlier && earlier->node->block && tn_in_scope(ir, earlier->node->block))
        return earlier->positions;
    tn_type type = position_type(length);
    tn_node *node = tn_new_node(ir, TN_COMPACT_NODE, 1, &mask);
    tn_value *positions = new_positions(node, type, mask->shape, length);
    tn_value *count = tn_new_output(ir, node, TN_INT64, (tn_dims){0});
    compaction made = {node, tn_slice(positions, 0, tn_size(ir, 0), tn_read_count(count, length))};
    tn_pointer_set(&ir->remembered, mask, TN_COPY(ir->arena, compaction, &made, 1));
    return made.positions;
}

tn_value *tn_suppress(tn_value *corners, tn_value *allowed, tn_value *threshold, tn_dim most) {
    tn_ir *ir = corners->ir;
    if (is_empty(allowed) || tn_is(most, 0))
        return tn_map(TN_BOOL, allowed->shape, tn_boolean(ir, false));
    tn_node *node =
        tn_new_node(ir, TN_SUPPRESS_NODE, 3, (tn_value *[]){corners, allowed, threshold});
    TN_PUSH(ir->arena, node->sizes, tn_min(most, allowed->shape.at[1]));
    return tn_new_output(ir, node, TN_BOOL, allowed->shape);
}

tn_expr *tn_order_key(tn_expr *x) {
    int bits = tn_type_bits(x->type) > 32 ? 64 : 32;
    tn_type type = bits == 64 ? TN_UINT64 : TN_UINT32;
    tn_expr *top = tn_integer(x->ir, type, bits == 64 ? INT64_MIN : INT64_C(1) << 31);
    tn_expr *zero = tn_like(top, 0);
    if (!tn_is_float(x->type))
        return tn_binary(TN_XOR, tn_cast(x, type), tn_integer_min(x->type) < 0 ? top : zero);
    tn_expr *code = tn_encode(x, x->type);
    tn_expr *key = tn_select(tn_less(code, top), tn_or(code, top), tn_subtract(zero, code));
    return tn_select(tn_equal(x, x), key, tn_not(zero));
}
