#include "debug/observe.h"

#include <string.h>

#include "debug/nodes.h"
#include "debug/spool.h"
#include "debug/views.h"
#include "runtime/execute.h"

// One making of a stored value.
typedef struct capture {
    tn_spooled elements;
    const int64_t *symbols;
} capture;

// A value that a step of the run writes.
typedef struct stored {
    tn_type storage;
    int depth; // of the loops around its step
    bool wanted;
    tn_table captures; // by those loops' iterations
} stored;

// What one name was lowered to. Both branches of an If may use the name, and a loop's body may have
// been lowered for several iterations.
typedef struct lowered {
    const tn_origin *owner;
    const tn_value *value, *source;
    const stored *from;
    const struct lowered *other;
} lowered;

struct tn_observations {
    tn_arena *arena;
    tn_context *context;
    const tn_walker *walker;
    tn_spool *spool;
    tn_region staging;
    const tn_variant *variant; // that the rest is for
    bool running;
    tn_table stored;       // by value
    tn_table lowered;      // by a scope's place, and then the name
    tn_table float32_work; // likewise, the tensors whose nodes the passes left in float32
    tn_table outputs;      // the model's, as values by name
};

// ---- Before the run ----

static void find_stored(tn_observations *seen, const tn_plan *plan, int depth) {
    for (int s = 0; s < plan->steps.count; s++) {
        const tn_step *step = plan->steps.items[s];
        for (int i = 0; i < TN_COUNT(step->plans) && step->plans[i]; i++)
            find_stored(seen, step->plans[i], depth + (step->primitive == TN_LOOP_NODE));
        for (int i = 0; tn_runs_on_device(step->primitive) && i < step->outputs.count; i++) {
            const tn_value *value = step->outputs.items[i], *original = tn_copied_value(value);
            stored *made = TN_NEW(seen->arena, stored, 1);
            *made = (stored){value->storage, depth, .captures.arena = seen->arena};
            tn_pointer_set(&seen->stored, value, made);
            if (original && !tn_pointer_get(&seen->stored, original))
                tn_pointer_set(&seen->stored, original, made);
        }
    }
}

static bool is_loop(const tn_origin *origin) {
    return tn_node_is(&(tn_onnx_node){.type = origin->type, .domain = ""}, "Loop Scan SequenceMap");
}

// Prints the place of the graphs that a node holds, and returns how many LOOP nodes they are in.
static int print_place(tn_text *text, const tn_origin *owner) {
    if (!owner) return 0;
    int depth = print_place(text, owner->parent);
    tn_print(text, "%s/", owner->name);
    return depth + (is_loop(owner) && !owner->is_inlined);
}

static tn_hash name_key(const char *place, const char *name) {
    return tn_hash_string(tn_hash_string((tn_hash){0}, place), name);
}

static const lowered *find_lowered(const tn_observations *seen, const char *place,
                                   const char *name) {
    tn_hash key = name_key(place, name);
    return tn_table_get(&seen->lowered, &key, sizeof key);
}

static void want(tn_observations *seen, const tn_value *source) {
    ((stored *)tn_pointer_get(&seen->stored, source))->wanted = true;
}

static void prepare(tn_observations *seen, const tn_variant *variant) {
    const tn_ir *ir = variant->program->ir;
    seen->variant = variant;
    seen->stored = seen->lowered = seen->float32_work = (tn_table){.arena = seen->arena};
    find_stored(seen, &variant->program->main, 0);
    for (int i = 0; i < ir->names.count; i++) {
        const tn_named *named = &ir->names.items[i];
        const tn_value *source = tn_stored_source(&seen->stored, named->value);
        const stored *from = source ? tn_pointer_get(&seen->stored, source) : NULL;
        tn_text place = {.arena = seen->arena};
        int depth = print_place(&place, named->origin->parent);
        tn_hash key = name_key(tn_text_string(&place), named->name);
        if (ir->float32_origins[named->origin->id] || ir->scaling_origins[named->origin->id])
            tn_table_set(&seen->float32_work, &key, sizeof key, named);
        // A loop that became an axis has no iterations to go by.
        if (!from || from->depth != depth) continue;
        lowered made = {named->origin->parent, named->value, source, from,
                        tn_table_get(&seen->lowered, &key, sizeof key)};
        tn_table_set(&seen->lowered, &key, sizeof key, TN_COPY(seen->arena, lowered, &made, 1));
        if (named->origin->parent) want(seen, source);
    }
    tn_names needed = tn_names_needed(seen->arena, seen->walker);
    for (int i = 0; i < needed.count; i++)
        for (const lowered *l = find_lowered(seen, "", needed.items[i]); l; l = l->other)
            want(seen, l->source);
}

