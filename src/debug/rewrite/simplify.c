// The rewrites that suit any consumer: inlining, folding, and removing what is not needed.
#include <string.h>

#include "base/text.h"
#include "debug/evaluate.h"
#include "debug/rewrite/editor.h"

enum { MOST_GROWTH = 1 << 16 }; // bytes by which folding a node may enlarge the file

// ---- Functions ----

static void import_opsets(tn_editor *e, const tn_onnx_opsets *opsets) {
    for (int i = 0; i < opsets->count; i++)
        if (!tn_opset_version(&e->network->opsets, opsets->items[i].domain))
            TN_PUSH(e->arena, e->network->opsets, opsets->items[i]);
    e->opset = tn_opset_version(&e->network->opsets, "");
}

bool tn_inline_call(tn_editor *e, tn_onnx_node *node) {
    const tn_onnx_function *function = tn_find_function(e->network, node);
    if (!function) return false;
    if (e->graph->nodes.count > TN_MAX_NODES)
        tn_raise(TN_UNSUPPORTED, "the model expands to more than %d nodes", TN_MAX_NODES);
    tn_onnx_graph body = tn_instantiate(e->arena, function, node);
    if (node->inputs.count > body.inputs.count || node->outputs.count > body.outputs.count)
        tn_raise(TN_INVALID_MODEL, "node %s gives the function %s too many inputs or outputs",
                 tn_node_label(node), function->name);
    tn_table arguments = {.arena = e->arena};
    for (int i = 0; i < body.inputs.count; i++)
        tn_name_set(&arguments, body.inputs.items[i].name, tn_name_at(&node->inputs, i));
    body.inputs.count = 0;
    tn_rename_graph(e, &body, tn_format(e->arena, "%s/", tn_node_label(node)), &arguments);
    for (int n = 0; n < body.nodes.count; n++)
        if (!*body.nodes.items[n].source) body.nodes.items[n].source = node->source;
    tn_emit_graph(e, &body);
    for (int i = 0; i < node->outputs.count; i++)
        tn_emit_as(e, node->outputs.items[i], body.outputs.items[i].name);
    import_opsets(e, &function->opsets);
    return true;
}

void tn_inline_functions(tn_editor *e) {
    while (e->network->functions.count && tn_apply_rule(e, tn_inline_call)) continue;
}

static void mark_imports(const tn_network *network, const tn_onnx_graph *graph, tn_table *domains,
                         bool *called) {
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        tn_name_set(domains, node->domain, node);
        const tn_onnx_function *function = tn_find_function(network, node);
        if (function && !called[function - network->functions.items]) {
            called[function - network->functions.items] = true;
            mark_imports(network, &function->body, domains, called);
        }
        for (int a = 0; a < node->attributes.count; a++)
            for (int g = 0; node->attributes.items[a].graph && g < node->attributes.items[a].count;
                 g++)
                mark_imports(network, &node->attributes.items[a].graph[g], domains, called);
    }
}

void tn_drop_unused_imports(tn_network *network) {
    tn_arena *arena = &network->arena;
    tn_table domains = {.arena = arena};
    bool *called = TN_NEW(arena, bool, network->functions.count);
    mark_imports(network, &network->graph, &domains, called);
    tn_network kept = {0};
    for (int i = 0; i < network->functions.count; i++)
        if (called[i]) TN_PUSH(arena, kept.functions, network->functions.items[i]);
    for (int i = 0; i < network->opsets.count; i++) {
        tn_onnx_opset opset = network->opsets.items[i];
        if (!*opset.domain || tn_name_get(&domains, opset.domain))
            TN_PUSH(arena, kept.opsets, opset);
    }
    network->functions = kept.functions;
    network->opsets = kept.opsets;
    tn_index_functions(network);
}

// ---- Folding ----

static bool is_output(const tn_onnx_graph *graph, const char *name) {
    for (int i = 0; i < graph->outputs.count; i++)
        if (!strcmp(graph->outputs.items[i].name, name)) return true;
    return false;
}

typedef struct folding {
    tn_editor *e;
    const tn_onnx_node *node;
    bool folded;
} folding;

static void evaluate_constants(tn_arena *arena, void *argument) {
    folding *f = argument;
    tn_editor *e = f->e;
    const tn_onnx_node *node = f->node;
    tn_evaluation evaluation = {.holder = tn_new_holder(arena),
                                .network = e->network,
                                .opsets = &e->network->opsets,
                                .node = node,
                                .names = tn_names_read(arena, node)};
    tn_held **inputs = TN_NEW(arena, tn_held *, evaluation.names.count);
    tn_held **outputs = TN_NEW(arena, tn_held *, node->outputs.count);
    size_t allowed = MOST_GROWTH, bytes = 0;
    for (int i = 0; i < evaluation.names.count; i++) {
        tn_tensor view = tn_view_of(tn_name_get(&e->constants, evaluation.names.items[i]));
        inputs[i] = tn_hold_view(evaluation.holder, &view);
        allowed += 2 * tn_bytes_of(&view);
    }
    evaluation.values = inputs;
    tn_evaluate_node(&evaluation, outputs);
    for (int i = 0; i < node->outputs.count; i++) {
        if (outputs[i] && (outputs[i]->is_sequence || outputs[i]->count != 1)) return;
        bytes += outputs[i] ? tn_bytes_of(outputs[i]->tensors) : 0;
    }
    f->folded = bytes <= allowed || tn_node_is(node, "Constant");
    for (int i = 0; f->folded && i < node->outputs.count; i++)
        if (outputs[i])
            tn_emit_constant_as(
                e, node->outputs.items[i],
                tn_constant_from(e->arena, "", outputs[i]->tensors, outputs[i]->type));
}

