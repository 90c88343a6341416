// Making maps and loading from values. Two things happen here and need no pass: a small map whose
// inputs are known is worked out element by element, which folds constants and tracks shapes; and a
// load looks through views, so that no chain of them ever forms.
#include "ir/internal.h"

enum { SMALL = 64 }; // the most elements that are tracked one by one

// A chain of views or of tracked elements is one expression, until that is this deep. Then a kernel
// computes the value, and the chain starts afresh.
enum { TALLEST_VIEW = 32, DEEPEST_ELEMENT = TN_MAX_FORMULA_DEPTH / 4 };

static bool is_foldable(tn_type type) {
    return tn_has_range(type) || tn_is_float(type);
}

// The number of elements if it is known and small; else -1.
static int small_count(tn_ir *ir, tn_dims shape) {
    for (int k = 0; k < shape.rank; k++)
        if (!tn_known(shape.at[k], NULL)) return -1;
    int64_t count = tn_volume(ir, shape)->constant.integer;
    return count <= SMALL ? (int)count : -1;
}

// ---- Loads ----

bool tn_ends_a_chain(tn_expr *body) {
    if (body->op == TN_LOAD) return body->height > TALLEST_VIEW;
    return !(body->holds & TN_HAS_LOAD) && body->formula_depth > DEEPEST_ELEMENT;
}

static bool is_cheap_to_repeat(tn_expr *body) {
    if (tn_ends_a_chain(body)) return false;
    if (!(body->holds & (TN_HAS_LOAD | TN_HAS_REDUCE))) return tn_cost(body) <= 4;
    if (body->op != TN_LOAD) return false;
    for (int k = 0; k < body->count; k++)
        if (body->args[k]->holds & (TN_HAS_LOAD | TN_HAS_CHECK)) return false;
    return true;
}

bool tn_is_transparent(const tn_value *value) {
    return tn_is_map(value) && !value->pinned &&
           (value->elements || is_cheap_to_repeat(value->producer->body));
}

tn_expr *tn_inline(tn_value *value, tn_dims index) {
    return tn_substitute(value->producer->body, index);
}

// The one element that all of a small constant's are, or NULL.
static tn_expr *uniform_element(const tn_value *value) {
    int count = small_count(value->ir, value->shape);
    if (count <= 0) return NULL;
    tn_scalar first = tn_read_element(value->type, value->data, 0);
    for (int i = 1; i < count; i++)
        if (tn_read_element(value->type, value->data, i).raw[0] != first.raw[0]) return NULL;
    return tn_constant(value->ir, value->type, first);
}

// The element of a small constant whose integers go in even steps, as a folded Range's do; or NULL.
static tn_expr *stepped_element(const tn_value *value, tn_dims index) {
    const int64_t limit = 1 << 20;
    int count = small_count(value->ir, value->shape);
    if (count < 2 || !tn_is_integer(value->type) || value->low < -limit || value->high > limit)
        return NULL;
    int64_t first = tn_read_element(value->type, value->data, 0).integer;
    int64_t step = tn_read_element(value->type, value->data, 1).integer - first;
    for (int i = 2; i < count; i++)
        if (tn_read_element(value->type, value->data, i).integer != first + i * step) return NULL;
    tn_dim position = tn_flatten(value->ir, index, value->shape);
    return tn_cast(tn_plus(tn_times(position, step), first), value->type);
}

static tn_expr *known_element(tn_value *value, tn_dims index) {
    if (!(value->constant || value->elements) || !is_foldable(value->type)) return NULL;
    int64_t position = 0, at;
    for (int k = 0; k < index.rank; k++) {
        if (!tn_known(index.at[k], &at)) {
            if (!value->constant) return NULL;
            tn_expr *uniform = uniform_element(value);
            return uniform ? uniform : stepped_element(value, index);
        }
        int64_t extent = value->shape.at[k]->constant.integer;
        // Out of range, the load is on the side of a choice that is never taken.
        if (at < 0 || at >= extent) return tn_number(value->ir, value->type, 0);
        position = position * extent + at;
    }
    if (value->elements) return value->elements[position];
    return tn_constant(value->ir, value->type, tn_read_element(value->type, value->data, position));
}

