// Sequences and optionals. A sequence stays a list of values while its structure is known, and a
// stack or a cut tensor while its elements are the slices of one. Only otherwise is it a list that
// the run keeps.
#include "ir/region.h"
#include "ops/loop.h"

// The longest list that is made from a tensor or a stack, or that one kernel chooses from.
enum { LONGEST_LIST = 256, LONGEST_CHOICE = 32 };

static const tn_datum *sequence_input(tn_lowering *op, int position) {
    const tn_datum *x = input_datum(op, position);
    if (!tn_is_sequence(x))
        fail(op, "%s needs a sequence for input %d, and '%s' is not one", op->node->type, position,
             op->node->inputs.items[position]);
    return x;
}

static void output_datum(tn_lowering *op, tn_datum x) {
    if (op->output_count) op->outputs[0] = x;
}

static tn_datum as_list(tn_values items, tn_type type) {
    return (tn_datum){.is_list = true, .items = items, .type = type};
}

static tn_type element_type(const tn_datum *x) {
    return x->is_list ? x->type : (x->stack ? x->stack : x->whole ? x->whole : x->value)->type;
}

static bool is_short(tn_dim length) {
    return tn_known(length, NULL) && length->high <= LONGEST_LIST;
}

// A position from -length to `last`, as one from 0.
static tn_dim checked_position(tn_lowering *op, int input_number, tn_dim length, tn_dim last) {
    tn_dim position = last, zero = size(op, 0);
    if (optional_input(op, input_number)) {
        tn_load_scalar(input(op, input_number));
        position = tn_sizes_of(input(op, input_number), NULL)[0];
    }
    tn_expr *inside =
        tn_and(tn_less_equal(tn_times(length, -1), position), tn_less_equal(position, last));
    tn_demand(inside, "%s's position %s is out of range for a sequence of %s", op->node->type,
              tn_dim_text(position), tn_dim_text(length));
    return tn_select(tn_less(position, zero), tn_add(position, length), position);
}

// ---- Making and changing ----

static void lower_sequence_empty(tn_lowering *op) {
    output_datum(op, as_list((tn_values){0}, type_attribute(op, "dtype", TN_FLOAT32)));
}

static void require_type(tn_lowering *op, tn_type held, const tn_value *x) {
    if (x->type != held)
        fail(op, "%s cannot put %s in a sequence of %s", op->node->type, tn_type_name(x->type),
             tn_type_name(held));
}

static void lower_sequence_construct(tn_lowering *op) {
    tn_datum list = as_list((tn_values){0}, input(op, 0)->type);
    for (int i = 0; i < op->input_count; i++) {
        require_type(op, list.type, input(op, i));
        TN_PUSH(op->ir->arena, list.items, input(op, i));
    }
    output_datum(op, list);
}

// Inserts a tensor, or erases one if `added` is NULL.
static tn_datum edited(tn_lowering *op, const tn_datum *x, tn_dim position, tn_value *added) {
    tn_ir *ir = op->ir;
    tn_dim length = tn_sequence_length(ir, x);
    bool known = tn_known(position, NULL) && (x->is_list || (x->stack && is_short(length)));
    tn_datum other = {.is_list = true, .items = {&added, added != NULL, 1}};
    tn_datum form = *x;
    if (!known && tn_describe_elements(ir, &form, &other, NULL))
        return (tn_datum){.value = tn_edit_list(tn_as_run_time_list(ir, x, form.value), form.value,
                                                position, added)};
    tn_values old = tn_as_list(ir, x), items = {0};
    int64_t place = tn_settle(position);
    // Lists share their beginnings: the first to be appended to takes the room after the items.
    if (added && place == old.count && old.count < old.capacity && !old.items[old.count]) {
        TN_PUSH(ir->arena, old, added);
        return as_list(old, added->type);
    }
    for (int i = 0; i <= old.count; i++) {
        if (i == place && added) TN_PUSH(ir->arena, items, added);
        if (i < old.count && (i != place || added)) TN_PUSH(ir->arena, items, old.items[i]);
    }
    return as_list(items, added ? added->type : element_type(x));
}

// Exporters leave SequenceEmpty's type at its default, so an empty list takes any.
static void lower_sequence_insert(tn_lowering *op) {
    const tn_datum *x = sequence_input(op, 0);
    tn_dim length = tn_sequence_length(op->ir, x);
    if (!tn_is(length, 0)) require_type(op, element_type(x), input(op, 1));
    output_datum(op, edited(op, x, checked_position(op, 2, length, length), input(op, 1)));
}

