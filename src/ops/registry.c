// Finding an operator's lowering, and surveying the operators that a network uses.
#include <stdlib.h>
#include <string.h>

#include "ops/plugins.h"

static const tn_operator *const families[] = {
#define X(family) tn_##family##_operators,
    TN_OPERATOR_FAMILIES(X)
#undef X
};

static bool names_node(const char *name, const tn_onnx_node *node) {
    size_t length = strlen(node->domain);
    if (length && (strncmp(name, node->domain, length) != 0 || name[length++] != '/')) return false;
    return name[length] == node->type[0] && !strcmp(name + length, node->type);
}

const tn_operator *tn_find_operator(const tn_onnx_node *node) {
    for (int i = 0; i < TN_COUNT(families); i++)
        for (const tn_operator *row = families[i]; row->name; row++)
            if (names_node(row->name, node)) return row;
    return tn_find_plugin(node);
}

typedef struct usage {
    const char *name;
    const tn_onnx_node *first;
    int count;
    bool known;
} usage;

typedef struct survey {
    const tn_network *network;
    tn_table by_name;
    TN_VECTOR(usage *) usages;
    TN_VECTOR(const tn_onnx_graph *) graphs; // a work list, to which each function is added once
} survey;

static void survey_node(survey *s, const tn_onnx_node *node) {
    tn_arena *arena = s->by_name.arena;
    const tn_onnx_function *function = tn_find_function(s->network, node);
    if (function && !tn_pointer_get(&s->by_name, function)) {
        tn_pointer_set(&s->by_name, function, function);
        TN_PUSH(arena, s->graphs, &function->body);
    }
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph)
            TN_PUSH(arena, s->graphs, node->attributes.items[i].graph);

    const char *name =
        *node->domain ? tn_format(arena, "%s/%s", node->domain, node->type) : node->type;
    usage *found = tn_name_get(&s->by_name, name);
    if (!found) {
        found = TN_NEW(arena, usage, 1);
        *found = (usage){name, node, 0, function || tn_find_operator(node)};
        tn_name_set(&s->by_name, name, found);
        TN_PUSH(arena, s->usages, found);
    }
    found->count++;
}

static int by_frequency(const void *a, const void *b) {
    const usage *x = *(usage *const *)a, *y = *(usage *const *)b;
    return x->count != y->count ? y->count - x->count : strcmp(x->name, y->name);
}

static survey survey_network(tn_arena *arena, const tn_network *network) {
    survey s = {.network = network, .by_name.arena = arena};
    TN_PUSH(arena, s.graphs, &network->graph);
    for (int g = 0; g < s.graphs.count; g++)
        for (int i = 0; i < s.graphs.items[g]->nodes.count; i++)
            survey_node(&s, &s.graphs.items[g]->nodes.items[i]);
    if (s.usages.count) qsort(s.usages.items, s.usages.count, sizeof(usage *), by_frequency);
    return s;
}

int tn_list_unknown_operators(tn_text *text, const tn_network *network) {
    survey s = survey_network(text->arena, network);
    int unknown = 0;
    for (int i = 0; i < s.usages.count; i++) {
        const usage *u = s.usages.items[i];
        if (u->known) continue;
        unknown++;
        const tn_onnx_node *node = u->first;
        tn_print(text, "\n  %s, %d time%s, first at node %s%s%s", u->name, u->count,
                 u->count == 1 ? "" : "s",
                 *node->name || !node->outputs.count ? node->name : node->outputs.items[0],
                 *node->source ? ", from " : "", node->source);
    }
    return unknown;
}

const char *tn_find_private_layout(tn_arena *arena, const tn_network *network) {
    survey s = survey_network(arena, network);
    for (int i = 0; i < s.usages.count; i++) {
        const char *domain = s.usages.items[i]->first->domain;
        if (!s.usages.items[i]->known &&
            (!strcmp(domain, "com.microsoft.nchwc") || !strcmp(domain, "com.ms.internal.nhwc")))
            return domain;
    }
    return NULL;
}

void tn_count_operators(tn_text *text, const tn_network *network) {
    survey s = survey_network(text->arena, network);
    for (int i = 0; i < s.usages.count; i++)
        tn_print(text, "  %6d  %s\n", s.usages.items[i]->count, s.usages.items[i]->name);
}
