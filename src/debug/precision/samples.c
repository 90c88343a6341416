#include "debug/precision/samples.h"

#include <math.h>
#include <string.h>

// ---- Reading ----

static const tn_port *find_input(const tn_network *network, const char *name) {
    for (int i = 0; name && i < network->graph.inputs.count; i++)
        if (!strcmp(network->graph.inputs.items[i].name, name))
            return &network->graph.inputs.items[i];
    tn_raise(TN_INVALID_ARGUMENT, "a sample is for '%s', which is not one of the model's inputs",
             name ? name : "");
}

// Gives the tensor the input's type and one sample's shape. Returns how many samples it holds.
static int64_t fit_to_input(tn_arena *arena, const tn_port *port, tn_tensor *tensor) {
    int64_t elements =
        tensor->rank < 0 || tensor->rank > TN_MAX_RANK || (tensor->rank && !tensor->shape)
            ? -1
            : tn_count_of(tensor);
    if (elements < 0 || (elements && !tensor->data) || tensor->memory != TN_HOST_MEMORY)
        tn_raise(TN_INVALID_ARGUMENT, "the sample for '%s' is not a host tensor", port->name);
    if (port->type != TN_UNDEFINED && tensor->type != port->type) {
        tn_tensor converted = tn_new_tensor(arena, port->type, tensor->rank, tensor->shape);
        tn_status status =
            tn_convert(tensor->type, tensor->data, port->type, converted.data, elements);
        if (status != TN_OK)
            tn_raise(status, "in the sample for '%s', %s", port->name, tn_last_error());
        *tensor = converted;
    }
    if (port->rank >= 0 && tensor->rank == port->rank + 1) {
        tensor->rank--;
        return *tensor->shape++;
    }
    if (port->rank < 1 || tensor->rank != port->rank || port->shape[0] < 1 ||
        tensor->shape[0] % port->shape[0])
        return 1;
    int64_t count = tensor->shape[0] / port->shape[0];
    int64_t *shape = TN_COPY(arena, int64_t, tensor->shape, tensor->rank);
    shape[0] = port->shape[0];
    tensor->shape = shape;
    return count;
}

static const char *first_empty_input(const tn_named_tensor *sample) {
    for (; sample->name; sample++)
        if (!tn_count_of(&sample->tensor)) return sample->name;
    return NULL;
}

// Some inputs may be empty, as a decoder's past is at first.
static void require_elements(const tn_named_tensor *sample) {
    for (const tn_named_tensor *input = sample; input->name; input++)
        if (tn_count_of(&input->tensor)) return;
    tn_raise(TN_INVALID_ARGUMENT, "the sample for '%s' has no elements to calibrate with",
             sample->name);
}

// An input that has one sample among others that have many is the same in each.
static void add_samples(tn_sampler *s, const tn_named_tensor *given, int count) {
    tn_named_tensor *fitted = TN_COPY(s->arena, tn_named_tensor, given, count);
    int64_t *holds = TN_NEW(s->arena, int64_t, count), samples = 1;
    for (int i = 0; i < count; i++) {
        holds[i] = fit_to_input(s->arena, find_input(s->network, given[i].name), &fitted[i].tensor);
        if (!holds[i])
            tn_raise(TN_INVALID_ARGUMENT, "the array for '%s' holds no samples", given[i].name);
        if (holds[i] != 1 && samples != 1 && holds[i] != samples)
            tn_raise(TN_INVALID_ARGUMENT,
                     "there are %lld samples for '%s', and %lld for another input",
                     (long long)holds[i], given[i].name, (long long)samples);
        if (holds[i] != 1) samples = holds[i];
    }
    for (int64_t n = 0; n < samples; n++) {
        tn_named_tensor *sample = TN_NEW(s->arena, tn_named_tensor, count + 1);
        for (int i = 0; i < count; i++) {
            const tn_tensor *all = &fitted[i].tensor;
            sample[i] = fitted[i];
            if (holds[i] == 1) continue;
            sample[i].tensor = tn_new_tensor(s->arena, all->type, all->rank, all->shape);
            tn_copy_elements(s->arena, &sample[i].tensor, 0, all, n * tn_count_of(all),
                             tn_count_of(all));
        }
        require_elements(sample);
        TN_PUSH(s->arena, s->samples, sample);
    }
}