static void lower_sequence_erase(tn_lowering *op) {
    const tn_datum *x = sequence_input(op, 0);
    tn_dim length = tn_sequence_length(op->ir, x);
    output_datum(op, edited(op, x, checked_position(op, 1, length, tn_plus(length, -1)), NULL));
}

// ---- Reading ----

static void lower_sequence_length(tn_lowering *op) {
    output(op, 0,
           tn_map(TN_INT64, (tn_dims){0}, tn_sequence_length(op->ir, sequence_input(op, 0))));
}

// An element of a stack is chosen on the device, with no wait.
static void lower_sequence_at(tn_lowering *op) {
    const tn_datum *x = sequence_input(op, 0);
    tn_expr *index = tn_load_scalar(input(op, 1));
    bool chooses = !tn_known(index, NULL) && x->items.count <= LONGEST_CHOICE;
    tn_value *stack = chooses ? tn_as_stack(x) : x->stack;
    tn_dim length = tn_sequence_length(op->ir, x);
    if (stack)
        output(op, 0, tn_stack_element(stack, tn_index_into(op, stack, 0, index, (tn_dims){0})));
    else
        output(
            op, 0,
            tn_sequence_element(op->ir, x, checked_position(op, 1, length, tn_plus(length, -1))));
}

// ---- From and to tensors ----

// An element with the axis of concatenation first.
static tn_value *joinable(tn_lowering *op, tn_value *x, int axis) {
    return integer_attribute(op, "new_axis", 0) ? tn_stack_of_one(x) : tn_move_axis(x, axis, 0);
}

static int concat_axis(tn_lowering *op, int element_rank) {
    return checked_axis(op, required_attribute(op, "axis", TN_ATTRIBUTE_INT)->integers[0],
                        element_rank + !!integer_attribute(op, "new_axis", 0));
}

static void concat_body(const tn_loop *loop, tn_iteration *iteration) {
    tn_value *x = tn_sequence_element(loop->op->ir, loop->state, iteration->number);
    iteration->pieces[0] = joinable(loop->op, x, concat_axis(loop->op, x->shape.rank));
}

static tn_value *concat_list(tn_lowering *op, tn_values items) {
    int rank = items.items[0]->shape.rank, axis = concat_axis(op, rank);
    tn_value **parts = TN_NEW(op->ir->arena, tn_value *, items.count);
    for (int i = 0; i < items.count; i++) {
        if (items.items[i]->shape.rank != rank)
            fail(op, "ConcatFromSequence cannot join %s with %s", shape_text(items.items[0]),
                 shape_text(items.items[i]));
        parts[i] = tn_move_axis(joinable(op, items.items[i], axis), 0, axis);
        for (int k = 0; k < parts[0]->shape.rank; k++)
            if (k != axis) require_equal(op, parts[0], k, parts[i], k);
    }
    return tn_concat(parts, items.count, axis);
}

static tn_value *concat_stack(tn_lowering *op, tn_value *stack) {
    int axis = concat_axis(op, stack->shape.rank - 1);
    stack = tn_move_axis(stack, 0, axis);
    if (integer_attribute(op, "new_axis", 0)) return stack;
    tn_dim both = tn_span(op->ir, stack->shape, axis, axis + 2);
    return tn_reshape(stack, tn_dims_set(tn_dims_remove(stack->shape, axis), axis, both));
}

// With no elements, the result is empty if their rank is known.
static void lower_concat_from_sequence(tn_lowering *op) {
    const tn_datum *x = sequence_input(op, 0);
    if (x->is_list && !x->items.count) fail(op, "ConcatFromSequence's sequence is empty");
    if (x->is_list || x->stack) {
        output(op, 0, x->stack ? concat_stack(op, x->stack) : concat_list(op, x->items));
        return;
    }
    int axis = concat_axis(op, (x->whole ? x->whole : x->value)->shape.rank);
    if (x->whole && axis == x->axis && !integer_attribute(op, "new_axis", 0)) {
        output(op, 0, x->whole);
        return;
    }
    tn_loop loop = {.op = op,
                    .limit = tn_sequence_length(op->ir, x),
                    .piece_count = 1,
                    .body = concat_body,
                    .state = (void *)x};
    tn_lower_loop(&loop);
    output(op, 0, tn_move_axis(loop.joined[0], 0, axis));
}

