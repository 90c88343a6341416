// Checks names and sorts nodes, in time linear in the network's size. One table maps each name to
// its innermost definition, which points to the one that it shadows. A read becomes an edge in the
// graph that defines the name, to whichever of that graph's nodes is being visited, so a node also
// follows everything that its subgraphs read. What operators make of their inputs is the lowering's
// business.
#include <string.h>

#include "base/text.h"
#include "onnx/network.h"

enum { NO_NODE = -1 };

typedef struct scope {
    tn_onnx_graph *graph;
    int visiting;         // a node's index; the node count once at the outputs
    TN_VECTOR(int) reads; // producers, grouped by the node that reads them
    int *first_read;      // where each node's group starts
    tn_names defined;
} scope;

typedef struct definition {
    scope *scope;
    int producer; // NO_NODE for an input or an initializer
    struct definition *shadowed;
} definition;

typedef struct function_facts {
    TN_VECTOR(int) callees;
    bool active;
    int height; // the longest chain of calls from here, itself included; 0 until known
    // Its own; once the height is known, with those of what it calls.
    double nodes, edges, name_bytes;
} function_facts;

typedef struct validation {
    tn_network *network;
    tn_arena *arena;
    tn_table definitions;
    tn_table attribute_owners;        // an attribute's name to the last node that had one
    function_facts *functions;        // and last, the main graph
    const tn_onnx_function *function; // being visited, or NULL
    bool outer_names_unknown;
    int depth;
} validation;

static const char *node_label(const validation *check, const tn_onnx_node *node) {
    const char *label = *node->name ? tn_format(check->arena, "%s node %s", node->type, node->name)
                        : node->outputs.count ? tn_format(check->arena, "the %s node that makes %s",
                                                          node->type, node->outputs.items[0])
                                              : tn_format(check->arena, "a %s node", node->type);
    return node->source && *node->source
               ? tn_format(check->arena, "%s, from %s", label, node->source)
               : label;
}

// Raises with the message as it stands, and where in the network it arose.
static _Noreturn void fail(const validation *check, const scope *in, int node, tn_status status) {
    if (node != NO_NODE && node < in->graph->nodes.count)
        tn_error_note("at %s", node_label(check, &in->graph->nodes.items[node]));
    if (check->depth > 1) tn_error_note("in subgraph %s", in->graph->name);
    if (check->function) tn_error_note("in function %s", check->function->name);
    tn_reraise(status);
}

static function_facts *present_facts(const validation *check) {
    const tn_network *network = check->network;
    return &check->functions[check->function ? check->function - network->functions.items
                                             : network->functions.count];
}

static void define(validation *check, scope *in, const char *name, int producer) {
    if (!*name)
        fail(check, in, NO_NODE, tn_error(TN_INVALID_MODEL, "an input or initializer has no name"));
    present_facts(check)->name_bytes += (double)strlen(name);
    definition made = {in, producer, tn_name_get(&check->definitions, name)};
    if (made.shadowed && made.shadowed->scope == in)
        fail(check, in, producer, tn_error(TN_INVALID_MODEL, "the name %s is defined twice", name));
    tn_name_set(&check->definitions, name, TN_COPY(check->arena, definition, &made, 1));
    TN_PUSH(check->arena, in->defined, name);
}

static void define_all(validation *check, scope *in) {
    const tn_onnx_graph *graph = in->graph;
    for (int i = 0; i < graph->inputs.count; i++)
        define(check, in, graph->inputs.items[i].name, NO_NODE);
    for (int i = 0; i < graph->initializers.count; i++)
        define(check, in, graph->initializers.items[i].name, NO_NODE);
    for (int i = 0; i < graph->nodes.count; i++) {
        const tn_names *outputs = &graph->nodes.items[i].outputs;
        for (int j = 0; j < outputs->count; j++)
            if (*outputs->items[j]) define(check, in, outputs->items[j], i);
    }
}

