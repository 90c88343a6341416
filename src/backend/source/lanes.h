// What lanes.c and bytes.c share.
#pragma once

#include "backend/source/printer.h"

typedef struct tn_gathering {
    tn_printer *p;
    tn_lanes lanes;
    uint64_t varying; // the axes that differ between lanes
} tn_gathering;

// Whether all lanes decide it alike.
bool tn_is_uniform(const tn_gathering *g, tn_expr *condition);
// Whether the lanes' elements are consecutive and aligned, and this is CUDA.
bool tn_is_vector(const tn_gathering *g, tn_expr *load);
const char *tn_emit_for_first_lane(const tn_gathering *g, tn_expr *x);

// Opens a reduce's loop, and binds its axis.
void tn_open_reduce(tn_printer *p, tn_dim axis);

// Prints what all lanes share of x, and returns a lane's value. NULL if bytes.c has no form for x.
const char *tn_gather_bytes(const tn_gathering *g, tn_expr *x);
