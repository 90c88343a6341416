#include "debug/rewrite/editor.h"

#include <string.h>

#include "base/text.h"

// ---- Names ----

const char *tn_fresh_name(tn_editor *e, const char *base) {
    int *uses = tn_name_get(&e->names, base);
    const char *name = base;
    while (uses && tn_name_get(&e->names, name)) name = tn_format(e->arena, "%s_%d", base, ++*uses);
    tn_name_set(&e->names, name, TN_NEW(e->arena, int, 1));
    return name;
}

typedef struct renaming {
    tn_editor *e;
    const char *prefix;
    tn_table names;
    const struct renaming *outer;
} renaming;

static void rename_use(const renaming *r, const char **name) {
    const char *found = NULL;
    for (; r && !found; r = r->outer) found = tn_name_get(&r->names, *name);
    if (found) *name = found;
}

static void rename_definition(renaming *r, const char **name) {
    if (!**name) return;
    const char *fresh = tn_fresh_name(r->e, tn_format(r->e->arena, "%s%s", r->prefix, *name));
    tn_name_set(&r->names, *name, fresh);
    *name = fresh;
}

static void rename_graph(const renaming *outer, tn_onnx_graph *graph);

static void rename_subgraphs(const renaming *r, const tn_onnx_node *node) {
    for (int a = 0; a < node->attributes.count; a++) {
        const tn_onnx_attribute *attribute = &node->attributes.items[a];
        for (int g = 0; attribute->graph && g < attribute->count; g++)
            rename_graph(r, (tn_onnx_graph *)&attribute->graph[g]);
    }
}

static void rename_graph(const renaming *outer, tn_onnx_graph *graph) {
    renaming r = {outer->e, outer->prefix, {.arena = outer->e->arena}, outer};
    for (int i = 0; i < graph->inputs.count; i++)
        rename_definition(&r, &graph->inputs.items[i].name);
    for (int i = 0; i < graph->initializers.count; i++)
        rename_definition(&r, &graph->initializers.items[i].name);
    for (int n = 0; n < graph->nodes.count; n++) {
        tn_onnx_node *node = &graph->nodes.items[n];
        if (*node->name && *r.prefix)
            node->name = tn_format(r.e->arena, "%s%s", r.prefix, node->name);
        for (int i = 0; i < node->inputs.count; i++) rename_use(&r, &node->inputs.items[i]);
        rename_subgraphs(&r, node);
        for (int i = 0; i < node->outputs.count; i++)
            rename_definition(&r, &node->outputs.items[i]);
    }
    for (int i = 0; i < graph->outputs.count; i++) rename_use(&r, &graph->outputs.items[i].name);
}

void tn_rename_graph(tn_editor *e, tn_onnx_graph *graph, const char *prefix,
                     const tn_table *outer) {
    rename_graph(&(renaming){e, prefix, *outer, NULL}, graph);
}

// ---- Starting ----

static void destroy_network(void *network) {
    tn_network_destroy(network);
}

tn_editor *tn_start_editing(tn_arena *owner, tn_network *original) {
    tn_network_freeze(original);
    tn_network *network = tn_network_new();
    tn_defer(owner, destroy_network, network);
    tn_arena *arena = &network->arena;
    tn_defer(arena, destroy_network, tn_network_retain(original));
    network->ir_version = original->ir_version;
    network->producer = original->producer;
    network->annotations = original->annotations;
    for (int i = 0; i < original->opsets.count; i++)
        TN_PUSH(arena, network->opsets, original->opsets.items[i]);
    for (int i = 0; i < original->functions.count; i++)
        TN_PUSH(arena, network->functions, original->functions.items[i]);
    tn_index_functions(network);
    tn_onnx_graph *graph = &network->graph;
    *graph = tn_copy_graph(arena, &original->graph);

    tn_editor *e = TN_NEW(owner, tn_editor, 1);
    *e = (tn_editor){.network = network,
                     .arena = arena,
                     .opset = tn_opset_version(&network->opsets, ""),
                     .names.arena = arena};
    // The main graph keeps its names.
    for (int i = 0; i < graph->maps.count; i++) tn_fresh_name(e, graph->maps.items[i].name);
    for (int i = 0; i < graph->inputs.count; i++) tn_fresh_name(e, graph->inputs.items[i].name);
    for (int i = 0; i < graph->initializers.count; i++)
        tn_fresh_name(e, graph->initializers.items[i].name);
    for (int n = 0; n < graph->nodes.count; n++)
        for (int i = 0; i < graph->nodes.items[n].outputs.count; i++)
            tn_fresh_name(e, graph->nodes.items[n].outputs.items[i]);
    for (int n = 0; n < graph->nodes.count; n++)
        rename_subgraphs(&(renaming){.e = e, .prefix = ""}, &graph->nodes.items[n]);
    return e;
}

