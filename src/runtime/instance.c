// A context's bounded cache of instances, and the scratch memory that they share.
#include <stdlib.h>
#include <string.h>

#include "runtime/context.h"

enum { MOST_INSTANCES = 64, ALIGNMENT = 256 };

static void make_key(tn_context *context) {
    const tn_engine *engine = context->engine;
    context->key.count = 0;
    TN_PUSH(&context->arena, context->key, context->setting);
    for (int i = 0; i < tn_engine_input_count(engine); i++) {
        const tn_binding *input = &context->inputs[i];
        if (!input->is_set && tn_engine_input(engine, i)->kind < TN_OPTIONAL_TENSOR)
            tn_raise(TN_INVALID_ARGUMENT, "input '%s' is missing",
                     tn_engine_input(engine, i)->name);
        context->shapes[i] =
            (tn_input_shape){input->is_set ? input->count : TN_ABSENT, input->tensors};
        TN_PUSH(&context->arena, context->key, context->shapes[i].count);
        for (int item = 0; item < context->shapes[i].count; item++) {
            TN_PUSH(&context->arena, context->key, input->tensors[item].rank);
            for (int k = 0; k < input->tensors[item].rank; k++)
                TN_PUSH(&context->arena, context->key, input->tensors[item].shape[k]);
        }
    }
}

static void read_switch(tn_context *context) {
    int input = context->engine->switch_input;
    if (input < 0 || !context->inputs[input].is_set) return;
    const tn_tensor *tensor = context->inputs[input].tensors;
    if (context->knows_setting && tensor->memory != TN_HOST_MEMORY) return;
    unsigned char byte = 0;
    tn_copy(context->queue, &byte, TN_HOST_MEMORY, tensor->data, tensor->memory, 1);
    tn_setting setting = byte ? TN_ON : TN_OFF;
    context->shapes_changed |= setting != context->setting;
    context->setting = setting;
    context->knows_setting = true;
}

static bool has_key(const tn_context *context, const tn_instance *instance) {
    return instance->key_length == context->key.count &&
           !memcmp(instance->key, context->key.items, instance->key_length * sizeof(int64_t));
}

// With no frame, the most that it can be. An open size goes up in steps of at most a 32nd, so
// that while sizes creep, addresses mostly stay.
static size_t aligned_size(tn_dim bytes, const tn_frame *frame) {
    const int64_t absurd = (int64_t)1 << 48; // small enough that a sum of them cannot overflow
    int64_t size = frame ? tn_size_in(frame, bytes) : bytes->high;
    size = size < 1 ? 1 : size > absurd ? absurd : size;
    size_t unit = ALIGNMENT;
    while (bytes->op != TN_CONSTANT && 64 * unit <= (size_t)size) unit *= 2;
    return ((size_t)size + unit - 1) / unit * unit;
}

// Fills in the zeroed `offsets` of the slots and the workspaces, and returns where they end.
static size_t lay_out(tn_arena *arena, const tn_program *program, const tn_frame *frame,
                      size_t *offsets) {
    size_t *sizes = TN_NEW(arena, size_t, program->slots.count + TN_LANES), total = 0;
    for (int i = 0; i < program->buffers.count; i++) {
        const tn_buffer *buffer = &program->buffers.items[i];
        if (buffer->home != TN_HOME_SLOT) continue;
        size_t size = aligned_size(buffer->capacity, frame);
        if (size > sizes[buffer->slot]) sizes[buffer->slot] = size;
    }
    for (int s = 0; s < program->device_steps.count; s++) {
        const tn_step *step = program->device_steps.items[s];
        size_t size = step->plans_workspace ? aligned_size(step->workspace, frame) : 0;
        size_t *most = &sizes[program->slots.count + step->lane];
        if (size > *most) *most = size;
    }
    for (int i = 0; i < program->slots.count; i++) {
        int own = program->slot_order[i];
        const tn_slot_plan *slot = &program->slots.items[own];
        for (const int *under = slot->below.items;
             under && under < slot->below.items + slot->below.count; under++)
            if (offsets[*under] + sizes[*under] > offsets[own])
                offsets[own] = offsets[*under] + sizes[*under];
        if (offsets[own] + sizes[own] > total) total = offsets[own] + sizes[own];
    }
    for (int i = program->slots.count; i < program->slots.count + TN_LANES; i++) {
        offsets[i] = total;
        total += sizes[i];
    }
    return total;
}

size_t tn_most_scratch(tn_arena *arena, const tn_program *program) {
    return lay_out(arena, program, NULL, TN_NEW(arena, size_t, program->slots.count + TN_LANES));
}

typedef struct creation {
    tn_context *context;
    tn_instance *instance;
} creation;

