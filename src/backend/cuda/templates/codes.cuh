// The hardware's operations on 8-bit codes and on pairs of 16-bit floats. As with warp.cuh, the
// tests hold a host twin of this file.
#pragma once

// mma.m16n8k32 on bytes, whose registers are laid out as tn_mma_float16's, four to each. The
// program spells the types in TN_CODE_TYPES, such as "u8.s8" or "e4m3.e4m3".
#ifdef TN_CODE_TYPES
#define TN_CODE_MMA(sum, kind)                                                                     \
    asm("mma.sync.aligned.m16n8k32.row.col." sum "." TN_CODE_TYPES "." sum                         \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
        : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

TN_DEVICE void tn_mma_codes(int (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    TN_CODE_MMA("s32", "+r");
}

TN_DEVICE void tn_mma_codes(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    TN_CODE_MMA("f32", "+f");
}
#endif

// Two floats rounded to nearest even and saturated, `low` in the low byte. Needs sm_89.
TN_DEVICE unsigned tn_pack_float8_e4m3fn(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

// The same for bytes of integers. From sm_86 on, this is one instruction.
template <bool is_signed> TN_DEVICE unsigned tn_pack_integers(float low, float high) {
    unsigned pair;
    int whole[] = {__float2int_rn(low), __float2int_rn(high)};
    if (is_signed)
        asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(whole[1]), "r"(whole[0]));
    else
        asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(whole[1]), "r"(whole[0]));
    return pair;
}

// (x & mask) ^ bits. With two constants, the compiler would take two instructions.
template <unsigned mask, unsigned bits> TN_DEVICE unsigned tn_mask_and_flip(unsigned x) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "n"(mask), "n"(bits));
    return x;
}

// x * y + z, on pairs.
template <bool bfloat> TN_DEVICE unsigned tn_fma_pairs(unsigned x, unsigned y, unsigned z) {
    if (bfloat)
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    else
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    return x;
}
