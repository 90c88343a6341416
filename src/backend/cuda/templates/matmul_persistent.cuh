// Matmul and convolution on Hopper, for throughput. Each multiprocessor keeps one block, which
// walks many tiles. One thread fetches operands into a ring of TN_STAGES. A team of TN_GROUPS
// warpgroups multiplies a tile; two teams take turns, so that one's epilogue hides behind the
// other's products. Two blocks may form a cluster whose tiles are neighbours, and each then fetches
// half of the operand that they share, for both.
//
// With TN_SLOTS, results leave through the copy engine. Each warp has that many slots of shared
// memory, each for a slab of 16 rows, and the residual arrives in the slots that the results will
// leave from. With TN_RAGGED, rows are not whole sectors of memory, and a warp passes its results
// through shared memory to store a run of one row at a time.
#pragma once

#include "matmul_strict.cuh"

enum {
    TN_TEAM_WARPS = 4 * TN_GROUPS,
    TN_WARPS = TN_TEAMS * TN_TEAM_WARPS, // that multiply
    TN_THREADS = 32 * TN_WARPS + 128,
    TN_BANDS = TN_TILE_M / TN_GROUPS / 64,
    TN_CLUSTER = TN_SHARE_A * TN_SHARE_B,
    TN_FETCHED_BYTES = TN_A_BYTES + TN_B_BYTES,
    TN_STAGE_BYTES = TN_A_BYTES + TN_B_STAGE_BYTES,
    TN_SLAB_BYTES = 16 * TN_SLAB_COLUMNS * TN_OUTPUT_BYTES,
    TN_MAPPED_COLUMNS =
        TN_OUTPUT_BYTES == 1 || TN_GATED ? 2 : 1, // in an element of the slabs' maps
    TN_BAND_SLABS = TN_TILE_N / TN_SLAB_COLUMNS,
    // The epilogue takes a piece of 32 columns at a time.
    TN_BAND_PIECES = TN_TILE_N / 32,
    TN_SLAB_PIECES = TN_SLAB_COLUMNS / 32,
    TN_PIECES = TN_BANDS * TN_BAND_PIECES,
};

static_assert(!TN_STRICT || TN_TEAMS == 1, "the warpgroups of one team take turns");

struct tn_barriers {
    tn_mbarrier full[TN_STAGES], empty[TN_STAGES], turn[2], residual[TN_WARPS];
    tn_strict_barriers strict;
};

TN_DEVICE unsigned char *tn_slots_of(int warp) {
    return tn_shared() + TN_STAGES * TN_STAGE_BYTES + warp * TN_WARP_BYTES;
}

TN_DEVICE tn_barriers *tn_block_barriers() {
    return (tn_barriers *)tn_slots_of(TN_WARPS);
}

// A job is one tile for each block of a cluster.
TN_DEVICE unsigned tn_jobs_down(const tn_arguments *args) {
    return (unsigned)tn_tiles(TN_M, TN_TILE_M * TN_SHARE_B);
}

TN_DEVICE unsigned tn_jobs_across(const tn_arguments *args) {
    return (unsigned)tn_tiles(TN_N, TN_TILE_N * TN_SHARE_A);
}

TN_DEVICE unsigned tn_jobs(const tn_arguments *args) {
    return (unsigned)TN_BATCH * tn_jobs_down(args) * tn_jobs_across(args);
}

// Jobs run across stripes of TN_STRIPE rows of tiles, so that those that run together read little.
TN_DEVICE tn_tile tn_tile_of(const tn_arguments *args, unsigned job) {
    unsigned down = tn_jobs_down(args), across = tn_jobs_across(args);
    unsigned batch = TN_BATCHED ? job / (down * across) : 0, rank = blockIdx.x % TN_CLUSTER;
    job -= batch * down * across;
    unsigned top = job / (TN_STRIPE * across) * TN_STRIPE, within = job - top * across;
    unsigned height = TN_STRIPE == 1 ? 1 : tn_lesser<unsigned>(TN_STRIPE, down - top);
    return {(tn_index)TN_IN_COURSE(batch, (unsigned)TN_BATCH),
            (tn_index)(TN_IN_COURSE(top + within % height, down) * TN_SHARE_B + rank % TN_SHARE_B) *
                TN_TILE_M,
            (tn_index)(within / height * TN_SHARE_A + rank % TN_SHARE_A) * TN_TILE_N};
}

