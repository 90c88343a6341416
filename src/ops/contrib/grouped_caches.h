// GroupQueryAttention's caches, which are [batch, heads, rows, width]. An ordinary one has a row
// for each position. A windowed one holds only the latest positions, in order from its first row.
#pragma once

#include "ops/contrib/cache_codes.h"

// Where a step's tokens lie. Positions count from the start of a sample, and vary over axis 0.
typedef struct tn_cache_span {
    bool is_windowed;
    tn_dim total;        // total_sequence_length
    tn_dim capacity;     // the present cache's rows
    tn_dim earlier, end; // the step's first position, and the one after its last that is no padding
    tn_dim first, rows;  // of the keys that attention is given
} tn_cache_span;

tn_cache_span tn_find_cache_span(tn_lowering *op, const tn_value *q);

// Adds the heads x to the cache of keys (0) or of values (1), and outputs that. Returns the heads
// that attention reads, in x's type.
tn_value *tn_update_cache(tn_lowering *op, tn_cache_span span, int which, tn_value *x);
