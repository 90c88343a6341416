// What a graph's structure tells of its inputs, before anything is lowered.
#pragma once

#include "onnx/network.h"

// What a switch holds. A variant for either of the last two has one branch of its If.
typedef enum tn_setting { TN_ANY_SETTING, TN_OFF, TN_ON } tn_setting;

// The position of the graph's switch, or -1. That is an input of one bool, and the condition of an
// If that holds most of the graph, as in a decoder that is merged from one with a cache and one
// without.
int tn_find_switch(const tn_onnx_graph *graph);

// The names that nodes read or outputs give, in all subgraphs that the setting leaves.
tn_table tn_names_in_use(tn_arena *arena, const tn_onnx_graph *graph, tn_setting setting);

// Whether the graph gives an input back, grown along an axis. Such a cache starts empty.
bool tn_grows_along(const tn_onnx_graph *graph, const tn_port *input, int axis);
