// Checks that each pattern of what to keep in float32 names something, so that a misspelt one does
// not pass in silence.
#include <string.h>

#include "base/pattern.h"
#include "base/text.h"
#include "runtime/keep.h"

enum { MOST_NAMES = 1 << 24 }; // functions that call one another can multiply without end

typedef struct search {
    const tn_network *network;
    const char *const *patterns;
    int count;
    tn_table found;                    // each pattern's flag
    TN_VECTOR(const char *) wildcards; // those still to be found
    tn_text path;                      // begins with the nodes around the present graph
    int names_seen;
} search;

static void match(search *s, const char *text) {
    bool *found = tn_name_get(&s->found, text);
    if (found) *found = true;
    for (int i = s->wildcards.count - 1; i >= 0; i--) {
        if (!tn_matches_pattern(s->wildcards.items[i], text)) continue;
        *(bool *)tn_name_get(&s->found, s->wildcards.items[i]) = true;
        s->wildcards.items[i] = s->wildcards.items[--s->wildcards.count];
    }
}

static void extend_path(search *s, size_t prefix, const char *name) {
    s->path.length = prefix;
    tn_append(&s->path, name, strlen(name));
}

// `prefix` is the length of the present graph's part of the path.
static void visit_name(search *s, size_t prefix, const char *name) {
    if (!*name) return;
    s->names_seen++;
    match(s, name);
    extend_path(s, prefix, name);
    if (prefix) match(s, s->path.bytes);
}

static void visit_graph(search *s, const tn_onnx_graph *graph, size_t prefix, int depth);

static void visit_node(search *s, const tn_onnx_node *node, size_t prefix, int depth) {
    visit_name(s, prefix, node->name);
    for (int i = 0; i < node->outputs.count; i++) visit_name(s, prefix, node->outputs.items[i]);
    extend_path(s, prefix,
                *node->name || !node->outputs.count ? node->name : node->outputs.items[0]);
    tn_append(&s->path, "/", 1);
    size_t inside = s->path.length;
    const tn_onnx_function *function = tn_find_function(s->network, node);
    if (function) visit_graph(s, &function->body, inside, depth + 1);
    for (int a = 0; a < node->attributes.count; a++) {
        const tn_onnx_attribute *attribute = &node->attributes.items[a];
        for (int g = 0; attribute->graph && g < attribute->count; g++)
            visit_graph(s, &attribute->graph[g], inside, depth + 1);
    }
}

static void visit_graph(search *s, const tn_onnx_graph *graph, size_t prefix, int depth) {
    if (depth > TN_MAX_NESTING || s->names_seen > MOST_NAMES) return;
    for (int i = 0; i < graph->inputs.count; i++)
        visit_name(s, prefix, graph->inputs.items[i].name);
    for (int i = 0; i < graph->initializers.count; i++)
        visit_name(s, prefix, graph->initializers.items[i].name);
    for (int n = 0; n < graph->nodes.count; n++)
        visit_node(s, &graph->nodes.items[n], prefix, depth);
}

static void find_each(tn_arena *scratch, void *argument) {
    search *s = argument;
    s->found.arena = s->path.arena = scratch;
    for (int i = 0; i < s->count; i++) {
        tn_name_set(&s->found, s->patterns[i], TN_NEW(scratch, bool, 1));
        if (strpbrk(s->patterns[i], "*?")) TN_PUSH(scratch, s->wildcards, s->patterns[i]);
    }
    visit_graph(s, &s->network->graph, 0, 0);
    for (int i = 0; i < s->count; i++)
        if (!*(bool *)tn_name_get(&s->found, s->patterns[i]))
            tn_raise(TN_INVALID_ARGUMENT,
                     "the model has no node or tensor '%s' to keep in float32\n"
                     "  in a pattern, * stands for any text",
                     s->patterns[i]);
}

const char *const *tn_checked_patterns(tn_arena *arena, const tn_network *network,
                                       const char *const *patterns, int count) {
    if (count < 0 || (count && !patterns))
        tn_raise(TN_INVALID_ARGUMENT,
                 "the list to keep in float32 is NULL or has a negative length");
    const char **copies = TN_NEW(arena, const char *, count);
    for (int i = 0; i < count; i++) {
        if (!patterns[i]) tn_raise(TN_INVALID_ARGUMENT, "pattern %d to keep in float32 is NULL", i);
        copies[i] = tn_format(arena, "%s", patterns[i]);
    }
    if (count) tn_check(tn_with_arena(find_each, &(search){network, copies, .count = count}));
    return copies;
}
