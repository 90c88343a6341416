#include "ir/tensor.h"

#include "ir/guards.h"
#include "ir/internal.h"

// ---- Shapes and indices ----

tn_dims tn_dims_insert(tn_dims dims, int position, tn_dim dim) {
    if (dims.rank == TN_MAX_RANK)
        tn_refuse(dim->ir, "a tensor has more than %d dimensions", TN_MAX_RANK);
    for (int k = dims.rank++; k > position; k--) dims.at[k] = dims.at[k - 1];
    dims.at[position] = dim;
    return dims;
}

tn_dims tn_dims_append(tn_dims dims, tn_dim dim) {
    return tn_dims_insert(dims, dims.rank, dim);
}

tn_dims tn_dims_remove(tn_dims dims, int position) {
    dims.rank--;
    for (int k = position; k < dims.rank; k++) dims.at[k] = dims.at[k + 1];
    return dims;
}

tn_dims tn_dims_set(tn_dims dims, int position, tn_dim dim) {
    dims.at[position] = dim;
    return dims;
}

tn_dims tn_dims_range(tn_dims dims, int first, int end) {
    tn_dims part = {0};
    for (int k = first; k < end; k++) part.at[part.rank++] = dims.at[k];
    return part;
}

tn_dims tn_dims_join(tn_dims front, tn_dims back) {
    for (int k = 0; k < back.rank; k++) front = tn_dims_append(front, back.at[k]);
    return front;
}

bool tn_broadcast_shapes(tn_dims a, tn_dims b, tn_dims *result) {
    tn_dims longer = a.rank >= b.rank ? a : b, shorter = a.rank >= b.rank ? b : a;
    for (int k = 0, place = longer.rank - shorter.rank; k < shorter.rank; k++, place++) {
        longer.at[place] = tn_broadcast_dims(longer.at[place], shorter.at[k]);
        if (!longer.at[place]) return false;
    }
    *result = longer;
    return true;
}

tn_dims tn_broadcast_index(tn_dims shape, tn_dims whole, tn_dims index) {
    int skipped = whole.rank - shape.rank;
    index = tn_dims_range(index, skipped, whole.rank);
    for (int k = 0; k < shape.rank; k++) {
        tn_dim dim = shape.at[k];
        if (dim != whole.at[skipped + k])
            index.at[k] = tn_select(tn_equal(dim, tn_like(dim, 1)), tn_like(dim, 0), index.at[k]);
    }
    return index;
}

tn_expr *tn_load_broadcast(tn_value *x, tn_dims whole) {
    return tn_load(x, tn_broadcast_index(x->shape, whole, tn_axes(whole)));
}

tn_expr *tn_load_flat(tn_value *x, tn_dim position) {
    return tn_load(x, tn_unflatten(position, x->shape));
}

tn_expr *tn_load_scalar(tn_value *x) {
    tn_ir *ir = x->ir;
    if (!tn_require(tn_equal(tn_volume(ir, x->shape), tn_size(ir, 1))))
        tn_fail(ir, "an argument has shape %s, where one element is needed",
                tn_shape_text(ir, x->shape));
    tn_dims index = x->shape;
    for (int k = 0; k < index.rank; k++) index.at[k] = tn_size(ir, 0);
    return tn_load(x, index);
}

// ---- Views ----

tn_value *tn_reshape(tn_value *x, tn_dims shape) {
    // Each run of axes that has the same size on both sides is converted by itself, which spares
    // the simplifier most of the divisions.
    tn_ir *ir = x->ir;
    tn_dims axes = tn_axes(shape), index = {0};
    int from = 0, to = 0;
    while (from < x->shape.rank) {
        int from_end = from + 1, to_end = to;
        tn_dim size = x->shape.at[from];
        while (to_end <= shape.rank && tn_span(ir, shape, to, to_end) != size) {
            if (++to_end <= shape.rank || from_end == x->shape.rank) continue;
            size = tn_multiply(size, x->shape.at[from_end++]);
            to_end = to;
        }
        if (from_end == x->shape.rank || to_end > shape.rank) to_end = shape.rank;
        tn_dim offset =
            tn_flatten(ir, tn_dims_range(axes, to, to_end), tn_dims_range(shape, to, to_end));
        index = tn_dims_join(index, tn_unflatten(offset, tn_dims_range(x->shape, from, from_end)));
        from = from_end;
        to = to_end;
    }
    return tn_map(x->type, shape, tn_load(x, index));
}

