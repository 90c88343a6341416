// Goes through each stage of an engine's life again and again, refusing its first request for
// memory, then its second, and so on: that one alone, and then all from it to the end of the call.
// The call must fail with TN_OUT_OF_MEMORY or do without. If it fails, it must work when it is made
// again. The answers must be right, and nothing may be left over.
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "driver.h"
#include "ledger.h"

#define SAVED "stress.tenon"
#define OWN_CACHE "cache"

typedef struct attempt {
    const trial *trial;
    tn_engine *standing; // one that outlasts the attempt
    int64_t granted;
    bool lasting;
    bool failed;
    tn_engine *engine;
    tn_context *context;
} attempt;

static void start_refusing(const attempt *a) {
    refuse_after(a->granted, a->lasting, a->trial->fine);
}

static bool ran_out(attempt *a, tn_status status) {
    if (has_refused()) stop_refusing();
    if (status == TN_OK) return false;
    if (status != TN_OUT_OF_MEMORY || !strstr(tn_last_error(), "memory") || a->failed ||
        !has_refused())
        give_up("status %d after %lld requests: %s", status, (long long)a->granted,
                tn_last_error());
    return a->failed = true;
}

#define PERSIST(a, call) while (ran_out(a, call))

static void check_first_set(attempt *a) {
    stop_refusing();
    if (!a->context) MUST(tn_context_create(a->engine, NULL, &a->context));
    MUST(check_set(a->trial, a->context, 0, NULL));
}

// GPU code stays, since it takes too long to make each time.
static void forget_tuning_and_host_code(void) {
    glob_t found = {0};
    glob(OWN_CACHE "/blobs/*.[13]", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) unlink(found.gl_pathv[i]);
    globfree(&found);
}

static void build(attempt *a) {
    if (a->trial->cold) forget_tuning_and_host_code();
    start_refusing(a);
    PERSIST(a, build_engine(a->trial, &a->engine));
    check_first_set(a);
}

// What a failure leaves is the old file, which must open.
static void save(attempt *a) {
    size_t size;
    char *text;
    start_refusing(a);
    ran_out(a, tn_engine_save(a->standing, SAVED));
    PERSIST(a, tn_engine_serialize(a->standing, NULL, 0, &size));
    PERSIST(a, tn_engine_describe(a->standing, &text));
    tn_text_destroy(text);
    stop_refusing();
    MUST(tn_engine_load(SAVED, &a->trial->runtime, &a->engine));
    check_first_set(a);
}

static void load(attempt *a) {
    start_refusing(a);
    PERSIST(a, tn_engine_load(SAVED, &a->trial->runtime, &a->engine));
    check_first_set(a);
}

// Each data set runs twice, which on a GPU records it.
static void run(attempt *a) {
    const trial *t = a->trial;
    MUST(build_engine(t, &a->engine));
    start_refusing(a);
    PERSIST(a, tn_context_create(a->engine, NULL, &a->context));
    for (int i = 0; i < 2 * t->sets.count && !has_refused(); i++)
        PERSIST(a, check_set(t, a->context, i / 2, NULL));
    check_first_set(a);
}

static void refit(attempt *a) {
    MUST(build_engine(a->trial, &a->engine));
    check_first_set(a);
    MUST(refit_neutral(a->trial, a->engine));
    start_refusing(a);
    PERSIST(a, refit_neutral(a->trial, a->engine));
    check_first_set(a);
}

// False if the stage made too few requests to meet the refusal.
static bool try_stage(void (*stage)(attempt *), attempt *a) {
    holdings before = count_holdings();
    stage(a);
    bool refused = has_refused();
    // Destroying cannot fail, so it must need nothing.
    if (!refused) refuse_after(0, true, true);
    tn_context_destroy(a->context);
    tn_engine_destroy(a->engine);
    stop_refusing();
    holdings after = count_holdings();
    // NVIDIA's libraries open files of their own when they are first used.
    if (!refused) after.descriptors = before.descriptors;
    if (memcmp(&before, &after, sizeof before) != 0)
        give_up("a leak after %lld requests: %lld blocks, %lld mappings, %lld descriptors and %lld "
                "of the driver's objects",
                (long long)a->granted, (long long)(after.blocks - before.blocks),
                (long long)(after.mappings - before.mappings),
                (long long)(after.descriptors - before.descriptors),
                (long long)(after.driver_objects - before.driver_objects));
    return refused;
}

static void watch_log(void *user, tn_severity severity, const char *message) {
    (void)user;
    if (severity == TN_WARNING && strstr(message, "dropped"))
        give_up("a shortage has cost the engine a kernel: %s", message);
}

void run_allocations(trial *t) {
    static const tn_hooks hooks = {.size = sizeof hooks, .log = watch_log};
    t->runtime.hooks = &hooks;
    if (t->cold) t->runtime.cache = OWN_CACHE;
    static const struct {
        const char *name;
        void (*run)(attempt *);
    } stages[] = {{"build", build}, {"save", save}, {"load", load}, {"run", run}, {"refit", refit}};
    enter_gpu(t);
    tn_engine *standing;
    MUST(build_engine(t, &standing));
    MUST(tn_engine_save(standing, SAVED));
    for (int i = 0; i < (t->cold ? 1 : TN_COUNT(stages) - !t->neutral); i++) {
        try_stage(stages[i].run, &(attempt){t, standing, .granted = INT64_MAX});
        int refusals = 0, errors = 0;
        for (;; refusals++) {
            attempt a = {t, standing, (int64_t)refusals / 2 * t->stride, .lasting = refusals % 2};
            if (!try_stage(stages[i].run, &a)) break;
            errors += a.failed;
        }
        printf("{\"stage\": \"%s\", \"refusals\": %d, \"errors\": %d}\n", stages[i].name, refusals,
               errors);
    }
    tn_engine_destroy(standing);
}
