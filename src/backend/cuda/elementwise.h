// Kernels for maps with no reduces to share, in which a thread takes one vector of the output.
#pragma once

#include "backend/cuda/map_parts.h"

// The vector's width. Where that needs longer rows, it changes them.
int tn_pointwise_width(const tn_gpu *gpu, const tn_step *step, tn_rows *rows);

tn_kernel tn_pointwise_kernel(const tn_map_site *site, const tn_step *step, const tn_rows *rows,
                              int width);

// The outer axis along which a large input is contiguous, though it is far from that along the
// columns. Else -1.
int tn_crossing_axis(const tn_step *step, const tn_rows *rows);

// A block takes a tile. A warp takes a few vectors from each of several neighbours along `axis`, so
// that its loads share cache lines as well as its stores.
tn_kernel tn_transposing_kernel(const tn_map_site *site, const tn_step *step, const tn_rows *rows,
                                int axis);
