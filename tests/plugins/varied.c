// A plugin whose operators use, and misuse, each part of the interface. DRIVER names the
// CUDA driver for test/Copy, which has a cuda function alone.
#include <dlfcn.h>
#include <tenon/plugin.h>

// test/Window(x, unused?, length, weights): the first `length` elements of x * weights, plus the
// attribute `shift`; and half of that length as an output's shape.
static const char *window_shape(tn_plugin_shapes *s) {
    if (s->inputs[1].type != TN_UNDEFINED) return "input 1 must be left out";
    s->require_equal(s, s->inputs[0].dims[0], s->inputs[3].dims[0]);
    tn_plugin_dim length = s->combine(s, TN_PLUGIN_MIN, s->element(s, 2, 0), s->inputs[0].dims[0]);
    s->outputs[0] = (tn_plugin_shape){TN_FLOAT32, 1, {length}};
    s->outputs[1] = (tn_plugin_shape){
        TN_INT64, 1, {s->combine(s, TN_PLUGIN_DIVIDE, length, s->constant(s, 2))}};
    return NULL;
}

static const char *window(const tn_plugin_run *run) {
    const float *x = run->inputs[0].data, *weights = run->inputs[3].data;
    const tn_tensor *shift = tn_plugin_attribute(run->node, "shift", TN_ATTRIBUTE_TENSOR)->values;
    if (run->inputs[0].type != TN_FLOAT32 || run->outputs[0].type != TN_FLOAT32)
        return "a type has changed";
    if ((uintptr_t)weights % sizeof(float)) return "the weights are not aligned";
    for (int64_t i = 0; i < run->outputs[0].shape[0]; i++) {
        if (x[i] != x[i]) return "it met a NaN";
        ((float *)run->outputs[0].data)[i] = x[i] * weights[i] + *(const float *)shift->data;
    }
    for (int64_t i = 0; i < run->outputs[1].shape[0]; i++) ((int64_t *)run->outputs[1].data)[i] = i;
    return NULL;
}

static const char *same_shape(tn_plugin_shapes *s) {
    s->outputs[0] = s->inputs[0];
    return NULL;
}

static const char *no_shape(tn_plugin_shapes *s) {
    (void)s;
    return NULL;
}

static const char *copy_on_device(const tn_plugin_run *run) {
    if (run->inputs[0].memory != TN_DEVICE_MEMORY || run->outputs[0].memory != TN_DEVICE_MEMORY)
        return "a tensor is not on the device";
    int (*copy)(void *, const void *, size_t, void *) =
        dlsym(dlopen(DRIVER, RTLD_NOW), "cuMemcpyAsync");
    size_t bytes = (size_t)run->inputs[0].shape[0] * sizeof(float);
    return copy(run->outputs[0].data, run->inputs[0].data, bytes, run->stream) ? "no copy" : NULL;
}

const tn_plugin_operator *tn_plugin_operators(int index) {
    static const tn_plugin_operator operators[] = {
        {sizeof(tn_plugin_operator), "test", "Window", NULL, window_shape, window, NULL},
        {sizeof(tn_plugin_operator), "test", "Copy", NULL, same_shape, NULL, copy_on_device},
        {sizeof(tn_plugin_operator), "test", "Shapeless", NULL, no_shape, window, NULL},
#ifdef USURP
        {sizeof(tn_plugin_operator), NULL, "Relu", NULL, same_shape, window, NULL},
#endif
    };
    return index < (int)(sizeof operators / sizeof *operators) ? &operators[index] : NULL;
}
