#include "debug/walk.h"

#include <limits.h>

#include "base/text.h"
#include "debug/nodes.h"
#include "debug/observe.h"

// What is to be done at one node.
typedef struct errand {
    tn_names reads;
    bool computes;
    bool exact; // its floats lead to an index, and so keep their types
} errand;

typedef struct pass {
    const tn_walker *walker;
    tn_walk_scope *scope;
    tn_held *const *inputs;
    int input_count;
    tn_held **outputs; // NULL for the main graph
    errand *errands;
    tn_table last_readers; // from each name that is needed to an int
} pass;

const tn_named_value *tn_look_up(const tn_walk_scope *scope, const char *name) {
    for (; scope && *name; scope = scope->outer) {
        const tn_named_value *found = tn_name_get(&scope->names, name);
        if (found) return found;
    }
    return NULL;
}

static tn_held *value_of(const tn_walk_scope *scope, const char *name) {
    const tn_named_value *found = tn_look_up(scope, name);
    return found ? found->value : NULL;
}

static const char *key_of(const pass *p, const char *name) {
    return *p->scope->prefix ? tn_format(&p->scope->arena, "%s%s", p->scope->prefix, name) : name;
}

static bool is_wanted(const pass *p, const char *name) {
    const tn_walker *w = p->walker;
    return *name && (!w->wants || w->wants(w->user, key_of(p, name), name));
}

// ---- Planning, from the last node to the first ----

static void need(pass *p, const char *name, int reader) {
    if (!tn_name_get(&p->last_readers, name))
        tn_name_set(&p->last_readers, name, TN_COPY(&p->scope->arena, int, &reader, 1));
}

static bool is_needed(const pass *p, const char *name) {
    return *name && (tn_name_get(&p->last_readers, name) || is_wanted(p, name));
}

static bool must_compute(const pass *p, const tn_onnx_node *node) {
    const tn_walker *w = p->walker;
    for (int i = 0; i < node->outputs.count; i++) {
        const char *name = node->outputs.items[i];
        if (is_needed(p, name) && (w->computes_all || w->adopts_only_random ||
                                   !tn_was_observed(w->observed, p->scope, name)))
            return true;
    }
    return (tn_has_subgraphs(node) || tn_find_function(w->network, node)) &&
           (!w->wants_inside || w->wants_inside(w->user, key_of(p, tn_node_label(node)), node));
}

static bool casts_to_index(const tn_onnx_node *node) {
    int64_t type = tn_node_is(node, "Cast") ? tn_node_integer(node, "to", 0) : 0;
    return type == TN_INT64 || type == TN_INT32;
}

static void plan(pass *p) {
    tn_arena *arena = &p->scope->arena;
    const tn_onnx_graph *graph = p->scope->graph;
    tn_table indices = p->last_readers = (tn_table){.arena = arena};
    p->errands = TN_NEW(arena, errand, graph->nodes.count);
    for (int i = 0; p->outputs && i < graph->outputs.count; i++)
        need(p, graph->outputs.items[i].name, INT_MAX);
    for (int n = graph->nodes.count - 1; n >= 0; n--) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        errand *e = &p->errands[n];
        e->reads = tn_names_read(arena, node);
        e->computes = must_compute(p, node);
        e->exact = casts_to_index(node) || tn_name_get(&indices, tn_name_at(&node->outputs, 0));
        e->exact &= !tn_node_is(node, "MatMul Gemm Conv Einsum Attention Shape Size");
        for (int i = 0; i < e->reads.count; i++) {
            if (e->computes) need(p, e->reads.items[i], n);
            if (e->exact) tn_name_set(&indices, e->reads.items[i], node);
        }
    }
}

// ---- Walking ----

// Visits a tensor, and keeps it for its readers. It takes over the reference to `stop.value`.
static tn_named_value *define(pass *p, tn_stop stop) {
    const int *last = tn_name_get(&p->last_readers, stop.name);
    stop.scope = p->scope;
    stop.key = key_of(p, stop.name);
    tn_named_value *named = TN_NEW(&p->scope->arena, tn_named_value, 1);
    *named = (tn_named_value){stop.key, stop.value, last ? *last : -1, false};
    if (is_wanted(p, stop.name)) p->walker->visit(p->walker->user, &stop);
    tn_name_set(&p->scope->names, stop.name, named);
    if (last) return named;
    tn_drop(named->value);
    named->value = NULL;
    return named;
}

