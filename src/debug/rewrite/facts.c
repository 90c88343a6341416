// Types and shapes for the editor, from lowering the network with no device.
#include <string.h>

#include "debug/rewrite/editor.h"
#include "runtime/engine.h"

tn_facts tn_facts_of(const tn_editor *e, const char *name) {
    const tn_facts *facts = tn_name_get(&e->facts, name);
    const tn_onnx_tensor *tensor = facts ? NULL : tn_name_get(&e->constants, name);
    return facts    ? *facts
           : tensor ? (tn_facts){tensor->type, tensor->rank, tensor->shape, 0, true, false}
                    : (tn_facts){.rank = -1};
}

tn_port tn_port_for(tn_arena *arena, const char *name, tn_type type, int rank,
                    const int64_t *shape) {
    int count = rank > 0 ? rank : 0;
    const char **axes = TN_NEW(arena, const char *, count);
    for (int k = 0; k < count; k++) axes[k] = "";
    return (tn_port){.size = sizeof(tn_port),
                     .name = name,
                     .type = type,
                     .rank = rank,
                     .shape = TN_COPY(arena, int64_t, shape, count),
                     .axis_names = axes};
}

// A loop's body may have been lowered more than once.
static void learn(tn_editor *e, const char *name, const tn_value *value, bool sizes_are_free) {
    const tn_facts *before = tn_name_get(&e->facts, name);
    int64_t *shape = TN_NEW(e->arena, int64_t, value->shape.rank);
    tn_facts facts = {value->type, value->shape.rank, shape, 0, false, false};
    tn_hash form = {0};
    for (int k = 0; k < facts.rank; k++) {
        if (!tn_known(value->shape.at[k], &shape[k]) ||
            (before && before->rank == facts.rank && before->shape[k] != shape[k]))
            shape[k] = -1;
        form = tn_hash_integer(form, (int64_t)value->shape.at[k]->hash);
    }
    facts.all_true = sizes_are_free && value->constant && value->type == TN_BOOL && value->low == 1;
    facts.form = form.low | 1;
    if (before && before->rank != facts.rank) facts.rank = -1;
    tn_name_set(&e->facts, name, TN_COPY(e->arena, tn_facts, &facts, 1));
}

static void learn_port(tn_editor *e, const tn_port *port, bool sure) {
    tn_facts facts = {port->type, port->rank, port->shape, 0, sure, false};
    if (port->kind == TN_TENSOR && port->type && !tn_name_get(&e->facts, port->name))
        tn_name_set(&e->facts, port->name, TN_COPY(e->arena, tn_facts, &facts, 1));
}

// A body need not declare the values that its loop carries, and they keep at least their types.
static void learn_carried(tn_editor *e, const tn_onnx_node *node) {
    const tn_onnx_graph *body = tn_node_is(node, "Loop") ? tn_node_graph(node, "body") : NULL;
    for (int i = 2; body && i < body->inputs.count; i++) {
        tn_type type = tn_facts_of(e, tn_name_at(&node->inputs, i)).type;
        learn_port(e, &(tn_port){.name = body->inputs.items[i].name, .type = type, .rank = -1},
                   false);
    }
}

// For a branch that the lowering left out.
static void learn_type(tn_editor *e, const tn_onnx_node *node) {
    tn_port port = {.name = tn_name_at(&node->outputs, 0), .rank = -1};
    if (tn_node_is(node, "Shape Size NonZero ArgMax ArgMin")) port.type = TN_INT64;
    if (tn_node_is(node, "Cast")) port.type = (tn_type)tn_node_integer(node, "to", 0);
    if (tn_node_is(node, "Add Sub Mul Div Mod Neg Abs Sign Min Max Clip Range Gather Slice Concat "
                         "Squeeze Unsqueeze Reshape Transpose Expand Identity"))
        port.type = tn_facts_of(e, tn_name_at(&node->inputs, 0)).type;
    learn_port(e, &port, false);
}

static void learn_ports(tn_editor *e, tn_onnx_graph *graph) {
    for (int i = 0; i < graph->inputs.count; i++)
        learn_port(e, &graph->inputs.items[i], graph == &e->network->graph);
    for (int n = 0; n < graph->nodes.count; n++) learn_carried(e, &graph->nodes.items[n]);
    // Exporters get the sizes of outputs wrong.
    for (int i = 0; i < graph->outputs.count; i++) {
        tn_port port = graph->outputs.items[i];
        int64_t *shape = TN_NEW(e->arena, int64_t, port.rank > 0 ? port.rank : 0);
        for (int k = 0; k < port.rank; k++) shape[k] = -1;
        port.shape = shape;
        learn_port(e, &port, false);
    }
    for (int n = 0; n < graph->nodes.count; n++) learn_type(e, &graph->nodes.items[n]);
}

