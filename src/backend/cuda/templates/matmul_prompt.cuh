// Matmul and convolution on Hopper, for latency: when there is about one small tile for each
// multiprocessor. A block fetches as much of the weights as TN_STAGES holds while the previous
// kernel still runs, so that only a is left to wait for. If that is all of them, a may have a
// shorter ring, of TN_A_STAGES.
//
// In a cluster, TN_SPLIT blocks divide a tile's depth. Each sends its sums straight into the shared
// memory of the block that finishes those rows, which adds them in a fixed order.
#pragma once

#include "matmul_strict.cuh"

enum {
    TN_WARPS = TN_TILE_M / 16,                            // that multiply; one more fetches
    TN_MOST_STEPS = (TN_STEPS + TN_SPLIT - 1) / TN_SPLIT, // of one block
    TN_ROUNDS = (TN_MOST_STEPS + TN_STAGES - 1) / TN_STAGES,
    TN_REUSES_STAGES = TN_A_STAGES != TN_MOST_STEPS,
    // Sums move in quads, as a thread holds them: two columns of two rows that are eight apart.
    TN_QUADS_ACROSS = TN_TILE_N / 2,
    TN_QUAD_ROWS = TN_TILE_M / 2 / TN_SPLIT, // that one block finishes
    TN_QUADS = TN_QUAD_ROWS * TN_QUADS_ACROSS,
    TN_THREAD_QUADS = (TN_QUADS + 32 * TN_WARPS - 1) / (32 * TN_WARPS),
    TN_SUMS_BYTES = TN_TILE_M * TN_TILE_N * 4,
    TN_RINGS_BYTES = TN_A_STAGES * TN_A_BYTES + TN_STAGES * TN_B_STAGE_BYTES,
    // Sums from other blocks may arrive while the rings are in use. A block's own come after.
    TN_SUMS_START = TN_SPLIT == 1 ? 0 : TN_RINGS_BYTES,
    TN_SUMS_END = TN_SUMS_START + TN_SUMS_BYTES,
};

struct tn_barriers {
    tn_mbarrier full[TN_STAGES], empty[TN_STAGES], sums;
    tn_strict_barriers strict;
};

TN_DEVICE tn_barriers *tn_block_barriers() {
    return (tn_barriers *)(tn_shared() +
                           (TN_SUMS_END > TN_RINGS_BYTES ? TN_SUMS_END : TN_RINGS_BYTES));
}

TN_DEVICE unsigned char *tn_a_stage(int stage) {
    return tn_shared() + stage % TN_A_STAGES * TN_A_BYTES;
}

TN_DEVICE unsigned char *tn_b_stage(int stage) {
    return tn_shared() + TN_A_STAGES * TN_A_BYTES + stage * TN_B_STAGE_BYTES;
}

// Laid out so that neither a warp that writes nor one that reads meets a bank twice.
TN_DEVICE tn_sum *tn_quad(unsigned split, unsigned row, unsigned across) {
    unsigned group = across / 4;
    unsigned place = (group * TN_QUAD_ROWS + (row ^ group % 2)) * 4 + across % 4;
    return (tn_sum *)(tn_shared() + TN_SUMS_START) + (split * TN_QUADS + place) * 4;
}

// Whether the block has this step. All but the last are known when compiling.
TN_DEVICE bool tn_has_step(int step, int count) {
    return step < TN_STEPS / TN_SPLIT || step < count;
}

TN_DEVICE void tn_start_step(const tn_arguments *args, const tn_source &source, int step,
                             int stage) {
    tn_mbarrier *full = &tn_block_barriers()->full[stage];
    tn_mbarrier_expect(full, TN_A_BYTES + TN_B_BYTES);
    tn_fetch_b<false, TN_TILE_N>(args, source, step, tn_b_stage(stage), full, 0);
}

// A step is over so soon that a loop's own arithmetic would show, so each round is unrolled.
TN_DEVICE void tn_produce(const tn_arguments *args, const tn_tile &tile, int first, int count) {
    tn_barriers *barriers = tn_block_barriers();
    tn_source source = tn_source_of(args, tile.batch, tile.row, tile.column);
    tn_prefetch_map(&args->maps[0]);
#if TN_LEFT_PARTS
    for (int i = 1; i < TN_LEFT_PARTS; i++) tn_prefetch_map(&args->maps[TN_PART_MAPS + i]);
#endif
    if (!TN_B_FIXED) tn_wait_for_previous();
#pragma unroll 1
    for (int step = 0; step < tn_lesser<int>(TN_STAGES, count); step++)
        tn_start_step(args, source, first + step, step);
#pragma unroll 1
    for (int step = TN_STAGES; TN_B_FIXED && tile.row == 0 && step < count; step++)
        tn_prefetch_b(args, source, first + step);
    if (TN_B_FIXED) tn_wait_for_previous();
    if (TN_PAIRED) tn_release_next();
#pragma unroll 1
    for (int round = 0; round < TN_ROUNDS; round++) {
#pragma unroll
        for (int stage = 0; stage < TN_STAGES; stage++) {
            int step = round * TN_STAGES + stage;
            if (!tn_has_step(step, count)) break;
            if (round > 0) {
                tn_mbarrier_wait(&barriers->empty[stage], (round - 1) % 2);
                tn_start_step(args, source, first + step, stage);
            } else if (stage >= TN_A_STAGES) {
                tn_mbarrier_wait(&barriers->empty[stage - TN_A_STAGES], 0);
            }
            tn_fetch_a<false>(args, source, first + step, tn_a_stage(stage), &barriers->full[stage],
                              0);
        }
    }
    tn_prefetch_next_weights(args);
}

