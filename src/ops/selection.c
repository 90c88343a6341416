// Operators that keep some elements, however many the data says.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ir/order.h"
#include "ops/lowering.h"

// ---- Strings and complex numbers, which only the host compares ----

static int compare_reals(double a, double b) {
    if (isnan(a) || isnan(b)) return !!isnan(a) - !!isnan(b);
    return (a > b) - (a < b);
}

typedef struct entry {
    tn_type type;
    tn_scalar value;
    int64_t position;
} entry;

static int compare_entries(const void *left, const void *right) {
    const entry *a = left, *b = right;
    if (a->type == TN_STRING) {
        tn_string x, y;
        memcpy(&x, a->value.raw, sizeof x);
        memcpy(&y, b->value.raw, sizeof y);
        size_t shared = x.length < y.length ? x.length : y.length;
        int order = shared ? memcmp(x.bytes, y.bytes, shared) : 0;
        return order ? order : (x.length > y.length) - (x.length < y.length);
    }
    tn_type part = a->type == TN_COMPLEX64 ? TN_FLOAT32 : TN_FLOAT64;
    int order = 0;
    for (int i = 0; i < 2 && !order; i++)
        order = compare_reals(tn_read_element(part, a->value.raw, i).real,
                              tn_read_element(part, b->value.raw, i).real);
    return order;
}

static void find_ordinals(const void *state, tn_arena *arena, const tn_tensor *inputs,
                          tn_tensor *outputs) {
    (void)state;
    int64_t count = tn_element_count(inputs->rank, inputs->shape);
    entry *entries = TN_NEW(arena, entry, count + 1);
    for (int64_t i = 0; i <= count; i++) {
        entries[i] = (entry){inputs->type, {.raw = {0, 0}}, i};
        if (i < count) entries[i].value = tn_read_element(inputs->type, inputs->data, i);
    }
    qsort(entries, (size_t)count + 1, sizeof *entries, compare_entries);
    int64_t *ordinals = TN_NEW(arena, int64_t, count + 1);
    for (int64_t i = 1; i <= count; i++)
        ordinals[entries[i].position] =
            ordinals[entries[i - 1].position] + !!compare_entries(&entries[i - 1], &entries[i]);
    for (int64_t i = 0; i < count; i++) ordinals[i] -= ordinals[count];
    *outputs = (tn_tensor){TN_INT64, inputs->rank, inputs->shape, ordinals, TN_HOST_MEMORY};
}

// Numbers that compare with one another and with zero as x's elements do. The empty string is zero.
static tn_value *comparable(tn_value *x) {
    if (x->type == TN_BOOL || tn_is_integer(x->type) || tn_is_float(x->type)) return x;
    tn_node *node = tn_new_node(x->ir, TN_CALL_NODE, 1, &x);
    node->call.run = find_ordinals;
    return tn_new_output(x->ir, node, TN_INT64, x->shape);
}

// ---- NonZero and Compress ----

tn_dim tn_coordinate(tn_dims index, tn_dim which) {
    tn_dim coordinate = index.at[0];
    for (int k = 1; k < index.rank; k++)
        coordinate = tn_select(tn_less(which, tn_like(which, k)), coordinate, index.at[k]);
    return coordinate;
}

// A scalar counts as a vector of one element, as in ONNX Runtime.
static void lower_non_zero(tn_lowering *op) {
    tn_value *x = comparable(input(op, 0));
    if (!x->shape.rank) x = flattened(x);
    tn_value *mask = tn_map(TN_BOOL, x->shape, tn_cast(element(x), TN_BOOL));
    tn_value *positions = tn_true_positions(flattened(mask));
    tn_dims shape = TN_DIMS(size(op, x->shape.rank), positions->shape.at[0]), at = tn_axes(shape);
    tn_dims index = tn_unflatten(tn_position(positions, TN_DIMS(at.at[1])), x->shape);
    output(op, 0, tn_map(TN_INT64, shape, tn_coordinate(index, at.at[0])));
}

static tn_value *take(tn_value *x, int axis, tn_value *positions) {
    tn_dims shape = tn_dims_set(x->shape, axis, positions->shape.at[0]), index = tn_axes(shape);
    index.at[axis] = tn_position(positions, TN_DIMS(index.at[axis]));
    return tn_map(x->type, shape, tn_load(x, index));
}

// With no axis, these operators work on the flattened input.
static tn_value *input_and_axis(tn_lowering *op, int *axis) {
    tn_value *x = attribute(op, "axis") ? input(op, 0) : flattened(input(op, 0));
    *axis = axis_attribute(op, 0, x->shape.rank);
    return x;
}

static void lower_compress(tn_lowering *op) {
    int axis;
    tn_value *x = input_and_axis(op, &axis), *condition = input_of_rank(op, 1, 1, 1);
    if (condition->type != TN_BOOL)
        fail(op, "Compress's condition is %s, not bool", tn_type_name(condition->type));
    tn_dim length = tn_min(condition->shape.at[0], x->shape.at[axis]);
    output(op, 0, take(x, axis, tn_true_positions(tn_slice(condition, 0, size(op, 0), length))));
}