// So that a walk does not leave all the weights in memory a second time.
static void evict(void *argument) {
    const tn_bytes *bytes = argument;
    tn_evict_mapped(bytes->data, bytes->size);
}

static void define_inputs(pass *p) {
    const tn_walker *w = p->walker;
    const tn_onnx_graph *graph = p->scope->graph;
    for (int i = 0; i < graph->inputs.count && i < p->input_count; i++)
        if (p->inputs[i])
            define(p, (tn_stop){.name = graph->inputs.items[i].name,
                                .value = tn_retain(p->inputs[i]),
                                .observed = !p->scope->owner});
    for (int i = 0; i < graph->initializers.count; i++) {
        const tn_onnx_tensor *tensor = &graph->initializers.items[i];
        if (!is_needed(p, tensor->name)) continue;
        tn_tensor view = tn_view_of(tensor);
        tn_held *value = tn_hold_view(w->holder, &view);
        value->fixed = true;
        if (tensor->mapped)
            tn_defer(
                &value->arena, evict,
                TN_COPY(&value->arena, tn_bytes, (&(tn_bytes){view.data, tn_bytes_of(&view)}), 1));
        define(p, (tn_stop){.name = tensor->name, .value = value, .observed = true})
            ->is_initializer = true;
        if (tensor->mapped) tn_evict_mapped(view.data, tn_bytes_of(&view));
    }
}

static void walk_graph(pass *p);

static void call_function(pass *p, const tn_onnx_node *node, const tn_onnx_function *function,
                          tn_held **outputs) {
    tn_arena *arena = &p->scope->arena;
    tn_onnx_graph body = tn_instantiate(arena, function, node);
    if (node->outputs.count > body.outputs.count)
        tn_raise(TN_INVALID_MODEL, "the function %s gives %d outputs, but is called with %d",
                 function->name, body.outputs.count, node->outputs.count);
    body.outputs.count = node->outputs.count;
    tn_held **inputs = TN_NEW(arena, tn_held *, node->inputs.count);
    for (int i = 0; i < node->inputs.count; i++)
        inputs[i] = value_of(p->scope, node->inputs.items[i]);
    const char *label = tn_node_label(node);
    tn_walk_scope inner = {.parent = p->scope,
                           .owner = node,
                           .graph = &body,
                           .opsets = &function->opsets,
                           .prefix = tn_format(arena, "%s%s/", p->scope->prefix, label),
                           .place = tn_format(arena, "%s%s/", p->scope->place, label),
                           .depth = p->scope->depth,
                           .iterations = p->scope->iterations};
    walk_graph(&(pass){.walker = p->walker,
                       .scope = &inner,
                       .inputs = inputs,
                       .input_count = node->inputs.count,
                       .outputs = outputs});
}

static const tn_evaluation *compute(pass *p, const tn_onnx_node *node, const errand *e,
                                    tn_held **outputs) {
    const tn_walker *w = p->walker;
    tn_arena *arena = &p->scope->arena;
    tn_held **values = TN_NEW(arena, tn_held *, e->reads.count);
    for (int i = 0; i < e->reads.count; i++) values[i] = value_of(p->scope, e->reads.items[i]);
    tn_evaluation evaluation = {w->holder,
                                w->network,
                                p->scope->opsets,
                                node,
                                e->reads,
                                values,
                                e->exact ? TN_UNDEFINED : w->wide,
                                w->threads};
    const tn_onnx_function *function = tn_find_function(w->network, node);
    if (function)
        call_function(p, node, function, outputs);
    else if (tn_node_is(node, "Identity") && e->reads.count == 1 && node->outputs.count == 1)
        outputs[0] = tn_retain(values[0]);
    else if (!tn_walk_region(w, p->scope, node, outputs))
        tn_evaluate_node(&evaluation, outputs);
    return TN_COPY(arena, tn_evaluation, &evaluation, 1);
}