#if TN_STRICT
TN_DEVICE void tn_provide_rests(int count, int thread) {
    tn_barriers *barriers = tn_block_barriers();
    tn_ring ring = {0, 0};
    tn_wait_for_previous();
#pragma unroll 1
    for (int step = 0; step < count; step++, tn_advance(ring)) {
        tn_mbarrier_wait(&barriers->full[ring.stage], ring.phase);
        tn_write_rests(tn_b_stage(ring.stage), thread, &barriers->strict.rests[ring.stage]);
    }
}

TN_DEVICE void tn_multiply_steps(tn_sums (&sums)[1], int count, int warp) {
    tn_barriers *barriers = tn_block_barriers();
    tn_ring ring = {0, 0};
    tn_turn turn = tn_first_turn(warp);
#pragma unroll 1
    for (int step = 0; step < count; step++, tn_advance(ring)) {
        tn_mbarrier_wait(&barriers->full[ring.stage], ring.phase);
        tn_add_step<TN_WARPS / 4>(sums, tn_a_stage(ring.stage) + warp / 4 * 64 * 128,
                                  tn_b_stage(ring.stage), barriers->strict, ring, turn);
        if (TN_REUSES_STAGES && threadIdx.x % 32 == 0)
            tn_mbarrier_arrive(&barriers->empty[ring.stage]);
    }
}
#else
TN_DEVICE void tn_multiply_steps(tn_sums (&sums)[1], int count, int warp) {
    tn_barriers *barriers = tn_block_barriers();
    int band = TN_WARPS > 4 ? warp / 4 * 64 * 128 : 0;
    tn_pin_sums(sums);
#pragma unroll 1
    for (int round = 0; round < TN_ROUNDS; round++) {
#pragma unroll
        for (int stage = 0; stage < TN_STAGES; stage++) {
            int step = round * TN_STAGES + stage;
            if (!tn_has_step(step, count)) break;
            tn_mbarrier_wait(&barriers->full[stage], round % 2);
            tn_multiply_step(sums, tn_a_stage(stage) + band, tn_b_stage(stage));
            if (TN_REUSES_STAGES && step > 0 && step - 1 + TN_A_STAGES < TN_MOST_STEPS) {
                tn_wait_for_products<1>();
                if (threadIdx.x % 32 == 0)
                    tn_mbarrier_arrive(&barriers->empty[(stage + TN_STAGES - 1) % TN_STAGES]);
            }
        }
    }
    tn_wait_for_products<0>();
    tn_pin_sums(sums);
}
#endif

// One of the quads that this thread finishes. Past the last, it is the last again.
struct tn_place {
    unsigned quad_row, across;
    tn_index row, column;
    bool own;
};

TN_DEVICE tn_place tn_place_of(const tn_tile &tile, int i) {
    unsigned quad = threadIdx.x + i * 32 * TN_WARPS;
    bool own = (i + 1) * 32 * TN_WARPS <= TN_QUADS || quad < TN_QUADS;
    if (!own) quad = TN_QUADS - 1;
    unsigned quad_row = quad / TN_QUADS_ACROSS, across = quad % TN_QUADS_ACROSS;
    unsigned in_tile = blockIdx.x % TN_SPLIT * TN_QUAD_ROWS + quad_row;
    return {quad_row, across, tile.row + (int)(in_tile / 8 * 16 + in_tile % 8),
            tile.column + (int)across * 2, own};
}

