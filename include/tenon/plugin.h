// Plugins: operators of your own. A plugin is a shared library that defines tn_plugin_operators. It
// needs only this header, and is not linked with Tenon. The rules at the top of tenon.h hold here.
#ifndef TENON_PLUGIN_H
#define TENON_PLUGIN_H

#include "tenon.h"

#ifdef __cplusplus
extern "C" {
#endif

// A dimension, which may vary from run to run. Only a tn_plugin_shapes can make and combine them.
typedef const struct tn_plugin_size *tn_plugin_dim;

#define TN_PLUGIN_MAX_RANK 16

typedef struct tn_plugin_shape {
    tn_type type; // TN_UNDEFINED for an input that the node leaves out
    int rank;
    tn_plugin_dim dims[TN_PLUGIN_MAX_RANK];
} tn_plugin_shape;

typedef enum tn_plugin_arithmetic {
    TN_PLUGIN_ADD = 1,
    TN_PLUGIN_SUBTRACT = 2,
    TN_PLUGIN_MULTIPLY = 3,
    TN_PLUGIN_DIVIDE = 4, // rounds down; the divisor must be positive
    TN_PLUGIN_MIN = 5,
    TN_PLUGIN_MAX = 6,
} tn_plugin_arithmetic;

// The node that an operator is used in. Subgraphs are not among its attributes, and a tensor there
// is in host memory.
typedef struct tn_plugin_node {
    size_t size;
    void *user; // the operator's
    int opset;  // the version of its domain that the model imports
    int input_count, output_count;
    const tn_attribute *attributes;
    int attribute_count;
} tn_plugin_node;

// What a shape rule is given. Its functions never fail: a misuse is reported when the rule returns.
typedef struct tn_plugin_shapes {
    size_t size;
    const tn_plugin_node *node;
    const tn_plugin_shape *inputs;
    tn_plugin_shape *outputs; // for the rule to fill in

    tn_plugin_dim (*constant)(struct tn_plugin_shapes *shapes, int64_t value);
    tn_plugin_dim (*combine)(struct tn_plugin_shapes *shapes, tn_plugin_arithmetic how,
                             tn_plugin_dim a, tn_plugin_dim b);
    // An element of an integer input, in row-major order. It is read from the device if need be.
    tn_plugin_dim (*element)(struct tn_plugin_shapes *shapes, int input, int position);
    // Tenon refuses any sizes at which the two differ.
    void (*require_equal)(struct tn_plugin_shapes *shapes, tn_plugin_dim a, tn_plugin_dim b);
} tn_plugin_shapes;

// What a run is given. Tensors are aligned to their elements at least, and no output overlaps
// another tensor. It is not called if every output is empty.
typedef struct tn_plugin_run {
    size_t size;
    const tn_plugin_node *node;
    const tn_tensor *inputs;  // of TN_UNDEFINED where the node leaves one out
    const tn_tensor *outputs; // with their shapes and their memory, to be filled
    void *stream;             // for `cuda`: a CUstream or cudaStream_t; its context is current
} tn_plugin_run;

// Each function returns NULL, or a message that says what is wrong, which Tenon copies at once.
// Many threads may call them at a time. A run whose outputs nothing needs may be left out.
typedef struct tn_plugin_operator {
    size_t size;
    const char *domain; // NULL for ONNX's own
    const char *type;
    void *user;
    const char *(*shape)(tn_plugin_shapes *shapes);
    // At least one of these two. With only `cpu`, a GPU engine copies the tensors to the host and
    // back. `cuda` queues its work on the stream, and need not wait for it.
    const char *(*cpu)(const tn_plugin_run *run);
    const char *(*cuda)(const tn_plugin_run *run);
} tn_plugin_operator;

// Defined by a plugin: its operators, for each index from 0 until it returns NULL.
TN_API const tn_plugin_operator *tn_plugin_operators(int index);

// ---- In libtenon ----
//
// An operator is known to the whole process from then on, and is never unloaded. Adding the same
// one again does nothing; adding another under a name that is taken fails. An engine file holds no
// plugin, so add it before loading the engine.

// Opens a plugin, which runs its code, and adds its operators.
TN_API tn_status tn_plugin_load(const char *path);

// Adds an operator of the program's own. The struct and its names are copied.
TN_API tn_status tn_plugin_add(const tn_plugin_operator *definition);

// A node's attribute, or NULL unless it has one of that name and kind.
static inline const tn_attribute *tn_plugin_attribute(const tn_plugin_node *node, const char *name,
                                                      tn_attribute_kind kind) {
    for (int i = 0; i < node->attribute_count; i++)
        if (node->attributes[i].kind == kind && !__builtin_strcmp(node->attributes[i].name, name))
            return &node->attributes[i];
    return NULL;
}

#ifdef __cplusplus
}
#endif

#endif