TN_DEVICE void tn_produce(const tn_arguments *args) {
    constexpr int rows = TN_TILE_M / TN_SHARE_A, columns = TN_TILE_N / TN_SHARE_B;
    tn_barriers *barriers = tn_block_barriers();
    int own_row = blockIdx.x % TN_SHARE_A * rows, own_column = blockIdx.x % TN_SHARE_B * columns;
    unsigned char *a = tn_shared() + own_row * 128;
    unsigned char *b = tn_shared() + TN_A_BYTES + own_column * 128;
    tn_ring ring = {0, 1};
    // How many stages get their weights before the previous kernel ends.
    int early = TN_B_FIXED ? tn_lesser<int>(TN_STAGES, TN_STEPS) : 0;
    // Elsewhere, later jobs come back to the same rows.
    bool spent = TN_STRIPE == 1 && !TN_BATCHED && TN_A_SPENT;
    bool waited = false;
    for (unsigned job = blockIdx.x / TN_CLUSTER; job < tn_jobs(args);
         job += gridDim.x / TN_CLUSTER) {
        tn_tile tile = tn_tile_of(args, job);
        tn_source source =
            tn_source_of(args, tile.batch, tile.row + own_row, tile.column + own_column);
        if (!waited) {
#pragma unroll 1
            for (int step = 0; step < early; step++) {
                tn_mbarrier_expect(&barriers->full[step], TN_FETCHED_BYTES);
                tn_fetch_b<(TN_SHARE_B > 1), columns>(args, source, step, b + step * TN_STAGE_BYTES,
                                                      &barriers->full[step], 3);
            }
            tn_wait_for_previous();
            waited = true;
        }
#pragma unroll 1
        for (int step = 0; step < TN_STEPS; step++, tn_advance(ring)) {
            tn_mbarrier *full = &barriers->full[ring.stage];
            int offset = ring.stage * TN_STAGE_BYTES;
            if (step >= early) {
                tn_mbarrier_wait(&barriers->empty[ring.stage], ring.phase);
                tn_mbarrier_expect(full, TN_FETCHED_BYTES);
                tn_fetch_b<(TN_SHARE_B > 1), columns>(args, source, step, b + offset, full, 3);
            }
            tn_fetch_a<(TN_SHARE_A > 1), rows>(args, source, step, a + offset, full, 3, spent);
        }
        early = 0;
    }
    tn_prefetch_next_weights(args);
    // The block must outlive its neighbour's last arrivals, which heavy traffic can delay past the
    // cluster's barrier.
#pragma unroll 1
    for (int i = 0; TN_CLUSTER > 1 && i < TN_STAGES; i++, tn_advance(ring))
        tn_mbarrier_wait(&barriers->empty[ring.stage], ring.phase);
}

#if TN_STRICT
TN_DEVICE void tn_provide_rests(const tn_arguments *args, int thread) {
    tn_barriers *barriers = tn_block_barriers();
    tn_ring ring = {0, 0};
    tn_wait_for_previous();
    for (unsigned job = blockIdx.x / TN_CLUSTER; job < tn_jobs(args);
         job += gridDim.x / TN_CLUSTER) {
#pragma unroll 1
        for (int step = 0; step < TN_STEPS; step++, tn_advance(ring)) {
            tn_mbarrier_wait(&barriers->full[ring.stage], ring.phase);
            tn_write_rests(tn_shared() + ring.stage * TN_STAGE_BYTES + TN_A_BYTES, thread,
                           &barriers->strict.rests[ring.stage]);
        }
    }
}
#endif

TN_DEVICE void tn_release_stage(int stage) {
    int lane = threadIdx.x % 32;
    tn_mbarrier *empty = &tn_block_barriers()->empty[stage];
    if (TN_CLUSTER == 1 && lane == 0) tn_mbarrier_arrive(empty);
    if (TN_CLUSTER > 1 && lane < TN_CLUSTER) tn_mbarrier_arrive_at(empty, lane);
}

// Here and below, `tile` starts at the warp's first row.
TN_DEVICE void tn_fetch_residual(const tn_arguments *args, const tn_tile &tile, int warp) {
#ifdef TN_RESIDUAL
    if (tn_elect()) {
        tn_mbarrier *arrived = &tn_block_barriers()->residual[warp];
        tn_wait_for_stores<0>();
        tn_mbarrier_expect(arrived, TN_SLOTS * TN_SLAB_BYTES);
#pragma unroll
        for (int slab = 0; slab < TN_SLOTS; slab++)
            tn_load_box<false>(
                tn_slots_of(warp) + slab * TN_SLAB_BYTES, &args->maps[3], arrived,
                ((int)tile.column + slab % TN_BAND_SLABS * TN_SLAB_COLUMNS) / TN_MAPPED_COLUMNS,
                (int)tile.row + slab / TN_BAND_SLABS * 64, (int)tile.batch, 0, TN_RESIDUAL_SPENT);
    }
    tn_warp_barrier();
#endif
}

