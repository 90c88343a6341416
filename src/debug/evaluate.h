// Evaluates one ONNX node on host values, as a network of its own on the reference back end.
#pragma once

#include "debug/held.h"

typedef struct tn_evaluation {
    tn_holder *holder;
    const tn_network *network;    // for its functions and operator sets
    const tn_onnx_opsets *opsets; // of the function that holds the node, or the network's
    const tn_onnx_node *node;
    tn_names names;         // that the node reads
    tn_held *const *values; // for each name; NULL where a function's caller left one out
    // Narrower floats are computed and kept in this type, where the operator does not mind.
    // TN_UNDEFINED computes in the model's own types.
    tn_type wide;
    int threads;
} tn_evaluation;

// Fills in a value for each of the node's outputs, or NULL for one that has no name.
void tn_evaluate_node(const tn_evaluation *evaluation, tn_held **outputs);
