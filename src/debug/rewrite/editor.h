// Changing a copy of a network. Every name in it is made unique, in subgraphs too, so one table
// serves for all its graphs, and nodes can move from one graph to another.
#pragma once

#include "debug/held.h"
#include "debug/nodes.h"

// What the lowering, or else a declaration, says of a tensor.
typedef struct tn_facts {
    tn_type type;
    int rank;             // -1 if it is not known
    const int64_t *shape; // -1 where a dimension varies
    uint64_t form;        // equal for tensors whose shapes are the same expressions; 0 if unknown
    bool sure;            // the shape holds for all inputs, and not just for the likely ones
    bool all_true;        // a comparison of sizes that always holds, if it is sure
} tn_facts;

typedef struct tn_editor {
    tn_network *network;
    tn_arena *arena; // the network's
    int opset;
    tn_table names;     // every name that was ever used
    tn_table producers; // from a name to its node, as the last pass began
    tn_table constants; // from a name to its tn_onnx_tensor
    tn_table facts;

    // During a pass.
    tn_onnx_graph *graph;
    const tn_onnx_node *node; // that is being rewritten
    void *state;
} tn_editor;

// Starts on a copy of a frozen network. Releasing `owner` drops the editor's reference to it.
tn_editor *tn_start_editing(tn_arena *owner, tn_network *original);

// `base`, or if that is taken, a name like it.
const char *tn_fresh_name(tn_editor *e, const char *base);

// Gives each name that a graph defines a fresh one, after `prefix`, and replaces the names that it
// takes from outside by their entries in `outer`, if they have any.
void tn_rename_graph(tn_editor *e, tn_onnx_graph *graph, const char *prefix, const tn_table *outer);

// Calls `visit` for a graph and for each within it, inner ones first.
typedef void tn_graph_visitor(tn_editor *e, tn_onnx_graph *graph);
void tn_visit_graphs(tn_editor *e, tn_onnx_graph *graph, tn_graph_visitor *visit);

// Fills `producers` and `constants`.
void tn_index_network(tn_editor *e);

// A pass meets each node in order. A rule returns false to keep the node, or true once it has put
// others in its place. Returns whether any rule did.
typedef bool tn_rule(tn_editor *e, tn_onnx_node *node);
bool tn_apply_rule(tn_editor *e, tn_rule *rule);

// ---- Inside a rule ----

// Adds a node of ONNX's own with one output, and returns that. Inputs that are NULL are left out.
const char *tn_emit_node(tn_editor *e, const char *type, int count, const char *const *inputs);
#define EMIT(e, type, ...)                                                                         \
    tn_emit_node(e, type, sizeof((const char *[]){__VA_ARGS__}) / sizeof(const char *),            \
                 (const char *[]){__VA_ARGS__})

// Gives the node that was added last an attribute, and returns its output.
const char *tn_with_integer(tn_editor *e, const char *output, const char *name, int64_t value);
const char *tn_with_string(tn_editor *e, const char *output, const char *name, const char *value);

// An operator whose axis was an attribute before opset `input_since`, and is an input from then on.
const char *tn_emit_on_axis(tn_editor *e, const char *type, const char *x, int64_t axis,
                            int input_since);
const char *tn_emit_unsqueeze(tn_editor *e, const char *x, int64_t axis);
const char *tn_emit_cast(tn_editor *e, const char *x, tn_type type);
const char *tn_emit_slice(tn_editor *e, const char *x, int64_t axis, int64_t start, int64_t end);

// Constants: a scalar, and an int64 list of one.
const char *tn_emit_scalar(tn_editor *e, tn_type type, double value);
const char *tn_emit_size(tn_editor *e, int64_t value);

// Defines `name` as another name for `value`.
void tn_emit_as(tn_editor *e, const char *name, const char *value);

// Defines `name` as a constant. A graph's output gets it through a node, as some runtimes need.
void tn_emit_constant_as(tn_editor *e, const char *name, tn_onnx_tensor tensor);

// A copy of a tensor, cast to `type`.
tn_onnx_tensor tn_constant_from(tn_arena *arena, const char *name, const tn_tensor *tensor,
                                tn_type type);

// Adds a graph's nodes and initializers.
void tn_emit_graph(tn_editor *e, const tn_onnx_graph *graph);

// ---- Asking ----

// The value of a constant with one integer in it.
bool tn_known_integer(const tn_editor *e, const char *name, int64_t *value);

// ---- facts.c ----

// Indexes the network, and fills `facts` for as much of the network as can be lowered without
// running it.
void tn_find_facts(tn_editor *e);
tn_facts tn_facts_of(const tn_editor *e, const char *name);

// A port for a tensor of that type and shape. Dimensions of -1 get no names.
tn_port tn_port_for(tn_arena *arena, const char *name, tn_type type, int rank,
                    const int64_t *shape);

// ---- simplify.c ----

// A rule: puts a function's body in the place of its call.
tn_rule tn_inline_call;
void tn_inline_functions(tn_editor *e);

// Drops the nodes and initializers that none of this graph's outputs need.
tn_graph_visitor tn_drop_dead_nodes;

// Folds constants, and removes copies and whatever no output needs, until nothing changes.
void tn_simplify(tn_editor *e);

// Drops the functions that nothing calls, and the imports of domains that nothing uses.
void tn_drop_unused_imports(tn_network *network);