// A subgraph may read an outer name and only then shadow it, so a definition that has been passed
// wins over one still to come.
static void resolve(validation *check, const scope *in, const char *name) {
    present_facts(check)->name_bytes += (double)strlen(name);
    const definition *innermost = tn_name_get(&check->definitions, name), *found = innermost;
    while (found && found->producer >= found->scope->visiting) found = found->shadowed;
    if (!found) found = innermost;
    if (found && found->producer != NO_NODE)
        TN_PUSH(check->arena, found->scope->reads, found->producer);
    if (found || check->outer_names_unknown) return;
    bool output = in->visiting == in->graph->nodes.count;
    fail(check, in, in->visiting,
         tn_error(TN_INVALID_MODEL, "%s %s is not an input, an initializer or any node's output",
                  output ? "the graph's output" : "the value", *name ? name : "\"\""));
}

static void visit_graph(validation *check, tn_onnx_graph *graph);

static void visit_subgraphs(validation *check, const tn_onnx_attributes *attributes) {
    for (int i = 0; i < attributes->count; i++) {
        const tn_onnx_attribute *attribute = &attributes->items[i];
        for (int j = 0; attribute->graph && j < attribute->count; j++)
            visit_graph(check, (tn_onnx_graph *)&attribute->graph[j]);
    }
}

static void check_attributes(validation *check, const scope *in, const tn_onnx_node *node) {
    const void *visit = &in->first_read[in->visiting]; // unique, even if a graph is met twice
    for (int i = 0; i < node->attributes.count; i++) {
        const tn_onnx_attribute *attribute = &node->attributes.items[i];
        if (tn_name_get(&check->attribute_owners, attribute->name) == visit)
            fail(check, in, in->visiting,
                 tn_error(TN_INVALID_MODEL, "attribute %s is given twice", attribute->name));
        tn_name_set(&check->attribute_owners, attribute->name, visit);
        if (!check->function && attribute->reference && *attribute->reference)
            fail(check, in, in->visiting,
                 tn_error(TN_INVALID_MODEL,
                          "attribute %s refers to a function's attribute, outside any function",
                          attribute->name));
    }
}

static void visit_node(validation *check, const scope *in, const tn_onnx_node *node) {
    if (!*node->type)
        fail(check, in, in->visiting, tn_error(TN_INVALID_MODEL, "a node names no operator"));
    for (int i = 0; i < node->inputs.count; i++)
        if (*node->inputs.items[i]) resolve(check, in, node->inputs.items[i]);
    check_attributes(check, in, node);
    visit_subgraphs(check, &node->attributes);

    const tn_onnx_function *first = check->network->functions.items;
    const tn_onnx_function *callee = tn_find_function(check->network, node);
    function_facts *facts = present_facts(check);
    facts->nodes++;
    facts->edges += node->inputs.count + node->outputs.count;
    if (callee) TN_PUSH(check->arena, facts->callees, (int)(callee - first));
}

// Depth first, with a stack of its own, since a chain may be as long as the graph. A graph that is
// already in order is not written to, so it may be shared with a frozen network.
static void sort_nodes(validation *check, const scope *in) {
    enum { UNSEEN, OPEN, PLACED };
    int count = in->graph->nodes.count, placed = 0;
    char *states = TN_NEW(check->arena, char, count);
    int *next_read = TN_COPY(check->arena, int, in->first_read, count);
    int *stack = TN_NEW(check->arena, int, count), *order = TN_NEW(check->arena, int, count);
    bool moved = false;
    for (int root = 0; root < count; root++) {
        int height = 0;
        if (states[root] == UNSEEN) stack[height++] = root;
        while (height) {
            int node = stack[height - 1];
            states[node] = OPEN;
            if (next_read[node] == in->first_read[node + 1]) {
                states[node] = PLACED;
                moved |= node != placed;
                order[placed++] = node;
                height--;
                continue;
            }
            int producer = in->reads.items[next_read[node]++];
            if (states[producer] == OPEN)
                fail(check, in, producer,
                     tn_error(TN_INVALID_MODEL,
                              "the graph has a cycle: a node depends on its own output"));
            if (states[producer] == UNSEEN) stack[height++] = producer;
        }
    }
    if (!moved) return;
    tn_onnx_node *nodes = in->graph->nodes.items;
    const tn_onnx_node *old = TN_COPY(check->arena, tn_onnx_node, nodes, count);
    for (int i = 0; i < count; i++) nodes[i] = old[order[i]];
}

