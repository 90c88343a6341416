#include "timing.h"

#include "../report.h"
#include "../tensors.h"
#include "setup.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// CUDA's name for a stream that each thread has of its own.
#define THREAD_STREAM ((void *)2) // NOLINT(performance-no-int-to-ptr)

// With no transfers, runs are queued back to back in batches of this many.
enum { BATCH = 10 };

typedef struct upload {
    void *target;
    const void *source;
    size_t size;
} upload;

// One context and its thread.
typedef struct lane {
    const exec_options *options;
    tn_engine *engine;
    tn_context *context;
    upload *uploads;
    int upload_count;
    double begins; // when the warm-up ends
    pthread_t thread;

    pool memory;
    timings taken;
    const char *error;
} lane;

static double since(double start) {
    return 1e3 * (seconds_now() - start);
}

// ---- Setting up ----

static tn_status copy_inputs(const lane *l) {
    tn_status status = TN_OK;
    for (const upload *u = l->uploads; !status && u < l->uploads + l->upload_count; u++)
        status = tn_context_copy(l->context, u->target, TN_DEVICE_MEMORY, u->source, TN_HOST_MEMORY,
                                 u->size, THREAD_STREAM);
    return status ? status : tn_context_wait(l->context);
}

static bool move_to_device(lane *l, const tn_port *port) {
    const tn_tensor *bound;
    int count;
    if (port->kind != TN_TENSOR || port->type == TN_STRING) return true;
    if (!succeeded(tn_context_input(l->context, port->name, &bound, &count))) return false;
    tn_tensor moved = *bound;
    upload u = {NULL, bound->data, tn_type_bytes(bound->type, element_count(bound))};
    if (!succeeded(tn_engine_allocate(l->engine, u.size, &u.target))) return false;
    APPEND(&l->memory, l->uploads, l->upload_count, u);
    moved.data = u.target;
    moved.memory = TN_DEVICE_MEMORY;
    return succeeded(tn_context_set_input(l->context, port->name, &moved));
}

// The first run may compile, which is no part of a warm-up.
static bool open_lane(lane *l) {
    if (!succeeded(tn_context_create(l->engine, NULL, &l->context)) ||
        !bind_exec_inputs(l->options, l->engine, l->context))
        return false;
    for (int i = 0; i < tn_engine_input_count(l->engine); i++)
        if (tn_engine_device(l->engine) == TN_DEVICE_CUDA &&
            !move_to_device(l, tn_engine_input(l->engine, i)))
            return false;
    start_progress();
    bool ran = succeeded(copy_inputs(l)) && succeeded(tn_context_run(l->context, THREAD_STREAM)) &&
               succeeded(tn_context_wait(l->context));
    end_progress();
    return ran;
}

static void close_lane(lane *l) {
    tn_context_destroy(l->context);
    for (int i = 0; i < l->upload_count; i++) tn_engine_release(l->engine, l->uploads[i].target);
    pool_release(&l->memory);
}

// ---- Running ----

static tn_status fetch_outputs(const lane *l) {
    tn_status status = TN_OK;
    const tn_tensor *tensors;
    for (int i = 0; !status && i < tn_engine_output_count(l->engine); i++)
        status = tn_context_read_output(l->context, tn_engine_output(l->engine, i)->name, &tensors,
                                        NULL);
    return status;
}

static tn_status run_batch(lane *l) {
    bool on_gpu = tn_engine_device(l->engine) == TN_DEVICE_CUDA;
    bool transfers = on_gpu && !l->options->no_transfers;
    int count = on_gpu && !transfers && l->options->idle_ms == 0 ? BATCH : 1;
    double start = seconds_now(), compute[BATCH];
    run_times times = {.start = 1e3 * (start - l->begins)};
    tn_status status = transfers ? copy_inputs(l) : TN_OK;
    if (transfers) times.upload = since(start);
    if (!status) status = tn_context_time(l->context, count, compute);
    start = seconds_now();
    if (!status && transfers) status = fetch_outputs(l);
    if (transfers) times.download = since(start);
    tn_statistics statistics = {.size = sizeof statistics};
    if (!status) status = tn_context_statistics(l->context, &statistics);
    if (status) return status;

    times.enqueue = 1e-6 * (double)statistics.enqueue_nanoseconds;
    if (times.start < 0) l->taken.warm_ups += count;
    for (int i = 0; i < count && times.start >= 0; times.start += compute[i++]) {
        times.compute = compute[i];
        APPEND(&l->memory, l->taken.runs, l->taken.count, times);
    }
    return TN_OK;
}

static void *run_lane(void *argument) {
    lane *l = argument;
    const exec_options *options = l->options;
    while (!l->taken.count || l->taken.count < options->iterations ||
           seconds_now() - l->begins < options->duration) {
        if (run_batch(l) != TN_OK) {
            l->error = pool_format(&l->memory, "%s", tn_last_error());
            break;
        }
        if (options->idle_ms > 0) usleep((useconds_t)fmin(1e3 * options->idle_ms, 4e9));
    }
    return NULL;
}

static int compare_starts(const void *first, const void *second) {
    double a = ((const run_times *)first)->start, b = ((const run_times *)second)->start;
    return (a > b) - (a < b);
}