tn_value *tn_transpose(tn_value *x, const int *order) {
    tn_dims shape = x->shape, index = x->shape;
    for (int k = 0; k < shape.rank; k++) {
        shape.at[k] = x->shape.at[order[k]];
        index.at[order[k]] = tn_axis(k, shape.at[k]);
    }
    return tn_map(x->type, shape, tn_load(x, index));
}

tn_value *tn_move_axis(tn_value *x, int from, int to) {
    tn_dims shape = tn_dims_insert(tn_dims_remove(x->shape, from), to, x->shape.at[from]);
    tn_dims axes = tn_axes(shape);
    return tn_map(x->type, shape,
                  tn_load(x, tn_dims_insert(tn_dims_remove(axes, to), from, axes.at[to])));
}

tn_value *tn_expand(tn_value *x, tn_dims shape) {
    return tn_map(x->type, shape, tn_load_broadcast(x, shape));
}

tn_value *tn_slice(tn_value *x, int axis, tn_dim start, tn_dim length) {
    tn_dims shape = tn_dims_set(x->shape, axis, length), index = tn_axes(shape);
    index.at[axis] = tn_add(index.at[axis], start);
    return tn_map(x->type, shape, tn_load(x, index));
}

// ---- Maps ----

// The element among parts `first` up to `end`, by bisection. Part i begins at starts[i].
static tn_expr *load_part(tn_value *const *parts, const tn_dim *starts, int first, int end,
                          tn_dims index, int axis) {
    if (end - first == 1)
        return tn_load(parts[first],
                       tn_dims_set(index, axis, tn_subtract(index.at[axis], starts[first])));
    int middle = (first + end) / 2;
    return tn_choose(tn_less(index.at[axis], starts[middle]),
                     load_part(parts, starts, first, middle, index, axis),
                     load_part(parts, starts, middle, end, index, axis));
}

// Work on a polynomial grows faster than its length. So if the joined size has more than
// `most_terms`, it is hidden in one atom.
static tn_value *join(tn_value *const *parts, int count, int axis, int most_terms) {
    tn_ir *ir = parts[0]->ir;
    tn_dim *starts = TN_NEW(ir->arena, tn_dim, count + 1);
    starts[0] = tn_size(ir, 0);
    for (int i = 0; i < count; i++) starts[i + 1] = tn_add(starts[i], parts[i]->shape.at[axis]);
    tn_dim length = starts[count];
    if (tn_term_count(length) > most_terms)
        length = tn_make(TN_MAX, TN_INDEX, 2, (tn_dim[]){length, starts[0]});
    tn_dims shape = tn_dims_set(parts[0]->shape, axis, length);
    return tn_map(parts[0]->type, shape, load_part(parts, starts, 0, count, tn_axes(shape), axis));
}

// No kernel reads very many parts, and fewer still if their lengths are so many different symbols.
// They are joined in groups first.
tn_value *tn_concat(tn_value *const *parts, int count, int axis) {
    enum { MOST_PARTS = 64, GROUP = 32, MOST_RAGGED = 16, RAGGED_GROUP = 8, MOST_TERMS = 48 };
    tn_ir *ir = parts[0]->ir;
    tn_table lengths = {.arena = ir->arena};
    for (int i = 0; count > MOST_RAGGED && i < count && lengths.count <= MOST_RAGGED; i++)
        if (!tn_known(parts[i]->shape.at[axis], NULL))
            tn_pointer_set(&lengths, parts[i]->shape.at[axis], parts[i]);
    bool ragged = lengths.count > MOST_RAGGED;
    if (!ragged && count <= MOST_PARTS) return join(parts, count, axis, MOST_TERMS);
    tn_values groups = {0};
    for (int i = 0, group = ragged ? RAGGED_GROUP : GROUP; i < count; i += group)
        TN_PUSH(
            ir->arena, groups,
            join(parts + i, count - i < group ? count - i : group, axis, ragged ? 1 : MOST_TERMS));
    return tn_concat(groups.items, groups.count, axis);
}