tn_expr *tn_load(tn_value *value, tn_dims index) {
    tn_ir *ir = value->ir;
    TN_ASSERT(index.rank == value->shape.rank && !value->sequence);
    bool checks = false;
    for (int k = 0; k < index.rank; k++) {
        TN_ASSERT(index.at[k]->type == TN_INDEX);
        if (tn_is(value->shape.at[k], 0)) return tn_number(ir, value->type, 0);
        if (index.at[k]->holds & TN_HAS_CHECK)
            checks = true;
        else if (tn_is(value->shape.at[k], 1))
            index.at[k] = tn_size(ir, 0);
        else if (index.at[k]->op == TN_SUM)
            index.at[k] = tn_join_digits(index.at[k]);
    }
    tn_expr *element = known_element(value, index);
    if (!element && tn_is_transparent(value)) element = tn_inline(value, index);
    // An index that is out of range is an error even where every element is the same.
    if (element && (!checks || element->holds & TN_HAS_CHECK)) return element;
    return tn_intern(ir, (struct tn_expr){.op = TN_LOAD,
                                          .type = tn_compute_type(value->type),
                                          .count = index.rank,
                                          .args = index.at,
                                          .value = value});
}

tn_expr *tn_load_at(tn_value *value, tn_dim offset) {
    return tn_intern(value->ir, (struct tn_expr){.op = TN_LOAD_AT,
                                                 .type = tn_compute_type(value->type),
                                                 .count = 1,
                                                 .args = &offset,
                                                 .value = value});
}

tn_value *tn_dense_source(const tn_value *x) {
    if (!tn_is_map(x) || x->producer->body->op != TN_LOAD) return NULL;
    tn_ir *ir = x->ir;
    tn_expr *load = x->producer->body;
    bool same = tn_volume(ir, load->value->shape) == tn_volume(ir, x->shape) &&
                tn_flatten(ir, tn_load_index(load), load->value->shape) ==
                    tn_flatten(ir, tn_axes(x->shape), x->shape);
    return same ? load->value : NULL;
}

// Of x as [B, rows, columns], which is `shape`. `index` is x's own for each place in that.
static bool find_view(tn_value *x, tn_dims shape, tn_dims index, tn_view *view) {
    tn_dims at = tn_axes(shape);
    // A load would fold away from a stored value whose elements are all the same.
    tn_expr *load = x->constant || x->pinned ? NULL : tn_load(x, index);
    if (load && load->op != TN_LOAD) return false;
    view->value = load ? load->value : x;
    view->offset = tn_flatten(x->ir, load ? tn_load_index(load) : index, view->value->shape);
    for (int k = 0; k < 2; k++) {
        view->strides[k] = tn_stride(view->offset, at.at[k + 1]);
        if (!view->strides[k] || !tn_is_symbolic(view->strides[k])) return false;
        view->offset = tn_subtract(view->offset, tn_multiply(view->strides[k], at.at[k + 1]));
    }
    // Any stride serves an extent of 1, so it gets the one that a dense matrix would have.
    tn_dim one = tn_size(x->ir, 1);
    if (shape.at[2] == one) view->strides[1] = view->strides[0] == one ? shape.at[1] : one;
    if (shape.at[1] == one) view->strides[0] = view->strides[1] == one ? shape.at[2] : one;
    return true;
}

bool tn_find_view(tn_value *x, tn_view *view) {
    return find_view(x, x->shape, tn_axes(x->shape), view);
}

bool tn_find_pixels(tn_value *x, tn_view *view) {
    tn_dim one = tn_size(x->ir, 1), channels = x->shape.at[3];
    if (!tn_is_transparent(x) || tn_dense_source(x)) {
        *view = (tn_view){x, tn_size(x->ir, 0), {channels, one}};
        return true;
    }
    tn_dims image = TN_DIMS(x->shape.at[0], x->shape.at[1], x->shape.at[2]);
    tn_dims shape = TN_DIMS(one, tn_volume(x->ir, image), channels), at = tn_axes(shape);
    tn_dims pixel = tn_unflatten(at.at[1], image);
    return find_view(x, shape, TN_DIMS(pixel.at[0], pixel.at[1], pixel.at[2], at.at[2]), view);
}

// ---- Maps ----

static tn_value *new_map(tn_type type, tn_dims shape, tn_expr *body) {
    tn_node *node = tn_new_node(body->ir, TN_MAP_NODE, 0, NULL);
    node->body = body;
    tn_value *value = tn_new_output(body->ir, node, type, shape);
    if (tn_fits(body, type)) {
        value->low = body->low;
        value->high = body->high;
    }
    return value;
}

static tn_value *shared_map(tn_type type, tn_dims shape, tn_expr *body) {
    tn_ir *ir = body->ir;
    int key[TN_MAX_RANK + 3] = {(int)type, body->id, shape.rank};
    for (int k = 0; k < shape.rank; k++) key[k + 3] = shape.at[k]->id;
    tn_value *value = tn_table_get(&ir->maps, key, sizeof key);
    bool usable = value && value->producer->block && tn_in_scope(ir, value->producer->block);
    if (usable && !value->pinned && value->producer->body == body) return value;
    value = new_map(type, shape, body);
    tn_table_set(&ir->maps, key, sizeof key, value);
    return value;
}