// Registers have no run-time index, so a loop over pieces that is not unrolled branches to a copy.
template <int low, int high>
TN_DEVICE void tn_take_piece(float (&values)[16], tn_sums (&sums)[TN_BANDS], int piece) {
    if constexpr (high - low == 1) {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            values[i] = tn_as_value(sums[low / TN_BAND_PIECES][low % TN_BAND_PIECES * 16 + i]);
            if (TN_COSTLY_EPILOGUE) tn_pin(values[i]);
        }
    } else if (piece < (low + high) / 2) {
        tn_take_piece<low, (low + high) / 2>(values, sums, piece);
    } else {
        tn_take_piece<(low + high) / 2, high>(values, sums, piece);
    }
}

#if TN_SLOTS
// Stores or loads one of a slab's squares of 16, as the pairs that a thread holds of the sums.
template <bool store>
TN_DEVICE void tn_move_square(unsigned char *slab, int square, tn_pair_bits (&pairs)[4]) {
    constexpr int chunks = TN_SLAB_BYTES / 256;
    int lane = threadIdx.x % 32;
#if TN_OUTPUT_BYTES == 1
#pragma unroll
    for (int i = 0; i < 4; i++) {
        unsigned char *row = slab + tn_swizzled<chunks>(lane / 4 + i % 2 * 8, square);
        tn_output_pair &pair = ((tn_output_pair *)row)[i / 2 * 4 + lane % 4];
        if (store) pair = (tn_output_pair)pairs[i];
        if (!store) pairs[i] = pair;
    }
#elif TN_OUTPUT_BYTES == 4
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int chunk = square * 4 + i / 2 * 2 + lane % 4 / 2;
        unsigned char *at = slab + tn_swizzled<chunks>(lane / 4 + i % 2 * 8, chunk);
        if (store) ((tn_output_pair *)at)[lane % 2] = pairs[i];
        if (!store) pairs[i] = ((tn_output_pair *)at)[lane % 2];
    }
#else
    unsigned char *row = slab + tn_swizzled<chunks>(lane % 16, square * 2 + lane / 16);
    if (store) tn_store_matrices(row, pairs);
    if (!store) tn_load_matrices(pairs, row);
#endif
}

#ifdef TN_BYPRODUCT
// Read back from the slab whose corner is at `top` and `left`, results come in runs of a row.
TN_DEVICE void tn_write_byproducts(const tn_arguments *args, const unsigned char *slab,
                                   tn_index batch, tn_index top, tn_index left) {
    constexpr int chunks = TN_SLAB_BYTES / 256;
#pragma unroll
    for (int first = 0; first < 16 * chunks; first += 32) {
        int place = first + threadIdx.x % 32, down = place / chunks, across = place % chunks;
        const auto bits =
            *(const tn_vector<unsigned short, 8> *)(slab + tn_swizzled<chunks>(down, across));
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[i] = TN_OUTPUT_BFLOAT ? tn_bfloat16_to_float(bits.at[i])
                                         : tn_float16_to_float(bits.at[i]);
        if (top + down < TN_M && left + across * 8 < TN_N)
            tn_write_byproduct(args, batch, top + down, left + across * 8, values);
    }
    // The next residual may come into this slab.
    tn_fence_for_copy_engine();
    tn_warp_barrier();
}
#endif
#endif

#if TN_RAGGED
// Each lane finishes one column of the piece whose corner is at `top` and `left`.
TN_DEVICE void tn_finish_by_rows(const tn_arguments *args, tn_index batch, tn_index top,
                                 tn_index left, float *room, float (&values)[16]) {
    int lane = threadIdx.x % 32;
    // Rows trade their runs of eight columns, so that no bank is met twice.
    float *own = room + lane / 4 * 32 + lane % 4 * 2;
    tn_warp_barrier();
#pragma unroll
    for (int i = 0; i < 8; i++)
        tn_write_words<2>(own + i % 2 * 8 * 32 + (i / 2 ^ lane / 4 % 4) * 8, values + 2 * i);
    tn_warp_barrier();
    const tn_residual no_residual = 0;
#pragma unroll
    for (int i = 0; i < 16; i++) {
        values[i] = room[i * 32 + (lane ^ i % 4 * 8)];
        tn_finish<1>(args, batch, top + i, left + lane, values + i, &no_residual);
    }
#pragma unroll
    for (int i = 0; i < 16; i++) tn_write_output<1>(args, batch, top + i, left + lane, values + i);
}
#endif