// ---- The run ----

static void observe_step(void *state, tn_queue *queue, const tn_step *step, const tn_frame *frame) {
    tn_observations *seen = state;
    // A run that decides otherwise than its variant assumed starts again in another.
    const tn_variant *variant = seen->context->instances->variant;
    if (variant != seen->variant) prepare(seen, variant);
    tn_launch_step(queue, step, frame);
    for (int i = 0; i < step->outputs.count; i++) {
        const tn_value *value = step->outputs.items[i];
        stored *made = tn_pointer_get(&seen->stored, value);
        if (!made || !made->wanted) continue;
        tn_tensor tensor = tn_describe_value(seen->arena, value, frame->symbols);
        tn_reserve(&seen->context->host_heap, NULL, &seen->staging, tn_bytes_of(&tensor));
        tensor.data = seen->staging.data;
        tn_copy(queue, tensor.data, TN_HOST_MEMORY, frame->buffers[value->buffer],
                queue->device->memory, tn_bytes_of(&tensor));
        capture taken = {tn_spool_tensor(seen->spool, &tensor),
                         TN_COPY(seen->arena, int64_t, frame->symbols, value->ir->symbols.count)};
        tn_table_set(&made->captures, seen->context->iterations,
                     seen->context->loop_depth * sizeof(int64_t),
                     TN_COPY(seen->arena, capture, &taken, 1));
    }
}

static bool is_sequence(const tn_port *port) {
    return port->kind == TN_SEQUENCE || port->kind == TN_OPTIONAL_SEQUENCE;
}

static void hold_outputs(tn_observations *seen) {
    const tn_engine *engine = seen->context->engine;
    for (int i = 0; i < tn_engine_output_count(engine); i++) {
        const tn_port *port = tn_engine_output(engine, i);
        const tn_tensor *tensors;
        int count;
        tn_check(tn_context_read_output(seen->context, port->name, &tensors, &count));
        tn_held *value = tn_new_held(seen->walker->holder, count > 0 ? tensors->type : port->type,
                                     count, is_sequence(port) || !count || count > 1);
        for (int item = 0; item < count; item++) value->tensors[item] = tensors[item];
        tn_name_set(&seen->outputs, port->name, value);
    }
}

void tn_observe(tn_arena *arena, tn_context *context, tn_walker *walker) {
    tn_observations *seen = walker->observed = TN_NEW(arena, tn_observations, 1);
    *seen = (tn_observations){.arena = arena,
                              .context = context,
                              .walker = walker,
                              .spool = tn_new_spool(arena),
                              .running = true,
                              .outputs.arena = arena};
    context->observer = observe_step;
    context->observer_state = seen;
    tn_status status = tn_protect(tn_run, context);
    context->observer = NULL;
    tn_release(&context->host_heap, &seen->staging);
    tn_check(status);
    if (context->instances->variant != seen->variant) seen->lowered = (tn_table){0};
    seen->running = false;
    hold_outputs(seen);
}

// ---- Afterwards ----

static const capture *capture_in(const lowered *l, const tn_walk_scope *scope) {
    int64_t numbers[TN_MAX_NESTING + 1];
    int level = scope->depth, left = l->from->depth;
    for (const tn_origin *owner = l->owner; owner; owner = owner->parent) {
        if (!is_loop(owner)) continue;
        if (!level || left > TN_MAX_NESTING) return NULL;
        int64_t number = scope->iterations[--level] - owner->iteration;
        if (owner->is_inlined && number) return NULL;
        if (!owner->is_inlined) numbers[--left] = number;
    }
    return tn_table_get(&l->from->captures, numbers, l->from->depth * sizeof *numbers);
}

