#include "results.h"

#include "../match.h"
#include "../profile.h"
#include "../report.h"
#include "../tensors.h"
#include "../unicode.h"
#include "setup.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/debug.h>

static void print_name(FILE *stream, const char *name) {
    print_quoted(stream, name, strlen(name));
}

void print_dimensions(FILE *stream, const tn_tensor *tensor) {
    for (int k = 0; k < tensor->rank; k++)
        fprintf(stream, "%s%lld", k ? "x" : "", (long long)tensor->shape[k]);
    if (!tensor->rank) fputs("scalar", stream);
}

// ---- Outputs ----

typedef struct named_tensors {
    tn_named_tensor *items; // widened; a sequence's elements are NAME/0, NAME/1 and so on
    int count;
} named_tensors;

static bool read_outputs(pool *memory, const model *opened, named_tensors *outputs) {
    if (!succeeded(tn_context_run(opened->context, NULL))) return false;
    for (int i = 0; i < tn_engine_output_count(opened->engine); i++) {
        const tn_port *port = tn_engine_output(opened->engine, i);
        const tn_tensor *tensors;
        int count;
        if (!succeeded(tn_context_read_output(opened->context, port->name, &tensors, &count)))
            return false;
        for (int item = 0; item < count; item++) {
            tn_named_tensor output = {.name = holds_sequence(port)
                                                  ? pool_format(memory, "%s/%d", port->name, item)
                                                  : port->name};
            if (!widen_tensor(memory, &tensors[item], &output.tensor)) return false;
            APPEND(memory, outputs->items, outputs->count, output);
        }
    }
    return true;
}

// JSON has no spelling for these, so they are Python's.
static void print_json_element(FILE *stream, const tn_tensor *wide, int64_t index) {
    double real = wide->type == TN_FLOAT64 ? real_element(wide, index) : 0;
    if (isfinite(real))
        print_element(stream, wide, index, 9);
    else
        fputs(isnan(real) ? "NaN" : real > 0 ? "Infinity" : "-Infinity", stream);
}

static bool export_outputs(pool *memory, const char *path, named_tensors outputs) {
    output_file file;
    if (!create_file(memory, path, &file)) return false;
    fputc('[', file.stream);
    for (const tn_named_tensor *x = outputs.items; x < outputs.items + outputs.count; x++) {
        fputs(x == outputs.items ? "\n  { \"name\": " : ",\n  { \"name\": ", file.stream);
        print_name(file.stream, x->name);
        fputs(", \"dimensions\": \"", file.stream);
        print_dimensions(file.stream, &x->tensor);
        fputs("\", \"values\": [", file.stream);
        for (int64_t i = 0, count = element_count(&x->tensor); i < count; i++) {
            if (i) fputs(", ", file.stream);
            print_json_element(file.stream, &x->tensor, i);
        }
        fputs("] }", file.stream);
    }
    fputs("\n]\n", file.stream);
    return commit_file(&file);
}

bool report_outputs(const exec_options *options, const model *opened) {
    named_tensors outputs = {0};
    if (!options->dump_output && !options->export_output) return true;
    if (!read_outputs(options->memory, opened, &outputs)) return false;
    if (options->dump_output) say("Output Tensors:");
    for (int i = 0; options->dump_output && i < outputs.count; i++) {
        const tn_tensor *tensor = &outputs.items[i].tensor;
        start_line();
        printf("%s: (", outputs.items[i].name);
        print_dimensions(stdout, tensor);
        puts(")");
        start_line();
        for (int64_t k = 0, count = element_count(tensor); k < count; k++) {
            if (k) putchar(' ');
            print_element(stdout, tensor, k, 6);
        }
        putchar('\n');
    }
    return !options->export_output ||
           export_outputs(options->memory, options->export_output, outputs);
}

bool check_reference_outputs(const exec_options *options, const model *opened, bool *differ) {
    port_list ports = output_ports(options->memory, opened->engine);
    if (!options->reference_outputs.count) return true;
    if (!check_names("loadRefOutputs", options->reference_outputs, ports) ||
        !succeeded(tn_context_run(opened->context, NULL)))
        return false;
    for (int i = 0; i < ports.count; i++) {
        const char *name = ports.items[i]->name;
        const char *path = setting_for(options->reference_outputs, name);
        const tn_tensor *found;
        int count;
        if (!path) continue;
        if (!succeeded(tn_context_read_output(opened->context, name, &found, &count))) return false;
        if (count != 1) return fail("output '%s' is not one tensor", name);
        tn_tensor expected = *found;
        if (!read_raw_tensor(options->memory, path, name, &expected)) return false;
        if (values_match(stdout, name, found, 1, &(value){true, 1, &expected}, false,
                         (tolerance){options->rtol, options->atol}))
            say("Output %s matches its reference", name);
        else
            *differ = true;
    }
    return true;
}

// ---- Inner tensors ----

typedef struct saving {
    pool *memory;
    const char *path;
    bool saved;
} saving;

