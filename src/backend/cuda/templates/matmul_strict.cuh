// A step of strict float32 work on Hopper; see tf32.cuh. Three more warps put the rests of a
// stage's weights after those, and the warps that multiply take a apart in their registers.
//
// A warpgroup is off the tensor cores while it does that, and while it adds up a run. So the
// warpgroups take turns there, and one multiplies while the others pause.
#pragma once

#include "hopper_registers.cuh"
#include "matmul_tma.cuh"

enum {
    TN_B_STAGE_BYTES = (1 + TN_STRICT) * TN_B_BYTES,
    TN_REST_WARPS = 3 * TN_STRICT,
    TN_MOST_GROUPS = 3,
};

struct tn_strict_barriers {
    tn_mbarrier rests[TN_STAGES], turn[TN_MOST_GROUPS];
};

// For one thread.
TN_DEVICE void tn_open_strict_barriers(tn_strict_barriers &barriers) {
    for (int i = 0; TN_STRICT && i < TN_STAGES; i++)
        tn_mbarrier_init(&barriers.rests[i], 32 * TN_REST_WARPS);
    for (int i = 0; TN_STRICT && i < TN_MOST_GROUPS; i++) tn_mbarrier_init(&barriers.turn[i], 4);
}

#if TN_STRICT
// For `thread` of the TN_REST_WARPS, each of which then arrives at `done`.
TN_DEVICE void tn_write_rests(unsigned char *b, int thread, tn_mbarrier *done) {
    constexpr int chunks = TN_B_BYTES / 16, threads = 32 * TN_REST_WARPS, together = 4;
    typedef tn_vector<unsigned, 4> chunk;
    chunk *own = (chunk *)b + thread;
#pragma unroll
    for (int first = 0; first < chunks; first += together * threads) {
        chunk held[together];
#pragma unroll
        for (int i = 0, at = first; i < together; i++, at += threads)
            if (at + threads <= chunks || thread < chunks - at) held[i] = own[at];
#pragma unroll
        for (int i = 0, at = first; i < together; i++, at += threads) {
            if (at >= chunks || (at + threads > chunks && thread >= chunks - at)) break;
#pragma unroll
            for (int j = 0; j < 4; j++) held[i].at[j] = tn_rest_of(held[i].at[j]);
            own[chunks + at] = held[i];
        }
    }
    tn_fence_for_copy_engine();
    tn_mbarrier_arrive(done);
}

struct tn_turn {
    int group, phase;
};

TN_DEVICE tn_turn tn_first_turn(int warp) {
    return {warp / 4, warp < 4};
}

// Adds one step's products, for `bands` of 64 rows, in one of `groups` warpgroups.
template <int groups, int bands>
TN_DEVICE void tn_add_step(tn_sums (&sums)[bands], const unsigned char *a, const unsigned char *b,
                           tn_strict_barriers &barriers, tn_ring ring, tn_turn &turn) {
    unsigned long long b_start = tn_describe(b);
    int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
#pragma unroll
    for (int band = 0; band < bands; band++) {
        unsigned heads[TN_SLICES][4];
        tn_left_terms terms[TN_SLICES];
        tn_sums run[1] = {};
#pragma unroll
        for (int slice = 0; slice < TN_SLICES; slice++) {
            tn_load_matrices(heads[slice],
                             a + band * 64 * 128 + tn_swizzled<8>(row, slice * 2 + lane / 16));
            terms[slice] = tn_terms_of(heads[slice]);
        }
#pragma unroll
        for (int i = 0; i < 4 * TN_SLICES; i++) {
            tn_pin(terms[i / 4].rest[i % 4]);
            tn_pin(terms[i / 4].nearest[i % 4]);
        }
        tn_pin_sums(run);
        if (band == 0) tn_mbarrier_wait(&barriers.rests[ring.stage], ring.phase);
        if (groups > 1) tn_mbarrier_wait(&barriers.turn[turn.group], turn.phase);
        turn.phase ^= 1;
        tn_begin_products();
#pragma unroll
        for (int slice = 0; slice < TN_SLICES; slice++) {
            tn_wgmma_from_registers<false>(run[0], terms[slice].rest, b_start + 2 * slice);
            tn_wgmma_from_registers<false>(run[0], terms[slice].nearest,
                                           b_start + TN_B_BYTES / 16 + 2 * slice);
        }
#pragma unroll
        for (int slice = 0; slice < TN_SLICES; slice++)
            tn_wgmma_from_registers<false>(run[0], heads[slice], b_start + 2 * slice);
        tn_commit_products();
        if (groups > 1 && lane == 0)
            tn_mbarrier_arrive(&barriers.turn[turn.group + 1 == groups ? 0 : turn.group + 1]);
        tn_wait_for_products<0>();
        tn_pin_sums(run);
#pragma unroll
        for (int i = 0; i < TN_TILE_N / 2; i++) sums[band][i] += run[0][i];
    }
}
#endif