// Quantising nodes tell their consumer which kernels to use, even on weights.
static bool may_fold(const tn_editor *e, const tn_onnx_node *node) {
    for (int i = 0; i < node->inputs.count; i++)
        if (*node->inputs.items[i] && !tn_name_get(&e->constants, node->inputs.items[i]))
            return false;
    return !*node->domain && !tn_has_subgraphs(node) && !tn_node_is_random(node) &&
           !tn_node_is(node, "Identity Optional QuantizeLinear DequantizeLinear");
}

// Shape or Size, or one dimension of a Shape, where the facts tell it.
static bool fold_shape(tn_editor *e, const tn_onnx_node *node) {
    int64_t position = 0;
    bool picks =
        tn_node_is(node, "Gather") && tn_known_integer(e, tn_name_at(&node->inputs, 1), &position);
    const tn_onnx_node *shape = picks ? tn_name_get(&e->producers, node->inputs.items[0]) : node;
    if (!shape || !tn_node_is(shape, picks ? "Shape" : "Shape Size")) return false;
    tn_facts facts = tn_facts_of(e, tn_name_at(&shape->inputs, 0));
    if (facts.rank < 0 || !facts.sure) return false;
    int64_t ends[] = {tn_node_integer(shape, "start", 0),
                      tn_node_integer(shape, "end", facts.rank)};
    for (int i = 0; i < 2; i++) {
        if (ends[i] < 0) ends[i] += facts.rank;
        ends[i] = ends[i] < 0 ? 0 : ends[i] > facts.rank ? facts.rank : ends[i];
    }
    int64_t length = ends[1] > ends[0] ? ends[1] - ends[0] : 0;
    if (position < 0) position += length;
    if (picks && (position < 0 || position >= length)) return false;
    const int64_t *sizes = facts.shape + ends[0] + position;
    int64_t count = tn_element_count(picks ? 1 : (int)length, sizes);
    if (count < 0) return false;
    tn_tensor tensor = {.type = TN_INT64, .rank = 1, .shape = &length, .data = (void *)sizes};
    if (tn_node_is(node, "Size")) tensor = (tn_tensor){.type = TN_INT64, .data = &count};
    if (picks) {
        const tn_onnx_tensor *index = tn_name_get(&e->constants, node->inputs.items[1]);
        tensor.rank = index->rank;
        tensor.shape = index->shape;
    }
    tn_emit_constant_as(e, node->outputs.items[0],
                        tn_constant_from(e->arena, "", &tensor, TN_INT64));
    return true;
}

// Sizes that are the same expression are equal, whatever they are.
static bool fold_equality(tn_editor *e, const tn_onnx_node *node) {
    tn_facts facts = tn_facts_of(e, node->outputs.items[0]);
    if (!tn_node_is(node, "Equal") || !facts.sure || !facts.all_true) return false;
    tn_tensor truths = tn_new_tensor(e->arena, TN_BOOL, facts.rank, facts.shape);
    memset(truths.data, 1, tn_bytes_of(&truths));
    tn_emit_constant_as(e, node->outputs.items[0],
                        tn_constant_from(e->arena, "", &truths, TN_BOOL));
    return true;
}

static bool take_branch(tn_editor *e, const tn_onnx_node *node) {
    int64_t taken;
    if (!tn_known_integer(e, tn_name_at(&node->inputs, 0), &taken)) return false;
    const tn_onnx_graph *branch = tn_node_graph(node, taken ? "then_branch" : "else_branch");
    if (!branch || branch->inputs.count || branch->outputs.count != node->outputs.count)
        return false;
    tn_emit_graph(e, branch);
    for (int i = 0; i < node->outputs.count; i++)
        tn_emit_as(e, node->outputs.items[i], branch->outputs.items[i].name);
    return true;
}

// A Cast that changes nothing goes, and a CastLike needs only the type of its second input.
static bool simplify_cast(tn_editor *e, const tn_onnx_node *node) {
    const char *x = tn_name_at(&node->inputs, 0);
    bool like = tn_node_is(node, "CastLike");
    tn_type type = like ? tn_facts_of(e, tn_name_at(&node->inputs, 1)).type
                        : (tn_type)tn_node_integer(node, "to", 0);
    bool same = type == tn_facts_of(e, x).type;
    if (!type || (!same && (!like || node->attributes.count))) return false;
    tn_emit_as(e, node->outputs.items[0], same ? x : tn_emit_cast(e, x, type));
    return true;
}

