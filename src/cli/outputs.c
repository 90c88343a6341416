#include "outputs.h"

#include "npy.h"
#include "report.h"
#include "tensors.h"
#include "zip.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <tenon/debug.h>

// Where the taps go as they come, and then the outputs.
typedef struct sink {
    pool *memory;
    port_list ports;
    bool (*take)(struct sink *to, const tn_tap *value);
    zip_writer writer;
    int taps, recomputed;
    bool failed;
} sink;

static bool take_tap(void *user, const tn_tap *tap) {
    sink *to = user;
    to->taps++;
    to->recomputed += tap->recomputed;
    to->failed = find_port(to->ports, tap->name) < 0 && !to->take(to, tap);
    return !to->failed;
}

static bool run_model(sink *to, tn_context *context, text_list taps) {
    start_progress(); // these inputs may need another variant
    tn_status status = taps.count ? tn_context_tap(context, taps.items, taps.count, take_tap, to)
                                  : tn_context_run(context, NULL);
    end_progress();
    if (to->failed || !succeeded(status)) return false;
    if (taps.count && !to->taps) warn("no tensor of this run matches --tap");
    if (to->recomputed)
        note("%d of %d tapped tensors were never stored, and were recomputed from those that were",
             to->recomputed, to->taps);
    return succeeded(tn_context_wait(context));
}

static bool run_into(sink *to, const model *opened, text_list taps) {
    to->ports = output_ports(to->memory, opened->engine);
    if (!run_model(to, opened->context, taps)) return false;
    const char *spoiled = NULL;
    for (int i = 0; i < to->ports.count; i++) {
        const tn_port *port = to->ports.items[i];
        tn_tap output = {.name = port->name, .is_sequence = holds_sequence(port)};
        if (find_port(to->ports, port->name) != i) continue;
        if (!succeeded(tn_context_read_output(opened->context, port->name, &output.tensors,
                                              &output.count)) ||
            !to->take(to, &output))
            return false;
        for (int k = 0; k < output.count && !spoiled; k++)
            if (has_nan(&output.tensors[k])) spoiled = port->name;
    }
    if (spoiled)
        note("output '%s' has NaNs; `tenon compare --finite` finds where they start", spoiled);
    return true;
}

// The name of one of a value's tensors, which differs from that of every output.
static const char *item_name(const sink *to, const tn_tap *value, int item) {
    if (!value->is_sequence) return value->name;
    const char *name = pool_format(to->memory, "%s/%d", value->name, item);
    while (find_port(to->ports, name) >= 0) {
        name = pool_format(to->memory, "%s_", name);
        note("element %d of '%s' is called '%s', as another output has its name", item, value->name,
             name);
    }
    return name;
}

// ---- Saving ----

static bool save_tensor(zip_writer *writer, const char *name, const tn_tensor *tensor,
                        bool recomputed) {
    pool scratch = {0};
    bytes parts[2];
    bool saved = format_npy(&scratch, name, tensor, &parts[0], &parts[1]) &&
                 write_zip_member(writer, pool_format(writer->memory, "%s.npy", name), parts, 2);
    pool_release(&scratch);
    if (saved && recomputed)
        writer->directory.members[writer->directory.count - 1].comment = "recomputed";
    return saved;
}

static bool save_value(sink *to, const tn_tap *value) {
    if (value->count == TN_ABSENT) note("'%s' is an empty optional, and is left out", value->name);
    tn_tensor empty = {.type = TN_FLOAT32, .rank = 1, .shape = (const int64_t[]){0}};
    if (value->count == 0) return save_tensor(&to->writer, value->name, &empty, value->recomputed);
    for (int i = 0; i < value->count; i++)
        if (!save_tensor(&to->writer, item_name(to, value, i), &value->tensors[i],
                         value->recomputed))
            return false;
    return true;
}

static bool take_inputs(sink *to, const model *opened, text_list taps) {
    (void)taps;
    to->ports = input_ports(to->memory, opened->engine);
    for (int i = 0; i < to->ports.count; i++) {
        tn_tap input = {.name = to->ports.items[i]->name,
                        .is_sequence = holds_sequence(to->ports.items[i])};
        if (!succeeded(
                tn_context_input(opened->context, input.name, &input.tensors, &input.count)) ||
            !to->take(to, &input))
            return false;
    }
    return true;
}

static bool save(pool *memory, const model *opened, text_list taps, const char *path,
                 bool (*fill)(sink *, const model *, text_list)) {
    output_file file;
    if (!create_file(memory, path, &file)) return false;
    sink to = {
        .memory = memory, .take = save_value, .writer = {.memory = memory, .stream = file.stream}};
    if (!fill(&to, opened, taps)) {
        abandon_file(&file);
        return false;
    }
    finish_zip(&to.writer);
    return commit_file(&file);
}

bool save_outputs(pool *memory, const model *opened, text_list taps, const char *path) {
    return save(memory, opened, taps, path, run_into);
}

bool save_inputs(pool *memory, const model *opened, const char *path) {
    return save(memory, opened, (text_list){0}, path, take_inputs);
}

// ---- Summaries ----

enum { SHOWN_ELEMENTS = 8, SHOWN_TENSORS = 8, SHOWN_DIGITS = 6 };

static void print_range(const tn_tensor *wide) {
    int64_t count = element_count(wide), finite = 0, nans = 0;
    double least = INFINITY, most = -INFINITY, sum = 0;
    for (int64_t i = 0; i < count; i++) {
        double element = real_element(wide, i);
        nans += isnan(element) != 0;
        if (!isfinite(element)) continue;
        finite++;
        least = fmin(least, element);
        most = fmax(most, element);
        sum += element;
    }
    if (finite)
        printf("  min %g, max %g, mean %g", least, most, sum / (double)finite);
    else
        printf("  nothing finite");
    if (nans) printf("; %" PRId64 " NaN", nans);
    if (count > finite + nans) printf("; %" PRId64 " infinite", count - finite - nans);
    putchar('\n');
}

static bool summarize_tensor(const char *name, const tn_tensor *tensor, bool recomputed) {
    printf("%s: ", name);
    print_type(stdout, tensor);
    puts(recomputed ? " (recomputed)" : "");
    pool scratch = {0};
    tn_tensor wide;
    bool widened = widen_tensor(&scratch, tensor, &wide);
    int64_t count = element_count(tensor);
    if (widened && count) {
        for (int i = 0; i < count && i < SHOWN_ELEMENTS; i++) {
            fputs(i ? ", " : "  ", stdout);
            print_element(stdout, &wide, i, SHOWN_DIGITS);
        }
        puts(count > SHOWN_ELEMENTS ? ", ..." : "");
        if (count > SHOWN_ELEMENTS && wide.type != TN_STRING && wide.type != TN_COMPLEX128)
            print_range(&wide);
    }
    pool_release(&scratch);
    return widened;
}

static bool summarize_value(sink *to, const tn_tap *value) {
    if (value->count == TN_ABSENT)
        printf("%s: an empty optional\n", value->name);
    else if (value->is_sequence)
        printf("%s: a sequence of %d\n", value->name, value->count);
    for (int i = 0; i < value->count && i < SHOWN_TENSORS; i++)
        if (!summarize_tensor(item_name(to, value, i), &value->tensors[i], value->recomputed))
            return false;
    if (value->count > SHOWN_TENSORS) puts("...");
    return true;
}

bool summarize_outputs(pool *memory, const model *opened, text_list taps) {
    return run_into(&(sink){.memory = memory, .take = summarize_value}, opened, taps);
}
