// What the kernels of map steps have in common.
#pragma once

#include "backend/cuda/candidate.h"
#include "backend/source/rows.h"

tn_kernel tn_new_map_kernel(const tn_step *step, const char *name, int threads);

// Opens its function, and lets the next kernel start. The variable `block` is its share of the
// work.
void tn_begin_map_kernel(tn_kernel *kernel, int resident_blocks);

// Enough lanes for 16-byte accesses to the narrowest of the large values, if they divide the
// extent.
int tn_vector_width(const tn_step *step, tn_dim extent);

// A block's cycles, for `elements` of a body. Each also costs a load or a store.
tn_dim tn_map_cycles(tn_dim elements, tn_expr *body);

// Computes the lanes of a body, and stores them as one vector.
void tn_print_store(tn_printer *p, const tn_value *output, tn_lanes lanes, tn_expr *body,
                    const char *offset);

// Binds the row of the vector that the variable `item` counts, and gives that vector's lanes.
tn_lanes tn_bind_item(tn_printer *p, const tn_rows *rows, tn_dim items, int width);
