// 8-bit products for x86 without VNNI, after vectors.inc. It needs INTEGERS, the intrinsics' type,
// and X86(name), which spells one.

// Adds neighbouring products in 16 bits, which saturates if two weights are large and alike in sign.
INLINE vector add_by_pairs(vector sum, vector a, vector b) {
    INTEGERS pairs = X86(maddubs_epi16)((INTEGERS)a, (INTEGERS)b);
    return (vector)X86(add_epi32)((INTEGERS)sum, X86(madd_epi16)(pairs, X86(set1_epi16)(1)));
}

INLINE vector add_widened(vector sum, vector a, vector b) {
    INTEGERS even = X86(madd_epi16)((INTEGERS)((lane_bits)a & 0x00ff00ff),
                                    X86(srai_epi16)(X86(slli_epi16)((INTEGERS)b, 8), 8));
    INTEGERS odd = X86(madd_epi16)(X86(srli_epi16)((INTEGERS)a, 8), X86(srai_epi16)((INTEGERS)b, 8));
    return (vector)X86(add_epi32)((INTEGERS)sum, X86(add_epi32)(even, odd));
}

#define TILES widened_tiles
#define TERM add_widened
#define INTEGER_SUMS 1
#include "backend/cpu/simd/tiles.inc"

#define TILES pair_tiles
#define TERM add_by_pairs
#define INTEGER_SUMS 1
#include "backend/cpu/simd/tiles.inc"

INLINE INTEGERS add_short_pairs(INTEGERS sum, INTEGERS a, INTEGERS b) {
    sum = X86(add_epi32)(sum, X86(madd_epi16)(a, b));
    KEEP_IN_REGISTER(sum); // or terms would be reassociated, and run out of registers
    return sum;
}

#define ADD_PAIRS add_short_pairs
#include "backend/cpu/simd/fixed_point.inc"

// 255 * 128 fits in 16 bits. Two weights of unlike sign are always safe, and sum to less than that.
static TARGET bool suits_pairs(const tn_loose_float *b, int64_t depth, int64_t stride,
                               int64_t vectors) {
    INTEGERS most = {0};
    for (int64_t term = 0; term < depth; term++) {
        for (int64_t v = 0; v < vectors; v++) {
            INTEGERS pairs = X86(maddubs_epi16)(X86(set1_epi8)(1),
                                                (INTEGERS)load(b + term * stride + v * LANES));
            most = X86(max_epi16)(most, X86(abs_epi16)(pairs));
        }
    }
    lane_bits excess = (lane_bits)X86(subs_epu16)(most, X86(set1_epi16)(128));
    uint32_t any = 0;
    for (int i = 0; i < LANES; i++) any |= excess[i];
    return !any;
}