// ---- Unique ----

// The order that sorts each line along the last axis, and where in it a run of equals begins.
typedef struct runs {
    tn_value *order, *begins;
} runs;

static runs find_runs(tn_value *x) {
    int last = x->shape.rank - 1;
    tn_value *order = tn_sort_order(x, last, x->shape.at[last], false);
    tn_dims at = tn_axes(x->shape);
    tn_dim zero = tn_size(x->ir, 0);
    tn_dims before = tn_dims_set(at, last, tn_max(tn_plus(at.at[last], -1), zero));
    tn_expr *own = tn_load(x, tn_dims_set(at, last, tn_position(order, at)));
    tn_expr *previous = tn_load(x, tn_dims_set(at, last, tn_position(order, before)));
    // NaNs come last, and are one run.
    tn_expr *differs = tn_and(tn_not(tn_equal(own, previous)), tn_equal(previous, previous));
    return (runs){order, tn_map(TN_BOOL, x->shape, tn_or(tn_equal(at.at[last], zero), differs))};
}

// Undoes an order along the last axis: `body` is an int64 over the sorted places.
static tn_value *unsorted(tn_value *order, tn_expr *body) {
    tn_dims shape = order->shape, at = tn_axes(shape);
    tn_value *zeros = tn_map(TN_INT64, shape, tn_size(order->ir, 0));
    if (tn_is(tn_volume(order->ir, shape), 0)) return zeros;
    tn_dims index = tn_dims_set(at, shape.rank - 1, tn_position(order, at));
    return tn_scatter(zeros, shape, index, body, TN_GIVEN, NULL);
}

// Each element's place among the distinct ones of its line.
static tn_value *run_numbers(runs r) {
    tn_value *begun =
        tn_scan(tn_convert_value(r.begins, TN_INT64), r.order->shape.rank - 1, TN_ADD);
    return unsorted(r.order, tn_subtract(element(begun), tn_integer(begun->ir, TN_INT64, 1)));
}

// A number for each slice along the axis, which orders as the slices do, first elements first.
// Each round replaces pairs of neighbouring elements by one.
static tn_value *slice_keys(tn_value *x, int axis) {
    tn_ir *ir = x->ir;
    tn_dim length = x->shape.at[axis], one = tn_size(ir, 1);
    tn_dim width = tn_volume(ir, tn_dims_remove(x->shape, axis));
    x = tn_reshape(tn_move_axis(x, axis, x->shape.rank - 1), TN_DIMS(width, length));
    while (tn_ask(tn_less(one, width), tn_hint(width) > 1)) {
        tn_value *numbers = run_numbers(find_runs(x));
        width = tn_ceil_quotient(width, tn_size(ir, 2));
        tn_dims shape = TN_DIMS(width, length), at = tn_axes(shape);
        tn_dim first = tn_times(at.at[0], 2);
        tn_expr *high = tn_load(numbers, TN_DIMS(first, at.at[1]));
        tn_expr *low =
            tn_load_padded(numbers, TN_DIMS(tn_plus(first, 1), at.at[1]), tn_like(high, 0));
        x = tn_map(TN_INT64, shape, tn_add(tn_multiply(high, tn_cast(length, TN_INT64)), low));
    }
    tn_dims first = TN_DIMS(tn_size(ir, 0), tn_axis(0, length));
    return tn_map(x->type, TN_DIMS(length), tn_load_padded(x, first, tn_number(ir, x->type, 0)));
}

static void lower_unique(tn_lowering *op) {
    int axis;
    tn_value *x = input_and_axis(op, &axis);
    runs r = find_runs(slice_keys(comparable(x), axis));
    tn_value *starts = tn_true_positions(r.begins), *inverse = run_numbers(r);
    tn_dims shape = starts->shape, at = tn_axes(shape);
    tn_dim next = tn_plus(at.at[0], 1);
    tn_dim end = tn_choose(tn_less(next, shape.at[0]), tn_position(starts, TN_DIMS(next)),
                           x->shape.at[axis]);
    tn_value *counts = tn_map(TN_INT64, shape, tn_subtract(end, tn_position(starts, at)));
    tn_value *firsts = take(r.order, 0, starts);
    if (!integer_attribute(op, "sorted", 1)) {
        tn_value *order = tn_sort_order(firsts, 0, shape.at[0], false);
        firsts = take(firsts, 0, order);
        counts = take(counts, 0, order);
        inverse = take(unsorted(order, tn_cast(at.at[0], TN_INT64)), 0, inverse);
    }
    output(op, 0, take(x, axis, firsts));
    output(op, 1, firsts);
    output(op, 2, inverse);
    output(op, 3, counts);
}

const tn_operator tn_selection_operators[] = {
    {"Compress", lower_compress, 0},
    {"NonZero", lower_non_zero, 0},
    {"Unique", lower_unique, 0},
    {0},
};