// `slot` is the next of the warp's slots.
TN_DEVICE void tn_finish_piece(const tn_arguments *args, const tn_tile &tile, int warp, int piece,
                               float (&values)[16], int &slot) {
    int lane = threadIdx.x % 32;
    tn_index top = tile.row + piece / TN_BAND_PIECES * 64;
    tn_index left = tile.column + piece % TN_BAND_PIECES * 32;
#if TN_RAGGED
    tn_finish_by_rows(args, tile.batch, top, left, (float *)tn_slots_of(warp), values);
    return;
#endif
    tn_index row = top + lane / 4, column = left + lane % 4 * 2;
    tn_pair_bits bits[2][4] = {};
#if TN_SLOTS
    int part = piece % TN_SLAB_PIECES;
    unsigned char *slab = tn_slots_of(warp) + slot * TN_SLAB_BYTES;
#ifdef TN_RESIDUAL
    for (int i = 0; i < 2; i++) tn_move_square<false>(slab, part * 2 + i, bits[i]);
#endif
#endif
#pragma unroll
    for (int i = 0; i < 8; i++)
        tn_finish_pair(args, tile.batch, row + i % 2 * 8, column + i / 2 * 8, values + 2 * i,
                       bits[i / 4][i % 4]);
#if TN_SLOTS
#pragma unroll
    for (int i = 0; i < 8; i++)
        bits[i / 4][i % 4] = tn_pack_output(values[2 * i], values[2 * i + 1]);
#ifndef TN_RESIDUAL
    if (part == 0) {
        tn_wait_for_stores<TN_SLOTS - 1>();
        tn_warp_barrier();
    }
#endif
    for (int i = 0; i < 2; i++) tn_move_square<true>(slab, part * 2 + i, bits[i]);
    if (part == TN_SLAB_PIECES - 1) {
        tn_fence_for_copy_engine();
        tn_warp_barrier();
        if (tn_elect())
            tn_store_box(&args->maps[2], slab, ((int)left - part * 32) / TN_MAPPED_COLUMNS,
                         (int)top, (int)tile.batch);
#ifdef TN_BYPRODUCT
        tn_write_byproducts(args, slab, tile.batch, top, left - part * 32);
#endif
        slot = slot + 1 == TN_SLOTS ? 0 : slot + 1;
    }
#else
#pragma unroll
    for (int i = 0; i < 8; i++)
        tn_write_output<2>(args, tile.batch, row + i % 2 * 8, column + i / 2 * 8, values + 2 * i);
#endif
}

