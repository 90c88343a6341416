// Taps: one observed run, and then a walk that hands over the tensors that were asked for.
#include <string.h>

#include "base/pattern.h"
#include "base/text.h"
#include "debug/nodes.h"
#include "debug/observe.h"
#include "runtime/context.h"
#include "tenon/debug.h"

typedef struct tapping {
    tn_context *context;
    const char *const *patterns;
    int count;
    bool (*receive)(void *user, const tn_tap *tap);
    void *user;
    tn_arena *arena;
    tn_holder *holder;
} tapping;

static bool wants(void *user, const char *key, const char *name) {
    const tapping *t = user;
    for (int i = 0; i < t->count; i++)
        if (tn_matches_pattern(t->patterns[i], key) || tn_matches_pattern(t->patterns[i], name))
            return true;
    return false;
}

// ---- Patterns against the network, before it runs ----

typedef struct search {
    const tapping *t;
    const char *pattern;
    tn_table *functions; // that were searched
} search;

static bool graph_has_match(const search *s, const tn_onnx_graph *graph, const char *prefix);

// Whether a name inside a node matches by itself, or its key may: iterations are not known yet.
static bool node_has_match(const search *s, const tn_onnx_node *node, const char *key) {
    const tn_onnx_function *function = tn_find_function(s->t->context->engine->network, node);
    if (!function && !tn_has_subgraphs(node)) return false;
    size_t literal = strcspn(s->pattern, "*?"), length = strlen(key);
    if (literal > length ? !strncmp(s->pattern, key, length) && strchr("[/", s->pattern[length])
                         : s->pattern[literal] && !strncmp(s->pattern, key, literal))
        return true;
    if (function && tn_pointer_get(s->functions, function)) return false;
    if (function) tn_pointer_set(s->functions, function, function);
    const char *prefix = tn_format(s->t->arena, "%s/", key);
    for (int a = 0; a < node->attributes.count; a++) {
        const tn_onnx_attribute *attribute = &node->attributes.items[a];
        for (int g = 0; attribute->graph && g < attribute->count; g++)
            if (graph_has_match(s, &attribute->graph[g], prefix)) return true;
    }
    return function && graph_has_match(s, &function->body, prefix);
}

static bool graph_has_match(const search *s, const tn_onnx_graph *graph, const char *prefix) {
    for (int i = 0; i < graph->inputs.count; i++)
        if (tn_matches_pattern(s->pattern, graph->inputs.items[i].name)) return true;
    for (int i = 0; i < graph->initializers.count; i++)
        if (tn_matches_pattern(s->pattern, graph->initializers.items[i].name)) return true;
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        for (int i = 0; i < node->outputs.count; i++)
            if (*node->outputs.items[i] && tn_matches_pattern(s->pattern, node->outputs.items[i]))
                return true;
        const char *label = tn_node_label(node);
        if (node_has_match(s, node,
                           *prefix ? tn_format(s->t->arena, "%s%s", prefix, label) : label))
            return true;
    }
    return false;
}

static bool wants_inside(void *user, const char *key, const tn_onnx_node *node) {
    const tapping *t = user;
    for (int i = 0; i < t->count; i++)
        if (node_has_match(&(search){t, t->patterns[i], &(tn_table){.arena = t->arena}}, node, key))
            return true;
    return false;
}

static void check_patterns(const tapping *t) {
    if (!t->receive || t->count < 0 || (t->count && !t->patterns))
        tn_raise(TN_INVALID_ARGUMENT, "tn_context_tap needs patterns and a function to call");
    for (int i = 0; i < t->count; i++) {
        if (!t->patterns[i]) tn_raise(TN_INVALID_ARGUMENT, "pattern %d is NULL", i);
        search s = {t, t->patterns[i], &(tn_table){.arena = t->arena}};
        if (!graph_has_match(&s, &t->context->engine->network->graph, ""))
            tn_raise(TN_INVALID_ARGUMENT,
                     "the model has no tensor '%s'\n  in a pattern, * stands for any text",
                     t->patterns[i]);
    }
}

// ---- The run ----

static void hand_over(void *user, const tn_stop *stop) {
    const tapping *t = user;
    tn_held *value = tn_hold_as(t->holder, stop->value, stop->value->declared);
    // A weight lies in its file at any alignment.
    if (value->count == 1 && (uintptr_t)value->tensors->data % sizeof(double)) {
        tn_held *aligned = tn_new_held(t->holder, value->type, 1, value->is_sequence);
        *aligned->tensors = tn_copy_tensor(&aligned->arena, value->tensors, value->type);
        tn_drop(value);
        value = aligned;
    }
    const tn_onnx_node *node = stop->node;
    tn_tap tap = {.size = sizeof tap,
                  .name = stop->key,
                  .node = node ? tn_node_label(node) : "",
                  .operation = node ? node->type : "",
                  .source = node ? node->source : "",
                  .tensors = value->tensors,
                  .count = value->count,
                  .is_sequence = value->is_sequence,
                  .recomputed = !stop->observed};
    if (t->context->cancelled || !t->receive(t->user, &tap))
        tn_raise(TN_CANCELLED, "the tapped run was cancelled");
    tn_drop(value);
}

static void tap(tn_arena *arena, void *argument) {
    tapping *t = argument;
    tn_walker walker = tn_walker_for(arena, t->context);
    t->arena = arena;
    t->holder = walker.holder;
    check_patterns(t);
    walker.user = t;
    walker.wants = wants;
    walker.wants_inside = wants_inside;
    walker.visit = hand_over;
    tn_held **inputs = tn_hold_inputs(arena, walker.holder, t->context);
    tn_observe(arena, t->context, &walker);
    tn_walk(&walker, inputs);
}

static void tap_with_arena(void *argument) {
    tn_check(tn_with_arena(tap, argument));
}

tn_status tn_context_tap(tn_context *context, const char *const *patterns, int count,
                         bool (*receive)(void *user, const tn_tap *tap), void *user) {
    tapping t = {
        .context = context, .patterns = patterns, .count = count, .receive = receive, .user = user};
    return tn_serve(context, tap_with_arena, &t);
}
