// Convolutions through cuDNN's backend descriptors: a graph of the convolution, a residual, a bias
// and a ReLU, for which the heuristic's engines are tried until one makes a plan. Rank r tries
// every RANKS-th engine from the r-th on, so that ranks can be built at once and never meet.
#include <pthread.h>
#include <stdlib.h>

#include "backend/cuda/library.h"

enum { RANKS = 3, MOST_ENGINES = 96, MOST_ATTEMPTS = 12, MOST_NOTES = 32, ALIGNMENT = 16 };

// Tensors' identifiers.
enum { INPUT = 1, WEIGHTS, OUTPUT, RESIDUAL, BIAS, FIRST_VIRTUAL };

// Setting a handle's stream touches its earlier work, and crashes if another thread is capturing
// that. So a queue keeps a handle for as long as it lasts, and no handle is left on a stream that
// may be destroyed. Handles are reused, since destroying one waits for the whole device.
typedef struct handle {
    struct handle *next;
    struct cudnn *library;
    void *value;
} handle;

typedef struct cudnn {
    tn_cudnn_api api;
    bool tf32, deterministic;
    pthread_mutex_t lock; // for `idle`
    handle *idle;
} cudnn;

// One call's state. Descriptors last as `arena` does.
typedef struct session {
    cudnn *library;
    tn_arena *arena;
    tn_status failure; // what a failing call raises
    void *handle;
    struct owned *latest;

    const tn_problem *problem;
    void *operations[4];
    int operation_count;
    void *configuration, *plan;
    int64_t workspace;

    const tn_operands *operands;
    tn_cuda_queue *queue;
} session;

static void check(const session *s, const char *call, int subject, int result) {
    if (result == 0) return;
    char detail[512] = "";
    s->library->api.cudnnGetLastErrorString(detail, sizeof(detail));
    tn_raise(s->failure, "%s (%d) failed: %s %s", call, subject,
             s->library->api.cudnnGetErrorString(result), detail);
}

// `subject` is the number of the attribute or kind of descriptor.
#define CUDNN(s, subject, call, ...) check(s, #call, subject, (s)->library->api.call(__VA_ARGS__))

static void close_library(void *argument) {
    cudnn *library = argument;
    for (handle *idle = library->idle, *next; idle; idle = next) {
        next = idle->next;
        library->api.cudnnDestroy(idle->value);
        free(idle);
    }
    pthread_mutex_destroy(&library->lock);
}

static void *open_library(tn_arena *arena, const tn_cuda_device *device, int64_t *version) {
    cudnn *library = TN_NEW(arena, cudnn, 1);
    tn_load_cudnn(&library->api);
    *version = (int64_t)library->api.cudnnGetVersion();
    library->tf32 = device->gpu.tf32;
    library->deterministic = device->gpu.deterministic;
    pthread_mutex_init(&library->lock, NULL);
    tn_defer(arena, close_library, library);
    return library;
}

static handle *borrow_handle(cudnn *library) {
    pthread_mutex_lock(&library->lock);
    handle *borrowed = library->idle;
    if (borrowed) library->idle = borrowed->next;
    pthread_mutex_unlock(&library->lock);
    if (borrowed) return borrowed;

    borrowed = calloc(1, sizeof(handle));
    if (!borrowed) tn_raise(TN_OUT_OF_MEMORY, "there is no memory left for cuDNN");
    borrowed->library = library;
    int result = library->api.cudnnCreate(&borrowed->value);
    if (result == 0) return borrowed;
    free(borrowed);
    tn_raise(TN_DEVICE_ERROR, "cudnnCreate failed: %s", library->api.cudnnGetErrorString(result));
}

static void return_handle(handle *borrowed) {
    cudnn *library = borrowed->library;
    pthread_mutex_lock(&library->lock);
    borrowed->next = library->idle;
    library->idle = borrowed;
    pthread_mutex_unlock(&library->lock);
}

static void return_from_queue(void *loan) {
    handle *borrowed = loan;
    borrowed->library->api.cudnnSetStream(borrowed->value, TN_CU_STREAM_PER_THREAD);
    return_handle(borrowed);
}

