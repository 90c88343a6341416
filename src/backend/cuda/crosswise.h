// Kernels for large maps whose loads do not suit vectors along their rows.
#pragma once

#include "backend/cuda/accesses.h"

// The cheapest way to deal out a map with no reduces to share. `usual` is along the columns of
// `usual_rows`, and stays unless another is much cheaper. A `width` of 0 stands for whole rows.
tn_deal tn_choose_deal(const tn_gpu *gpu, const tn_step *step, const tn_rows *usual_rows,
                       tn_deal usual);

// Neighbouring threads take neighbouring columns, and each takes several places along an outer
// axis. What does not depend on that axis, such as a resize's taps, then serves them all.
tn_kernel tn_crosswise_kernel(const tn_map_site *site, const tn_step *step, tn_deal deal);

// A thread takes a short row, and so needs no choice between the parts of a concatenation. Its warp
// stores the rows together.
tn_kernel tn_short_rows_kernel(const tn_map_site *site, const tn_step *step);
