// Times a step's routines as a real run would meet them. Each is recorded as a chain of dependent
// launches, whose activations stay in L2 while each launch reads another copy of the weights, which
// have been pushed out of it, and may prefetch the next. Rounds visit every routine in turn, so a
// drifting clock favours none.
#include <math.h>
#include <string.h>

#include "backend/cuda/routine.h"
#include "backend/cuda/sample.h"

enum { ROUNDS = 5, LONGEST_CHAIN = 16, ALIGNMENT = 256 };

// A routine this many times slower than the best is timed no further.
#define HOPELESS 1.5
// Beside this many milliseconds, the cost of a launch does not show, and one plain run tells
// enough.
#define LONG_RUN 1.0
// How many milliseconds a plain run may take beyond its time in a chain.
#define LAUNCH_NOISE 0.02

typedef struct bench bench;

typedef struct trial {
    bench *bench;
    tn_routine *routine;
    tn_sample samples[2]; // of the output, and of any byproduct
    tn_recording *recording;
    double milliseconds; // of one launch, at best
} trial;

struct bench {
    tn_arena *arena;
    tn_cuda_queue *queue;
    const tn_step *step;
    const int64_t *symbols;
    const char *title;
    tn_routines routines;
    tn_routine *definition;

    char *memory;
    char *flush; // as large as L2
    int chain, copies;
    tn_frame frames[LONGEST_CHAIN]; // one for each copy of the weights
    trial *trials;                  // for the routines, and then for the definition
    tn_routine *fastest;
    double *milliseconds;
};

static size_t bytes_of(const bench *b, const tn_value *value) {
    return (size_t)tn_evaluate_size(tn_stored_bytes(value), b->symbols);
}

static size_t padded(size_t bytes) {
    return (bytes / ALIGNMENT + 1) * ALIGNMENT;
}

static void close_bench(void *argument) {
    const bench *b = argument;
    b->queue->device->driver.cuStreamSynchronize(b->queue->base.stream);
    for (int i = 0; i < b->routines.count; i++)
        tn_cuda_discard(b->queue->base.device, b->trials[i].recording);
    tn_cuda_release(b->queue->base.device, b->memory);
}

// ---- Operands ----

// Memory holds the flush, the workspace, the activations and then each copy of the weights.
static bool lay_out(bench *b) {
    const tn_step *step = b->step;
    tn_queue *queue = &b->queue->base;
    tn_values values = {0};
    for (int i = 0; i < step->reads.count; i++) TN_PUSH(b->arena, values, step->reads.items[i]);
    for (int i = 0; i < step->outputs.count; i++) TN_PUSH(b->arena, values, step->outputs.items[i]);
    size_t sizes[2] = {0}, *offsets = TN_NEW(b->arena, size_t, values.count); // by `fixed`
    int buffer_count = 0;
    for (int i = 0; i < values.count; i++) {
        const tn_value *value = values.items[i];
        offsets[i] = sizes[value->fixed];
        sizes[value->fixed] += padded(bytes_of(b, value));
        if (value->buffer >= buffer_count) buffer_count = value->buffer + 1;
    }

    size_t cache = padded((size_t)b->queue->device->cache_bytes),
           workspace = padded(tn_most_workspace(b->routines, b->symbols));
    double operations = tn_step_operations(step, b->symbols);
    b->chain = operations < 1e10 ? LONGEST_CHAIN : operations < 1e11 ? 6 : 2;
    for (b->copies = 1; b->copies < b->chain && (size_t)b->copies * sizes[1] < 2 * cache;)
        b->copies++;
    b->memory = tn_cuda_allocate(queue->device,
                                 cache + workspace + sizes[0] + (size_t)b->copies * sizes[1]);
    if (!b->memory) return false;

    b->flush = b->memory;
    char *activations = b->memory + cache + workspace, *weights = activations + sizes[0];
    int64_t *symbols =
        TN_COPY(b->arena, int64_t, b->symbols, step->outputs.items[0]->ir->symbols.count);
    for (int copy = 0; copy < b->copies; copy++) {
        char *starts[2] = {activations, weights + (size_t)copy * sizes[1]};
        tn_frame *frame = &b->frames[copy];
        *frame = (tn_frame){TN_NEW(b->arena, void *, buffer_count), symbols,
                            .workspace = b->memory + cache};
        for (int i = 0; i < values.count; i++) {
            const tn_value *value = values.items[i];
            char *address = frame->buffers[value->buffer] = starts[value->fixed] + offsets[i];
            if (copy == 0 && i < step->reads.count)
                tn_invent_contents(b->arena, queue, step, value, b->symbols, address,
                                   bytes_of(b, value));
        }
        if (copy)
            tn_cuda_copy(queue, starts[1], TN_DEVICE_MEMORY, weights, TN_DEVICE_MEMORY, sizes[1]);
    }
    return true;
}