// ---- Passes ----

void tn_visit_graphs(tn_editor *e, tn_onnx_graph *graph, tn_graph_visitor *visit) {
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_attributes *attributes = &graph->nodes.items[n].attributes;
        for (int a = 0; a < attributes->count; a++)
            for (int g = 0; attributes->items[a].graph && g < attributes->items[a].count; g++)
                tn_visit_graphs(e, (tn_onnx_graph *)&attributes->items[a].graph[g], visit);
    }
    visit(e, graph);
}

static void index_graph(tn_editor *e, tn_onnx_graph *graph) {
    for (int i = 0; i < graph->initializers.count; i++)
        tn_name_set(&e->constants, graph->initializers.items[i].name,
                    &graph->initializers.items[i]);
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        for (int i = 0; i < node->outputs.count; i++)
            if (*node->outputs.items[i]) tn_name_set(&e->producers, node->outputs.items[i], node);
        const tn_onnx_attribute *value = tn_node_attribute(node, "value");
        if (tn_node_is(node, "Constant") && value && value->tensor)
            tn_name_set(&e->constants, tn_name_at(&node->outputs, 0), value->tensor);
    }
}

void tn_index_network(tn_editor *e) {
    e->producers = e->constants = (tn_table){.arena = e->arena};
    tn_visit_graphs(e, &e->network->graph, index_graph);
}

static bool apply_to_graph(tn_editor *e, tn_onnx_graph *graph, tn_rule *rule) {
    tn_onnx_graph old = *graph;
    bool changed = false;
    graph->nodes.items = NULL;
    graph->nodes.count = graph->nodes.capacity = 0;
    for (int n = 0; n < old.nodes.count; n++) {
        tn_onnx_node *node = &old.nodes.items[n];
        for (int a = 0; a < node->attributes.count; a++) {
            const tn_onnx_attribute *attribute = &node->attributes.items[a];
            for (int g = 0; attribute->graph && g < attribute->count; g++)
                changed |= apply_to_graph(e, (tn_onnx_graph *)&attribute->graph[g], rule);
        }
        e->graph = graph;
        e->node = node;
        if (rule(e, node))
            changed = true;
        else
            TN_PUSH(e->arena, graph->nodes, *node);
    }
    return changed;
}

bool tn_apply_rule(tn_editor *e, tn_rule *rule) {
    tn_index_network(e);
    return apply_to_graph(e, &e->network->graph, rule);
}

// ---- Emitting ----

static const char *name_for(tn_editor *e, const char *what) {
    return tn_fresh_name(e, tn_format(e->arena, "%s/%s", tn_node_label(e->node), what));
}

static void add_node(tn_editor *e, const char *type, tn_names inputs, const char *output) {
    tn_onnx_node node = {.name = "",
                         .type = type,
                         .domain = "",
                         .overload = "",
                         .source = e->node->source,
                         .inputs = inputs};
    TN_PUSH(e->arena, node.outputs, output);
    TN_PUSH(e->arena, e->graph->nodes, node);
}

const char *tn_emit_node(tn_editor *e, const char *type, int count, const char *const *inputs) {
    tn_names names = {0};
    for (int i = 0; i < count; i++)
        if (inputs[i]) TN_PUSH(e->arena, names, inputs[i]);
    const char *output = name_for(e, type);
    add_node(e, type, names, output);
    return output;
}

void tn_emit_as(tn_editor *e, const char *name, const char *value) {
    if (*name)
        add_node(e, "Identity", (tn_names){TN_COPY(e->arena, const char *, &value, 1), 1, 1}, name);
}

static void add_attribute(tn_editor *e, tn_onnx_attribute attribute) {
    attribute.reference = "";
    attribute.count = 1;
    TN_PUSH(e->arena, e->graph->nodes.items[e->graph->nodes.count - 1].attributes, attribute);
}

