// One warp's pass over `groups` groups of keys, on mma.sync.
#pragma once

#include "attention_tiles.cuh"

constexpr int TEAM_WARPS = 1; // that must take a pass together
constexpr int KEY_PITCH = key_layout::PITCH, VALUE_PITCH = value_layout::PITCH;

TN_DEVICE void publish_copies() {}

TN_DEVICE void mma(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if (BFLOAT16)
        tn_mma_bfloat16(d, a, b0, b1);
    else
        tn_mma_float16(d, a, b0, b1);
}

template <int groups>
TN_DEVICE void attend(const tn_arguments *args, corner first, warp_memory memory,
                      query_fragments &queries, score_terms &terms, warp_state &state) {
    int lane = threadIdx.x % 32;
    float products[ROW_TILES][4 * groups][4] = {};
    const element *keys = memory.keys + (lane % 8 + lane / 16 * 8) * KEY_PITCH + (lane & 8);
    UNROLLED for (int step = 0; step < DEPTH_STEPS; step++) {
        int kept = KEEPS_QUERIES ? step : 0;
        UNROLLED for (int m = 0; m < ROW_TILES; m++) {
            if (!KEEPS_QUERIES) load_query(queries[m][0], memory.queries, m, step);
        }
        UNROLLED for (int n = 0; n < 2 * groups; n++) {
            unsigned b[4];
            tn_load_matrices(b, keys + 16 * n * KEY_PITCH + 16 * step);
            UNROLLED for (int m = 0; m < ROW_TILES; m++) {
                mma(products[m][2 * n], queries[m][kept], b[0], b[1]);
                mma(products[m][2 * n + 1], queries[m][kept], b[2], b[3]);
            }
        }
    }

    unsigned weights[ROW_TILES][2 * groups][4];
    apply_score<groups>(args, first, terms, memory.scratch, products);
    weigh<groups>(products, state, weights);

    const element *values = memory.values + lane % 16 * VALUE_PITCH + lane / 16 * 8;
    UNROLLED for (int step = 0; step < 2 * groups; step++) {
        UNROLLED for (int n = 0; n < WIDTH_STEPS; n++) {
            unsigned b[4];
            tn_load_matrices_transposed(b, values + 16 * step * VALUE_PITCH + 16 * n);
            UNROLLED for (int m = 0; m < ROW_TILES; m++) {
                mma(state.sums[m][2 * n], weights[m][step], b[0], b[1]);
                mma(state.sums[m][2 * n + 1], weights[m][step], b[2], b[3]);
            }
        }
    }
}
