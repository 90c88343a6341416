// Building, loading, saving and destroying engines.
#include "runtime/engine.h"

#include <stdlib.h>

#include "runtime/engine_file.h"

typedef struct opening {
    tn_network *network; // or NULL, to load `path`
    const char *path;
    const tn_build_options *build;
    const tn_runtime_options *runtime;
    tn_engine *engine;
} opening;

// ---- Options ----

static const tn_named_shape *copy_shapes(tn_arena *arena, const tn_named_shape *shapes, int count) {
    if (count < 0 || (count && !shapes))
        tn_raise(TN_INVALID_ARGUMENT, "a list of shapes is NULL or has a negative length");
    tn_named_shape *copy = TN_COPY(arena, tn_named_shape, shapes, count);
    for (int i = 0; i < count; i++) {
        if (!shapes[i].name || shapes[i].rank < 0 || (shapes[i].rank && !shapes[i].shape))
            tn_raise(TN_INVALID_ARGUMENT,
                     "shape %d in the build options has no name or no dimensions", i);
        copy[i].name = tn_format(arena, "%s", shapes[i].name);
        copy[i].shape = TN_COPY(arena, int64_t, shapes[i].shape, shapes[i].rank);
    }
    return copy;
}

static void read_build_options(tn_engine *engine, const tn_build_options *given) {
    tn_build_options *build = &engine->build;
    tn_read_sized(build, sizeof *build, given, "tn_build_options");
    if ((unsigned)build->precision > TN_PRECISION_BF16)
        tn_raise(TN_INVALID_ARGUMENT, "%d is not a tn_precision", (int)build->precision);
    build->shapes = copy_shapes(&engine->arena, build->shapes, build->shape_count);
    build->min_shapes = copy_shapes(&engine->arena, build->min_shapes, build->min_shape_count);
    build->max_shapes = copy_shapes(&engine->arena, build->max_shapes, build->max_shape_count);
}

static void read_hooks(tn_engine *engine, const tn_hooks *given) {
    tn_read_sized(&engine->hooks, sizeof engine->hooks, given, "tn_hooks");
    if (!engine->hooks.allocate != !engine->hooks.release)
        tn_raise(TN_INVALID_ARGUMENT, "the hooks need both allocate and release, or neither");
}

// ---- Compiling ahead of the first run ----

static void check_operators(tn_arena *arena, void *argument) {
    const tn_engine *engine = argument;
    tn_text list = {.arena = arena};
    int unknown = tn_list_unknown_operators(&list, engine->network);
    if (unknown)
        tn_raise(TN_UNSUPPORTED,
                 "the model uses %d unknown operator%s:%s\n  export %s as standard ONNX operators "
                 "or as %s",
                 unknown, unknown == 1 ? "" : "s", list.bytes, unknown == 1 ? "it" : "them",
                 unknown == 1 ? "a function of the model" : "functions of the model");
    int opset = tn_opset_version(&engine->network->opsets, "");
    if (opset > TN_NEWEST_OPSET)
        tn_log(&engine->hooks, TN_WARNING,
               "the model's opset is %d; its operators are read as in opset %d", opset,
               TN_NEWEST_OPSET);
}

// The first input with a dimension that is open; NULL if there is none.
static const tn_port *open_port(const tn_engine *engine, const tn_input_shape *inputs) {
    const tn_onnx_graph *graph = &engine->network->graph;
    for (int i = 0; i < graph->inputs.count; i++) {
        const tn_port *port = &graph->inputs.items[i];
        if (inputs ? tn_element_count(inputs[i].tensors->rank, inputs[i].tensors->shape) < 0
                   : port->rank < 0)
            return port;
    }
    return NULL;
}

static bool takes_only_tensors(const tn_engine *engine) {
    const tn_onnx_graph *graph = &engine->network->graph;
    for (int i = 0; i < graph->inputs.count; i++)
        if (graph->inputs.items[i].kind != TN_TENSOR) return false;
    return true;
}

