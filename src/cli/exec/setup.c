#include "setup.h"

#include "../report.h"
#include "../tensors.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/plugin.h>

bool check_names(const char *flag, setting_list settings, port_list ports) {
    for (const setting *s = settings.items; s < settings.items + settings.count; s++) {
        bool found = false;
        for (int i = 0; i < ports.count; i++) found |= name_matches(s->name, ports.items[i]->name);
        if (found) continue;
        record_failure("--%s names '%s', which the model does not have; it has:", flag, s->name);
        for (int i = 0; i < ports.count; i++) extend_failure("%s", ports.items[i]->name);
        return false;
    }
    return true;
}

// ---- Shapes ----

static bool parse_shape(pool *memory, const char *text, tn_named_shape *shape) {
    int64_t *sizes = NULL;
    for (const char *at = strcmp(text, "scalar") ? text : ""; *at;) {
        char *end;
        at += shape->rank && *at == 'x';
        if (!isdigit((unsigned char)*at))
            return fail("'%s' is not a shape such as 1x3x224x224, or 'scalar'", text);
        APPEND(memory, sizes, shape->rank, strtoll(at, &end, 10));
        at = end;
    }
    shape->shape = sizes;
    return true;
}

static const tn_named_shape *find_shape(shape_list shapes, const char *name) {
    for (int i = 0; i < shapes.count; i++)
        if (strcmp(shapes.items[i].name, name) == 0) return &shapes.items[i];
    return NULL;
}

// That of a dimension of the same name among the shapes, or 0.
static int64_t namesake_size(port_list ports, shape_list shapes, const char *axis_name) {
    for (int i = 0; *axis_name && i < shapes.count; i++) {
        const tn_port *port = ports.items[find_port(ports, shapes.items[i].name)];
        for (int k = 0; k < port->rank && k < shapes.items[i].rank; k++)
            if (strcmp(port->axis_names[k], axis_name) == 0) return shapes.items[i].shape[k];
    }
    return 0;
}

static tn_named_shape guess_shape(pool *memory, port_list ports, shape_list known,
                                  const tn_port *port) {
    int64_t *sizes = pool_allocate(memory, (size_t)port->rank, sizeof *sizes);
    for (int k = 0; k < port->rank; k++) {
        sizes[k] = port->shape[k];
        if (sizes[k] < 0) sizes[k] = namesake_size(ports, known, port->axis_names[k]);
        if (port->shape[k] < 0 && !sizes[k]) sizes[k] = 1;
    }
    return (tn_named_shape){port->name, port->rank, sizes};
}

// A shape for every tensor input of known rank: the setting's, else the fallback's, else, as in
// trtexec, with 1 for each dimension that is open.
static bool settle_shapes(pool *memory, const char *flag, setting_list settings, port_list ports,
                          shape_list fallback, shape_list *shapes) {
    if (!check_names(flag, settings, ports)) return false;
    for (int i = 0; i < ports.count; i++) {
        const char *text = setting_for(settings, ports.items[i]->name);
        tn_named_shape shape = {ports.items[i]->name, 0, NULL};
        if (text && !parse_shape(memory, text, &shape)) return fail_more("in --%s", flag);
        if (text) APPEND(memory, shapes->items, shapes->count, shape);
    }
    shape_list given = *shapes;
    for (int i = 0; i < ports.count; i++) {
        const tn_port *port = ports.items[i];
        if (find_shape(given, port->name) || port->kind != TN_TENSOR) continue;
        const tn_named_shape *usual = find_shape(fallback, port->name);
        if (usual && !given.count)
            APPEND(memory, shapes->items, shapes->count, *usual);
        else if (port->rank >= 0)
            APPEND(memory, shapes->items, shapes->count, guess_shape(memory, ports, given, port));
    }
    return true;
}

static bool choose_shapes(const exec_options *options, const tn_network *network,
                          tn_build_options *build) {
    pool *memory = options->memory;
    port_list ports = {0};
    for (const tn_port *port; (port = tn_network_input(network, ports.count));)
        APPEND(memory, ports.items, ports.count, port);
    shape_list usual = {0}, least = {0}, most = {0};
    bool has_range = options->min_shapes.count || options->max_shapes.count;
    setting_list tuned = options->opt_shapes.count ? options->opt_shapes : options->shapes;
    if (!settle_shapes(memory, options->opt_shapes.count ? "optShapes" : "shapes",
                       tuned.count ? tuned : options->max_shapes, ports, least, &usual) ||
        !settle_shapes(memory, "minShapes", options->min_shapes, ports, usual, &least) ||
        !settle_shapes(memory, "maxShapes", options->max_shapes, ports, usual, &most))
        return false;
    build->shapes = usual.items;
    build->shape_count = tuned.count || has_range ? usual.count : 0;
    build->min_shapes = least.items;
    build->min_shape_count = has_range ? least.count : 0;
    build->max_shapes = most.items;
    build->max_shape_count = has_range ? most.count : 0;
    return true;
}

