// Writes QuantizeLinear and DequantizeLinear around the matmuls and convolutions that have weights.
// All is symmetric, which every runtime takes: weights have a scale for each output channel, and
// activations one for the whole tensor, from the samples.
#include <math.h>
#include <string.h>

#include "base/text.h"
#include "debug/precision/kept.h"
#include "debug/precision/samples.h"
#include "debug/rewrite/upgrade.h"
#include "runtime/keep.h"

// Magnitudes are counted by their float32 exponent and first bits, in bins 3% wide.
enum { BIN_SHIFT = 18, BINS = 1 << (31 - BIN_SHIFT) };

typedef struct activation {
    double peak;
    double *counts;
    bool computed, has_elements, has_finite;
} activation;

typedef struct quantizing {
    tn_network *original, **result;
    tn_type type;
    const tn_build_options *given_build;
    const tn_calibration *given;

    tn_arena *arena;
    tn_build_options build;
    tn_sampler sampler;
    const tn_kept_nodes *kept;
    tn_table activations; // by name
    tn_names names;       // of those
    tn_table rounded;     // from a graph, a name and an axis to the dequantised tensor's name
    int products;
} quantizing;

// ---- Which nodes ----

static bool is_product(const tn_onnx_node *node) {
    return tn_node_is(node, "Conv Gemm MatMul") && node->inputs.count >= 2;
}

// Why a product with these weights stays as it is; or NULL.
static const char *reason_to_skip(const quantizing *q, const tn_onnx_node *node,
                                  const tn_onnx_tensor *weights) {
    if (tn_is_kept(q->kept, node)) return "it is to be kept";
    if (!tn_can_widen(weights->type) || weights->type == TN_FLOAT64)
        return "its weights are not float32, float16 or bfloat16";
    if (weights->rank < 2 || !tn_element_count(weights->rank, weights->shape))
        return "its weights are not a matrix";
    return tn_node_integer(node, "group", 1) > 1 ? "convolutions in groups gain too little" : NULL;
}

static bool note_activation(tn_editor *e, tn_onnx_node *node) {
    quantizing *q = e->state;
    const tn_onnx_tensor *weights =
        is_product(node) ? tn_name_get(&e->constants, node->inputs.items[1]) : NULL;
    if (!weights || reason_to_skip(q, node, weights) ||
        tn_name_get(&q->activations, node->inputs.items[0]))
        return false;
    activation fresh = {.counts = TN_NEW(q->arena, double, BINS)};
    tn_name_set(&q->activations, node->inputs.items[0], TN_COPY(q->arena, activation, &fresh, 1));
    TN_PUSH(q->arena, q->names, node->inputs.items[0]);
    return false;
}

// ---- Ranges ----

// Every name is unique, and inside a subgraph a tap has a path before it.
static void count_magnitudes(void *user, const tn_tap *tap, const tn_tensor *tensor, int sample) {
    (void)sample;
    const quantizing *q = user;
    activation *a = tn_name_get(&q->activations, tap->name);
    for (const char *rest = tap->name; !a && (rest = strchr(rest, '/'));)
        a = tn_name_get(&q->activations, ++rest);
    if (!a) return;
    int64_t count = tn_count_of(tensor);
    a->computed = true;
    a->has_elements |= count > 0;
    for (int64_t i = 0; i < count; i++) {
        float size = fabsf(tn_float_at(tensor, i));
        uint32_t bits;
        memcpy(&bits, &size, sizeof bits);
        if (!isfinite(size)) continue;
        a->has_finite = true;
        a->counts[bits >> BIN_SHIFT]++;
        if (size > a->peak) a->peak = size;
    }
}

// Why no scale can be chosen for it; or NULL.
static const char *reason_for_no_range(const activation *a) {
    if (!a->computed) return "no sample reaches it";
    if (!a->has_elements) return "the samples give it an input with no elements";
    if (!a->has_finite) return "the samples give it no input that is finite";
    return a->peak == 0 ? "the samples give it no input but zeros" : NULL;
}