tn_value *tn_convert_value(tn_value *x, tn_type type) {
    if (x->type == type) return x;
    return tn_map(type, x->shape, tn_narrow(tn_load(x, tn_axes(x->shape)), type, false));
}

tn_expr *tn_nibble_of(tn_expr *byte, tn_dim place) {
    tn_expr *shift = tn_cast(tn_times(tn_remainder(place, tn_size(place->ir, 2)), 4), TN_UINT8);
    return tn_and(tn_binary(TN_SHIFT_RIGHT, byte, shift), tn_like(byte, 15));
}

tn_type tn_wide_type(tn_type type) {
    return tn_is_float(type) ? tn_compute_type(type) : type;
}

tn_value *tn_reduce_axes(tn_value *x, tn_op combine, uint64_t mask) {
    tn_ir *ir = x->ir;
    tn_dims shape = x->shape, reduced = {0};
    for (int k = 0; k < shape.rank; k++) {
        if (!(mask >> k & 1)) continue;
        reduced = tn_dims_append(reduced, shape.at[k]);
        shape.at[k] = tn_size(ir, 1);
    }
    tn_dim axis = tn_fresh_axis(tn_volume(ir, reduced));
    tn_dims index = tn_axes(shape), inner = tn_unflatten(axis, reduced);
    for (int k = 0, next = 0; k < shape.rank; k++)
        if (mask >> k & 1) index.at[k] = inner.at[next++];
    return tn_map(tn_wide_type(x->type), shape, tn_reduce(combine, axis, tn_load(x, index)));
}

tn_expr *tn_load_padded(tn_value *x, tn_dims index, tn_expr *outside) {
    tn_expr *inside = tn_boolean(x->ir, true);
    for (int k = 0; k < index.rank; k++)
        inside = tn_and(inside, tn_inside(index.at[k], x->shape.at[k]));
    return tn_choose(inside, tn_load(x, index), outside);
}

// Each element works out its own row's peak and total.
static tn_value *short_softmax(tn_value *x, int axis) {
    tn_dims at = tn_axes(x->shape);
    tn_dim along = tn_fresh_axis(x->shape.at[axis]);
    tn_expr *other = tn_load(x, tn_dims_set(at, axis, along));
    tn_expr *peak = tn_reduce(TN_MAX, along, other);
    along = tn_fresh_axis(x->shape.at[axis]);
    other = tn_load(x, tn_dims_set(at, axis, along));
    tn_expr *total = tn_reduce(TN_ADD, along, tn_unary(TN_EXP, tn_subtract(other, peak)));
    return tn_map(x->type, x->shape,
                  tn_divide(tn_unary(TN_EXP, tn_subtract(tn_load(x, at), peak)), total));
}

tn_value *tn_softmax(tn_value *x, uint64_t mask) {
    enum { SHORT = 4, FEW = 32768 };
    tn_dims shape = x->shape;
    // Down an outer axis, the peaks, the powers and the totals would each be a step, and for a
    // small tensor those take longer than the work that is repeated here.
    bool is_small = !x->ir->unoptimized && tn_hint(tn_volume(x->ir, shape)) <= FEW;
    for (int k = 0; k < shape.rank && is_small; k++)
        if (mask == TN_AXIS_BIT(k) && shape.at[k]->low > 1 && shape.at[k]->high <= SHORT &&
            !tn_is(tn_span(x->ir, shape, k + 1, shape.rank), 1))
            return short_softmax(x, k);
    tn_expr *peak = tn_load_broadcast(tn_reduce_axes(x, TN_MAX, mask), shape);
    tn_value *powers = tn_map(tn_wide_type(x->type), shape,
                              tn_unary(TN_EXP, tn_subtract(tn_load_broadcast(x, shape), peak)));
    tn_expr *total = tn_load_broadcast(tn_reduce_axes(powers, TN_ADD, mask), shape);
    return tn_map(x->type, shape, tn_divide(tn_load_broadcast(powers, shape), total));
}