// ---- The engine ----

static void choose_precision(const exec_options *options, tn_build_options *build) {
    build->precision = options->fp16 || options->best ? TN_PRECISION_FP16
                       : options->bf16                ? TN_PRECISION_BF16
                       : options->no_tf32             ? TN_PRECISION_MODEL
                                                      : TN_PRECISION_TF32;
    const char **kept = NULL;
    for (int i = 0; i < options->layer_precisions.count; i++) {
        const setting *s = &options->layer_precisions.items[i];
        if (strcmp(s->value, "fp32") == 0)
            APPEND(options->memory, kept, build->keep_float32_count, s->name);
        else
            note("--layerPrecisions=%s:%s has no effect: only fp32 does", s->name, s->value);
    }
    build->keep_float32 = kept;
}

static bool choose_device(const exec_options *options, tn_runtime_options *runtime) {
    *runtime = (tn_runtime_options){
        .size = sizeof *runtime, .gpu = options->gpu, .hooks = reporting_hooks()};
    if (!options->device_name) return true;
    for (runtime->device = TN_DEVICE_CUDA; runtime->device <= TN_DEVICE_REFERENCE;
         runtime->device++)
        if (strcmp(device_name(runtime->device), options->device_name) == 0) return true;
    return fail("--tenonDevice takes cuda, cpu or reference, not '%s'", options->device_name);
}

bool open_exec_engine(const exec_options *options, model *opened) {
    tn_runtime_options runtime;
    if (!choose_device(options, &runtime)) return false;
    for (int i = 0; i < options->plugins.count; i++)
        if (!succeeded(tn_plugin_load(options->plugins.items[i]))) return false;
    double start = seconds_now();
    tn_build_options build = {.size = sizeof build};
    choose_precision(options, &build);
    if (options->onnx && !(succeeded(tn_network_load(options->onnx, &opened->network)) &&
                           choose_shapes(options, opened->network, &build)))
        return false;
    start_progress();
    bool built = succeeded(options->onnx
                               ? tn_engine_build(opened->network, &build, &runtime, &opened->engine)
                               : tn_engine_load(options->load_engine, &runtime, &opened->engine));
    end_progress();
    opened->build_seconds = seconds_now() - start;
    return built;
}

// ---- Inputs ----

bool read_raw_tensor(pool *memory, const char *path, const char *name, tn_tensor *tensor) {
    bytes file;
    if (!read_file(memory, path, &file)) return false;
    int64_t count = 1;
    for (int k = 0; k < tensor->rank; k++)
        if (__builtin_mul_overflow(count, tensor->shape[k], &count) || count > INT64_MAX / 128)
            return fail("'%s' is too large", name);
    size_t size = tn_type_bytes(tensor->type, count);
    if (tensor->type == TN_STRING) return fail("'%s' is strings, which have no raw form", name);
    if (file.size != size)
        return fail("%s has %zu bytes, and '%s' takes %zu: %lld elements of %s", path, file.size,
                    name, size, (long long)count, tn_type_name(tensor->type));
    tensor->data = (void *)file.data;
    tensor->memory = TN_HOST_MEMORY;
    return true;
}

bool bind_exec_inputs(const exec_options *options, const tn_engine *engine, tn_context *context) {
    pool *memory = options->memory;
    port_list ports = input_ports(memory, engine);
    const tn_build_options *build = tn_engine_options(engine);
    shape_list shapes = {0}, built = {(tn_named_shape *)build->shapes, build->shape_count};
    if (!built.count)
        built = (shape_list){(tn_named_shape *)build->max_shapes, build->max_shape_count};
    if (!settle_shapes(memory, "shapes", options->shapes, ports, built, &shapes) ||
        !check_names("loadInputs", options->load_inputs, ports))
        return false;
    for (int i = 0; i < ports.count; i++) {
        const char *name = ports.items[i]->name, *path = setting_for(options->load_inputs, name);
        if (!path) continue;
        const tn_named_shape *shape = find_shape(shapes, name);
        if (!shape)
            return fail("--loadInputs needs the shape of '%s': give it with --shapes", name);
        tn_tensor tensor = {
            .type = ports.items[i]->type, .rank = shape->rank, .shape = shape->shape};
        if (!read_raw_tensor(memory, path, name, &tensor) ||
            !succeeded(tn_context_set_input(context, name, &tensor)))
            return false;
    }
    return succeeded(tn_context_invent_inputs(context, shapes.items, shapes.count, 0));
}