tn_sampler tn_read_samples(tn_arena *arena, tn_network *network, const tn_calibration *given) {
    if (!network || !given) tn_raise(TN_INVALID_ARGUMENT, "an argument is NULL");
    tn_network_freeze(network);
    tn_sampler s = {.arena = arena, .network = network};
    tn_read_sized(&s.given, sizeof s.given, given, "tn_calibration");
    tn_read_sized(&s.runtime, sizeof s.runtime, s.given.runtime, "tn_runtime_options");
    s.runtime.size = sizeof s.runtime;
    const tn_named_tensor *tensors = s.given.samples;
    int count = tensors ? s.given.sample_count : 0;
    for (int first = 0, end = 0; first < count; first = end) {
        tn_table seen = {.arena = arena};
        for (; end < count && !tn_pointer_get(&seen, find_input(network, tensors[end].name)); end++)
            tn_pointer_set(&seen, find_input(network, tensors[end].name), tensors);
        add_samples(&s, tensors + first, end - first);
    }
    if (!s.samples.count) tn_raise(TN_INVALID_ARGUMENT, "there are no samples to calibrate with");
    return s;
}

// ---- Running ----

typedef struct run {
    const tn_sampler *sampler;
    tn_network *network;
    const tn_build_options *build;
    tn_engine *engine;
    tn_context *context;
    int sample;

    tn_names patterns;
    tn_tensor_receiver *receive;
    void *user;
    bool reports;
    tn_device_kind device;
    double error;
} run;

static void close_run(void *argument) {
    const run *r = argument;
    tn_context_destroy(r->context);
    tn_engine_destroy(r->engine);
}

static void open_run(tn_arena *arena, run *r) {
    tn_defer(arena, close_run, r);
    tn_check(tn_engine_build(r->network, r->build, &r->sampler->runtime, &r->engine));
    tn_check(tn_context_create(r->engine, NULL, &r->context));
    r->device = tn_engine_device(r->engine);
}

static void bind_sample(const run *r) {
    for (const tn_named_tensor *input = r->sampler->samples.items[r->sample]; input->name; input++)
        tn_check(tn_context_set_input(r->context, input->name, &input->tensor));
}

// NULL unless it is one tensor of floats.
static const tn_tensor *float_output(const run *r, int index) {
    const tn_tensor *tensors;
    int count;
    tn_check(tn_context_read_output(r->context, r->network->graph.outputs.items[index].name,
                                    &tensors, &count));
    return count == 1 && tn_is_float(tensors->type) ? tensors : NULL;
}

static bool pass_on(void *user, const tn_tap *tap) {
    const run *r = user;
    for (int i = 0; i < tap->count; i++)
        if (tn_is_float(tap->tensors[i].type))
            r->receive(r->user, tap, &tap->tensors[i], r->sample);
    return true;
}

static bool has_finite(const tn_tensor *tensor) {
    for (int64_t i = 0, count = tn_count_of(tensor); i < count; i++)
        if (isfinite(tn_float_at(tensor, i))) return true;
    return false;
}

// Outputs may well be empty though no input is, as where a detector finds nothing.
static void require_results(const tn_sampler *s, int outputs) {
    const char *empty = NULL;
    bool has_floats = false, has_elements = false;
    for (int i = 0; i < s->samples.count * outputs; i++) {
        if (!s->expected[i].type) continue;
        if (has_finite(&s->expected[i])) return;
        has_floats = true;
        has_elements |= tn_count_of(&s->expected[i]) > 0;
    }
    if (has_elements)
        tn_raise(TN_INVALID_ARGUMENT,
                 "the samples give no finite output, even in the model's own types");
    for (int n = 0; has_floats && !empty && n < s->samples.count; n++)
        empty = first_empty_input(s->samples.items[n]);
    if (empty)
        tn_raise(TN_INVALID_ARGUMENT,
                 "the sample for '%s' has no elements, and nor has any float output", empty);
}

