// The twin's cuDNN, for when TENON_CUDNN names it: a convolution and pointwise operations after it,
// in plain loops. Its heuristic offers four engines. The first is noted as imprecise and never
// plans; the second takes a bias only in the output's type.
#include <stdlib.h>
#include <string.h>

#include "api.h"
#include "backend/cuda/api/cudnn.h"
#include "base/types.h"

TN_CUDNN_FUNCTIONS(TWIN_EXPORT)

enum {
    BAD_PARAM = 2000,
    NOT_SUPPORTED = 3000,
    MOST_VALUES = 8,
    ENGINES = 4,
    WORKSPACE_BYTES = 1000
};

typedef union word {
    int64_t integer;
    const struct descriptor *link;
    void *address;
} word;

typedef struct descriptor {
    bool final;
    int engine; // for an engine and its configuration
    int attribute_count;
    struct {
        int name;
        word values[MOST_VALUES];
        int64_t count;
    } attributes[MOST_VALUES];
    const struct descriptor *graph; // for a configuration
} descriptor;

static const word *find(const descriptor *d, int name, int64_t *count) {
    for (int i = 0; i < d->attribute_count; i++) {
        if (d->attributes[i].name != name) continue;
        if (count) *count = d->attributes[i].count;
        return d->attributes[i].values;
    }
    static const word none[MOST_VALUES];
    return none;
}
#define VALUES(d, name) find(d, TN_CUDNN_ATTR_##name, NULL)
#define LINK(d, name) VALUES(d, name)->link

size_t cudnnGetVersion(void) {
    return 1;
}

const char *cudnnGetErrorString(int status) {
    return status == NOT_SUPPORTED ? "not supported" : "bad parameter";
}

void cudnnGetLastErrorString(char *message, size_t size) {
    if (size) *message = 0;
}

// A handle holds its stream.
int cudnnCreate(void **handle) {
    *handle = twin_context_error() ? NULL : calloc(1, sizeof(void *));
    return *handle ? 0 : BAD_PARAM;
}

int cudnnDestroy(void *handle) {
    free(handle);
    return 0;
}

// The stream before must still exist, and not be in the middle of a capture.
int cudnnSetStream(void *handle, void *stream) {
    int capturing = 0;
    if (*(void **)handle != stream) cuStreamIsCapturing(*(void **)handle, &capturing);
    if (capturing)
        return twin_refuse(BAD_PARAM, "a cuDNN handle leaves a stream that is capturing");
    *(void **)handle = stream;
    return 0;
}

int cudnnBackendCreateDescriptor(int kind, void **made) {
    (void)kind;
    *made = calloc(1, sizeof(descriptor));
    return *made ? 0 : BAD_PARAM;
}

int cudnnBackendDestroyDescriptor(void *object) {
    free(object);
    return 0;
}

int cudnnBackendSetAttribute(void *object, int name, int type, int64_t count, const void *values) {
    descriptor *d = object;
    bool wide = type == TN_CUDNN_TYPE_INT64 || type == TN_CUDNN_TYPE_VOID_PTR ||
                type == TN_CUDNN_TYPE_HANDLE || type == TN_CUDNN_TYPE_BACKEND_DESCRIPTOR;
    if (d->final || count > MOST_VALUES || d->attribute_count == MOST_VALUES) return BAD_PARAM;
    word *stored = d->attributes[d->attribute_count].values;
    for (int64_t i = 0; i < count; i++) {
        if (wide)
            memcpy(&stored[i], (const word *)values + i, sizeof(word));
        else
            stored[i].integer = ((const int *)values)[i];
        if (type == TN_CUDNN_TYPE_BACKEND_DESCRIPTOR && !stored[i].link->final)
            return twin_refuse(BAD_PARAM, "attribute %d is not finalised", name);
    }
    d->attributes[d->attribute_count].name = name;
    d->attributes[d->attribute_count++].count = count;
    return 0;
}

