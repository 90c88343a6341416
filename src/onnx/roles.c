#include "onnx/roles.h"

#include <string.h>

enum { LEAST_SWITCHED_NODES = 64 };

static bool is_a(const tn_onnx_node *node, const char *domain, const char *type) {
    return !strcmp(node->type, type) && !strcmp(node->domain, domain);
}

static const tn_onnx_attribute *attribute_of(const tn_onnx_node *node, const char *name) {
    for (int i = 0; i < node->attributes.count; i++)
        if (!strcmp(node->attributes.items[i].name, name)) return &node->attributes.items[i];
    return NULL;
}

static const tn_onnx_graph *graph_in(const tn_onnx_attribute *attribute) {
    return attribute && attribute->kind == TN_ATTRIBUTE_GRAPH ? attribute->graph : NULL;
}

static int place_among(const tn_onnx_ports *ports, const char *name) {
    for (int i = 0; i < ports->count; i++)
        if (!strcmp(ports->items[i].name, name)) return i;
    return -1;
}

// ---- Switches ----

static int64_t nodes_within(const tn_onnx_node *node) {
    int64_t count = 0;
    for (int i = 0; i < node->attributes.count; i++) {
        const tn_onnx_graph *inner = graph_in(&node->attributes.items[i]);
        for (int k = 0; inner && k < inner->nodes.count; k++)
            count += 1 + nodes_within(&inner->nodes.items[k]);
    }
    return count;
}

// The If that holds most of the graph, or NULL.
static const tn_onnx_node *main_branch(const tn_onnx_graph *graph) {
    const tn_onnx_node *largest = NULL;
    int64_t total = graph->nodes.count, most = 0;
    for (const tn_onnx_node *node = graph->nodes.items;
         node && node < graph->nodes.items + graph->nodes.count; node++) {
        int64_t count = nodes_within(node);
        total += count;
        if (count > most) largest = node, most = count;
    }
    return most >= LEAST_SWITCHED_NODES && 2 * most > total && is_a(largest, "", "If") &&
                   largest->inputs.count == 1
               ? largest
               : NULL;
}

static const char *before_identities(const tn_onnx_graph *graph, const char *name) {
    for (int n = graph->nodes.count; n--;) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        if (is_a(node, "", "Identity") && node->inputs.count && node->outputs.count &&
            !strcmp(node->outputs.items[0], name))
            name = node->inputs.items[0];
    }
    return name;
}

int tn_find_switch(const tn_onnx_graph *graph) {
    const tn_onnx_node *branch = main_branch(graph);
    int place = branch
                    ? place_among(&graph->inputs, before_identities(graph, branch->inputs.items[0]))
                    : -1;
    if (place < 0) return -1;
    const tn_port *port = &graph->inputs.items[place];
    bool is_one = port->kind == TN_TENSOR && port->type == TN_BOOL && port->rank >= 0;
    for (int k = 0; is_one && k < port->rank; k++) is_one = port->shape[k] == 1;
    return is_one ? place : -1;
}

static void add_names(tn_table *names, const tn_onnx_graph *graph, const tn_onnx_graph *skipped) {
    for (int i = 0; i < graph->outputs.count; i++)
        tn_name_set(names, graph->outputs.items[i].name, graph);
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        for (int i = 0; i < node->inputs.count; i++)
            tn_name_set(names, node->inputs.items[i], graph);
        for (int i = 0; i < node->attributes.count; i++) {
            const tn_onnx_graph *inner = graph_in(&node->attributes.items[i]);
            if (inner && inner != skipped) add_names(names, inner, NULL);
        }
    }
}

tn_table tn_names_in_use(tn_arena *arena, const tn_onnx_graph *graph, tn_setting setting) {
    const char *other = setting == TN_ON ? "else_branch" : "then_branch";
    tn_table names = {.arena = arena};
    add_names(&names, graph, setting ? graph_in(attribute_of(main_branch(graph), other)) : NULL);
    return names;
}

// ---- Caches ----

// The attention operators take the past keys and values at `past` and after it, and give them back
// as their second and third outputs.
static const struct {
    const char *domain, *type;
    int past;
} attentions[] = {
    {"", "Attention", 4},
    {"com.microsoft", "GroupQueryAttention", 3},
    {"com.microsoft", "MultiHeadAttention", 6},
};

// The output that is the input with more along the axis, or -1.
static int grown_output(const tn_onnx_node *node, int position, int rank, int axis) {
    for (int i = 0; i < TN_COUNT(attentions); i++) {
        int which = position - attentions[i].past;
        if (is_a(node, attentions[i].domain, attentions[i].type))
            return (which == 0 || which == 1) && axis == 2 ? 1 + which : -1;
    }
    const tn_onnx_attribute *along = is_a(node, "", "Concat") ? attribute_of(node, "axis") : NULL;
    bool appends = along && along->kind == TN_ATTRIBUTE_INT && along->count == 1 && position == 0 &&
                   (along->integers[0] == axis || along->integers[0] == axis - rank);
    return appends ? 0 : -1;
}

// Whether it is an output, under this name or another.
static bool is_given_back(const tn_onnx_graph *graph, int from, const char *name) {
    for (int n = from; place_among(&graph->outputs, name) < 0; n++) {
        if (n == graph->nodes.count) return false;
        const tn_onnx_node *node = &graph->nodes.items[n];
        if (is_a(node, "", "Identity") && node->inputs.count && node->outputs.count &&
            !strcmp(node->inputs.items[0], name))
            name = node->outputs.items[0];
    }
    return true;
}

bool tn_grows_along(const tn_onnx_graph *graph, const tn_port *input, int axis) {
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        for (int i = 0; i < node->inputs.count; i++) {
            if (strcmp(node->inputs.items[i], input->name) != 0) continue;
            int output = grown_output(node, i, input->rank, axis);
            if (output >= 0 && output < node->outputs.count &&
                is_given_back(graph, n + 1, node->outputs.items[output]))
                return true;
        }
        for (int i = 0; is_a(node, "", "If") && i < node->attributes.count; i++) {
            const tn_onnx_graph *inner = graph_in(&node->attributes.items[i]);
            if (inner && tn_grows_along(inner, input, axis)) return true;
        }
    }
    return false;
}