static tn_datum split_by_lengths(tn_lowering *op, tn_value *x, int axis) {
    int count;
    const tn_dim *lengths = tn_sizes_of(input(op, 1), &count);
    tn_dim start = size(op, 0);
    tn_datum list = as_list((tn_values){0}, x->type);
    tn_dim *starts = TN_NEW(op->ir->arena, tn_dim, count + 1);
    for (int i = 0; i < count; i++) {
        starts[i] = start;
        start = tn_add(start, checked_shape(op, &lengths[i], 1).at[0]);
    }
    starts[count] = start;
    tn_demand(tn_equal(start, x->shape.at[axis]),
              "SplitToSequence's lengths do not add up to dimension %d of %s", axis, shape_text(x));
    for (int i = 0; i < count; i++)
        TN_PUSH(op->ir->arena, list.items,
                tn_slice(x, axis, starts[i], tn_subtract(starts[i + 1], starts[i])));
    return list;
}

// The kernel that finds the places checks them, so the host need not wait for it.
static tn_datum split_by_data(tn_value *x, int axis, tn_value *lengths) {
    tn_value *totals = tn_running_totals(lengths);
    tn_dim place = tn_axis(0, totals->shape.at[0]), next = tn_plus(place, 1);
    tn_expr *extent = tn_cast(x->shape.at[axis], TN_INT64), *own = element(totals);
    tn_expr *fits =
        tn_choose(tn_less(next, totals->shape.at[0]),
                  tn_less_equal(own, tn_load(totals, TN_DIMS(next))), tn_equal(own, extent));
    own = tn_select(tn_checked_condition(fits), own, extent);
    return tn_cut(x, axis, tn_map(TN_INT64, totals->shape, own));
}

// The last part is shorter if need be. The standard ignores keepdims once there is a length, but
// PyTorch's exporter and ONNX Runtime drop the axis for a length of 1.
static tn_datum split_evenly(tn_lowering *op, tn_value *x, int axis, tn_dim length, bool scalar) {
    tn_dim extent = x->shape.at[axis], count = tn_ceil_quotient(extent, length);
    if (scalar && tn_is(length, 1) && !integer_attribute(op, "keepdims", 1))
        return (tn_datum){.stack = tn_move_axis(x, axis, 0)};
    if (tn_multiply(count, length) == extent) {
        tn_dims shape = tn_dims_insert(tn_dims_set(x->shape, axis, length), axis, count);
        return (tn_datum){.stack = tn_move_axis(tn_reshape(x, shape), axis, 0)};
    }
    tn_dims shape = TN_DIMS(tn_plus(count, 1));
    tn_dim place = tn_min(tn_multiply(tn_axes(shape).at[0], length), extent);
    tn_datum parts = tn_cut(x, axis, tn_map(TN_INT64, shape, place));
    return is_short(count) ? as_list(tn_as_list(op->ir, &parts), x->type) : parts;
}

static void lower_split_to_sequence(tn_lowering *op) {
    tn_value *x = input(op, 0), *split = optional_input(op, 1) ? input_of_rank(op, 1, 0, 1) : NULL;
    int axis = axis_attribute(op, 0, x->shape.rank);
    tn_dim extent = x->shape.at[axis], one = size(op, 1);
    if (!split || !split->shape.rank) {
        tn_dim length = split ? tn_sizes_of(split, NULL)[0] : one;
        tn_demand(tn_less_equal(one, length), "SplitToSequence cannot make parts of %s",
                  tn_dim_text(length));
        output_datum(op, split_evenly(op, x, axis, tn_max(length, one), true));
        return;
    }
    tn_dim count = split->shape.at[0], each = tn_cast(element(split), TN_INDEX);
    bool even = tn_is_symbolic(each) && each->low > 0;
    if (even && !tn_require(tn_equal(tn_multiply(count, each), extent)))
        fail(op, "SplitToSequence's lengths do not add up to dimension %d of %s", axis,
             shape_text(x));
    output_datum(op, even && tn_exact_quotient(extent, each)
                         ? split_evenly(op, x, axis, each, false)
                     : is_short(count) ? split_by_lengths(op, x, axis)
                                       : split_by_data(x, axis, split));
}

// ---- SequenceMap ----

// A loop that appends to each of `count` sequences, which are its outputs.
static void collect(tn_lowering *op, tn_loop loop, const tn_type *types) {
    loop.carried = TN_NEW(op->ir->arena, tn_datum, loop.carried_count);
    for (int i = 0; i < loop.carried_count; i++)
        loop.carried[i] = as_list((tn_values){0}, types[i]);
    tn_lower_loop(&loop);
    for (int i = 0; i < op->output_count && i < loop.carried_count; i++)
        op->outputs[i] = loop.carried[i];
}

