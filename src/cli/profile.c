#include "profile.h"

#include "files.h"
#include "report.h"
#include "unicode.h"

#include <stdlib.h>
#include <string.h>

enum { KERNEL_COLUMNS = 32, NODE_COLUMNS = 72, SHOWN_KERNELS = 20 };

typedef struct collector {
    pool *memory;
    profile *taken;
} collector;

static void collect_step(void *user, const tn_step_profile *step) {
    collector *into = user;
    tn_step_profile copy = *step;
    copy.kernel = pool_format(into->memory, "%s", step->kernel ? step->kernel : "");
    copy.nodes = pool_format(into->memory, "%s", step->nodes ? step->nodes : "");
    APPEND(into->memory, into->taken->steps, into->taken->count, copy);
}

bool take_profile(pool *memory, tn_context *context, profile *taken) {
    *taken = (profile){0};
    return succeeded(tn_context_profile(context, collect_step, &(collector){memory, taken}));
}

// ---- Tables ----

static void print_heading(const char *first, const char *last) {
    printf("%6s %10s %6s %8s %5s %9s %5s  %-*s%s\n", first, "ms", "share", "GB/s", "peak",
           "GFLOP/s", "peak", *last ? KERNEL_COLUMNS + 1 : 0, "kernel", last);
}

static void print_rate(int columns, double amount, double milliseconds, double peak) {
    double rate = milliseconds > 0 ? amount / milliseconds * 1e3 : 0;
    if (rate > 0)
        printf(" %*.1f", columns, rate * 1e-9);
    else
        printf(" %*s", columns, "-");
    if (rate > 0 && peak > 0)
        printf(" %4.0f%%", 100 * rate / peak);
    else
        printf(" %5s", "-");
}

static void print_row(int number, const tn_step_profile *step, double total_ms) {
    printf("%6d %10.4f %5.1f%%", number, step->milliseconds,
           total_ms > 0 ? 100 * step->milliseconds / total_ms : 0);
    print_rate(8, step->bytes, step->milliseconds, step->peak_bytes);
    print_rate(9, step->operations, step->milliseconds, step->peak_operations);
    if (step->nodes)
        printf("  %-*s %.*s%s\n", KERNEL_COLUMNS, step->kernel, NODE_COLUMNS, step->nodes,
               strlen(step->nodes) > NODE_COLUMNS ? "..." : "");
    else
        printf("  %s\n", step->kernel);
}

typedef struct kernel_total {
    tn_step_profile sum;
    int calls;
} kernel_total;

static int compare_totals(const void *first, const void *second) {
    double a = ((const kernel_total *)first)->sum.milliseconds;
    double b = ((const kernel_total *)second)->sum.milliseconds;
    return (a < b) - (a > b);
}

static void print_totals(pool *memory, const profile *taken, double total_ms) {
    kernel_total *totals = pool_allocate(memory, taken->count, sizeof *totals);
    int count = 0;
    for (int i = 0; i < taken->count; i++) {
        const tn_step_profile *step = &taken->steps[i];
        int at = 0;
        while (at < count && strcmp(totals[at].sum.kernel, step->kernel) != 0) at++;
        if (at == count) totals[count++].sum.kernel = step->kernel;
        totals[at].calls++;
        totals[at].sum.peak_bytes = step->peak_bytes;
        totals[at].sum.peak_operations = step->peak_operations;
        totals[at].sum.milliseconds += step->milliseconds;
        totals[at].sum.bytes += step->bytes;
        totals[at].sum.operations += step->operations;
    }
    qsort(totals, count, sizeof *totals, compare_totals);
    print_heading("calls", "");
    for (int i = 0; i < count && i < SHOWN_KERNELS; i++)
        print_row(totals[i].calls, &totals[i].sum, total_ms);
}

void print_profile(pool *memory, const profile *taken) {
    double total_ms = 0;
    for (int i = 0; i < taken->count; i++) total_ms += taken->steps[i].milliseconds;
    print_heading("step", "nodes");
    for (int i = 0; i < taken->count; i++) print_row(i, &taken->steps[i], total_ms);
    putchar('\n');
    print_totals(memory, taken, total_ms);
    printf("\n%d steps take %.4g ms when each is timed apart\n\n", taken->count, total_ms);
}

// ---- JSON ----

static void print_text_field(FILE *stream, const char *name, const char *text) {
    fprintf(stream, "\"%s\": ", name);
    print_quoted(stream, text, strlen(text));
    fputs(", ", stream);
}

static void print_work_fields(FILE *stream, const tn_step_profile *step) {
    print_text_field(stream, "nodes", step->nodes);
    fprintf(stream, "\"bytes\": %.0f, \"operations\": %.0f", step->bytes, step->operations);
    if (step->peak_bytes > 0) fprintf(stream, ", \"peak_bytes\": %.0f", step->peak_bytes);
    if (step->peak_operations > 0)
        fprintf(stream, ", \"peak_operations\": %.0f", step->peak_operations);
}

void print_profile_json(FILE *stream, const profile *taken) {
    fputc('[', stream);
    for (int i = 0; i < taken->count; i++) {
        fputs(i ? ",\n    {" : "\n    {", stream);
        print_text_field(stream, "kernel", taken->steps[i].kernel);
        fprintf(stream, "\"ms\": %.6g, ", taken->steps[i].milliseconds);
        print_work_fields(stream, &taken->steps[i]);
        fputc('}', stream);
    }
    fputs("\n  ]", stream);
}

bool save_trace(pool *memory, const char *path, const profile *taken) {
    output_file file;
    if (!create_file(memory, path, &file)) return false;
    fputs("{\"displayTimeUnit\": \"ns\", \"traceEvents\": [", file.stream);
    double start_ns = 0; // whole numbers, so that rounding never makes two steps overlap
    for (int i = 0; i < taken->count; i++) {
        double duration_ns = (double)(int64_t)(taken->steps[i].milliseconds * 1e6);
        fputs(i ? ",\n  {" : "\n  {", file.stream);
        print_text_field(file.stream, "name", taken->steps[i].kernel);
        fprintf(file.stream,
                "\"ph\": \"X\", \"pid\": 1, \"tid\": 1, \"ts\": %.3f, \"dur\": %.3f, \"args\": {",
                start_ns / 1000, duration_ns / 1000);
        print_work_fields(file.stream, &taken->steps[i]);
        fputs("}}", file.stream);
        start_ns += duration_ns;
    }
    fputs("\n]}\n", file.stream);
    return commit_file(&file);
}
