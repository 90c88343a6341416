// A plugin with one operator, example/Stretch, which repeats each element along the last axis
// `times` times and multiplies it by `gain`.
//
//     cc -shared -fPIC -Iinclude examples/plugin.c -o libstretch.so
//     nvcc -x cu -shared -Xcompiler -fPIC -Iinclude examples/plugin.c -o libstretch.so
//     tenon run model.onnx --plugin libstretch.so
//
// Built by nvcc, it has a CUDA function too.
#include <tenon/plugin.h>

static int64_t times_of(const tn_plugin_node *node) {
    const tn_attribute *times = tn_plugin_attribute(node, "times", TN_ATTRIBUTE_INT);
    return times ? *(const int64_t *)times->values : 2;
}

static float gain_of(const tn_plugin_node *node) {
    const tn_attribute *gain = tn_plugin_attribute(node, "gain", TN_ATTRIBUTE_FLOAT);
    return gain ? *(const float *)gain->values : 1;
}

static int64_t count_of(const tn_tensor *tensor) {
    int64_t count = 1;
    for (int k = 0; k < tensor->rank; k++) count *= tensor->shape[k];
    return count;
}

// The rule is the place to refuse a node: the other functions see only what it has accepted.
static const char *stretch_shape(tn_plugin_shapes *shapes) {
    const tn_plugin_node *node = shapes->node;
    if (node->input_count != 1 || node->output_count != 1) return "it has one input and one output";
    tn_plugin_shape shape = shapes->inputs[0];
    if (shape.type != TN_FLOAT32 || shape.rank < 1)
        return "its input must be float32, not a scalar";
    if (times_of(node) < 1) return "times must be at least 1";

    tn_plugin_dim *last = &shape.dims[shape.rank - 1];
    *last = shapes->combine(shapes, TN_PLUGIN_MULTIPLY, *last,
                            shapes->constant(shapes, times_of(node)));
    shapes->outputs[0] = shape;
    return NULL;
}

static const char *stretch_cpu(const tn_plugin_run *run) {
    const float *x = (const float *)run->inputs[0].data;
    float *y = (float *)run->outputs[0].data, gain = gain_of(run->node);
    int64_t count = count_of(&run->outputs[0]), times = times_of(run->node);
    for (int64_t i = 0; i < count; i++) y[i] = gain * x[i / times];
    return NULL;
}

#ifdef __CUDACC__
static __global__ void stretch(const float *x, float *y, int64_t count, int64_t times, float gain) {
    int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = gain * x[i / times];
}

static const char *stretch_cuda(const tn_plugin_run *run) {
    int64_t count = count_of(&run->outputs[0]);
    // clang-format off
    stretch<<<(unsigned)((count + 255) / 256), 256, 0, (cudaStream_t)run->stream>>>(
        (const float *)run->inputs[0].data, (float *)run->outputs[0].data, count,
        times_of(run->node), gain_of(run->node));
    // clang-format on
    cudaError_t error = cudaGetLastError();
    return error == cudaSuccess ? NULL : cudaGetErrorString(error);
}
#else
#define stretch_cuda NULL
#endif

const tn_plugin_operator *tn_plugin_operators(int index) {
    static const tn_plugin_operator stretch_operator = {
        .size = sizeof(tn_plugin_operator),
        .domain = "example",
        .type = "Stretch",
        .user = NULL,
        .shape = stretch_shape,
        .cpu = stretch_cpu,
        .cuda = stretch_cuda,
    };
    return index == 0 ? &stretch_operator : NULL;
}
