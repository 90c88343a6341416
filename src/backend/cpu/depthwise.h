// Convolutions in which each channel has a filter of its own.
#pragma once

#include "backend/cpu/matmul.h"

// False for a window that is too large. It reads only the window.
bool tn_suits_depthwise(const tn_cpu_conv *conv);

// The weights are packed floats, and the sums floats, even if the input is codes, which are then
// counted one by one. It needs tn_product_scratch_size for each worker.
void tn_run_depthwise(const tn_workers *workers, const tn_cpu_conv *conv);
