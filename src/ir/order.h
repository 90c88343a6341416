// Builders for the primitives that depend on the order of elements: scan, sort, compact, suppress.
#pragma once

#include "ir/graph.h"

// Combines x inclusively along an axis. A narrow float gives float32.
tn_value *tn_scan(tn_value *x, int axis, tn_op combine);

// The int64 positions along an axis of its first `count` elements in order; at most all of them.
tn_value *tn_sort_order(tn_value *x, int axis, tn_dim count, bool descending);

// Where a bool vector is true, as an integer vector whose length is found in the run.
tn_value *tn_true_positions(tn_value *mask);

// An element of what either of those gave, as an index.
tn_dim tn_position(tn_value *positions, tn_dims index);

// A SUPPRESS node.
tn_value *tn_suppress(tn_value *corners, tn_value *allowed, tn_value *threshold, tn_dim most);

// A uint32, or for 64 bits a uint64, that orders as x does, with NaN last and the zeros equal.
tn_expr *tn_order_key(tn_expr *x);
