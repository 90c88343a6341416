// Sums of a few rows by 4-bit weights. The weights are mma's left operand, as whole numbers, and
// the rows of `a` are its right operand, eight at a time. Each group's sums are scaled in float32,
// so no weight is ever rounded. A float32 `a` is the exact sum of three bfloat16 terms.
//
// A block has TN_WARPS_N panels, and TN_WARPS_K warps share out the groups of each.
#pragma once

#include "nibbles.cuh"

enum {
    TN_UNITS = TN_GROUP / 32,      // in which a lane has one word for each of its four columns
    TN_GROUP_WORDS = TN_GROUP + 8, // counted in tn_words
    TN_ROW_TILES = (TN_ROWS + 7) / 8,
    TN_COLUMNS = 32 * TN_WARPS_N,
    TN_PITCH = TN_COLUMNS + 4,
    TN_TERMS = TN_FLOAT32 ? 3 : 1,
};

typedef tn_vector<unsigned, 4> tn_words;

struct tn_group {
    tn_words codes[TN_UNITS], scales;
};

TN_DEVICE tn_group tn_read_group(const tn_words *start) {
    int lane = threadIdx.x % 32;
    const tn_words *own = start + lane % 4 * 8 + tn_staggered(lane / 4 * 4, lane % 4) / 4;
    tn_group group;
#pragma unroll
    for (int u = 0; u < TN_UNITS; u++) group.codes[u] = own[32 * u];
    group.scales = start[TN_GROUP + lane / 4];
    return group;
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

#if TN_FLOAT32
typedef float tn_element;
#else
typedef unsigned short tn_element;
#endif

// A lane's eight elements of one row of `a`, in one unit.
typedef tn_vector<unsigned, 2 * sizeof(tn_element)> tn_piece;

// Where this lane's pieces start, in each tile of rows.
typedef const tn_element *tn_starts[TN_ROW_TILES];

TN_DEVICE void tn_find_starts(const tn_arguments *args, tn_starts &starts, tn_count top) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int r = 0; r < TN_ROW_TILES; r++) {
        tn_count row = top + 8 * r + lane / 4;
        starts[r] = (const tn_element *)TN_A +
                    ((row < TN_M ? row : TN_M - 1) * TN_GROUPS * TN_GROUP + lane % 4 * 8);
    }
}

TN_DEVICE void tn_split_terms(tn_words (&terms)[TN_TERMS], tn_piece piece) {
#if TN_FLOAT32
#pragma unroll
    for (int i = 0; i < 4 * TN_TERMS; i++) {
        unsigned *pair = piece.at + i % 4 * 2;
        terms[i / 4].at[i % 4] = tn_pick_bytes(pair[0], pair[1], 0x7632);
#pragma unroll
        for (int j = 0; j < 2; j++)
            pair[j] = tn_float_to_float32(tn_float32_to_float(pair[j]) -
                                          tn_float32_to_float(pair[j] & 0xffff0000u));
    }
#else
    terms[0] = piece;
#endif
}

// sums[tile][2 * column + row], for this lane's four columns and two of each tile's rows.
typedef float tn_sums[TN_ROW_TILES][8];

// piece_of(tile, unit) gives a tn_piece.
template <typename F>
TN_DEVICE void tn_add_group(tn_sums &sums, const tn_group &group, bool counts, F piece_of) {
    float parts[TN_ROW_TILES][2][4] = {};
#pragma unroll
    for (int u = 0; u < TN_UNITS; u++) {
        tn_weights weights;
        tn_unpack(weights, group.codes[u], group.scales);
#pragma unroll
        for (int r = 0; r < TN_ROW_TILES; r++) {
            tn_words terms[TN_TERMS];
            tn_split_terms(terms, piece_of(r, u));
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

// Adds up the warps' sums in shared memory, and stores the block's rows.
TN_DEVICE void tn_finish_sums(const tn_arguments *args, const tn_sums &sums, tn_count top,
                              tn_count left) {
    int lane = threadIdx.x % 32, warp_n = threadIdx.x / 32 % TN_WARPS_N;
    int warp_k = threadIdx.x / 32 / TN_WARPS_N;
    float *tile = (float *)tn_shared();
#pragma unroll
    for (int i = 0; i < 2 * TN_ROW_TILES; i++) {
        tn_vector<float, 4> four;
#pragma unroll
        for (int c = 0; c < 4; c++) four.at[c] = sums[i / 2][2 * c + i % 2];
        int row = i / 2 * 8 + lane % 4 * 2 + i % 2, column = 32 * warp_n + lane / 4 * 4;
        if (row < TN_ROWS)
            *(tn_vector<float, 4> *)(tile + (warp_k * TN_ROWS + row) * TN_PITCH + column) = four;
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