int cudnnBackendGetAttribute(void *object, int name, int type, int64_t capacity, int64_t *count,
                             void *values) {
    const descriptor *d = object;
    descriptor **filled = values;
    (void)type;
    if (!d->final) return twin_refuse(BAD_PARAM, "attribute %d is read too early", name);
    *count = 1;
    switch (name) {
    case TN_CUDNN_ATTR_ENGINEHEUR_RESULTS:
        *count = ENGINES;
        for (int i = 0; i < capacity && i < ENGINES; i++)
            *filled[i] = (descriptor){true, i, .graph = LINK(d, ENGINEHEUR_OPERATION_GRAPH)};
        return 0;
    case TN_CUDNN_ATTR_ENGINECFG_ENGINE:
        **filled = (descriptor){true, .engine = d->engine};
        return 0;
    case TN_CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
        *(int *)values = TN_CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
        *count = d->engine == 0;
        return 0;
    case TN_CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE: *count = 0; return 0;
    case TN_CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
        *(int64_t *)values = WORKSPACE_BYTES;
        return 0;
    default: return BAD_PARAM;
    }
}

// ---- Graphs ----

typedef struct tensor {
    tn_type type;
    int64_t extents[4], strides[4];
    void *data;
} tensor;

typedef struct convolution {
    tensor input, weights, output;
    int64_t before[2], after[2], stride[2], dilation[2];
    int64_t later_count;
    tensor addends[MOST_VALUES]; // for each later operation; one with no type is a ReLU
    void *workspace;
} convolution;

// `pack` may be NULL.
static tensor read_tensor(const descriptor *d, const descriptor *pack) {
    if (!d) return (tensor){0};
    int64_t type = VALUES(d, TENSOR_DATA_TYPE)->integer;
    tensor t = {.type = type == TN_CUDNN_DATA_HALF    ? TN_FLOAT16
                        : type == TN_CUDNN_DATA_FLOAT ? TN_FLOAT32
                                                      : TN_BFLOAT16};
    memcpy(t.extents, VALUES(d, TENSOR_DIMENSIONS), sizeof t.extents);
    memcpy(t.strides, VALUES(d, TENSOR_STRIDES), sizeof t.strides);
    for (int i = 0; pack && i < MOST_VALUES; i++)
        if (VALUES(pack, VARIANT_PACK_UNIQUE_IDS)[i].integer ==
            VALUES(d, TENSOR_UNIQUE_ID)->integer)
            t.data = VALUES(pack, VARIANT_PACK_DATA_POINTERS)[i].address;
    return t;
}

static bool read_graph(const descriptor *graph, const descriptor *pack, convolution *c) {
    int64_t count = 0;
    const word *operations = find(graph, TN_CUDNN_ATTR_OPERATIONGRAPH_OPS, &count);
    const descriptor *first = operations[0].link,
                     *result = LINK(first, OPERATION_CONVOLUTION_FORWARD_Y);
    const descriptor *window = LINK(first, OPERATION_CONVOLUTION_FORWARD_CONV_DESC);
    *c = (convolution){read_tensor(LINK(first, OPERATION_CONVOLUTION_FORWARD_X), pack),
                       read_tensor(LINK(first, OPERATION_CONVOLUTION_FORWARD_W), pack),
                       .later_count = count - 1};
    memcpy(c->before, VALUES(window, CONVOLUTION_PRE_PADDINGS), sizeof c->before);
    memcpy(c->after, VALUES(window, CONVOLUTION_POST_PADDINGS), sizeof c->after);
    memcpy(c->stride, VALUES(window, CONVOLUTION_FILTER_STRIDES), sizeof c->stride);
    memcpy(c->dilation, VALUES(window, CONVOLUTION_DILATIONS), sizeof c->dilation);
    for (int i = 1; i < count; i++) {
        const descriptor *next = operations[i].link;
        if (LINK(next, OPERATION_POINTWISE_XDESC) != result ||
            !VALUES(result, TENSOR_IS_VIRTUAL)->integer)
            return false;
        c->addends[i - 1] = read_tensor(LINK(next, OPERATION_POINTWISE_BDESC), pack);
        result = LINK(next, OPERATION_POINTWISE_YDESC);
    }
    c->output = read_tensor(result, pack);
    for (int i = 0; i < 2; i++) {
        int64_t reach = (c->weights.extents[i + 2] - 1) * c->dilation[i] + 1;
        int64_t padded = c->input.extents[i + 2] + c->before[i] + c->after[i];
        int64_t spare = padded - reach - (c->output.extents[i + 2] - 1) * c->stride[i];
        if (spare < 0 || spare >= c->stride[i]) return false;
    }
    return !VALUES(result, TENSOR_IS_VIRTUAL)->integer;
}