static void compile_range(tn_arena *arena, tn_engine *engine) {
    const tn_build_options *build = &engine->build;
    tn_request request = {
        .inputs = tn_named_shapes(arena, engine, build->max_shapes, build->max_shape_count),
        .least = tn_named_shapes(arena, engine, build->min_shapes, build->min_shape_count),
        .real = true};
    const tn_port *port = open_port(engine, request.inputs);
    if (port || !request.inputs)
        tn_raise(TN_INVALID_ARGUMENT, "a sealed engine needs a greatest shape for input '%s'",
                 port ? port->name : "");
    if (!request.least)
        tn_raise(TN_INVALID_ARGUMENT,
                 "a sealed engine needs a least shape for each input of unknown rank");
    for (int i = 0; i < engine->network->graph.inputs.count; i++) {
        const tn_tensor *low = request.least[i].tensors, *high = request.inputs[i].tensors;
        bool ordered = low->rank == high->rank;
        for (int k = 0; ordered && k < low->rank; k++)
            ordered = (low->shape[k] < 0 ? 1 : low->shape[k]) <= high->shape[k];
        if (!ordered)
            tn_raise(TN_INVALID_ARGUMENT,
                     "the least shape of input '%s' is not within its greatest",
                     engine->network->graph.inputs.items[i].name);
    }
    tn_compile_variant(engine, &request);
}

static void compile_ahead(tn_arena *arena, void *argument) {
    tn_engine *engine = argument;
    const tn_build_options *build = &engine->build;
    if (build->max_shape_count || (build->sealed && !build->shape_count))
        compile_range(arena, engine);
    for (int first = 0; first < build->shape_count || !(first || engine->variants);) {
        int end = tn_shape_set_end(build->shapes, build->shape_count, first);
        tn_request request = {
            .inputs = tn_named_shapes(arena, engine, build->shapes + first, end - first),
            .bound = end > first};
        request.real = !open_port(engine, request.inputs);
        // Without the inputs' ranks and lengths, nothing can be compiled until a call brings them.
        if (request.inputs && takes_only_tensors(engine)) tn_compile_variant(engine, &request);
        first = end > first ? end : first + 1;
    }
}

static void start(void *argument) {
    tn_engine *engine = argument;
    if (!engine->device->absent)
        engine->queue = engine->device->backend->open_queue(&engine->arena, engine->device);
    tn_check(tn_with_arena(compile_ahead, engine));
}

// ---- Devices ----

typedef struct attempt {
    tn_engine *engine;
    const tn_device *common;
} attempt;

static void open_and_start(void *argument) {
    const attempt *a = argument;
    tn_engine *engine = a->engine;
    static const tn_backend *const backends[] = {NULL, &tn_cuda_backend, &tn_cpu_backend,
                                                 &tn_reference_backend};
    tn_device *common = TN_COPY(&engine->arena, tn_device, a->common, 1);
    common->backend = backends[engine->kind];
    engine->device = engine->heap.device = common->backend->open(&engine->arena, common);
    engine->heap.memory = engine->device->memory;
    tn_check(tn_on_device(engine->device, start, engine));
}

static void release_compiled(void *argument) {
    tn_engine *engine = argument;
    for (size_t i = 0; i < engine->weights.capacity; i++)
        if (engine->weights.entries[i].key)
            tn_release(&engine->heap, engine->weights.entries[i].value);
    engine->weights = (tn_table){.arena = &engine->arena};
    while (engine->variants) {
        tn_variant *variant = engine->variants;
        engine->variants = variant->next;
        tn_arena_release(&variant->arena);
        free(variant);
    }
}

static void close_device(tn_engine *engine) {
    if (engine->device && tn_on_device(engine->device, release_compiled, engine) != TN_OK)
        release_compiled(engine);
    engine->device = NULL;
}

// Tries each device from `first` on, if the caller left the choice open.
static void open_device(tn_engine *engine, const tn_device *common, tn_device_kind first,
                        bool may_fall_back) {
    for (engine->kind = first;; engine->kind++) {
        tn_status status = tn_protect(open_and_start, &(attempt){engine, common});
        if (status == TN_OK) return;
        if (status != TN_UNAVAILABLE || !may_fall_back || engine->kind == TN_DEVICE_REFERENCE)
            tn_reraise(status);
        if (engine->kind == TN_DEVICE_CPU)
            tn_log(&engine->hooks, TN_WARNING, "using the reference back end, which is slow: %s",
                   tn_last_error());
        else
            tn_log(&engine->hooks, engine->device ? TN_WARNING : TN_INFO, "not using a GPU: %s",
                   tn_last_error());
        close_device(engine);
    }
}

// ---- The public functions ----