static tn_expr *table_lookup(tn_dim position, tn_expr *const *elements, int first, int end) {
    if (end - first == 1) return elements[first];
    int middle = (first + end) / 2;
    return tn_select(tn_less(position, tn_size(position->ir, middle)),
                     table_lookup(position, elements, first, middle),
                     table_lookup(position, elements, middle, end));
}

tn_value *tn_from_elements(tn_ir *ir, tn_type type, tn_dims shape, tn_expr *const *elements) {
    int64_t sizes[TN_MAX_RANK];
    for (int k = 0; k < shape.rank; k++) TN_ASSERT(tn_known(shape.at[k], &sizes[k]));
    int count = (int)tn_element_count(shape.rank, sizes);
    tn_expr **rounded = TN_NEW(ir->arena, tn_expr *, count);
    bool constant = true, symbolic = true;
    for (int i = 0; i < count; i++) {
        rounded[i] = tn_narrow(elements[i], type, false);
        constant &= rounded[i]->op == TN_CONSTANT;
        symbolic &= tn_is_symbolic(rounded[i]);
    }
    if (constant) {
        void *data = tn_allocate(ir->arena, tn_type_bytes(type, count), 1);
        for (int i = 0; i < count; i++) tn_write_element(type, data, i, rounded[i]->constant);
        return tn_new_constant(ir, type, shape.rank, sizes, data, false);
    }
    tn_dim position = tn_flatten(ir, tn_axes(shape), shape);
    tn_value *value = shared_map(type, shape, table_lookup(position, rounded, 0, count));
    if (symbolic) value->elements = rounded;
    return value;
}

static tn_expr *unroll_reduce(void *state, tn_expr *x) {
    int *budget = state;
    int64_t extent;
    if (x->op != TN_REDUCE || !tn_known(x->args[0]->args[0], &extent) || extent > SMALL ||
        (*budget -= (int)extent) < 0)
        return x;
    tn_expr *total = tn_replace_axis(x->args[1], x->args[0], tn_size(x->ir, 0));
    for (int64_t i = 1; i < extent; i++)
        total = tn_binary((tn_op)x->detail, total,
                          tn_replace_axis(x->args[1], x->args[0], tn_size(x->ir, i)));
    return total;
}

// The map as its elements, if it is small and they all follow from symbols. Else NULL.
static tn_value *work_out(tn_type type, tn_dims shape, tn_expr *body) {
    tn_ir *ir = body->ir;
    int count = small_count(ir, shape);
    if (count < 0 || !is_foldable(type)) return NULL;
    tn_expr *elements[SMALL];
    for (int i = 0; i < count; i++) {
        int budget = 4 * SMALL;
        tn_expr *element = tn_substitute(body, tn_unflatten(tn_size(ir, i), shape));
        elements[i] = tn_rewrite(element, TN_HAS_REDUCE, unroll_reduce, &budget);
        if (!tn_is_symbolic(elements[i]) || tn_ends_a_chain(elements[i])) return NULL;
    }
    return tn_from_elements(ir, type, shape, elements);
}

// The shape without the axes that the body ignores, so that a broadcast is never stored.
static tn_dims needed_shape(tn_dims shape, tn_expr *body) {
    for (int k = 0; k < shape.rank; k++)
        if (!(body->axes & TN_AXIS_BIT(k)) && shape.at[k]->low > 0)
            shape.at[k] = tn_size(body->ir, 1);
    return shape;
}

tn_value *tn_map(tn_type type, tn_dims shape, tn_expr *body) {
    if (body->type == TN_INDEX) body = tn_cast(body, type);
    if (body->type != tn_compute_type(type))
        tn_fail(body->ir, "a value of type %s stands where %s is needed", tn_type_name(body->type),
                tn_type_name(type));
    TN_ASSERT(!(body->axes >> shape.rank));
    if (body->op == TN_LOAD && body->value->type == type &&
        tn_same_dims(body->value->shape, shape) &&
        tn_same_dims(tn_load_index(body), tn_axes(shape)))
        return body->value;
    tn_value *value = work_out(type, shape, body);
    if (value) return value;
    tn_dims needed = needed_shape(shape, body);
    if (!tn_same_dims(needed, shape) && !is_cheap_to_repeat(body))
        body = tn_load(tn_map(type, needed, body), tn_axes(needed));
    return shared_map(type, shape, body);
}

tn_value *tn_pinned_copy(tn_value *x, tn_type storage) {
    tn_value *copy = new_map(x->type, x->shape, tn_load(x, tn_axes(x->shape)));
    copy->pinned = true;
    copy->storage = storage;
    copy->name = x->name;
    return copy;
}
