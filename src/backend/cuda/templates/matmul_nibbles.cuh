// A matmul with 4-bit weights, for few rows or for a GPU without wgmma. Weights go from
// memory straight to the registers of mma's left operand, as whole numbers, and the rows of `a` are
// its right operand, eight at a time. Each group's sums are scaled in float32, so no weight is ever
// rounded. A float32 `a` is the exact sum of three bfloat16 terms.
//
// A block has TN_WARPS_N panels, and TN_WARPS_K warps share out the groups of each.
#pragma once

#include "next_weights.cuh"
#include "nibbles.cuh"

enum {
    TN_UNITS = TN_GROUP / 32,          // in which a lane has one word for each of its four columns
    TN_GROUP_LINES = TN_GROUP / 8 + 1, // of 128 bytes
    TN_ROWS = 8 * TN_ROW_TILES,
    TN_COLUMNS = 32 * TN_WARPS_N,
    TN_PITCH = TN_COLUMNS + 4,
    TN_TERMS = TN_FLOAT32 ? 3 : 1,
};

typedef tn_vector<unsigned, 4> tn_words;

struct tn_group {
    tn_words codes[TN_UNITS], scales;
};

TN_DEVICE tn_group tn_fetch_group(const tn_words *panel, int group) {
    int lane = threadIdx.x % 32;
    const tn_words *own =
        panel + (group < TN_GROUPS ? group : TN_GROUPS - 1) * (TN_GROUP + 8) + lane / 4;
    tn_group fetched;
#pragma unroll
    for (int u = 0; u < TN_UNITS; u++) fetched.codes[u] = own[(4 * u + lane % 4) * 8];
    fetched.scales = own[TN_GROUP];
    return fetched;
}

// Two tiles of 16 columns, by two slices of a unit's depth.
typedef unsigned tn_weights[2][2][4];

TN_DEVICE void tn_unpack(tn_weights &weights, const tn_words &codes, const tn_words &scales) {
#pragma unroll
    for (int c = 0; c < 4; c++) {
        unsigned minus_zero = tn_minus_zero_of(scales.at[c]);
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            unsigned &made = weights[c / 2][pair / 2][pair % 2 * 2 + c % 2];
            if (TN_BFLOAT || pair % 2 == 0) {
                made = tn_code_pair(codes.at[c], pair, minus_zero);
            } else {
                // Float16 has room for the nibble where it lies: (1024 + 16 code) / 16 - (64 +
                // zero).
                made = tn_mask_and_set<0x00f000f0, TN_OFFSET>(codes.at[c] >> 4 * (pair - 1));
                made = tn_fma_pairs<false>(made, 0x2c002c00,
                                           tn_fma_pairs<false>(minus_zero, TN_ONES, 0x63806380));
            }
        }
    }
}

// Eight elements of `a`, in pairs.
TN_DEVICE void tn_fetch_terms(const tn_arguments *args, tn_words (&terms)[TN_TERMS], tn_count start,
                              int offset) {
#if TN_FLOAT32
    tn_vector<float, 8> x = *(const tn_vector<float, 8> *)((const float *)TN_A + start + offset);
#pragma unroll
    for (int i = 0; i < 4 * TN_TERMS; i++) {
        float *pair = x.at + i % 4 * 2;
        unsigned low = tn_float_to_float32(pair[0]), high = tn_float_to_float32(pair[1]);
        terms[i / 4].at[i % 4] = tn_pick_bytes(low, high, 0x7632);
        pair[0] -= tn_float32_to_float(low & 0xffff0000u);
        pair[1] -= tn_float32_to_float(high & 0xffff0000u);
    }
#else
    terms[0] = *(const tn_words *)((const unsigned short *)TN_A + start + offset);
#endif
}

// sums[tile][2 * column + row], for this lane's four columns and two of each tile's rows.
typedef float tn_sums[TN_ROW_TILES][8];

