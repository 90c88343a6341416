// What a lowering works with. It reads like its operator's definition: it manages no memory, and on
// a fault in the model it calls `fail`, which adds the node and does not return. The names here are
// short because only this folder sees them.
#pragma once

#include "ir/guards.h"
#include "ir/tensor.h"
#include "ops/lower.h"

// The names in sight in one graph, and how its nodes are to be read.
typedef struct tn_scope {
    const struct tn_scope *outer; // NULL in the main graph and in a function
    const tn_network *network;
    const tn_onnx_opsets *opsets;
    tn_onnx_attributes arguments; // inside a function: what its attribute references stand for
    tn_table names;               // to tn_datum
    int depth;
} tn_scope;

// One node being lowered.
typedef struct tn_lowering {
    tn_ir *ir;
    const tn_onnx_node *node; // with its attribute references resolved
    const struct tn_operator *row;
    int opset; // of the node's domain
    const tn_scope *scope;
    int input_count, output_count;
    const tn_datum **inputs; // NULL where one is left out
    tn_datum *outputs;
    bool has_shape; // set by `operand`
    tn_dims shape;
} tn_lowering;

typedef struct tn_operator {
    const char *name; // after its domain and a slash, unless that is ONNX's own
    void (*lower)(tn_lowering *op);
    int detail; // for a function that serves several rows, such as a tn_op
} tn_operator;

// Each family's file ends with its rows, the last with a NULL name. Every version of an operator
// goes to one function, which looks at `op->opset`.
#define TN_OPERATOR_FAMILIES(X)                                                                    \
    X(activation)                                                                                  \
    X(alignment)                                                                                   \
    X(arithmetic)                                                                                  \
    X(attention)                                                                                   \
    X(bits)                                                                                        \
    X(blocked_weights)                                                                             \
    X(branch)                                                                                      \
    X(cast)                                                                                        \
    X(causal_convolutions)                                                                         \
    X(constant)                                                                                    \
    X(control)                                                                                     \
    X(convolution)                                                                                 \
    X(delta_nets)                                                                                  \
    X(determinant)                                                                                 \
    X(efficient_nms)                                                                               \
    X(einsum)                                                                                      \
    X(features)                                                                                    \
    X(filter)                                                                                      \
    X(fourier)                                                                                     \
    X(fused_attention)                                                                             \
    X(fused_layers)                                                                                \
    X(fused_products)                                                                              \
    X(gates)                                                                                       \
    X(gather)                                                                                      \
    X(grouped_attention)                                                                           \
    X(linear)                                                                                      \
    X(linear_attention)                                                                            \
    X(loss)                                                                                        \
    X(maps)                                                                                        \
    X(margins)                                                                                     \
    X(mixtures)                                                                                    \
    X(movement)                                                                                    \
    X(ngrams)                                                                                      \
    X(normalization)                                                                               \
    X(ordering)                                                                                    \
    X(padding)                                                                                     \
    X(paged_attention)                                                                             \
    X(pooling)                                                                                     \
    X(positions)                                                                                   \
    X(qlinear)                                                                                     \
    X(qordered)                                                                                    \
    X(quantization)                                                                                \
    X(quantized)                                                                                   \
    X(quantized_layers)                                                                            \
    X(random)                                                                                      \
    X(recurrent)                                                                                   \
    X(reduction)                                                                                   \
    X(resize)                                                                                      \
    X(retired)                                                                                     \
    X(sampling)                                                                                    \
    X(scatter)                                                                                     \
    X(selection)                                                                                   \
    X(sequence)                                                                                    \
    X(shape)                                                                                       \
    X(sparse_attention)                                                                            \
    X(stand_ins)                                                                                   \
    X(strings)                                                                                     \
    X(tensorrt_attention)                                                                          \
    X(tensorrt_blocks)                                                                             \
    X(tensorrt_codes)                                                                              \
    X(trees)                                                                                       \
    X(unpadded)

#define X(family) extern const tn_operator tn_##family##_operators[];
TN_OPERATOR_FAMILIES(X)
#undef X

const tn_operator *tn_find_operator(const tn_onnx_node *node);

// Lowers a subgraph of `op` into the current block, and returns a datum for each of its outputs.
tn_datum *tn_lower_subgraph(tn_lowering *op, const tn_onnx_graph *graph, const tn_datum *inputs);

tn_value *tn_tensor_constant(tn_ir *ir, const tn_onnx_tensor *tensor);

#define fail(op, ...) tn_fail((op)->ir, __VA_ARGS__)
// For a valid node that is past one of Tenon's limits.
#define unsupported(op, ...)                                                                       \
    (tn_error(TN_UNSUPPORTED, __VA_ARGS__), tn_note_origin((op)->ir->origin),                      \
     tn_reraise(TN_UNSUPPORTED))

// ---- Inputs and outputs ----

const tn_datum *input_datum(tn_lowering *op, int position); // fails if it is left out
tn_value *input(tn_lowering *op, int position);             // fails unless it is a tensor
tn_value *optional_input(tn_lowering *op, int position);    // NULL if it is left out
tn_value *input_of_rank(tn_lowering *op, int position, int least, int most);
tn_value *float_input(tn_lowering *op, int position, int least, int most); // of such a rank

