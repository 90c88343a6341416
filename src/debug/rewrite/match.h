// Matches the nodes that lead to a tensor against a pattern such as "Add($x, Mul($x, #2))".
//
//   Type(a, b)   the first output of such a node, with just these inputs
//   Type.1(a)    its second output
//   A|B(a)       a node of either type
//   $x           any tensor, the same wherever that letter stands
//   $x=...       the same, and it matches what follows
//   #2           a constant that holds just that integer
//   ...          as the last input: any others, or none
#pragma once

#include "debug/rewrite/editor.h"

typedef struct tn_match {
    const char *letters['z' - 'a' + 1];
} tn_match;

#define BOUND(match, letter) ((match).letters[(letter) - 'a'])

// On success, `match` gains the pattern's letters. Those that it had must agree.
bool tn_match_pattern(const tn_editor *e, const char *name, const char *pattern, tn_match *match);

// The node that makes a tensor, or NULL.
static inline const tn_onnx_node *tn_producer(const tn_editor *e, const char *name) {
    return tn_name_get(&e->producers, name);
}
