// Many calls of mixed shapes, in rounds, with memory measured after each. Every round brings data
// sets that are new, and ends with the same ones, so that bounded caches end it alike. The first
// data sets are to be the largest, and to need every variant.
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/threads.h"
#include "driver.h"
#include "ledger.h"

enum { ROUNDS = 10, COMMON_SETS = 32, CLOSING_SETS = 96, CHECKED_ONE_IN = 16 };

typedef struct caller {
    const trial *trial;
    tn_context *context;
    void *stream;
    int number, round;
    pthread_t thread;
} caller;

static void *call(void *argument) {
    const caller *c = argument;
    const trial *t = c->trial;
    uint64_t known = (uint64_t)t->sets.count * (uint64_t)(ROUNDS + c->round) / ROUNDS / 2;
    for (int i = 0; i < t->calls / ROUNDS / t->threads; i++) {
        tn_hash dice = tn_hash_integer((tn_hash){(uint64_t)c->number, (uint64_t)c->round}, i);
        int set = (int)(dice.low % (dice.high % 4 ? COMMON_SETS : known));
        MUST((i % CHECKED_ONE_IN ? start_set : check_set)(t, c->context, set, c->stream));
    }
    // Twice, so that each is recorded.
    for (int i = 0; i < 2 * CLOSING_SETS; i++) MUST(check_set(t, c->context, i / 2, c->stream));
    return NULL;
}

static long long resident_bytes(void) {
    char line[128] = "", *rest;
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file || !fgets(line, sizeof line, file)) give_up("cannot read /proc/self/statm");
    fclose(file);
    (void)strtoll(line, &rest, 10);
    return strtoll(rest, NULL, 10) * sysconf(_SC_PAGESIZE);
}

// What the whole process has from malloc, NVIDIA's libraries included. Where resident memory grows
// and this does not, no heap block has leaked.
static long long heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return (long long)heap.uordblks + (long long)heap.hblkhd;
}

static void report(const trial *t, const caller *callers, int round, double seconds) {
    tn_statistics statistics = {.size = sizeof statistics};
    long long device = 0;
    for (int i = 0; i < t->threads; i++) {
        MUST(tn_context_statistics(callers[i].context, &statistics));
        device += statistics.context_bytes;
    }
    holdings held = count_holdings();
    printf("{\"calls\": %d, \"seconds\": %.1f, \"host\": %lld, \"heap\": %lld, \"resident\": %lld, "
           "\"device\": %lld, \"card\": %lld, \"driver_objects\": %lld, \"descriptors\": %lld}\n",
           t->calls / ROUNDS * round, seconds, (long long)held.bytes, heap_bytes(),
           resident_bytes(), device + statistics.weight_bytes, (long long)gpu_bytes_in_use(),
           (long long)held.driver_objects, (long long)held.descriptors);
}

void run_calls(trial *t) {
    if (t->sets.count < 2 * CLOSING_SETS) give_up("the case needs %d data sets", 2 * CLOSING_SETS);
    enter_gpu(t);
    tn_engine *engine;
    MUST(build_engine(t, &engine));
    caller *callers = TN_NEW(&t->arena, caller, t->threads);
    for (int i = 0; i < t->threads; i++) {
        callers[i] = (caller){t, .stream = create_stream(), .number = i};
        MUST(tn_context_create(engine, NULL, &callers[i].context));
    }
    double start = tn_seconds();
    for (int round = 1; round <= ROUNDS; round++) {
        for (int i = 0; i < t->threads; i++) {
            callers[i].round = round;
            if (pthread_create(&callers[i].thread, NULL, call, &callers[i])) give_up("no thread");
        }
        for (int i = 0; i < t->threads; i++) pthread_join(callers[i].thread, NULL);
        report(t, callers, round, tn_seconds() - start);
    }
    for (int i = 0; i < t->threads; i++) {
        tn_context_destroy(callers[i].context);
        destroy_stream(callers[i].stream);
    }
    tn_engine_destroy(engine);
}