// ---- Other primitives ----

// Whether b is one matrix, however many times it is repeated.
static bool is_one_matrix(tn_value *b) {
    int batch_rank = b->shape.rank - 2;
    return !(tn_load(b, tn_axes(b->shape))->axes & (TN_AXIS_BIT(batch_rank) - 1));
}

tn_value *tn_matmul(tn_value *a, tn_value *b) {
    tn_ir *ir = a->ir;
    int batch_rank = a->shape.rank - 2;
    TN_ASSERT(batch_rank >= 0);
    tn_dim batch = tn_span(ir, a->shape, 0, batch_rank), rows = a->shape.at[batch_rank];
    tn_dim depth = a->shape.at[batch_rank + 1], columns = b->shape.at[b->shape.rank - 1];
    tn_dims shape = tn_dims_set(a->shape, batch_rank + 1, columns);
    if (tn_is(depth, 0) || tn_is(tn_volume(ir, shape), 0))
        return tn_map(a->type, shape, tn_number(ir, a->type, 0));
    if (is_one_matrix(b)) {
        rows = tn_multiply(batch, rows);
        batch = tn_size(ir, 1);
        while (b->shape.rank > 2) {
            tn_dims rest = tn_dims_remove(b->shape, 0);
            b = tn_map(b->type, rest, tn_load(b, tn_dims_insert(tn_axes(rest), 0, tn_size(ir, 0))));
        }
    }
    tn_value *operands[] = {tn_reshape(a, TN_DIMS(batch, rows, depth)),
                            tn_reshape(b, TN_DIMS(batch, depth, columns))};
    tn_node *node = tn_new_node(ir, TN_MATMUL_NODE, 2, operands);
    return tn_reshape(tn_new_output(ir, node, a->type, TN_DIMS(batch, rows, columns)), shape);
}

tn_value *tn_scatter(tn_value *base, tn_dims domain, tn_dims index, tn_expr *update, tn_op combine,
                     tn_expr *active) {
    tn_ir *ir = base->ir;
    tn_dim offset = tn_flatten(ir, index, base->shape);
    tn_node *node = tn_new_node(ir, TN_SCATTER_NODE, 1, &base);
    node->domain = domain;
    node->body = update;
    node->offset = active ? tn_choose(active, offset, tn_size(ir, -1)) : offset;
    node->combine = combine;
    return tn_new_output(ir, node, base->type, base->shape);
}

tn_value *tn_padded_to_multiple(tn_value *x, int axis, int64_t alignment) {
    if (tn_is_multiple(x->shape.at[axis], alignment)) return x;
    tn_dim parts = tn_ceil_quotient(x->shape.at[axis], tn_size(x->ir, alignment));
    tn_dims shape = tn_dims_set(x->shape, axis, tn_times(parts, alignment));
    return tn_map(x->type, shape, tn_load_padded(x, tn_axes(shape), tn_number(x->ir, x->type, 0)));
}

tn_dims tn_with_axis_last(tn_dims shape, int axis, tn_dims *index) {
    tn_dims moved = tn_dims_append(tn_dims_remove(shape, axis), shape.at[axis]),
            at = tn_axes(moved);
    *index = tn_dims_insert(tn_dims_remove(at, at.rank - 1), axis, at.at[at.rank - 1]);
    return moved;
}

bool tn_loads_in_place(const tn_value *map, tn_expr *load) {
    return tn_flatten(map->ir, tn_load_index(load), load->value->shape) ==
           tn_flatten(map->ir, tn_axes(map->shape), map->shape);
}

int64_t tn_expected_elements(const tn_value *value) {
    return tn_hint(tn_volume(value->ir, value->shape));
}
