// A matmul of one or two float16 rows with 4-bit weights. Unpacking, not memory, bounds the other
// kernels for these, and this one takes about half of their instructions.
//
// A code is used as it lies: under a mask, it is a subnormal float16. Its zero point is taken off
// afterwards, times the sum of the unit's elements of `a`. Lane l has the whole of a span's unit
// l % 4, and mma's right operand is zero but for that unit's two columns. So four units' sums stay
// apart, and each lane scales only its own.
#pragma once

#include "packed_ring.cuh"

enum { TN_PIECES = TN_DEPTH / 8, TN_HELD_PIECES = 16 * TN_SPANS + 4 };

// Each row of `a`, and then each unit's sums of two rows.
TN_DEVICE tn_words *tn_held_row(int row) {
    return (tn_words *)(tn_shared() + TN_HELD_AT) + row * TN_HELD_PIECES;
}

TN_DEVICE float *tn_totals(int unit) {
    return (float *)tn_held_row(TN_ROWS) + TN_ROWS * unit;
}

TN_DEVICE float tn_total_of(const tn_words &piece) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        total += tn_float16_to_float((unsigned short)(piece.at[i / 2] >> i % 2 * 16));
    return total;
}

// A lane starts at the word that has its unit's number, which keeps its reads of codes out of its
// neighbours' banks. Pieces are held in that order, each with its even pairs first.
TN_DEVICE void tn_hold_rows(const tn_arguments *args, tn_count top) {
    constexpr int all = TN_ROWS * TN_PIECES, turns = (all + TN_THREADS - 1) / TN_THREADS;
    constexpr int batch = turns < 8 ? turns : 8;
#pragma unroll 1
    for (int first = 0; first < all; first += batch * TN_THREADS) {
        tn_words pieces[batch] = {};
#pragma unroll
        for (int k = 0; k < batch; k++) {
            unsigned i = first + k * TN_THREADS + threadIdx.x;
            if (i < all && top + i / TN_PIECES < TN_M)
                pieces[k] = ((const tn_words *)TN_A)[top * TN_PIECES + i];
        }
#pragma unroll
        for (int k = 0; k < batch; k++) {
            unsigned i = first + k * TN_THREADS + threadIdx.x;
            unsigned row = i / TN_PIECES, unit = i % TN_PIECES / 4;
            float total = tn_total_of(pieces[k]);
            total += tn_shuffle_xor(total, 1);
            total += tn_shuffle_xor(total, 2);
            if (i >= all) continue;
            const unsigned *pairs = pieces[k].at;
            tn_held_row(row)[4 * unit + (i - unit) % 4] = {
                {pairs[0], pairs[2], pairs[1], pairs[3]}};
            if (i % 4 == 0) tn_totals(unit)[row] = total;
        }
    }
}

// The codes times 2^-24, or 2^-20 for an odd pair.
TN_DEVICE unsigned tn_raw_pair(unsigned codes, int pair) {
    return codes >> pair / 2 * 8 & (pair % 2 ? 0x00f000f0 : 0x000f000f);
}

// parts[odd][tile] is over the even or the odd pairs.
typedef float tn_parts[2][2][4];

TN_DEVICE void tn_add_word(tn_parts &parts, tn_words codes, const tn_words &piece) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int odd = i / 2, tile = i % 2;
        unsigned weights[4];
#pragma unroll
        for (int k = 0; k < 4; k++)
            weights[k] = tn_raw_pair(codes.at[2 * tile + k % 2], k / 2 * 2 + odd);
        tn_mma_float16(parts[odd][tile], weights, piece.at[2 * odd], piece.at[2 * odd + 1]);
    }
}

TN_DEVICE void tn_add_parts(tn_sums &sums, const tn_parts &parts, tn_words scales,
                            const float *totals) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
        if (i % 2 == TN_ROWS) continue;
        unsigned last = scales.at[i / 2];
        float raised = tn_float32_to_float(tn_mask_and_flip<15, 0x4b000000>(last));
        float sum = (0x1p23f - raised) * totals[i % 2];
        sum += parts[0][i / 4][i % 4] * 0x1p24f;
        sum += parts[1][i / 4][i % 4] * 0x1p20f;
        sums[0][i] += sum * tn_scale_of(last);
    }
}

// A lane's offsets within a span, in bytes. `pieces` is negative if its right operand is zero.
struct tn_places {
    int unit, codes[4], scales, pieces;
};

// The assembler would otherwise work it out again for each span, at a quarter of the loop's cost.
TN_DEVICE int tn_kept(int x) {
    return tn_shuffle(x, threadIdx.x % 32);
}

TN_DEVICE tn_places tn_find_places() {
    int lane = threadIdx.x % 32, unit = lane % 4, row = lane / 4 % 2;
    int group = unit / TN_UNITS * TN_GROUP_WORDS;
    bool has_pieces = lane / 8 == unit && row < TN_ROWS;
    tn_places places = {tn_kept(unit),
                        {},
                        tn_kept(16 * (group + TN_GROUP + lane / 4)),
                        tn_kept(has_pieces ? 16 * (row * TN_HELD_PIECES + 4 * unit) : -1)};
#pragma unroll
    for (int step = 0; step < 4; step++) {
        int word = unit % TN_UNITS * 4 + (unit + step) % 4;
        places.codes[step] =
            tn_kept(16 * (group + 8 * word) + 4 * tn_staggered(lane / 4 * 4, word));
    }
    return places;
}

TN_DEVICE tn_words tn_words_at(const tn_words *start, int bytes) {
    return *(const tn_words *)((const char *)start + bytes);
}

TN_KERNEL(TN_THREADS, TN_RESIDENT_BLOCKS) {
    tn_ring ring = tn_start_ring(args);
    tn_places places = tn_find_places();
    tn_wait_for_previous();
    tn_hold_rows(args, ring.top);
    tn_barrier();

    tn_sums sums = {};
    tn_words pieces[4] = {};
    auto prepare = [&](int span) {
#pragma unroll
        for (int step = 0; step < 4; step++)
            if (places.pieces >= 0)
                pieces[step] = tn_words_at(tn_held_row(0) + 16 * span + step, places.pieces);
    };
    tn_walk_ring(ring, prepare, [&](int span, const tn_words *words) {
        tn_parts parts = {};
#pragma unroll
        for (int step = 0; step < 4; step++)
            tn_add_word(parts, tn_words_at(words, places.codes[step]), pieces[step]);
        if (tn_has_unit(span, places.unit))
            tn_add_parts(sums, parts, tn_words_at(words, places.scales),
                         tn_totals(4 * span + places.unit));
    });
#pragma unroll
    for (int i = 0; i < 16; i++)
        if (i % 2 < TN_ROWS) sums[0][i % 8] += tn_shuffle_xor(sums[0][i % 8], 1 + i / 8);
    tn_finish_sums(args, sums, ring.top, ring.left);
}
