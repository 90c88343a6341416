// The executor. Device steps go to the back end; the steps that need the host are done here.
#include "runtime/execute.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_empty(tn_dims shape, const tn_frame *frame) {
    for (int k = 0; k < shape.rank; k++)
        if (shape.at[k]->low < 1 && tn_size_in(frame, shape.at[k]) < 1) return true;
    return false;
}

void tn_launch_step(tn_queue *queue, const tn_step *step, const tn_frame *frame) {
    bool empty = true;
    for (int i = 0; i < step->outputs.count; i++)
        empty &= is_empty(step->outputs.items[i]->shape, frame);
    if (empty) return;
    if (step->primitive == TN_SCATTER_NODE) {
        const tn_value *output = step->outputs.items[0];
        size_t bytes = (size_t)tn_type_bits(output->storage) / 8;
        for (int k = 0; k < output->shape.rank; k++)
            bytes *= (size_t)tn_size_in(frame, output->shape.at[k]);
        tn_memory memory = queue->device->memory;
        tn_copy(queue, frame->buffers[output->buffer], memory,
                frame->buffers[step->inputs.items[0]->buffer], memory, bytes);
    }
    // A compact of nothing still has a count.
    if (step->primitive == TN_COMPACT_NODE || !is_empty(step->domain, frame))
        queue->device->backend->launch(queue, step, frame);
}

void tn_raise_fault(tn_queue *queue, const tn_ir *ir) {
    if (!queue->fault->origin) return;
    tn_wait(queue);
    tn_fault fault = *queue->fault;
    queue->fault->origin = 0;
    if (fault.extent < 0)
        tn_error(TN_INVALID_ARGUMENT, "the sizes found in this run do not fit");
    else
        tn_error(TN_INVALID_ARGUMENT, "index %lld is out of range for a dimension of %lld",
                 (long long)fault.index, (long long)fault.extent);
    if (ir && fault.origin > 0 && fault.origin <= ir->origins.count)
        tn_note_origin(ir->origins.items[fault.origin - 1]);
    tn_reraise(TN_INVALID_ARGUMENT);
}

void tn_stop_if_told(tn_execution *e) {
    if (e->context->cancelled) tn_raise(TN_CANCELLED, "the run was cancelled");
    if (!e->instance->variant->is_static && !e->recording)
        tn_raise_fault(e->context->queue, e->program->ir);
}

// ---- Memory ----

size_t tn_bytes_now(const tn_execution *e, const tn_value *value) {
    int64_t bytes = tn_size_in(e->frame, e->program->buffers.items[value->buffer].bytes);
    return bytes < 0 ? 0 : (size_t)bytes;
}

void tn_copy_within(tn_execution *e, void *target, const void *source, size_t bytes) {
    tn_queue *queue = e->context->queue;
    tn_copy(queue, target, queue->device->memory, source, queue->device->memory, bytes);
}

bool tn_is_aligned(const tn_execution *e, const void *data) {
    return e->context->queue->device->memory == TN_HOST_MEMORY || (uintptr_t)data % 16 == 0;
}

static tn_share new_share(tn_execution *e, size_t bytes) {
    tn_pooled *block = tn_take_block(&e->context->pool, bytes);
    return (tn_share){block->region.data, block};
}

tn_share tn_pooled_copy(tn_execution *e, const void *data, size_t bytes) {
    tn_share copy = new_share(e, bytes);
    tn_copy_within(e, copy.data, data, bytes);
    return copy;
}

tn_share tn_share_of(tn_execution *e, const tn_value *value) {
    tn_share share = {e->frame->buffers[value->buffer], e->instance->blocks[value->buffer]};
    if (e->program->buffers.items[value->buffer].home == TN_HOME_SLOT)
        return tn_pooled_copy(e, share.data, tn_bytes_now(e, value));
    if (share.block) share.block->references++;
    return share;
}

void tn_assign(tn_execution *e, const tn_value *value, tn_share share) {
    tn_pooled **block = &e->instance->blocks[value->buffer];
    if (value->sequence)
        tn_drop_list(e->context, *block);
    else
        tn_drop_block(&e->context->pool, *block);
    *block = share.block;
    e->frame->buffers[value->buffer] = share.data;
}

bool tn_is_last_use(const tn_execution *e, const tn_step *step, const tn_value *value) {
    const tn_pooled *block = e->instance->blocks[value->buffer];
    for (int i = 0; block && block->references == 1 && i < step->frees.count; i++)
        if (step->frees.items[i]->buffer == value->buffer) return true;
    return false;
}

// Where a kernel writes a value straight to the host, which saves a copy; or NULL.
static void *mail_for(const tn_execution *e, const tn_value *value) {
    char *mailbox = e->context->queue->mailbox;
    return mailbox && e->program->buffers.items[value->buffer].mailed ? mailbox : NULL;
}

// A late value that holds a block already was put there by its loop, or works in place.
void tn_provide_memory(tn_execution *e, const tn_value *value) {
    tn_home home = e->program->buffers.items[value->buffer].home;
    e->unprovided = value;
    if (mail_for(e, value)) {
        e->frame->buffers[value->buffer] = mail_for(e, value);
    } else if (home == TN_HOME_OUTPUT && !e->frame->buffers[value->buffer]) {
        e->frame->buffers[value->buffer] = tn_place_output(e, value->buffer);
    } else if (home == TN_HOME_LATE && !e->instance->blocks[value->buffer]) {
        tn_assign(e, value, new_share(e, tn_bytes_now(e, value)));
    }
    e->unprovided = NULL;
}