bool wants_output(const tn_lowering *op, int position);
// Does nothing if the node has no such output.
void output(tn_lowering *op, int position, tn_value *value);

// For an elementwise operator: an input's element, with all inputs broadcast to `op->shape`; and
// the output that is `body` at each place, which is bool if that is, and else of the first input's
// type.
tn_expr *operand(tn_lowering *op, int position);
void result(tn_lowering *op, tn_expr *body);

// ---- Attributes ----

const tn_onnx_attribute *attribute(const tn_lowering *op, const char *name); // NULL if absent
// Fails if it is absent or of another kind.
const tn_onnx_attribute *required_attribute(const tn_lowering *op, const char *name, int kind);
int64_t integer_attribute(const tn_lowering *op, const char *name, int64_t fallback);
double float_attribute(const tn_lowering *op, const char *name, double fallback);
const char *string_attribute(const tn_lowering *op, const char *name, const char *fallback);
tn_type type_attribute(const tn_lowering *op, const char *name, tn_type fallback);

// The position of a string attribute's value among `choices`, which end with NULL. Absent, it is 0.
int choice_attribute(const tn_lowering *op, const char *name, const char *const *choices);

typedef struct tn_integers {
    int count; // -1 if they were not given
    const int64_t *at;
} tn_integers;

tn_integers integers_attribute(const tn_lowering *op, const char *name);

// Exactly `count` integers, each `fallback` if the attribute is absent.
const int64_t *counted_attribute(const tn_lowering *op, const char *name, int count,
                                 int64_t fallback);

// ---- Arguments that were attributes in one opset and are inputs in the next ----

// Integers that decide the program's structure, such as axes. From an input, they are settled.
tn_integers integers_argument(tn_lowering *op, int position, const char *name);

// Sizes, which may stay symbolic. NULL if they were not given.
tn_dim *sizes_argument(tn_lowering *op, int position, const char *name, int *count);

// A number that depends on no axis, as a size: truncated, and read from the device if need be.
tn_dim size_from(tn_expr *x);

// ---- Checks ----

// An axis of a tensor of that rank, counted from the end if negative.
int checked_axis(const tn_lowering *op, int64_t axis, int rank);
int axis_attribute(const tn_lowering *op, int64_t fallback, int rank);
// The same for several, as a bit mask. Fails on a repeat.
uint64_t axis_mask(const tn_lowering *op, tn_integers axes, int rank);

// Sizes as a shape. Fails if one is negative.
tn_dims checked_shape(tn_lowering *op, const tn_dim *sizes, int count);

// Fails, with both shapes, unless two dimensions of these values are equal.
void require_equal(tn_lowering *op, tn_value *a, int a_axis, tn_value *b, int b_axis);
tn_dims broadcast_or_fail(tn_lowering *op, tn_dims a, tn_dims b);
// x's element for a map of shape `whole`. Fails unless x broadcasts to just that shape.
tn_expr *load_stretched(tn_lowering *op, tn_value *x, tn_dims whole);

// ---- Shorthands ----

static inline tn_dim size(const tn_lowering *op, int64_t value) {
    return tn_size(op->ir, value);
}

// x's own element, for a map of its shape.
static inline tn_expr *element(tn_value *x) {
    return tn_load(x, tn_axes(x->shape));
}

static inline tn_value *flattened(tn_value *x) {
    return tn_reshape(x, TN_DIMS(tn_volume(x->ir, x->shape)));
}

static inline const char *shape_text(const tn_value *x) {
    return tn_shape_text(x->ir, x->shape);
}

// The axes from `first` below `end`, as a mask.
static inline uint64_t axis_range(int first, int end) {
    return TN_AXIS_BIT(end) - TN_AXIS_BIT(first);
}

// ---- Definitions that several families share ----

tn_expr *tn_sigmoid(tn_expr *x);
tn_expr *tn_softplus(tn_expr *x);
tn_expr *tn_gelu(tn_expr *x, bool by_tanh);
// The mean over the axes in `mask`, which stay with extent 1, in x's wide type.
tn_value *tn_mean(tn_value *x, uint64_t mask);
// log(x), which keeps its small terms if x is a sum of exponentials.
tn_expr *tn_logarithm(tn_expr *x);
tn_value *tn_log_softmax(tn_value *x, uint64_t mask);
// |x| to the power p, and the p-th root of a sum of those.
tn_expr *tn_lp_power(tn_expr *x, double p);
tn_expr *tn_lp_root(tn_expr *sum, double p);
// An index from data into one axis of `data`, for a map of `shape`, checked in the run.
tn_dim tn_index_into(tn_lowering *op, tn_value *data, int axis, tn_expr *index, tn_dims shape);
// index.at[which], where `which` may vary.
tn_dim tn_coordinate(tn_dims index, tn_dim which);
// A random number from 0 below 1 for each element of a map, by the node's `seed` if it has one.
tn_expr *tn_uniform(tn_lowering *op, tn_dims shape, tn_type type);
void tn_lower_equal_strings(tn_lowering *op);
// NumPy's matmul.
tn_value *tn_broadcast_matmul(tn_lowering *op, tn_value *a, tn_value *b);
