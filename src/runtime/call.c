// Running a CALL step.
#include "runtime/execute.h"

typedef struct call_step {
    tn_execution *e;
    const tn_step *step;
} call_step;

// The value where it lies on the device.
static tn_tensor view_of(const tn_execution *e, const tn_value *value) {
    int64_t *shape = TN_NEW(&e->context->run_arena, int64_t, value->shape.rank);
    for (int k = 0; k < value->shape.rank; k++)
        shape[k] = tn_evaluate_size(value->shape.at[k], e->frame->symbols);
    return (tn_tensor){value->storage, value->shape.rank, shape, e->frame->buffers[value->buffer],
                       e->context->queue->device->memory};
}

// Weights in a mapped file, and a caller's buffers on the host, lie at any address.
static bool serves_in_place(const tn_tensor *tensor, tn_memory memory) {
    return tensor->memory == memory &&
           (uintptr_t)tensor->data % tn_type_bytes(tensor->type, 1) == 0;
}

static tn_tensor host_room(tn_execution *e, const tn_value *value) {
    tn_tensor room = view_of(e, value);
    room.data = tn_allocate(&e->context->run_arena, tn_bytes_now(e, value), 1);
    room.memory = TN_HOST_MEMORY;
    return room;
}

static const tn_tensor *gather_inputs(tn_execution *e, const tn_step *step, tn_memory memory) {
    tn_tensor *inputs = TN_NEW(&e->context->run_arena, tn_tensor, step->inputs.count);
    for (int i = 0; i < step->inputs.count; i++) {
        const tn_value *value = step->inputs.items[i];
        tn_tensor stored = inputs[i] = view_of(e, value);
        if (serves_in_place(&stored, memory)) continue;
        inputs[i] = host_room(e, value);
        tn_copy(e->context->queue, inputs[i].data, TN_HOST_MEMORY, stored.data, stored.memory,
                tn_bytes_now(e, value));
    }
    // Nothing that was computed from a bad index may become a size, or the subject of an error.
    if (memory == TN_HOST_MEMORY) tn_raise_fault(e->context->queue, e->program->ir);
    return inputs;
}

static void deliver(tn_execution *e, const tn_value *value, const tn_tensor *made) {
    tn_queue *queue = e->context->queue;
    void *home = e->frame->buffers[value->buffer];
    if (made->data != home)
        tn_copy(queue, home, queue->device->memory, made->data, TN_HOST_MEMORY,
                tn_bytes_now(e, value));
}

// An output dimension that is a symbol of the node's own takes its value from the call.
static void make_outputs(tn_execution *e, const tn_step *step) {
    tn_arena *arena = &e->context->run_arena;
    tn_tensor *outputs = TN_NEW(arena, tn_tensor, step->outputs.count);
    step->node->call.run(step->node->call.state, arena, gather_inputs(e, step, TN_HOST_MEMORY),
                         outputs);
    for (int i = 0; i < step->outputs.count; i++) {
        const tn_value *value = step->outputs.items[i];
        for (int k = 0; k < value->shape.rank; k++) {
            tn_dim dim = value->shape.at[k];
            if (dim->op == TN_SYMBOL && dim->symbol->definer == step->node)
                e->frame->symbols[dim->symbol->id] = outputs[i].shape[k];
        }
        tn_provide_memory(e, value);
        deliver(e, value, &outputs[i]);
    }
}

static void fill_outputs(tn_execution *e, const tn_step *step) {
    const tn_call *call = &step->node->call;
    tn_queue *queue = e->context->queue;
    tn_memory memory = call->fill[queue->device->memory] ? queue->device->memory : TN_HOST_MEMORY;
    tn_arena *arena = &e->context->run_arena;
    tn_tensor *outputs = TN_NEW(arena, tn_tensor, step->outputs.count);
    bool empty = true;
    for (int i = 0; i < step->outputs.count; i++) {
        const tn_value *value = step->outputs.items[i];
        tn_provide_memory(e, value);
        outputs[i] = view_of(e, value);
        if (!serves_in_place(&outputs[i], memory)) outputs[i] = host_room(e, value);
        empty &= !tn_bytes_now(e, value);
    }
    if (empty) return;
    call->fill[memory](call->state, &(tn_filling){arena, gather_inputs(e, step, memory), outputs,
                                                  memory == TN_HOST_MEMORY ? NULL : queue->stream});
    queue->launches += memory == TN_DEVICE_MEMORY;
    for (int i = 0; i < step->outputs.count; i++) deliver(e, step->outputs.items[i], &outputs[i]);
}

static void run_call(void *argument) {
    const call_step *c = argument;
    (c->step->node->call.run ? make_outputs : fill_outputs)(c->e, c->step);
}

void tn_run_call(tn_execution *e, const tn_step *step) {
    tn_status status = tn_protect(run_call, &(call_step){e, step});
    if (status != TN_OK) tn_note_origin(step->node->origin);
    tn_check(status);
}
