// The two forms of wgmma in attention. The program spells each, as for tn_wgmma. The tests hold a
// host twin of this file.
#pragma once

#include "hopper_registers.cuh"

// Starts sums = a b, or with `adds` sums += a b, of 64 x 16 by 16 x (2 * count).
template <bool bfloat, int count>
TN_DEVICE void tn_wgmma_scores(float (&sums)[count], unsigned long long a, unsigned long long b,
                               bool adds) {
    asm volatile(TN_SCORING : TN_SCORING_SUMS(sums) : "l"(a), "l"(b), "r"((int)adds) : "memory");
}

// Starts sums += a b, with `a` laid out as for mma and `b` N-major.
template <bool bfloat, int count>
TN_DEVICE void tn_wgmma_mix(float (&sums)[count], const unsigned (&a)[4], unsigned long long b) {
    asm volatile(TN_MIXING
                 : TN_MIXING_SUMS(sums)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
                 : "memory");
}