static void fill(const bench *b, void *memory, unsigned char byte, size_t bytes) {
    if (bytes)
        TN_DRIVER(b->queue->device, cuMemsetD8Async, memory, byte, bytes, b->queue->base.stream);
}

// ---- Trials ----

// Drops the routine if `work` fails. A kernel that faults leaves the context unusable, and that
// raises.
static void attempt(trial *t, tn_work *work) {
    const bench *b = t->bench;
    if (t->routine->readiness != TN_READY) return;
    tn_status status = tn_protect(work, t);
    if (status == TN_OK) return;
    if (b->queue->device->driver.cuStreamSynchronize(b->queue->base.stream) != 0) {
        tn_error_note("while timing %s for a %s; TENON_CUDA_SKIP can leave it out",
                      t->routine->candidate.label, b->title);
        tn_reraise(status);
    }
    tn_drop_routine(b->queue->device, t->routine, status);
}

static int sampled_outputs(const bench *b) {
    return b->step->byproduct ? 2 : 1;
}

static void run_once(void *argument) {
    trial *t = argument;
    bench *b = t->bench;
    tn_value *const *outputs = b->step->outputs.items;
    void *const *buffers = b->frames[0].buffers;
    // All ones is NaN, which shows any element that is left unwritten.
    for (int i = 0; i < sampled_outputs(b); i++)
        fill(b, buffers[outputs[i]->buffer], 0xff, bytes_of(b, outputs[i]));
    fill(b, b->queue->counters, 0, TN_CUDA_COUNTERS * sizeof(unsigned));
    tn_cuda_wait(&b->queue->base);
    tn_launch_routine(b->queue, t->routine, &b->frames[0], (tn_cue){0});
    for (int i = 0; i < sampled_outputs(b); i++)
        t->samples[i] = tn_take_sample(b->arena, &b->queue->base, outputs[i]->storage,
                                       buffers[outputs[i]->buffer], bytes_of(b, outputs[i]));
}

static bool is_sampled(const trial *t) {
    return t->samples[sampled_outputs(t->bench) - 1].elements;
}

// The first distance between their samples that rounding cannot explain, or else 0.
static double discord(const trial *a, const trial *b) {
    for (int i = 0; i < sampled_outputs(a->bench); i++) {
        double distance = tn_sample_distance(a->samples[i], b->samples[i]);
        if (distance > tn_sample_tolerance(a->samples[i].type)) return distance;
    }
    return 0;
}

static bool agree(const trial *a, const trial *b) {
    return is_sampled(a) && is_sampled(b) && discord(a, b) == 0;
}

static int supporters(const bench *b, const trial *t) {
    int count = 0;
    for (int i = 0; i < b->routines.count; i++) count += agree(t, &b->trials[i]);
    return count;
}

// The definition if any routine agrees with it or there is no second opinion; else the first
// routine that the most agree with.
static const trial *find_consensus(const bench *b) {
    const trial *definition = &b->trials[b->routines.count], *best = NULL;
    if (supporters(b, definition) > 0) return definition;
    int most = 0;
    for (int i = 0; i < b->routines.count && most * 2 <= b->routines.count; i++) {
        int count = supporters(b, &b->trials[i]);
        if (count > most) best = &b->trials[i];
        if (count > most) most = count;
    }
    if (!best || !is_sampled(definition)) return best;
    if (most == 1) return definition;
    tn_log(b->queue->device->base.hooks, TN_WARNING,
           "%s: WRONG OUTPUT somewhere: no candidate agrees with %s; %s is %.3g from it", b->title,
           definition->routine->candidate.label, best->routine->candidate.label,
           discord(best, definition));
    return best;
}

static bool find_rounding_reduce(void *found, tn_expr *x) {
    *(bool *)found |= x->op == TN_REDUCE && tn_is_float(x->type) &&
                      (x->detail == TN_ADD || x->detail == TN_MULTIPLY);
    return x->holds & TN_HAS_REDUCE;
}

// A map's forms add in different orders, and what follows may magnify that without bound.
static bool should_agree(const tn_step *step) {
    bool rounds = false;
    if (step->primitive == TN_MAP_NODE) tn_visit(step->body, find_rounding_reduce, &rounds);
    return !rounds;
}

static void drop_dissenters(const bench *b) {
    const trial *consensus = find_consensus(b);
    for (int i = 0; consensus && i < b->routines.count; i++) {
        const trial *t = &b->trials[i];
        if (t->routine->readiness != TN_READY || agree(t, consensus)) continue;
        tn_error(TN_INTERNAL,
                 "WRONG OUTPUT for a %s, at a relative distance of %.3g from that of %s", b->title,
                 discord(t, consensus), consensus->routine->candidate.label);
        tn_drop_routine(b->queue->device, t->routine, TN_INTERNAL);
    }
}

static void launch_once(void *argument) {
    const trial *t = argument;
    tn_launch_routine(t->bench->queue, t->routine, &t->bench->frames[0], (tn_cue){0});
}

