// Takes all of the twin's memory from under a live engine, and gives it back piece by piece. Each
// call must be right or fail with TN_OUT_OF_MEMORY, and in the end all must be right. The first
// data set is to be small and the last large.
#include <stdio.h>
#include <string.h>

#include "driver.h"
#include "ledger.h"

typedef TN_VECTOR(void *) pieces;

// Adds pieces of `largest` bytes, and then ever smaller ones, until nothing is left.
static void fill_gpu(tn_arena *arena, pieces *held, size_t largest) {
    for (size_t size = largest; size >= 256; size /= 2)
        for (void *piece; (piece = take_gpu_memory(size));) TN_PUSH(arena, *held, piece);
}

static bool ran_out(tn_status status) {
    if (status != TN_OK && (status != TN_OUT_OF_MEMORY || !strstr(tn_last_error(), "memory")))
        give_up("status %d: %s", status, tn_last_error());
    return status != TN_OK;
}

// Each set runs three times: launched, recorded and replayed.
static int failed_runs(const trial *t, tn_context *context) {
    int failures = 0;
    for (int i = 0; i < 3 * t->sets.count; i++)
        failures += ran_out(check_set(t, context, i / 3, NULL));
    return failures;
}

static bool cannot_start(const trial *t, tn_engine *engine) {
    tn_context *context = NULL;
    bool failed = ran_out(tn_context_create(engine, NULL, &context)) || failed_runs(t, context);
    tn_context_destroy(context);
    return failed;
}

static bool cannot_build(const trial *t) {
    tn_engine *engine;
    bool failed = ran_out(build_engine(t, &engine)) || cannot_start(t, engine);
    tn_engine_destroy(engine);
    return failed;
}

void run_exhaustion(trial *t) {
    enter_gpu(t);
    tn_engine *engine;
    tn_context *context, *bystander;
    MUST(build_engine(t, &engine));
    MUST(tn_context_create(engine, NULL, &context));
    MUST(tn_context_create(engine, NULL, &bystander));
    MUST(check_set(t, context, 0, NULL));
    MUST(check_set(t, bystander, 0, NULL));

    // Each piece that is set aside is twice the one before, and the rest is given back last.
    pieces aside = {0}, rest = {0};
    for (size_t size = 1 << 12; size <= 1 << 29; size *= 2) {
        void *piece = take_gpu_memory(size);
        if (piece) TN_PUSH(&t->arena, aside, piece);
    }
    fill_gpu(&t->arena, &rest, (size_t)1 << 36);
    if (!ran_out(check_set(t, context, t->sets.count - 1, NULL)))
        give_up("the last data set ran on a full GPU");
    for (int step = 0; step <= aside.count + 1; step++) {
        // A context that has the memory for a size needs no more for it.
        for (int i = 0; i < 3; i++) MUST(check_set(t, bystander, 0, NULL));
        int runs = failed_runs(t, context);
        bool contexts = cannot_start(t, engine), builds = cannot_build(t);
        printf("{\"pieces_given_back\": %d, \"failed_runs\": %d, \"failed_contexts\": %d, "
               "\"failed_builds\": %d}\n",
               step, runs, contexts, builds);
        if (step < aside.count) give_gpu_memory(aside.items[step]);
        while (step == aside.count && rest.count) give_gpu_memory(rest.items[--rest.count]);
    }
    tn_context_destroy(bystander);
    tn_context_destroy(context);
    tn_engine_destroy(engine);
    if (count_holdings().driver_objects) give_up("some of the driver's objects leaked");
}
