// One run: the inputs go where kernels can read them, the plan is launched or replayed, and the
// outputs go where the caller wants them.
#include "runtime/execute.h"

// Kernels on a device use 16-byte vectors. Those on the host need no alignment.
static bool can_use(const tn_device *device, const void *data, tn_memory memory) {
    return data && memory == device->memory &&
           (memory == TN_HOST_MEMORY || (uintptr_t)data % 16 == 0);
}

static size_t bytes_of(const tn_tensor *tensor) {
    return tn_type_bytes(tensor->type, tn_element_count(tensor->rank, tensor->shape));
}

static bool is_read(const tn_program *program, const tn_value *input) {
    const tn_buffer *buffer = &program->buffers.items[input->buffer];
    return buffer->home != TN_HOME_OUTSIDE || buffer->last_place >= 0;
}

// ---- Room. A sealed engine's context takes at once the most that any variant needs. ----

static size_t room_for(const tn_value *value, size_t least) {
    double most = tn_type_bits(value->storage) / 8.0;
    for (int k = 0; k < value->shape.rank; k++) most *= (double)value->shape.at[k]->high;
    // A size that depends on data may have a bound that no run comes near.
    bool is_modest = most <= (double)(1 << 30);
    return is_modest && most > (double)least ? (size_t)most : least;
}

static const tn_variant *variants_to_suit(const tn_context *context, tn_region region) {
    return !region.data && context->engine->build.sealed ? context->engine->variants : NULL;
}

static void reserve_input(tn_context *context, tn_region *region, size_t size, int place) {
    for (const tn_variant *v = variants_to_suit(context, *region); v; v = v->next) {
        const tn_values *inputs = &v->program->ir->main->parameters;
        if (place < inputs->count && is_read(v->program, inputs->items[place]))
            size = room_for(inputs->items[place], size);
    }
    tn_reserve(&context->heap, context->queue, region, size);
}

static void reserve_output(tn_context *context, tn_region *region, size_t size, int output,
                           int item) {
    for (const tn_variant *v = variants_to_suit(context, *region); v; v = v->next)
        if (v->outputs && item < v->outputs[output].count)
            size = room_for(v->outputs[output].results[item].value, size);
    tn_reserve(&context->heap, context->queue, region, size);
}

// ---- Inputs ----

static void place_inputs(tn_execution *e) {
    tn_context *context = e->context;
    const tn_device *device = context->engine->device;
    tn_value *const *value = e->program->ir->main->parameters.items;
    context->read_regions.count = 0;
    for (int i = 0; i < tn_engine_input_count(context->engine); i++) {
        for (int item = 0; item < context->shapes[i].count; item++, value++) {
            const tn_tensor *tensor = &context->inputs[i].tensors[item];
            void *data = tensor->data;
            size_t bytes = is_read(e->program, *value) ? bytes_of(tensor) : 0;
            if (!can_use(device, data, tensor->memory)) {
                tn_region *staged = &context->inputs[i].holdings[item].device;
                reserve_input(context, staged, bytes, context->read_regions.count);
                if (!context->resident)
                    tn_copy(context->queue, staged->data, device->memory, data, tensor->memory,
                            bytes);
                data = staged->data;
            }
            e->frame->buffers[(*value)->buffer] = data;
            TN_PUSH(&context->arena, context->read_regions, (tn_region){data, bytes});
        }
    }
}

// ---- Outputs ----

static void *place_result(tn_execution *e, int output, int item) {
    tn_context *context = e->context;
    const tn_device *device = context->engine->device;
    const tn_port *port = tn_engine_output(context->engine, output);
    const tn_result *result = &e->instance->variant->outputs[output].results[item];
    tn_binding *binding = &context->outputs[output];
    tn_holding *holding = &binding->holdings[item];
    for (int k = 0; k < result->shape.rank; k++)
        holding->shape[k] = tn_size_in(e->frame, result->shape.at[k]);
    tn_tensor *tensor = &binding->tensors[item];
    *tensor = (tn_tensor){result->type, result->shape.rank, holding->shape, NULL, device->memory};
    if (tn_element_count(tensor->rank, tensor->shape) < 0)
        tn_raise(TN_OUT_OF_MEMORY, "output '%s' would be too large to hold", port->name);

    size_t bytes = bytes_of(tensor);
    if (binding->buffer) {
        if (bytes > binding->buffer_size)
            tn_raise(TN_INVALID_ARGUMENT,
                     "output '%s' has shape %s and needs %zu bytes, but its buffer holds %zu",
                     port->name, tn_format_shape(&context->run_arena, tensor->rank, tensor->shape),
                     bytes, binding->buffer_size);
        tensor->data = binding->buffer;
        tensor->memory = binding->buffer_memory;
    } else if (context->options.allocate_output && port->kind == TN_TENSOR && !context->resident) {
        tensor->data =
            context->options.allocate_output(context->options.user, port->name, tensor, bytes);
        if (!tensor->data && bytes)
            tn_raise(TN_OUT_OF_MEMORY, "the allocator gave no memory for output '%s'", port->name);
    }
    if (can_use(device, tensor->data, tensor->memory) &&
        !tn_would_spoil_an_input(e, result->value, (tn_region){tensor->data, bytes}))
        return tensor->data;
    if (tn_holds_an_input(e, holding->device)) {
        tn_region held = holding->device;
        holding->device = holding->spare;
        holding->spare = held;
    }
    reserve_output(context, &holding->device, bytes, output, item);
    if (!tensor->data) tensor->data = holding->device.data;
    return holding->device.data;
}

