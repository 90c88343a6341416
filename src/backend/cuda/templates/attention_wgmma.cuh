// One warpgroup's pass over `groups` groups of keys, on wgmma. The left operands are in registers,
// so each key and value is read from shared memory once for all 64 rows.
#pragma once

#include "attention_tiles.cuh"
#include "hopper_registers.cuh"

constexpr int TEAM_WARPS = 4; // that must take a pass together
constexpr int PANEL_BYTES = 128 * TILE_KEYS;

static_assert(ROW_TILES == 1 && KEY_WARPS == 1 && ROW_WARPS % 4 == 0, "warps are rows of 16");

TN_DEVICE void publish_copies(const element *, element *) {
    tn_fence_for_copy_engine();
}

template <int tiles> TN_DEVICE void pin(float (&sums)[tiles][4]) {
    UNROLLED for (int i = 0; i < 4 * tiles; i++) tn_pin(sums[i / 4][i % 4]);
}

template <int groups, bool surveys>
TN_DEVICE void attend(const tn_arguments *args, corner first, warp_memory memory, query_fragments &,
                      score_terms &terms, warp_state &state) {
    float products[1][4 * groups][4];
    unsigned long long keys = tn_describe(memory.keys), values = tn_describe(memory.values);
    // They are loaded anew for each pass. Where an operand of wgmma stays in registers around a
    // loop, ptxas 13.0 can take it for dead after its first use, and overwrite it.
    unsigned queries[DEPTH_STEPS][4];
    UNROLLED for (int step = 0; step < DEPTH_STEPS; step++) {
        load_query(queries[step], memory.queries, 0, step);
    }
    tn_begin_products();
    UNROLLED for (int step = 0; step < DEPTH_STEPS; step++) {
        tn_wgmma_from_registers<4 * groups, BFLOAT16, false>(
            products[0], queries[step], keys + (step / 4 * PANEL_BYTES + step % 4 * 32) / 16,
            step > 0);
    }
    tn_commit_products();
    tn_wait_for_products<0>();
    pin(products[0]);

    unsigned weights[1][2 * groups][4];
    apply_score<groups>(args, first, terms, memory.scratch, products);
    weigh<groups, surveys>(args, products, state, weights);
    if (surveys) return;

    pin(state.sums[0]);
    UNROLLED for (int i = 0; i < 8 * groups; i++) tn_pin(weights[0][i / 4][i % 4]);
    tn_begin_products();
    UNROLLED for (int step = 0; step < 2 * groups; step++) {
        UNROLLED for (int panel = 0; panel < WIDTH_STEPS / 4; panel++) {
            tn_wgmma_from_registers<8, BFLOAT16, true>(
                state.sums[0] + 8 * panel, weights[0][step],
                values + (panel * PANEL_BYTES + step * 16 * 128) / 16, true);
        }
    }
    tn_commit_products();
    tn_wait_for_products<0>();
    pin(state.sums[0]);
}
