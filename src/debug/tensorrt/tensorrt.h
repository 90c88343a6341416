// Rewriting a network towards what TensorRT 11.1's published table of operators allows.
#pragma once

#include "base/text.h"
#include "debug/rewrite/editor.h"

// Rules, on a simplified network. Each appends a name for what it rewrote to the tn_names that is
// the editor's state.
tn_rule tn_rewrite_sequence;
tn_rule tn_rewrite_embedding_bag;
tn_rule tn_rewrite_sign;
tn_rule tn_rewrite_scatter;

// Finishes a rule: the node's first output is now `value`.
static inline bool tn_rewritten(tn_editor *e, const char *value, const char *what) {
    tn_emit_as(e, e->node->outputs.items[0], value);
    TN_PUSH(e->arena, *(tn_names *)e->state, what);
    return true;
}

// Appends a line for each node that the table refuses, and returns how many there are.
int tn_list_refusals(tn_editor *e, tn_text *text);
