// Runs a variant's prepare plan. The engine lists its results under their fingerprints, so a later
// variant finds most of them made. Each lasts as long as a variant uses it, and no longer: its
// fingerprint holds its source's address, which may be used again once that is freed.
#include <stdlib.h>

#include "runtime/execute.h"

struct tn_weight {
    tn_weight *next, **link; // `link` is what points at this one
    tn_heap *heap;
    tn_hash key;
    tn_region region;
    int users;
};

typedef struct preparation {
    tn_engine *engine;
    tn_variant *variant;
    tn_table made; // the engine's weights, by key
    const tn_program *program;
    tn_frame frame;
    tn_region *temporaries; // by buffer, with the workspace last
    bool *needed;           // by buffer
} preparation;

static size_t bytes_of(const tn_buffer *buffer) {
    return (size_t)tn_evaluate_size(buffer->bytes, NULL);
}

typedef struct table_search {
    const tn_value *table;
    uint64_t reduced; // the axes of the reduces around this place
    bool *found;
} table_search;

static bool find_lookups(void *state, tn_expr *x) {
    table_search s = *(const table_search *)state;
    if (x->op == TN_REDUCE) {
        s.reduced |= TN_AXIS_BIT(x->args[0]->detail);
        tn_visit(x->args[1], find_lookups, &s);
        return false;
    }
    tn_dim offset = x->op == TN_LOAD_AT && x->value == s.table ? x->args[0] : NULL;
    for (int i = 0; offset && i < offset->count; i++)
        *s.found |= offset->args[i]->holds & TN_HAS_CHECK && offset->args[i]->axes & s.reduced;
    return x->holds & TN_HAS_CHECK;
}

// Kernels on the host read a constant where it lies. But to sum rows from all over a large table is
// mostly to wait for page tables, which a copy in large pages spares.
static bool needs_no_copy(const preparation *p, const tn_buffer *buffer) {
    const tn_value *value = buffer->value;
    if (!value->constant || p->engine->device->memory != TN_HOST_MEMORY) return false;
    const tn_steps *steps = &p->program->main.steps;
    bool large = value->mapped && bytes_of(buffer) > (size_t)8 << 20, summed = false;
    for (int i = 0; large && i < steps->count; i++)
        if (steps->items[i]->body)
            tn_visit(steps->items[i]->body, find_lookups, &(table_search){value, 0, &summed});
    return !summed;
}

static tn_hash key_of(const tn_value *value) {
    return tn_hash_integer(value->fingerprint, value->storage);
}

static void drop_weight(void *argument) {
    tn_weight *weight = argument;
    if (--weight->users) return;
    *weight->link = weight->next;
    if (weight->next) weight->next->link = weight->link;
    tn_release(weight->heap, &weight->region);
    free(weight);
}

static void *use_weight(preparation *p, tn_weight *weight) {
    weight->users++;
    tn_defer(&p->variant->arena, drop_weight, weight);
    return weight->region.data;
}

// The weight's memory, or NULL if the engine does not have it.
static void *share_weight(preparation *p, const tn_value *value) {
    tn_hash key = key_of(value);
    tn_weight *weight = tn_table_get(&p->made, &key, sizeof key);
    return weight ? use_weight(p, weight) : NULL;
}

// Takes the region over.
static void add_weight(preparation *p, const tn_value *value, tn_region *region) {
    tn_engine *engine = p->engine;
    tn_weight *weight = malloc(sizeof *weight);
    if (!weight) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    *weight =
        (tn_weight){engine->weights, &engine->weights, &engine->heap, key_of(value), *region, 0};
    *region = (tn_region){0};
    if (weight->next) weight->next->link = &weight->next;
    engine->weights = weight;
    use_weight(p, weight);
    tn_table_set(&p->made, &weight->key, sizeof weight->key, weight);
}

// The file's pages are clean and can be read again, so once copied they need not stay resident.
static void evict(const tn_buffer *buffer) {
    if (buffer->value->mapped) tn_evict_mapped(buffer->value->data, bytes_of(buffer));
}

