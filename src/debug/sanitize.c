// Writing a simpler network that computes the same.
#include <stdlib.h>
#include <string.h>

#include "debug/tensorrt/tensorrt.h"
#include "runtime/engine.h"
#include "tenon/debug.h"

typedef struct sanitizing {
    tn_network *original;
    const tn_sanitize_options *given;
    tn_sanitize_options options;
    tn_network **result;
    char **report;
} sanitizing;

// ---- Fixing shapes ----

// A dimension takes the size that another of its name was given.
static void fix_shapes(tn_editor *e, const tn_sanitize_options *options) {
    tn_onnx_graph *graph = &e->network->graph;
    if (tn_shape_set_end(options->shapes, options->shape_count, 0) < options->shape_count)
        tn_raise(TN_INVALID_ARGUMENT, "an input can be fixed at only one shape");
    tn_engine engine = {.network = e->network};
    const tn_input_shape *shapes =
        tn_named_shapes(e->arena, &engine, options->shapes, options->shape_count);
    if (!shapes)
        tn_raise(TN_INVALID_ARGUMENT,
                 "the model does not give every input's rank, so fix them all");
    for (int i = 0; i < graph->inputs.count; i++) {
        tn_port *port = &graph->inputs.items[i];
        if (port->kind != TN_TENSOR) continue;
        tn_port fixed = tn_port_for(e->arena, port->name, port->type, shapes[i].tensors->rank,
                                    shapes[i].tensors->shape);
        if (port->rank == fixed.rank) fixed.axis_names = port->axis_names;
        *port = fixed;
    }
}

// The outputs take the sizes that the lowering finds for them.
static void settle_outputs(tn_editor *e) {
    for (int i = 0; i < e->network->graph.outputs.count; i++) {
        tn_port *port = &e->network->graph.outputs.items[i];
        tn_facts facts = tn_facts_of(e, port->name);
        if (port->kind != TN_TENSOR || facts.rank < 0 || !facts.sure) continue;
        tn_port settled = tn_port_for(e->arena, port->name, facts.type, facts.rank, facts.shape);
        if (port->rank == settled.rank) settled.axis_names = port->axis_names;
        *port = settled;
    }
}

// ---- Extracting ----

static const tn_port *find_port(const tn_port *ports, int count, const char *name) {
    for (int i = 0; i < count; i++)
        if (!strcmp(ports[i].name, name)) return &ports[i];
    return NULL;
}

static bool main_graph_defines(const tn_onnx_graph *graph, const char *name) {
    for (int i = 0; i < graph->initializers.count; i++)
        if (!strcmp(graph->initializers.items[i].name, name)) return true;
    for (int n = 0; n < graph->nodes.count; n++)
        for (int i = 0; i < graph->nodes.items[n].outputs.count; i++)
            if (!strcmp(graph->nodes.items[n].outputs.items[i], name)) return true;
    return false;
}

static tn_port cut_port(tn_editor *e, const tn_onnx_graph *graph, const char *name) {
    if (!name || !*name) tn_raise(TN_INVALID_ARGUMENT, "a tensor to cut at has no name");
    const tn_port *port = find_port(graph->inputs.items, graph->inputs.count, name);
    if (!port) port = find_port(graph->outputs.items, graph->outputs.count, name);
    if (port) return *port;
    if (!main_graph_defines(graph, name))
        tn_raise(TN_INVALID_ARGUMENT, "the model's main graph has no tensor '%s'", name);
    tn_facts facts = tn_facts_of(e, name);
    if (facts.rank < 0)
        tn_raise(TN_UNSUPPORTED,
                 "the type and rank of '%s' are not known without a run, so it cannot be a port\n"
                 "  fix the inputs' shapes, or cut at another tensor",
                 name);
    return tn_port_for(e->arena, tn_format(e->arena, "%s", name), facts.type, facts.rank,
                       facts.shape);
}

// Whatever defined the name now defines one that nothing reads.
static void orphan(tn_editor *e, const char *name) {
    tn_onnx_graph *graph = &e->network->graph;
    for (int i = 0; i < graph->initializers.count; i++)
        if (!strcmp(graph->initializers.items[i].name, name))
            graph->initializers.items[i].name = tn_fresh_name(e, name);
    for (int n = 0; n < graph->nodes.count; n++)
        for (int i = 0; i < graph->nodes.items[n].outputs.count; i++)
            if (!strcmp(graph->nodes.items[n].outputs.items[i], name))
                graph->nodes.items[n].outputs.items[i] = tn_fresh_name(e, name);
}

