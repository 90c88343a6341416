// Shrinking what lies inside a node: first by lifting it out, and where the failure needs the node
// around it, in place.
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "debug/reduce/reducer.h"

enum { MOST_ITERATIONS_TRIED = 200 };

static tn_node_list spliced(tn_reducer *r, int place, const tn_onnx_graph *graph) {
    tn_node_list nodes = {0};
    for (int n = 0; n < r->nodes.count; n++) {
        if (n != place) TN_PUSH(r->arena, nodes, r->nodes.items[n]);
        for (int i = 0; n == place && i < graph->nodes.count; i++)
            TN_PUSH(r->arena, nodes, graph->nodes.items[i]);
    }
    return nodes;
}

// With `arguments` as the graph's inputs. Its samples stay only if it fails.
static bool try_graph(tn_reducer *r, int place, const tn_onnx_graph *graph,
                      tn_held *const *arguments) {
    tn_samples *before = r->samples;
    tn_push_samples(r);
    for (int i = 0; arguments && i < graph->inputs.count; i++)
        if (arguments[i]) tn_keep_sample(r, graph->inputs.items[i].name, arguments[i], false);
    tn_node_list nodes = spliced(r, place, graph);
    if (nodes.count && tn_sample_nodes(r, nodes, NULL, NULL) == TN_OK && tn_try_nodes(r, nodes))
        return true;
    r->samples = before;
    return false;
}

// ---- Loops ----

typedef struct iteration {
    int64_t number;
    tn_held **arguments;
    tn_table reached; // the names within it that had a value
} iteration;

typedef struct survey {
    tn_reducer *r;
    tn_arena *arena;
    tn_holder *holder;
    int place;
    const tn_onnx_graph *body;
    TN_VECTOR(iteration) iterations;
    bool entered;
} survey;

static void note_stop(void *user, const tn_stop *stop) {
    survey *s = user;
    const tn_walk_scope *top = stop->scope;
    if (!top->owner) return;
    while (top->parent->owner) top = top->parent;
    if (top->iterations[0] == s->iterations.count)
        TN_PUSH(s->arena, s->iterations,
                (iteration){top->iterations[0],
                            TN_NEW(s->arena, tn_held *, s->body->inputs.count),
                            {.arena = s->arena}});
    iteration *current = &s->iterations.items[s->iterations.count - 1];
    tn_name_set(&current->reached, stop->name, s);
    for (int i = 0; stop->scope == top && i < s->body->inputs.count; i++) {
        if (stop->node || strcmp(s->body->inputs.items[i].name, stop->name) != 0) continue;
        const tn_held *value = stop->value;
        tn_held *copy = current->arguments[i] =
            tn_new_held(s->holder, value->declared, value->count, value->is_sequence);
        for (int item = 0; item < value->count; item++)
            copy->tensors[item] = tn_copy_tensor(&copy->arena, &value->tensors[item], copy->type);
    }
}

// The iteration that reaches most of the body comes first.
static int by_reach(const void *first, const void *second) {
    const iteration *a = first, *b = second;
    if (a->reached.count != b->reached.count) return a->reached.count > b->reached.count ? -1 : 1;
    return a->number < b->number ? -1 : 1;
}

// The iteration in which a comparison found the wrong node, or -1.
static int64_t suspect(const survey *s) {
    const char *label = tn_node_label(&s->r->nodes.items[s->place]), *place = s->r->place;
    size_t length = strlen(label);
    return !strncmp(place, label, length) && place[length] == '['
               ? strtoll(place + length + 1, NULL, 10)
               : -1;
}

// A Loop that never ran gets the arguments that its first iteration would have had.
static void add_first_iteration(survey *s, const tn_onnx_node *node) {
    if (!tn_node_is(node, "Loop") || s->body->inputs.count < 2) return;
    tn_held **arguments = TN_NEW(s->arena, tn_held *, s->body->inputs.count);
    arguments[0] =
        tn_hold_view(s->holder, &(tn_tensor){TN_INT64, .data = TN_NEW(s->arena, int64_t, 1)});
    arguments[1] = tn_hold_view(s->holder, &(tn_tensor){TN_BOOL, .data = "\1"});
    for (int i = 2; i < s->body->inputs.count; i++) {
        const char *name = tn_name_at(&node->inputs, i);
        const tn_onnx_tensor *weight = tn_name_get(&s->r->editor->constants, name);
        tn_tensor view = weight ? tn_view_of(weight) : (tn_tensor){0};
        arguments[i] =
            weight ? tn_hold_view(s->holder, &view) : tn_hold_sample(s->r, s->holder, name);
    }
    TN_PUSH(s->arena, s->iterations, (iteration){.arguments = arguments});
}

