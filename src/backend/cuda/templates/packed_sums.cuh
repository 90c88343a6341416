// Sums of a few rows by packed weights. The codes are mma's left operand, and the rows of `a` are
// its right operand, eight at a time. Each group's sums are scaled in float32, so no product of a
// code and a scale is rounded. A float32 `a` is the exact sum of three bfloat16 terms, and levels
// are then TN_LEVEL_TERMS of them.
//
// A group here is at least one unit of 32 codes. Groups of 16 are its TN_HALVES, each of which is
// multiplied with the other's part of `a` made zero.
//
// A block has TN_WARPS_N panels, and TN_WARPS_K warps share out the groups of each.
#pragma once

#include "packed.cuh"

enum {
    TN_UNITS = TN_GROUP / 32, // in which a lane has a run of 8 codes for each of its four columns
    TN_HALF_WORDS = TN_GROUP / TN_HALVES * TN_RUN_WORDS + 8, // counted in tn_words
    TN_GROUP_WORDS = TN_HALVES * TN_HALF_WORDS,
    TN_ROW_TILES = (TN_ROWS + 7) / 8,
    TN_COLUMNS = 32 * TN_WARPS_N,
    TN_PITCH = TN_COLUMNS + 4,
    TN_TERMS = TN_FLOAT32 ? 3 : 1,
};

typedef tn_vector<unsigned, 4> tn_words;

struct tn_group {
    tn_words codes[TN_UNITS][TN_RUN_WORDS], scales[TN_HALVES];
};

// The half that has this lane's run.
TN_DEVICE int tn_own_half() {
    return threadIdx.x % 4 * TN_HALVES / 4;
}

TN_DEVICE tn_group tn_read_group(const tn_words *start) {
    int lane = threadIdx.x % 32;
    tn_group group;
#pragma unroll
    for (int w = 0; w < TN_RUN_WORDS; w++) {
        int word = lane % (4 / TN_HALVES) * TN_RUN_WORDS + w;
        const tn_words *own =
            start + tn_own_half() * TN_HALF_WORDS + word * 8 + tn_staggered(lane / 4 * 4, word) / 4;
#pragma unroll
        for (int u = 0; u < TN_UNITS; u++) group.codes[u][w] = own[32 * TN_RUN_WORDS * u];
    }
#pragma unroll
    for (int h = 0; h < TN_HALVES; h++)
        group.scales[h] = start[(h + 1) * TN_HALF_WORDS - 8 + lane / 4];
    return group;
}

TN_DEVICE unsigned tn_own_last(const tn_group &group, int column) {
    return tn_own_half() ? group.scales[TN_HALVES - 1].at[column] : group.scales[0].at[column];
}

// Two tiles of 16 columns, by two slices of a unit's depth.
typedef unsigned tn_weights[2][2][4];

TN_DEVICE void tn_unpack(tn_weights &weights, const tn_group &group, int unit, int term) {
    constexpr int pairs = 4 / TN_RUN_WORDS; // in a word
#pragma unroll
    for (int c = 0; c < 4; c++) {
        unsigned key = tn_key_of(tn_own_last(group, c), term);
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            unsigned codes = group.codes[unit][pair / pairs].at[c];
            unsigned &made = weights[c / 2][pair / 2][pair % 2 * 2 + c % 2];
            if (!TN_NIBBLES || TN_BFLOAT || pair % 2 == 0) {
                made = tn_code_pair(codes, pair % pairs, key);
            } else {
                // Float16 has room for the nibble where it lies: (1024 + 16 code) / 16 - (64 +
                // zero).
                made = tn_mask_and_flip<0x00f000f0, TN_OFFSET>(codes >> 4 * (pair - 1));
                made = tn_fma_pairs<false>(made, 0x2c002c00,
                                           tn_fma_pairs<false>(key, TN_ONES, 0x63806380));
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

typedef float tn_partial_sums[TN_HALVES][2][4];

// The least terms come first, and products of two that are both slight are left out.
TN_DEVICE void tn_add_piece(tn_partial_sums &parts, const tn_weights &weights, int level_term,
                            tn_piece piece) {
    tn_words terms[TN_TERMS];
    tn_split_terms(terms, piece);
#pragma unroll
    for (int i = 4 * TN_HALVES * level_term; i < 4 * TN_HALVES * TN_TERMS; i++) {
        int half = i / 4 % TN_HALVES;
        const unsigned *b = terms[TN_TERMS - 1 - i / 4 / TN_HALVES].at + (i & 2);
        unsigned b0 = half == tn_own_half() ? b[0] : 0, b1 = half == tn_own_half() ? b[1] : 0;
        if (TN_BFLOAT)
            tn_mma_bfloat16(parts[half][i % 2], weights[i % 2][i / 2 % 2], b0, b1);
        else
            tn_mma_float16(parts[half][i % 2], weights[i % 2][i / 2 % 2], b0, b1);
    }
}

// piece_of(tile, unit) gives a tn_piece.
template <typename F>
TN_DEVICE void tn_add_group(tn_sums &sums, const tn_group &group, bool counts, F piece_of) {
    tn_partial_sums parts[TN_ROW_TILES] = {};
#pragma unroll
    for (int i = 0; i < TN_UNITS * TN_LEVEL_TERMS; i++) {
        int unit = i / TN_LEVEL_TERMS, term = TN_LEVEL_TERMS - 1 - i % TN_LEVEL_TERMS;
        tn_weights weights;
        tn_unpack(weights, group, unit, term);
#pragma unroll
        for (int r = 0; r < TN_ROW_TILES; r++)
            tn_add_piece(parts[r], weights, term, piece_of(r, unit));
    }
#pragma unroll
    for (int i = 0; i < 8 * TN_ROW_TILES * TN_HALVES; i++) {
        int half = i / 8 % TN_HALVES, r = i / 8 / TN_HALVES;
        float scale = tn_scale_of(group.scales[half].at[i % 8 / 2]);
        if (counts) sums[r][i % 8] += parts[r][half][i % 8 / 4][i % 4] * scale;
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
    constexpr int factors = 1 + TN_GATED; // neighbouring columns, that make one result
#pragma unroll 2
    for (int i = factors * threadIdx.x; i < TN_ROWS * TN_COLUMNS; i += factors * TN_THREADS) {
        tn_count row = top + i / TN_COLUMNS, column = left + i % TN_COLUMNS;
        if (row >= TN_M || column >= TN_N) continue;
        float sum[factors] = {};
#pragma unroll
        for (int k = 0; k < factors * TN_WARPS_K; k++)
            sum[k % factors] += tile[(k / factors * TN_ROWS + i / TN_COLUMNS) * TN_PITCH +
                                     i % TN_COLUMNS + k % factors];
        tn_epilogue_0(args, 0, (tn_index)row, (tn_index)column, sum);
#if TN_GATED
        tn_epilogue_1(args, 0, (tn_index)row, (tn_index)column + 1, sum + 1);
        sum[0] *= sum[1];
#endif
        tn_store(args, (tn_index)((row * TN_N + column) / factors), sum[0]);
    }
}
