// Questions about ONNX nodes that all the tools ask.
#pragma once

#include "onnx/network.h"

// The node's name, or else its first output's.
const char *tn_node_label(const tn_onnx_node *node);

// Whether it is one of ONNX's own operators that `types` lists, separated by spaces.
bool tn_node_is(const tn_onnx_node *node, const char *types);

// Its results differ from run to run, or from one place in a model to another.
bool tn_node_is_random(const tn_onnx_node *node);

const tn_onnx_attribute *tn_node_attribute(const tn_onnx_node *node, const char *name);
int64_t tn_node_integer(const tn_onnx_node *node, const char *name, int64_t fallback);
const char *tn_node_string(const tn_onnx_node *node, const char *name, const char *fallback);
// NULL if it has no such subgraph.
const tn_onnx_graph *tn_node_graph(const tn_onnx_node *node, const char *name);
bool tn_has_subgraphs(const tn_onnx_node *node);

// An input's or output's name; "" past the end.
static inline const char *tn_name_at(const tn_names *names, int position) {
    return position < names->count ? names->items[position] : "";
}

// The names that a node reads, each once: its inputs, and what its subgraphs take from outside.
tn_names tn_names_read(tn_arena *arena, const tn_onnx_node *node);

// The nodes in a graph and its subgraphs; for the main graph, those of the functions too.
int tn_count_nodes(const tn_network *network, const tn_onnx_graph *graph);

// A copy of a graph whose vectors, and those of its subgraphs, may be changed. It shares names and
// tensors.
tn_onnx_graph tn_copy_graph(tn_arena *arena, const tn_onnx_graph *graph);

// Such a copy of a function's body, with the call's attributes in place of the references.
tn_onnx_graph tn_instantiate(tn_arena *arena, const tn_onnx_function *function,
                             const tn_onnx_node *call);
