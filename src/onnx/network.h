// ONNX's graph as plain structs. Names are terminated and never NULL; a missing one is "".
#pragma once

#include <stdatomic.h>

#include "base/file.h"
#include "base/table.h"
#include "base/types.h"

typedef TN_VECTOR(const char *) tn_names;

typedef struct tn_onnx_tensor {
    const char *name;
    tn_type type;
    int rank;
    const int64_t *shape;
    // Laid out as a tn_tensor's, however the file spelt them (sparse too), but at any alignment.
    const void *data;
    bool mapped; // `data` lies in a mapped file
} tn_onnx_tensor;

typedef struct tn_onnx_graph tn_onnx_graph;

// Attribute kinds past the public ones. No standard operator takes the three kinds of list.
enum {
    TN_ATTRIBUTE_TENSORS = 9,
    TN_ATTRIBUTE_GRAPHS = 10,
    TN_ATTRIBUTE_TYPE = 13,
    TN_ATTRIBUTE_TYPES = 14,
};

// A single value is a list of one, in the field for its kind.
typedef struct tn_onnx_attribute {
    const char *name;
    int kind;              // a tn_attribute_kind, or one of those above
    const char *reference; // inside a function: the caller's attribute that stands here, or ""
    int count;
    const float *floats;
    const int64_t *integers;
    const tn_string *strings; // terminated as well
    const tn_onnx_tensor *tensor;
    const tn_onnx_graph *graph;
    const tn_port *type;
} tn_onnx_attribute;

typedef TN_VECTOR(tn_onnx_attribute) tn_onnx_attributes;

typedef struct tn_onnx_node {
    const char *name;
    const char *type;
    const char *domain; // "" for ONNX's own, however the file spelt it
    const char *overload;
    const char
        *source; // "modeling.py:212": the innermost line of the exporter's stack trace, or ""
    tn_names inputs;
    tn_names outputs;
    tn_onnx_attributes attributes;
} tn_onnx_node;

// An input that the model has as a map, and the network as two vectors of one length. A node that
// reads the map reads both.
typedef struct tn_onnx_map {
    const char *name, *keys, *values;
    tn_type key_type, value_type; // undefined in a function
    tn_bytes type;                // as it was declared, still as protobuf
} tn_onnx_map;

typedef TN_VECTOR(tn_onnx_map) tn_onnx_maps;
typedef TN_VECTOR(tn_port) tn_onnx_ports;

struct tn_onnx_graph {
    const char *name;
    TN_VECTOR(tn_onnx_node) nodes; // once validated, each follows the nodes that it reads
    TN_VECTOR(tn_onnx_tensor) initializers;
    // Without those that are also initializers. A port's axis_names is never NULL here. A type that
    // no port can express is TN_UNDEFINED.
    tn_onnx_ports inputs, outputs;
    tn_onnx_maps maps; // of the main graph or a function; an edit may have dropped their inputs
    tn_table zipped;   // from an output that is a sequence of maps to the tn_bytes of its type
};

typedef struct tn_onnx_opset {
    const char *domain;
    int version;
} tn_onnx_opset;

typedef TN_VECTOR(tn_onnx_opset) tn_onnx_opsets;

typedef struct tn_onnx_function {
    const char *name;
    const char *domain;
    const char *overload;
    tn_onnx_graph body; // its ports have names alone
    tn_names attribute_names;
    tn_onnx_attributes defaults;
    tn_onnx_opsets opsets;
} tn_onnx_function;

struct tn_network {
    tn_arena arena;
    atomic_int references;
    bool frozen; // validated, and never again changed
    int64_t ir_version;
    const char *producer;
    tn_onnx_opsets opsets;
    tn_onnx_graph graph;
    TN_VECTOR(tn_onnx_function) functions;
    tn_table function_index; // filled by freezing
    int64_t edge_count;      // as well: the nodes' inputs and outputs, with every call expanded
    tn_bytes annotations;    // the model's doc string, version and metadata, still as protobuf
    tn_names data_paths;     // the files that its external data was read from
};

// An empty network with one reference, which tn_network_destroy drops.
tn_network *tn_network_new(void);
tn_network *tn_network_retain(tn_network *network);

// Sorts the nodes of every graph, checks that each name is defined once before it is read, and
// freezes the network. Does nothing to a frozen one; loading and parsing freeze.
void tn_network_freeze(tn_network *network);

// Sorts and checks as freezing does, and leaves the network open to change.
void tn_network_validate(tn_network *network);

// The version imported for a domain; 0 if there is none.
int tn_opset_version(const tn_onnx_opsets *opsets, const char *domain);

// The map whose keys or values have this name, or NULL.
const tn_onnx_map *tn_map_of_part(const tn_onnx_graph *graph, const char *name);

// The model-local function that a node calls, or NULL.
const tn_onnx_function *tn_find_function(const tn_network *network, const tn_onnx_node *node);

// Lets tn_find_function see the network's functions as they now are. Validating does this.
void tn_index_functions(tn_network *network);
