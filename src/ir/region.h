// Building IF and LOOP nodes, and questions about what their blocks hold.
//
// An IF's sizes[0] picks blocks[0] if it is true. Its outputs are that block's results, and its
// symbols that block's sizes.
//
// A LOOP carries its inputs through its block's parameters and first results to its first outputs.
// Each further result is a piece, and its output is all iterations' pieces, end to end. It carries
// its sizes through its symbols and its block's sizes in the same way; see tn_loop_size.
#pragma once

#include "ir/graph.h"

// A loop's first sizes. An iteration runs if `done` is below the limit and the condition is not 0.
// Past these, symbol k starts as the node's size k, and after each iteration is the block's size k.
typedef enum tn_loop_size {
    TN_LOOP_NUMBER,    // the symbol is the iteration's number; the node's size is the limit
    TN_LOOP_DONE,      // the symbol is how many have run
    TN_LOOP_CONDITION, // the first that is carried
} tn_loop_size;

// A node with empty blocks that is in no block yet, so that it can still be given up.
tn_node *tn_new_region(tn_ir *ir, tn_primitive primitive);

// Puts a node at the end of the current block.
void tn_place_node(tn_ir *ir, tn_node *node);

// Runs `build` with the block open. False if that met a decision or a fault in the model, which
// matter only if the block runs: the caller then asks whether it does, and inlines it.
bool tn_try_block(tn_ir *ir, tn_block *block, void (*build)(void *), void *argument);

// Whether the region defines a value; and whether x holds a symbol or a load that it defines.
bool tn_is_made_in(const tn_node *region, const tn_value *value);
bool tn_varies_in(const tn_node *region, tn_expr *x);
// The same for a symbolic x. It only reads, so any thread may call it.
bool tn_size_varies_in(const tn_node *region, tn_expr *x);

// Moves the work that is the same in each iteration to the current block.
void tn_hoist_invariants(tn_ir *ir, tn_node *loop);

// Moves a block of maps to the current block. They report bad indices only where `condition` holds.
void tn_hoist_branch(tn_ir *ir, tn_block *branch, tn_expr *condition);

// The values and symbols that a block's results, sizes, checks and decisions need are those whose
// `liveness` is the number that this returns, until the next call. With `prune`, it also removes
// the nodes that are not needed.
tn_liveness tn_find_live(tn_ir *ir, tn_block *block, bool prune);

// The condition, which is a run-time error at the current origin wherever it is false.
tn_expr *tn_checked_condition(tn_expr *condition);

// ---- parallel.c ----

// The running totals of a vector of lengths, from 0: where each begins, and then where all end.
tn_value *tn_running_totals(tn_value *lengths);

// If a length is either zero or some other size: the condition for the latter, and that size.
tn_expr *tn_length_condition(tn_dim length, tn_dim *otherwise);

// One result of all of a loop's iterations.
typedef struct tn_gathered {
    tn_value *value;
    tn_value *places; // for pieces: where each iteration's begins, as tn_running_totals has it
} tn_gathered;

// Runs a loop's iterations at once, in the current block, if no result reads a parameter. There is
// a result for each parameter, which is stacked along a new first axis; the rest are pieces, which
// are joined. NULL if the block does not allow that.
tn_gathered *tn_run_in_parallel(tn_ir *ir, const tn_node *loop, tn_dim count);
