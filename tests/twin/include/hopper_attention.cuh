// The host twin of the cuda back end's hopper_attention.cuh. Scores appear when they are waited
// for.
#pragma once

#include "hopper_registers.cuh"

template <bool bfloat, int count>
TN_DEVICE void tn_wgmma_scores(float (&sums)[count], unsigned long long a, unsigned long long b,
                               bool adds) {
    for (int i = 0; i < count && !adds; i++) sums[i] = 0.0f;
    tn_wgmma<count, bfloat, false>(sums, a, b);
}

template <bool bfloat, int count>
TN_DEVICE void tn_wgmma_mix(float (&sums)[count], const unsigned (&a)[4], unsigned long long b) {
    tn_wgmma_from_registers<count / 4, bfloat, true>((float(*)[4])sums, a, b, true);
}