const char *tn_with_integer(tn_editor *e, const char *output, const char *name, int64_t value) {
    add_attribute(e, (tn_onnx_attribute){.name = name,
                                         .kind = TN_ATTRIBUTE_INT,
                                         .integers = TN_COPY(e->arena, int64_t, &value, 1)});
    return output;
}

const char *tn_with_string(tn_editor *e, const char *output, const char *name, const char *value) {
    tn_string string = {value, strlen(value)};
    add_attribute(e, (tn_onnx_attribute){.name = name,
                                         .kind = TN_ATTRIBUTE_STRING,
                                         .strings = TN_COPY(e->arena, tn_string, &string, 1)});
    return output;
}

const char *tn_emit_on_axis(tn_editor *e, const char *type, const char *x, int64_t axis,
                            int input_since) {
    if (e->opset >= input_since) return EMIT(e, type, x, tn_emit_size(e, axis));
    const char *output = EMIT(e, type, x);
    add_attribute(e, (tn_onnx_attribute){.name = "axes",
                                         .kind = TN_ATTRIBUTE_INTS,
                                         .integers = TN_COPY(e->arena, int64_t, &axis, 1)});
    return output;
}

const char *tn_emit_unsqueeze(tn_editor *e, const char *x, int64_t axis) {
    return tn_emit_on_axis(e, "Unsqueeze", x, axis, 13);
}

const char *tn_emit_cast(tn_editor *e, const char *x, tn_type type) {
    return tn_with_integer(e, EMIT(e, "Cast", x), "to", type);
}

const char *tn_emit_slice(tn_editor *e, const char *x, int64_t axis, int64_t start, int64_t end) {
    const char *starts = tn_emit_size(e, start), *ends = tn_emit_size(e, end);
    return EMIT(e, "Slice", x, starts, ends, tn_emit_size(e, axis));
}

static void add_initializer(tn_editor *e, tn_onnx_tensor tensor) {
    TN_PUSH(e->arena, e->graph->initializers, tensor);
    tn_name_set(&e->constants, tensor.name, TN_COPY(e->arena, tn_onnx_tensor, &tensor, 1));
}

void tn_emit_constant_as(tn_editor *e, const char *name, tn_onnx_tensor tensor) {
    bool is_output = false;
    for (int i = 0; i < e->graph->outputs.count; i++)
        is_output |= !strcmp(e->graph->outputs.items[i].name, name);
    tensor.name = is_output ? name_for(e, "value") : name;
    add_initializer(e, tensor);
    if (is_output) tn_emit_as(e, name, tensor.name);
}

tn_onnx_tensor tn_constant_from(tn_arena *arena, const char *name, const tn_tensor *tensor,
                                tn_type type) {
    tn_tensor copy = tn_copy_tensor(arena, tensor, type);
    return (tn_onnx_tensor){name, type, copy.rank, copy.shape, copy.data, false};
}

const char *tn_emit_scalar(tn_editor *e, tn_type type, double value) {
    const char *name = name_for(e, "constant");
    tn_tensor tensor = {.type = TN_FLOAT64, .data = &value};
    add_initializer(e, tn_constant_from(e->arena, name, &tensor, type));
    return name;
}

const char *tn_emit_size(tn_editor *e, int64_t value) {
    const char *name = name_for(e, "constant");
    tn_tensor tensor = {.type = TN_INT64, .rank = 1, .shape = (int64_t[]){1}, .data = &value};
    add_initializer(e, tn_constant_from(e->arena, name, &tensor, TN_INT64));
    return name;
}

void tn_emit_graph(tn_editor *e, const tn_onnx_graph *graph) {
    for (int i = 0; i < graph->initializers.count; i++)
        add_initializer(e, graph->initializers.items[i]);
    for (int n = 0; n < graph->nodes.count; n++)
        TN_PUSH(e->arena, e->graph->nodes, graph->nodes.items[n]);
}

bool tn_known_integer(const tn_editor *e, const char *name, int64_t *value) {
    const tn_onnx_tensor *tensor = tn_name_get(&e->constants, name);
    if (!tensor || tn_element_count(tensor->rank, tensor->shape) != 1 ||
        (!tn_is_integer(tensor->type) && tensor->type != TN_BOOL))
        return false;
    *value = tn_read_element(tensor->type, tensor->data, 0).integer;
    return true;
}
