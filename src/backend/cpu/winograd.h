// 3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications and four
// times the weights. Rounding error is a few times that of the direct sum, and a NaN or an infinity
// in the input spreads to the 4 x 4 patches of output that it touches.
#pragma once

#include "backend/cpu/matmul.h"

// Whether the convolution can take this way, and is faster for it. It reads only the sizes.
bool tn_suits_winograd(const tn_cpu_conv *conv);

// Turns the convolution's packed weights into those that tn_run_winograd takes in their place.
size_t tn_winograd_weights_size(const tn_isa *isa, const tn_cpu_conv *conv);
void tn_spread_weights(const tn_workers *workers, const tn_cpu_conv *conv, void *spread);

size_t tn_winograd_scratch_size(int64_t channels);
void tn_run_winograd(const tn_workers *workers, const tn_cpu_conv *conv);