int cudnnBackendFinalize(void *object) {
    descriptor *d = object;
    const descriptor *configuration = LINK(d, EXECUTION_PLAN_ENGINE_CONFIG);
    convolution c;
    if (configuration) {
        if (configuration->engine == 0)
            return twin_refuse(BAD_PARAM, "an imprecise engine was chosen");
        if (!read_graph(configuration->graph, NULL, &c))
            return twin_refuse(BAD_PARAM, "a graph's tensors do not fit together");
        for (int i = 0; i < c.later_count && configuration->engine == 1; i++)
            if (c.addends[i].type && c.addends[i].type != c.output.type) return NOT_SUPPORTED;
    }
    d->final = true;
    return 0;
}

// ---- Running ----

static int64_t place(const tensor *t, const int64_t index[4]) {
    int64_t offset = 0;
    for (int i = 0; i < 4; i++) offset += t->extents[i] == 1 ? 0 : index[i] * t->strides[i];
    return offset;
}

static double element(const tensor *t, const int64_t index[4]) {
    return tn_read_element(t->type, t->data, place(t, index)).real;
}

static double window_sum(const convolution *c, const int64_t at[4]) {
    const int64_t *w = c->weights.extents, *in = c->input.extents;
    int64_t group = at[1] / (w[0] / (in[1] / w[1]));
    double sum = 0;
    for (int64_t i = 0; i < w[1] * w[2] * w[3]; i++) {
        int64_t tap[] = {at[1], i % w[1], i / w[1] / w[3], i / w[1] % w[3]};
        int64_t pixel[4] = {at[0], group * w[1] + tap[1]};
        for (int k = 0; k < 2; k++)
            pixel[k + 2] = at[k + 2] * c->stride[k] + tap[k + 2] * c->dilation[k] - c->before[k];
        if (pixel[2] >= 0 && pixel[2] < in[2] && pixel[3] >= 0 && pixel[3] < in[3])
            sum += element(&c->input, pixel) * element(&c->weights, tap);
    }
    return sum;
}

static void convolve(const void *argument) {
    const convolution *c = argument;
    const int64_t *out = c->output.extents;
    memset(c->workspace, 0xff, WORKSPACE_BYTES);
    for (int64_t i = 0; i < out[0] * out[1] * out[2] * out[3]; i++) {
        int64_t at[] = {i / out[3] / out[2] / out[1], i / out[3] / out[2] % out[1],
                        i / out[3] % out[2], i % out[3]};
        double x = window_sum(c, at);
        for (const tensor *addend = c->addends; addend < c->addends + c->later_count; addend++)
            x = addend->type ? x + element(addend, at) : x < 0 ? 0 : x;
        tn_write_element(c->output.type, c->output.data, place(&c->output, at),
                         (tn_scalar){.real = x});
    }
}

int cudnnBackendExecute(void *handle, void *plan, void *pack) {
    convolution c;
    read_graph(LINK((descriptor *)plan, EXECUTION_PLAN_ENGINE_CONFIG)->graph, pack, &c);
    c.workspace = VALUES(pack, VARIANT_PACK_WORKSPACE)->address;
    if (!c.workspace || !twin_within_bounds(c.workspace, WORKSPACE_BYTES))
        return twin_refuse(BAD_PARAM, "a convolution's workspace is too small");
    return twin_queue_function(*(void **)handle, convolve, &c, sizeof c) ? BAD_PARAM : 0;
}