static void enter_loop(tn_arena *arena, void *argument) {
    survey *s = argument;
    tn_reducer *r = s->r;
    tn_onnx_node *node = &r->nodes.items[s->place];
    s->arena = arena;
    s->holder = tn_new_holder(arena);
    if (tn_sample_nodes(r, (tn_node_list){node, 1, 1}, note_stop, s) != TN_OK) return;
    if (!s->iterations.count) add_first_iteration(s, node);
    iteration *all = s->iterations.items;
    int count = s->iterations.count;
    int64_t first = suspect(s);
    s->entered =
        first >= 0 && first < count && try_graph(r, s->place, s->body, all[first].arguments);
    if (count) qsort(all, count, sizeof *all, by_reach);
    int tries = count < MOST_ITERATIONS_TRIED ? count : MOST_ITERATIONS_TRIED;
    for (int64_t i = 0; i < tries && !s->entered; i++)
        s->entered =
            try_graph(r, s->place, s->body, all[i ? i * (count - 1) / (tries - 1) : 0].arguments);
}

// ---- Entering ----

static bool enter_function(tn_reducer *r, int place) {
    tn_editor *e = r->editor;
    tn_onnx_graph body = {0};
    e->graph = &body;
    e->node = &r->nodes.items[place];
    return tn_inline_call(e, &r->nodes.items[place]) && try_graph(r, place, &body, NULL);
}

// The branch that was taken comes first.
static bool enter_branch(tn_reducer *r, int place) {
    const tn_onnx_node *node = &r->nodes.items[place];
    const tn_onnx_graph *branches[] = {tn_node_graph(node, "else_branch"),
                                       tn_node_graph(node, "then_branch")};
    tn_held *condition = tn_hold_sample(r, tn_new_holder(r->arena), tn_name_at(&node->inputs, 0));
    bool taken = !condition || (condition->count == 1 && tn_count_of(condition->tensors) &&
                                tn_real_at(condition->tensors, 0) != 0);
    for (int i = 0; i < 2; i++)
        if (branches[taken ^ i] && !branches[taken ^ i]->inputs.count &&
            try_graph(r, place, branches[taken ^ i], NULL))
            return true;
    return false;
}

bool tn_enter_region(tn_reducer *r) {
    for (int n = 0; n < r->nodes.count; n++) {
        const tn_onnx_node *node = &r->nodes.items[n];
        survey s = {.r = r, .place = n, .body = tn_node_graph(node, "body")};
        if (s.body && tn_node_is(node, "Loop Scan SequenceMap"))
            tn_check(tn_with_arena(enter_loop, &s));
        if (s.entered || (tn_node_is(node, "If") ? enter_branch(r, n) : enter_function(r, n)))
            return true;
    }
    return false;
}

// ---- In place ----

// The graph that holds the node with that first output, and the node's place in it.
static tn_onnx_graph *find_node(tn_onnx_graph *graph, const char *name, int *place) {
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        *place = n;
        if (!strcmp(tn_name_at(&node->outputs, 0), name)) return graph;
        for (int a = 0; a < node->attributes.count; a++) {
            const tn_onnx_attribute *attribute = &node->attributes.items[a];
            for (int g = 0; attribute->graph && g < attribute->count; g++) {
                tn_onnx_graph *found =
                    find_node((tn_onnx_graph *)&attribute->graph[g], name, place);
                if (found) return found;
            }
        }
    }
    return NULL;
}

static bool try_without(tn_reducer *r, int owner, const char *name) {
    tn_onnx_graph whole = {.nodes = {&r->nodes.items[owner], 1, 1}};
    whole = tn_copy_graph(r->arena, &whole);
    int place;
    tn_onnx_graph *graph = find_node(&whole, name, &place);
    if (!graph || graph == &whole) return false;
    tn_names *outputs = &graph->nodes.items[place].outputs;
    tn_holder *holder = tn_new_holder(r->arena);
    for (int i = 0; i < outputs->count; i++) {
        if (!*outputs->items[i]) continue;
        const tn_held *value = tn_hold_sample(r, holder, outputs->items[i]);
        if (!value || value->is_sequence || value->count != 1) return false;
        TN_PUSH(r->arena, graph->initializers,
                tn_constant_from(r->arena, outputs->items[i], value->tensors, value->type));
    }
    for (graph->nodes.count--; place < graph->nodes.count; place++)
        graph->nodes.items[place] = graph->nodes.items[place + 1];
    tn_drop_dead_nodes(r->editor, graph);
    return try_graph(r, owner, &whole, NULL);
}

static void list_names(tn_editor *e, tn_onnx_graph *graph) {
    for (int n = 0; n < graph->nodes.count; n++)
        TN_PUSH(e->arena, *(tn_names *)e->state, tn_name_at(&graph->nodes.items[n].outputs, 0));
}

bool tn_hollow_regions(tn_reducer *r) {
    bool shrunk = false;
    for (int n = 0; n < r->nodes.count; n++) {
        tn_names names = {0};
        r->editor->state = &names;
        tn_visit_graphs(r->editor, &(tn_onnx_graph){.nodes = {&r->nodes.items[n], 1, 1}},
                        list_names);
        r->editor->state = NULL;
        while (names.count--)
            shrunk |= *names.items[names.count] && try_without(r, n, names.items[names.count]);
    }
    return shrunk;
}
