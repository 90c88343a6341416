// Building, loading, saving and destroying engines.
#include "runtime/engine.h"

#include <stdlib.h>

#include "runtime/engine_file.h"
#include "runtime/keep.h"
#include "runtime/provenance.h"

typedef struct opening {
    tn_network *network; // or NULL, to load `path`
    const char *path;    // or NULL, to parse `bytes`
    tn_bytes bytes;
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
    if (build->architecture_count < 0 || (build->architecture_count && !build->architectures))
        tn_raise(TN_INVALID_ARGUMENT, "the list of architectures is NULL or has a negative length");
    build->architectures =
        TN_COPY(&engine->arena, int, build->architectures, build->architecture_count);
    for (int i = 0; i < build->architecture_count; i++)
        if (build->architectures[i] <= 0)
            tn_raise(TN_INVALID_ARGUMENT, "%d is not an architecture", build->architectures[i]);
    build->keep_float32 = tn_checked_patterns(&engine->arena, engine->network, build->keep_float32,
                                              build->keep_float32_count);
    build->size = sizeof *build;
}

static void read_hooks(tn_engine *engine, const tn_hooks *given) {
    tn_read_sized(&engine->hooks, sizeof engine->hooks, given, "tn_hooks");
    if (!engine->hooks.allocate != !engine->hooks.release)
        tn_raise(TN_INVALID_ARGUMENT, "the hooks need both allocate and release, or neither");
}

// ---- Compiling ahead of the first run ----

static const char *advice_on(tn_arena *arena, const tn_network *network, int unknown) {
    const char *layout = tn_find_private_layout(arena, network);
    if (layout)
        return tn_format(arena,
                         "%s is ONNX Runtime's layout for the machine that optimised the model: "
                         "save it at the extended level (ORT_ENABLE_EXTENDED), or use the original",
                         layout);
    return tn_format(arena, "export %s as standard ONNX operators or as %s, or load a plugin",
                     unknown == 1 ? "it" : "them",
                     unknown == 1 ? "a function of the model" : "functions of the model");
}

void tn_check_operators(tn_arena *arena, void *argument) {
    const tn_engine *engine = argument;
    tn_text list = {.arena = arena};
    int unknown = tn_list_unknown_operators(&list, engine->network);
    if (unknown)
        tn_raise(TN_UNSUPPORTED, "the model uses %d unknown operator%s:%s\n  %s", unknown,
                 unknown == 1 ? "" : "s", list.bytes, advice_on(arena, engine->network, unknown));
    int opset = tn_opset_version(&engine->network->opsets, "");
    if (opset > TN_NEWEST_OPSET)
        tn_log(&engine->hooks, TN_WARNING,
               "the model's opset is %d; its operators are read as in opset %d", opset,
               TN_NEWEST_OPSET);
}

// A request for the declared range has no inputs.
typedef struct order {
    tn_engine *engine;
    tn_request request;
} order;

static void compile_order(tn_arena *arena, void *argument) {
    order *o = argument;
    if (o->request.inputs)
        tn_compile_variant(o->engine, &o->request);
    else
        tn_compile_range(arena, o->engine, o->request.setting);
}

// Sizes may suit only one of a switch's branches. With the If left in, the other fails in a run.
static void compile_each_setting(tn_arena *arena, tn_engine *engine, tn_request request) {
    order o = {engine, request};
    int made = 0;
    for (tn_setting setting = TN_OFF; engine->switch_input >= 0 && setting <= TN_ON; setting++) {
        o.request.setting = setting;
        tn_status status = tn_with_arena(compile_order, &o);
        if (status != TN_INVALID_MODEL && status != TN_INVALID_ARGUMENT && status != TN_UNSUPPORTED)
            tn_check(status);
        made += status == TN_OK;
    }
    o.request.setting = TN_ANY_SETTING;
    if (made < 1 + engine->build.sealed) compile_order(arena, &o);
}