// ---- Descriptors ----

typedef struct owned {
    const cudnn *library;
    void *descriptor; // NULL once it has another owner
    struct owned *earlier;
} owned;

static void destroy_descriptor(void *argument) {
    const owned *held = argument;
    if (held->descriptor) held->library->api.cudnnBackendDestroyDescriptor(held->descriptor);
}

static owned *new_owner(session *s) {
    owned *held = TN_NEW(s->arena, owned, 1);
    *held = (owned){s->library, NULL, s->latest};
    tn_defer(s->arena, destroy_descriptor, held);
    return s->latest = held;
}

static void *create(session *s, int kind) {
    owned *held = new_owner(s);
    void *descriptor = NULL;
    CUDNN(s, kind, cudnnBackendCreateDescriptor, kind, &descriptor);
    return held->descriptor = descriptor;
}

// Moves a descriptor that `s` made into its present arena.
static void keep(session *s, void *descriptor) {
    owned *held = new_owner(s), *old = held->earlier;
    while (old->descriptor != descriptor) old = old->earlier;
    old->descriptor = NULL;
    held->descriptor = descriptor;
}

typedef struct attribute {
    int name, type;
    int64_t count;
    const void *values;
} attribute;

#define MANY(name, type, count, values)                                                            \
    { TN_CUDNN_ATTR_##name, TN_CUDNN_TYPE_##type, count, values }
#define ONE(name, type, c_type, value) MANY(name, type, 1, (c_type[]){value})
#define LINK(name, descriptor) ONE(name, BACKEND_DESCRIPTOR, void *, descriptor)

// A finalised descriptor. Attributes with no values are left out.
static void *make(session *s, int kind, const attribute *attributes, int count) {
    void *descriptor = create(s, kind);
    for (const attribute *a = attributes; a < attributes + count; a++)
        if (a->count)
            CUDNN(s, a->name, cudnnBackendSetAttribute, descriptor, a->name, a->type, a->count,
                  a->values);
    CUDNN(s, kind, cudnnBackendFinalize, descriptor);
    return descriptor;
}

#define MAKE(s, kind, attributes)                                                                  \
    make(s, TN_CUDNN_BACKEND_##kind##_DESCRIPTOR, attributes, TN_COUNT(attributes))

// Returns how many values it wrote; or with no room, how many there are.
static int64_t get(session *s, void *descriptor, int name, int type, int64_t room, void *values) {
    int64_t count = 0;
    CUDNN(s, name, cudnnBackendGetAttribute, descriptor, name, type, room, &count, values);
    return room && count > room ? room : count;
}

// ---- The graph ----

static int data_type(int64_t type) {
    switch (type) {
    case TN_FLOAT16: return TN_CUDNN_DATA_HALF;
    case TN_BFLOAT16: return TN_CUDNN_DATA_BFLOAT16;
    default: return TN_CUDNN_DATA_FLOAT;
    }
}

// `shape` is dense, with its channels last.
static void *tensor(session *s, int64_t id, int64_t type, const int64_t shape[4]) {
    int64_t pitch = id == INPUT ? s->problem->conv.pitch : shape[3], row = shape[2] * pitch;
    const int64_t extents[] = {shape[0], shape[3], shape[1], shape[2]};
    const int64_t strides[] = {shape[1] * row, 1, row, pitch};
    const attribute attributes[] = {
        ONE(TENSOR_DATA_TYPE, DATA_TYPE, int, data_type(type)),
        MANY(TENSOR_DIMENSIONS, INT64, 4, extents),
        MANY(TENSOR_STRIDES, INT64, 4, strides),
        ONE(TENSOR_UNIQUE_ID, INT64, int64_t, id),
        ONE(TENSOR_BYTE_ALIGNMENT, INT64, int64_t, ALIGNMENT),
        MANY(TENSOR_IS_VIRTUAL, BOOLEAN, id >= FIRST_VIRTUAL, (int64_t[]){1}),
    };
    return MAKE(s, TENSOR, attributes);
}

// What the next operation writes.
static void *result_tensor(session *s) {
    const tn_problem *p = s->problem;
    if (s->operation_count == p->residual + (p->bias_type != TN_UNDEFINED) + p->relu)
        return tensor(s, OUTPUT, p->output_type, p->conv.output);
    return tensor(s, FIRST_VIRTUAL + s->operation_count, TN_FLOAT32, p->conv.output);
}

// The padding below or to the right. More engines take it where it equals the padding before.
static int64_t padding_after(const tn_problem *p, int axis) {
    int64_t before = p->conv.padding[axis], stride = p->conv.stride[axis];
    int64_t reach = (p->conv.weights[axis + 1] - 1) * p->conv.dilation[axis] + 1;
    int64_t least =
        (p->conv.output[axis + 1] - 1) * stride + reach - p->conv.input[axis + 1] - before;
    if (before < 0 || least + stride <= 0)
        tn_raise(TN_UNSUPPORTED, "cuDNN takes no negative padding");
    if (before >= least && before < least + stride) return before;
    return least > 0 ? least : 0;
}

static void *add_convolution(session *s) {
    const tn_problem *p = s->problem;
    const int64_t after[] = {padding_after(p, 0), padding_after(p, 1)};
    const attribute window[] = {
        ONE(CONVOLUTION_COMP_TYPE, DATA_TYPE, int, TN_CUDNN_DATA_FLOAT),
        ONE(CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, int, TN_CUDNN_CROSS_CORRELATION),
        ONE(CONVOLUTION_SPATIAL_DIMS, INT64, int64_t, 2),
        MANY(CONVOLUTION_PRE_PADDINGS, INT64, 2, p->conv.padding),
        MANY(CONVOLUTION_POST_PADDINGS, INT64, 2, after),
        MANY(CONVOLUTION_DILATIONS, INT64, 2, p->conv.dilation),
        MANY(CONVOLUTION_FILTER_STRIDES, INT64, 2, p->conv.stride),
    };
    void *input = tensor(s, INPUT, p->input_type, p->conv.input);
    void *weights = tensor(s, WEIGHTS, p->input_type, p->conv.weights);
    void *result = result_tensor(s), *convolution = MAKE(s, CONVOLUTION, window);
    const attribute attributes[] = {
        LINK(OPERATION_CONVOLUTION_FORWARD_X, input),
        LINK(OPERATION_CONVOLUTION_FORWARD_W, weights),
        LINK(OPERATION_CONVOLUTION_FORWARD_Y, result),
        LINK(OPERATION_CONVOLUTION_FORWARD_CONV_DESC, convolution),
        ONE(OPERATION_CONVOLUTION_FORWARD_ALPHA, FLOAT, float, 1),
        ONE(OPERATION_CONVOLUTION_FORWARD_BETA, FLOAT, float, 0),
    };
    s->operations[s->operation_count++] = MAKE(s, OPERATION_CONVOLUTION_FORWARD, attributes);
    return result;
}

// `other` is NULL for a function of one tensor.
static void *add_pointwise(session *s, int mode, void *input, void *other) {
    const attribute function[] = {
        ONE(POINTWISE_MODE, POINTWISE_MODE, int, mode),
        ONE(POINTWISE_MATH_PREC, DATA_TYPE, int, TN_CUDNN_DATA_FLOAT),
    };
    void *result = result_tensor(s), *pointwise = MAKE(s, POINTWISE, function);
    const attribute attributes[] = {
        LINK(OPERATION_POINTWISE_PW_DESCRIPTOR, pointwise),
        LINK(OPERATION_POINTWISE_XDESC, input),
        LINK(OPERATION_POINTWISE_YDESC, result),
        ONE(OPERATION_POINTWISE_ALPHA1, FLOAT, float, 1),
        ONE(OPERATION_POINTWISE_ALPHA2, FLOAT, float, 1),
        MANY(OPERATION_POINTWISE_BDESC, BACKEND_DESCRIPTOR, other != NULL, &other),
    };
    s->operations[s->operation_count++] = MAKE(s, OPERATION_POINTWISE, attributes);
    return result;
}

static void *make_graph(session *s) {
    const tn_problem *p = s->problem;
    const int64_t channels[] = {1, 1, 1, p->conv.output[3]};
    void *x = add_convolution(s);
    if (p->residual)
        x = add_pointwise(s, TN_CUDNN_POINTWISE_ADD, x,
                          tensor(s, RESIDUAL, p->output_type, p->conv.output));
    if (p->bias_type != TN_UNDEFINED)
        x = add_pointwise(s, TN_CUDNN_POINTWISE_ADD, x, tensor(s, BIAS, p->bias_type, channels));
    if (p->relu) add_pointwise(s, TN_CUDNN_POINTWISE_RELU_FWD, x, NULL);
    const attribute attributes[] = {
        MANY(OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, s->operation_count, s->operations),
        ONE(OPERATIONGRAPH_HANDLE, HANDLE, void *, s->handle),
    };
    return MAKE(s, OPERATIONGRAPH, attributes);
}

// ---- Engines ----

static bool has_note(session *s, void *engine, int name, int type, unsigned unwanted) {
    int notes[MOST_NOTES];
    int64_t count = get(s, engine, name, type, MOST_NOTES, notes);
    for (int64_t i = 0; i < count; i++)
        if ((unsigned)notes[i] < 32 && (unwanted >> notes[i] & 1)) return true;
    return false;
}

static bool is_acceptable(session *s, void *configuration) {
    unsigned numerical = 1u << TN_CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS |
                         1u << TN_CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION |
                         1u << TN_CUDNN_NUMERICAL_NOTE_FFT | 1u << TN_CUDNN_NUMERICAL_NOTE_WINOGRAD;
    if (s->problem->input_type == TN_FLOAT32 && !s->library->tf32)
        numerical |= 1u << TN_CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    if (s->library->deterministic) numerical |= 1u << TN_CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    unsigned behaviour = s->problem->varies ? 1u << TN_CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION : 0;

    void *engine = create(s, TN_CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    get(s, configuration, TN_CUDNN_ATTR_ENGINECFG_ENGINE, TN_CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
        &engine);
    return !has_note(s, engine, TN_CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, TN_CUDNN_TYPE_NUMERICAL_NOTE,
                     numerical) &&
           !has_note(s, engine, TN_CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, TN_CUDNN_TYPE_BEHAVIOR_NOTE,
                     behaviour);
}

typedef struct attempt {
    session *session;
    void *configuration;
} attempt;

static void try_engine(void *argument) {
    const attempt *a = argument;
    session *s = a->session;
    const attribute attributes[] = {
        LINK(EXECUTION_PLAN_ENGINE_CONFIG, a->configuration),
        ONE(EXECUTION_PLAN_HANDLE, HANDLE, void *, s->handle),
    };
    void *plan = MAKE(s, EXECUTION_PLAN, attributes);
    get(s, plan, TN_CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, TN_CUDNN_TYPE_INT64, 1,
        &s->workspace);
    if (s->workspace > s->problem->workspace_limit)
        tn_raise(TN_UNSUPPORTED, "an engine needs %lld bytes of workspace",
                 (long long)s->workspace);
    s->configuration = a->configuration;
    s->plan = plan;
}

static void try_heuristic(session *s, void *graph, int mode) {
    const attribute attributes[] = {
        LINK(ENGINEHEUR_OPERATION_GRAPH, graph),
        ONE(ENGINEHEUR_MODE, HEUR_MODE, int, mode),
    };
    void *heuristic = MAKE(s, ENGINEHEUR, attributes), *configurations[MOST_ENGINES];
    int name = TN_CUDNN_ATTR_ENGINEHEUR_RESULTS, type = TN_CUDNN_TYPE_BACKEND_DESCRIPTOR;
    int64_t count = get(s, heuristic, name, type, 0, NULL), rank = s->problem->rank;
    if (count > MOST_ENGINES) count = MOST_ENGINES;
    for (int i = 0; i < count; i++)
        configurations[i] = create(s, TN_CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    if (count) count = get(s, heuristic, name, type, count, configurations);

    for (int i = 0, acceptable = 0, attempts = 0; i < count && !s->plan; i++) {
        if (!is_acceptable(s, configurations[i])) continue;
        if (rank != TN_ANY_RANK && acceptable++ % RANKS != rank) continue;
        if (attempts++ == MOST_ATTEMPTS) break;
        tn_protect(try_engine, &(attempt){s, configurations[i]});
    }
}

// The engines that are not chosen take most of a megabyte, so they go with `scratch`.
static void find_plan(tn_arena *scratch, void *argument) {
    session *s = argument;
    tn_arena *lasting = s->arena;
    void *graph = make_graph(s);
    s->arena = scratch;
    tn_error(TN_UNSUPPORTED, "none is offered that is precise enough");
    try_heuristic(s, graph, TN_CUDNN_HEUR_MODE_A);
    if (!s->plan) try_heuristic(s, graph, TN_CUDNN_HEUR_MODE_FALLBACK);
    if (!s->plan) tn_raise(TN_UNSUPPORTED, "cuDNN has no engine for this: %s", tn_last_error());
    s->arena = lasting;
    keep(s, s->configuration);
    keep(s, s->plan);
}

static void *make_plan(void *state, tn_arena *arena, const tn_problem *problem,
                       int64_t *workspace) {
    session s = {state, arena, TN_UNSUPPORTED, .problem = problem};
    handle *borrowed = borrow_handle(state);
    s.handle = borrowed->value;
    tn_status status = tn_with_arena(find_plan, &s);
    return_handle(borrowed);
    tn_check(status);
    *workspace = s.workspace;
    return s.plan;
}

// ---- Running ----

static void execute(tn_arena *arena, void *argument) {
    session *s = argument;
    s->arena = arena;
    const tn_operands *operands = s->operands;
    void *const by_id[] = {[INPUT] = operands->inputs[0],
                           [WEIGHTS] = operands->inputs[1],
                           [OUTPUT] = operands->output,
                           [RESIDUAL] = operands->residual,
                           [BIAS] = operands->bias};
    void *addresses[FIRST_VIRTUAL];
    int64_t ids[FIRST_VIRTUAL], count = 0;
    for (int id = INPUT; id < FIRST_VIRTUAL; id++) {
        ids[count] = id;
        addresses[count] = by_id[id];
        count += by_id[id] != NULL;
    }
    const attribute attributes[] = {
        MANY(VARIANT_PACK_DATA_POINTERS, VOID_PTR, count, addresses),
        MANY(VARIANT_PACK_UNIQUE_IDS, INT64, count, ids),
        ONE(VARIANT_PACK_WORKSPACE, VOID_PTR, void *, operands->workspace),
    };
    void *pack = MAKE(s, VARIANT_PACK, attributes);
    CUDNN(s, 0, cudnnSetStream, s->handle, s->queue->base.stream);
    CUDNN(s, 0, cudnnBackendExecute, s->handle, s->plan, pack);
}

static void run_plan(void *state, void *plan, const tn_operands *operands, tn_cuda_queue *queue) {
    if (!queue->loan) {
        queue->loan = borrow_handle(state);
        queue->return_loan = return_from_queue;
    }
    session s = {state,        .failure = TN_DEVICE_ERROR, .handle = ((handle *)queue->loan)->value,
                 .plan = plan, .operands = operands,       .queue = queue};
    tn_status status = tn_with_arena(execute, &s);
    if (queue->base.stream != queue->own_stream && !tn_is_capturing(queue))
        s.library->api.cudnnSetStream(s.handle, queue->own_stream);
    tn_check(status);
}

const tn_library_kind tn_cudnn_kind = {
    .name = "cuDNN",
    .ranks = RANKS,
    .workspace_limit = 64 << 20,
    .usual_workspace = 16 << 20,
    .open = open_library,
    .plan = make_plan,
    .run = run_plan,
};
