// The kernel for a SCATTER step whose updates may land in any order.
#pragma once

#include "backend/cuda/map_parts.h"

tn_kernel tn_scatter_kernel(const tn_map_site *site, const tn_step *step);
