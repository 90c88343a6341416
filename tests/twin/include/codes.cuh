// The host twin of the cuda back end's codes.cuh.
#pragma once

#include "warp.cuh"

#ifdef TN_CODE_TYPES
// One byte of operand a (side 0) or b, by its name in TN_CODE_TYPES.
template <int side> TN_DEVICE float twin_code(unsigned char byte) {
    constexpr const char *name = TN_CODE_TYPES + side * (sizeof(TN_CODE_TYPES) / 2);
    if (name[0] == 'e')
        return name[1] == '4' ? tn_float8_e4m3fn_to_float(byte) : tn_float8_e5m2_to_float(byte);
    return name[0] == 's' ? (float)(signed char)byte : (float)byte;
}

template <typename T>
TWIN_OUT_OF_LINE void tn_mma_codes(T (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    twin_mma record = {(float *)d, a, {b0, b1}};
    twin_operation *multiply = [](void *const *records) {
        twin_mma *const *lanes = (twin_mma *const *)records;
        for (int i = 0; i < 128; i++) {
            int lane = i / 4, lower = i % 4 / 2, column = lane % 4 * 2 + i % 2;
            for (int k = 0; k < 32; k++) {
                int holder = k % 16 / 4, shift = k % 4 * 8;
                unsigned left = lanes[lane / 4 * 4 + holder]->a[k / 16 * 2 + lower];
                unsigned right = lanes[column * 4 + holder]->b[k / 16];
                ((T *)lanes[lane]->d)[i % 4] +=
                    (T)(twin_code<0>(left >> shift) * twin_code<1>(right >> shift));
            }
        }
    };
    twin->meet(TWIN_WARP, multiply, &record);
}
#endif

TN_DEVICE unsigned tn_pack_float8_e4m3fn(float low, float high) {
    return tn_float_to_float8_e4m3fn(tn_max(tn_min(low, 448), -448)) |
           tn_float_to_float8_e4m3fn(tn_max(tn_min(high, 448), -448)) << 8;
}

template <bool is_signed> TN_DEVICE unsigned tn_pack_integers(float low, float high) {
    auto byte = [](float x) {
        return x == x
                   ? (int)rintf(fminf(fmaxf(x, is_signed ? -128 : 0), is_signed ? 127 : 255)) & 0xff
                   : 0;
    };
    return byte(high) << 8 | byte(low);
}

template <unsigned mask, unsigned bits> TN_DEVICE unsigned tn_mask_and_flip(unsigned x) {
    return (x & mask) ^ bits;
}

template <bool bfloat> TWIN_OUT_OF_LINE unsigned tn_fma_pairs(unsigned x, unsigned y, unsigned z) {
    auto read = bfloat ? tn_bfloat16_to_float : tn_float16_to_float;
    return (bfloat ? tn_pack_bfloat16 : tn_pack_float16)(
        read(x) * read(y) + read(z), read(x >> 16) * read(y >> 16) + read(z >> 16));
}
