// TensorRT's EfficientNMS plugin. Its outputs have fixed sizes, so nothing is read from the device.
#include <math.h>

#include "ir/order.h"
#include "ops/lowering.h"

// Only the best pairs of a box and a class are looked at, as in the plugin.
enum { MOST_CANDIDATES = 5000 };

// One dimension of a box, as its two ends.
typedef struct extent {
    tn_expr *ends[2];
} extent;

static extent ordered(extent e) {
    return (extent){{tn_min(e.ends[0], e.ends[1]), tn_max(e.ends[0], e.ends[1])}};
}

// Coordinates `side` and `side` + 2 of the box at `index`; an axis of extent 1 serves every index.
static extent load_extent(tn_lowering *op, tn_value *boxes, tn_dims whole, tn_dims index,
                          tn_dim side) {
    whole = tn_dims_append(whole, size(op, 4));
    tn_expr *load = tn_cast(load_stretched(op, boxes, whole), TN_FLOAT32);
    return (extent){{tn_substitute(load, tn_dims_append(index, side)),
                     tn_substitute(load, tn_dims_append(index, tn_plus(side, 2)))}};
}

static tn_value *with_class_axis(tn_lowering *op, tn_value *boxes) {
    if (boxes->shape.rank == 4) return boxes;
    return tn_reshape(boxes, tn_dims_insert(boxes->shape, 2, size(op, 1)));
}

// The box for an index into the scores, as corners, after its anchor is applied.
static extent decode(tn_lowering *op, tn_dims index, tn_dim side) {
    tn_dims whole = input(op, 1)->shape;
    bool centred = integer_attribute(op, "box_coding", 0);
    extent e = load_extent(op, with_class_axis(op, input_of_rank(op, 0, 3, 4)), whole, index, side);
    if (optional_input(op, 2)) {
        extent anchor =
            load_extent(op, with_class_axis(op, input_of_rank(op, 2, 3, 3)), whole, index, side);
        if (centred) {
            e.ends[0] = tn_add(tn_multiply(e.ends[0], anchor.ends[1]), anchor.ends[0]);
            e.ends[1] = tn_multiply(tn_unary(TN_EXP, e.ends[1]), anchor.ends[1]);
        } else {
            e = ordered(e);
            anchor = ordered(anchor);
            for (int i = 0; i < 2; i++) e.ends[i] = tn_add(e.ends[i], anchor.ends[i]);
        }
    }
    if (!centred) return e;
    tn_expr *half = tn_multiply(e.ends[1], tn_like(e.ends[1], 0.5));
    return (extent){{tn_subtract(e.ends[0], half), tn_add(e.ends[0], half)}};
}

// The index into the scores of a sample's candidate.
static tn_dims candidate(tn_lowering *op, tn_value *order, tn_dim sample, tn_dim rank) {
    tn_dim position = tn_position(order, TN_DIMS(sample, rank));
    return tn_dims_insert(tn_unflatten(position, tn_dims_range(input(op, 1)->shape, 1, 3)), 0,
                          sample);
}

static tn_expr *corner(tn_lowering *op, tn_dims index, tn_dim which, bool in_order) {
    extent e = decode(op, index, tn_remainder(which, size(op, 2)));
    if (in_order) e = ordered(e);
    return tn_select(tn_less(which, size(op, 2)), e.ends[0], e.ends[1]);
}

// [batch, boxes * classes], with -infinity for those that may not be taken.
static tn_value *eligible_scores(tn_lowering *op) {
    tn_value *given = input_of_rank(op, 1, 3, 3);
    tn_expr *score = tn_cast(element(given), TN_FLOAT32);
    if (integer_attribute(op, "score_activation", 0)) score = tn_sigmoid(score);
    tn_dim background = size(op, integer_attribute(op, "background_class", -1));
    tn_expr *eligible =
        tn_and(tn_less_equal(tn_like(score, float_attribute(op, "score_threshold", 0)), score),
               tn_not(tn_equal(tn_axes(given->shape).at[2], background)));
    return tn_reshape(
        tn_map(TN_FLOAT32, given->shape, tn_select(eligible, score, tn_like(score, -INFINITY))),
        TN_DIMS(given->shape.at[0], tn_span(op->ir, given->shape, 1, 3)));
}

