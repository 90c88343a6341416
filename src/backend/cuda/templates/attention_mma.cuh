// One warp's pass over `groups` groups of keys, on mma.sync.
#pragma once

#include "attention_caches.cuh"
#include "attention_relative.cuh"

constexpr int TEAM_WARPS = 1;                       // that must take a pass together
constexpr int RUN_STEPS = STRICT ? 4 : DEPTH_STEPS; // see tf32.cuh
constexpr int VALUE_PITCH = value_layout::PITCH;

TN_DEVICE void publish_copies(const element *, element *) {}

template <int steps>
TN_DEVICE void mix_halves(const element *values, const unsigned (&weights)[ROW_TILES][steps][4],
                          warp_state &state) {
    int lane = threadIdx.x % 32;
    values += lane % 16 * VALUE_PITCH + lane / 16 * 8;
    UNROLLED for (int step = 0; step < steps; step++) {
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

// ldmatrix cannot transpose floats. A thread reads the values of the two keys whose weights it has,
// in two columns. So of every two tiles of sums, the first has the even columns.
template <int steps>
TN_DEVICE void mix_floats(const element *values, const unsigned (&weights)[ROW_TILES][steps][4],
                          warp_state &state) {
    typedef tn_vector<element, 2> two;
    int lane = threadIdx.x % 32;
    values += lane % 4 * 2 * VALUE_PITCH + lane / 4 * 2;
    UNROLLED for (int n = 0; n < WIDTH_STEPS; n++) {
        float run[2 * ROW_TILES][4] = {};
        UNROLLED for (int step = 0; step < steps; step++) {
            const element *own = values + 8 * step * VALUE_PITCH + 16 * n;
            two first = *(const two *)own, second = *(const two *)(own + VALUE_PITCH);
            UNROLLED for (int i = 0; i < 2 * ROW_TILES; i++) {
                mma(STRICT ? run[i] : state.sums[i / 2][2 * n + i % 2], weights[i / 2][step],
                    first.at[i % 2], second.at[i % 2]);
            }
        }
        UNROLLED for (int i = 0; STRICT && i < 8 * ROW_TILES; i++) {
            state.sums[i / 8][2 * n + i / 4 % 2][i % 4] += run[i / 4][i % 4];
        }
    }
}

template <int groups, bool surveys>
TN_DEVICE void attend(const tn_arguments *args, corner first, warp_memory memory,
                      query_fragments &queries, score_terms &terms, warp_state &state) {
    float products[ROW_TILES][4 * groups][4] = {};
    if constexpr (KEY_CODES > 1) multiply_key_codes(memory, queries, products);
    if constexpr (key_format::BITS == 32) multiply_key_floats(memory, queries, products);
    UNROLLED for (int start = 0; !KEY_TABLE && key_format::BITS == 16 && start < DEPTH_STEPS;
                  start += RUN_STEPS) {
        float run[ROW_TILES][4 * groups][4] = {};
        UNROLLED for (int step = start; step < start + RUN_STEPS && step < DEPTH_STEPS; step++) {
            int kept = refresh_queries(queries, memory, step);
            UNROLLED for (int n = 0; n < 2 * groups; n++) {
                unsigned keys[4];
                multiply_keys(memory, queries, kept, step, n, keys, start ? run : products);
            }
        }
        UNROLLED for (int i = 0; start && i < 16 * groups * ROW_TILES; i++) {
            int m = i / (16 * groups), n = i / 4 % (4 * groups);
            products[m][n][i % 4] += run[m][n][i % 4];
        }
    }
    UNROLLED for (int g = 0; g < groups; g++) {
        if constexpr (KEY_TABLE) multiply_with_key_term(memory, queries, g, products);
        if constexpr (QUERY_TABLE) add_query_term(memory, queries, g, products);
    }

    unsigned weights[ROW_TILES][GROUP_STEPS * groups][4];
    apply_score<groups>(args, first, terms, memory.scratch, products);
    weigh<groups, surveys>(args, products, state, weights);
    if (surveys) return;
    if constexpr (VALUE_CODES > 1)
        mix_codes(memory.values, weights, state);
    else if constexpr (value_format::BITS == 32)
        mix_rounded(memory.values, weights, state);
    else if (FLOATS)
        mix_floats(memory.values, weights, state);
    else
        mix_halves(memory.values, weights, state);
}
