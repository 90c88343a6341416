#include "ops/datum.h"

#include "ir/region.h"
#include "ops/loop.h"

// ---- Sequences ----

tn_dim tn_sequence_length(tn_ir *ir, const tn_datum *x) {
    if (x->whole) return tn_max(tn_plus(x->places->shape.at[0], -1), tn_size(ir, 0));
    if (x->stack) return x->stack->shape.at[0];
    return x->value ? x->value->length : tn_size(ir, x->items.count);
}

tn_value *tn_stack_element(tn_value *stack, tn_dim position) {
    tn_dims shape = tn_dims_remove(stack->shape, 0);
    return tn_map(stack->type, shape, tn_load(stack, tn_dims_insert(tn_axes(shape), 0, position)));
}

tn_value *tn_stack_of_one(tn_value *x) {
    return tn_reshape(x, tn_dims_insert(x->shape, 0, tn_size(x->ir, 1)));
}

tn_value *tn_as_stack(const tn_datum *x) {
    if (!x->is_list || !x->items.count) return x->stack;
    const tn_value *first = x->items.items[0];
    for (int i = 0; i < x->items.count; i++)
        if (!tn_same_dims(x->items.items[i]->shape, first->shape) ||
            first->shape.rank == TN_MAX_RANK)
            return NULL;
    tn_value **parts = TN_NEW(first->ir->arena, tn_value *, x->items.count);
    for (int i = 0; i < x->items.count; i++) parts[i] = tn_stack_of_one(x->items.items[i]);
    return tn_concat(parts, x->items.count, 0);
}

tn_values tn_as_list(tn_ir *ir, const tn_datum *x) {
    if (x->is_list) return x->items;
    tn_values items = {0};
    for (int64_t i = 0, count = tn_settle(tn_sequence_length(ir, x)); i < count; i++)
        TN_PUSH(ir->arena, items, tn_sequence_element(ir, x, tn_size(ir, i)));
    return items;
}

typedef struct description {
    const tn_node *region;
    bool found, differs;
    tn_type type;
    tn_dims shape;
} description;

static void add_element(description *d, tn_type type, tn_dims shape) {
    if (!d->found) *d = (description){d->region, true, false, type, shape};
    d->differs |= d->type != type || d->shape.rank != shape.rank;
    for (int k = 0; k < shape.rank && !d->differs; k++)
        if (d->shape.at[k] != shape.at[k] ||
            (shape.at[k] && d->region && tn_varies_in(d->region, shape.at[k])))
            d->shape.at[k] = NULL;
}

static void add_elements(description *d, const tn_datum *x) {
    if (x->stack) add_element(d, x->stack->type, tn_dims_remove(x->stack->shape, 0));
    if (x->whole) add_element(d, x->whole->type, tn_dims_set(x->whole->shape, x->axis, NULL));
    if (x->value) add_element(d, x->value->type, x->value->shape);
    for (int i = 0; i < x->items.count; i++)
        add_element(d, x->items.items[i]->type, x->items.items[i]->shape);
}

bool tn_describe_elements(tn_ir *ir, tn_datum *form, const tn_datum *other, const tn_node *region) {
    description d = {.region = region};
    add_elements(&d, form);
    add_elements(&d, other);
    // The run's lists go to the caller as they are, and it takes packed types packed.
    if (!d.found || d.differs || tn_type_bits(d.type) < 8) return false;
    *form = (tn_datum){.value = tn_new_value(ir, d.type, d.shape)};
    form->value->sequence = true;
    return true;
}

// The output of a SEQUENCE, IF or LOOP node that is such a list.
static tn_value *new_list_output(tn_ir *ir, tn_node *node, const tn_value *like, tn_dim length) {
    tn_value *list = node ? tn_new_output(ir, node, like->type, like->shape)
                          : tn_new_value(ir, like->type, like->shape);
    list->sequence = true;
    list->length = length;
    return list;
}

static void append_element(const tn_loop *loop, tn_iteration *iteration) {
    tn_value *list = iteration->carried[0].value;
    tn_value *added = tn_sequence_element(list->ir, loop->state, iteration->number);
    iteration->next[0].value = tn_edit_list(list, list, list->length, added);
}

static tn_value *list_of_parts(tn_ir *ir, const tn_datum *x, const tn_value *like) {
    tn_datum list = {.value = tn_as_run_time_list(ir, &(tn_datum){.is_list = true}, like)};
    tn_lower_loop(&(tn_loop){.op = &(tn_lowering){.ir = ir},
                             .limit = tn_sequence_length(ir, x),
                             .carried_count = 1,
                             .carried = &list,
                             .body = append_element,
                             .state = (void *)x,
                             .literal = true});
    return list.value;
}

tn_value *tn_as_run_time_list(tn_ir *ir, const tn_datum *x, const tn_value *like) {
    if (x->value) return x->value;
    if (x->whole) return list_of_parts(ir, x, like);
    tn_node *node = x->stack ? tn_new_node(ir, TN_SEQUENCE_NODE, 1, &x->stack)
                             : tn_new_node(ir, TN_SEQUENCE_NODE, x->items.count, x->items.items);
    node->list_operation = x->stack ? TN_LIST_UNSTACK : TN_LIST_MAKE;
    return new_list_output(ir, node, like, tn_sequence_length(ir, x));
}

