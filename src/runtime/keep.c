// Checks that each pattern of what to keep in float32 names something, so that a misspelt one does
// not pass in silence.
#include <string.h>

#include "base/pattern.h"
#include "runtime/keep.h"

static void add_names(tn_table *names, const tn_network *network, const tn_onnx_graph *graph,
                      const char *prefix, int depth);

static void add_name(tn_table *names, const char *prefix, const char *name) {
    if (!*name) return;
    tn_name_set(names, name, name);
    if (*prefix) tn_name_set(names, tn_format(names->arena, "%s%s", prefix, name), name);
}

static void add_node(tn_table *names, const tn_network *network, const tn_onnx_node *node,
                     const char *prefix, int depth) {
    add_name(names, prefix, node->name);
    for (int i = 0; i < node->outputs.count; i++) add_name(names, prefix, node->outputs.items[i]);
    const char *label = *node->name || !node->outputs.count ? node->name : node->outputs.items[0];
    const char *inside = tn_format(names->arena, "%s%s/", prefix, label);
    const tn_onnx_function *function = tn_find_function(network, node);
    if (function) add_names(names, network, &function->body, inside, depth + 1);
    for (int a = 0; a < node->attributes.count; a++) {
        const tn_onnx_attribute *attribute = &node->attributes.items[a];
        for (int g = 0; attribute->graph && g < attribute->count; g++)
            add_names(names, network, &attribute->graph[g], inside, depth + 1);
    }
}

static void add_names(tn_table *names, const tn_network *network, const tn_onnx_graph *graph,
                      const char *prefix, int depth) {
    enum { MOST_NAMES = 1 << 22 }; // functions that call one another can multiply without end
    if (depth > TN_MAX_NESTING || names->count > MOST_NAMES) return;
    for (int i = 0; i < graph->inputs.count; i++)
        add_name(names, prefix, graph->inputs.items[i].name);
    for (int i = 0; i < graph->initializers.count; i++)
        add_name(names, prefix, graph->initializers.items[i].name);
    for (int n = 0; n < graph->nodes.count; n++)
        add_node(names, network, &graph->nodes.items[n], prefix, depth);
}

const char *const *tn_checked_patterns(tn_arena *arena, const tn_network *network,
                                       const char *const *patterns, int count) {
    if (count < 0 || (count && !patterns))
        tn_raise(TN_INVALID_ARGUMENT,
                 "the list to keep in float32 is NULL or has a negative length");
    tn_table names = {.arena = arena};
    if (count) add_names(&names, network, &network->graph, "", 0);
    const char **copies = TN_NEW(arena, const char *, count);
    for (int i = 0; i < count; i++) {
        if (!patterns[i]) tn_raise(TN_INVALID_ARGUMENT, "pattern %d to keep in float32 is NULL", i);
        copies[i] = tn_format(arena, "%s", patterns[i]);
        bool found = tn_name_get(&names, patterns[i]);
        for (size_t e = 0; !found && e < names.capacity; e++)
            found = names.entries[e].key && tn_matches_pattern(patterns[i], names.entries[e].key);
        if (!found)
            tn_raise(TN_INVALID_ARGUMENT,
                     "the model has no node or tensor '%s' to keep in float32\n"
                     "  in a pattern, * stands for any text",
                     patterns[i]);
    }
    return copies;
}
