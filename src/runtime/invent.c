// Made-up inputs. Floats are random. What integers mean is read from the plan, where one that is
// used as an index shows its range, and otherwise from the input's name.
#include <math.h>
#include <string.h>

#include "runtime/context.h"

typedef struct invention {
    tn_context *context;
    const tn_named_shape *shapes;
    int shape_count;
    uint64_t random;
} invention;

static double uniform(invention *v) {
    tn_hash next = tn_hash_integer((tn_hash){0}, (int64_t)v->random++);
    return (double)(next.low >> 11) * 0x1p-53;
}

// ---- Shapes ----

static tn_input_shape *choose_shapes(tn_arena *arena, const invention *v) {
    const tn_context *context = v->context;
    const tn_engine *engine = context->engine;
    const tn_build_options *build = &engine->build;
    TN_VECTOR(tn_named_shape) named = {0};
    for (int i = 0; i < tn_engine_input_count(engine); i++) {
        const tn_binding *input = &context->inputs[i];
        if (input->is_set && input->count > 0)
            TN_PUSH(arena, named,
                    (tn_named_shape){tn_engine_input(engine, i)->name, input->tensors->rank,
                                     input->tensors->shape});
    }
    for (int i = 0; i < v->shape_count; i++) TN_PUSH(arena, named, v->shapes[i]);
    // The build's shapes would contradict any others on the dimensions that they share.
    int from_build = named.count          ? 0
                     : build->shape_count ? build->shape_count
                                          : build->max_shape_count;
    for (int i = 0; i < from_build; i++)
        TN_PUSH(arena, named, (build->shape_count ? build->shapes : build->max_shapes)[i]);
    tn_input_shape *shapes = tn_named_shapes(arena, engine, named.items, named.count);
    if (!shapes)
        tn_raise(TN_INVALID_ARGUMENT,
                 "the model does not give every input's rank, so give their shapes");
    return shapes;
}

// What the compiled network allows for an open dimension that is likely to be `size`.
static int64_t allowed_size(const tn_engine *engine, int input, int axis, int64_t size) {
    const tn_variant *variant = engine->variants;
    const tn_value *value = variant ? variant->inputs[input].value : NULL;
    if (!value || axis >= value->shape.rank) return size;
    tn_dim dim = value->shape.at[axis];
    return dim->op != TN_SYMBOL ? tn_hint(dim)
           : size < dim->low    ? dim->low
           : size > dim->high   ? dim->high
                                : size;
}

static void bind_blank(invention *v, int input, const tn_tensor *chosen, tn_table *sizes) {
    tn_context *context = v->context;
    const tn_port *port = tn_engine_input(context->engine, input);
    int64_t *shape = TN_COPY(sizes->arena, int64_t, chosen->shape, chosen->rank);
    for (int k = 0; k < chosen->rank; k++) {
        if (shape[k] >= 0) continue;
        const int64_t *shared = tn_name_get(sizes, port->axis_names[k]);
        shape[k] = allowed_size(context->engine, input, k,
                                shared                       ? *shared
                                : k == 0 && chosen->rank > 1 ? 1
                                                             : tn_likely_size(port, k));
        if (*port->axis_names[k]) tn_name_set(sizes, port->axis_names[k], &shape[k]);
    }
    tn_check_shape(port, chosen->rank, shape);
    tn_resize_binding(context, &context->inputs[input], 1);
    tn_region *memory = &context->inputs[input].holdings->host;
    size_t bytes = tn_type_bytes(port->type, tn_element_count(chosen->rank, shape));
    tn_reserve(&context->host_heap, NULL, memory, bytes);
    memset(memory->data, 0, bytes);
    tn_bind_input(context, input,
                  &(tn_tensor){port->type, chosen->rank, shape, memory->data, TN_HOST_MEMORY}, 1);
}

// ---- Contents ----

// These walks use no memo, since another thread may be reading the same IR.
static bool loads_any(tn_expr *x, const bool *derived, int *budget) {
    if (!(x->holds & TN_HAS_LOAD) || --*budget < 0) return false;
    if (x->op == TN_LOAD_AT) return derived[x->value->buffer];
    for (int i = 0; i < x->count; i++)
        if (loads_any(x->args[i], derived, budget)) return true;
    return false;
}

static void narrow_limit(tn_expr *x, const bool *derived, const int64_t *symbols, int64_t *limit,
                         int *budget) {
    if (!(x->holds & TN_HAS_CHECK) || --*budget < 0) return;
    if (x->op == TN_CHECKED && tn_is_symbolic(x->args[1]) &&
        !(x->args[1]->holds & TN_HAS_LATE_SYMBOL) && loads_any(x->args[0], derived, budget) &&
        tn_evaluate_size(x->args[1], symbols) < *limit)
        *limit = tn_evaluate_size(x->args[1], symbols);
    for (int i = 0; i < x->count; i++) narrow_limit(x->args[i], derived, symbols, limit, budget);
}

