// The public functions of a context that bind, run and read.
#include <stdlib.h>
#include <string.h>

#include "runtime/execute.h"

// The arguments of any of them.
typedef struct call {
    tn_context *context;
    const char *name;
    const tn_tensor *given;
    int count;
    tn_tensor *tensor;
    const tn_tensor **found;
    int *found_count;
    void *data;
    size_t size;
    size_t *size_found;
    tn_memory memory;
    bool exact;
} call;

tn_status tn_serve(tn_context *context, tn_work *body, void *argument) {
    if (!context) return tn_error(TN_INVALID_ARGUMENT, "the context is NULL");
    pthread_mutex_lock(&context->lock);
    tn_status status = tn_on_device(context->engine->device, body, argument);
    pthread_mutex_unlock(&context->lock);
    return status;
}

// For a call that does not touch the device.
static tn_status on_host(tn_work *body, call c) {
    return c.context ? tn_protect(body, &c) : tn_error(TN_INVALID_ARGUMENT, "the context is NULL");
}

static tn_status on_device(tn_work *body, call c) {
    return tn_serve(c.context, body, &c);
}

static void require_pointer(const void *pointer) {
    if (!pointer) tn_raise(TN_INVALID_ARGUMENT, "an argument is NULL");
}

// ---- Creating and destroying ----

static void open_context(void *argument) {
    const call *c = argument;
    tn_context *context = c->context;
    tn_engine *engine = context->engine;
    if (engine->device->absent)
        tn_raise(TN_UNAVAILABLE, "there is no GPU here, so this engine can be saved but not run");
    tn_read_sized(&context->options, sizeof context->options, c->data, "tn_context_options");
    context->heap = (tn_heap){.device = engine->device, .memory = engine->device->memory};
    context->pool.heap = &context->heap;
    context->host_pool.heap = &context->host_heap;
    context->inputs = TN_NEW(&context->arena, tn_binding, tn_engine_input_count(engine));
    context->shapes = TN_NEW(&context->arena, tn_input_shape, tn_engine_input_count(engine));
    context->outputs = TN_NEW(&context->arena, tn_binding, tn_engine_output_count(engine));
    context->shapes_changed = true;
    context->queue = engine->device->backend->open_queue(&context->arena, engine->device);
}

tn_status tn_context_create(tn_engine *engine, const tn_context_options *options,
                            tn_context **context) {
    if (!engine || !context) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    *context = calloc(1, sizeof **context);
    if (!*context) return tn_error(TN_OUT_OF_MEMORY, "out of host memory");
    engine->references++;
    (*context)->engine = engine;
    tn_enrol_context(*context);
    tn_status status = on_device(open_context, (call){*context, .data = (void *)options});
    if (status == TN_OK) return TN_OK;
    tn_context_destroy(*context);
    *context = NULL;
    return status;
}

static void release_bindings(tn_context *context, tn_binding *bindings, int count) {
    for (int i = 0; bindings && i < count; i++) {
        for (int item = 0; item < bindings[i].capacity; item++) {
            tn_release(&context->heap, &bindings[i].holdings[item].device);
            tn_release(&context->heap, &bindings[i].holdings[item].spare);
            tn_release(&context->host_heap, &bindings[i].holdings[item].host);
        }
    }
}

static void wait_for_queue(void *queue) {
    tn_wait(queue);
}

static void close_context(void *argument) {
    tn_context *context = argument;
    // The caller's allocator may hand memory out again at once. The driver's own waits by itself.
    if (context->last_ir && context->engine->hooks.release)
        tn_protect(wait_for_queue, context->queue);
    tn_drop_instances(context);
    release_bindings(context, context->inputs, tn_engine_input_count(context->engine));
    release_bindings(context, context->outputs, tn_engine_output_count(context->engine));
    tn_free_blocks(&context->pool);
    tn_free_blocks(&context->host_pool);
    tn_release(&context->heap, &context->scratch);
    tn_release(&context->heap, &context->workspace);
    tn_arena_release(&context->run_arena);
    tn_arena_release(&context->arena);
}

void tn_context_destroy(tn_context *context) {
    if (!context) return;
    tn_strike_context(context);
    if (tn_serve(context, close_context, context) != TN_OK) close_context(context);
    pthread_mutex_destroy(&context->lock);
    tn_engine_destroy(context->engine);
    free(context);
}

// ---- Binding ----

