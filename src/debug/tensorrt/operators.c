// Single operators that have an equivalent in others.
#include <string.h>

#include "debug/tensorrt/tensorrt.h"

bool tn_rewrite_sign(tn_editor *e, tn_onnx_node *node) {
    if (!tn_node_is(node, "Sign") || node->inputs.count != 1 || node->outputs.count != 1)
        return false;
    const char *x = node->inputs.items[0];
    tn_type type = tn_facts_of(e, x).type;
    if (!tn_is_integer(type)) return false;
    const char *zero = tn_emit_scalar(e, type, 0);
    // Before opset 14, Sub takes no narrow integers.
    tn_type wide = tn_type_bits(type) < 32 ? TN_INT32 : type;
    const char *positive = tn_emit_cast(e, EMIT(e, "Greater", x, zero), wide);
    const char *sign = EMIT(e, "Sub", positive, tn_emit_cast(e, EMIT(e, "Less", x, zero), wide));
    return tn_rewritten(e, tn_emit_cast(e, sign, type), "Sign on integers");
}

static const char *reshape(tn_editor *e, const char *x, const char *shape) {
    return tn_with_integer(e, EMIT(e, "Reshape", x, shape), "allowzero", 1);
}

static const char *pair(tn_editor *e, const char *first, const char *second) {
    return tn_with_integer(e, EMIT(e, "Concat", first, second), "axis", 0);
}

// The product of sizes `first` below `end` of a shape, as a list of one.
static const char *span(tn_editor *e, const char *shape, int64_t first, int64_t end) {
    const char *product = tn_emit_size(e, 1);
    for (int64_t k = first; k < end; k++)
        product = EMIT(e, "Mul", product, tn_emit_slice(e, shape, 0, k, k + 1));
    return product;
}

// The data becomes a matrix with a row for each place that an index can name, and ScatterElements,
// which takes the same reductions, works on its rows.
static const char *scatter_by_rows(tn_editor *e, const tn_onnx_node *node, int rank, int index_rank,
                                   int64_t depth, const char *reduction) {
    const char *const *in = node->inputs.items;
    const char *shape = EMIT(e, "Shape", in[0]), *width = span(e, shape, depth, rank);
    const char *count = span(e, EMIT(e, "Shape", in[1]), 0, index_rank - 1);
    const char *indices = reshape(e, in[1], pair(e, count, tn_emit_size(e, depth)));
    indices = tn_emit_cast(e, indices, TN_INT64);
    const char *row = tn_emit_size(e, 0);
    for (int64_t k = 0; k < depth; k++) {
        const char *index = tn_emit_slice(e, indices, 1, k, k + 1);
        const char *size = tn_emit_slice(e, shape, 0, k, k + 1);
        const char *negative = EMIT(e, "Less", index, tn_emit_size(e, 0));
        index = EMIT(e, "Where", negative, EMIT(e, "Add", index, size), index);
        row = k ? EMIT(e, "Add", EMIT(e, "Mul", row, size), index) : index;
    }
    const char *extent = pair(e, count, width);
    const char *matrix = reshape(e, in[0], pair(e, span(e, shape, 0, depth), width));
    const char *rows = EMIT(e, "Expand", row, extent);
    const char *scattered = EMIT(e, "ScatterElements", matrix, rows, reshape(e, in[2], extent));
    return reshape(e, tn_with_string(e, scattered, "reduction", reduction), shape);
}

bool tn_rewrite_scatter(tn_editor *e, tn_onnx_node *node) {
    const char *reduction = tn_node_string(node, "reduction", NULL);
    if (!tn_node_is(node, "ScatterND") || !reduction || node->inputs.count != 3 ||
        node->outputs.count != 1)
        return false;
    const char *const *in = node->inputs.items;
    const char *what = "ScatterND with a reduction attribute";
    if (!strcmp(reduction, "none"))
        return tn_rewritten(e, EMIT(e, "ScatterND", in[0], in[1], in[2]), what);
    tn_facts data = tn_facts_of(e, in[0]), indices = tn_facts_of(e, in[1]);
    int64_t depth = indices.rank > 0 ? indices.shape[indices.rank - 1] : -1;
    if (depth < 0 || depth > data.rank) return false;
    return tn_rewritten(e, scatter_by_rows(e, node, data.rank, indices.rank, depth, reduction),
                        what);
}
