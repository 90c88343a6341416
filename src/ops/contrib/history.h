// What ONNX Runtime's stateful layers keep so that a speculative decoder can take tokens back.
#pragma once

#include "ops/lowering.h"

// The node's `state_window`: how many of the last tokens' states it takes and gives, along one more
// axis in front. With 0 there is no such axis.
tn_dim tn_state_window(tn_lowering *op);

// The newest state, of that rank, from the optional input at `position`; or NULL.
tn_value *tn_newest_state(tn_lowering *op, int position, int rank);

// The node's `state_update_capacity`: for how many of each sequence's first tokens it can say how
// they changed the state. Fails unless the counts at `position` are given just if that is not 0.
tn_dim tn_capture_capacity(tn_lowering *op, int position);