void *tn_place_output(tn_execution *e, int buffer) {
    const tn_variant_output *outputs = e->instance->variant->outputs;
    for (int i = 0;; i++)
        for (int item = 0; item < outputs[i].count; item++)
            if (outputs[i].results[item].value->buffer == buffer) return place_result(e, i, item);
}

static void start_outputs(tn_execution *e) {
    const tn_variant_output *outputs = e->instance->variant->outputs;
    for (int i = 0; outputs && i < tn_engine_output_count(e->context->engine); i++) {
        tn_resize_binding(e->context, &e->context->outputs[i], outputs[i].count);
        for (int item = 0; item < outputs[i].count; item++)
            e->frame->buffers[outputs[i].results[item].value->buffer] =
                e->instance->variant->is_static ? place_result(e, i, item) : NULL;
    }
}

static void finish_outputs(tn_execution *e) {
    tn_context *context = e->context;
    const tn_variant_output *outputs = e->instance->variant->outputs;
    for (int i = 0; i < tn_engine_output_count(context->engine); i++) {
        if (outputs[i].count == 1 && outputs[i].results->value->sequence) {
            tn_deliver_list(e, outputs[i].results->value, &context->outputs[i]);
            continue;
        }
        for (int item = 0; !context->resident && item < outputs[i].count; item++) {
            const tn_tensor *tensor = &context->outputs[i].tensors[item];
            tn_copy(context->queue, tensor->data, tensor->memory,
                    e->frame->buffers[outputs[i].results[item].value->buffer],
                    context->engine->device->memory, bytes_of(tensor));
        }
    }
}

// ---- Launching ----

static void execute(void *argument) {
    tn_execution *e = argument;
    tn_context *context = e->context;
    tn_place_scratch(context, e->instance);
    place_inputs(e);
    start_outputs(e);
    context->last_ir = e->program->ir;
    tn_run_main(e);
    if (!e->diverged) finish_outputs(e);
}

static void drop_lists(tn_context *context) {
    for (int i = 0; i < tn_engine_output_count(context->engine); i++) {
        tn_drop_list(context, context->outputs[i].list);
        context->outputs[i].list = NULL;
    }
}

static void reclaim(tn_block_pool *pool) {
    for (tn_pooled *block = pool->all; block; block = block->next)
        while (block->references) tn_drop_block(pool, block);
}

// A run that fails leaves references in the loops that it was in, so every block is taken back.
static void release_blocks(tn_execution *e, bool failed) {
    tn_context *context = e->context;
    if (!context->pool.all && !context->host_pool.all) return;
    for (int i = 0; i < e->program->buffers.count; i++) {
        if (failed) e->instance->blocks[i] = NULL;
        if (e->instance->blocks[i]) tn_assign(e, e->program->buffers.items[i].value, (tn_share){0});
    }
    if (!failed) return;
    drop_lists(context);
    reclaim(&context->pool);
    reclaim(&context->host_pool);
}

void tn_run(void *argument) {
    tn_context *context = argument;
    context->has_run = false;
    context->cancelled = false;
    tn_raise_fault(context->queue, context->last_ir);
    if (context->run_arena.blocks) tn_arena_release(&context->run_arena);
    context->queue->launches = context->loop_depth = 0;
    context->knows_setting = false;
    drop_lists(context);

    tn_execution e = {0};
    do {
        tn_instance *instance = tn_find_instance(context, e.decisions.items, e.decisions.count);
        e = (tn_execution){.context = context,
                           .instance = instance,
                           .program = instance->variant->program,
                           .frame = &instance->frame};
        tn_status status = tn_protect(execute, &e);
        tn_note_unprovided(&e);
        release_blocks(&e, status != TN_OK);
        if (status != TN_OK) tn_distrust_replays(instance);
        tn_check(status);
    } while (e.diverged);

    context->launches = context->queue->launches;
    // On the host the run is over, so a fault is no late error.
    if (!context->queue->device->backend->wait) tn_raise_fault(context->queue, context->last_ir);
    context->has_run = true;
}