static double middle_of(int bin) {
    return tn_decode_float(TN_FLOAT32, (2 * (uint64_t)bin + 1) << (BIN_SHIFT - 1));
}

static double greatest_code(tn_type type) {
    return type == TN_INT8 ? INT8_MAX : tn_float_max(type);
}

// The expected relative error where the greatest code stands for `limit`. A rounding error is
// uniform over one step.
static double expected_error(const activation *a, tn_type type, double limit) {
    double scale = limit / greatest_code(type), loss = 0, total = 0;
    for (int bin = 1; bin < BINS; bin++) {
        if (a->counts[bin] == 0) continue;
        double x = middle_of(bin);
        double step = type == TN_INT8 ? scale : scale * exp2(fmax(floor(log2(x / scale)), -6) - 3);
        double lost = x > limit ? x - limit : x < step / 2 ? x : step / sqrt(12);
        loss += a->counts[bin] * lost * lost;
        total += a->counts[bin] * x * x;
    }
    return total > 0 ? sqrt(loss / total) : 0;
}

// Integers do best by giving up a few outliers for a finer step. A float's step is as fine at any
// scale, so it leaves room for inputs beyond the samples.
static double choose_limit(const activation *a, tn_type type) {
    if (type != TN_INT8) return 2 * a->peak;
    double best = a->peak, least = expected_error(a, type, best);
    for (int i = 1; i <= 32; i++) {
        double limit = a->peak * exp2(-i / 8.0), error = expected_error(a, type, limit);
        if (error >= least) continue;
        best = limit;
        least = error;
    }
    return best;
}

// A number of the scale's own type. Float16's subnormal ones lie far apart, and are rounded up so
// that nothing within the limit is clipped. A wider one stays well within the normal range.
static double scale_for(double limit, tn_type codes, tn_type type) {
    if (limit == 0) return 1;
    double scale = fmax(limit / greatest_code(codes), 0x1p-100);
    if (type == TN_FLOAT16 && scale < 0x1p-14) scale = ceil(scale / 0x1p-24) * 0x1p-24;
    return tn_decode_float(type, tn_encode_float(type, scale, true));
}

// ---- Rewriting ----

static const char *key_of(const tn_editor *e, const char *name, int axis) {
    const quantizing *q = e->state;
    return tn_format(q->arena, "%p %d %s", (void *)e->graph, axis, name);
}

static const char *emit_constant(tn_editor *e, const char *base, const char *role,
                                 tn_tensor tensor) {
    const char *name = tn_fresh_name(e, tn_format(e->arena, "%s/%s", base, role));
    tn_emit_constant_as(
        e, name,
        (tn_onnx_tensor){name, tensor.type, tensor.rank, tensor.shape, tensor.data, false});
    return name;
}

static const char *rounded_activation(tn_editor *e, const char *name, const activation *a,
                                      tn_type type) {
    quantizing *q = e->state;
    const char *key = key_of(e, name, -1), *made = tn_name_get(&q->rounded, key);
    if (made) return made;
    double step = scale_for(choose_limit(a, q->type), q->type, type);
    double limit = step * greatest_code(q->type);
    const char *scale = tn_emit_scalar(e, type, step);
    // ONNX Runtime drops a Relu before any QuantizeLinear that has a zero point of 8-bit floats.
    const char *zero = q->type == TN_INT8 ? tn_emit_scalar(e, q->type, 0) : NULL;
    const char *codes = EMIT(e, "QuantizeLinear", name, scale, zero);
    if (!zero) tn_with_integer(e, codes, "output_dtype", q->type);
    made = EMIT(e, "DequantizeLinear", codes, scale, zero);
    tn_name_set(&q->rounded, key, made);
    tn_report_finding(&q->sampler, (tn_finding){.kind = TN_FINDING_ACTIVATION,
                                                .name = name,
                                                .node = tn_node_label(e->node),
                                                .peak = a->peak,
                                                .error = expected_error(a, q->type, limit)});
    return made;
}