// The second launch is queued while the first runs, so the host's delay is not in its time.
static void time_plainly(void *argument) {
    trial *t = argument;
    double times[2];
    tn_cuda_time(&t->bench->queue->base, launch_once, t, 2, times);
    t->milliseconds = fmin(times[0], times[1]);
}

static void launch_chain(void *argument) {
    const trial *t = argument;
    const bench *b = t->bench;
    for (int i = 0; i < b->chain; i++) {
        tn_cue cue =
            tn_cue_for(TN_PACE_PLAIN, tn_weights_of(b->step), &b->frames[(i + 1) % b->copies]);
        tn_launch_routine(b->queue, t->routine, &b->frames[i % b->copies], cue);
    }
}

static void replay_chain(void *argument) {
    const trial *t = argument;
    tn_cuda_replay(&t->bench->queue->base, t->recording);
}

// A graph's first replay also uploads it, so that one is not timed.
static void record_chain(void *argument) {
    trial *t = argument;
    tn_queue *queue = &t->bench->queue->base;
    t->recording = tn_cuda_record(queue, NULL, launch_chain, t);
    replay_chain(t);
    tn_cuda_wait(queue);
}

static void time_chain(void *argument) {
    trial *t = argument;
    const bench *b = t->bench;
    // Twice, so that the GPU is still busy when the graph arrives and the host's delay is not
    // timed.
    for (int i = 0; i < 2; i++) fill(b, b->flush, 0, (size_t)b->queue->device->cache_bytes);
    double milliseconds;
    tn_cuda_time(&b->queue->base, replay_chain, t, 1, &milliseconds);
    t->milliseconds = fmin(t->milliseconds, milliseconds / b->chain);
}

static const trial *best_trial(const bench *b) {
    const trial *best = NULL;
    for (const trial *t = b->trials; t < b->trials + b->routines.count; t++)
        if (t->routine->readiness == TN_READY && (!best || t->milliseconds < best->milliseconds))
            best = t;
    return best;
}

static void time_chains(const bench *b) {
    double slowest = HOPELESS * best_trial(b)->milliseconds + LAUNCH_NOISE;
    for (trial *t = b->trials; t < b->trials + b->routines.count; t++) {
        if (t->milliseconds <= slowest) attempt(t, record_chain);
        if (t->recording) t->milliseconds = INFINITY;
    }
    for (int round = 0; round < ROUNDS; round++) {
        const trial *leader = best_trial(b);
        double limit = leader && round >= 2 ? HOPELESS * leader->milliseconds : INFINITY;
        for (int i = 0; i < b->routines.count; i++)
            if (b->trials[i].recording && b->trials[i].milliseconds <= limit)
                attempt(&b->trials[i], time_chain);
    }
}

static void run_bench(tn_arena *arena, void *argument) {
    bench *b = argument;
    const tn_hooks *hooks = b->queue->device->base.hooks;
    int count = b->routines.count;
    b->arena = arena;
    b->trials = TN_NEW(arena, trial, count + 1);
    for (int i = 0; i <= count; i++)
        b->trials[i] =
            (trial){b, i < count ? b->routines.items[i] : b->definition, .milliseconds = INFINITY};
    tn_defer(arena, close_bench, b);
    const char *title = b->title = tn_step_title(b->step, b->symbols);
    if (!lay_out(b)) {
        tn_log(hooks, TN_WARNING, "%s: the GPU has too little memory left to tune it", title);
        return;
    }

    for (int i = 0; i < count + (b->definition != NULL); i++) attempt(&b->trials[i], run_once);
    if (should_agree(b->step)) drop_dissenters(b);
    fill(b, b->queue->counters, 0, TN_CUDA_COUNTERS * sizeof(unsigned));
    for (int i = 0; i < count; i++) attempt(&b->trials[i], time_plainly);
    if (best_trial(b) && best_trial(b)->milliseconds < LONG_RUN) time_chains(b);

    const trial *best = best_trial(b);
    for (const trial *t = b->trials; t < b->trials + count; t++)
        if (t->routine->readiness == TN_READY)
            tn_log(hooks, TN_DEBUG, "%s: %8.2f us %c %s", title, t->milliseconds * 1000,
                   t == best ? '*' : ' ', t->routine->candidate.label);
    for (int i = 0; i < count; i++) b->milliseconds[i] = b->trials[i].milliseconds;
    b->fastest = best ? best->routine : NULL;
}

tn_routine *tn_fastest_routine(tn_cuda_queue *queue, tn_routines routines, tn_routine *definition,
                               const int64_t *symbols, double *milliseconds) {
    if (!routines.count) return NULL;
    bench b = {.queue = queue,
               .step = routines.items[0]->step,
               .symbols = symbols,
               .routines = routines,
               .definition = definition,
               .milliseconds = milliseconds};
    tn_check(tn_with_arena(run_bench, &b));
    return b.fastest;
}