TN_DEVICE void tn_add_group(const tn_arguments *args, tn_sums &sums, const tn_group &group,
                            const tn_count (&starts)[TN_ROW_TILES], int depth, bool counts) {
    float parts[TN_ROW_TILES][2][4] = {};
#pragma unroll
    for (int u = 0; u < TN_UNITS; u++) {
        tn_weights weights;
        tn_unpack(weights, group.codes[u], group.scales);
#pragma unroll
        for (int r = 0; r < TN_ROW_TILES; r++) {
            tn_words terms[TN_TERMS];
            tn_fetch_terms(args, terms, starts[r] + depth, 32 * u);
#pragma unroll
            for (int i = 0; i < 4 * TN_TERMS; i++) {
                const unsigned *b = terms[TN_TERMS - 1 - i / 4].at + (i & 2);
                if (TN_BFLOAT)
                    tn_mma_bfloat16(parts[r][i % 2], weights[i % 2][i / 2 % 2], b[0], b[1]);
                else
                    tn_mma_float16(parts[r][i % 2], weights[i % 2][i / 2 % 2], b[0], b[1]);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 8 * TN_ROW_TILES; i++) {
        float scale = tn_scale_of(group.scales.at[i % 8 / 2]);
        if (counts) sums[i / 8][i % 8] += parts[i / 8][i % 8 / 4][i % 4] * scale;
    }
}

TN_KERNEL(TN_THREADS, TN_RESIDENT_BLOCKS) {
    tn_release_next();
    int lane = threadIdx.x % 32, warp_n = threadIdx.x / 32 % TN_WARPS_N;
    int warp_k = threadIdx.x / 32 / TN_WARPS_N;
    tn_count down = (TN_M + TN_ROWS - 1) / TN_ROWS;
    tn_count top = blockIdx.x % down * TN_ROWS, left = blockIdx.x / down * TN_COLUMNS;
    tn_count own = left + 32 * warp_n < TN_N ? left / 32 + warp_n : 0;
    const tn_words *panel = (const tn_words *)TN_B + own * TN_GROUPS * (TN_GROUP + 8);

    tn_group ring[TN_AHEAD];
#pragma unroll
    for (int i = 0; i < TN_AHEAD; i++) ring[i] = tn_fetch_group(panel, warp_k + i * TN_WARPS_K);
#if TN_PREFETCHES
        // Memory then streams at its own pace, however few groups the registers hold.
#pragma unroll 1
    for (int line = threadIdx.x + TN_AHEAD * TN_WARPS_K * TN_GROUP_LINES;
         line < TN_GROUPS * TN_GROUP_LINES; line += TN_THREADS)
        tn_prefetch_line(panel + 8 * line);
#endif
    tn_count starts[TN_ROW_TILES];
#pragma unroll
    for (int r = 0; r < TN_ROW_TILES; r++) {
        tn_count row = top + 8 * r + lane / 4;
        starts[r] = (row < TN_M ? row : TN_M - 1) * TN_GROUPS * TN_GROUP + lane % 4 * 8;
    }
    tn_wait_for_previous();

    // A round has no branch around its loads of `a`, so they are all in flight together.
    tn_sums sums = {};
#pragma unroll 1
    for (int first = warp_k; first < TN_GROUPS; first += TN_AHEAD * TN_WARPS_K) {
#pragma unroll
        for (int i = 0; i < TN_AHEAD; i++) {
            int group = first + i * TN_WARPS_K, next = group + TN_AHEAD * TN_WARPS_K;
            bool counts = TN_GROUPS % (TN_AHEAD * TN_WARPS_K) == 0 || group < TN_GROUPS;
            tn_group current = ring[i];
            if (TN_AHEAD == 1 && next < TN_GROUPS) ring[i] = tn_fetch_group(panel, next);
            tn_add_group(args, sums, current, starts, counts ? group * TN_GROUP : 0, counts);
            if (TN_AHEAD > 1 && next < TN_GROUPS) ring[i] = tn_fetch_group(panel, next);
        }
    }
    // With one tile of rows, memory has no time to spare.
    if (TN_ROW_TILES > 1 && threadIdx.x == 0) tn_prefetch_next_weights(args);

    float *tile = (float *)tn_shared();
#pragma unroll
    for (int i = 0; i < 2 * TN_ROW_TILES; i++) {
        tn_vector<float, 4> four;
#pragma unroll
        for (int c = 0; c < 4; c++) four.at[c] = sums[i / 2][2 * c + i % 2];
        int row = warp_k * TN_ROWS + i / 2 * 8 + lane % 4 * 2 + i % 2;
        *(tn_vector<float, 4> *)(tile + row * TN_PITCH + 32 * warp_n + lane / 4 * 4) = four;
    }
    tn_barrier();
#pragma unroll 2
    for (int i = threadIdx.x; i < TN_ROWS * TN_COLUMNS; i += TN_THREADS) {
        tn_count row = top + i / TN_COLUMNS, column = left + i % TN_COLUMNS;
        if (row >= TN_M || column >= TN_N) continue;
        float sum = 0;
#pragma unroll
        for (int k = 0; k < TN_WARPS_K; k++)
            sum += tile[(k * TN_ROWS + i / TN_COLUMNS) * TN_PITCH + i % TN_COLUMNS];
        tn_epilogue(args, 0, (tn_index)row, (tn_index)column, &sum);
        tn_store(args, (tn_index)(row * TN_N + column), sum);
    }
}