void tn_resize_binding(tn_context *context, tn_binding *binding, int count) {
    if (count > binding->capacity) {
        int capacity = count > 2 * binding->capacity ? count : 2 * binding->capacity;
        tn_tensor *tensors = TN_NEW(&context->arena, tn_tensor, 2 * (size_t)capacity);
        tn_holding *holdings = TN_NEW(&context->arena, tn_holding, capacity);
        for (int i = 0; i < binding->capacity; i++) holdings[i] = binding->holdings[i];
        binding->tensors = tensors;
        binding->on_host = tensors + capacity;
        binding->holdings = holdings;
        binding->capacity = capacity;
    }
    binding->count = count;
}

static void check_memory(const tn_context *context, const char *name, tn_memory memory) {
    if (memory != TN_HOST_MEMORY && memory != context->engine->device->memory)
        tn_raise(TN_INVALID_ARGUMENT, "'%s' is in device memory, and the engine runs on %s", name,
                 context->engine->device->name);
}

static void check_input(const tn_context *context, const tn_port *port, const tn_tensor *tensor) {
    if (tensor->type != port->type || !tn_type_bits(port->type))
        tn_raise(TN_INVALID_ARGUMENT, "input '%s' is %s, but the model takes %s", port->name,
                 tn_type_name(tensor->type), tn_type_name(port->type));
    tn_check_shape(port, tensor->rank, tensor->shape);
    check_memory(context, port->name, tensor->memory);
    if (!tensor->data && tn_element_count(tensor->rank, tensor->shape))
        tn_raise(TN_INVALID_ARGUMENT, "input '%s' has no data", port->name);
}

void tn_bind_input(tn_context *context, int input, const tn_tensor *tensors, int count) {
    const tn_port *port = tn_engine_input(context->engine, input);
    bool is_list = port->kind == TN_SEQUENCE || port->kind == TN_OPTIONAL_SEQUENCE;
    if (count == TN_ABSENT ? port->kind < TN_OPTIONAL_TENSOR
                           : count < 0 || (count != 1 && !is_list))
        tn_raise(TN_INVALID_ARGUMENT, "input '%s' is %s, and cannot be given %d tensors",
                 port->name, is_list ? "a sequence" : "one tensor", count);
    if (count > 0) require_pointer(tensors);
    for (int i = 0; i < count; i++) check_input(context, port, &tensors[i]);

    tn_binding *binding = &context->inputs[input];
    bool same = binding->is_set && binding->count == count;
    context->shapes_changed |= !same;
    tn_resize_binding(context, binding, count);
    binding->is_set = true;
    context->knows_setting &= input != context->engine->switch_input;
    for (int i = 0; i < count; i++) {
        int64_t *shape = binding->holdings[i].shape;
        context->shapes_changed |= binding->tensors[i].rank != tensors[i].rank;
        for (int k = 0; k < tensors[i].rank; k++) {
            context->shapes_changed |= shape[k] != tensors[i].shape[k];
            shape[k] = tensors[i].shape[k];
        }
        binding->tensors[i] = tensors[i];
        binding->tensors[i].shape = shape;
    }
}

static void set_input(void *argument) {
    const call *c = argument;
    tn_bind_input(c->context, tn_find_port(c->context->engine, true, c->name), c->given, c->count);
}

tn_status tn_context_set_input(tn_context *context, const char *name, const tn_tensor *tensor) {
    return tn_context_set_input_list(context, name, tensor, 1);
}

tn_status tn_context_set_input_list(tn_context *context, const char *name, const tn_tensor *tensors,
                                    int count) {
    return on_host(set_input, (call){context, name, .given = tensors, .count = count});
}

// The position of an output that is one tensor.
static int tensor_output(const call *c) {
    int output = tn_find_port(c->context->engine, false, c->name);
    if (tn_engine_output(c->context->engine, output)->kind != TN_TENSOR)
        tn_raise(TN_INVALID_ARGUMENT,
                 "output '%s' is a sequence or an optional: use tn_context_read_output", c->name);
    return output;
}

static _Noreturn void refuse_as_tensor(const call *c) {
    tn_raise(TN_INVALID_MODEL, "output '%s' is declared a tensor, and is not one", c->name);
}

static void set_output(void *argument) {
    const call *c = argument;
    tn_binding *binding = &c->context->outputs[tensor_output(c)];
    check_memory(c->context, c->name, c->memory);
    binding->buffer = c->data;
    binding->buffer_size = c->size;
    binding->buffer_memory = c->memory;
}

tn_status tn_context_set_output(tn_context *context, const char *name, void *data, size_t capacity,
                                tn_memory memory) {
    return on_host(set_output,
                   (call){context, name, .data = data, .size = capacity, .memory = memory});
}

static void set_scratch(void *argument) {
    const call *c = argument;
    if ((uintptr_t)c->data % 256)
        tn_raise(TN_INVALID_ARGUMENT, "scratch memory must be aligned to 256 bytes");
    if (c->data && c->context->scratch.data) {
        tn_wait(c->context->queue);
        tn_release(&c->context->heap, &c->context->scratch);
    }
    c->context->lent_scratch = (tn_region){c->data, c->size};
}

