#include "model.h"

#include "calibration.h"
#include "files.h"
#include "report.h"

#include <string.h>

bool open_network(const char *path, model *opened) {
    if (opened->network || tn_is_engine_file(path)) return true;
    return succeeded(tn_network_load(path, &opened->network));
}

tn_runtime_options runtime_options(const arguments *given) {
    // An architecture means nothing to a CPU, so naming one picks the GPU.
    bool implies_cuda = given->architectures.count && given->device == TN_DEVICE_BEST;
    return (tn_runtime_options){
        .size = sizeof(tn_runtime_options),
        .device = implies_cuda ? TN_DEVICE_CUDA : (tn_device_kind)given->device,
        .gpu = given->gpu,
        .threads = given->threads,
        .cache = given->cache,
        .trust_host_code = given->trust_host_code,
        .hooks = reporting_hooks(),
    };
}

tn_build_options build_options(const arguments *given) {
    return (tn_build_options){
        .size = sizeof(tn_build_options),
        .precision = (tn_precision)given->precision,
        .shapes = given->shapes.items,
        .shape_count = given->shapes.count,
        .architecture = given->architectures.count == 1 ? given->architectures.items[0] : 0,
        .architectures = given->architectures.items,
        .architecture_count = given->architectures.count > 1 ? given->architectures.count : 0,
        .deterministic = given->deterministic,
        .unoptimized = given->unoptimized,
        .sealed = given->sealed,
        .min_shapes = given->min_shapes.items,
        .min_shape_count = given->min_shapes.count,
        .max_shapes = given->max_shapes.items,
        .max_shape_count = given->max_shapes.count,
        .keep_float32 = given->kept.items,
        .keep_float32_count = given->kept.count,
    };
}

static void warn_of_unused_flags(const arguments *given, const char *path) {
    const struct {
        bool present;
        const char *name;
    } flags[] = {
        {given->precision != 0, "precision"},
        {given->architectures.count != 0, "arch"},
        {given->deterministic, "deterministic"},
        {given->unoptimized, "no-optimize"},
        {given->sealed, "seal"},
        {given->kept.count != 0, "keep-fp32"},
        {given->samples.count != 0, "calibrate"},
        {given->shapes.count && given->output, "shape"},
    };
    for (int i = 0; i < COUNT_OF(flags); i++)
        if (flags[i].present)
            warn("--%s has no effect: %s keeps the options it was built with", flags[i].name, path);
}

bool open_engine(const arguments *given, const char *path, model *opened) {
    if (!given->sealed && (given->min_shapes.count || given->max_shapes.count))
        return fail("--min-shape and --max-shape go with --seal; other engines serve every size");
    double start = seconds_now();
    tn_runtime_options runtime = runtime_options(given);
    tn_build_options build = build_options(given);
    if (!open_network(path, opened)) return false;
    if (!opened->network) warn_of_unused_flags(given, path);
    if (opened->network && !choose_what_to_keep(given, opened->network, &runtime, &build))
        return false;

    start_progress();
    bool built = succeeded(opened->network
                               ? tn_engine_build(opened->network, &build, &runtime, &opened->engine)
                               : tn_engine_load(path, &runtime, &opened->engine));
    end_progress();
    opened->build_seconds = seconds_now() - start;
    return built;
}

bool open_context(const arguments *given, const char *path, model *opened) {
    return open_engine(given, path, opened) &&
           succeeded(tn_context_create(opened->engine, NULL, &opened->context));
}

void close_model(model *opened) {
    tn_context_destroy(opened->context);
    tn_engine_destroy(opened->engine);
    tn_network_destroy(opened->network);
    *opened = (model){0};
}

// A model that cannot be read has none; whoever opens it next reports why.
static bool is_data_of(const char *path, const char *source) {
    tn_network *network = NULL;
    if (!path_exists(path) || tn_network_load(source, &network) != TN_OK) return false;
    bool found = false;
    for (int i = 0; !found && tn_network_data_file(network, i); i++)
        found = is_same_file(path, tn_network_data_file(network, i));
    tn_network_destroy(network);
    return found;
}

bool check_spares_model(pool *memory, const char *source, const char *path) {
    if (is_same_file(path, source))
        return fail("writing %s would overwrite the model; choose another name", path);
    if (is_data_of(path, source))
        return fail("writing %s would overwrite the weights of %s; choose another name", path,
                    source);
    // That is where a large ONNX file's weights go.
    if (is_data_of(pool_format(memory, "%s.data", path), source))
        return fail("writing %s could overwrite %s.data, the weights of %s; choose another name",
                    path, path, source);
    return true;
}

// A source of inputs is FILE or NAME=FILE, and either part may hold another "=".
static bool is_source(const char *path, const char *source) {
    bool same = is_same_file(path, source);
    for (const char *equals = strchr(source, '='); equals && !same;
         equals = strchr(equals + 1, '='))
        same = is_same_file(path, equals + 1);
    return same;
}

bool check_output_path(const arguments *given, const char *path) {
    if (!path) return true;
    if (!check_spares_model(given->memory, given->operands.items[0], path)) return false;
    for (int i = 0; i < given->inputs.count; i++)
        if (is_source(path, given->inputs.items[i]))
            return fail("writing %s would overwrite the inputs; choose another name", path);
    for (int i = 0; i < given->samples.count; i++)
        if (is_same_file(path, given->samples.items[i]))
            return fail("writing %s would overwrite the samples; choose another name", path);
    return check_writable(given->memory, path);
}

port_list input_ports(pool *memory, const tn_engine *engine) {
    port_list ports = {0};
    for (int i = 0; i < tn_engine_input_count(engine); i++)
        APPEND(memory, ports.items, ports.count, tn_engine_input(engine, i));
    return ports;
}

port_list output_ports(pool *memory, const tn_engine *engine) {
    port_list ports = {0};
    for (int i = 0; i < tn_engine_output_count(engine); i++)
        APPEND(memory, ports.items, ports.count, tn_engine_output(engine, i));
    return ports;
}

int find_port(port_list ports, const char *name) {
    for (int i = 0; i < ports.count; i++)
        if (strcmp(ports.items[i]->name, name) == 0) return i;
    return -1;
}

bool holds_sequence(const tn_port *port) {
    return port->kind == TN_SEQUENCE || port->kind == TN_OPTIONAL_SEQUENCE;
}

bool is_optional(const tn_port *port) {
    return port->kind == TN_OPTIONAL_TENSOR || port->kind == TN_OPTIONAL_SEQUENCE;
}
