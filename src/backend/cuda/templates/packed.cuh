// What the templates for packed weights share: turning codes into pairs of 16-bit floats, exactly
// but for a table's levels. The weights are as packing.h says, in panels of 32 columns.
#pragma once

#include "codes.cuh"

enum {
    TN_RUN_WORDS = TN_CODE_BITS / 4, // that hold 8 codes
    // A nibble in the low bits of this is 128 or 1024 more than itself.
    TN_OFFSET = TN_BFLOAT ? 0x43004300 : 0x64006400,
    TN_ONES = TN_BFLOAT ? 0x3f803f80 : 0x3c003c00,
    // Codes come out this much too small, and their scale makes up for it. A scale in float16 then
    // underflows no sooner than its weights do.
    TN_GAIN = TN_FLOAT_BYTES                    ? 256
              : TN_CODE_BITS == 8 && !TN_BFLOAT ? 128
                                                : 1,
};

constexpr unsigned TN_NO_ADDEND = 0x80008000;

// Where a column of a panel has its word, among the line of 32 that hold that word.
TN_DEVICE int tn_staggered(int column, int word) {
    return (column + 32 / TN_CODE_BITS * word) & 31;
}

// From a group's last word.
TN_DEVICE float tn_scale_of(unsigned last) {
    return tn_float32_to_float(last & ~TN_ZERO_MASK) * TN_GAIN;
}

TN_DEVICE unsigned tn_twice(float x) {
    return TN_BFLOAT ? tn_pack_bfloat16(x, x) : tn_pack_float16(x, x);
}

// Each kind has two functions. tn_key_of takes a group's last word. With that key, tn_code_pair
// gives the codes at depths 2 * pair and 2 * pair + 1 of a word, less their zero point.
#if TN_NIBBLES

template <unsigned offset = TN_OFFSET> TN_DEVICE unsigned tn_key_of(unsigned last, int = 0) {
    return tn_mask_and_flip<0x000f000f, offset | 0x80008000>(tn_pick_bytes(last, 0, 0));
}

template <unsigned offset = TN_OFFSET>
TN_DEVICE unsigned tn_code_pair(unsigned codes, int pair, unsigned key) {
    unsigned raised = tn_mask_and_flip<0x000f000f, offset>(codes >> 4 * pair);
    return tn_fma_pairs<TN_BFLOAT>(raised, TN_ONES, key);
}

#elif TN_LEVELS

// Each lane holds one level, or one term of it. TN_LEVEL_WORDS has those of a term in fours.
template <unsigned = 0> TN_DEVICE unsigned tn_key_of(unsigned, int term = 0) {
    constexpr unsigned long long words[] = {TN_LEVEL_WORDS};
    unsigned long long own = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
        own |= words[4 * term + i] & -(unsigned long long)(threadIdx.x / 4 % 4 == i);
    return (unsigned)(own >> threadIdx.x % 4 * 16);
}

template <unsigned = 0> TN_DEVICE unsigned tn_code_pair(unsigned codes, int pair, unsigned key) {
    codes >>= 4 * pair;
    return tn_pick_bytes(tn_shuffle(key, codes), tn_shuffle(key, codes >> 16), 0x5410);
}

#elif TN_FLOAT_BYTES

template <unsigned = 0> TN_DEVICE unsigned tn_key_of(unsigned, int = 0) {
    return 0;
}

// The bits go where the wider type has them, whose subnormals are then the codes' own.
template <unsigned = 0> TN_DEVICE unsigned tn_code_pair(unsigned codes, int pair, unsigned) {
    constexpr int shift = TN_BFLOAT ? 4 : 1;
    codes <<= 8 - 8 * pair;
    codes = (codes & 0x80008000) | (codes >> shift & 0x7f007f00 >> shift);
    return TN_BFLOAT ? tn_fma_pairs<true>(codes, 0x77807780, TN_NO_ADDEND) : codes;
}

#else

template <unsigned = 0> TN_DEVICE unsigned tn_key_of(unsigned last, int = 0) {
    unsigned zero = TN_ZERO_MASK ? last & 255 : 128;
    return TN_BFLOAT ? tn_twice(128 - (float)zero) : tn_pick_bytes(zero, 0xc8, 0x4040);
}

// In float16 a byte is 128ths above 8. Bfloat16 has room for 7 bits above 128, and the eighth
// chooses between -256 and -128.
template <unsigned = 0> TN_DEVICE unsigned tn_code_pair(unsigned codes, int pair, unsigned key) {
    if (!TN_BFLOAT)
        return tn_fma_pairs<false>(tn_pick_bytes(codes, 0x48, 0x4240 + 0x101 * pair), TN_ONES, key);
    codes >>= 8 * pair;
    unsigned centered = tn_fma_pairs<true>(tn_mask_and_flip<0x007f007f, TN_OFFSET>(codes), TN_ONES,
                                           tn_mask_and_flip<0x00800080, 0xc380c380>(codes));
    return TN_ZERO_MASK ? tn_fma_pairs<true>(centered, TN_ONES, key) : centered;
}

#endif
