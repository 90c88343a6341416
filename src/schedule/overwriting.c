// A caller may give one buffer for an input and for an output, as for a decoder's cache. This finds
// when the output can be written straight there, and what of that writing can then be left out.
#include "ir/tensor.h"
#include "schedule/steps.h"

static tn_buffer *buffer_of(const tn_program *program, const tn_value *value) {
    return &program->buffers.items[value->buffer];
}

static int count_loads(tn_expr *x, int buffer) {
    tn_exprs loads = tn_loads(x);
    int count = 0;
    for (int i = 0; i < loads.count; i++) count += loads.items[i]->value->buffer == buffer;
    return count;
}

static bool reads(const tn_step *step, int buffer) {
    for (int i = 0; i < step->reads.count; i++)
        if (step->reads.items[i]->buffer == buffer) return true;
    return false;
}

// ---- What an output may lie on ----

static bool is_at_own_place(const tn_expr *load, const tn_value *output) {
    tn_dims at = tn_axes(output->shape);
    for (int k = 0; k < at.rank && load->count == at.rank; k++)
        if (load->args[k] != at.at[k]) return false;
    return load->count == at.rank;
}

// Whether a byproduct loads from a buffer only what the body does.
static bool loads_no_more(const tn_step *step, int buffer) {
    if (!step->byproduct) return true;
    tn_exprs own = tn_loads(step->body), more = tn_loads(step->byproduct);
    int shared = 0;
    for (int i = 0; i < own.count; i++)
        for (int k = 0; k < more.count; k++)
            shared += own.items[i] == more.items[k] && own.items[i]->value->buffer == buffer;
    return shared == count_loads(step->byproduct, buffer);
}

// The inputs of which a step reads only the element that it is about to write.
static tn_values own_place_inputs(const tn_program *program, const tn_step *step) {
    const tn_value *output = step->outputs.items[0];
    tn_values found = {0};
    if (step->primitive == TN_SCATTER_NODE && !step->loads_base)
        TN_PUSH(program->ir->arena, found, step->inputs.items[0]);
    if (!step->indexed_body || step->body->holds & TN_HAS_REDUCE) return found;
    tn_exprs loads = tn_loads(step->indexed_body);
    for (int i = 0; i < loads.count; i++) {
        tn_value *input = loads.items[i]->value;
        if (input->buffer >= 0 && buffer_of(program, input)->home == TN_HOME_OUTSIDE &&
            tn_type_bits(input->storage) == tn_type_bits(output->storage) &&
            is_at_own_place(loads.items[i], output) &&
            count_loads(step->indexed_body, input->buffer) == 1 &&
            loads_no_more(step, input->buffer))
            TN_PUSH(program->ir->arena, found, input);
    }
    return found;
}

// `member` is the step itself, unless that is a bundle.
static void find_underlays(tn_program *program, const tn_step *step, const tn_step *member) {
    tn_buffer *output = buffer_of(program, member->outputs.items[0]);
    if (output->home != TN_HOME_OUTPUT) return;
    tn_values inputs = own_place_inputs(program, member);
    for (int i = 0; i < inputs.count; i++) {
        bool alone = buffer_of(program, inputs.items[i])->last_place == output->first_place;
        for (int m = 0; m < step->members.count; m++)
            alone &= step->members.items[m] == member ||
                     !reads(step->members.items[m], inputs.items[i]->buffer);
        if (alone)
            TN_PUSH(program->ir->arena, output->underlays,
                    (tn_underlay){inputs.items[i], member->outputs.items[0]});
    }
}

// A region or a list may hand an input on, and a decision may start the run again.
static void find_places(tn_program *program) {
    const tn_steps *steps = &program->main.steps;
    int decided = -1;
    for (int s = 0; s < steps->count; s++)
        if (steps->items[s]->primitive == TN_DECIDE_NODE) decided = s;
    for (int i = 0; i < program->buffers.count; i++) program->buffers.items[i].last_place = decided;
    for (int s = 0; s < steps->count; s++) {
        const tn_step *step = steps->items[s];
        int until = step->plans[0] || step->primitive == TN_SEQUENCE_NODE ? steps->count : s;
        for (int i = 0; i < step->reads.count; i++) {
            int *last = &buffer_of(program, step->reads.items[i])->last_place;
            if (until > *last) *last = until;
        }
        for (int i = 0; i < step->outputs.count; i++)
            buffer_of(program, step->outputs.items[i])->first_place = s;
    }
}

// ---- Writing only a cache's new rows ----

