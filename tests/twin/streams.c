// Streams, events and graphs. Work runs as soon as it is given, unless its stream is capturing. A
// graph's nodes run in the order least like that of their capture, so that a missing edge shows.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"
#include "clock.h"

// As the driver numbers a graph's nodes.
typedef enum work_kind { KERNEL = 0, COPY = 1, FILL = 2 } work_kind;

enum { MOST_ARGUMENT_BYTES = 4096, MOST_EDGES = 64 };

// While a stream captures, a node's handle is 1 + its place.
typedef struct nodes {
    void *items[MOST_EDGES];
    size_t count;
} nodes;

typedef struct work {
    work_kind kind;
    twin_launch launch;             // in a graph, it owns its arguments
    void (*function)(const void *); // if not NULL, it stands in for the kernel
    size_t argument_bytes;
    void *target;
    const void *source;
    size_t bytes;
    unsigned char value;
    nodes follows; // in a graph
} work;

typedef struct sequence {
    work *items;
    size_t count;
} sequence;

typedef struct queue {
    sequence *capture;
    nodes latest;
    bool invalidated;
} queue;

static void *must(void *memory) {
    if (!memory) abort();
    return memory;
}

// The default streams' handles are small numbers.
static queue *as_queue(void *stream) {
    return (uintptr_t)stream <= 2 ? NULL : stream;
}

static bool is_capturing(void *stream) {
    return as_queue(stream) && as_queue(stream)->capture;
}

static void append(sequence *graph, work item) {
    if (item.kind == KERNEL) {
        size_t bytes = item.function ? item.argument_bytes : item.launch.kernel->argument_bytes;
        item.launch.arguments = memcpy(must(malloc(bytes)), item.launch.arguments, bytes);
    }
    graph->items = must(realloc(graph->items, (graph->count + 1) * sizeof item));
    graph->items[graph->count++] = item;
}

static void capture(queue *stream, work item) {
    item.follows = stream->latest;
    append(stream->capture, item);
    stream->latest = (nodes){{(void *)stream->capture->count}, 1}; // NOLINT(*-int-to-ptr)
}

static void empty(sequence *graph) {
    for (size_t i = 0; i < graph->count; i++) free((void *)graph->items[i].launch.arguments);
    free(graph->items);
    *graph = (sequence){0};
}

static int run_kernel(twin_launch launch) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static _Alignas(64) unsigned char arguments[MOST_ARGUMENT_BYTES];
    pthread_mutex_lock(&lock);
    launch.arguments = memcpy(arguments, launch.arguments, launch.kernel->argument_bytes);
    bool ran = twin_run_grid(&launch);
    twin_pass_time(&launch);
    pthread_mutex_unlock(&lock);
    return ran ? 0 : twin_fail_context();
}

static int submit(void *stream, work item) {
    int error = twin_context_error();
    if (error) return error;
    if (!twin_within_bounds(item.target, item.bytes) ||
        !twin_within_bounds(item.source, item.bytes))
        return twin_refuse(TWIN_INVALID_VALUE, "%zu bytes run past an allocation", item.bytes);
    if (is_capturing(stream))
        capture(as_queue(stream), item);
    else if (item.function)
        item.function(item.launch.arguments);
    else if (item.kind == KERNEL)
        return run_kernel(item.launch);
    else if (item.kind == COPY && item.bytes)
        memmove(item.target, item.source, item.bytes);
    else if (item.bytes)
        memset(item.target, item.value, item.bytes);
    return 0;
}

// ---- Work ----

int cuMemcpyAsync(void *target, const void *source, size_t bytes, void *stream) {
    return submit(stream, (work){COPY, .target = target, .source = source, .bytes = bytes});
}

int cuMemsetD8Async(void *target, unsigned char value, size_t bytes, void *stream) {
    return submit(stream, (work){FILL, .target = target, .value = value, .bytes = bytes});
}

int twin_queue_function(void *stream, void (*run)(const void *), const void *argument,
                        size_t bytes) {
    if (!run) return TWIN_INVALID_VALUE;
    return submit(stream, (work){KERNEL, {.arguments = argument}, run, .argument_bytes = bytes});
}

static const char *broken_limit(const twin_launch *launch, const twin_module *module) {
    twin_dim3 grid = launch->grid, block = launch->block, cluster = launch->cluster;
    uint64_t threads = (uint64_t)block.x * block.y * block.z;
    uint64_t cluster_blocks = (uint64_t)cluster.x * cluster.y * cluster.z;
    if (!grid.x || !grid.y || !grid.z) return "its grid is empty";
    if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) return "its grid is too large";
    if (!threads || threads > TWIN_MOST_THREADS || threads > launch->kernel->most_threads)
        return "its blocks have no threads, or too many";
    if (launch->shared_bytes > (unsigned)module->shared_limit)
        return "it asks for more shared memory than it has been allowed";
    if (launch->kernel->argument_bytes > MOST_ARGUMENT_BYTES) return "its arguments are too large";
    if (!cluster_blocks || cluster_blocks > TWIN_MOST_CLUSTER_BLOCKS || grid.x % cluster.x ||
        grid.y % cluster.y || grid.z % cluster.z)
        return "its clusters are too large or do not divide its grid";
    if (cluster_blocks > 1 && twin_architecture() < 90) return "clusters need sm_90";
    return NULL;
}

