// Threads with a context each check every answer of one engine, whose variants are compiled as they
// go. Meanwhile the main thread does all else that a shared engine allows.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "base/hash.h"
#include "driver.h"

enum { CALLS_OF_A_CONTEXT = 48, REFITS = 3 };

typedef struct caller {
    const trial *trial;
    tn_engine *engine;
    pthread_barrier_t *start;
    _Atomic int64_t *calls; // of all threads
    int number;
    pthread_t thread;
} caller;

// Each data set is run a few times over, so that it is recorded and replayed.
static void *call(void *argument) {
    const caller *c = argument;
    const trial *t = c->trial;
    enter_gpu(t);
    // Half of the threads share the default stream.
    void *stream = c->number % 2 ? create_stream() : NULL;
    tn_context *context = NULL;
    pthread_barrier_wait(c->start);
    for (int i = 0; i < t->calls; i++) {
        if (i % CALLS_OF_A_CONTEXT == 0) {
            tn_context_destroy(context);
            MUST(tn_context_create(c->engine, NULL, &context));
        }
        uint64_t die = tn_hash_integer((tn_hash){(uint64_t)c->number, 0}, i / 3).low;
        MUST(check_set(t, context, (int)(die % (uint64_t)t->sets.count), stream));
        tn_statistics statistics = {.size = sizeof statistics};
        MUST(tn_context_statistics(context, &statistics));
        atomic_fetch_add_explicit(c->calls, 1, memory_order_relaxed);
    }
    tn_context_destroy(context);
    destroy_stream(stream);
    return NULL;
}

static void meddle(const trial *t, tn_engine *engine, _Atomic int64_t *calls) {
    for (int round = 1; round <= REFITS; round++) {
        int64_t due = (int64_t)t->threads * t->calls * round / (REFITS + 1);
        do {
            char *text;
            MUST(tn_engine_describe(engine, &text));
            tn_text_destroy(text);
            MUST(tn_engine_save(engine, "/dev/null"));
            usleep(20000);
        } while (atomic_load_explicit(calls, memory_order_relaxed) < due);
        MUST(refit_neutral(t, engine));
    }
}

static int64_t count_variants(tn_engine *engine) {
    tn_context *context;
    tn_statistics statistics = {.size = sizeof statistics};
    MUST(tn_context_create(engine, NULL, &context));
    MUST(tn_context_statistics(context, &statistics));
    tn_context_destroy(context);
    return statistics.variants;
}

void run_threads(trial *t) {
    enter_gpu(t);
    tn_engine *engine;
    MUST(build_engine(t, &engine));
    int64_t built = count_variants(engine);
    _Atomic int64_t calls = 0;
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, (unsigned)t->threads);
    caller *callers = TN_NEW(&t->arena, caller, t->threads);
    for (int i = 0; i < t->threads; i++) {
        callers[i] = (caller){t, engine, &start, &calls, .number = i};
        if (pthread_create(&callers[i].thread, NULL, call, &callers[i])) give_up("no thread");
    }
    meddle(t, engine, &calls);
    for (int i = 0; i < t->threads; i++) pthread_join(callers[i].thread, NULL);
    pthread_barrier_destroy(&start);
    long long ahead = built * (t->neutral ? 1 + REFITS : 1);
    printf("{\"right_answers\": %lld, \"variants_compiled_in_runs\": %lld}\n", (long long)calls,
           count_variants(engine) - ahead);
    tn_engine_destroy(engine);
}