static bool fold(tn_editor *e, tn_onnx_node *node) {
    const char *first = tn_name_at(&node->outputs, 0);
    if (tn_node_is(node, "If")) return take_branch(e, node);
    const tn_onnx_tensor *value = tn_name_get(&e->constants, first);
    if (value && tn_node_is(node, "Constant")) {
        tn_emit_constant_as(e, first, *value);
        return true;
    }
    if (tn_node_is(node, "Identity") && !is_output(e->graph, first)) {
        value = tn_name_get(&e->constants, tn_name_at(&node->inputs, 0));
        if (value) tn_name_set(&e->constants, first, value);
    }
    if (*first && (fold_shape(e, node) || fold_equality(e, node) ||
                   (tn_node_is(node, "Cast CastLike") && simplify_cast(e, node))))
        return true;
    // A node that cannot be evaluated stays, and fails if it is ever run.
    folding f = {e, node, false};
    tn_status status = may_fold(e, node) ? tn_with_arena(evaluate_constants, &f) : TN_OK;
    if (f.folded) tn_check(status);
    return f.folded;
}

// ---- Copies ----

static const char *resolved(const tn_table *aliases, const char *name) {
    for (const char *next; (next = tn_name_get(aliases, name));) name = next;
    return name;
}

// A graph's output keeps its name, so the node that makes the value takes that name instead.
static void drop_copies(tn_editor *e, tn_onnx_graph *graph) {
    tn_table *aliases = e->state, made_here = {.arena = e->arena};
    int kept = 0;
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        if (tn_node_is(node, "Identity") && node->inputs.count == 1 && node->outputs.count == 1) {
            const char *from = resolved(aliases, node->inputs.items[0]),
                       *to = node->outputs.items[0];
            bool inner = *to && !is_output(graph, to);
            bool moves = !inner && *to && tn_name_get(&made_here, from) && !is_output(graph, from);
            if (inner || moves) tn_name_set(aliases, inner ? to : from, inner ? from : to);
            if (inner || moves) continue;
        }
        for (int i = 0; i < node->outputs.count; i++)
            tn_name_set(&made_here, node->outputs.items[i], graph);
        graph->nodes.items[kept++] = *node;
    }
    graph->nodes.count = kept;
}

static void apply_aliases(tn_editor *e, tn_onnx_graph *graph) {
    for (int n = 0; n < graph->nodes.count; n++) {
        tn_onnx_node *node = &graph->nodes.items[n];
        for (int i = 0; i < node->inputs.count; i++)
            node->inputs.items[i] = resolved(e->state, node->inputs.items[i]);
        for (int i = 0; i < node->outputs.count; i++)
            node->outputs.items[i] = resolved(e->state, node->outputs.items[i]);
    }
    for (int i = 0; i < graph->outputs.count; i++)
        graph->outputs.items[i].name = resolved(e->state, graph->outputs.items[i].name);
}

// ---- What nothing needs ----

void tn_drop_dead_nodes(tn_editor *e, tn_onnx_graph *graph) {
    tn_table needed = {.arena = e->arena};
    for (int i = 0; i < graph->outputs.count; i++)
        tn_name_set(&needed, graph->outputs.items[i].name, graph);
    int first = graph->nodes.count, kept = 0;
    for (int n = graph->nodes.count - 1; n >= 0; n--) {
        tn_onnx_node node = graph->nodes.items[n];
        bool live = false;
        for (int i = 0; i < node.outputs.count; i++)
            live |= tn_name_get(&needed, node.outputs.items[i]) != NULL;
        if (!live) continue;
        tn_names reads = tn_names_read(e->arena, &node);
        for (int i = 0; i < reads.count; i++) tn_name_set(&needed, reads.items[i], graph);
        graph->nodes.items[--first] = node;
    }
    graph->nodes.count -= first;
    for (int n = 0; n < graph->nodes.count; n++)
        graph->nodes.items[n] = graph->nodes.items[first + n];
    for (int i = 0; i < graph->initializers.count; i++)
        if (tn_name_get(&needed, graph->initializers.items[i].name))
            graph->initializers.items[kept++] = graph->initializers.items[i];
    graph->initializers.count = kept;
}

void tn_simplify(tn_editor *e) {
    tn_onnx_graph *graph = &e->network->graph;
    void *state = e->state;
    do {
        tn_table aliases = {.arena = e->arena};
        e->state = &aliases;
        tn_visit_graphs(e, graph, drop_copies);
        tn_visit_graphs(e, graph, apply_aliases);
        e->state = state;
        tn_visit_graphs(e, graph, tn_drop_dead_nodes);
        tn_find_facts(e);
    } while (tn_apply_rule(e, fold));
}