static void fill_instance(void *argument) {
    const creation *c = argument;
    tn_instance *instance = c->instance;
    const tn_program *program = instance->variant->program;
    tn_arena *arena = &instance->arena;
    instance->key = TN_COPY(arena, int64_t, c->context->key.items, c->context->key.count);
    instance->key_length = c->context->key.count;
    instance->frame.buffers =
        TN_COPY(arena, void *, instance->variant->weights, program->buffers.count);
    instance->frame.symbols = TN_NEW(arena, int64_t, program->ir->symbols.count);
    instance->frame.memo = TN_NEW(arena, tn_size_memo, 1);
    instance->blocks = TN_NEW(arena, tn_pooled *, program->buffers.count);
    TN_ASSERT(tn_variant_serves(c->context->engine, instance->variant, c->context->shapes,
                                instance->frame.symbols));
    instance->replays = TN_NEW(arena, tn_replays, instance->variant->stretches.count);
    instance->offsets = TN_NEW(arena, size_t, program->slots.count + TN_LANES);
    instance->scratch_size = lay_out(arena, program, &instance->frame, instance->offsets);
}

static void destroy_instance(tn_context *context, tn_instance *instance) {
    tn_device *device = context->engine->device;
    for (int i = 0; instance->replays && i < instance->variant->stretches.count; i++)
        for (int k = 0; k < TN_TAKES; k++)
            device->backend->discard(device, instance->replays[i].takes[k].recording);
    tn_arena_release(&instance->arena);
    free(instance);
}

static void keep_instances(tn_context *context, int kept) {
    tn_instance **link = &context->instances;
    for (; *link && kept; kept--) link = &(*link)->next;
    while (*link) {
        tn_instance *instance = *link;
        *link = instance->next;
        destroy_instance(context, instance);
    }
}

void tn_drop_instances(tn_context *context) {
    keep_instances(context, 0);
    tn_drop_followers(context);
}

// Takes an instance out of the list: any for the bound inputs, or one of `variant`.
static tn_instance *take_instance(tn_context *context, const tn_variant *variant) {
    for (tn_instance **link = &context->instances; *link; link = &(*link)->next) {
        tn_instance *instance = *link;
        if (!has_key(context, instance) || (variant && instance->variant != variant)) continue;
        *link = instance->next;
        return instance;
    }
    return NULL;
}

tn_instance *tn_find_instance(tn_context *context, const int64_t *decisions, int decision_count) {
    read_switch(context);
    if (context->instances && !context->shapes_changed && !decision_count)
        return context->instances;
    make_key(context);
    tn_instance *instance = decision_count ? NULL : take_instance(context, NULL);
    const tn_variant *variant = NULL;
    if (!instance) {
        tn_request request = {.inputs = context->shapes,
                              .real = true,
                              .setting = context->setting,
                              .decisions = decisions,
                              .decision_count = decision_count};
        variant = tn_find_variant(context->engine, &request);
        instance = take_instance(context, variant);
    }
    if (!instance) {
        instance = calloc(1, sizeof *instance);
        if (!instance) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
        instance->variant = variant;
        tn_status status = tn_protect(fill_instance, &(creation){context, instance});
        if (status != TN_OK) destroy_instance(context, instance);
        tn_check(status);
        keep_instances(context, MOST_INSTANCES - 1);
    }
    instance->next = context->instances;
    context->instances = instance;
    context->shapes_changed = false;
    return instance;
}

// A sealed engine's context takes its worst case at once, so that no later request allocates.
static void reserve_scratch(tn_context *context, size_t needed) {
    if (!context->scratch.data && context->engine->build.sealed) {
        size_t most = 0, limit = context->options.scratch_limit;
        for (const tn_variant *v = context->engine->variants; v; v = v->next) {
            size_t bytes = tn_most_scratch(&context->run_arena, v->program);
            if (bytes > most) most = bytes;
        }
        if (limit && most > limit) most = limit;
        if (most > needed) needed = most;
    }
    tn_reserve(&context->heap, context->queue, &context->scratch, needed);
}

void tn_place_scratch(tn_context *context, tn_instance *instance) {
    size_t limit =
        context->lent_scratch.data ? context->lent_scratch.size : context->options.scratch_limit;
    if ((limit || context->lent_scratch.data) && instance->scratch_size > limit)
        tn_raise(TN_OUT_OF_MEMORY,
                 "these inputs need %zu bytes of scratch memory, and the limit is %zu",
                 instance->scratch_size, limit);
    // What is left of the limit goes to the late values. No block is as small as one byte.
    size_t whole = context->options.scratch_limit;
    context->pool.limit =
        whole > instance->scratch_size ? whole - instance->scratch_size : whole > 0;
    if (!context->lent_scratch.data) reserve_scratch(context, instance->scratch_size);
    char *scratch = context->lent_scratch.data ? context->lent_scratch.data : context->scratch.data;
    if (scratch == instance->scratch) return;
    const tn_program *program = instance->variant->program;
    for (int i = 0; i < program->buffers.count; i++)
        if (program->buffers.items[i].home == TN_HOME_SLOT)
            instance->frame.buffers[i] =
                scratch + instance->offsets[program->buffers.items[i].slot];
    instance->scratch = scratch;
}
