// Walks a network's graphs, keeping the names in scope, and hands each node to its lowering. Calls
// to the model's own functions are inlined here.
#include <string.h>

#include "ops/datum.h"

enum { WORK_OF_A_NODE = 200 }; // beside that on its expressions

static void lower_nodes(tn_ir *ir, tn_scope *scope, const tn_onnx_graph *graph);

tn_value *tn_tensor_constant(tn_ir *ir, const tn_onnx_tensor *tensor) {
    tn_value *value =
        tn_new_constant(ir, tensor->type, tensor->rank, tensor->shape, tensor->data, true);
    if (value->data == tensor->data) value->mapped = tensor->mapped;
    return value;
}

static void define(tn_scope *scope, const char *name, tn_datum datum) {
    if (!*name) return;
    if (datum.value && !*datum.value->name) datum.value->name = name;
    tn_name_set(&scope->names, name, TN_COPY(scope->names.arena, tn_datum, &datum, 1));
}

static const tn_datum *look_up(const tn_scope *scope, const char *name) {
    for (; scope && *name; scope = scope->outer) {
        const tn_datum *datum = tn_name_get(&scope->names, name);
        if (datum) return datum;
    }
    return NULL;
}

static tn_datum *lower_graph(tn_ir *ir, tn_scope *scope, const tn_onnx_graph *graph) {
    if (scope->depth > TN_MAX_NESTING)
        tn_refuse(ir, "subgraphs and functions nest more than %d deep", TN_MAX_NESTING);
    tn_spend(ir, WORK_OF_A_NODE);
    for (int i = 0; i < graph->initializers.count; i++) {
        const tn_onnx_tensor *tensor = &graph->initializers.items[i];
        define(scope, tensor->name, (tn_datum){.value = tn_tensor_constant(ir, tensor)});
    }
    lower_nodes(ir, scope, graph);
    tn_datum *outputs = TN_NEW(ir->arena, tn_datum, graph->outputs.count);
    for (int i = 0; i < graph->outputs.count; i++) {
        const tn_datum *datum = look_up(scope, graph->outputs.items[i].name);
        if (datum) outputs[i] = *datum;
    }
    return outputs;
}

tn_datum *tn_lower_subgraph(tn_lowering *op, const tn_onnx_graph *graph, const tn_datum *inputs) {
    tn_scope scope = *op->scope;
    scope.outer = op->scope;
    scope.names = (tn_table){.arena = op->ir->arena};
    scope.depth++;
    for (int i = 0; i < graph->inputs.count; i++)
        define(&scope, graph->inputs.items[i].name, inputs[i]);
    return lower_graph(op->ir, &scope, graph);
}

static void inline_function(tn_lowering *op, const tn_onnx_function *function) {
    tn_arena *arena = op->ir->arena;
    const tn_onnx_graph *body = &function->body;
    if (op->input_count > body->inputs.count || op->output_count > body->outputs.count)
        fail(op,
             "the function %s takes %d inputs and gives %d outputs, but is called with %d and %d",
             function->name, body->inputs.count, body->outputs.count, op->input_count,
             op->output_count);
    tn_scope scope = {.network = op->scope->network,
                      .opsets = &function->opsets,
                      .names.arena = arena,
                      .depth = op->scope->depth + 1};
    for (int i = 0; i < op->node->attributes.count; i++)
        TN_PUSH(arena, scope.arguments, op->node->attributes.items[i]);
    for (int i = 0; i < function->defaults.count; i++)
        TN_PUSH(arena, scope.arguments, function->defaults.items[i]);
    for (int i = 0; i < op->input_count; i++)
        if (op->inputs[i]) define(&scope, body->inputs.items[i].name, *op->inputs[i]);
    op->outputs = lower_graph(op->ir, &scope, body);
}

// The node with each reference replaced by the caller's attribute, or dropped if there is none.
static const tn_onnx_node *resolve_references(const tn_scope *scope, const tn_onnx_node *node) {
    if (!scope->depth) return node;
    tn_arena *arena = scope->names.arena;
    tn_onnx_node *resolved = TN_COPY(arena, tn_onnx_node, node, 1);
    resolved->attributes = (tn_onnx_attributes){0};
    for (int i = 0; i < node->attributes.count; i++) {
        tn_onnx_attribute own = node->attributes.items[i];
        if (!*own.reference) TN_PUSH(arena, resolved->attributes, own);
        for (int j = 0; *own.reference && j < scope->arguments.count; j++) {
            tn_onnx_attribute given = scope->arguments.items[j];
            if (strcmp(given.name, own.reference) != 0) continue;
            given.name = own.name;
            TN_PUSH(arena, resolved->attributes, given);
            break;
        }
    }
    return resolved;
}

static void lower_node(tn_ir *ir, tn_scope *scope, const tn_onnx_node *node) {
    tn_lowering op = {.ir = ir,
                      .node = resolve_references(scope, node),
                      .opset = tn_opset_version(scope->opsets, node->domain),
                      .scope = scope,
                      .input_count = node->inputs.count,
                      .output_count = node->outputs.count,
                      .inputs = TN_NEW(ir->arena, const tn_datum *, node->inputs.count),
                      .outputs = TN_NEW(ir->arena, tn_datum, node->outputs.count)};
    if (!op.opset) op.opset = tn_opset_version(&scope->network->opsets, node->domain);
    for (int i = 0; i < op.input_count; i++) op.inputs[i] = look_up(scope, node->inputs.items[i]);

    const tn_onnx_function *function = tn_find_function(scope->network, node);
    op.row = function ? NULL : tn_find_operator(node);
    if (function)
        inline_function(&op, function);
    else if (op.row)
        op.row->lower(&op);
    else
        fail(&op, "the operator %s is unknown", node->type);
    for (int i = 0; i < op.output_count; i++) {
        define(scope, node->outputs.items[i], op.outputs[i]);
        if (op.outputs[i].value)
            TN_PUSH(ir->arena, ir->names,
                    (tn_named){ir->origin, node->outputs.items[i], op.outputs[i].value});
    }
}

static void lower_nodes(tn_ir *ir, tn_scope *scope, const tn_onnx_graph *graph) {
    const tn_origin *parent = ir->origin;
    for (int i = 0; i < graph->nodes.count; i++) {
        const tn_onnx_node *node = &graph->nodes.items[i];
        tn_spend(ir, WORK_OF_A_NODE + node->inputs.count + node->outputs.count);
        const char *name =
            *node->name || !node->outputs.count ? node->name : node->outputs.items[0];
        ir->origin = tn_new_origin(ir, name, node->type, node->source);
        lower_node(ir, scope, node);
        ir->origin = parent;
    }
}

void tn_lower_network(tn_ir *ir, const tn_network *network, const tn_datum *inputs,
                      tn_datum *outputs) {
    const tn_onnx_graph *graph = &network->graph;
    int64_t edges = network->edge_count + graph->inputs.count + graph->initializers.count +
                    graph->outputs.count;
    ir->work_left = TN_MAX_WORK + TN_MAX_WORK_PER_EDGE * edges;
    tn_scope scope = {.network = network, .opsets = &network->opsets, .names.arena = ir->arena};
    for (int i = 0; i < graph->inputs.count; i++)
        define(&scope, graph->inputs.items[i].name, inputs[i]);
    const tn_datum *made = lower_graph(ir, &scope, graph);
    for (int i = 0; i < graph->outputs.count; i++) outputs[i] = tn_as_output(ir, &made[i]);
}