TN_DEVICE void tn_consume(const tn_arguments *args, const tn_tile &tile, int count, int warp) {
    tn_barriers *barriers = tn_block_barriers();
    unsigned lane = threadIdx.x % 32;
    tn_sum bias[TN_THREAD_QUADS][2];
    tn_pair_bits residual[TN_THREAD_QUADS][2] = {};
    tn_warm(args);
    if (!TN_BIAS_FIXED) tn_wait_for_previous();
#pragma unroll
    for (int i = 0; i < TN_THREAD_QUADS; i++)
        tn_read_bias<2>(args, tn_place_of(tile, i).column, bias[i]);
    if (TN_BIAS_FIXED) tn_wait_for_previous();
    if (TN_PAIRED) tn_release_next();
#ifdef TN_RESIDUAL
#pragma unroll
    for (int i = 0; i < 2 * TN_THREAD_QUADS; i++) {
        tn_place place = tn_place_of(tile, i / 2);
        tn_index row = tile.batch * TN_M + tn_row_within(args, place.row + i % 2 * 8);
        residual[i / 2][i % 2] =
            ((const tn_output_pair *)
                 TN_RESIDUAL)[(row * TN_N + tn_column_within(args, place.column)) >> 1];
    }
#endif

    tn_sums sums[1] = {};
    tn_multiply_steps(sums, count, warp);

    unsigned quad_row = warp * 8 + lane / 4;
    if (TN_SPLIT == 1) tn_barrier_among<32 * TN_WARPS>();
#pragma unroll
    for (int j = 0; j < TN_TILE_N / 8; j++) {
        tn_sum *quad = tn_quad(blockIdx.x % TN_SPLIT, quad_row % TN_QUAD_ROWS, j * 4 + lane % 4);
        float own[4];
#pragma unroll
        for (int i = 0; i < 4; i++) own[i] = tn_as_value(sums[0][4 * j + i]);
        if (TN_SPLIT == 1)
            tn_write_words<4>(quad, sums[0] + 4 * j);
        else
            tn_send(quad, &barriers->sums, quad_row / TN_QUAD_ROWS, own);
    }
    if (TN_SPLIT == 1)
        tn_barrier_among<32 * TN_WARPS>();
    else
        tn_mbarrier_wait(&barriers->sums, 0);

    float values[TN_THREAD_QUADS][4];
#pragma unroll
    for (int i = 0; i < TN_THREAD_QUADS; i++) {
        tn_place place = tn_place_of(tile, i);
        tn_sum total[4] = {bias[i][0], bias[i][1], bias[i][0], bias[i][1]};
#pragma unroll
        for (int split = 0; split < TN_SPLIT; split++) {
            tn_sum part[4];
            tn_read_words<4>(part, tn_quad(split, place.quad_row, place.across));
#pragma unroll
            for (int j = 0; j < 4; j++) total[j] += part[j];
        }
#pragma unroll
        for (int j = 0; j < 4; j++) values[i][j] = tn_as_value(total[j]);
#pragma unroll
        for (int h = 0; h < 2; h++)
            tn_finish_pair(args, tile.batch, place.row + h * 8, place.column, values[i] + 2 * h,
                           residual[i][h]);
    }
#pragma unroll
    for (int i = 0; i < 2 * TN_THREAD_QUADS; i++) {
        tn_place place = tn_place_of(tile, i / 2);
        if (place.own)
            tn_write_output<2>(args, tile.batch, place.row + i % 2 * 8, place.column,
                               values[i / 2] + i % 2 * 2);
    }
}

TN_KERNEL(32 * (TN_WARPS + 1 + TN_REST_WARPS), TN_RESIDENT_BLOCKS) {
    if (!TN_PAIRED) tn_release_next();
    int warp = tn_warp_number();
    if (warp == TN_WARPS && tn_elect()) tn_prefetch_map(&args->maps[1]);
    tn_barriers *barriers = tn_block_barriers();
    if (threadIdx.x < TN_STAGES) {
        tn_mbarrier_init(&barriers->full[threadIdx.x], 1);
        tn_mbarrier_init(&barriers->empty[threadIdx.x], TN_WARPS);
        if (threadIdx.x == 0) tn_open_strict_barriers(barriers->strict);
        if (TN_SPLIT > 1 && threadIdx.x == 0) tn_mbarrier_init(&barriers->sums, 1);
        tn_publish_mbarriers();
    }
    tn_barrier();
    if (TN_SPLIT > 1) {
        if (threadIdx.x == 0) tn_mbarrier_expect(&barriers->sums, TN_SUMS_BYTES);
        tn_cluster_arrive();
        tn_cluster_wait();
    }

    unsigned down = (unsigned)tn_tiles(TN_M, TN_TILE_M);
    unsigned across = (unsigned)tn_tiles(TN_N, TN_TILE_N);
    unsigned number = blockIdx.x / TN_SPLIT, split = blockIdx.x % TN_SPLIT;
    tn_tile tile = {(tn_index)(TN_BATCHED ? number / across / down : 0),
                    (tn_index)(TN_BATCHED ? number / across % down : number / across) * TN_TILE_M,
                    (tn_index)(number % across) * TN_TILE_N};
    unsigned first = TN_STEPS * split / TN_SPLIT;
    unsigned count =
        TN_STEPS % TN_SPLIT ? TN_STEPS * (split + 1) / TN_SPLIT - first : TN_STEPS / TN_SPLIT;
    if (warp < TN_WARPS) tn_consume(args, tile, count, warp);
#if TN_STRICT
    else if (warp > TN_WARPS)
        tn_provide_rests(count, threadIdx.x - 32 * (TN_WARPS + 1));
#endif
    else if (tn_elect())
        tn_produce(args, tile, first, count);
}