void tn_note_unprovided(const tn_execution *e) {
    const tn_value *value = e->unprovided;
    if (!value) return;
    char sizes[TN_MAX_RANK * sizeof ", -9223372036854775808"] = "";
    for (int k = 0, length = 0; k < value->shape.rank; k++)
        length += snprintf(sizes + length, sizeof sizes - (size_t)length, "%s%lld", k ? ", " : "",
                           (long long)tn_size_in(e->frame, value->shape.at[k]));
    tn_error_note("for a tensor of %s [%s]", tn_type_name(value->type), sizes);
    tn_note_origin(value->origin);
}

// ---- Steps ----

// A scatter works in place on a base that it reads in no other way, and that nothing needs after.
static void take_over_base(tn_execution *e, const tn_step *step) {
    const tn_value *base = step->inputs.items[0], *output = step->outputs.items[0];
    if (e->program->buffers.items[output->buffer].home == TN_HOME_LATE &&
        !e->instance->blocks[output->buffer] && !step->loads_base && tn_is_last_use(e, step, base))
        tn_assign(e, output, tn_share_of(e, base));
}

static void run_on_device(tn_execution *e, const tn_step *step) {
    tn_context *context = e->context;
    if (step->primitive == TN_SCATTER_NODE) take_over_base(e, step);
    for (int i = 0; i < step->outputs.count; i++) tn_provide_memory(e, step->outputs.items[i]);
    tn_frame frame = *e->frame;
    if (step->plans_workspace) {
        frame.workspace =
            e->instance->scratch + e->instance->offsets[e->program->slots.count + step->lane];
    } else if (step->workspace) {
        tn_reserve(&context->heap, context->queue, &context->workspace,
                   (size_t)tn_evaluate_size(step->workspace, frame.symbols));
        frame.workspace = context->workspace.data;
    }
    if (context->observer)
        context->observer(context->observer_state, context->queue, step, &frame);
    else if (step->shortcut && tn_may_take_shortcut(e, step->shortcut))
        tn_launch_step(context->queue, step->shortcut, &frame);
    else
        tn_launch_step(context->queue, step, &frame);
}

static void read_symbols(tn_execution *e, const tn_step *step) {
    tn_queue *queue = e->context->queue;
    const tn_value *value = step->inputs.items[0];
    int64_t room[TN_MAX_RANK], *values = mail_for(e, value);
    size_t bytes = tn_bytes_now(e, value);
    if (values) {
        tn_wait(queue);
    } else {
        values = bytes > sizeof room ? tn_allocate(&e->context->run_arena, bytes, 1) : room;
        tn_copy(queue, values, TN_HOST_MEMORY, e->frame->buffers[value->buffer],
                queue->device->memory, bytes);
    }
    // Nothing that was computed from a bad index may become a size.
    tn_raise_fault(queue, e->program->ir);
    for (int i = 0; i < step->node->symbols.count; i++)
        e->frame->symbols[step->node->symbols.items[i]->id] = values[i];
}

static void decide(tn_execution *e, const tn_node *node) {
    for (int i = 0; i < node->sizes.count; i++) {
        int64_t value = tn_size_in(e->frame, node->sizes.items[i]);
        TN_PUSH(&e->context->run_arena, e->decisions, value);
        e->diverged |= !node->assumed || node->assumed[i] != value;
    }
}

static void check(tn_execution *e, const tn_node *node) {
    tn_expr *condition = node->sizes.items[0];
    const int64_t *symbols = e->frame->symbols;
    if (tn_evaluate(condition, symbols).integer) return;
    tn_text message = {.arena = &e->context->run_arena};
    for (const char *rest = node->message; *rest; rest++) {
        char *end = NULL;
        long k = *rest == '{' ? strtol(rest + 1, &end, 10) : 0;
        if (k > 0 && k < node->sizes.count && *end == '}') {
            tn_print(&message, "%lld", (long long)tn_evaluate_size(node->sizes.items[k], symbols));
            rest = end;
        } else {
            tn_append(&message, rest, 1);
        }
    }
    tn_raise_at(TN_INVALID_ARGUMENT, node->origin, message.bytes);
}

static void run_step(tn_execution *e, const tn_step *step) {
    switch (step->primitive) {
    case TN_READ_NODE: read_symbols(e, step); break;
    case TN_DECIDE_NODE: decide(e, step->node); break;
    case TN_CHECK_NODE: check(e, step->node); break;
    case TN_IF_NODE: tn_run_if(e, step); break;
    case TN_LOOP_NODE: tn_run_loop(e, step); break;
    case TN_SEQUENCE_NODE: tn_run_list_operation(e, step); break;
    case TN_CALL_NODE: tn_run_call(e, step); break;
    default: TN_ASSERT(tn_runs_on_device(step->primitive)); run_on_device(e, step);
    }
}

void tn_execute_steps(tn_execution *e, const tn_plan *plan, int first, int end) {
    for (int s = first; s < end && !e->diverged; s++) {
        const tn_step *step = plan->steps.items[s];
        if (e->context->cancelled) tn_raise(TN_CANCELLED, "the run was cancelled");
        run_step(e, step);
        for (int i = 0; i < step->frees.count; i++)
            tn_assign(e, step->frees.items[i], (tn_share){0});
    }
}

void tn_execute_plan(tn_execution *e, const tn_plan *plan) {
    tn_execute_steps(e, plan, 0, plan->steps.count);
}
