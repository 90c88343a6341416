// Operators that put elements at indices held in another tensor.
#include "ops/assignment.h"
#include "ops/lowering.h"

// Where a scatter's updates go.
typedef struct targets {
    tn_dims domain, index;
} targets;

// `own`, over the axes of `shape`, with each update added where it goes.
static tn_expr *sum_with(targets t, tn_dims shape, tn_expr *own, tn_expr *update) {
    tn_value *base = tn_map(own->type, shape, own);
    return element(tn_scatter(base, t.domain, t.index, update, TN_ADD, NULL));
}

// Integers are divided before they are summed, so that nothing overflows, and round down.
static tn_value *scattered_mean(tn_value *data, targets t, tn_expr *update) {
    tn_dims shape = data->shape;
    tn_type wide = tn_is_float(data->type)   ? TN_FLOAT64
                   : data->type == TN_UINT64 ? TN_UINT64
                                             : TN_INT64;
    tn_expr *one = tn_integer(data->ir, wide, 1), *own = tn_cast(element(data), wide);
    tn_expr *count = sum_with(t, shape, one, one), *mean;
    update = tn_cast(update, wide);
    if (wide == TN_FLOAT64) {
        mean = tn_divide(sum_with(t, shape, own, update), count);
    } else {
        tn_expr *shared_by = tn_substitute(count, t.index);
        tn_expr *whole = sum_with(t, shape, tn_divide(own, count), tn_divide(update, shared_by));
        tn_expr *rest = sum_with(t, shape, tn_binary(TN_MODULO, own, count),
                                 tn_binary(TN_MODULO, update, shared_by));
        tn_expr *rounded_up = tn_less(tn_binary(TN_MODULO, rest, count), tn_like(one, 0));
        mean = tn_subtract(tn_add(whole, tn_divide(rest, count)), tn_cast(rounded_up, wide));
    }
    return tn_map(data->type, shape, tn_narrow(mean, data->type, false));
}

// Whether a load has a stored value's outer axes in another order, and passes over no axis of the
// index that could be out of range.
static bool is_reordering(tn_expr *load, tn_dims shape, tn_dims index) {
    if (load->op != TN_LOAD || load->value->fixed || tn_is_map(load->value) || !load->count ||
        load->args[load->count - 1] != tn_axes(shape).at[shape.rank - 1])
        return false;
    uint64_t seen = 0;
    for (int k = 0; k < load->count; k++) {
        tn_dim at = load->args[k], extent = load->value->shape.at[k];
        if (tn_is(extent, 1)) continue;
        if (at->op != TN_AXIS || at->args[0] != extent || seen & at->axes) return false;
        seen |= at->axes;
    }
    for (int k = 0; k < shape.rank; k++)
        if (!(seen & TN_AXIS_BIT(k)) && !(tn_is(shape.at[k], 1) && tn_is(index.at[k], 0)))
            return false;
    return true;
}

// PyTorch writes `cache[:, :, at] = x` as a scatter between two transposes. Done in the cache's own
// order, it leaves those nothing to move.
static tn_value *scattered(tn_value *data, targets t, tn_expr *update, tn_op combine) {
    tn_expr *load = element(data);
    if (data->ir->unoptimized || !tn_is_transparent(data) ||
        !is_reordering(load, data->shape, t.index) || load->value->type != data->type)
        return tn_scatter(data, t.domain, t.index, update, combine, NULL);
    tn_dims own = tn_load_index(load), index = own;
    for (int k = 0; k < index.rank; k++) index.at[k] = tn_substitute(own.at[k], t.index);
    tn_value *changed = tn_scatter(load->value, t.domain, index, update, combine, NULL);
    return tn_map(data->type, data->shape, tn_load(changed, own));
}

static void output_scattered(tn_lowering *op, tn_value *data, tn_dims domain, tn_dims index,
                             tn_value *updates) {
    enum { MEAN = 5 };
    static const char *const names[] = {"none", "add", "mul", "max", "min", "mean", NULL};
    static const tn_op numeric[] = {TN_GIVEN, TN_ADD, TN_MULTIPLY, TN_MAX, TN_MIN, TN_ADD};
    static const tn_op logical[] = {TN_GIVEN, TN_OR, TN_AND, TN_OR, TN_AND, TN_OR};
    tn_type type = data->type;
    if (updates->type != type)
        fail(op, "%s's updates are %s, and its data %s", op->node->type,
             tn_type_name(updates->type), tn_type_name(type));
    int choice = choice_attribute(op, "reduction", names);
    if (choice && (type != TN_BOOL || choice == MEAN) && !tn_is_integer(type) && !tn_is_float(type))
        fail(op, "%s cannot reduce elements of type %s by '%s'", op->node->type, tn_type_name(type),
             names[choice]);
    tn_op combine = (type == TN_BOOL ? logical : numeric)[choice];
    tn_expr *update = tn_load(updates, tn_axes(domain));
    tn_value *assigned = choice ? NULL : tn_assign_slice(data, domain, index, update);
    if (assigned)
        data = assigned;
    else if (!tn_is(tn_volume(op->ir, domain), 0))
        data = choice == MEAN ? scattered_mean(data, (targets){domain, index}, update)
                              : scattered(data, (targets){domain, index}, update, combine);
    output(op, 0, data);
}

