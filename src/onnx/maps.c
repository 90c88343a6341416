// Replaces each map that the main graph takes by its keys and its values, wherever it is named:
// in nodes, in subgraphs, and in the functions that it is passed to. So nothing past the reader
// meets a map, and the writer puts it together again.
#include <string.h>

#include "base/text.h"
#include "onnx/read.h"

typedef struct splitting {
    tn_network *network;
    tn_table arguments; // from a function that was split to which of its inputs are maps
    int depth;
} splitting;

// The maps in sight, in the main graph or in one function.
typedef struct sight {
    tn_table maps;  // by name
    tn_table parts; // the same, by the names of their keys and values
} sight;

tn_onnx_map tn_named_map(tn_arena *arena, const char *name) {
    return (tn_onnx_map){.name = name,
                         .keys = tn_format(arena, "%s.keys", name),
                         .values = tn_format(arena, "%s.values", name)};
}

static tn_port part_port(tn_arena *arena, const tn_onnx_map *map, bool is_keys) {
    static const int64_t varying[] = {-1};
    const char *length = tn_format(arena, "%s.length", map->name);
    return (tn_port){.size = sizeof(tn_port),
                     .name = is_keys ? map->keys : map->values,
                     .type = is_keys ? map->key_type : map->value_type,
                     .rank = 1,
                     .shape = varying,
                     .axis_names = TN_COPY(arena, const char *, &length, 1)};
}

static void split_ports(const sight *in, tn_onnx_ports *ports) {
    tn_arena *arena = in->maps.arena;
    tn_onnx_ports whole = *ports;
    *ports = (tn_onnx_ports){0};
    for (int i = 0; i < whole.count; i++) {
        const tn_onnx_map *map = tn_name_get(&in->maps, whole.items[i].name);
        if (map) TN_PUSH(arena, *ports, part_port(arena, map, true));
        TN_PUSH(arena, *ports, map ? part_port(arena, map, false) : whole.items[i]);
    }
}

static void require_free(const sight *in, const char *name) {
    const tn_onnx_map *map = tn_name_get(&in->parts, name);
    if (map)
        tn_raise(TN_UNSUPPORTED,
                 "the map %s becomes %s and %s, and the model already uses the name %s\n"
                 "  rename either",
                 map->name, map->keys, map->values, name);
}

// A subgraph's own name hides a map's.
static void define(sight *in, const char *name, tn_onnx_maps *hidden) {
    require_free(in, name);
    const tn_onnx_map *map = tn_name_get(&in->maps, name);
    if (!map) return;
    if (!hidden) tn_raise(TN_INVALID_MODEL, "the name %s is defined twice", name);
    TN_PUSH(in->maps.arena, *hidden, *map);
    tn_name_set(&in->maps, name, NULL);
}

static void split_body(splitting *s, tn_onnx_graph *graph);

static void split_function(splitting *s, tn_onnx_function *function, const tn_onnx_node *call,
                           const sight *in) {
    tn_arena *arena = in->maps.arena;
    tn_onnx_graph *body = &function->body;
    tn_text positions = {.arena = arena};
    for (int i = 0; i < call->inputs.count; i++)
        if (tn_name_get(&in->maps, call->inputs.items[i])) tn_print(&positions, "%d ", i);
    const char *before = tn_pointer_get(&s->arguments, function);
    if (before && strcmp(before, tn_text_string(&positions)) != 0)
        tn_raise(TN_UNSUPPORTED, "the calls of function %s differ in which inputs are maps",
                 function->name);
    if (before) return;
    tn_pointer_set(&s->arguments, function, tn_text_string(&positions));
    for (int i = 0; i < call->inputs.count && i < body->inputs.count; i++)
        if (tn_name_get(&in->maps, call->inputs.items[i]))
            TN_PUSH(arena, body->maps, tn_named_map(arena, body->inputs.items[i].name));
    split_body(s, body);
}

