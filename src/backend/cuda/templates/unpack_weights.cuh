// Writes packed weights out as [N, K] in the rows' type, for a library. A warp takes one group of a
// panel, and a lane 8 depths of four columns at a time.
#pragma once

#include "packed_sums.cuh"

TN_DEVICE float tn_half_of(unsigned pair, int which) {
    unsigned short half = (unsigned short)(pair >> 16 * which);
    return TN_BFLOAT ? tn_bfloat16_to_float(half) : tn_float16_to_float(half);
}

TN_DEVICE tn_piece tn_piece_of(const float (&values)[8], float scale) {
    tn_piece piece;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        float low = values[i] * scale, high = values[i + 1] * scale;
#if TN_FLOAT32
        piece.at[i] = tn_float_to_float32(low), piece.at[i + 1] = tn_float_to_float32(high);
#else
        piece.at[i / 2] = TN_BFLOAT ? tn_pack_bfloat16(low, high) : tn_pack_float16(low, high);
#endif
    }
    return piece;
}

TN_KERNEL(TN_THREADS, 2) {
    int lane = threadIdx.x % 32;
    long long job = (long long)blockIdx.x * (TN_THREADS / 32) + threadIdx.x / 32;
    long long left = job / TN_GROUPS * 32;
    tn_group group =
        tn_read_group((const tn_words *)TN_B + (left < TN_N ? job : 0) * TN_GROUP_WORDS);
    tn_wait_for_previous();
    tn_release_next();
#pragma unroll
    for (int unit = 0; unit < TN_UNITS; unit++) {
        float values[4][8] = {};
#pragma unroll
        for (int term = TN_LEVEL_TERMS - 1; term >= 0; term--) {
            tn_weights weights;
            tn_unpack(weights, group, unit, term);
#pragma unroll
            for (int i = 0; i < 32; i++) {
                int c = i / 8, pair = i % 8 / 2;
                values[c][i % 8] +=
                    tn_half_of(weights[c / 2][pair / 2][pair % 2 * 2 + c % 2], i % 2);
            }
        }
#pragma unroll
        for (int c = 0; c < 4; c++) {
            long long column = left + lane / 4 * 4 + c;
            long long run =
                ((column * TN_GROUPS + job % TN_GROUPS) * TN_UNITS + unit) * 4 + lane % 4;
            if (column < TN_N)
                ((tn_piece *)TN_UNPACKED)[run] =
                    tn_piece_of(values[c], tn_scale_of(tn_own_last(group, c)));
        }
    }
}