tn_value *tn_edit_list(tn_value *list, const tn_value *like, tn_dim position, tn_value *added) {
    tn_ir *ir = list->ir;
    tn_node *node = tn_new_node(ir, TN_SEQUENCE_NODE, 2, (tn_value *[]){list, added});
    node->list_operation = added ? TN_LIST_INSERT : TN_LIST_ERASE;
    TN_PUSH(ir->arena, node->sizes, position);
    tn_dim length = tn_max(tn_plus(list->length, added ? 1 : -1), tn_size(ir, 0));
    return new_list_output(ir, node, like, length);
}

static tn_value *list_element(tn_value *list, tn_dim position) {
    tn_ir *ir = list->ir;
    tn_node *node = tn_new_node(ir, TN_SEQUENCE_NODE, 1, &list);
    node->list_operation = TN_LIST_AT;
    TN_PUSH(ir->arena, node->sizes, position);
    tn_dims shape = list->shape;
    for (int k = 0; k < shape.rank; k++)
        if (!shape.at[k]) shape.at[k] = tn_new_symbol(node, ir, 0, NULL);
    return tn_new_output(ir, node, list->type, shape);
}

// The places may be wrong, if a kernel has just reported that.
static tn_value *cut_element(tn_ir *ir, const tn_datum *x, tn_dim position) {
    tn_dim zero = tn_size(ir, 0), extent = x->whole->shape.at[x->axis];
    const tn_dim *ends = tn_sizes_of(tn_slice(x->places, 0, position, tn_size(ir, 2)), NULL);
    tn_dim start = tn_clamp(ends[0], zero, extent), end = tn_clamp(ends[1], zero, extent);
    return tn_slice(x->whole, x->axis, start, tn_max(tn_subtract(end, start), zero));
}

tn_value *tn_sequence_element(tn_ir *ir, const tn_datum *x, tn_dim position) {
    if (x->stack) return tn_stack_element(x->stack, position);
    if (x->whole) return cut_element(ir, x, position);
    tn_datum form = *x;
    if (!(x->is_list && tn_known(position, NULL)) && tn_describe_elements(ir, &form, x, NULL))
        return list_element(tn_as_run_time_list(ir, x, form.value), position);
    // A position that is out of range has failed its check by the time that it is decided on.
    int64_t place = tn_settle(position);
    TN_ASSERT(place >= 0 && place < x->items.count);
    return x->items.items[place];
}

tn_datum tn_as_output(tn_ir *ir, const tn_datum *x) {
    enum { FEW = 16 };
    const tn_value *source = x->stack ? x->stack : x->whole;
    if (!source) return *x;
    tn_dim length = tn_sequence_length(ir, x);
    tn_datum form = *x;
    if ((tn_known(length, NULL) && length->high <= FEW) ||
        !tn_describe_elements(ir, &form, x, NULL))
        return (tn_datum){.is_list = true, .items = tn_as_list(ir, x), .type = source->type};
    return (tn_datum){.value = tn_as_run_time_list(ir, x, form.value)};
}

// ---- Through regions ----

static bool are_alike(const tn_value *a, const tn_value *b) {
    if (!a || !b) return a == b;
    return !a->sequence && !b->sequence && a->type == b->type && a->shape.rank == b->shape.rank;
}

tn_widening tn_widen(tn_ir *ir, tn_datum *form, const tn_datum *other, const tn_node *region) {
    bool alike = are_alike(form->value, other->value) && are_alike(form->stack, other->stack) &&
                 are_alike(form->whole, other->whole) && form->axis == other->axis &&
                 form->is_list == other->is_list && form->items.count == other->items.count;
    for (int i = 0; alike && i < form->items.count; i++)
        alike = are_alike(form->items.items[i], other->items.items[i]);
    if (alike) return TN_UNCHANGED;
    const tn_value *before = form->value;
    if (!tn_is_sequence(form) || !tn_is_sequence(other) ||
        !tn_describe_elements(ir, form, other, region))
        return TN_INCOMPATIBLE;
    return before && tn_same_dims(before->shape, form->value->shape) ? TN_UNCHANGED : TN_WIDENED;
}

void tn_take_apart(tn_ir *ir, const tn_datum *form, const tn_datum *x, tn_values *parts) {
    if (form->value && form->value->sequence) {
        TN_PUSH(ir->arena, *parts, tn_as_run_time_list(ir, x, form->value));
        return;
    }
    tn_value *own[] = {x->value, x->stack, x->whole, x->places};
    for (int i = 0; i < TN_COUNT(own); i++)
        if (own[i]) TN_PUSH(ir->arena, *parts, own[i]);
    for (int i = 0; i < form->items.count; i++) TN_PUSH(ir->arena, *parts, x->items.items[i]);
}

tn_datum tn_put_together(tn_ir *ir, const tn_datum *form, tn_value *const **parts) {
    tn_datum x = {.is_list = form->is_list, .type = form->type, .axis = form->axis};
    if (form->value) x.value = *(*parts)++;
    if (form->stack) x.stack = *(*parts)++;
    if (form->whole) x.whole = *(*parts)++;
    if (form->places) x.places = *(*parts)++;
    for (int i = 0; i < form->items.count; i++) TN_PUSH(ir->arena, x.items, *(*parts)++);
    return x;
}

tn_value *tn_new_part(tn_node *node, const tn_value *like, tn_dims sizes) {
    tn_ir *ir = like->ir;
    if (like->sequence) return new_list_output(ir, node, like, sizes.at[0]);
    tn_value *part =
        node ? tn_new_output(ir, node, like->type, sizes) : tn_new_value(ir, like->type, sizes);
    // A parameter lies as an output does, which is how each region takes its operands.
    if (tn_type_bits(like->type) < 8)
        part->storage = tn_is_float(like->type) ? TN_FLOAT16 : tn_compute_type(like->type);
    return part;
}