static bool is_in_function(const tn_editor *e, const tn_origin *origin) {
    for (origin = origin->parent; origin && e->network->functions.count; origin = origin->parent)
        if (!tn_node_is(&(tn_onnx_node){.type = origin->type, .domain = ""},
                        "If Loop Scan SequenceMap"))
            return true;
    return false;
}

// Whether the lowering took a likely size for the only one.
static bool assumed_sizes(const tn_ir *ir) {
    for (int i = 0; i < ir->symbols.count && !ir->symbols.items[i]->definer; i++)
        if (ir->symbols.items[i]->low == ir->symbols.items[i]->high) return true;
    for (int i = 0; i < ir->guards.count; i++) {
        tn_expr *guard = ir->guards.items[i];
        if (guard->op == TN_EQUAL &&
            (tn_known(guard->args[0], NULL) || tn_known(guard->args[1], NULL)))
            return true;
    }
    return false;
}

// Whether it took dimensions to be equal that the model does not give one name.
static bool tied_sizes(const tn_editor *e, const tn_variant *variant) {
    tn_table names = {.arena = e->arena};
    for (int i = 0; i < e->network->graph.inputs.count; i++) {
        const tn_port *port = &e->network->graph.inputs.items[i];
        for (int k = 0; k < port->rank; k++) {
            tn_dim dim = variant->inputs[i].value->shape.at[k];
            if (port->shape[k] >= 0) continue;
            const char *name = tn_pointer_get(&names, dim);
            if (dim->op != TN_SYMBOL ||
                (name && (!*name || strcmp(name, port->axis_names[k]) != 0)))
                return true;
            tn_pointer_set(&names, dim, port->axis_names[k]);
        }
    }
    return false;
}

// Where sizes vary, the lowering may have followed just the likely branch of an If.
static void find_sure(tn_editor *e, bool sizes_vary) {
    const tn_onnx_graph *graph = &e->network->graph;
    tn_table doubtful = {.arena = e->arena};
    for (int n = 0; n < graph->nodes.count; n++) {
        const tn_onnx_node *node = &graph->nodes.items[n];
        bool doubt = sizes_vary && (tn_has_subgraphs(node) || tn_find_function(e->network, node));
        for (int i = 0; i < node->inputs.count; i++)
            doubt |= tn_name_get(&doubtful, node->inputs.items[i]) != NULL;
        for (int i = 0; i < node->outputs.count; i++) {
            tn_facts *facts = tn_name_get(&e->facts, node->outputs.items[i]);
            if (doubt && *node->outputs.items[i]) tn_name_set(&doubtful, node->outputs.items[i], e);
            if (facts) facts->sure = !doubt;
        }
    }
}

typedef struct lowering {
    tn_editor *e;
    tn_engine engine;
} lowering;

static void lower(tn_arena *arena, void *argument) {
    lowering *l = argument;
    tn_request request = {.inputs = tn_named_shapes(arena, &l->engine, NULL, 0),
                          .lowers_only = true};
    if (!request.inputs || !tn_takes_only_tensors(&l->engine)) return;
    request.real = !tn_open_port(&l->engine, request.inputs);
    const tn_variant *variant = tn_compile_variant(&l->engine, &request);
    if (!variant || !tn_engine_input_count(&l->engine)) return;
    const tn_ir *ir = variant->inputs->value->ir;
    bool sizes_are_free = !tied_sizes(l->e, variant);
    for (int i = 0; i < ir->names.count; i++) {
        const tn_named *named = &ir->names.items[i];
        if (!named->value->sequence && !is_in_function(l->e, named->origin))
            learn(l->e, named->name, named->value, sizes_are_free);
    }
    if (!assumed_sizes(ir)) find_sure(l->e, !request.real);
}

void tn_find_facts(tn_editor *e) {
    tn_index_network(e);
    e->facts = (tn_table){.arena = e->arena};
    lowering l = {e, {.network = e->network, .fitted.network = e->network}};
    tn_status status = tn_with_arena(lower, &l);
    tn_free_variants(l.engine.variants);
    if (status == TN_OUT_OF_MEMORY) tn_reraise(status);
    tn_visit_graphs(e, &e->network->graph, learn_ports);
}
