// Kernels for large maps whose loads do not suit vectors along their rows.
#pragma once

#include "backend/cuda/accesses.h"

// How many places a thread may take and still leave enough threads; 0 if the map is too small, or
// not worth the trouble.
int tn_most_crosswise_lanes(const tn_gpu *gpu, const tn_step *step);

typedef TN_VECTOR(tn_deal) tn_deals;

// The few cheapest ways to deal out a map with no reduces to share, in order. `usual` is along the
// columns of `usual_rows`; it is always among them, and first unless another is much cheaper. A
// `width` of 0 stands for whole rows.
tn_deals tn_likely_deals(const tn_gpu *gpu, const tn_step *step, const tn_rows *usual_rows,
                         tn_deal usual);

// Neighbouring threads take neighbouring columns, and each takes several places along an outer
// axis. What does not depend on that axis, such as a resize's taps, then serves them all.
tn_kernel tn_crosswise_kernel(const tn_map_site *site, const tn_step *step, tn_deal deal);

// A thread takes a short row, and so needs no choice between the parts of a concatenation. Its warp
// stores the rows together.
tn_kernel tn_short_rows_kernel(const tn_map_site *site, const tn_step *step);
