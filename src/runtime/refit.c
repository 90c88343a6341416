// Refitting a live engine. Its variants are planned again beside the old ones, with every kernel
// and tuning choice found in the store, and only the weights that changed are prepared. The new
// variants then take the old ones' place. The old are freed once every context has been seen
// outside a call, after which none can reach them.
#include <stdlib.h>

#include "runtime/context.h"

typedef struct refit {
    tn_engine *engine;
    const tn_named_tensor *weights;
    int count;
    // What is to be freed: the old if the refit succeeds, and the new if it fails.
    tn_fitting retired;
    tn_variant *retired_variants;
} refit;

// ---- The roster of contexts ----

void tn_enrol_context(tn_context *context) {
    pthread_mutexattr_t recursive;
    pthread_mutexattr_init(&recursive);
    pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&context->lock, &recursive);
    pthread_mutexattr_destroy(&recursive);
    tn_engine *engine = context->engine;
    pthread_mutex_lock(&engine->roster_lock);
    context->next = engine->roster;
    engine->roster = context;
    pthread_mutex_unlock(&engine->roster_lock);
}

void tn_strike_context(tn_context *context) {
    tn_engine *engine = context->engine;
    pthread_mutex_lock(&engine->roster_lock);
    tn_context **link = &engine->roster;
    while (*link != context) link = &(*link)->next;
    *link = context->next;
    pthread_mutex_unlock(&engine->roster_lock);
}

static void forget_variants(void *argument) {
    tn_context *context = argument;
    bool has_launched = context->last_ir != NULL;
    tn_drop_instances(context, 0);
    context->shapes_changed = true;
    context->last_ir = NULL;
    // The caller's allocator may hand memory out again at once. The driver's own waits by itself.
    if (has_launched && context->engine->hooks.release) tn_wait(context->queue);
}

// ---- Refitting ----

static void swap_fittings(refit *r) {
    tn_fitting other = r->retired;
    r->retired = r->engine->fitted;
    r->engine->fitted = other;
}

static void plan_again(void *argument) {
    refit *r = argument;
    tn_engine *engine = r->engine;
    r->retired =
        tn_fit_weights(engine->network, engine->fitted, r->weights, r->count, engine->device->pool);
    if (!r->retired.network) return;
    swap_fittings(r);
    engine->drafts = &r->retired_variants;
    tn_status status = tn_with_arena(tn_compile_ahead, engine);
    engine->drafts = NULL;
    if (status != TN_OK) swap_fittings(r);
    tn_check(status);
    r->retired_variants = atomic_exchange(&engine->variants, r->retired_variants);
}

// A weight's key holds its source's address, which may be used again once that is freed.
static void release_unused_weights(tn_arena *arena, void *argument) {
    tn_engine *engine = argument;
    tn_table used = {.arena = arena}, kept = {.arena = &engine->arena};
    for (const tn_variant *v = engine->variants; v; v = v->next)
        for (int i = 0; v->weights && i < v->program->buffers.count; i++)
            if (v->weights[i]) tn_pointer_set(&used, v->weights[i], v);
    const tn_table_entry *entries = engine->weights.entries;
    for (size_t i = 0; i < engine->weights.capacity; i++)
        if (entries[i].key && tn_pointer_get(&used, ((tn_region *)entries[i].value)->data))
            tn_table_set(&kept, entries[i].key, entries[i].key_size, entries[i].value);
    for (size_t i = 0; i < engine->weights.capacity; i++)
        if (entries[i].key && !tn_table_get(&kept, entries[i].key, entries[i].key_size))
            tn_release(&engine->heap, entries[i].value);
    engine->weights = kept;
}

static void refit_engine(void *argument) {
    refit *r = argument;
    tn_engine *engine = r->engine;
    pthread_mutex_lock(&engine->lock);
    tn_status status = tn_protect(plan_again, r);
    pthread_mutex_unlock(&engine->lock);
    if (!r->retired.network) {
        tn_check(status);
        return;
    }
    for (tn_context *context = engine->roster; context && status == TN_OK; context = context->next)
        tn_serve(context, forget_variants, context);

    pthread_mutex_lock(&engine->lock);
    if (tn_with_arena(release_unused_weights, engine) == TN_OK)
        tn_network_destroy(r->retired.network);
    tn_free_variants(r->retired_variants);
    pthread_mutex_unlock(&engine->lock);
    tn_check(status);
}

tn_status tn_engine_refit(tn_engine *engine, const tn_named_tensor *weights, int count) {
    if (!engine) return tn_error(TN_INVALID_ARGUMENT, "the engine is NULL");
    pthread_mutex_lock(&engine->roster_lock);
    tn_status status = tn_on_device(engine->device, refit_engine,
                                    &(refit){.engine = engine, .weights = weights, .count = count});
    pthread_mutex_unlock(&engine->roster_lock);
    return status;
}

tn_network *tn_engine_network(tn_engine *engine) {
    if (!engine) return NULL;
    pthread_mutex_lock(&engine->lock);
    tn_network *network = tn_network_retain(engine->fitted.network);
    pthread_mutex_unlock(&engine->lock);
    return network;
}