void tn_compile_ahead(tn_arena *arena, void *argument) {
    tn_engine *engine = argument;
    const tn_build_options *build = &engine->build;
    if (build->max_shape_count || (build->sealed && !build->shape_count))
        compile_each_setting(arena, engine, (tn_request){0});
    for (int first = 0; first < build->shape_count || !(first || tn_newest_variant(engine));) {
        int end = tn_shape_set_end(build->shapes, build->shape_count, first);
        tn_request request = {
            .inputs = tn_named_shapes(arena, engine, build->shapes + first, end - first),
            .bound = end > first};
        request.real = !tn_open_port(engine, request.inputs);
        // Without the inputs' ranks and lengths, nothing can be compiled until a call brings them.
        if (request.inputs && tn_takes_only_tensors(engine))
            compile_each_setting(arena, engine, request);
        first = end > first ? end : first + 1;
    }
}

// An output may be listed twice, and its name then stands for the first.
static tn_table index_ports(tn_arena *arena, const tn_port *ports, int count) {
    tn_table table = {.arena = arena};
    for (int i = count; i--;) tn_name_set(&table, ports[i].name, &ports[i]);
    return table;
}

static void start(void *argument) {
    tn_engine *engine = argument;
    if (!engine->device->absent)
        engine->queue = engine->device->backend->open_queue(&engine->arena, engine->device);
    const tn_onnx_graph *graph = &engine->network->graph;
    engine->switch_input = engine->build.unoptimized ? -1 : tn_find_switch(graph);
    tn_check(tn_with_arena(tn_compile_ahead, engine));
    engine->ports[0] = index_ports(&engine->arena, graph->outputs.items, graph->outputs.count);
    engine->ports[1] = index_ports(&engine->arena, graph->inputs.items, graph->inputs.count);
    engine->outputs = TN_COPY(&engine->arena, tn_port, graph->outputs.items, graph->outputs.count);
    for (int i = 0; i < graph->outputs.count; i++)
        if (engine->outputs[i].type == TN_UNDEFINED)
            engine->outputs[i] = tn_inferred_output(&engine->arena, engine, engine->variants, i);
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
    tn_free_variants(atomic_exchange(&engine->variants, NULL));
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

// ---- Other architectures ----

static void compile_and_close(tn_network *network, tn_device_kind kind, const tn_device *common) {
    tn_engine engine = {.network = network,
                        .fitted.network = network,
                        .build = *common->build,
                        .hooks = *common->hooks,
                        .kind = kind};
    tn_status status = tn_protect(open_and_start, &(attempt){&engine, common});
    close_device(&engine);
    tn_arena_release(&engine.arena);
    tn_check(status);
}

static void add_architectures(tn_network *network, const tn_device *common) {
    tn_build_options build = *common->build;
    tn_device absent = {.build = &build,
                        .hooks = common->hooks,
                        .store = common->store,
                        .pool = common->pool,
                        .elsewhere = true};
    // A sealed engine is for a machine with no compiler, whose GPU may not be this one.
    if (build.sealed && build.architecture) compile_and_close(network, TN_DEVICE_CUDA, &absent);
    for (int i = 0; i < build.architecture_count; i++) {
        build.architecture = build.architectures[i];
        compile_and_close(network, TN_DEVICE_CUDA, &absent);
    }
}

void tn_fill_store(tn_network *network, tn_device_kind kind, const tn_device *common) {
    if (kind == TN_DEVICE_CUDA) add_architectures(network, common);
    if (kind != TN_DEVICE_CUDA || !common->build->architecture_count)
        compile_and_close(network, kind, common);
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
    pthread_mutex_init(&engine->lock, NULL);
    pthread_mutex_init(&engine->roster_lock, NULL);
    read_hooks(engine, runtime.hooks);

    tn_engine_file file = {.device = TN_DEVICE_CUDA};
    if (o->network) {
        tn_network_freeze(o->network);
        engine->network = tn_network_retain(o->network);
    } else {
        file = o->path ? tn_read_engine_file(o->path) : tn_parse_engine_file(o->bytes);
        engine->network = file.network;
        if (file.device == TN_DEVICE_BEST) file.device = TN_DEVICE_CUDA;
    }
    engine->fitted.network = tn_network_retain(engine->network);
    read_build_options(engine, o->network ? o->build : &file.build);
    tn_check(tn_with_arena(tn_check_operators, engine));

    tn_device common = {.build = &engine->build,
                        .hooks = &engine->hooks,
                        .store = tn_store_create(&engine->arena, runtime.cache),
                        .pool =
                            tn_pool_create(&engine->arena, runtime.threads ? runtime.threads
                                                                           : tn_available_cores()),
                        .gpu = runtime.gpu};
    for (int i = 0; i < file.blobs.count; i++)
        if ((file.blobs.items[i].kind != TN_BLOB_HOST_CODE || runtime.trust_host_code) &&
            !tn_store_adopt(common.store, file.blobs.items[i]))
            tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    open_device(engine, &common, runtime.device ? runtime.device : file.device, !runtime.device);
    if (o->network && engine->kind == TN_DEVICE_CUDA) add_architectures(engine->network, &common);
    // An engine file is opened to be run, so a GPU that is not there will not do.
    if (!o->network && !runtime.device && engine->device->absent) {
        close_device(engine);
        open_device(engine, &common, TN_DEVICE_CPU, true);
    }
    tn_note_provenance(engine->device);
    if (o->network) return;
    if (engine->kind == file.device)
        tn_report_changes(engine->device, &file);
    else if (!runtime.device && file.device == TN_DEVICE_CPU && !runtime.trust_host_code)
        tn_log(&engine->hooks, TN_WARNING,
               "if you trust the engine's file, its own CPU code needs no compiler: pass "
               "--trust-host-code, or set trust_host_code");
    else if (!runtime.device)
        tn_log(
            &engine->hooks, TN_WARNING,
            "the device that the engine was built for is not here, so it was compiled again for %s",
            engine->device->name);
}

static tn_status open_or_fail(opening o, tn_engine **engine) {
    if (!engine || (!o.network && !o.path && !o.bytes.data))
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

tn_status tn_engine_parse(const void *bytes, size_t size, const tn_runtime_options *runtime,
                          tn_engine **engine) {
    return open_or_fail((opening){.bytes = {bytes, size}, .runtime = runtime}, engine);
}

typedef struct saving {
    const tn_engine *engine;
    tn_engine_target target;
    size_t size;
} saving;

static void save_engine(void *argument) {
    saving *s = argument;
    const tn_engine *engine = s->engine;
    s->size = tn_write_engine(s->target, engine->fitted.network, &engine->build, engine->kind,
                              engine->device->store);
}

static tn_status save(tn_engine *engine, tn_engine_target target, size_t *size) {
    saving s = {engine, target, 0};
    pthread_mutex_lock(&engine->lock);
    tn_status status = tn_protect(save_engine, &s);
    pthread_mutex_unlock(&engine->lock);
    if (size) *size = s.size;
    return status;
}

tn_status tn_engine_save(tn_engine *engine, const char *path) {
    if (!engine || !path) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    return save(engine, (tn_engine_target){.path = path}, NULL);
}

tn_status tn_engine_serialize(tn_engine *engine, void *bytes, size_t capacity, size_t *size) {
    if (!engine || !size || (capacity && !bytes))
        return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    return save(engine, (tn_engine_target){.memory = bytes, .capacity = capacity}, size);
}

void tn_engine_destroy(tn_engine *engine) {
    if (!engine || --engine->references) return;
    close_device(engine);
    tn_arena_release(&engine->arena);
    tn_network_destroy(engine->fitted.network);
    tn_network_destroy(engine->network);
    pthread_mutex_destroy(&engine->lock);
    pthread_mutex_destroy(&engine->roster_lock);
    free(engine);
}

tn_device_kind tn_engine_device(const tn_engine *engine) {
    return engine ? engine->kind : TN_DEVICE_BEST;
}

const tn_build_options *tn_engine_options(const tn_engine *engine) {
    return engine ? &engine->build : NULL;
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
    return index >= 0 && index < tn_engine_output_count(engine) ? &engine->outputs[index] : NULL;
}