static void open_engine(void *argument) {
    opening *o = argument;
    tn_runtime_options runtime;
    tn_read_sized(&runtime, sizeof runtime, o->runtime, "tn_runtime_options");
    if ((unsigned)runtime.device > TN_DEVICE_REFERENCE || runtime.threads < 0 || runtime.gpu < 0)
        tn_raise(TN_INVALID_ARGUMENT,
                 "the runtime options hold an unknown device or a negative number");
    tn_engine *engine = o->engine = calloc(1, sizeof *engine);
    if (!engine) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    engine->references = 1;
    engine->weights.arena = &engine->arena;
    pthread_mutex_init(&engine->lock, NULL);
    read_hooks(engine, runtime.hooks);

    tn_engine_file file = {.device = TN_DEVICE_CUDA};
    if (o->network) {
        tn_network_freeze(o->network);
        engine->network = tn_network_retain(o->network);
    } else {
        file = tn_read_engine_file(o->path);
        engine->network = file.network;
    }
    read_build_options(engine, o->network ? o->build : &file.build);
    tn_check(tn_with_arena(check_operators, engine));

    tn_device common = {.build = &engine->build,
                        .hooks = &engine->hooks,
                        .store = tn_store_create(&engine->arena, runtime.cache),
                        .pool =
                            tn_pool_create(&engine->arena, runtime.threads ? runtime.threads
                                                                           : tn_available_cores()),
                        .gpu = runtime.gpu};
    for (int i = 0; i < file.blobs.count; i++)
        if (file.blobs.items[i].kind != TN_BLOB_HOST_CODE || runtime.trust_host_code)
            tn_store_adopt(common.store, file.blobs.items[i]);
    open_device(engine, &common, runtime.device ? runtime.device : file.device, !runtime.device);
    // An engine file is opened to be run, so a GPU that is not there will not do.
    if (!o->network && !runtime.device && engine->device->absent) {
        close_device(engine);
        open_device(engine, &common, TN_DEVICE_CPU, true);
    }
    if (!o->network && !runtime.device && engine->kind != file.device)
        tn_log(
            &engine->hooks, TN_WARNING,
            "the device that the engine was built for is not here, so it was compiled again for %s",
            engine->device->name);
}

static tn_status open_or_fail(opening o, tn_engine **engine) {
    if (!engine || (!o.network && !o.path))
        return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    tn_status status = tn_protect(open_engine, &o);
    if (status != TN_OK) tn_engine_destroy(o.engine);
    *engine = status == TN_OK ? o.engine : NULL;
    return status;
}

tn_status tn_engine_build(tn_network *network, const tn_build_options *build,
                          const tn_runtime_options *runtime, tn_engine **engine) {
    return open_or_fail((opening){.network = network, .build = build, .runtime = runtime}, engine);
}

tn_status tn_engine_load(const char *path, const tn_runtime_options *runtime, tn_engine **engine) {
    return open_or_fail((opening){.path = path, .runtime = runtime}, engine);
}

static void save_engine(void *argument) {
    const opening *o = argument;
    const tn_engine *engine = o->engine;
    tn_write_engine_file(o->path, engine->network, &engine->build, engine->kind,
                         engine->device->store);
}

tn_status tn_engine_save(tn_engine *engine, const char *path) {
    if (!engine || !path) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    pthread_mutex_lock(&engine->lock);
    tn_status status = tn_protect(save_engine, &(opening){.engine = engine, .path = path});
    pthread_mutex_unlock(&engine->lock);
    return status;
}

void tn_engine_destroy(tn_engine *engine) {
    if (!engine || --engine->references) return;
    close_device(engine);
    tn_arena_release(&engine->arena);
    tn_network_destroy(engine->network);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

tn_device_kind tn_engine_device(const tn_engine *engine) {
    return engine ? engine->kind : TN_DEVICE_BEST;
}

int tn_engine_input_count(const tn_engine *engine) {
    return engine ? engine->network->graph.inputs.count : 0;
}

int tn_engine_output_count(const tn_engine *engine) {
    return engine ? engine->network->graph.outputs.count : 0;
}

const tn_port *tn_engine_input(const tn_engine *engine, int index) {
    return index >= 0 && index < tn_engine_input_count(engine)
               ? &engine->network->graph.inputs.items[index]
               : NULL;
}

const tn_port *tn_engine_output(const tn_engine *engine, int index) {
    return index >= 0 && index < tn_engine_output_count(engine)
               ? &engine->network->graph.outputs.items[index]
               : NULL;
}