static bool save_tap(void *user, const tn_tap *tap) {
    saving *s = user;
    output_file file;
    if (tap->count != 1 || tap->tensors->type == TN_STRING)
        return s->saved = fail("'%s' is not one tensor of numbers", tap->name);
    if (!create_file(s->memory, s->path, &file)) return s->saved = false;
    size_t size = tn_type_bytes(tap->tensors->type, element_count(tap->tensors));
    if (size) fwrite(tap->tensors->data, 1, size, file.stream);
    return s->saved = commit_file(&file);
}

bool save_inner_tensors(const exec_options *options, const model *opened) {
    for (int i = 0; i < options->save_tensors.count; i++) {
        const setting *wanted = &options->save_tensors.items[i];
        saving s = {options->memory, wanted->value, true};
        tn_status status = tn_context_tap(opened->context, &wanted->name, 1, save_tap, &s);
        if (!s.saved || !succeeded(status)) return false;
    }
    return true;
}

// ---- Steps ----

enum { PROFILES = 5 };

typedef struct step {
    const char *name, *kernel;
    double total, median; // milliseconds
} step;

typedef struct step_list {
    step *items;
    int count;
    double total;
} step_list;

static int compare_times(const void *first, const void *second) {
    double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

static bool profile_steps(pool *memory, tn_context *context, step_list *steps) {
    profile taken[PROFILES] = {0};
    for (int p = 0; p < PROFILES; p++)
        if (!take_profile(memory, context, &taken[p])) return false;
    for (int i = 0; i < taken[0].count; i++) {
        const tn_step_profile *first = &taken[0].steps[i];
        step made = {*first->nodes ? first->nodes : first->kernel, first->kernel, 0, 0};
        double times[PROFILES];
        for (int p = 0; p < PROFILES; p++)
            made.total += times[p] = i < taken[p].count ? taken[p].steps[i].milliseconds : 0;
        qsort(times, PROFILES, sizeof *times, compare_times);
        made.median = times[PROFILES / 2];
        steps->total += made.total;
        APPEND(memory, steps->items, steps->count, made);
    }
    return true;
}

static double share(const step_list *steps, const step *s) {
    return steps->total > 0 ? 100 * s->total / steps->total : 0;
}

static void print_step_times(const step_list *steps) {
    say("=== Profile (%d iterations ) ===", PROFILES);
    say("%11s %12s %12s %9s   %s", "Time(ms)", "Avg.(ms)", "Median(ms)", "Time(%)", "Layer");
    for (const step *s = steps->items; s < steps->items + steps->count; s++)
        say("%11.2f %12.4f %12.4f %9.1f   %s", s->total, s->total / PROFILES, s->median,
            share(steps, s), s->name);
    say("%11.2f %12.4f %12s %9.1f   Total", steps->total, steps->total / PROFILES, "", 100.0);
}

static bool export_step_times(pool *memory, const char *path, const step_list *steps) {
    output_file file;
    if (!create_file(memory, path, &file)) return false;
    fprintf(file.stream, "[\n  { \"count\": %d }", PROFILES);
    for (const step *s = steps->items; s < steps->items + steps->count; s++) {
        fputs(",\n  { \"name\": ", file.stream);
        print_name(file.stream, s->name);
        fprintf(file.stream,
                ", \"timeMs\": %g, \"averageMs\": %g, \"medianMs\": %g, \"percentage\": %g }",
                s->total, s->total / PROFILES, s->median, share(steps, s));
    }
    fputs("\n]\n", file.stream);
    return commit_file(&file);
}

static bool export_layers(pool *memory, const char *path, const step_list *steps,
                          const tn_engine *engine) {
    output_file file;
    if (!create_file(memory, path, &file)) return false;
    fputs("{\"Layers\": [", file.stream);
    for (int i = 0; i < steps->count; i++) {
        fputs(i ? ",\n  { \"Name\": " : "\n  { \"Name\": ", file.stream);
        print_name(file.stream, steps->items[i].name);
        fputs(", \"TacticName\": ", file.stream);
        print_name(file.stream, steps->items[i].kernel);
        fputs(" }", file.stream);
    }
    fputs("\n], \"Bindings\": [", file.stream);
    int inputs = tn_engine_input_count(engine);
    for (int i = 0; i < inputs + tn_engine_output_count(engine); i++) {
        if (i) fputs(", ", file.stream);
        print_name(file.stream, i < inputs ? tn_engine_input(engine, i)->name
                                           : tn_engine_output(engine, i - inputs)->name);
    }
    fputs("]}\n", file.stream);
    return commit_file(&file);
}

bool report_steps(const exec_options *options, const model *opened) {
    pool *memory = options->memory;
    step_list steps = {0};
    if (!(options->dump_profile || options->dump_layers || options->export_profile ||
          options->export_layers))
        return true;
    if (!profile_steps(memory, opened->context, &steps)) return false;
    if (options->dump_layers) say("Layer Information:");
    for (int i = 0; options->dump_layers && i < steps.count; i++)
        say("Name: %s, TacticName: %s", steps.items[i].name, steps.items[i].kernel);
    if (options->dump_profile) print_step_times(&steps);
    return (!options->export_profile ||
            export_step_times(memory, options->export_profile, &steps)) &&
           (!options->export_layers ||
            export_layers(memory, options->export_layers, &steps, opened->engine));
}