static void provide(preparation *p, int place) {
    const tn_buffer *buffer = &p->program->buffers.items[place];
    tn_engine *engine = p->engine;
    if (p->frame.buffers[place]) return;
    if (needs_no_copy(p, buffer)) {
        p->frame.buffers[place] = (void *)buffer->value->data;
        return;
    }
    tn_reserve(&engine->heap, NULL, &p->temporaries[place], bytes_of(buffer));
    p->frame.buffers[place] = p->temporaries[place].data;
    if (!buffer->value->constant) return;
    tn_copy(engine->queue, p->frame.buffers[place], engine->device->memory, buffer->value->data,
            TN_HOST_MEMORY, bytes_of(buffer));
    evict(buffer);
}

static void run_step(preparation *p, const tn_step *step) {
    tn_engine *engine = p->engine;
    for (int i = 0; i < step->reads.count; i++) provide(p, step->reads.items[i]->buffer);
    for (int i = 0; i < step->outputs.count; i++) provide(p, step->outputs.items[i]->buffer);
    tn_region *workspace = &p->temporaries[p->program->buffers.count];
    if (step->workspace)
        tn_reserve(&engine->heap, NULL, workspace, (size_t)tn_evaluate_size(step->workspace, NULL));
    p->frame.workspace = workspace->data;
    // A kernel may fetch fixed values before the one ahead of it ends, so here each must be alone.
    tn_wait(engine->queue);
    tn_launch_step(engine->queue, step, &p->frame);
    tn_wait(engine->queue);
    tn_raise_fault(engine->queue, p->program->ir);
    for (int i = 0; i < step->reads.count; i++)
        evict(&p->program->buffers.items[step->reads.items[i]->buffer]);
}

// Finds the weights that the engine has, and from the rest, which steps must run.
static void find_needs(preparation *p) {
    const tn_program *program = p->program;
    for (int i = 0; i < program->buffers.count; i++) {
        if (program->buffers.items[i].home != TN_HOME_WEIGHT) continue;
        p->frame.buffers[i] = share_weight(p, program->buffers.items[i].value);
        p->needed[i] = !p->frame.buffers[i];
    }
    for (int s = program->prepare.steps.count - 1; s >= 0; s--) {
        const tn_step *step = program->prepare.steps.items[s];
        bool runs = false;
        for (int i = 0; i < step->outputs.count; i++)
            runs |= p->needed[step->outputs.items[i]->buffer];
        p->needed[step->outputs.items[0]->buffer] = runs;
        for (int i = 0; runs && i < step->reads.count; i++)
            p->needed[step->reads.items[i]->buffer] |=
                !p->frame.buffers[step->reads.items[i]->buffer];
    }
}

static void keep_weights(preparation *p) {
    tn_engine *engine = p->engine;
    for (int i = 0; i < p->program->buffers.count; i++) {
        const tn_buffer *buffer = &p->program->buffers.items[i];
        if (buffer->home != TN_HOME_WEIGHT) continue;
        provide(p, i);
        if (!p->temporaries[i].data) continue;
        void *twin = share_weight(p, buffer->value);
        if (twin)
            p->frame.buffers[i] = twin;
        else
            add_weight(p, buffer->value, &p->temporaries[i]);
    }
    tn_wait(engine->queue);
}

static void prepare(tn_arena *arena, void *argument) {
    preparation *p = argument;
    p->made.arena = arena;
    for (const tn_weight *weight = p->engine->weights; weight; weight = weight->next)
        tn_table_set(&p->made, &weight->key, sizeof weight->key, weight);
    const tn_steps *steps = &p->program->prepare.steps;
    find_needs(p);
    for (int s = 0; s < steps->count; s++) {
        const tn_step *step = steps->items[s];
        if (p->needed[step->outputs.items[0]->buffer]) run_step(p, step);
        for (int i = 0; i < step->frees.count; i++)
            tn_release(&p->engine->heap, &p->temporaries[step->frees.items[i]->buffer]);
        tn_progress(&p->engine->hooks, "preparing weights", s + 1, steps->count);
    }
    keep_weights(p);
}

void tn_prepare_weights(tn_engine *engine, tn_variant *variant) {
    int count = variant->program->buffers.count;
    variant->weights = TN_NEW(&variant->arena, void *, count);
    preparation p = {.engine = engine,
                     .variant = variant,
                     .program = variant->program,
                     .frame.buffers = variant->weights,
                     .temporaries = TN_NEW(&variant->arena, tn_region, count + 1),
                     .needed = TN_NEW(&variant->arena, bool, count)};
    tn_status status = tn_with_arena(prepare, &p);
    for (int i = 0; i <= count; i++) tn_release(&engine->heap, &p.temporaries[i]);
    tn_check(status);
}