// Narrows the rows from `*start` to before `*end` to those that meet a condition on `row`. False if
// it is no range.
static bool bound_rows(tn_expr *condition, tn_dim row, tn_dim *start, tn_dim *end) {
    if (condition->op == TN_AND)
        return bound_rows(condition->args[0], row, start, end) &&
               bound_rows(condition->args[1], row, start, end);
    bool is_equality = condition->op == TN_EQUAL;
    if ((condition->op != TN_LESS && condition->op != TN_LESS_EQUAL && !is_equality) ||
        condition->args[0]->type != TN_INDEX)
        return false;
    tn_dim slack = tn_subtract(condition->args[1], condition->args[0]);
    slack = tn_plus(slack, -(condition->op == TN_LESS)); // which must not be negative
    tn_dim stride = tn_stride(slack, row);
    if (!stride || !(tn_is(stride, 1) || tn_is(stride, -1))) return false;
    tn_dim edge = tn_subtract(row, tn_multiply(slack, stride));
    bool starts = is_equality || tn_is(stride, 1), ends = is_equality || tn_is(stride, -1);
    if ((starts && *start) || (ends && *end) || edge->axes >> row->detail) return false;
    if (starts) *start = edge;
    if (ends) *end = tn_plus(edge, 1);
    return true;
}

static bool keeps_or_clears(tn_expr *x, const tn_value *cache) {
    if (x->op != TN_CHOOSE) return tn_is(x, 0) || (x->op == TN_LOAD && x->value == cache);
    return keeps_or_clears(x->args[1], cache) && keeps_or_clears(x->args[2], cache);
}

// A SCATTER step for a map that chooses between new rows and those of a cache; or NULL.
static tn_step *new_rows_of(const tn_program *program, const tn_step *map) {
    tn_value *output = map->outputs.items[0], *cache = NULL;
    const tn_buffer *buffer = buffer_of(program, output);
    tn_expr *body = map->indexed_body;
    if (!body || body->op != TN_CHOOSE || map->byproduct) return NULL;
    for (int i = 0; i < buffer->underlays.count; i++) {
        tn_value *input = buffer->underlays.items[i].input;
        if (input->is_cache && count_loads(body->args[2], input->buffer) &&
            keeps_or_clears(body->args[2], input))
            cache = input;
    }
    int axis = tn_axis_depth(body->args[0]) - 1;
    tn_dims at = tn_axes(output->shape);
    tn_dim start = NULL, end = NULL;
    if (!cache || axis < 0 || !bound_rows(body->args[0], at.at[axis], &start, &end) || !end)
        return NULL;
    if (!start) start = tn_like(end, 0);
    if (!tn_is_symbolic(tn_subtract(end, start))) return NULL;

    tn_ir *ir = program->ir;
    tn_dims shape = output->shape, domain = tn_dims_set(shape, axis, tn_subtract(end, start));
    tn_dims index = tn_axes(domain);
    index.at[axis] = tn_add(start, index.at[axis]);
    int rank = shape.rank, inner = axis + 1;
    tn_dim row =
        tn_select(tn_inside(index.at[axis], shape.at[axis]),
                  tn_flatten(ir, tn_dims_range(index, 0, inner), tn_dims_range(shape, 0, inner)),
                  tn_size(ir, -1));
    tn_dim offset = tn_add(
        tn_multiply(row, tn_span(ir, shape, inner, rank)),
        tn_flatten(ir, tn_dims_range(index, inner, rank), tn_dims_range(shape, inner, rank)));

    tn_node *node = TN_NEW(ir->arena, tn_node, 1);
    *node =
        (tn_node){TN_SCATTER_NODE, map->node->origin, .outputs = map->outputs, .combine = TN_GIVEN};
    TN_PUSH(ir->arena, node->inputs, cache);
    tn_step *step = TN_COPY(ir->arena, tn_step, map, 1);
    step->primitive = TN_SCATTER_NODE;
    step->node = node;
    step->inputs = node->inputs;
    tn_set_domain(step, domain, tn_flatten_loads(tn_substitute(body->args[1], index)),
                  tn_flatten_loads(offset));
    return step;
}

static tn_step *shortcut_of(const tn_program *program, const tn_step *step) {
    if (!step->members.count) return new_rows_of(program, step);
    tn_arena *arena = program->ir->arena;
    tn_step *bundle = TN_COPY(arena, tn_step, step, 1);
    bundle->members.items =
        TN_COPY(arena, const tn_step *, step->members.items, step->members.count);
    bool differs = false;
    for (int m = 0; m < step->members.count; m++) {
        const tn_step *rows = new_rows_of(program, step->members.items[m]);
        if (rows) bundle->members.items[m] = rows;
        differs |= rows != NULL;
    }
    return differs ? bundle : NULL;
}

void tn_plan_overwriting(tn_program *program) {
    find_places(program);
    for (int s = 0; s < program->main.steps.count; s++) {
        tn_step *step = program->main.steps.items[s];
        if (step->primitive != TN_MAP_NODE && step->primitive != TN_SCATTER_NODE) continue;
        if (!step->members.count) find_underlays(program, step, step);
        for (int m = 0; m < step->members.count; m++)
            find_underlays(program, step, step->members.items[m]);
        step->shortcut = shortcut_of(program, step);
        if (!step->shortcut) continue;
        step->shortcut->is_shortcut = true;
        TN_PUSH(program->ir->arena, program->device_steps, step->shortcut);
    }
}
