// What exporters write in ONNX Runtime's domain where an opset lacks an operator, and the copies
// that a session puts between its devices.
#include "ops/restated.h"

static void lower_copy(tn_lowering *op) {
    const tn_datum *x = input_datum(op, 0);
    if (op->output_count) op->outputs[0] = *x;
}

static void lower_expand_dims(tn_lowering *op) {
    tn_value *x = input(op, 0), *axis = input(op, 1);
    tn_demand(tn_equal(tn_volume(op->ir, axis->shape), size(op, 1)),
              "ExpandDims needs one axis, and is given %s", shape_text(axis));
    lowered(restate(op, "Unsqueeze", x, axis));
}

// The standard took these two as they were, in opsets 14 and 16.
static void lower_as_standard(tn_lowering *op) {
    tn_lowering *standard = restate(op, op->node->type, input(op, 0), optional_input(op, 1));
    standard->opset = op->row->detail;
    lowered(standard);
}

static void lower_range(tn_lowering *op) {
    tn_value *start = input(op, 0), *step = optional_input(op, 2);
    if (!step) step = tn_map(start->type, (tn_dims){0}, tn_like(tn_load_scalar(start), 1));
    lowered(restate(op, "Range", start, input(op, 1), step));
}

// By differences: as a matrix product, the distance between near points would cancel to noise.
static void lower_distances(tn_lowering *op) {
    tn_value *a = float_input(op, 0, 2, 2), *b = float_input(op, 1, 2, 2);
    bool rooted =
        choice_attribute(op, "metric", (const char *[]){"sqeuclidean", "euclidean", NULL});
    require_equal(op, a, 1, b, 1);
    tn_dims shape = TN_DIMS(a->shape.at[0], b->shape.at[0]), at = tn_axes(shape);
    tn_dim k = tn_fresh_axis(a->shape.at[1]);
    tn_expr *gap = tn_subtract(tn_load(a, TN_DIMS(at.at[0], k)), tn_load(b, TN_DIMS(at.at[1], k)));
    tn_expr *sum = tn_reduce(TN_ADD, k, tn_multiply(gap, gap));
    output(op, 0, tn_map(a->type, shape, rooted ? tn_unary(TN_SQRT, sum) : sum));
}

const tn_operator tn_stand_ins_operators[] = {
    {"MemcpyFromHost", lower_copy, 0},
    {"MemcpyToHost", lower_copy, 0},
    {"com.microsoft/CDist", lower_distances, 0},
    {"com.microsoft/ExpandDims", lower_expand_dims, 0},
    {"com.microsoft/GridSample", lower_as_standard, 16},
    {"com.microsoft/Range", lower_range, 0},
    {"com.microsoft/Trilu", lower_as_standard, 14},
    {0},
};
