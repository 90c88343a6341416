// Which nodes the patterns of tn_build_options.keep_float32 leave out of quantising.
#pragma once

#include "debug/rewrite/editor.h"

typedef struct tn_kept_nodes tn_kept_nodes;

// Inlines every function of a network that `e` has just copied from `original`, and finds the nodes
// that are named, that lie within one that is, or that make or read a tensor that is.
tn_kept_nodes *tn_inline_and_find_kept(tn_arena *arena, tn_editor *e, const tn_network *original,
                                       const tn_build_options *build);

// For a node of that network, however it has since been simplified or copied.
bool tn_is_kept(const tn_kept_nodes *kept, const tn_onnx_node *node);
