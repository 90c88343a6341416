// Finds the maps whose rows had better run along an outer axis, as in a softmax over channels.
#pragma once

#include "ir/graph.h"
#include "ir/target.h"

// An outer axis of the domain that some reduce behind `body` runs along, once for each place on all
// the others. Else -1.
int tn_upright_axis(const tn_target *target, tn_expr *body, tn_dims domain);