static void split_inputs(splitting *s, const sight *in, tn_onnx_node *node) {
    const tn_onnx_function *function = tn_find_function(s->network, node);
    if (function) split_function(s, (tn_onnx_function *)function, node, in);
    bool takes_map = !strcmp(node->domain, "ai.onnx.ml") &&
                     (!strcmp(node->type, "DictVectorizer") || !strcmp(node->type, "CastMap"));
    tn_names whole = node->inputs;
    node->inputs = (tn_names){0};
    for (int i = 0; i < whole.count; i++) {
        require_free(in, whole.items[i]);
        const tn_onnx_map *map = tn_name_get(&in->maps, whole.items[i]);
        if (map && !function && !takes_map)
            tn_raise(TN_UNSUPPORTED,
                     "%s reads the map %s, and only DictVectorizer and CastMap take a map",
                     node->type, map->name);
        if (map) TN_PUSH(in->maps.arena, node->inputs, map->keys);
        TN_PUSH(in->maps.arena, node->inputs, map ? map->values : whole.items[i]);
    }
}

static void split_subgraph(splitting *s, sight *in, tn_onnx_graph *graph);

static void split_nodes(splitting *s, sight *in, tn_onnx_graph *graph, tn_onnx_maps *hidden) {
    if (s->depth++ > 2 * TN_MAX_NESTING)
        tn_raise(TN_UNSUPPORTED, "subgraphs and functions nest more than %d deep", TN_MAX_NESTING);
    for (int i = 0; i < graph->initializers.count; i++)
        define(in, graph->initializers.items[i].name, hidden);
    for (int n = 0; n < graph->nodes.count; n++) {
        tn_onnx_node *node = &graph->nodes.items[n];
        split_inputs(s, in, node);
        for (int a = 0; a < node->attributes.count; a++) {
            const tn_onnx_attribute *attribute = &node->attributes.items[a];
            for (int g = 0; attribute->graph && g < attribute->count; g++)
                split_subgraph(s, in, (tn_onnx_graph *)&attribute->graph[g]);
        }
        for (int i = 0; i < node->outputs.count; i++) define(in, node->outputs.items[i], hidden);
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        const char *name = graph->outputs.items[i].name;
        require_free(in, name);
        if (graph != &s->network->graph && tn_name_get(&in->maps, name))
            tn_raise(TN_UNSUPPORTED, "the map %s cannot be the output of a subgraph or a function",
                     name);
    }
    s->depth--;
}

static void split_subgraph(splitting *s, sight *in, tn_onnx_graph *graph) {
    tn_onnx_maps hidden = {0};
    for (int i = 0; i < graph->inputs.count; i++) define(in, graph->inputs.items[i].name, &hidden);
    split_nodes(s, in, graph, &hidden);
    for (int i = 0; i < hidden.count; i++)
        tn_name_set(&in->maps, hidden.items[i].name, &hidden.items[i]);
}

static void split_body(splitting *s, tn_onnx_graph *graph) {
    sight in = {{.arena = &s->network->arena}, {.arena = &s->network->arena}};
    for (int i = 0; i < graph->maps.count; i++) {
        const tn_onnx_map *map = &graph->maps.items[i];
        tn_name_set(&in.maps, map->name, map);
        tn_name_set(&in.parts, map->keys, map);
        tn_name_set(&in.parts, map->values, map);
    }
    for (int i = 0; i < graph->inputs.count; i++) require_free(&in, graph->inputs.items[i].name);
    split_nodes(s, &in, graph, NULL);
    split_ports(&in, &graph->inputs);
    split_ports(&in, &graph->outputs);
}

void tn_split_maps(tn_network *network) {
    if (!network->graph.maps.count) return;
    // The nodes are then in order, and faults are told in the model's own names.
    tn_network_validate(network);
    split_body(&(splitting){network, {.arena = &network->arena}, 0}, &network->graph);
}
