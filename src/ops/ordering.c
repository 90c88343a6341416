// Operators over the order of elements along an axis.
#include "ir/order.h"
#include "ops/lowering.h"

static tn_value *reversed(tn_value *x, int axis) {
    tn_dims index = tn_axes(x->shape);
    index.at[axis] = tn_subtract(tn_plus(x->shape.at[axis], -1), index.at[axis]);
    return tn_map(x->type, x->shape, tn_load(x, index));
}

static void lower_cumulative(tn_lowering *op) {
    tn_value *x = input(op, 0);
    tn_op combine = (tn_op)op->row->detail;
    tn_integers given = integers_argument(op, 1, "axis");
    if (given.count != 1) fail(op, "%s needs one axis", op->node->type);
    int axis = checked_axis(op, given.at[0], x->shape.rank);
    bool reverse = integer_attribute(op, "reverse", 0);

    tn_value *totals = tn_scan(reverse ? reversed(x, axis) : x, axis, combine);
    if (integer_attribute(op, "exclusive", 0)) {
        tn_dims before = tn_axes(x->shape);
        before.at[axis] = tn_plus(before.at[axis], -1);
        tn_expr *none = tn_identity(op->ir, combine, tn_compute_type(x->type));
        totals = tn_map(totals->type, x->shape, tn_load_padded(totals, before, none));
    }
    output(op, 0, tn_map(x->type, x->shape, element(reverse ? reversed(totals, axis) : totals)));
}

static void lower_top_k(tn_lowering *op) {
    tn_value *x = input(op, 0);
    int axis = axis_attribute(op, -1, x->shape.rank), count = 1;
    tn_dim length = x->shape.at[axis];
    tn_dim *given = op->opset < 10 ? NULL : tn_sizes_of(input(op, 1), &count);
    if (count != 1) fail(op, "TopK's K has %d elements, not one", count);
    tn_dim k =
        given ? given[0] : size(op, required_attribute(op, "k", TN_ATTRIBUTE_INT)->integers[0]);
    tn_demand(tn_inside(k, tn_plus(length, 1)),
              "TopK's K is %s, and dimension %d of %s has %s elements", tn_dim_text(k), axis,
              shape_text(x), tn_dim_text(length));
    // This changes nothing once the requirement holds, but gives the outputs a bound.
    if ((k->holds | length->holds) & TN_HAS_LATE_SYMBOL) k = tn_clamp(k, size(op, 0), length);

    tn_value *order = tn_sort_order(x, axis, k, integer_attribute(op, "largest", 1));
    tn_dims at = tn_axes(order->shape);
    tn_expr *value = tn_load(x, tn_dims_set(at, axis, tn_position(order, at)));
    output(op, 0, tn_map(x->type, order->shape, value));
    output(op, 1, order);
}

// ---- NonMaxSuppression ----

static tn_expr *scalar_or(tn_lowering *op, int position, tn_type type, double fallback) {
    tn_value *x = optional_input(op, position);
    if (!x || tn_is(tn_volume(op->ir, x->shape), 0)) return tn_number(op->ir, type, fallback);
    return tn_cast(tn_load_scalar(x), type);
}

// [batches, n, 4]: each box's low corner and then its high one.
static tn_value *corners_of(tn_value *boxes, bool centred) {
    tn_dims at = tn_axes(boxes->shape);
    tn_dim two = tn_size(boxes->ir, 2), side = tn_remainder(at.at[2], two);
    tn_expr *a = tn_cast(tn_load(boxes, tn_dims_set(at, 2, side)), TN_FLOAT32);
    tn_expr *b = tn_cast(tn_load(boxes, tn_dims_set(at, 2, tn_plus(side, 2))), TN_FLOAT32);
    tn_expr *low = tn_min(a, b), *high = tn_max(a, b);
    if (centred) {
        tn_expr *half = tn_multiply(b, tn_like(b, 0.5));
        low = tn_subtract(a, half);
        high = tn_add(a, half);
    }
    return tn_map(TN_FLOAT32, boxes->shape, tn_select(tn_less(at.at[2], two), low, high));
}

static tn_dim most_per_class(tn_lowering *op) {
    tn_expr *given = scalar_or(op, 2, TN_INT64, 0);
    tn_expr *most = tn_clamp(given, tn_like(given, 0), tn_like(given, INT32_MAX - 1));
    return size_from(most);
}

// Which boxes are taken, as [batches, classes, n] in the given order.
static tn_value *take_boxes(tn_lowering *op, tn_value *boxes, tn_value *scores, tn_value *order) {
    tn_dims shape = scores->shape, at = tn_axes(shape);
    tn_expr *score =
        tn_cast(tn_load(scores, tn_dims_set(at, 2, tn_position(order, at))), TN_FLOAT32);
    tn_expr *allowed = optional_input(op, 4) ? tn_less(scalar_or(op, 4, TN_FLOAT32, 0), score)
                                             : tn_boolean(op->ir, true);
    tn_expr *threshold = scalar_or(op, 3, TN_FLOAT32, 0);
    if (threshold->op == TN_CONSTANT &&
        (threshold->constant.real < 0 || threshold->constant.real > 1))
        fail(op, "NonMaxSuppression's iou_threshold is %g, not from 0 to 1",
             threshold->constant.real);

    tn_dims wide = tn_dims_append(shape, size(op, 4));
    tn_dims box = TN_DIMS(at.at[0], tn_position(order, at), tn_axes(wide).at[3]);
    tn_value *corners = corners_of(boxes, integer_attribute(op, "center_point_box", 0));
    corners = tn_map(TN_FLOAT32, wide, tn_load(corners, box));

    tn_dims rows = TN_DIMS(tn_span(op->ir, shape, 0, 2), shape.at[2]);
    return tn_suppress(tn_reshape(corners, tn_dims_append(rows, size(op, 4))),
                       tn_reshape(tn_map(TN_BOOL, shape, allowed), rows),
                       tn_map(TN_FLOAT32, (tn_dims){0}, threshold), most_per_class(op));
}

static void lower_non_max_suppression(tn_lowering *op) {
    tn_value *boxes = input_of_rank(op, 0, 3, 3), *scores = input_of_rank(op, 1, 3, 3);
    require_equal(op, boxes, 0, scores, 0);
    require_equal(op, boxes, 1, scores, 2);
    tn_demand(tn_equal(boxes->shape.at[2], size(op, 4)),
              "NonMaxSuppression's boxes are %s, and each needs 4 numbers", shape_text(boxes));
    tn_value *order = tn_sort_order(scores, 2, scores->shape.at[2], true);
    tn_value *taken = tn_true_positions(flattened(take_boxes(op, boxes, scores, order)));

    tn_dims shape = TN_DIMS(taken->shape.at[0], size(op, 3)), at = tn_axes(shape);
    tn_dims place = tn_unflatten(tn_position(taken, TN_DIMS(at.at[0])), scores->shape);
    place.at[2] = tn_position(order, place);
    output(op, 0, tn_map(TN_INT64, shape, tn_coordinate(place, at.at[1])));
}

const tn_operator tn_ordering_operators[] = {
    {"CumProd", lower_cumulative, TN_MULTIPLY},
    {"CumSum", lower_cumulative, TN_ADD},
    {"NonMaxSuppression", lower_non_max_suppression, 0},
    {"TopK", lower_top_k, 0},
    {0},
};