static void visit_graph(validation *check, tn_onnx_graph *graph) {
    if (check->depth++ > TN_MAX_NESTING)
        tn_raise(TN_UNSUPPORTED, "subgraphs nest more than %d deep", TN_MAX_NESTING);
    scope *in = TN_NEW(check->arena, scope, 1);
    in->graph = graph;
    in->first_read = TN_NEW(check->arena, int, graph->nodes.count + 1);
    define_all(check, in);
    for (; in->visiting < graph->nodes.count; in->visiting++) {
        visit_node(check, in, &graph->nodes.items[in->visiting]);
        in->first_read[in->visiting + 1] = in->reads.count;
    }
    for (int i = 0; i < graph->outputs.count; i++) resolve(check, in, graph->outputs.items[i].name);
    sort_nodes(check, in);
    for (int i = 0; i < in->defined.count; i++) {
        const definition *ending = tn_name_get(&check->definitions, in->defined.items[i]);
        tn_name_set(&check->definitions, in->defined.items[i], ending->shadowed);
    }
    check->depth--;
}

static void expand_calls(const validation *check, function_facts *facts) {
    for (int i = 0; i < facts->callees.count; i++) {
        const function_facts *callee = &check->functions[facts->callees.items[i]];
        facts->nodes += callee->nodes;
        facts->edges += callee->edges;
        facts->name_bytes += callee->name_bytes;
    }
}

static int call_height(validation *check, int index, int depth) {
    function_facts *facts = &check->functions[index];
    const char *name = check->network->functions.items[index].name;
    if (facts->active)
        tn_raise(TN_INVALID_MODEL, "function %s calls itself, which ONNX does not allow", name);
    if (depth + (facts->height ? facts->height : 1) > TN_MAX_NESTING)
        tn_raise(TN_UNSUPPORTED, "functions call one another more than %d deep, through %s",
                 TN_MAX_NESTING, name);
    if (facts->height) return facts->height;
    facts->active = true;
    int tallest = 0;
    for (int i = 0; i < facts->callees.count; i++) {
        int height = call_height(check, facts->callees.items[i], depth + 1);
        if (height > tallest) tallest = height;
    }
    facts->active = false;
    expand_calls(check, facts);
    return facts->height = tallest + 1;
}

static void validate(tn_arena *arena, void *argument) {
    tn_network *network = argument;
    validation check = {.network = network,
                        .arena = arena,
                        .definitions.arena = arena,
                        .attribute_owners.arena = arena,
                        .functions = TN_NEW(arena, function_facts, network->functions.count + 1)};
    tn_index_functions(network);
    visit_graph(&check, &network->graph);
    for (int i = 0; i < network->functions.count; i++) {
        tn_onnx_function *function = &network->functions.items[i];
        check.function = function;
        visit_graph(&check, &function->body);
        // A default graph reads the names around wherever it is used.
        check.outer_names_unknown = true;
        visit_subgraphs(&check, &function->defaults);
        check.outer_names_unknown = false;
    }
    for (int i = 0; i < network->functions.count; i++) call_height(&check, i, 0);
    function_facts *whole = &check.functions[network->functions.count];
    expand_calls(&check, whole);
    const char *when = whole->callees.count ? ", once its functions are expanded" : "";
    if (whole->nodes > TN_MAX_NODES)
        tn_raise(TN_UNSUPPORTED, "the model has more than %d nodes%s", TN_MAX_NODES, when);
    if (whole->name_bytes > TN_MAX_NAME_BYTES)
        tn_raise(TN_UNSUPPORTED, "the names of the model's values take more than %d GiB%s",
                 TN_MAX_NAME_BYTES >> 30, when);
    network->edge_count = (int64_t)whole->edges;
}

void tn_network_validate(tn_network *network) {
    if (!network->frozen) tn_check(tn_with_arena(validate, network));
}

void tn_network_freeze(tn_network *network) {
    if (network->frozen) return;
    tn_network_validate(network);
    network->frozen = true;
}
