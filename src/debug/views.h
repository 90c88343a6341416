// From the value that a tensor was lowered to, to the stored value that holds its elements. These
// only read the IR, which other threads may be running.
#pragma once

#include "debug/held.h"
#include "ir/graph.h"

// The map that a pinned value is a plain copy of, and that may have been fused into it; or NULL.
const tn_value *tn_copied_value(const tn_value *x);

// The first of `stored`, a table of values, that x is or is a view of; or NULL.
const tn_value *tn_stored_source(const tn_table *stored, const tn_value *x);

// x's elements, given those of that source, and the symbols as they were when it was made.
tn_tensor tn_read_through(tn_arena *arena, const tn_value *x, const tn_value *source,
                          tn_tensor elements, const int64_t *symbols);

// A tensor with a value's shape and storage, and no data.
tn_tensor tn_describe_value(tn_arena *arena, const tn_value *value, const int64_t *symbols);