static void lower_scatter_elements(tn_lowering *op) {
    tn_value *data = input(op, 0);
    int rank = data->shape.rank, axis = axis_attribute(op, 0, rank);
    tn_value *indices = input_of_rank(op, 1, rank, rank),
             *updates = input_of_rank(op, 2, rank, rank);
    for (int k = 0; k < rank; k++) {
        require_equal(op, indices, k, updates, k);
        if (k != axis && !tn_require(tn_less_equal(indices->shape.at[k], data->shape.at[k])))
            fail(op, "%s's indices %s are larger than its data %s in dimension %d", op->node->type,
                 shape_text(indices), shape_text(data), k);
    }
    tn_dims index = tn_axes(indices->shape);
    index.at[axis] =
        tn_index_into(op, data, axis, tn_index_by_formula(element(indices)), indices->shape);
    output_scattered(op, data, indices->shape, index, updates);
}

static void lower_scatter_nd(tn_lowering *op) {
    tn_value *data = input(op, 0), *indices = input_of_rank(op, 1, 1, TN_MAX_RANK);
    tn_value *updates = input(op, 2);
    int last = indices->shape.rank - 1;
    int64_t depth = tn_settle(indices->shape.at[last]);
    if (depth > data->shape.rank || updates->shape.rank != last + data->shape.rank - depth)
        fail(op, "ScatterND's indices %s and updates %s do not fit its data %s",
             shape_text(indices), shape_text(updates), shape_text(data));
    for (int k = 0; k < updates->shape.rank; k++)
        require_equal(op, updates, k, k < last ? indices : data,
                      k < last ? k : k - last + (int)depth);

    tn_dims at = tn_axes(updates->shape), index = {0};
    for (int j = 0; j < depth; j++) {
        tn_expr *entry = tn_load(indices, tn_dims_append(tn_dims_range(at, 0, last), size(op, j)));
        index = tn_dims_append(
            index, tn_index_into(op, data, j, tn_index_by_formula(entry), updates->shape));
    }
    index = tn_dims_join(index, tn_dims_range(at, last, at.rank));
    output_scattered(op, data, updates->shape, index, updates);
}

static void lower_tensor_scatter(tn_lowering *op) {
    tn_value *cache = input_of_rank(op, 0, 2, TN_MAX_RANK);
    int rank = cache->shape.rank, axis = axis_attribute(op, -2, rank);
    tn_value *update = input_of_rank(op, 1, rank, rank);
    bool circular = choice_attribute(op, "mode", (const char *[]){"linear", "circular", NULL});
    if (axis == 0) fail(op, "TensorScatter's axis cannot be the batch's");
    for (int k = 0; k < rank; k++)
        if (k != axis) require_equal(op, cache, k, update, k);
    tn_demand(tn_less_equal(update->shape.at[axis], cache->shape.at[axis]),
              "TensorScatter's update %s is longer than its cache %s", shape_text(update),
              shape_text(cache));

    tn_dims index = tn_axes(update->shape);
    if (optional_input(op, 2)) {
        tn_value *starts = input_of_rank(op, 2, 1, 1);
        require_equal(op, starts, 0, cache, 0);
        tn_expr *place = tn_add(tn_cast(tn_load(starts, TN_DIMS(index.at[0])), TN_INT64),
                                tn_cast(index.at[axis], TN_INT64));
        if (circular) place = tn_binary(TN_MODULO, place, tn_cast(cache->shape.at[axis], TN_INT64));
        index.at[axis] = tn_checked(place, cache->shape.at[axis]);
    }
    output_scattered(op, cache, update->shape, index, update);
}

const tn_operator tn_scatter_operators[] = {
    {"Scatter", lower_scatter_elements, 0},
    {"ScatterElements", lower_scatter_elements, 0},
    {"ScatterND", lower_scatter_nd, 0},
    {"TensorScatter", lower_tensor_scatter, 0},
    {0},
};
