// Prefetching, in C, for a reduce over rows that data picks.
#pragma once

#include "backend/source/printer.h"

// Within a step of the reduce, prefetches the lanes' elements that a later step will gather.
void tn_prefetch_gathers(tn_printer *p, const tn_lanes *lanes, tn_expr *reduce);