tn_status tn_context_set_scratch(tn_context *context, void *memory, size_t bytes) {
    return on_device(set_scratch, (call){context, .data = memory, .size = bytes});
}

// ---- Before a run ----

static void find_scratch_size(void *argument) {
    const call *c = argument;
    require_pointer(c->size_found);
    *c->size_found = tn_find_instance(c->context, NULL, 0)->scratch_size;
}

tn_status tn_context_scratch_size(tn_context *context, size_t *bytes) {
    return on_device(find_scratch_size, (call){context, .size_found = bytes});
}

static void find_output_bound(void *argument) {
    const call *c = argument;
    tn_context *context = c->context;
    int output = tensor_output(c);
    require_pointer(c->tensor);
    const tn_instance *instance = tn_find_instance(context, NULL, 0);
    const tn_port *port = tn_engine_output(context->engine, output);
    // Where data decides the program, only what the model declares holds for every run.
    bool decides = !instance->variant->outputs || instance->variant->decisions.count;
    if (!decides && !instance->variant->outputs[output].is_tensor) refuse_as_tensor(c);
    const tn_result *result = decides ? NULL : instance->variant->outputs[output].results;
    *c->tensor =
        (tn_tensor){result ? result->type : port->type, result ? result->shape.rank : port->rank,
                    context->bound_shape, NULL, context->engine->device->memory};
    for (int k = 0; k < c->tensor->rank; k++) {
        tn_dim bound = result ? result->bounds.at[k] : NULL;
        if (bound && c->exact && bound != result->shape.at[k]) bound = NULL;
        context->bound_shape[k] = bound ? tn_size_in(&instance->frame, bound) : -1;
    }
}

tn_status tn_context_output_bound(tn_context *context, const char *name, tn_tensor *bound) {
    return on_device(find_output_bound, (call){context, name, .tensor = bound});
}

tn_status tn_context_output_shape(tn_context *context, const char *name, tn_tensor *shape) {
    return on_device(find_output_bound, (call){context, name, .tensor = shape, .exact = true});
}

// ---- Running ----

tn_status tn_context_run(tn_context *context, void *stream) {
    if (context) context->queue->stream = stream;
    return tn_serve(context, tn_run, context);
}

static void wait_for_run(void *argument) {
    tn_context *context = argument;
    tn_wait(context->queue);
    tn_raise_fault(context->queue, context->last_ir);
}

tn_status tn_context_wait(tn_context *context) {
    return tn_serve(context, wait_for_run, context);
}

void tn_context_cancel(tn_context *context) {
    if (context) context->cancelled = true;
}

// ---- After a run ----

static tn_binding *finished_output(const call *c, int output) {
    if (!c->context->has_run)
        tn_raise(TN_INVALID_ARGUMENT, "there is no output '%s' until a run has succeeded", c->name);
    return &c->context->outputs[output];
}

static void get_output(void *argument) {
    const call *c = argument;
    const tn_binding *binding = finished_output(c, tensor_output(c));
    require_pointer(c->tensor);
    if (binding->count != 1) refuse_as_tensor(c);
    *c->tensor = binding->tensors[0];
}

tn_status tn_context_output(tn_context *context, const char *name, tn_tensor *tensor) {
    return on_host(get_output, (call){context, name, .tensor = tensor});
}

static void read_output(void *argument) {
    const call *c = argument;
    tn_context *context = c->context;
    tn_binding *binding = finished_output(c, tn_find_port(context->engine, false, c->name));
    require_pointer(c->found);
    wait_for_run(context);
    for (int i = 0; i < binding->count; i++) {
        tn_tensor *copy = &binding->on_host[i];
        *copy = binding->tensors[i];
        if (copy->memory == TN_HOST_MEMORY) continue;
        size_t bytes = tn_type_bytes(copy->type, tn_element_count(copy->rank, copy->shape));
        tn_reserve(&context->host_heap, NULL, &binding->holdings[i].host, bytes);
        tn_copy(context->queue, binding->holdings[i].host.data, TN_HOST_MEMORY, copy->data,
                copy->memory, bytes);
        copy->data = binding->holdings[i].host.data;
        copy->memory = TN_HOST_MEMORY;
    }
    *c->found = binding->on_host;
    if (c->found_count) *c->found_count = binding->count;
}

tn_status tn_context_read_output(tn_context *context, const char *name, const tn_tensor **tensors,
                                 int *count) {
    return on_device(read_output, (call){context, name, .found = tensors, .found_count = count});
}
