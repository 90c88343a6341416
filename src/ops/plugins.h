// The process's plugins, and their lowering to a CALL.
#pragma once

#include "ops/lowering.h"
#include "tenon/plugin.h"

typedef struct tn_plugin {
    tn_operator row; // first, so that a lowering's row leads back here
    tn_plugin_operator definition;
    const struct tn_plugin *next;
} tn_plugin;

// The row for a node, or NULL. Any thread may call it while another adds plugins.
const tn_operator *tn_find_plugin(const tn_onnx_node *node);

void tn_lower_plugin(tn_lowering *op);
