// One warp's pass over `groups` groups of keys, on mma.sync.
#pragma once

#include "attention_relative.cuh"

constexpr int TEAM_WARPS = 1; // that must take a pass together
constexpr int VALUE_PITCH = value_layout::PITCH;

TN_DEVICE void publish_copies() {}

template <int groups, bool surveys>
TN_DEVICE void attend(const tn_arguments *args, corner first, warp_memory memory,
                      query_fragments &queries, score_terms &terms, warp_state &state) {
    int lane = threadIdx.x % 32;
    float products[ROW_TILES][4 * groups][4] = {};
    UNROLLED for (int step = 0; !KEY_TABLE && step < DEPTH_STEPS; step++) {
        int kept = refresh_queries(queries, memory, step);
        UNROLLED for (int n = 0; n < 2 * groups; n++) {
            unsigned keys[4];
            multiply_keys(memory, queries, kept, step, n, keys, products);
        }
    }
    UNROLLED for (int g = 0; g < groups; g++) {
        if constexpr (KEY_TABLE) multiply_with_key_term(memory, queries, g, products);
        if constexpr (QUERY_TABLE) add_query_term(memory, queries, g, products);
    }

    unsigned weights[ROW_TILES][2 * groups][4];
    apply_score<groups>(args, first, terms, memory.scratch, products);
    weigh<groups, surveys>(args, products, state, weights);
    if (surveys) return;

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
