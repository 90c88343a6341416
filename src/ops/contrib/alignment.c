// What Whisper's exports align tokens with sound by: UnfoldTensor gives the windows of a median
// filter, and DynamicTimeWarping the cheapest path through the result.
#include <math.h>

#include "ops/host.h"

static void lower_unfold(tn_lowering *op) {
    tn_value *x = input(op, 0);
    int axis = checked_axis(op, integer_attribute(op, "dim", -1), x->shape.rank);
    int64_t length = required_attribute(op, "size", TN_ATTRIBUTE_INT)->integers[0];
    int64_t step = integer_attribute(op, "step", 1);
    if (length < 0 || length > INT32_MAX || step < 1 || step > INT32_MAX)
        fail(op, "UnfoldTensor cannot take windows of size %lld at a step of %lld",
             (long long)length, (long long)step);
    tn_demand(tn_less_equal(size(op, length), x->shape.at[axis]),
              "UnfoldTensor's size of %lld passes dimension %d of %s", (long long)length, axis,
              shape_text(x));
    tn_dim count = tn_plus(tn_quotient(tn_plus(x->shape.at[axis], -length), size(op, step)), 1);
    tn_dims shape = tn_dims_append(tn_dims_set(x->shape, axis, count), size(op, length));
    tn_dims at = tn_axes(shape);
    at.at[axis] = tn_add(tn_times(at.at[axis], step), at.at[x->shape.rank]);
    output(op, 0, tn_map(x->type, shape, tn_load(x, tn_dims_remove(at, x->shape.rank))));
}

// How a path enters a cell, as bits.
enum { DOWN = 1, ACROSS = 2 };

// The way into each cell. As in Whisper, it is across unless another is cheaper than both the rest.
static uint8_t *cheapest_moves(tn_arena *arena, const float *costs, int64_t rows, int64_t columns) {
    uint8_t *moves = TN_NEW(arena, uint8_t, rows * columns);
    float *totals = TN_NEW(arena, float, columns); // this row's so far, and then the last row's
    for (int64_t c = 0; c < columns; c++) totals[c] = INFINITY;
    for (int64_t r = 0, cell = 0; r < rows; r++) {
        float corner = r ? INFINITY : 0, left = INFINITY;
        for (int64_t c = 0; c < columns; c++, cell++) {
            float above = totals[c], best = left;
            moves[cell] = ACROSS;
            if (corner < above && corner < left) best = corner, moves[cell] = DOWN | ACROSS;
            if (above < corner && above < left) best = above, moves[cell] = DOWN;
            corner = above;
            left = totals[c] = best + costs[cell];
        }
    }
    return moves;
}

// Gives the path's cells from its end, as pairs of a row and a column.
static void trace_path(const void *state, tn_arena *arena, const tn_tensor *costs,
                       tn_tensor *output) {
    (void)state;
    int64_t rows = costs->shape[0], columns = costs->shape[1];
    int64_t *shape = TN_COPY(arena, int64_t, ((int64_t[]){0, 2}), 2);
    const uint8_t *moves = cheapest_moves(arena, costs->data, rows, columns);
    int32_t *cells = TN_NEW(arena, int32_t, 2 * (rows + columns));
    for (int64_t r = rows - 1, c = columns - 1; r >= 0 && c >= 0; shape[0]++) {
        cells[2 * shape[0]] = (int32_t)r;
        cells[2 * shape[0] + 1] = (int32_t)c;
        int move = moves[r * columns + c];
        r -= !!(move & DOWN);
        c -= !!(move & ACROSS);
    }
    *output = (tn_tensor){TN_INT32, 2, shape, cells, TN_HOST_MEMORY};
}

static void lower_time_warping(tn_lowering *op) {
    tn_value *costs = tn_convert_value(float_input(op, 0, 2, 3), TN_FLOAT32);
    if (costs->shape.rank == 3) {
        tn_demand(tn_equal(costs->shape.at[0], size(op, 1)),
                  "DynamicTimeWarping takes one matrix, not %s", shape_text(costs));
        costs = tn_reshape(costs, tn_dims_remove(costs->shape, 0));
    }
    tn_node *node = host_call(op, (tn_call){.run = trace_path}, 1, &costs);
    tn_dim length = tn_new_symbol(node, op->ir, 0, tn_add(costs->shape.at[0], costs->shape.at[1]));
    tn_value *cells = tn_new_output(op->ir, node, TN_INT32, TN_DIMS(length, size(op, 2)));
    tn_dims shape = TN_DIMS(size(op, 2), length), at = tn_axes(shape);
    tn_dim from_end = tn_subtract(tn_plus(length, -1), at.at[1]);
    output(op, 0, tn_map(TN_INT32, shape, tn_load(cells, TN_DIMS(from_end, at.at[0]))));
}

const tn_operator tn_alignment_operators[] = {
    {"com.microsoft/DynamicTimeWarping", lower_time_warping, 0},
    {"com.microsoft/UnfoldTensor", lower_unfold, 0},
    {0},
};