static bool run_lanes(const exec_options *options, lane *lanes, timings *taken) {
    double begins = seconds_now() + 1e-3 * options->warm_up_ms;
    for (int i = 0; i < options->streams; i++) lanes[i].begins = begins;
    int started = 0;
    while (started < options->streams &&
           pthread_create(&lanes[started].thread, NULL, run_lane, &lanes[started]) == 0)
        started++;
    for (int i = 0; i < started; i++) pthread_join(lanes[i].thread, NULL);
    if (started < options->streams) return fail("cannot start %d threads", options->streams);

    double ended = since(begins);
    for (const lane *l = lanes; l < lanes + started; l++) {
        if (l->error) return fail("%s", l->error);
        taken->warm_ups += l->taken.warm_ups;
        for (int i = 0; i < l->taken.count; i++)
            APPEND(options->memory, taken->runs, taken->count, l->taken.runs[i]);
    }
    if (!taken->count) return fail("no run was timed");
    qsort(taken->runs, (size_t)taken->count, sizeof *taken->runs, compare_starts);
    taken->seconds = 1e-3 * (ended - taken->runs[0].start);
    return true;
}

bool time_exec_runs(const exec_options *options, tn_engine *engine, timings *taken) {
    lane *lanes = pool_allocate(options->memory, (size_t)options->streams, sizeof *lanes);
    bool fine = true;
    for (int i = 0; i < options->streams; i++) {
        lanes[i] = (lane){.options = options, .engine = engine};
        fine = fine && open_lane(&lanes[i]);
    }
    fine = fine && run_lanes(options, lanes, taken);
    for (int i = 0; i < options->streams; i++) close_lane(&lanes[i]);
    return fine;
}

// ---- Reporting ----

typedef enum measure { LATENCY, ENQUEUE, UPLOAD, COMPUTE, DOWNLOAD, MEASURE_COUNT } measure;

static double measured(const run_times *run, measure which) {
    const double all[] = {run->upload + run->compute + run->download, run->enqueue, run->upload,
                          run->compute, run->download};
    return all[which];
}

static double total(const run_times *runs, int count, measure which) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += measured(&runs[i], which);
    return sum;
}

static int compare_numbers(const void *first, const void *second) {
    double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

static void print_measure(const exec_options *options, const timings *taken, measure which) {
    static const char *const titles[] = {"Latency", "Enqueue Time", "H2D Latency",
                                         "GPU Compute Time", "D2H Latency"};
    int count = taken->count;
    double *sorted = pool_allocate(options->memory, (size_t)count, sizeof *sorted);
    for (int i = 0; i < count; i++) sorted[i] = measured(&taken->runs[i], which);
    qsort(sorted, (size_t)count, sizeof *sorted, compare_numbers);
    start_line();
    printf("%s: min = %g ms, max = %g ms, mean = %g ms, median = %g ms", titles[which], sorted[0],
           sorted[count - 1], total(taken->runs, count, which) / count,
           (sorted[(count - 1) / 2] + sorted[count / 2]) / 2);
    for (int i = 0; i < options->percentiles.count; i++) {
        double percent = strtod(options->percentiles.items[i], NULL);
        int rank = (int)fmax(ceil(percent / 100 * count), 1);
        printf(", percentile(%g%%) = %g ms", percent, sorted[rank - 1]);
    }
    putchar('\n');
}

void print_timings(const exec_options *options, const timings *taken) {
    enum { MOST_LINES = 200 };
    say("Warmup completed %d queries over %g ms", taken->warm_ups, options->warm_up_ms);
    say("Timing trace has %d queries over %g s", taken->count, taken->seconds);
    say("=== Trace details ===");
    int each = options->average_runs;
    for (int line = 0; line < taken->count / each && line < MOST_LINES; line++) {
        const run_times *runs = taken->runs + (ptrdiff_t)line * each;
        say("Average on %d runs - GPU latency: %g ms - Host latency: %g ms (enqueue %g ms)", each,
            total(runs, each, COMPUTE) / each, total(runs, each, LATENCY) / each,
            total(runs, each, ENQUEUE) / each);
    }
    say("=== Performance summary ===");
    say("Throughput: %g qps", taken->count / taken->seconds);
    for (measure which = LATENCY; which < MEASURE_COUNT; which++)
        print_measure(options, taken, which);
    say("Total Host Walltime: %g s", taken->seconds);
    say("Total GPU Compute Time: %g s", 1e-3 * total(taken->runs, taken->count, COMPUTE));
}

void print_timings_json(FILE *stream, const timings *taken) {
    for (const run_times *run = taken->runs; run < taken->runs + taken->count; run++) {
        double uploaded = run->start + run->upload, computed = uploaded + run->compute;
        fprintf(stream,
                "%s { \"startEnqMs\": %.9g, \"endEnqMs\": %.9g, \"startH2dMs\": %.9g, "
                "\"endH2dMs\": %.9g, \"startComputeMs\": %.9g, \"endComputeMs\": %.9g, "
                "\"startD2hMs\": %.9g, \"endD2hMs\": %.9g, \"h2dMs\": %g, \"computeMs\": %g, "
                "\"d2hMs\": %g, \"latencyMs\": %g }\n",
                run == taken->runs ? "[" : ",", uploaded, uploaded + run->enqueue, run->start,
                uploaded, uploaded, computed, computed, computed + run->download, run->upload,
                run->compute, run->download, measured(run, LATENCY));
    }
    fputs("]\n", stream);
}
