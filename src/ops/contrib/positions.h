#pragma once

#include "ops/lowering.h"

// If the node has `do_rotary`: the heads x, turned as in GPT-NeoX with a base of 10,000. Their
// first token is at position `first`.
tn_value *tn_rotated_by_place(tn_lowering *op, tn_value *x, tn_dim first);
