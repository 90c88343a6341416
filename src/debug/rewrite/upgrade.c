// Rewrites the nodes whose form or meaning changed between two opsets.
#include "debug/rewrite/upgrade.h"

#include <string.h>

#include "base/text.h"

enum { OLDEST = 7 }; // before it, broadcasting was another thing

// Attributes that became inputs.
static const struct move {
    const char *types, *attribute;
    int since, position;
} moves[] = {
    {"Upsample", "scales", 9, 1},
    {"Slice", "starts", 10, 1},
    {"Slice", "ends", 10, 2},
    {"Slice", "axes", 10, 3},
    {"TopK", "k", 10, 1},
    {"Pad", "pads", 11, 1},
    {"Pad", "value", 11, 2},
    {"Clip", "min", 11, 1},
    {"Clip", "max", 11, 2},
    {"Dropout", "ratio", 12, 1},
    {"ReduceSum Squeeze Unsqueeze", "axes", 13, 1},
    {"Split", "split", 13, 1},
    {"ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
     "ReduceSumSquare",
     "axes", 18, 1},
    {"DFT", "axis", 20, 2},
};

static bool crosses(const tn_editor *e, int opset) {
    return e->opset < opset && opset <= *(const int *)e->state;
}

static void drop_attribute(tn_onnx_node *node, const char *name) {
    int kept = 0;
    for (int i = 0; i < node->attributes.count; i++)
        if (strcmp(node->attributes.items[i].name, name) != 0)
            node->attributes.items[kept++] = node->attributes.items[i];
    node->attributes.count = kept;
}

static void set_input(tn_editor *e, tn_onnx_node *node, int position, const char *name) {
    while (node->inputs.count <= position) TN_PUSH(e->arena, node->inputs, "");
    node->inputs.items[position] = name;
}

// A lone float takes the type of the node's data.
static const char *as_constant(tn_editor *e, const tn_onnx_node *node,
                               const tn_onnx_attribute *from) {
    if (from->kind == TN_ATTRIBUTE_FLOAT) {
        tn_type type = tn_facts_of(e, tn_name_at(&node->inputs, 0)).type;
        return tn_emit_scalar(e, type ? type : TN_FLOAT32, from->floats[0]);
    }
    bool floats = from->kind == TN_ATTRIBUTE_FLOATS;
    if (!floats && from->kind != TN_ATTRIBUTE_INTS && from->kind != TN_ATTRIBUTE_INT)
        tn_raise(TN_INVALID_MODEL, "node %s's attribute '%s' is of the wrong kind",
                 tn_node_label(node), from->name);
    const char *name =
        tn_fresh_name(e, tn_format(e->arena, "%s/%s", tn_node_label(node), from->name));
    tn_tensor list = {floats ? TN_FLOAT32 : TN_INT64, !tn_node_is(node, "DFT"),
                      (int64_t[]){from->count},
                      floats ? (void *)from->floats : (void *)from->integers, TN_HOST_MEMORY};
    tn_emit_constant_as(e, name, tn_constant_from(e->arena, name, &list, list.type));
    return name;
}

static void move_attributes(tn_editor *e, tn_onnx_node *node) {
    for (const struct move *m = moves; m < moves + TN_COUNT(moves); m++) {
        const tn_onnx_attribute *attribute = tn_node_attribute(node, m->attribute);
        if (!attribute || !crosses(e, m->since) || !tn_node_is(node, m->types)) continue;
        set_input(e, node, m->position, as_constant(e, node, attribute));
        drop_attribute(node, m->attribute);
    }
}

// It used to take all the axes from `axis` on as one.
static void upgrade_softmax(tn_editor *e, tn_onnx_node *node) {
    const char *x = tn_name_at(&node->inputs, 0);
    int64_t axis = tn_node_integer(node, "axis", 1);
    int rank = tn_facts_of(e, x).rank;
    if (axis == -1 || (rank > 0 && axis == rank - 1)) {
        drop_attribute(node, "axis");
        TN_PUSH(e->arena, e->graph->nodes, *node);
        return;
    }
    const char *rows = EMIT(e, node->type, tn_with_integer(e, EMIT(e, "Flatten", x), "axis", axis));
    const char *shape = EMIT(e, "Shape", x);
    tn_emit_as(e, tn_name_at(&node->outputs, 0), EMIT(e, "Reshape", rows, shape));
}

static bool upgrade_node(tn_editor *e, tn_onnx_node *node) {
    const char *mode = "coordinate_transformation_mode";
    if ((tn_node_is(node, "Scan") && crosses(e, 9)) ||
        (tn_node_is(node, "GroupNormalization") && crosses(e, 21)) ||
        (tn_node_is(node, "BatchNormalization") && !tn_node_integer(node, "spatial", 1)) ||
        (tn_node_is(node, "Resize") &&
         !strcmp(tn_node_string(node, mode, ""), "tf_half_pixel_for_nn")))
        tn_raise(TN_UNSUPPORTED,
                 "node %s, a %s, has no form in opset %d\n  export the model at that opset",
                 tn_node_label(node), node->type, *(const int *)e->state);
    if (tn_node_is(node, "Hardmax LogSoftmax Softmax") && crosses(e, 13)) {
        upgrade_softmax(e, node);
        return true;
    }
    move_attributes(e, node);
    if (tn_node_is(node, "DFT") && crosses(e, 20) && !*tn_name_at(&node->inputs, 2))
        set_input(e, node, 2, tn_emit_scalar(e, TN_INT64, 1));
    const char *sampling = tn_node_string(node, "mode", "");
    bool renames = tn_node_is(node, "GridSample") && crosses(e, 20) && !strncmp(sampling, "bi", 2);
    if (renames) drop_attribute(node, "mode");
    if (tn_node_is(node, "BatchNormalization")) drop_attribute(node, "spatial");
    if (tn_node_is(node, "Scatter")) node->type = "ScatterElements";
    bool resizes = tn_node_is(node, "Resize Upsample") && crosses(e, 11);
    if (resizes) {
        node->type = "Resize";
        set_input(e, node, 2, tn_name_at(&node->inputs, 1));
        set_input(e, node, 1, "");
    }

    TN_PUSH(e->arena, e->graph->nodes, *node);
    if (resizes)
        tn_with_string(e, tn_with_string(e, NULL, mode, "asymmetric"), "nearest_mode", "floor");
    if (renames) tn_with_string(e, NULL, "mode", sampling + 2);
    if (tn_node_is(node, "RoiAlign") && crosses(e, 16))
        tn_with_string(e, NULL, mode, "output_half_pixel");
    if (tn_node_is(node, "Split") && crosses(e, 18) && !*tn_name_at(&node->inputs, 1))
        tn_with_integer(e, NULL, "num_outputs", node->outputs.count);
    return true;
}

void tn_upgrade_opset(tn_editor *e, int opset) {
    if (e->opset >= opset) return;
    if (e->opset < OLDEST)
        tn_raise(TN_UNSUPPORTED,
                 "the model's opset is %d, and only %d and later can be raised to %d\n"
                 "  export the model at that opset",
                 e->opset, OLDEST, opset);
    void *state = e->state;
    e->state = &opset;
    tn_apply_rule(e, upgrade_node);
    e->state = state;
    e->opset = opset;
    tn_network *network = e->network;
    for (int i = 0; i < network->opsets.count; i++)
        if (!*network->opsets.items[i].domain) network->opsets.items[i].version = opset;
    int64_t ir_version = opset >= 21 ? 10 : opset >= 19 ? 9 : opset >= 15 ? 8 : 7;
    if (network->ir_version < ir_version) network->ir_version = ir_version;
}
