// Feeds a matmul of a few rows with packed weights, on Hopper. Each warp has a ring of TN_STAGES in
// shared memory, which the copy engine fills with a span of the depth at a time. Where a block
// takes half of a multiprocessor, the next matmul fills its rings while this one ends.
#pragma once

#include "hopper.cuh"
#include "packed_sums.cuh"

enum {
    TN_DEPTH = TN_GROUPS * TN_GROUP,
    TN_SPAN = 128,
    TN_SPANS = (TN_DEPTH + TN_SPAN - 1) / TN_SPAN,
    TN_SPAN_WORDS = TN_SPAN / TN_GROUP * TN_GROUP_WORDS,
    TN_LAST_WORDS = TN_GROUPS * TN_GROUP_WORDS - (TN_SPANS - 1) * TN_SPAN_WORDS,
};

struct tn_ring {
    tn_count top, left; // of the block's tile
    int first;          // the warp's first span; TN_SPANS or more if it has none
    const tn_words *panel;
    tn_words *stages;
    tn_mbarrier *full;
};

// The last span may be short.
TN_DEVICE bool tn_has_unit(int span, int unit) {
    return TN_DEPTH % TN_SPAN == 0 || 32 * unit < TN_DEPTH % TN_SPAN || span < TN_SPANS - 1;
}

TN_DEVICE void tn_fetch_span(const tn_ring &ring, int span, int stage) {
    int bytes = 16 * (span == TN_SPANS - 1 ? TN_LAST_WORDS : TN_SPAN_WORDS);
    tn_mbarrier_expect(ring.full + stage, bytes);
    tn_load_bytes(ring.stages + stage * TN_SPAN_WORDS, ring.panel + span * TN_SPAN_WORDS, bytes,
                  ring.full + stage);
}

TN_DEVICE tn_ring tn_start_ring(const tn_arguments *args) {
    // The shuffle shows the compiler that these addresses are the same in every lane.
    int warp = tn_shuffle((int)threadIdx.x / 32, 0);
    unsigned down = (unsigned)((TN_M + TN_ROWS - 1) / TN_ROWS);
    tn_count panel = blockIdx.x / down * TN_WARPS_N + warp % TN_WARPS_N;
    tn_ring ring = {(tn_count)(blockIdx.x % down) * TN_ROWS,
                    (tn_count)(blockIdx.x / down) * TN_COLUMNS,
                    32 * panel < TN_N ? warp / TN_WARPS_N : TN_SPANS,
                    (const tn_words *)TN_B + panel * TN_GROUPS * TN_GROUP_WORDS,
                    (tn_words *)(tn_shared() + TN_RINGS_AT) + warp * TN_STAGES * TN_SPAN_WORDS,
                    (tn_mbarrier *)(tn_shared() + TN_BARRIERS_AT) + warp * TN_STAGES};
    if (tn_elect()) {
#pragma unroll
        for (int stage = 0; stage < TN_STAGES; stage++) tn_mbarrier_init(ring.full + stage, 1);
        tn_publish_mbarriers();
#pragma unroll
        for (int stage = 0; stage < TN_STAGES; stage++)
            if (ring.first + stage * TN_WARPS_K < TN_SPANS)
                tn_fetch_span(ring, ring.first + stage * TN_WARPS_K, stage);
    }
    tn_warp_barrier();
    return ring;
}

// For each of the warp's spans, calls prepare(span), and then use(span, words) once it has landed.
// The next kernel may start after the last fetch. Much sooner, and its own would get ahead of
// these.
template <typename P, typename U>
TN_DEVICE void tn_walk_ring(const tn_ring &ring, P prepare, U use) {
    if (ring.first + TN_STAGES * TN_WARPS_K >= TN_SPANS) tn_release_next();
#pragma unroll 1
    for (int span = ring.first, stage = 0, parity = 0; span < TN_SPANS; span += TN_WARPS_K) {
        int next = span + TN_STAGES * TN_WARPS_K;
        prepare(span);
        tn_mbarrier_wait(ring.full + stage, parity);
        use(span, ring.stages + stage * TN_SPAN_WORDS);
        tn_warp_barrier();
        if (next < TN_SPANS) {
            if (tn_elect()) tn_fetch_span(ring, next, stage);
            if (next + TN_WARPS_K >= TN_SPANS) tn_release_next();
        }
        if (++stage == TN_STAGES) stage = 0, parity ^= 1;
    }
}
