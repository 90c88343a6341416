// A walk goes through a network on the host, one ONNX node after another, into functions, branches
// and each iteration of a loop. So it meets every tensor that has a name, whatever the compiler
// would have made of it. Where a real run's value was observed, that takes the place of the walk's
// own, and all that follows is computed from it.
#pragma once

#include "debug/evaluate.h"

// One pass through a graph: the main one, a function's body, a branch, or an iteration.
typedef struct tn_walk_scope {
    tn_arena arena;
    struct tn_walk_scope *outer;  // whose names it sees; NULL in the main graph and in a function
    struct tn_walk_scope *parent; // that holds `owner`
    const tn_onnx_node *owner;    // NULL in the main graph
    const tn_onnx_graph *graph;
    const tn_onnx_opsets *opsets;
    const char *prefix; // of its tensors' keys: "", "call/" or "loop[3]/branch/"
    const char *place;  // the same without the iterations
    int depth;          // of loops
    int64_t *iterations;
    tn_table names; // to tn_named_value
} tn_walk_scope;

typedef struct tn_named_value {
    const char *key; // its name, after its scope's prefix
    tn_held *value;  // NULL once nothing more reads it
    int last_reader;
    bool is_initializer;
} tn_named_value;

// NULL if the name is not in sight.
const tn_named_value *tn_look_up(const tn_walk_scope *scope, const char *name);

// A tensor that the walk has come to. All of it is valid only during the call.
typedef struct tn_stop {
    const tn_walk_scope *scope;
    const tn_onnx_node *node; // NULL for a graph's input or initializer
    int position;             // among the node's outputs
    const char *name, *key;
    tn_held *value;
    bool observed;                   // the value is the real run's
    tn_held *computed;               // the walk's own, or NULL if it did not need it
    const tn_evaluation *evaluation; // of the node, if it was computed
} tn_stop;

typedef struct tn_walker {
    const tn_network *network;
    tn_holder *holder;
    tn_type wide; // as in tn_evaluation. Floats that lead to an index are never widened
    int threads;
    bool computes_all;                // observed values too
    bool adopts_only_random;          // of the observed values, those that it cannot reproduce
    struct tn_observations *observed; // may be NULL

    void *user;
    // Whether a tensor is to be visited, and whether anything inside a node may be, given the
    // node's key. If they are NULL, all is. What nothing wanted depends on is skipped.
    bool (*wants)(void *user, const char *key, const char *name);
    bool (*wants_inside)(void *user, const char *key, const tn_onnx_node *node);
    void (*visit)(void *user, const tn_stop *stop);
} tn_walker;

// Walks the main graph, with a value for each of its inputs.
void tn_walk(const tn_walker *walker, tn_held *const *inputs);

// The outputs of the main graph's nodes that the walk will visit or read.
tn_names tn_names_needed(tn_arena *arena, const tn_walker *walker);

// ---- Between walk.c and regions.c ----

// Walks one of `owner`'s subgraphs, and gives a value for each of its outputs. `iteration` is -1
// unless it is a loop's body.
void tn_walk_subgraph(const tn_walker *walker, tn_walk_scope *scope, const tn_onnx_node *owner,
                      const tn_onnx_graph *graph, int64_t iteration, tn_held *const *inputs,
                      tn_held **outputs);

// Runs an If, Loop, Scan or SequenceMap through its subgraphs. False if the node must be evaluated
// whole instead: it is none of those, or has no iteration to tell the shapes of its results.
bool tn_walk_region(const tn_walker *walker, tn_walk_scope *scope, const tn_onnx_node *node,
                    tn_held **outputs);
