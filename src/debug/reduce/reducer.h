// Shrinking a model. All that is tried is a list of nodes: what they read and do not make becomes
// an input or a constant, with the value that it really had, and what they make and do not read
// becomes an output.
#pragma once

#include "debug/rewrite/editor.h"
#include "debug/spool.h"
#include "debug/walk.h"
#include "tenon/debug.h"

typedef TN_VECTOR(tn_onnx_node) tn_node_list;

// A value that a name had.
typedef struct tn_sample {
    tn_type type;
    bool is_sequence, fixed;
    int count;
    tn_spooled *tensors;
} tn_sample;

// Newer samples hide older ones, and can be taken away again.
typedef struct tn_samples {
    tn_table by_name;
    struct tn_samples *older;
} tn_samples;

typedef struct tn_reducer {
    tn_arena *arena;
    tn_context *context;
    tn_reduce_options options;
    tn_editor *editor;
    tn_spool *spool;
    tn_samples *samples;
    tn_table inputs, outputs; // the whole model's ports, by name
    int64_t most_iterations;  // of any loop so far

    tn_node_list nodes; // the fewest that are known to fail
    int failure;        // what kind of failure the whole model has
    const char *tensor; // that the last failing comparison found wrong, or ""
    const char *place;  // the prefix of its scope
    int checks;
} tn_reducer;

// ---- cases.c ----

// A network for some nodes, with a value for each of its inputs. It lives as long as its arena.
typedef struct tn_case {
    tn_network *network;
    tn_holder *holder;
    tn_held **inputs;
} tn_case;

tn_case tn_make_case(tn_arena *arena, const tn_reducer *r, tn_node_list nodes);

// Writes it in ONNX's test layout. The folder is made if need be.
void tn_save_case(tn_arena *arena, const tn_reducer *r, const tn_case *made, const char *folder);

void tn_push_samples(tn_reducer *r);
void tn_keep_sample(tn_reducer *r, const char *name, tn_held *value, bool fixed);
// NULL if the name never had a value.
tn_held *tn_hold_sample(const tn_reducer *r, tn_holder *holder, const char *name);

// Walks the nodes, and keeps a sample of each tensor that they make; of one in a subgraph, its
// first. `also` sees every stop, unless it is NULL.
tn_status tn_sample_nodes(tn_reducer *r, tn_node_list nodes,
                          void (*also)(void *user, const tn_stop *stop), void *user);

// ---- reduce.c ----

// Checks the nodes, and makes them the reducer's if they fail as the whole model did.
bool tn_try_nodes(tn_reducer *r, tn_node_list nodes);

// ---- regions.c ----

// Puts a function's body, a branch, or one iteration of a loop in the place of its node.
bool tn_enter_region(tn_reducer *r);

// Replaces nodes inside the subgraphs that remain by constants.
bool tn_hollow_regions(tn_reducer *r);