static tn_datum with_last(tn_lowering *op, const tn_datum *x, tn_value *added) {
    return edited(op, x, tn_sequence_length(op->ir, x), added);
}

static void map_body(const tn_loop *loop, tn_iteration *iteration) {
    tn_lowering *op = loop->op;
    const tn_onnx_graph *body = loop->state;
    tn_datum *inputs = TN_NEW(op->ir->arena, tn_datum, op->input_count);
    for (int i = 0; i < op->input_count; i++) {
        inputs[i] = *input_datum(op, i);
        if (tn_is_sequence(&inputs[i]))
            inputs[i] =
                (tn_datum){.value = tn_sequence_element(op->ir, &inputs[i], iteration->number)};
    }
    const tn_datum *results = tn_lower_subgraph(op, body, inputs);
    for (int i = 0; i < loop->carried_count; i++) {
        if (!results[i].value || results[i].value->sequence)
            fail(op, "SequenceMap's body must give a tensor for '%s'", body->outputs.items[i].name);
        iteration->next[i] = with_last(op, &iteration->carried[i], results[i].value);
    }
}

static void lower_sequence_map(tn_lowering *op) {
    const tn_onnx_graph *body = required_attribute(op, "body", TN_ATTRIBUTE_GRAPH)->graph;
    if (body->inputs.count != op->input_count || body->outputs.count != op->output_count)
        fail(op, "SequenceMap has %d inputs and %d outputs, but its body takes %d and gives %d",
             op->input_count, op->output_count, body->inputs.count, body->outputs.count);
    tn_dim length = tn_sequence_length(op->ir, sequence_input(op, 0));
    for (int i = 1; i < op->input_count; i++) {
        tn_dim own =
            tn_is_sequence(input_datum(op, i)) ? tn_sequence_length(op->ir, op->inputs[i]) : length;
        tn_demand(tn_equal(own, length), "SequenceMap's sequences have %s and %s elements",
                  tn_dim_text(length), tn_dim_text(own));
    }
    tn_type *types = TN_NEW(op->ir->arena, tn_type, op->output_count);
    for (int i = 0; i < op->output_count; i++) {
        types[i] = body->outputs.items[i].type;
        op->outputs[i] = as_list((tn_values){0}, types[i]);
    }
    tn_loop loop = {.op = op,
                    .limit = length,
                    .carried_count = op->output_count,
                    .body = map_body,
                    .state = (void *)body};
    if (!op->inputs[0]->is_list) collect(op, loop, types);
    for (int i = 0; i < op->inputs[0]->items.count; i++)
        map_body(&loop, &(tn_iteration){
                            .number = size(op, i), .carried = op->outputs, .next = op->outputs});
}

// ---- Optionals ----

static bool has_element(const tn_lowering *op) {
    const tn_datum *x = op->input_count ? op->inputs[0] : NULL;
    return x && (x->value || tn_is_sequence(x));
}

static void lower_optional(tn_lowering *op) {
    output_datum(op, has_element(op) ? *op->inputs[0] : (tn_datum){0});
}

static void lower_optional_has_element(tn_lowering *op) {
    output(op, 0, tn_map(TN_BOOL, (tn_dims){0}, tn_boolean(op->ir, has_element(op))));
}

static void lower_optional_get_element(tn_lowering *op) {
    if (!has_element(op)) fail(op, "OptionalGetElement's input is empty");
    output_datum(op, *op->inputs[0]);
}

const tn_operator tn_sequence_operators[] = {
    {"ConcatFromSequence", lower_concat_from_sequence, 0},
    {"Optional", lower_optional, 0},
    {"OptionalGetElement", lower_optional_get_element, 0},
    {"OptionalHasElement", lower_optional_has_element, 0},
    {"SequenceAt", lower_sequence_at, 0},
    {"SequenceConstruct", lower_sequence_construct, 0},
    {"SequenceEmpty", lower_sequence_empty, 0},
    {"SequenceErase", lower_sequence_erase, 0},
    {"SequenceInsert", lower_sequence_insert, 0},
    {"SequenceLength", lower_sequence_length, 0},
    {"SequenceMap", lower_sequence_map, 0},
    {"SplitToSequence", lower_split_to_sequence, 0},
    {0},
};