TN_DEVICE void tn_consume(const tn_arguments *args, int warp) {
    tn_barriers *barriers = tn_block_barriers();
    int lane = threadIdx.x % 32, team = warp / TN_TEAM_WARPS;
    int group_row = warp % TN_TEAM_WARPS / 4 * TN_BANDS * 64;
    int slot = 0;
#if TN_STRICT
    tn_turn turn = tn_first_turn(warp);
#endif
    unsigned clusters = gridDim.x / TN_CLUSTER;
    tn_warm(args);
    tn_wait_for_previous();
    // `order` counts the block's tiles, those of both teams.
    for (unsigned order = team, job = blockIdx.x / TN_CLUSTER + team * clusters;
         job < tn_jobs(args); order += TN_TEAMS, job += TN_TEAMS * clusters) {
        tn_tile tile = tn_tile_of(args, job);
        tile.row += group_row + warp % 4 * 16;
        int parity = order / TN_TEAMS % 2;

        tn_sums sums[TN_BANDS];
#pragma unroll
        for (int j = 0; j < TN_TILE_N / 8; j++) {
            tn_sum bias[2];
            tn_read_bias<2>(args, tile.column + j * 8 + lane % 4 * 2, bias);
#pragma unroll
            for (int i = 0; i < 4 * TN_BANDS; i++) sums[i / 4][4 * j + i % 4] = bias[i % 2];
        }
        tn_pin_sums(sums);
        if (TN_TEAMS > 1) {
            tn_fetch_residual(args, tile, warp);
            tn_mbarrier_wait(&barriers->turn[team], parity ^ team ^ 1);
        }

        unsigned position = order % (2 * TN_STAGES) * (TN_STEPS % (2 * TN_STAGES));
        tn_ring ring = {(int)(position % TN_STAGES), (int)(position / TN_STAGES % 2)};
#if TN_STRICT
#pragma unroll 1
        for (int step = 0; step < TN_STEPS; step++, tn_advance(ring)) {
            const unsigned char *stage = tn_shared() + ring.stage * TN_STAGE_BYTES;
            tn_mbarrier_wait(&barriers->full[ring.stage], ring.phase);
            tn_add_step<TN_GROUPS>(sums, stage + group_row * 128, stage + TN_A_BYTES,
                                   barriers->strict, ring, turn);
            tn_release_stage(ring.stage);
            if (step == 0) tn_fetch_residual(args, tile, warp);
        }
#else
        int previous = 0;
#pragma unroll 1
        for (int step = 0; step < TN_STEPS; step++, tn_advance(ring)) {
            const unsigned char *stage = tn_shared() + ring.stage * TN_STAGE_BYTES;
            tn_mbarrier_wait(&barriers->full[ring.stage], ring.phase);
            tn_multiply_step(sums, stage + group_row * 128, stage + TN_A_BYTES);
            if (TN_TEAMS == 1 && step == 0) tn_fetch_residual(args, tile, warp);
            if (TN_TEAMS > 1 && step == TN_STEPS - 1 && lane == 0)
                tn_mbarrier_arrive(&barriers->turn[team ^ 1]);
            tn_wait_for_products<1>();
            if (step > 0) tn_release_stage(previous);
            previous = ring.stage;
        }
        tn_wait_for_products<0>();
        tn_pin_sums(sums);
        tn_release_stage(previous);
#endif

#ifdef TN_RESIDUAL
        tn_mbarrier_wait(&barriers->residual[warp], parity);
#endif
#if TN_COSTLY_EPILOGUE
#pragma unroll 1
#else
#pragma unroll
#endif
        for (int piece = 0; piece < TN_PIECES; piece++) {
            float values[16];
            tn_take_piece<0, TN_PIECES>(values, sums, piece);
            tn_finish_piece(args, tile, warp, piece, values, slot);
        }
    }
    if (TN_SLOTS) tn_wait_for_stores<0>();
}

TN_KERNEL(TN_THREADS, 1) {
    tn_release_next();
    int warp = tn_warp_number();
    if (threadIdx.x == 0) {
        tn_barriers *barriers = tn_block_barriers();
        for (int i = 0; i < TN_STAGES; i++) {
            tn_mbarrier_init(&barriers->full[i], 1);
            tn_mbarrier_init(&barriers->empty[i], TN_TEAM_WARPS * TN_CLUSTER);
        }
        for (int i = 0; i < 2; i++) tn_mbarrier_init(&barriers->turn[i], TN_TEAM_WARPS);
        for (int i = 0; i < TN_WARPS; i++) tn_mbarrier_init(&barriers->residual[i], 1);
        tn_open_strict_barriers(barriers->strict);
        tn_publish_mbarriers();
    }
    if (warp == 1 && tn_elect())
        for (int i = 0; i < TN_MAPS; i++) tn_prefetch_map(&args->maps[i]);
    tn_barrier();
    if (TN_CLUSTER > 1) {
        tn_cluster_arrive();
        tn_cluster_wait();
    }

    // The block starts with 168, 128 or 96 registers a thread, and cannot gain any in all.
    if (warp >= TN_WARPS) {
        tn_lower_registers<TN_WARPS == 8 ? 40 : 32>();
        if (warp == TN_WARPS && tn_elect()) tn_produce(args);
#if TN_STRICT
        if (warp > TN_WARPS) tn_provide_rests(args, threadIdx.x - 32 * (TN_WARPS + 1));
#endif
    } else {
        tn_raise_registers<TN_WARPS == 8 ? 232 : TN_WARPS == 12 ? 160 : 112>();
        tn_consume(args, warp);
    }
    // The blocks of a cluster end together.
    if (TN_CLUSTER > 1) {
        tn_warp_barrier();
        tn_cluster_arrive();
        tn_cluster_wait();
    }
}
