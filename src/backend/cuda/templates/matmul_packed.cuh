// A matmul with packed weights, for few rows or for a GPU without wgmma. Weights go from memory
// straight to registers.
#pragma once

#include "next_weights.cuh"
#include "packed_sums.cuh"

enum { TN_GROUP_LINES = TN_GROUP_WORDS / 8 }; // of 128 bytes

TN_DEVICE tn_group tn_fetch_group(const tn_words *panel, int group) {
    return tn_read_group(panel + (group < TN_GROUPS ? group : TN_GROUPS - 1) * TN_GROUP_WORDS);
}

TN_KERNEL(TN_THREADS, TN_RESIDENT_BLOCKS) {
    tn_release_next();
    int warp_n = threadIdx.x / 32 % TN_WARPS_N, warp_k = threadIdx.x / 32 / TN_WARPS_N;
    tn_count down = (TN_M + TN_ROWS - 1) / TN_ROWS;
    tn_count top = blockIdx.x % down * TN_ROWS, left = blockIdx.x / down * TN_COLUMNS;
    tn_count own = left + 32 * warp_n < TN_N ? left / 32 + warp_n : 0;
    const tn_words *panel = (const tn_words *)TN_B + own * TN_GROUPS * TN_GROUP_WORDS;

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
    tn_starts starts;
    tn_find_starts(args, starts, top);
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
            tn_add_group(sums, current, counts, [&](int tile, int unit) {
                return *(const tn_piece *)(starts[tile] + (counts ? group * TN_GROUP : 0) +
                                           32 * unit);
            });
            if (TN_AHEAD > 1 && next < TN_GROUPS) ring[i] = tn_fetch_group(panel, next);
        }
    }
    // With one tile of rows, memory has no time to spare.
    if (TN_ROW_TILES > 1 && threadIdx.x == 0) tn_prefetch_next_weights(args);
    tn_finish_sums(args, sums, top, left);
}
