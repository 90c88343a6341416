// Operators that read a shape or change one, and leave the elements in their order.
#include "ops/lowering.h"

static void lower_identity(tn_lowering *op) {
    if (op->output_count) op->outputs[0] = *input_datum(op, 0);
}

static int clamped_axis(int64_t axis, int rank) {
    if (axis < 0) axis += rank;
    return axis < 0 ? 0 : axis > rank ? rank : (int)axis;
}

static void lower_shape(tn_lowering *op) {
    tn_dims shape = input(op, 0)->shape;
    shape = tn_dims_range(shape, clamped_axis(integer_attribute(op, "start", 0), shape.rank),
                          clamped_axis(integer_attribute(op, "end", shape.rank), shape.rank));
    output(op, 0, tn_from_elements(op->ir, TN_INT64, TN_DIMS(size(op, shape.rank)), shape.at));
}

static void lower_size(tn_lowering *op) {
    output(op, 0, tn_map(TN_INT64, (tn_dims){0}, tn_volume(op->ir, input(op, 0)->shape)));
}

// `inferred` tells whether an entry of `wanted` is -1, so that it has no count of elements to show.
static void demand_same_count(tn_lowering *op, tn_value *x, tn_dims wanted, tn_dims shape,
                              tn_expr *inferred) {
    tn_ir *ir = op->ir;
    tn_dim count = tn_volume(ir, x->shape), new_count = tn_volume(ir, shape);
    tn_expr *same = tn_equal(new_count, count);
    const char *advice = "";
    if (ir->assumptions->fact_count && input(op, 1)->constant)
        advice = "\nthe new shape is a constant: the model was probably exported with fixed sizes, "
                 "and these inputs have others";
    tn_demand(tn_or(tn_not(inferred), same), "Reshape cannot turn %s (%s elements) into %s%s",
              shape_text(x), tn_dim_text(count), tn_shape_text(ir, wanted), advice);
    tn_demand(tn_or(inferred, same), "Reshape cannot turn %s (%s elements) into %s (%s elements)%s",
              shape_text(x), tn_dim_text(count), tn_shape_text(ir, wanted), tn_dim_text(new_count),
              advice);
}

// Whether an entry of Reshape's shape is `special`. One that depends on data is left to a select.
static tn_expr *entry_is(tn_dim entry, int64_t special) {
    tn_expr *test = tn_equal(entry, tn_like(entry, (double)special));
    return entry->holds & TN_HAS_LATE_SYMBOL ? test : tn_boolean(entry->ir, tn_ask(test, false));
}

static void lower_reshape(tn_lowering *op) {
    tn_ir *ir = op->ir;
    tn_value *x = input(op, 0);
    int rank;
    tn_dim *sizes = sizes_argument(op, 1, "shape", &rank);
    if (!sizes) fail(op, "Reshape needs a shape");
    tn_dims wanted = {0};
    tn_dim count = tn_volume(ir, x->shape), given = size(op, 1), inferred_entries = size(op, 0);
    for (int k = 0; k < rank; k++) {
        tn_dim entry = sizes[k];
        if (!integer_attribute(op, "allowzero", 0) && k < x->shape.rank && entry != x->shape.at[k])
            entry = tn_select(entry_is(entry, 0), x->shape.at[k], entry);
        wanted = tn_dims_append(wanted, entry);
        given = tn_multiply(given, tn_select(entry_is(entry, -1), size(op, 1), entry));
        inferred_entries = tn_add(inferred_entries, tn_cast(entry_is(entry, -1), TN_INDEX));
    }
    tn_demand(tn_less_equal(inferred_entries, size(op, 1)),
              "Reshape's shape %s has more than one -1", tn_shape_text(ir, wanted));

    tn_dim rest = tn_exact_quotient(count, given);
    if (!rest) rest = tn_quotient(count, given);
    tn_dims shape = wanted;
    for (int k = 0; k < rank; k++)
        shape.at[k] = tn_select(entry_is(shape.at[k], -1), rest, shape.at[k]);
    shape = checked_shape(op, shape.at, rank);
    demand_same_count(op, x, wanted, shape, tn_less(size(op, 0), inferred_entries));
    output(op, 0, tn_reshape(x, shape));
}

static void lower_flatten(tn_lowering *op) {
    tn_value *x = input(op, 0);
    int rank = x->shape.rank;
    int axis = integer_attribute(op, "axis", 1) == rank ? rank : axis_attribute(op, 1, rank);
    output(op, 0,
           tn_reshape(x, TN_DIMS(tn_span(op->ir, x->shape, 0, axis),
                                 tn_span(op->ir, x->shape, axis, rank))));
}

static void lower_squeeze(tn_lowering *op) {
    tn_value *x = input(op, 0);
    tn_integers axes = integers_argument(op, 1, "axes");
    uint64_t mask = axis_mask(op, axes, x->shape.rank);
    tn_dims shape = {0}, index = x->shape;
    for (int k = 0; k < x->shape.rank; k++) {
        tn_expr *is_one = tn_equal(x->shape.at[k], size(op, 1));
        if (mask >> k & 1 && !tn_require(is_one))
            fail(op, "Squeeze cannot remove dimension %d of %s, which is not 1", k, shape_text(x));
        bool removed = axes.count > 0 ? mask >> k & 1 : tn_ask(is_one, false);
        index.at[k] = removed ? size(op, 0) : tn_axis(shape.rank, x->shape.at[k]);
        if (!removed) shape = tn_dims_append(shape, x->shape.at[k]);
    }
    output(op, 0, tn_map(x->type, shape, tn_load(x, index)));
}

static void lower_unsqueeze(tn_lowering *op) {
    tn_value *x = input(op, 0);
    tn_integers axes = integers_argument(op, 1, "axes");
    if (axes.count < 0) fail(op, "Unsqueeze needs axes");
    uint64_t mask = axis_mask(op, axes, x->shape.rank + axes.count);
    tn_dims shape = x->shape;
    for (int k = 0; mask >> k; k++)
        if (mask >> k & 1) shape = tn_dims_insert(shape, k, size(op, 1));
    output(op, 0, tn_reshape(x, shape));
}

const tn_operator tn_shape_operators[] = {
    {"Flatten", lower_flatten, 0},     {"Identity", lower_identity, 0},
    {"Reshape", lower_reshape, 0},     {"Shape", lower_shape, 0},
    {"Size", lower_size, 0},           {"Squeeze", lower_squeeze, 0},
    {"Unsqueeze", lower_unsqueeze, 0}, {0},
};
