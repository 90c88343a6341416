// The sums of packed_sums.cuh, on weights that packed_ring.cuh brings.
#pragma once

#include "packed_ring.cuh"

// A lane's share of `a` in one span.
struct tn_pieces {
    tn_piece at[TN_ROW_TILES][4];
};

TN_DEVICE tn_pieces tn_fetch_pieces(const tn_starts &starts, int span) {
    if (span >= TN_SPANS) span = TN_SPANS - 1;
    tn_pieces pieces;
#pragma unroll
    for (int i = 0; i < 4 * TN_ROW_TILES; i++) {
        int offset = span * TN_SPAN + (tn_has_unit(span, i % 4) ? i % 4 * 32 : 0);
        pieces.at[i / 4][i % 4] = *(const tn_piece *)(starts[i / 4] + offset);
    }
    return pieces;
}

TN_KERNEL(TN_THREADS, TN_RESIDENT_BLOCKS) {
    tn_ring ring = tn_start_ring(args);
    tn_starts starts;
    tn_find_starts(args, starts, ring.top);
    tn_wait_for_previous();

    tn_sums sums = {};
    tn_pieces now, later = tn_fetch_pieces(starts, ring.first);
    auto prepare = [&](int span) {
        now = later;
        later = tn_fetch_pieces(starts, span + TN_WARPS_K);
    };
    tn_walk_ring(ring, prepare, [&](int span, const tn_words *words) {
#pragma unroll
        for (int first = 0; first < 4; first += TN_UNITS, words += TN_GROUP_WORDS)
            tn_add_group(sums, tn_read_group(words), tn_has_unit(span, first),
                         [&](int tile, int unit) { return now.at[tile][first + unit]; });
    });
    tn_finish_sums(args, sums, ring.top, ring.left);
}