static void walk_node(pass *p, int n) {
    const tn_walker *w = p->walker;
    const tn_onnx_node *node = &p->scope->graph->nodes.items[n];
    const errand *e = &p->errands[n];
    tn_held **computed = TN_NEW(&p->scope->arena, tn_held *, node->outputs.count);
    const tn_evaluation *evaluation = e->computes ? compute(p, node, e, computed) : NULL;
    for (int i = 0; i < node->outputs.count; i++) {
        const char *name = node->outputs.items[i];
        bool adopts = !w->adopts_only_random || (computed[i] && computed[i]->random);
        tn_held *seen = adopts && is_needed(p, name)
                            ? tn_observed_value(w->observed, w->holder, p->scope, name)
                            : NULL;
        tn_stop stop = {.node = node,
                        .position = i,
                        .name = name,
                        .value = seen ? seen : tn_retain(computed[i]),
                        .observed = seen != NULL,
                        .computed = computed[i],
                        .evaluation = evaluation};
        if (stop.value && *name)
            define(p, stop);
        else
            tn_drop(stop.value);
        tn_drop(computed[i]);
    }
    for (int i = 0; i < e->reads.count; i++) {
        tn_named_value *named = tn_name_get(&p->scope->names, e->reads.items[i]);
        if (!named || named->last_reader != n) continue;
        tn_drop(named->value);
        named->value = NULL;
    }
}

static void walk_nodes(void *argument) {
    pass *p = argument;
    const tn_onnx_graph *graph = p->scope->graph;
    p->scope->names.arena = &p->scope->arena;
    plan(p);
    define_inputs(p);
    for (int n = 0; n < graph->nodes.count; n++) walk_node(p, n);
    for (int i = 0; p->outputs && i < graph->outputs.count; i++)
        p->outputs[i] = tn_retain(value_of(p->scope, graph->outputs.items[i].name));
}

static void walk_graph(pass *p) {
    tn_walk_scope *scope = p->scope;
    tn_status status = tn_protect(walk_nodes, p);
    for (size_t i = 0; i < scope->names.capacity; i++)
        if (scope->names.entries[i].key)
            tn_drop(((tn_named_value *)scope->names.entries[i].value)->value);
    tn_arena_release(&scope->arena);
    if (status != TN_OK && status != TN_CANCELLED && scope->owner)
        tn_error_note("inside node %s (%s)", tn_node_label(scope->owner), scope->owner->type);
    tn_check(status);
}

void tn_walk_subgraph(const tn_walker *walker, tn_walk_scope *scope, const tn_onnx_node *owner,
                      const tn_onnx_graph *graph, int64_t iteration, tn_held *const *inputs,
                      tn_held **outputs) {
    tn_arena *arena = &scope->arena;
    const char *label = tn_node_label(owner);
    const char *subscript = iteration < 0 ? "" : tn_format(arena, "[%lld]", (long long)iteration);
    tn_walk_scope inner = {.outer = scope,
                           .parent = scope,
                           .owner = owner,
                           .graph = graph,
                           .opsets = scope->opsets,
                           .prefix = tn_format(arena, "%s%s%s/", scope->prefix, label, subscript),
                           .place = tn_format(arena, "%s%s/", scope->place, label),
                           .depth = scope->depth + (iteration >= 0),
                           .iterations = TN_NEW(arena, int64_t, scope->depth + 1)};
    for (int i = 0; i < scope->depth; i++) inner.iterations[i] = scope->iterations[i];
    inner.iterations[scope->depth] = iteration;
    walk_graph(&(pass){.walker = walker,
                       .scope = &inner,
                       .inputs = inputs,
                       .input_count = graph->inputs.count,
                       .outputs = outputs});
}

void tn_walk(const tn_walker *walker, tn_held *const *inputs) {
    const tn_onnx_graph *graph = &walker->network->graph;
    tn_walk_scope scope = {
        .graph = graph, .opsets = &walker->network->opsets, .prefix = "", .place = ""};
    walk_graph(&(pass){
        .walker = walker, .scope = &scope, .inputs = inputs, .input_count = graph->inputs.count});
}

static void release_scope(void *scope) {
    tn_arena_release(&((tn_walk_scope *)scope)->arena);
}

tn_names tn_names_needed(tn_arena *arena, const tn_walker *walker) {
    const tn_onnx_graph *graph = &walker->network->graph;
    tn_walk_scope *scope = TN_NEW(arena, tn_walk_scope, 1);
    *scope = (tn_walk_scope){.graph = graph, .prefix = "", .place = ""};
    tn_defer(arena, release_scope, scope);
    pass p = {.walker = walker, .scope = scope};
    plan(&p);
    tn_names names = {0};
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_names *outputs = &graph->nodes.items[n].outputs;
        for (int i = 0; i < outputs->count; i++)
            if (is_needed(&p, outputs->items[i])) TN_PUSH(arena, names, outputs->items[i]);
    }
    return names;
}
