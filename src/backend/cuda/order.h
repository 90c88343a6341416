// Generators for the steps that depend on the order of elements. Each offers one candidate, whose
// kernels are right at every size: those that a size does not need get an empty grid.
#pragma once

#include "backend/cuda/candidate.h"

tn_generator tn_cuda_scan_candidates;
tn_generator tn_cuda_sort_candidates;
tn_generator tn_cuda_compact_candidates;
tn_generator tn_cuda_suppress_candidates;

// Whether a scatter's result may depend on which of its updates comes first; and a candidate that
// applies each element's updates in the domain's order, as the host does.
bool tn_scatter_needs_order(const tn_step *step);
tn_generator tn_cuda_ordered_scatter_candidates;
