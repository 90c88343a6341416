// 3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications and four
// times the weights. Rounding error is a few times that of the direct sum, and a NaN or an infinity
// in the input spreads to the 4 x 4 patches of output that it touches.
#pragma once

#include "backend/cpu/matmul.h"

// What each tap adds to each point, along one axis.
extern const double tn_winograd_factors[6][3];

// Whether this way is the faster at the convolution's sizes.
bool tn_suits_winograd(const tn_cpu_conv *conv);

// The channels are a multiple of 16, at most 512. The weights are packed, with the 6 x 6 points in
// place of the window.
size_t tn_winograd_scratch_size(int64_t channels);
void tn_run_winograd(const tn_workers *workers, const tn_cpu_conv *conv);
