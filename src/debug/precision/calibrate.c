// Finds the tensors that a lower precision must leave in float32. One run in float32 shows which
// are too large or too small for the narrow type. If the outputs are still off with those kept, a
// search by halves finds the tensors that they are sensitive to.
#include <math.h>
#include <string.h>

#include "base/text.h"
#include "debug/nodes.h"
#include "debug/precision/samples.h"
#include "runtime/keep.h"

enum { MOST_TRIALS = 48 }; // each builds an engine

// Real inputs will go beyond the samples, so a tensor may use this part of the type's range.
#define USABLE_RANGE 0.25
// Relative errors, in the narrow type's greatest rounding errors: of a tensor, and of the outputs.
#define TENSOR_ALLOWANCE 8
#define OUTPUT_ALLOWANCE 20

typedef struct record {
    const char *name, *node;
    bool is_weight;
    double peak, size, loss; // the last two are sums of squares
    tn_finding_kind kind;    // why it is kept, or 0
} record;

typedef struct calibration {
    tn_network *network;
    const tn_build_options *given_build;
    const tn_calibration *given;

    tn_arena *arena;
    tn_sampler sampler;
    tn_build_options build;
    tn_type narrow;
    double rounding; // the narrow type's greatest relative error, in its normal range
    tn_table by_name;
    TN_VECTOR(record *) records;
} calibration;

// ---- Ranges ----

// A view is stored as its source is, so it is the source that is to be found.
static tn_names worth_measuring(const calibration *c) {
    const tn_onnx_graph *graph = &c->network->graph;
    tn_names names = {0};
    for (int i = 0; i < graph->inputs.count; i++)
        TN_PUSH(c->arena, names, graph->inputs.items[i].name);
    for (int i = 0; i < graph->initializers.count; i++)
        if (graph->initializers.items[i].type == TN_FLOAT32 &&
            graph->initializers.items[i].rank > 1)
            TN_PUSH(c->arena, names, graph->initializers.items[i].name);
    for (const tn_onnx_node *node = graph->nodes.items;
         node < graph->nodes.items + graph->nodes.count; node++) {
        if (tn_node_is(node, "Constant Expand Flatten Identity Reshape Shape Slice Split Squeeze "
                             "Transpose Unsqueeze"))
            continue;
        for (int i = 0; i < node->outputs.count; i++)
            if (*node->outputs.items[i]) TN_PUSH(c->arena, names, node->outputs.items[i]);
        if (!tn_has_subgraphs(node) && !tn_find_function(c->network, node)) continue;
        TN_PUSH(c->arena, names, tn_format(c->arena, "%s/*", tn_node_label(node)));
        TN_PUSH(c->arena, names, tn_format(c->arena, "%s[*", tn_node_label(node)));
    }
    return names;
}

// A tap's name as a pattern for all iterations: "loop[3]/x" becomes "loop*/x".
static const char *without_iterations(tn_arena *arena, const char *name) {
    tn_text text = {.arena = arena};
    while (*name) {
        size_t digits = *name == '[' ? strspn(name + 1, "0123456789") : 0;
        bool iteration = digits && !strncmp(name + 1 + digits, "]/", 2);
        tn_print(&text, "%c", iteration ? '*' : *name);
        name += iteration ? digits + 2 : 1;
    }
    return tn_text_string(&text);
}

// Below this, a value has fewer bits than usual, and its error is that of this value.
static float least_normal(tn_type type) {
    return type == TN_FLOAT16 ? 0x1p-14f : 0x1p-126f;
}

static void measure_tensor(void *user, const tn_tap *tap, const tn_tensor *tensor, int sample) {
    calibration *c = user;
    if (tensor->type != TN_FLOAT32) return;
    const char *name = without_iterations(c->arena, tap->name);
    record *r = tn_name_get(&c->by_name, name);
    if (!r) {
        r = TN_NEW(c->arena, record, 1);
        *r = (record){name, tn_format(c->arena, "%s", tap->node), .is_weight = !*tap->operation};
        for (int i = 0; i < c->network->graph.inputs.count; i++)
            r->is_weight &= strcmp(name, c->network->graph.inputs.items[i].name) != 0;
        tn_name_set(&c->by_name, name, r);
        TN_PUSH(c->arena, c->records, r);
    }
    if (r->is_weight && sample) return;
    float least = least_normal(c->narrow), step = (float)(2 * c->rounding) * least;
    for (int64_t i = 0, count = tn_count_of(tensor); i < count; i++) {
        float x = fabsf(tn_float_at(tensor, i));
        if (!isfinite(x)) continue;
        if (x > r->peak) r->peak = x;
        r->size += (double)x * x;
        double lost = x < least ? x - rintf(x / step) * step : x * c->rounding / 2;
        r->loss += lost * lost;
    }
}

static double error_of(const record *r) {
    return r->size > 0 ? sqrt(r->loss / r->size) : 0;
}

