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

// This runs on the refitting thread, so it leaves alone what binding an input touches without the
// lock.
static void forget_variants(void *argument) {
    tn_context *context = argument;
    bool has_launched = context->last_ir != NULL;
    tn_drop_instances(context);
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
    tn_free_variants(r->retired_variants);
    tn_network_destroy(r->retired.network);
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