static void extract(tn_editor *e, const tn_sanitize_options *options) {
    tn_onnx_graph *graph = &e->network->graph, cut = {0};
    tn_find_facts(e);
    for (int i = 0; i < options->output_count; i++) {
        tn_port port = cut_port(e, graph, options->outputs[i]);
        if (tn_map_of_part(graph, port.name))
            tn_raise(TN_INVALID_ARGUMENT, "'%s' is half of a map, so it cannot be an output",
                     port.name);
        if (!find_port(cut.outputs.items, cut.outputs.count, port.name))
            TN_PUSH(e->arena, cut.outputs, port);
    }
    for (int i = 0; i < options->input_count; i++) {
        tn_port port = cut_port(e, graph, options->inputs[i]);
        if (find_port(graph->inputs.items, graph->inputs.count, port.name)) continue;
        orphan(e, port.name);
        TN_PUSH(e->arena, graph->inputs, port);
    }
    if (cut.outputs.count) graph->outputs = cut.outputs;
}

static void drop_unread_inputs(tn_editor *e) {
    tn_onnx_graph *graph = &e->network->graph, whole = *graph;
    whole.inputs.count = 0;
    tn_onnx_attribute body = {.count = 1, .graph = &whole};
    tn_names read = tn_names_read(e->arena, &(tn_onnx_node){.attributes = {&body, 1, 1}});
    int kept = 0;
    for (int i = 0; i < graph->inputs.count; i++)
        for (int r = 0; r < read.count; r++)
            if (!strcmp(read.items[r], graph->inputs.items[i].name))
                graph->inputs.items[kept++] = graph->inputs.items[i];
    graph->inputs.count = kept;
}

// ---- TensorRT ----

static bool rewrite_for_tensorrt(tn_editor *e, tn_onnx_node *node) {
    return tn_rewrite_embedding_bag(e, node) || tn_rewrite_sequence(e, node) ||
           tn_rewrite_sign(e, node) || tn_rewrite_scatter(e, node);
}

static void suit_tensorrt(tn_editor *e, tn_text *report) {
    tn_names done = {0};
    e->state = &done;
    for (bool changed = true; changed;) {
        changed = tn_apply_rule(e, rewrite_for_tensorrt);
        tn_simplify(e);
    }
    for (int i = 0; i < done.count; i++) {
        int count = 0, earlier = 0;
        for (int j = 0; j < done.count && !earlier; j++) {
            bool same = !strcmp(done.items[i], done.items[j]);
            count += same;
            earlier += same && j < i;
        }
        if (!earlier)
            tn_print(report, "rewrote %s, %d time%s\n", done.items[i], count,
                     count == 1 ? "" : "s");
    }
    tn_text left = {.arena = report->arena};
    int count = tn_list_refusals(e, &left);
    if (count)
        tn_print(report, "TensorRT 11.1's table still refuses %d node%s:\n%s", count,
                 count == 1 ? "" : "s", left.bytes);
    else
        tn_print(report, "nothing is left that TensorRT 11.1's table refuses\n");
}

// ---- The whole ----

static void sanitize(tn_arena *arena, void *argument) {
    sanitizing *s = argument;
    const tn_sanitize_options *options = &s->options;
    tn_read_sized(&s->options, sizeof s->options, s->given, "tn_sanitize_options");
    if ((options->shape_count && !options->shapes) || (options->input_count && !options->inputs) ||
        (options->output_count && !options->outputs) || options->shape_count < 0)
        tn_raise(TN_INVALID_ARGUMENT, "a list in the options is NULL or has a negative length");
    tn_editor *e = tn_start_editing(arena, s->original);
    tn_text rewrites = {.arena = arena};
    bool extracts = options->input_count > 0 || options->output_count > 0;
    tn_inline_functions(e);
    if (options->shape_count) fix_shapes(e, options);
    if (extracts) extract(e, options);
    tn_simplify(e);
    if (options->for_tensorrt) suit_tensorrt(e, &rewrites);
    if (extracts) drop_unread_inputs(e);
    if (options->shape_count) settle_outputs(e);
    tn_drop_unused_imports(e->network);
    tn_network_freeze(e->network);
    if (s->report) {
        *s->report = strdup(tn_format(
            arena, "%d nodes became %d\n%s", tn_count_nodes(s->original, &s->original->graph),
            tn_count_nodes(e->network, &e->network->graph), tn_text_string(&rewrites)));
        if (!*s->report) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    }
    *s->result = tn_network_retain(e->network);
}

tn_status tn_network_sanitize(tn_network *network, const tn_sanitize_options *options,
                              tn_network **sanitized, char **report) {
    if (!network || !sanitized) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    *sanitized = NULL;
    if (report) *report = NULL;
    sanitizing s = {.original = network, .given = options, .result = sanitized, .report = report};
    return tn_with_arena(sanitize, &s);
}
