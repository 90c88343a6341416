// From a network to the IR.
#pragma once

#include "ir/graph.h"
#include "onnx/network.h"

// What an ONNX name stands for. An optional is just its contents, and with none of these it is
// empty.
typedef struct tn_datum {
    tn_value *value; // a tensor, or a sequence whose length is not known until the run
    bool is_list;    // a sequence of known length: `items`
    tn_values items;
    tn_type type;    // a list's element type
    tn_value *stack; // a sequence whose elements are this tensor's slices along its first axis
    // A sequence whose elements are the parts of `whole` along an axis, between neighbouring
    // places.
    tn_value *whole, *places;
    int axis;
} tn_datum;

// Adds the network's nodes to the IR. There is a datum for each of its inputs and outputs.
void tn_lower_network(tn_ir *ir, const tn_network *network, const tn_datum *inputs,
                      tn_datum *outputs);

// Appends a line for each kind of operator that has no lowering, and returns how many there are.
int tn_list_unknown_operators(tn_text *text, const tn_network *network);

// The domain of any of those in which ONNX Runtime has laid tensors out for one machine, or NULL.
const char *tn_find_private_layout(tn_arena *arena, const tn_network *network);

// Appends how often each operator is used, in subgraphs and functions too.
void tn_count_operators(tn_text *text, const tn_network *network);

// The newest version of ONNX's own domain that the lowerings were written for.
enum { TN_NEWEST_OPSET = 29 };
