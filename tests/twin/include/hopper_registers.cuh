// The host twin of the cuda back end's hopper_registers.cuh. Its products are done at once.
#pragma once

#include "hopper.cuh"

TN_DEVICE void tn_pin(unsigned &) {}

// Element (k, n) of the operand at a descriptor's start, whose rows of 128 bytes are swizzled.
TN_DEVICE unsigned twin_right_operand(unsigned long long descriptor, bool n_major, int k, int n) {
    unsigned at = twin_operand(descriptor, n_major ? k : n, 2 * (n_major ? n : k));
    return *(const unsigned short *)(tn_shared() + at);
}

TWIN_OUT_OF_LINE void twin_wgmma(decltype(tn_mma_tf32) *mma, int tiles, bool n_major,
                                 float (*sums)[4], const unsigned (&a)[4], unsigned long long b,
                                 bool adds) {
    twin->meet(TWIN_WARPGROUP, nullptr, nullptr);
    int lane = twin->thread->number % 32;
    for (int tile = 0; tile < tiles; tile++) {
        unsigned pairs[2];
        for (int i = 0; i < 2; i++) {
            int k = 8 * i + lane % 4 * 2, n = 8 * tile + lane / 4;
            pairs[i] = twin_right_operand(b, n_major, k, n) |
                       twin_right_operand(b, n_major, k + 1, n) << 16;
        }
        for (int i = 0; i < 4 && !adds; i++) sums[tile][i] = 0.0f;
        mma(sums[tile], a, pairs[0], pairs[1]);
    }
}

template <int tiles, bool bfloat, bool n_major>
TN_DEVICE void tn_wgmma_from_registers(float (*sums)[4], const unsigned (&a)[4],
                                       unsigned long long b, bool adds) {
    twin_wgmma(bfloat ? tn_mma_bfloat16 : tn_mma_float16, tiles, n_major, sums, a, b, adds);
}

template <int tiles>
TN_DEVICE void tn_wgmma_tf32(float (*sums)[4], const unsigned (&a)[4], unsigned long long b,
                             bool adds) {
    twin_wgmma(tn_mma_tf32, tiles, false, sums, a, b, adds);
}

template <bool bfloat, int count>
TN_DEVICE void tn_wgmma_from_registers(float (&sums)[count], const unsigned (&a)[4],
                                       unsigned long long b) {
#if TN_FLOATS
    tn_wgmma_tf32<count / 4>((float(*)[4])sums, a, b, true);
#else
    tn_wgmma_from_registers<count / 4, bfloat, false>((float(*)[4])sums, a, b, true);
#endif
}
