#include "debug/nodes.h"

#include <string.h>

const char *tn_node_label(const tn_onnx_node *node) {
    return *node->name ? node->name : tn_name_at(&node->outputs, 0);
}

bool tn_node_is(const tn_onnx_node *node, const char *types) {
    size_t length = strlen(node->type);
    for (const char *word = types; *word && !*node->domain; word += *word == ' ') {
        size_t size = strcspn(word, " ");
        if (size == length && !memcmp(word, node->type, length)) return true;
        word += size;
    }
    return false;
}

bool tn_node_is_random(const tn_onnx_node *node) {
    return tn_node_is(node, "RandomUniform RandomUniformLike RandomNormal RandomNormalLike "
                            "Bernoulli Multinomial") ||
           (tn_node_is(node, "Dropout") && *tn_name_at(&node->inputs, 2));
}

const tn_onnx_attribute *tn_node_attribute(const tn_onnx_node *node, const char *name) {
    for (int i = 0; i < node->attributes.count; i++)
        if (!strcmp(node->attributes.items[i].name, name)) return &node->attributes.items[i];
    return NULL;
}

int64_t tn_node_integer(const tn_onnx_node *node, const char *name, int64_t fallback) {
    const tn_onnx_attribute *found = tn_node_attribute(node, name);
    return found && found->count && found->integers ? found->integers[0] : fallback;
}

const char *tn_node_string(const tn_onnx_node *node, const char *name, const char *fallback) {
    const tn_onnx_attribute *found = tn_node_attribute(node, name);
    return found && found->count && found->strings ? found->strings[0].bytes : fallback;
}

const tn_onnx_graph *tn_node_graph(const tn_onnx_node *node, const char *name) {
    const tn_onnx_attribute *found = tn_node_attribute(node, name);
    return found && found->count ? found->graph : NULL;
}

bool tn_has_subgraphs(const tn_onnx_node *node) {
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph) return true;
    return false;
}

int tn_count_nodes(const tn_network *network, const tn_onnx_graph *graph) {
    int count = graph->nodes.count;
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_attributes *attributes = &graph->nodes.items[n].attributes;
        for (int a = 0; a < attributes->count; a++)
            for (int g = 0; attributes->items[a].graph && g < attributes->items[a].count; g++)
                count += tn_count_nodes(network, &attributes->items[a].graph[g]);
    }
    for (int i = 0; graph == &network->graph && i < network->functions.count; i++)
        count += tn_count_nodes(network, &network->functions.items[i].body);
    return count;
}

// ---- What a node reads ----

static void add_name(tn_table *seen, tn_names *names, const char *name) {
    if (!*name || tn_name_get(seen, name)) return;
    tn_name_set(seen, name, name);
    TN_PUSH(seen->arena, *names, name);
}

static tn_names free_names(tn_arena *arena, const tn_onnx_graph *graph) {
    tn_table seen = {.arena = arena};
    tn_names names = {0}, own = {0};
    for (int i = 0; i < graph->inputs.count; i++)
        add_name(&seen, &own, graph->inputs.items[i].name);
    for (int i = 0; i < graph->initializers.count; i++)
        add_name(&seen, &own, graph->initializers.items[i].name);
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        tn_names read = tn_names_read(arena, node);
        for (int i = 0; i < read.count; i++) add_name(&seen, &names, read.items[i]);
        for (int i = 0; i < node->outputs.count; i++) add_name(&seen, &own, node->outputs.items[i]);
    }
    for (int i = 0; i < graph->outputs.count; i++)
        add_name(&seen, &names, graph->outputs.items[i].name);
    return names;
}

tn_names tn_names_read(tn_arena *arena, const tn_onnx_node *node) {
    tn_table seen = {.arena = arena};
    tn_names names = {0};
    for (int i = 0; i < node->inputs.count; i++) add_name(&seen, &names, node->inputs.items[i]);
    for (int a = 0; a < node->attributes.count; a++) {
        const tn_onnx_attribute *attribute = &node->attributes.items[a];
        for (int g = 0; attribute->graph && g < attribute->count; g++) {
            tn_names outer = free_names(arena, &attribute->graph[g]);
            for (int i = 0; i < outer.count; i++) add_name(&seen, &names, outer.items[i]);
        }
    }
    return names;
}

// ---- Copies ----

#define OWN(arena, vector)                                                                         \
    ((vector).items = tn_duplicate(arena, (vector).items, (vector).count, sizeof *(vector).items), \
     (vector).capacity = (vector).count)

typedef struct copying {
    tn_arena *arena;
    const tn_onnx_function *function; // whose references are resolved, or NULL
    const tn_onnx_node *call;
} copying;

static tn_onnx_graph copy_graph(const copying *c, const tn_onnx_graph *graph);

static const tn_onnx_attribute *referent(const copying *c, const char *name) {
    const tn_onnx_attribute *given = tn_node_attribute(c->call, name);
    return given ? given
                 : tn_node_attribute(&(tn_onnx_node){.attributes = c->function->defaults}, name);
}

static tn_onnx_attributes copy_attributes(const copying *c, const tn_onnx_attributes *attributes) {
    tn_onnx_attributes copies = {0};
    for (int i = 0; i < attributes->count; i++) {
        const tn_onnx_attribute *own = &attributes->items[i];
        bool refers = c->function && own->reference && *own->reference;
        const tn_onnx_attribute *source = refers ? referent(c, own->reference) : own;
        if (!source) continue;
        tn_onnx_attribute copy = *source;
        copy.name = own->name;
        if (copy.graph) {
            tn_onnx_graph *graphs = TN_NEW(c->arena, tn_onnx_graph, copy.count);
            for (int g = 0; g < copy.count; g++)
                graphs[g] = copy_graph(refers ? &(copying){.arena = c->arena} : c, &copy.graph[g]);
            copy.graph = graphs;
        }
        TN_PUSH(c->arena, copies, copy);
    }
    return copies;
}

static tn_onnx_graph copy_graph(const copying *c, const tn_onnx_graph *graph) {
    tn_onnx_graph copy = *graph;
    OWN(c->arena, copy.nodes);
    OWN(c->arena, copy.initializers);
    OWN(c->arena, copy.inputs);
    OWN(c->arena, copy.outputs);
    for (int n = 0; n < copy.nodes.count; n++) {
        tn_onnx_node *node = &copy.nodes.items[n];
        OWN(c->arena, node->inputs);
        OWN(c->arena, node->outputs);
        node->attributes = copy_attributes(c, &node->attributes);
    }
    return copy;
}

tn_onnx_graph tn_copy_graph(tn_arena *arena, const tn_onnx_graph *graph) {
    return copy_graph(&(copying){.arena = arena}, graph);
}

tn_onnx_graph tn_instantiate(tn_arena *arena, const tn_onnx_function *function,
                             const tn_onnx_node *call) {
    return copy_graph(&(copying){arena, function, call}, &function->body);
}