static void survey(tn_arena *arena, void *argument) {
    run *r = argument;
    const tn_sampler *s = r->sampler;
    int outputs = r->network->graph.outputs.count;
    open_run(arena, r);
    for (; r->sample < s->samples.count; r->sample++) {
        bind_sample(r);
        tn_check(tn_context_tap(r->context, r->patterns.items, r->patterns.count, pass_on, r));
        for (int i = 0; i < outputs; i++) {
            const tn_tensor *output = float_output(r, i);
            if (output)
                s->expected[r->sample * outputs + i] = tn_copy_tensor(s->arena, output, TN_FLOAT32);
        }
    }
}

// Unoptimised, an engine stores nearly every tensor, and the taps need not compute them again.
void tn_survey(tn_sampler *sampler, tn_network *network, tn_names patterns,
               tn_tensor_receiver *receive, void *user) {
    sampler->expected = TN_NEW(sampler->arena, tn_tensor,
                               (size_t)sampler->samples.count * network->graph.outputs.count);
    tn_build_options build = {.size = sizeof build, .unoptimized = true};
    run r = {sampler, network, &build, .patterns = patterns, .receive = receive, .user = user};
    tn_check(tn_with_arena(survey, &r));
    sampler->surveyed_on = r.device;
    require_results(sampler, network->graph.outputs.count);
}

typedef struct distance {
    double difference, size; // sums of squares
    bool measured;
} distance;

// An output whose size depends on data is left out where that has changed, and so is what
// is not finite in the model's own types.
static void add_distance(distance *d, const tn_tensor *found, const tn_tensor *expected) {
    if (!found || !expected->type || !tn_same_shape(found, expected)) return;
    for (int64_t i = 0, count = tn_count_of(found); i < count; i++) {
        double x = tn_float_at(found, i), y = tn_float_at(expected, i);
        if (!isfinite(y)) continue;
        d->measured = true;
        d->difference += isfinite(x) ? (x - y) * (x - y) : INFINITY;
        d->size += y * y;
    }
}

static void measure(tn_arena *arena, void *argument) {
    run *r = argument;
    const tn_sampler *s = r->sampler;
    int outputs = r->network->graph.outputs.count;
    distance *distances = TN_NEW(arena, distance, outputs);
    open_run(arena, r);
    for (; r->sample < s->samples.count; r->sample++) {
        bind_sample(r);
        tn_check(tn_context_run(r->context, NULL));
        for (int i = 0; i < outputs; i++)
            add_distance(&distances[i], float_output(r, i), &s->expected[r->sample * outputs + i]);
    }
    for (int i = 0; i < outputs; i++) {
        const distance *d = &distances[i];
        double error = sqrt(d->difference / (d->size > 0 ? d->size : 1));
        r->error = fmax(r->error, error);
        if (r->reports && d->measured)
            tn_report_finding(s, (tn_finding){.kind = TN_FINDING_OUTPUT,
                                              .name = r->network->graph.outputs.items[i].name,
                                              .error = error,
                                              .device = r->device});
    }
}

double tn_output_error(const tn_sampler *sampler, tn_network *network,
                       const tn_build_options *build, bool reports) {
    run r = {sampler, network, build, .reports = reports};
    tn_check(tn_with_arena(measure, &r));
    return r.error;
}

void tn_report_finding(const tn_sampler *sampler, tn_finding finding) {
    finding.size = sizeof finding;
    if (!finding.node) finding.node = "";
    if (!finding.reason) finding.reason = "";
    if (sampler->given.report) sampler->given.report(sampler->given.user, &finding);
}