static void judge_ranges(const calibration *c) {
    for (int i = 0; i < c->records.count; i++) {
        record *r = c->records.items[i];
        if (r->peak > tn_float_max(c->narrow) * (r->is_weight ? 1 : USABLE_RANGE))
            r->kind = TN_FINDING_OVERFLOW;
        else if (error_of(r) > TENSOR_ALLOWANCE * c->rounding)
            r->kind = TN_FINDING_UNDERFLOW;
    }
}

// ---- The search ----

static double try_kept(const calibration *c, bool reports) {
    tn_names kept = {0};
    for (int i = 0; i < c->build.keep_float32_count; i++)
        TN_PUSH(c->arena, kept, c->build.keep_float32[i]);
    for (int i = 0; i < c->records.count; i++)
        if (c->records.items[i]->kind) TN_PUSH(c->arena, kept, c->records.items[i]->name);
    tn_build_options build = {.size = sizeof build,
                              .precision = c->build.precision,
                              .unoptimized = c->build.unoptimized,
                              .keep_float32 = kept.items,
                              .keep_float32_count = kept.count};
    return tn_output_error(&c->sampler, c->network, &build, reports);
}

typedef struct span {
    int first, end;
} span;

static void suspect(const calibration *c, span s, bool kept) {
    for (int i = s.first; i < s.end; i++) {
        record *r = c->records.items[i];
        if (!r->is_weight && (!r->kind || r->kind == TN_FINDING_SENSITIVE))
            r->kind = kept ? TN_FINDING_SENSITIVE : 0;
    }
}

// Starts with everything kept, and lets go of each half of a span that the outputs can do without.
// So whenever it stops, what is kept is enough.
static void search(const calibration *c, double allowed) {
    span all = {0, c->records.count};
    suspect(c, all, true);
    if (try_kept(c, false) > allowed) {
        suspect(c, all, false);
        return;
    }
    TN_VECTOR(span) needed = {0};
    TN_PUSH(c->arena, needed, all);
    for (int next = 0, trials = 0; next < needed.count && trials < MOST_TRIALS; next++) {
        span whole = needed.items[next];
        int middle = (whole.first + whole.end) / 2;
        span halves[] = {{whole.first, middle}, {middle, whole.end}};
        bool freed = false;
        for (int i = 0; i < 2 && middle > whole.first; i++) {
            if (!freed) {
                suspect(c, halves[i], false);
                trials++;
                freed = try_kept(c, false) <= allowed;
                if (freed) continue;
                suspect(c, halves[i], true);
            }
            TN_PUSH(c->arena, needed, halves[i]);
        }
    }
}

// A GPU that is named by its architecture may not be here. Any device finds the same ranges, but
// the cpu does not round operands to 16-bit floats, and would hide what a GPU's products lose.
static void measure_ranges(calibration *c) {
    tn_device_kind *device = &c->sampler.runtime.device;
    bool is_for_gpu = (c->build.architecture || c->build.architecture_count) &&
                      (*device == TN_DEVICE_BEST || *device == TN_DEVICE_CUDA);
    if (is_for_gpu) *device = TN_DEVICE_BEST;
    tn_survey(&c->sampler, c->network, worth_measuring(c), measure_tensor, c);
    if (is_for_gpu && c->sampler.surveyed_on != TN_DEVICE_CUDA) *device = TN_DEVICE_REFERENCE;
}

static void calibrate(tn_arena *arena, void *argument) {
    calibration *c = argument;
    c->arena = c->by_name.arena = arena;
    c->sampler = tn_read_samples(arena, c->network, c->given);
    tn_read_sized(&c->build, sizeof c->build, c->given_build, "tn_build_options");
    if (c->build.precision != TN_PRECISION_FP16 && c->build.precision != TN_PRECISION_BF16)
        tn_raise(TN_INVALID_ARGUMENT, "calibration is for the precisions fp16 and bf16");
    c->narrow = c->build.precision == TN_PRECISION_FP16 ? TN_FLOAT16 : TN_BFLOAT16;
    c->rounding = c->narrow == TN_FLOAT16 ? 0x1p-11 : 0x1p-8;
    c->build.keep_float32 =
        tn_checked_patterns(arena, c->network, c->build.keep_float32, c->build.keep_float32_count);

    measure_ranges(c);
    judge_ranges(c);
    double allowed = OUTPUT_ALLOWANCE * c->rounding;
    if (try_kept(c, false) > allowed) search(c, allowed);
    for (int i = 0; i < c->records.count; i++) {
        const record *r = c->records.items[i];
        if (r->kind)
            tn_report_finding(&c->sampler, (tn_finding){.kind = r->kind,
                                                        .name = r->name,
                                                        .node = r->node,
                                                        .peak = r->peak,
                                                        .error = error_of(r)});
    }
    try_kept(c, true);
}

tn_status tn_network_calibrate(tn_network *network, const tn_build_options *build,
                               const tn_calibration *given) {
    return tn_with_arena(calibrate,
                         &(calibration){.network = network, .given_build = build, .given = given});
}
