// Patterns speak of the model as it was given, but editing renames tensors, dissolves functions and
// branches, and folds views of weights. So each graph is matched as it enters the copy, side by
// side with its original. From then on a node is known by the address of its name, which no edit
// changes.
#include "debug/precision/kept.h"

#include "base/pattern.h"
#include "base/text.h"

// What the copy of a node no longer tells.
typedef struct lineage {
    const tn_onnx_node *original;
    const char *path; // before the names within it
    bool kept;
} lineage;

struct tn_kept_nodes {
    tn_arena *arena;
    const tn_build_options *build;
    tn_table lineages; // by the address of a node's name
    tn_table tensors;  // those that are kept, by their names in the copy
};

// By itself, or after the nodes around it.
static bool is_named(const tn_kept_nodes *k, const lineage *owner, const char *name) {
    if (!*name || !k->build->keep_float32_count) return false;
    const char *whole = tn_format(k->arena, "%s%s", owner->path, name);
    for (int i = 0; i < k->build->keep_float32_count; i++)
        if (tn_matches_pattern(k->build->keep_float32[i], name) ||
            tn_matches_pattern(k->build->keep_float32[i], whole))
            return true;
    return false;
}

static void keep_tensor(tn_kept_nodes *k, const char *name) {
    if (*name) tn_name_set(&k->tensors, name, k);
}

static bool has_kept_tensor(const tn_kept_nodes *k, const tn_names *names, int position) {
    return tn_name_get(&k->tensors, tn_name_at(names, position));
}

static void match_graph(tn_editor *e, const lineage *owner, const tn_onnx_graph *original,
                        const tn_onnx_graph *copy);

static void match_node(tn_editor *e, const lineage *owner, const tn_onnx_node *original,
                       tn_onnx_node *copy) {
    tn_kept_nodes *k = e->state;
    const char *label = tn_node_label(original);
    lineage *own = TN_NEW(k->arena, lineage, 1);
    *own = (lineage){original, tn_format(k->arena, "%s%s/", owner->path, label),
                     owner->kept || is_named(k, owner, label)};
    copy->name = tn_format(e->arena, "%s", copy->name);
    tn_pointer_set(&k->lineages, copy->name, own);
    for (int i = 0; i < original->outputs.count; i++)
        if (is_named(k, owner, original->outputs.items[i])) keep_tensor(k, copy->outputs.items[i]);
    for (int a = 0; a < original->attributes.count; a++) {
        const tn_onnx_attribute *attribute = &original->attributes.items[a];
        for (int g = 0; attribute->graph && g < attribute->count; g++)
            match_graph(e, own, &attribute->graph[g], &copy->attributes.items[a].graph[g]);
    }
}

static void match_graph(tn_editor *e, const lineage *owner, const tn_onnx_graph *original,
                        const tn_onnx_graph *copy) {
    tn_kept_nodes *k = e->state;
    for (int i = 0; i < original->inputs.count; i++)
        if (is_named(k, owner, original->inputs.items[i].name))
            keep_tensor(k, copy->inputs.items[i].name);
    for (int i = 0; i < original->initializers.count; i++)
        if (is_named(k, owner, original->initializers.items[i].name))
            keep_tensor(k, copy->initializers.items[i].name);
    for (int n = 0; n < original->nodes.count; n++)
        match_node(e, owner, &original->nodes.items[n], &copy->nodes.items[n]);
}

// A call gives way to its function's nodes, and then to an Identity for each of its outputs.
static bool inline_and_match(tn_editor *e, tn_onnx_node *node) {
    tn_kept_nodes *k = e->state;
    int next = e->graph->nodes.count;
    if (!tn_inline_call(e, node)) return false;
    const lineage *call = tn_pointer_get(&k->lineages, node->name);
    tn_onnx_graph body =
        tn_instantiate(k->arena, tn_find_function(e->network, node), call->original);
    for (int i = 0; i < body.inputs.count; i++)
        if (is_named(k, call, body.inputs.items[i].name))
            keep_tensor(k, tn_name_at(&node->inputs, i));
    for (int n = 0; n < body.nodes.count; n++)
        match_node(e, call, &body.nodes.items[n], &e->graph->nodes.items[next++]);
    for (; next < e->graph->nodes.count; next++) {
        const tn_onnx_node *result = &e->graph->nodes.items[next];
        if (has_kept_tensor(k, &result->outputs, 0)) keep_tensor(k, result->inputs.items[0]);
    }
    return true;
}

// A view of a kept tensor is kept too. A bias is never quantised, so naming one keeps nothing.
static bool follow_tensors(tn_editor *e, tn_onnx_node *node) {
    tn_kept_nodes *k = e->state;
    if (has_kept_tensor(k, &node->inputs, 0) &&
        tn_node_is(node, "Cast CastLike Expand Flatten Identity Reshape Slice Split Squeeze "
                         "Transpose Unsqueeze"))
        for (int i = 0; i < node->outputs.count; i++) keep_tensor(k, node->outputs.items[i]);
    lineage *own = tn_pointer_get(&k->lineages, node->name);
    if (own)
        own->kept |= has_kept_tensor(k, &node->inputs, 0) || has_kept_tensor(k, &node->inputs, 1) ||
                     has_kept_tensor(k, &node->outputs, 0);
    return false;
}

tn_kept_nodes *tn_inline_and_find_kept(tn_arena *arena, tn_editor *e, const tn_network *original,
                                       const tn_build_options *build) {
    tn_kept_nodes *k = TN_NEW(arena, tn_kept_nodes, 1);
    *k = (tn_kept_nodes){arena, build, .lineages.arena = arena, .tensors.arena = arena};
    e->state = k;
    match_graph(e, &(lineage){.path = ""}, &original->graph, &e->network->graph);
    while (e->network->functions.count && tn_apply_rule(e, inline_and_match)) continue;
    tn_apply_rule(e, follow_tensors);
    return k;
}

bool tn_is_kept(const tn_kept_nodes *kept, const tn_onnx_node *node) {
    const lineage *own = tn_pointer_get(&kept->lineages, node->name);
    return own && own->kept;
}