// The one capture that holds a tensor, or NULL.
static const capture *find_capture(const tn_observations *seen, const tn_walk_scope *scope,
                                   const char *name, const lowered **how) {
    const capture *found = NULL;
    for (const lowered *l = find_lowered(seen, scope->place, name); l; l = l->other) {
        const capture *taken = capture_in(l, scope);
        if (!taken) continue;
        if (found && l->value != (*how)->value) return NULL;
        found = taken;
        *how = l;
    }
    return found;
}

static tn_held *find_output(const tn_observations *seen, const tn_walk_scope *scope,
                            const char *name) {
    return scope->owner ? NULL : tn_name_get(&seen->outputs, name);
}

bool tn_was_observed(const tn_observations *seen, const tn_walk_scope *scope, const char *name) {
    if (!seen || !seen->running) return tn_observed_storage(seen, scope, name);
    const tn_engine *engine = seen->context->engine;
    for (int i = 0; i < tn_engine_output_count(engine); i++)
        if (!strcmp(tn_engine_output(engine, i)->name, name)) return true;
    return find_lowered(seen, "", name);
}

tn_type tn_observed_storage(const tn_observations *seen, const tn_walk_scope *scope,
                            const char *name) {
    const lowered *how = NULL;
    if (seen && find_capture(seen, scope, name, &how)) return how->from->storage;
    const tn_held *output = seen ? find_output(seen, scope, name) : NULL;
    return output ? output->type : TN_UNDEFINED;
}

bool tn_observed_float32_work(const tn_observations *seen, const tn_walk_scope *scope,
                              const char *name) {
    tn_hash key = name_key(scope->place, name);
    return seen && tn_table_get(&seen->float32_work, &key, sizeof key);
}

tn_held *tn_observed_value(const tn_observations *seen, tn_holder *holder,
                           const tn_walk_scope *scope, const char *name) {
    if (!seen) return NULL;
    tn_held *output = find_output(seen, scope, name);
    const lowered *how = NULL;
    const capture *taken = output ? NULL : find_capture(seen, scope, name, &how);
    if (!taken) return tn_retain(output);
    tn_held *value = tn_new_held(holder, how->from->storage, 1, false);
    tn_type declared = value->declared = how->value->type;
    *value->tensors =
        tn_read_through(&value->arena, how->value, how->source,
                        tn_unspool(seen->spool, &taken->elements, &value->arena), taken->symbols);
    value->type = value->tensors->type;
    if (tn_can_widen(declared) && value->type == TN_FLOAT32 && declared != TN_FLOAT64) return value;
    tn_held *converted = tn_hold_as(holder, value, declared);
    tn_drop(value);
    return converted;
}

tn_held **tn_hold_inputs(tn_arena *arena, tn_holder *holder, tn_context *context) {
    tn_held **values = TN_NEW(arena, tn_held *, tn_engine_input_count(context->engine));
    for (int i = 0; i < tn_engine_input_count(context->engine); i++) {
        const tn_port *port = tn_engine_input(context->engine, i);
        const tn_binding *input = &context->inputs[i];
        if (!input->is_set && port->kind < TN_OPTIONAL_TENSOR)
            tn_raise(TN_INVALID_ARGUMENT, "input '%s' is missing", port->name);
        tn_held *value = values[i] = tn_new_held(
            holder, port->type, input->is_set ? input->count : TN_ABSENT, is_sequence(port));
        for (int item = 0; item < value->count; item++) {
            const tn_tensor *given = &input->tensors[item];
            tn_tensor *copy = &value->tensors[item];
            *copy = *given;
            if (given->memory == TN_HOST_MEMORY) continue;
            *copy = tn_new_tensor(&value->arena, given->type, given->rank, given->shape);
            tn_copy(context->queue, copy->data, TN_HOST_MEMORY, given->data, given->memory,
                    tn_bytes_of(given));
        }
    }
    return values;
}

static void destroy_network(void *network) {
    tn_network_destroy(network);
}

tn_walker tn_walker_for(tn_arena *arena, const tn_context *context) {
    tn_network *network = tn_engine_network(context->engine);
    tn_defer(arena, destroy_network, network);
    return (tn_walker){.network = network,
                       .holder = tn_new_holder(arena),
                       .wide = TN_FLOAT32, // as inside a kernel
                       .threads = tn_pool_size(context->engine->device->pool)};
}
