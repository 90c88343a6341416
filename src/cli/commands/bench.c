#include "../files.h"
#include "../inputs.h"
#include "../profile.h"
#include "../report.h"
#include "../tensors.h"
#include "commands.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { FEWEST_RUNS = 5, MOST_RUNS = 100000, FEWEST_WARM_UPS = 3 };
static const double default_seconds = 2, warm_up_share = 0.15;

typedef struct figures {
    const char *device;
    int runs;
    double median_ms, p99_ms, mean_ms, min_ms, max_ms;
    double build_seconds, first_run_seconds;
    tn_statistics statistics;
    size_t scratch_bytes;
} figures;

// The first run may compile, and the next ones capture a graph and raise the clocks. Gives the mean
// time of those.
static bool warm_up(tn_context *context, double seconds, figures *measured, double *mean_ms) {
    double start = seconds_now();
    start_progress();
    bool ran = succeeded(tn_context_run(context, NULL)) && succeeded(tn_context_wait(context));
    end_progress();
    measured->first_run_seconds = seconds_now() - start;

    start = seconds_now();
    for (int i = 0; ran && (i < FEWEST_WARM_UPS || seconds_now() - start < seconds); i++) {
        double one_ms = 0;
        ran = succeeded(tn_context_time(context, 1, &one_ms));
        *mean_ms += (one_ms - *mean_ms) / (i + 1);
    }
    return ran;
}

static int compare_times(const void *first, const void *second) {
    double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

static bool measure(const arguments *given, const model *opened, figures *measured) {
    *measured = (figures){.device = device_name(tn_engine_device(opened->engine)),
                          .build_seconds = opened->build_seconds,
                          .statistics.size = sizeof(tn_statistics)};
    double seconds = isnan(given->duration) ? default_seconds : given->duration, one_ms = 0;
    if (!warm_up(opened->context, seconds * warm_up_share, measured, &one_ms)) return false;

    int runs = given->runs;
    if (!runs) runs = (int)fmin(fmax(1000 * seconds / fmax(one_ms, 1e-3), FEWEST_RUNS), MOST_RUNS);
    double *times = pool_allocate(given->memory, runs, sizeof *times);
    if (!succeeded(tn_context_time(opened->context, runs, times))) return false;
    qsort(times, runs, sizeof *times, compare_times);
    measured->runs = runs;
    measured->median_ms = (times[(runs - 1) / 2] + times[runs / 2]) / 2;
    measured->p99_ms = times[((int64_t)runs * 99 + 99) / 100 - 1]; // by nearest rank
    measured->min_ms = times[0];
    measured->max_ms = times[runs - 1];
    for (int i = 0; i < runs; i++) measured->mean_ms += times[i] / runs;
    return succeeded(tn_context_scratch_size(opened->context, &measured->scratch_bytes)) &&
           succeeded(tn_context_statistics(opened->context, &measured->statistics));
}

static int64_t device_bytes(const figures *measured) {
    return measured->statistics.weight_bytes + measured->statistics.context_bytes;
}

static void print_figures(const figures *measured) {
    printf("device    %s\n", measured->device);
    printf("median    %.4g ms  (min %.4g, mean %.4g, p99 %.4g, over %d runs)\n",
           measured->median_ms, measured->min_ms, measured->mean_ms, measured->p99_ms,
           measured->runs);
    printf("launches  %" PRId64 "\nmemory    ", measured->statistics.launches);
    print_byte_count(stdout, (double)device_bytes(measured));
    fputs("  (weights ", stdout);
    print_byte_count(stdout, (double)measured->statistics.weight_bytes);
    printf(")\nbuild     %.2f s  (then %.2f s for the first run)\n", measured->build_seconds,
           measured->first_run_seconds);
}

static bool save_json(pool *memory, const char *path, const figures *measured,
                      const profile *steps) {
    output_file file;
    if (!create_file(memory, path, &file)) return false;
    const struct {
        const char *name;
        double value;
    } numbers[] = {
        {"median_ms", measured->median_ms},
        {"p99_ms", measured->p99_ms},
        {"mean_ms", measured->mean_ms},
        {"min_ms", measured->min_ms},
        {"max_ms", measured->max_ms},
        {"runs", measured->runs},
        {"launches", (double)measured->statistics.launches},
        {"device_bytes", (double)device_bytes(measured)},
        {"weight_bytes", (double)measured->statistics.weight_bytes},
        {"scratch_bytes", (double)measured->scratch_bytes},
        {"build_s", measured->build_seconds},
        {"first_run_s", measured->first_run_seconds},
    };
    fprintf(file.stream, "{\n  \"device\": \"%s\"", measured->device);
    for (int i = 0; i < COUNT_OF(numbers); i++)
        fprintf(file.stream, ",\n  \"%s\": %.15g", numbers[i].name, numbers[i].value);
    if (steps) {
        fputs(",\n  \"steps\": ", file.stream);
        print_profile_json(file.stream, steps);
    }
    fputs("\n}\n", file.stream);
    return commit_file(&file);
}

static bool measure_and_report(const arguments *given, model *opened) {
    figures measured;
    if (!check_output_path(given, given->json) || !check_output_path(given, given->trace) ||
        !open_context(given, given->operands.items[0], opened) ||
        !bind_given_inputs(given, opened) || !measure(given, opened, &measured))
        return false;

    profile steps = {0};
    if ((given->profile || given->trace) && !take_profile(given->memory, opened->context, &steps))
        return false;
    if (given->profile) print_profile(given->memory, &steps);
    print_figures(&measured);
    fflush(stdout);
    if (given->trace && !save_trace(given->memory, given->trace, &steps)) return false;
    return !given->json ||
           save_json(given->memory, given->json, &measured, given->profile ? &steps : NULL);
}

static int bench(const arguments *given) {
    model opened = {0};
    int status = measure_and_report(given, &opened) ? EXIT_SUCCESS : report_failure();
    close_model(&opened);
    return status;
}

const command bench_command = {
    .name = "bench",
    .operand = "MODEL",
    .usage = "[--inputs IN.npz] [--json OUT.json] [options]",
    .summary = "time a model",
    .description = "Warms a model up, then times whole inferences, with the inputs and outputs\n"
                   "resident on the device. With no --inputs, sensible ones are made up, at the\n"
                   "sizes that --shape gives.",
    .example = "model.onnx --precision fp16 --shape input_ids:32x128 --profile",
    .groups = BENCH_FLAGS | INPUT_FLAGS | COMPILER_FLAGS | DEVICE_FLAGS,
    .run = bench,
};