// [batch, candidates]: 1 for those that survive. Each class is a row of its own.
static tn_value *survivors(tn_lowering *op, tn_value *scores, tn_value *order, tn_dim most) {
    bool agnostic = integer_attribute(op, "class_agnostic", 0);
    tn_dim groups = agnostic ? size(op, 1) : input(op, 1)->shape.at[2], count = order->shape.at[1];
    tn_dims rows = TN_DIMS(tn_multiply(order->shape.at[0], groups), count);
    tn_dims boxes = tn_dims_append(rows, size(op, 4)), at = tn_axes(boxes);
    tn_dim sample = tn_quotient(at.at[0], groups);
    tn_dims index = candidate(op, order, sample, at.at[1]);
    tn_expr *score =
        tn_load(scores, TN_DIMS(sample, tn_position(order, TN_DIMS(sample, at.at[1]))));
    tn_expr *allowed = tn_less(tn_like(score, -INFINITY), score);
    if (!agnostic) allowed = tn_and(allowed, tn_equal(index.at[2], tn_remainder(at.at[0], groups)));
    // An overlap that equals the threshold suppresses too.
    float threshold = nextafterf((float)float_attribute(op, "iou_threshold", 0.5), -INFINITY);
    tn_value *taken = tn_suppress(tn_map(TN_FLOAT32, boxes, corner(op, index, at.at[2], true)),
                                  tn_map(TN_BOOL, rows, allowed),
                                  tn_map(TN_FLOAT32, (tn_dims){0}, tn_like(score, threshold)),
                                  tn_min(most, count));

    at = tn_axes(order->shape);
    tn_dim row = tn_multiply(at.at[0], groups);
    if (!agnostic) row = tn_add(row, candidate(op, order, at.at[0], at.at[1]).at[2]);
    return tn_map(TN_INT32, order->shape,
                  tn_cast(tn_load(taken, TN_DIMS(row, at.at[1])), TN_INT32));
}

static void lower_efficient_nms(tn_lowering *op) {
    int64_t limit = integer_attribute(op, "max_output_boxes", 100);
    if (limit < 1 || limit > INT32_MAX)
        fail(op, "EfficientNMS's max_output_boxes is %lld", (long long)limit);
    tn_value *scores = eligible_scores(op);
    tn_demand(tn_less(size(op, 0), scores->shape.at[1]), "EfficientNMS's scores %s are empty",
              shape_text(input(op, 1)));
    tn_dim most = size(op, limit), count = tn_min(scores->shape.at[1], size(op, MOST_CANDIDATES));
    tn_value *order = tn_sort_order(scores, 1, count, true);
    tn_value *taken = survivors(op, scores, order, most);
    tn_value *kept = tn_sort_order(taken, 1, tn_min(most, count), true);
    tn_value *totals = tn_reduce_axes(taken, TN_ADD, TN_AXIS_BIT(1));
    totals = tn_map(TN_INT32, totals->shape, tn_min(element(totals), tn_cast(most, TN_INT32)));

    tn_type type = input(op, 1)->type;
    tn_dims slots = TN_DIMS(scores->shape.at[0], most), boxes = tn_dims_append(slots, size(op, 4));
    tn_dims at = tn_axes(boxes);
    tn_expr *filled = tn_less(tn_cast(at.at[1], TN_INT32), tn_load_broadcast(totals, slots));
    tn_dim rank = tn_position(kept, TN_DIMS(at.at[0], tn_min(at.at[1], tn_plus(count, -1))));
    tn_dims index = candidate(op, order, at.at[0], rank);
    tn_expr *parts[] = {
        corner(op, index, at.at[2], false),
        tn_load(scores, TN_DIMS(at.at[0], tn_position(order, TN_DIMS(at.at[0], rank)))),
        index.at[2]};
    output(op, 0, totals);
    for (int i = 0; i < 3; i++) {
        tn_type own = i == 2 ? TN_INT32 : type;
        tn_expr *entry = tn_cast(parts[i], own);
        output(op, i + 1,
               tn_map(own, i ? slots : boxes, tn_select(filled, entry, tn_like(entry, 0))));
    }
}

// Exporters put it in any of three domains.
const tn_operator tn_efficient_nms_operators[] = {
    {"EfficientNMS_TRT", lower_efficient_nms, 0},
    {"TRT/EfficientNMS_TRT", lower_efficient_nms, 0},
    {"trt.plugins/EfficientNMS_TRT", lower_efficient_nms, 0},
    {0},
};
