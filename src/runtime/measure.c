// Timing, profiling and counting.
#include <math.h>
#include <string.h>

#include "runtime/execute.h"

static void time_calls(tn_queue *queue, tn_work *work, void *argument, int count,
                       double *milliseconds) {
    if (queue->device->backend->time) {
        queue->device->backend->time(queue, work, argument, count, milliseconds);
        return;
    }
    for (int i = 0; i < count; i++) {
        double start = tn_seconds();
        work(argument);
        milliseconds[i] = (tn_seconds() - start) * 1e3;
    }
}

static double time_work(tn_queue *queue, tn_work *work, void *argument) {
    double milliseconds;
    time_calls(queue, work, argument, 1, &milliseconds);
    return milliseconds;
}

typedef struct timing {
    tn_context *context;
    int count;
    double *milliseconds;
} timing;

// Whether a run has been made that leaves nothing to prepare or to stage.
static bool is_resident(const tn_context *context) {
    if (!context->has_run || !context->instances || context->shapes_changed) return false;
    for (int i = 0; i < tn_engine_input_count(context->engine); i++) {
        for (int item = 0; item < context->shapes[i].count; item++) {
            const tn_tensor *tensor = &context->shapes[i].tensors[item];
            if (tensor->memory != context->engine->device->memory || (uintptr_t)tensor->data % 16)
                return false;
        }
    }
    return true;
}

static void run_by_the_clock(void *argument) {
    const timing *t = argument;
    double start = tn_seconds();
    tn_run(t->context);
    t->context->enqueue_seconds += (tn_seconds() - start) / t->count;
}

static void time_runs(void *argument) {
    const timing *t = argument;
    if (t->count < 0 || (t->count && !t->milliseconds))
        tn_raise(TN_INVALID_ARGUMENT,
                 "the count is negative, or there is nowhere to put the times");
    if (!is_resident(t->context)) tn_run(t->context);
    t->context->resident = true;
    t->context->enqueue_seconds = 0;
    time_calls(t->context->queue, run_by_the_clock, argument, t->count, t->milliseconds);
    tn_raise_fault(t->context->queue, t->context->last_ir);
}

tn_status tn_context_time(tn_context *context, int count, double *milliseconds) {
    tn_status status = tn_serve(context, time_runs, &(timing){context, count, milliseconds});
    if (context) context->resident = false;
    return status;
}

typedef struct profiler {
    tn_context *context;
    void (*report)(void *user, const tn_step_profile *step);
    void *user;
    // The step at hand.
    const tn_step *step;
    const tn_frame *frame;
    int repeats;
    tn_recording *recording;
} profiler;

static void launch_repeatedly(void *argument) {
    const profiler *p = argument;
    for (int i = 0; i < p->repeats; i++) tn_launch_step(p->context->queue, p->step, p->frame);
}

static void replay_step(void *argument) {
    const profiler *p = argument;
    p->context->queue->device->backend->replay(p->context->queue, p->recording);
}

// One launch on a GPU is shorter than the timer's own cost, so a step is replayed several times
// over. A scatter may work in place, and can run only once.
static double time_step(profiler *p) {
    enum { REPEATS = 20 };
    tn_queue *queue = p->context->queue;
    const tn_backend *backend = queue->device->backend;
    p->repeats = 1;
    double once = time_work(queue, launch_repeatedly, p);
    if (!backend->record || p->step->primitive == TN_SCATTER_NODE) return once;
    int64_t launches = queue->launches;
    p->repeats = REPEATS;
    p->recording = backend->record(queue, NULL, launch_repeatedly, p);
    if (!p->recording) return once;
    replay_step(p);
    double all = time_work(queue, replay_step, p);
    backend->discard(queue->device, p->recording);
    queue->launches = launches;
    return all / REPEATS;
}

static double count_of(tn_dims shape, const int64_t *symbols) {
    double count = 1;
    for (int k = 0; k < shape.rank; k++) count *= (double)tn_evaluate_size(shape.at[k], symbols);
    return count;
}

static bool repeats_a_read(const tn_step *step, int index) {
    for (int i = 0; i < index; i++)
        if (step->reads.items[i] == step->reads.items[index]) return true;
    return false;
}

// A table counts for no more elements than the step makes.
static double bytes_moved(const tn_step *step, const int64_t *symbols) {
    double total = 0;
    for (int i = 0; i < step->reads.count + step->outputs.count; i++) {
        bool read = i < step->reads.count;
        if (read && repeats_a_read(step, i)) continue;
        const tn_value *value =
            read ? step->reads.items[i] : step->outputs.items[i - step->reads.count];
        double count = count_of(value->shape, symbols);
        if (read && i < 64 && step->tables >> i & 1)
            count = fmin(count, count_of(step->domain, symbols));
        total += count * tn_type_bits(value->storage) / 8;
    }
    return total;
}

static double peak_operations(const tn_device *device, const tn_step *step) {
    int bits = step->depth ? tn_type_bits(step->views[0].value->storage) : 0;
    return bits >= 8 && bits <= 32 ? device->peak_operations[bits / 16] : 0;
}

static const char *kernel_of(const tn_device *device, const tn_step *step, const int64_t *symbols) {
    if (!step->label) return tn_primitive_name(step->primitive);
    return device->backend->label_at ? device->backend->label_at(step, symbols) : step->label;
}

static void profile_step(void *state, tn_queue *queue, const tn_step *step, const tn_frame *frame) {
    profiler *p = state;
    p->step = step;
    p->frame = frame;
    tn_step_profile profile = {.size = sizeof profile,
                               .kernel = kernel_of(queue->device, step, frame->symbols),
                               .nodes = tn_step_nodes(&p->context->run_arena, step),
                               .milliseconds = time_step(p),
                               .bytes = bytes_moved(step, frame->symbols),
                               .operations = tn_step_operations(step, frame->symbols),
                               .peak_bytes = queue->device->peak_bytes,
                               .peak_operations = peak_operations(queue->device, step)};
    p->report(p->user, &profile);
}

tn_status tn_context_profile(tn_context *context,
                             void (*report)(void *user, const tn_step_profile *step), void *user) {
    if (!context || !report) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    profiler p = {.context = context, .report = report, .user = user};
    context->observer = profile_step;
    context->observer_state = &p;
    tn_status status = tn_serve(context, tn_run, context);
    context->observer = NULL;
    return status;
}

tn_status tn_context_statistics(const tn_context *context, tn_statistics *statistics) {
    if (!context || !statistics || statistics->size < sizeof statistics->size)
        return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL, or tn_statistics has no size");
    const tn_engine *engine = context->engine;
    tn_statistics ours = {.size = statistics->size,
                          .launches = context->launches,
                          .weight_bytes = engine->heap.bytes,
                          .context_bytes = context->heap.bytes,
                          .variants = engine->variant_count,
                          .compiler_calls = engine->device->compiler_calls,
                          .allocations = context->heap.allocations,
                          .enqueue_nanoseconds = (int64_t)(1e9 * context->enqueue_seconds)};
    memcpy(statistics, &ours, ours.size < sizeof ours ? ours.size : sizeof ours);
    return TN_OK;
}
