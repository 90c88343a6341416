#include "ops/restated.h"

#include <string.h>

enum { RECENT_OPSET = 23 };

// What errors call an input: the node's name for it, if it is one of the node's own.
static const char *name_of(const tn_lowering *op, const tn_value *x, int position) {
    for (int i = 0; x && i < op->input_count; i++)
        if (op->inputs[i] && op->inputs[i]->value == x) return op->node->inputs.items[i];
    return x && position < op->input_count ? op->node->inputs.items[position] : "";
}

static const tn_operator *row_named(tn_arena *arena, const char *name) {
    const char *slash = strchr(name, '/');
    const char *domain = slash ? tn_format(arena, "%.*s", (int)(slash - name), name) : "";
    return tn_find_operator(&(tn_onnx_node){.domain = domain, .type = slash ? slash + 1 : name});
}

tn_lowering *tn_restate(tn_lowering *op, const char *name, int count, tn_value *const *inputs) {
    tn_arena *arena = op->ir->arena;
    if (!op->output_count) fail(op, "%s has no output", op->node->type);
    tn_onnx_node *node = TN_COPY(arena, tn_onnx_node, op->node, 1);
    node->inputs = (tn_names){0};
    tn_lowering *inner = TN_NEW(arena, tn_lowering, 1);
    *inner = (tn_lowering){.ir = op->ir,
                           .node = node,
                           .row = row_named(arena, name),
                           .opset = RECENT_OPSET,
                           .scope = op->scope,
                           .input_count = count,
                           .output_count = op->output_count,
                           .inputs = TN_NEW(arena, const tn_datum *, count),
                           .outputs = op->outputs};
    for (int i = 0; i < count; i++) {
        TN_PUSH(arena, node->inputs, name_of(op, inputs[i], i));
        if (inputs[i])
            inner->inputs[i] = TN_COPY(arena, tn_datum, &(tn_datum){.value = inputs[i]}, 1);
    }
    return inner;
}

// Of two attributes with one name, the first holds.
void set_attribute(tn_lowering *restated, tn_onnx_attribute given) {
    tn_arena *arena = restated->ir->arena;
    tn_onnx_node *node = TN_COPY(arena, tn_onnx_node, restated->node, 1);
    node->attributes = (tn_onnx_attributes){0};
    TN_PUSH(arena, node->attributes, given);
    for (int i = 0; i < restated->node->attributes.count; i++)
        TN_PUSH(arena, node->attributes, restated->node->attributes.items[i]);
    restated->node = node;
}

void set_integer(tn_lowering *restated, const char *name, int64_t value) {
    const int64_t *kept = TN_COPY(restated->ir->arena, int64_t, &value, 1);
    set_attribute(restated, (tn_onnx_attribute){name, TN_ATTRIBUTE_INT, "", 1, .integers = kept});
}

void set_float(tn_lowering *restated, const char *name, double value) {
    const float *kept = TN_COPY(restated->ir->arena, float, &(float){(float)value}, 1);
    set_attribute(restated, (tn_onnx_attribute){name, TN_ATTRIBUTE_FLOAT, "", 1, .floats = kept});
}

void drop_attributes(tn_lowering *restated) {
    tn_onnx_node *node = TN_COPY(restated->ir->arena, tn_onnx_node, restated->node, 1);
    node->attributes = (tn_onnx_attributes){0};
    restated->node = node;
}

tn_value *lowered(tn_lowering *restated) {
    restated->row->lower(restated);
    return restated->outputs[0].value;
}