// The least extent that an input's elements index, directly or through copies; else INT64_MAX.
static int64_t index_limit(tn_arena *arena, const tn_instance *instance, const tn_value *input) {
    const tn_program *program = instance->variant->program;
    bool *derived = TN_NEW(arena, bool, program->buffers.count);
    int64_t limit = INT64_MAX;
    derived[input->buffer] = true;
    for (int s = 0; s < program->device_steps.count; s++) {
        const tn_step *step = program->device_steps.items[s];
        int budget = 100000;
        if (step->offset)
            narrow_limit(step->offset, derived, instance->frame.symbols, &limit, &budget);
        if (!step->body) continue;
        narrow_limit(step->body, derived, instance->frame.symbols, &limit, &budget);
        if (tn_is_integer(step->body->type) && loads_any(step->body, derived, &budget))
            derived[step->outputs.items[0]->buffer] = true;
    }
    return limit;
}

// Offsets point into the longest other integer input.
static int64_t offset_limit(const tn_context *context, int input) {
    int64_t limit = 0;
    for (int i = 0; i < tn_engine_input_count(context->engine); i++) {
        const tn_tensor *other = context->inputs[i].tensors;
        if (i != input && context->inputs[i].count == 1 && other->rank &&
            tn_is_integer(other->type) && other->shape[0] > limit)
            limit = other->shape[0];
    }
    return limit;
}

static void fill(tn_arena *arena, invention *v, int input, const tn_table *map_keys) {
    const tn_tensor *tensor = v->context->inputs[input].tensors;
    const char *name = tn_engine_input(v->context->engine, input)->name;
    int64_t count = tn_element_count(tensor->rank, tensor->shape), limit = 2;
    bool ones = strcasestr(name, "mask") || tensor->type == TN_BOOL,
         offsets = strcasestr(name, "offset");
    if (tn_is_integer(tensor->type) && !ones) {
        const tn_instance *instance = tn_find_instance(v->context, NULL, 0);
        const tn_value *value = instance->variant->inputs[input].value;
        limit = offsets ? offset_limit(v->context, input)
                : value ? index_limit(arena, instance, value)
                        : INT64_MAX;
        if (limit == INT64_MAX)
            limit = tn_type_bits(tensor->type) <= 8 ? tn_integer_max(tensor->type) + 1 : 2;
    }
    bool distinct = tn_name_get(map_keys, name);
    for (int64_t i = 0; i < count && tensor->type != TN_STRING; i++) {
        double value =
            distinct ? (double)i
            : ones   ? 1
            : !tn_is_integer(tensor->type)
                ? 2 * uniform(v) - 1
                : floor((double)limit * (offsets ? (double)i / (double)count : uniform(v)));
        tn_write_element(
            tensor->type, tensor->data, i,
            tn_cast_scalar(TN_FLOAT64, (tn_scalar){.real = value}, tensor->type, true));
    }
}

static void invent(tn_arena *arena, void *argument) {
    invention *v = argument;
    tn_context *context = v->context;
    if (v->shape_count < 0 || (v->shape_count && !v->shapes))
        tn_raise(TN_INVALID_ARGUMENT, "the list of shapes is NULL or has a negative length");
    int count = tn_engine_input_count(context->engine);
    const tn_input_shape *shapes = choose_shapes(arena, v);
    bool *invented = TN_NEW(arena, bool, count);
    tn_table sizes = {.arena = arena};
    for (int i = 0; i < count; i++) {
        invented[i] = !context->inputs[i].is_set;
        if (invented[i]) bind_blank(v, i, shapes[i].tensors, &sizes);
    }
    const tn_onnx_maps *maps = &context->engine->network->graph.maps;
    tn_table map_keys = {.arena = arena};
    for (int i = 0; i < maps->count; i++) tn_name_set(&map_keys, maps->items[i].keys, maps);
    int first = context->engine->switch_input; // which picks the plan that the others must suit
    if (first >= 0 && invented[first]) fill(arena, v, first, &map_keys);
    for (int i = 0; i < count; i++)
        if (invented[i]) fill(arena, v, i, &map_keys);
}

static void invent_with_arena(void *argument) {
    tn_check(tn_with_arena(invent, argument));
}

tn_status tn_context_invent_inputs(tn_context *context, const tn_named_shape *shapes,
                                   int shape_count, uint64_t seed) {
    invention v = {context, shapes, shape_count, tn_hash_integer((tn_hash){0}, (int64_t)seed).low};
    return tn_serve(context, invent_with_arena, &v);
}

// ---- Seeing what is bound ----

typedef struct inquiry {
    const tn_context *context;
    const char *name;
    const tn_binding *found;
} inquiry;

static void find_input(void *argument) {
    inquiry *i = argument;
    i->found = &i->context->inputs[tn_find_port(i->context->engine, true, i->name)];
}

tn_status tn_context_input(const tn_context *context, const char *name, const tn_tensor **tensors,
                           int *count) {
    if (!context || !tensors || !count) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    inquiry i = {context, name, NULL};
    tn_status status = tn_protect(find_input, &i);
    if (status != TN_OK) return status;
    *tensors = i.found->tensors;
    *count = i.found->is_set ? i.found->count : TN_ABSENT;
    return TN_OK;
}