// With an axis past the last, one scale serves for all.
static const char *rounded_weights(tn_editor *e, const char *name, const tn_onnx_tensor *weights,
                                   int axis) {
    quantizing *q = e->state;
    const char *key = key_of(e, name, axis), *made = tn_name_get(&q->rounded, key);
    if (made) return made;
    bool has_axis = axis < weights->rank;
    int64_t channels = has_axis ? weights->shape[axis] : 1,
            count = tn_element_count(weights->rank, weights->shape);
    int64_t run =
        has_axis ? tn_element_count(weights->rank - axis - 1, weights->shape + axis + 1) : 1;
    double *steps = TN_NEW(q->arena, double, channels), peak = 0, loss = 0, total = 0;
    for (int64_t i = 0; i < count; i++) {
        double size = fabs(tn_read_element(weights->type, weights->data, i).real);
        if (!isfinite(size))
            tn_raise(TN_INVALID_MODEL,
                     "the weights '%s' of node %s hold %g, which cannot be quantised", name,
                     tn_node_label(e->node), size);
        if (size > steps[i / run % channels]) steps[i / run % channels] = size;
    }
    tn_tensor scales = tn_new_tensor(e->arena, weights->type, has_axis, &channels);
    for (int64_t c = 0; c < channels; c++) {
        peak = fmax(peak, steps[c]);
        steps[c] = scale_for(steps[c], q->type, weights->type);
        tn_write_element(scales.type, scales.data, c, (tn_scalar){.real = steps[c]});
    }

    tn_tensor codes = tn_new_tensor(e->arena, q->type, weights->rank, weights->shape);
    for (int64_t i = 0; i < count; i++) {
        double x = tn_read_element(weights->type, weights->data, i).real,
               step = steps[i / run % channels];
        double code =
            q->type == TN_INT8 ? fmin(fmax(rint(x / step), -INT8_MAX), INT8_MAX) : x / step;
        uint8_t bits = q->type == TN_INT8 ? (uint8_t)(int8_t)code
                                          : (uint8_t)tn_encode_float(q->type, code, true);
        if (q->type != TN_INT8) code = tn_decode_float(q->type, bits);
        ((uint8_t *)codes.data)[i] = bits;
        loss += (code * step - x) * (code * step - x);
        total += x * x;
    }
    const char *inputs[] = {emit_constant(e, name, "codes", codes), NULL, NULL};
    inputs[1] = emit_constant(e, name, "scales", scales);
    inputs[2] =
        emit_constant(e, name, "zeros", tn_new_tensor(e->arena, q->type, has_axis, &channels));
    made = tn_emit_node(e, "DequantizeLinear", 3, inputs);
    if (has_axis) tn_with_integer(e, made, "axis", axis);
    tn_name_set(&q->rounded, key, made);
    tn_report_finding(&q->sampler, (tn_finding){.kind = TN_FINDING_WEIGHTS,
                                                .name = name,
                                                .node = tn_node_label(e->node),
                                                .peak = peak,
                                                .error = total > 0 ? sqrt(loss / total) : 0});
    return made;
}

// A residual that a convolution also reads is taken from the same codes, so only they are stored.
static void share_residual(tn_editor *e, tn_onnx_node *add) {
    const quantizing *q = e->state;
    for (int side = 0; side < 2 && add->inputs.count == 2; side++) {
        const char *shared = tn_name_get(&q->rounded, key_of(e, add->inputs.items[side], -1));
        const tn_onnx_node *other = tn_name_get(&e->producers, add->inputs.items[1 - side]);
        if (other && tn_node_is(other, "BatchNormalization"))
            other = tn_name_get(&e->producers, tn_name_at(&other->inputs, 0));
        if (shared && other && tn_node_is(other, "Conv")) add->inputs.items[side] = shared;
    }
}