static twin_dim3 as_dim3(const unsigned *sizes) {
    return (twin_dim3){sizes[0], sizes[1], sizes[2]};
}

int cuLaunchKernelEx(const tn_launch_config *config, void *function, void **parameters,
                     void **extra) {
    if (extra || !parameters) return TWIN_INVALID_VALUE;
    const twin_module *module = function;
    twin_launch launch = {.kernel = module->kernel,
                          .grid = as_dim3(config->grid),
                          .block = as_dim3(config->block),
                          .cluster = {1, 1, 1},
                          .shared_bytes = config->shared_bytes,
                          .arguments = parameters[0]};
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const tn_launch_attribute *attribute = &config->attributes[i];
        if (attribute->id == TN_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            launch.cluster = as_dim3(attribute->value);
        else if (attribute->id == TN_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            launch.overlaps = attribute->value[0];
        else if (attribute->id == TN_CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
            launch.has_carveout = true;
        else
            return twin_refuse(TWIN_INVALID_VALUE, "launch attribute %d is unknown", attribute->id);
    }
    const char *why = broken_limit(&launch, module);
    if (why)
        return twin_refuse(TWIN_INVALID_VALUE, "cannot launch %s: %s", launch.kernel->name, why);
    return submit(config->stream, (work){KERNEL, .launch = launch});
}

// ---- Streams ----

int cuStreamCreate(void **stream, unsigned flags) {
    (void)flags;
    int error = twin_context_error();
    if (!error) *stream = must(calloc(1, sizeof(queue)));
    return error;
}

int cuStreamDestroy_v2(void *stream) {
    if (!as_queue(stream)) return TWIN_INVALID_HANDLE;
    if (is_capturing(stream)) cuGraphDestroy(as_queue(stream)->capture);
    free(stream);
    return 0;
}

static int refuse_in_capture(void *stream, const char *what) {
    as_queue(stream)->invalidated = true;
    return twin_refuse(TWIN_CAPTURE_UNSUPPORTED, "%s on a stream that is capturing", what);
}

int cuStreamSynchronize(void *stream) {
    return is_capturing(stream) ? refuse_in_capture(stream, "a wait") : twin_context_error();
}

int cuStreamIsCapturing(void *stream, int *status) {
    *status = is_capturing(stream) ? 1 + as_queue(stream)->invalidated : 0;
    return 0;
}

int cuStreamBeginCapture_v2(void *stream, int mode) {
    (void)mode;
    if (!as_queue(stream))
        return twin_refuse(TWIN_CAPTURE_UNSUPPORTED, "a default stream captures");
    if (is_capturing(stream)) return TWIN_ILLEGAL_STATE;
    *as_queue(stream) = (queue){.capture = must(calloc(1, sizeof(sequence)))};
    return 0;
}

int cuStreamGetCaptureInfo_v2(void *stream, int *status, uint64_t *id, void **graph,
                              void *const **latest, size_t *count) {
    if (!is_capturing(stream) || id || graph) return TWIN_INVALID_VALUE;
    *latest = as_queue(stream)->latest.items;
    *count = as_queue(stream)->latest.count;
    return cuStreamIsCapturing(stream, status);
}

int cuStreamUpdateCaptureDependencies(void *stream, void **latest, size_t count, unsigned flags) {
    if (!is_capturing(stream)) return TWIN_ILLEGAL_STATE;
    if (flags != TN_CU_STREAM_SET_CAPTURE_DEPENDENCIES || count > MOST_EDGES)
        return TWIN_INVALID_VALUE;
    nodes given = {.count = count};
    for (size_t i = 0; i < count; i++) {
        given.items[i] = latest[i];
        for (size_t k = 0; k < i; k++)
            if (latest[k] == latest[i]) return twin_refuse(TWIN_INVALID_VALUE, "an edge repeats");
    }
    as_queue(stream)->latest = given;
    return 0;
}

int cuStreamEndCapture(void *stream, void **graph) {
    if (!is_capturing(stream)) return TWIN_ILLEGAL_STATE;
    queue ended = *as_queue(stream);
    *as_queue(stream) = (queue){0};
    *graph = ended.invalidated ? NULL : ended.capture;
    if (ended.invalidated) cuGraphDestroy(ended.capture);
    return ended.invalidated ? TWIN_CAPTURE_INVALIDATED : 0;
}

// ---- Events. Each is the time of its record in milliseconds, or 0 if it has none ----

int cuEventCreate(void **event, unsigned flags) {
    (void)flags;
    int error = twin_context_error();
    if (!error) *event = must(calloc(1, sizeof(double)));
    return error;
}

int cuEventDestroy_v2(void *event) {
    free(event);
    return 0;
}

int cuEventRecord(void *event, void *stream) {
    *(double *)event = is_capturing(stream) ? 0 : twin_milliseconds();
    return twin_context_error();
}

int cuEventSynchronize(void *event) {
    return event ? twin_context_error() : TWIN_INVALID_HANDLE;
}

int cuEventElapsedTime(float *milliseconds, void *start, void *end) {
    double from = *(double *)start, to = *(double *)end;
    if (from == 0 || to == 0) return twin_refuse(TWIN_INVALID_HANDLE, "an event has no time");
    *milliseconds = (float)(to - from);
    return 0;
}

// ---- Graphs. An executable graph is a copy ----

int cuGraphGetNodes(void *graph, void **nodes, size_t *count) {
    sequence *all = graph;
    if (!nodes || *count > all->count) *count = all->count;
    for (size_t i = 0; nodes && i < *count; i++) nodes[i] = &all->items[i];
    return 0;
}

int cuGraphNodeGetType(void *node, int *type) {
    *type = (int)((work *)node)->kind;
    return 0;
}

int cuGraphDestroy(void *graph) {
    if (!graph) return TWIN_INVALID_VALUE;
    empty(graph);
    free(graph);
    return 0;
}

static void assign(sequence *target, const sequence *source) {
    empty(target);
    for (size_t i = 0; i < source->count; i++) append(target, source->items[i]);
}

int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags) {
    (void)flags;
    int error = twin_context_error();
    if (error) return error;
    *executable = must(calloc(1, sizeof(sequence)));
    assign(*executable, graph);
    return 0;
}

int cuGraphExecUpdate_v2(void *executable, void *graph, tn_graph_update *update) {
    const sequence *old = executable, *new = graph;
    bool alike = old->count == new->count;
    for (size_t i = 0; alike && i < old->count; i++)
        alike = old->items[i].kind == new->items[i].kind;
    *update = (tn_graph_update){.result = alike ? 0 : 2}; // the topology changed
    if (!alike) return TWIN_UPDATE_FAILURE;
    assign(executable, graph);
    return 0;
}

int cuGraphExecKernelNodeSetParams_v2(void *executable, void *node, const tn_kernel_node *kernel) {
    const sequence *graph = executable;
    const twin_module *module = kernel->function;
    if (!node || (size_t)node > graph->count) return TWIN_INVALID_VALUE;
    work *item = &graph->items[(size_t)node - 1];
    if (item->launch.kernel != module->kernel) abort(); // the driver would take it
    twin_launch launch = item->launch;
    launch.grid = as_dim3(kernel->grid);
    launch.block = as_dim3(kernel->block);
    launch.shared_bytes = kernel->shared_bytes;
    if (broken_limit(&launch, module)) return TWIN_INVALID_VALUE;
    memcpy((void *)launch.arguments, kernel->parameters[0], launch.kernel->argument_bytes);
    item->launch = launch;
    return 0;
}

// Each node waits on the stack until those that it follows have run, the latest first.
static int run_node(void *stream, const sequence *graph, bool *done, size_t place) {
    if (done[place]) return 0;
    size_t *stack = must(malloc(graph->count * sizeof(size_t))), depth = 0;
    int error = 0;
    for (stack[depth++] = place; depth && !error;) {
        const work *item = &graph->items[stack[depth - 1]];
        size_t latest = 0;
        for (size_t i = 0; i < item->follows.count; i++) {
            size_t handle = (size_t)item->follows.items[i];
            if (!done[handle - 1] && handle > latest) latest = handle;
        }
        if (latest) {
            stack[depth++] = latest - 1;
        } else {
            done[stack[--depth]] = true;
            error = submit(stream, *item);
        }
    }
    free(stack);
    return error;
}

int cuGraphLaunch(void *executable, void *stream) {
    if (is_capturing(stream)) return refuse_in_capture(stream, "a graph's launch");
    const sequence *graph = executable;
    int error = twin_context_error();
    bool *done = must(calloc(graph->count + 1, sizeof(bool)));
    for (size_t i = graph->count; !error && i--;) error = run_node(stream, graph, done, i);
    free(done);
    return error;
}

int cuGraphExecDestroy(void *executable) {
    return cuGraphDestroy(executable);
}
