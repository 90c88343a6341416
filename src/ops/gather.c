// Operators that take elements at indices held in another tensor.
#include "ops/lowering.h"

// Whether a map of this shape is empty for want of indices, and not along another axis of its data.
static tn_expr *lacks_indices(const tn_value *data, int axis, tn_dims shape) {
    tn_dims others = tn_dims_remove(data->shape, axis);
    tn_dim count = tn_size(data->ir, 1);
    for (int k = 0; k < shape.rank; k++) {
        int same = 0;
        while (same < others.rank && others.at[same] != shape.at[k]) same++;
        if (same == others.rank) count = tn_multiply(count, shape.at[k]);
    }
    return tn_equal(count, tn_like(count, 0));
}

// A bad index reads as 0, which an empty axis does not have, so that is refused beforehand.
tn_dim tn_index_into(tn_lowering *op, tn_value *data, int axis, tn_expr *index, tn_dims shape) {
    tn_dim extent = data->shape.at[axis], zero = size(op, 0);
    tn_demand(tn_or(tn_less(zero, extent), tn_equal(tn_volume(op->ir, shape), zero)),
              "%s indexes dimension %d of %s, which is empty", op->node->type, axis,
              shape_text(data));
    int64_t known;
    if (!tn_known(index, &known) || tn_is(tn_volume(op->ir, shape), 0))
        return tn_checked(index, extent);
    tn_dim position = tn_add(size(op, known), known < 0 ? extent : zero);
    tn_demand(tn_or(tn_inside(position, extent), lacks_indices(data, axis, shape)),
              "%s's index %lld is out of range for dimension %d of %s", op->node->type,
              (long long)known, axis, shape_text(data));
    return position;
}

static void lower_gather(tn_lowering *op) {
    tn_value *data = input(op, 0), *indices = input(op, 1);
    int rank = data->shape.rank, axis = axis_attribute(op, 0, rank),
        after = axis + indices->shape.rank;
    tn_dims shape = tn_dims_join(tn_dims_join(tn_dims_range(data->shape, 0, axis), indices->shape),
                                 tn_dims_range(data->shape, axis + 1, rank));
    tn_dims at = tn_axes(shape);
    tn_dim taken =
        tn_index_into(op, data, axis, tn_load(indices, tn_dims_range(at, axis, after)), shape);
    tn_dims index = tn_dims_join(tn_dims_append(tn_dims_range(at, 0, axis), taken),
                                 tn_dims_range(at, after, shape.rank));
    output(op, 0, tn_map(data->type, shape, tn_load(data, index)));
}

static void lower_gather_elements(tn_lowering *op) {
    tn_value *data = input(op, 0);
    int rank = data->shape.rank, axis = axis_attribute(op, 0, rank);
    tn_value *indices = input_of_rank(op, 1, rank, rank);
    for (int k = 0; k < rank; k++)
        if (k != axis && !tn_require(tn_less_equal(indices->shape.at[k], data->shape.at[k])))
            fail(op, "GatherElements' indices %s are larger than its data %s in dimension %d",
                 shape_text(indices), shape_text(data), k);
    tn_dims index = tn_axes(indices->shape);
    index.at[axis] = tn_index_into(op, data, axis, element(indices), indices->shape);
    output(op, 0, tn_map(data->type, indices->shape, tn_load(data, index)));
}

static void lower_gather_nd(tn_lowering *op) {
    tn_value *data = input(op, 0), *indices = input_of_rank(op, 1, 1, TN_MAX_RANK);
    int last = indices->shape.rank - 1;
    int64_t batch = integer_attribute(op, "batch_dims", 0),
            depth = tn_settle(indices->shape.at[last]);
    if (batch < 0 || batch > last || batch + depth > data->shape.rank)
        fail(op, "GatherND's indices %s, with %lld batch dimensions, do not fit its data %s",
             shape_text(indices), (long long)batch, shape_text(data));
    for (int k = 0; k < batch; k++) require_equal(op, data, k, indices, k);

    tn_dims shape =
        tn_dims_join(tn_dims_range(indices->shape, 0, last),
                     tn_dims_range(data->shape, (int)(batch + depth), data->shape.rank));
    tn_dims at = tn_axes(shape), index = tn_dims_range(at, 0, (int)batch);
    for (int j = 0; j < depth; j++) {
        tn_expr *entry = tn_load(indices, tn_dims_append(tn_dims_range(at, 0, last), size(op, j)));
        index = tn_dims_append(index, tn_index_into(op, data, index.rank, entry, shape));
    }
    index = tn_dims_join(index, tn_dims_range(at, last, shape.rank));
    output(op, 0, tn_map(data->type, shape, tn_load(data, index)));
}

const tn_operator tn_gather_operators[] = {
    {"Gather", lower_gather, 0},
    {"GatherElements", lower_gather_elements, 0},
    {"GatherND", lower_gather_nd, 0},
    {0},
};