// That of the output's channels. ONNX Runtime fuses a stack of matrices with such scales into a
// node that it cannot run, so a stack has none.
static int scaled_axis(const tn_onnx_node *node, const tn_onnx_tensor *weights) {
    if (tn_node_is(node, "Conv") || tn_node_integer(node, "transB", 0)) return 0;
    return weights->rank == 2 ? 1 : weights->rank;
}

static bool quantize_node(tn_editor *e, tn_onnx_node *node) {
    quantizing *q = e->state;
    if (tn_node_is(node, "Add") && !tn_is_kept(q->kept, node)) share_residual(e, node);
    const tn_onnx_tensor *weights =
        is_product(node) ? tn_name_get(&e->constants, node->inputs.items[1]) : NULL;
    if (!weights) return false;
    const char **inputs = node->inputs.items, *reason = reason_to_skip(q, node, weights);
    const activation *a = tn_name_get(&q->activations, inputs[0]);
    if (!reason) reason = reason_for_no_range(a);
    if (reason) {
        tn_report_finding(&q->sampler, (tn_finding){.kind = TN_FINDING_SKIPPED,
                                                    .name = tn_name_at(&node->outputs, 0),
                                                    .node = tn_node_label(node),
                                                    .reason = reason});
        return false;
    }
    inputs[0] = rounded_activation(e, inputs[0], a, weights->type);
    inputs[1] = rounded_weights(e, inputs[1], weights, scaled_axis(node, weights));
    q->products++;
    return false;
}

// The network with its weights as plain constants, in an opset that has what is to be written.
static tn_network *prepared(quantizing *q) {
    tn_editor *e = tn_start_editing(q->arena, q->original);
    q->kept = tn_inline_and_find_kept(q->arena, e, q->original, &q->build);
    tn_simplify(e);
    int opset = q->type == TN_INT8 ? 13 : 21;
    const tn_onnx_graph *graph = &e->network->graph;
    for (int i = 0; i < graph->initializers.count; i++)
        if (graph->initializers.items[i].type == TN_FLOAT16 ||
            graph->initializers.items[i].type == TN_BFLOAT16)
            opset = 21;
    tn_upgrade_opset(e, opset);
    tn_drop_unused_imports(e->network);
    tn_network_freeze(e->network);
    return e->network;
}

static void quantize(tn_arena *arena, void *argument) {
    quantizing *q = argument;
    q->arena = q->activations.arena = q->rounded.arena = arena;
    if (q->type != TN_INT8 && q->type != TN_FLOAT8_E4M3FN)
        tn_raise(TN_INVALID_ARGUMENT, "a network can be quantised to int8 or float8_e4m3fn");
    q->sampler = tn_read_samples(arena, q->original, q->given);
    tn_read_sized(&q->build, sizeof q->build, q->given_build, "tn_build_options");
    q->build.keep_float32 =
        tn_checked_patterns(arena, q->original, q->build.keep_float32, q->build.keep_float32_count);

    tn_network *plain = prepared(q);
    tn_editor *e = tn_start_editing(arena, plain);
    e->state = q;
    tn_apply_rule(e, note_activation);
    if (q->names.count) tn_survey(&q->sampler, plain, q->names, count_magnitudes, q);
    tn_apply_rule(e, quantize_node);
    if (!q->products)
        tn_raise(TN_INVALID_ARGUMENT,
                 "the model has no matmul or convolution with float weights left to quantise");
    tn_visit_graphs(e, &e->network->graph, tn_drop_dead_nodes);
    tn_network_freeze(e->network);
    tn_output_error(&q->sampler, e->network, NULL, true);
    *q->result = tn_network_retain(e->network);
}

tn_status tn_network_quantize(tn_network *network, tn_type type, const tn_build_options *build,
                              const tn_calibration *calibration, tn_network **quantized) {
    if (!quantized) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    *quantized = NULL;
    return tn_with_arena(quantize,
                         &(quantizing){network, quantized, type, build, .given = calibration});
}
