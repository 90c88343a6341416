// A matmul of many rows with packed weights, on Hopper. It computes the transpose: the weights are
// wgmma's left operand, which can be in registers, and the rows of `a` are its right one. Weights
// are scaled and rounded to a's type as they are unpacked, while earlier products run.
//
// A block walks many tiles. One thread fetches operands into a ring of TN_STAGES. A team of
// TN_GROUPS warpgroups shares out a tile's columns. Where tiles are few, TN_TEAMS take its steps in
// turn, and divide both TN_STEPS and TN_STAGES. maps[1] and maps[2] both hold the weights, as lines
// of a word for each column of a panel: one fetches codes, and the other scales.
#pragma once

#include "hopper_registers.cuh"
#include "matmul_tma.cuh"
#include "packed.cuh"

enum {
    TN_TEAM_WARPS = 4 * TN_GROUPS,
    TN_WARPS = TN_TEAMS * TN_TEAM_WARPS, // that multiply
    TN_THREADS = 32 * TN_WARPS + 128,
    TN_BANDS = TN_TILE_N / TN_GROUPS / 64, // of 16 columns, in a warp
    TN_OWN = 2 * TN_BANDS,                 // a thread's columns, which are neighbours
    TN_PANELS = TN_TILE_N / 32,
    // A unit is as much of a step as has one scale.
    TN_UNIT = TN_GROUP < TN_STEP ? TN_GROUP : TN_STEP,
    TN_UNITS = TN_STEP / TN_UNIT,
    TN_UNIT_LINES = TN_UNIT / 8 * TN_RUN_WORDS,
    TN_CODE_BYTES = TN_PANELS * TN_UNIT_LINES * 128,
    TN_UNIT_BYTES = TN_CODE_BYTES + TN_PANELS * 128,
    TN_WEIGHT_BYTES = TN_UNITS * TN_UNIT_BYTES,
    // In float16 a nibble counts eighths, as a further TN_GAIN.
    TN_IN_EIGHTHS = TN_NIBBLES && !TN_BFLOAT,
    TN_CODE_OFFSET = TN_IN_EIGHTHS ? 0x58005800 : TN_OFFSET,
};

struct tn_barriers {
    tn_mbarrier full[TN_STAGES], empty[TN_STAGES];
};

typedef tn_vector<unsigned, TN_OWN> tn_own_words;

TN_DEVICE unsigned char *tn_weights_of(int stage) {
    return tn_shared() + TN_STAGES * TN_A_BYTES + stage * TN_WEIGHT_BYTES;
}

TN_DEVICE tn_barriers *tn_block_barriers() {
    return (tn_barriers *)tn_weights_of(TN_STAGES);
}

TN_DEVICE unsigned tn_jobs(const tn_arguments *args) {
    return (unsigned)(tn_tiles(TN_M, TN_TILE_M) * tn_tiles(TN_N, TN_TILE_N));
}

// Jobs that run together share their rows, which are the larger operand.
TN_DEVICE tn_tile tn_tile_of(const tn_arguments *args, unsigned job) {
    unsigned across = (unsigned)tn_tiles(TN_N, TN_TILE_N);
    return {0, (tn_index)(job / across) * TN_TILE_M, (tn_index)(job % across) * TN_TILE_N};
}

// Beyond the depth or the last panel, scales read as zero.
TN_DEVICE void tn_fetch_weights(const tn_arguments *args, int column, int step, int stage) {
    constexpr int group_lines = TN_GROUP / 8 * TN_RUN_WORDS;
    tn_mbarrier *full = &tn_block_barriers()->full[stage];
    tn_mbarrier_expect(full, TN_A_BYTES + TN_WEIGHT_BYTES);
#pragma unroll
    for (int unit = 0; unit < TN_UNITS; unit++) {
        int line = (step * TN_UNITS + unit) * TN_UNIT_LINES, group = line / group_lines;
        unsigned char *to = tn_weights_of(stage) + unit * TN_UNIT_BYTES;
        tn_load_box<false>(to, &args->maps[1], full, 0, line + group, column / 32);
        tn_load_box<false>(to + TN_CODE_BYTES, &args->maps[2], full, 0,
                           group * (group_lines + 1) + group_lines, column / 32);
    }
}

TN_DEVICE void tn_produce(const tn_arguments *args) {
    tn_barriers *barriers = tn_block_barriers();
    // How many stages get their weights before the previous kernel ends.
    int early = tn_lesser<int>(TN_STAGES, TN_STEPS);
#pragma unroll 1
    for (int step = 0; step < early; step++)
        tn_fetch_weights(args, (int)tn_tile_of(args, blockIdx.x).column, step, step);
    tn_wait_for_previous();
    tn_ring ring = {0, 1};
    for (unsigned job = blockIdx.x; job < tn_jobs(args); job += gridDim.x, early = 0) {
        tn_tile tile = tn_tile_of(args, job);
        tn_source source = tn_source_of(args, 0, tile.row, tile.column);
#pragma unroll 1
        for (int step = 0; step < TN_STEPS; step++, tn_advance(ring)) {
            if (step >= early) {
                tn_mbarrier_wait(&barriers->empty[ring.stage], ring.phase);
                tn_fetch_weights(args, source.column, step, ring.stage);
            }
            tn_fetch_a<false>(args, source, step, tn_shared() + ring.stage * TN_A_BYTES,
                              &barriers->full[ring.stage], 0);
        }
    }
    tn_prefetch_next_weights(args);
}

// With lane l, sums[band][4 * j + 2 * h + e] stands at row 8 * j + 2 * (l % 4) + e, and at the
// thread's column 2 * band + h.
typedef float tn_turned_sums[TN_BANDS][TN_TILE_M / 2];

// The left operands of TN_BATCH_SLICES slices of 16 along the depth.
typedef unsigned tn_fragments[TN_BATCH_SLICES][TN_BANDS][4];

struct tn_factors {
    unsigned scale[TN_OWN], key[TN_OWN];
};

TN_DEVICE tn_factors tn_read_factors(const unsigned char *unit, int column) {
    tn_own_words last = *(const tn_own_words *)(unit + TN_CODE_BYTES + 4 * column);
    tn_factors factors;
#pragma unroll
    for (int c = 0; c < TN_OWN; c++) {
        factors.scale[c] = tn_twice(tn_scale_of(last.at[c]) * (TN_IN_EIGHTHS ? 8 : 1));
        factors.key[c] = tn_key_of<TN_CODE_OFFSET>(last.at[c]);
    }
    return factors;
}

// Four neighbouring lanes read the same run of 8 codes, and each takes its own pair.
TN_DEVICE void tn_unpack(tn_fragments &made, const unsigned char *unit, int first_run, int column,
                         const tn_factors &factors) {
    constexpr int pairs = 4 / TN_RUN_WORDS; // in a word
    const unsigned char *own = unit + column / 32 * TN_UNIT_LINES * 128;
#pragma unroll
    for (int run = 0; run < 2 * TN_BATCH_SLICES; run++) {
        int word = (first_run + run) * TN_RUN_WORDS + threadIdx.x % 4 / pairs;
        tn_own_words codes =
            *(const tn_own_words *)(own + word * 128 + 4 * tn_staggered(column, word));
#pragma unroll
        for (int c = 0; c < TN_OWN; c++) {
            unsigned &pair = made[run / 2][c / 2][run % 2 * 2 + c % 2];
            pair = tn_code_pair<TN_CODE_OFFSET>(codes.at[c], threadIdx.x % pairs, factors.key[c]);
            pair = tn_fma_pairs<TN_BFLOAT>(pair, factors.scale[c], TN_NO_ADDEND);
            tn_pin(pair);
        }
    }
}

TN_DEVICE void tn_pin_turned(tn_turned_sums &sums) {
#pragma unroll
    for (int i = 0; i < TN_BANDS * TN_TILE_M / 2; i++)
        tn_pin(sums[i / (TN_TILE_M / 2)][i % (TN_TILE_M / 2)]);
}

TN_DEVICE void tn_release_stage(int stage) {
    if (threadIdx.x % 32 == 0) tn_mbarrier_arrive(&tn_block_barriers()->empty[stage]);
}

// `column` is the thread's first within the tile. One batch of products is left running while the
// next is unpacked, so there are two sets of fragments.
TN_DEVICE void tn_multiply_tile(tn_turned_sums &sums, int column, tn_ring &ring) {
    tn_fragments fragments[2];
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < TN_STEPS / TN_TEAMS; step++) {
        unsigned long long rows = tn_describe(tn_shared() + ring.stage * TN_A_BYTES);
        tn_mbarrier_wait(&tn_block_barriers()->full[ring.stage], ring.phase);
        tn_factors factors;
#pragma unroll
        for (int slice = 0; slice < TN_STEP / 16; slice += TN_BATCH_SLICES) {
            const unsigned char *unit =
                tn_weights_of(ring.stage) + 16 * slice / TN_UNIT * TN_UNIT_BYTES;
            int run = 16 * slice % TN_UNIT / 8;
            tn_fragments &batch = fragments[slice / TN_BATCH_SLICES % 2];
            if (run == 0) factors = tn_read_factors(unit, column);
            tn_unpack(batch, unit, run, column, factors);
            tn_begin_products();
#pragma unroll
            for (int i = 0; i < TN_BATCH_SLICES * TN_BANDS; i++)
                tn_wgmma_from_registers<TN_BFLOAT>(sums[i % TN_BANDS],
                                                   batch[i / TN_BANDS][i % TN_BANDS],
                                                   rows + (slice + i / TN_BANDS) * 32 / 16);
            tn_commit_products();
            tn_wait_for_products<1>();
            if (slice == 0 && step > 0) tn_release_stage(previous);
        }
        previous = ring.stage;
        ring.stage += TN_TEAMS;
        if (ring.stage >= TN_STAGES) ring = {ring.stage - TN_STAGES, ring.phase ^ 1};
    }
    tn_wait_for_products<0>();
    tn_pin_turned(sums);
    tn_release_stage(previous);
}

// Adds the other teams' sums to the first's, through the memory after the barriers.
TN_DEVICE void tn_gather_sums(tn_turned_sums &sums, int team) {
    constexpr int threads = 32 * TN_TEAM_WARPS, count = TN_BANDS * TN_TILE_M / 2;
    float *own = (float *)(tn_block_barriers() + 1) + threadIdx.x % threads;
    tn_barrier_among<32 * TN_WARPS>();
    if (team > 0) {
#pragma unroll
        for (int i = 0; i < count; i++)
            own[((team - 1) * count + i) * threads] =
                sums[i / (TN_TILE_M / 2)][i % (TN_TILE_M / 2)];
    }
    tn_barrier_among<32 * TN_WARPS>();
    if (team > 0) return;
#pragma unroll
    for (int i = 0; i < (TN_TEAMS - 1) * count; i++)
        sums[i % count / (TN_TILE_M / 2)][i % (TN_TILE_M / 2)] += own[i * threads];
}

TN_DEVICE void tn_consume(const tn_arguments *args, int warp) {
    int lane = threadIdx.x % 32, team = TN_TEAMS > 1 ? warp / TN_TEAM_WARPS : 0;
    int own = 16 * TN_BANDS * (warp % TN_TEAM_WARPS) + lane / 4 * TN_OWN;
    tn_ring ring = {team, 0};
    tn_wait_for_previous();
    for (unsigned job = blockIdx.x; job < tn_jobs(args); job += gridDim.x) {
        tn_tile tile = tn_tile_of(args, job);
        tn_index column = tile.column + own;
        float bias[TN_OWN];
        tn_read_bias<TN_OWN>(args, column, bias);
        tn_turned_sums sums;
#pragma unroll
        for (int i = 0; i < TN_OWN * TN_TILE_M / 4; i++) {
            int c = i % TN_OWN, r = i / TN_OWN;
            sums[c / 2][r / 2 * 4 + c % 2 * 2 + r % 2] = team ? 0 : bias[c];
        }
        tn_pin_turned(sums);
        tn_multiply_tile(sums, own, ring);
        if (TN_TEAMS > 1) tn_gather_sums(sums, team);
        if (team) continue;
#pragma unroll
        for (int r = 0; r < TN_TILE_M / 4; r++) {
            tn_index row = tile.row + r / 2 * 8 + lane % 4 * 2 + r % 2;
            float values[TN_OWN];
#pragma unroll
            for (int c = 0; c < TN_OWN; c++) values[c] = sums[c / 2][r / 2 * 4 + c % 2 * 2 + r % 2];
            const tn_residual no_residual[TN_OWN] = {};
            tn_finish<TN_OWN>(args, 0, row, column, values, no_residual);
            tn_write_output<TN_OWN>(args, 0, row, column, values);
        }
    }
}

TN_KERNEL(TN_THREADS, 1) {
    tn_release_next();
    int warp = tn_warp_number();
    if (threadIdx.x == 0) {
        for (int i = 0; i < TN_STAGES; i++) {
            tn_mbarrier_init(&tn_block_barriers()->full[i], 1);
            tn_mbarrier_init(&tn_block_barriers()->empty[i], TN_TEAM_WARPS);
        }
        tn_publish_mbarriers();
    }
    if (warp == 1 && tn_elect())
        for (int i = 0; i < 3; i++) tn_prefetch_map(&args->maps[i]);
    tn_barrier();

    if (warp >= TN_WARPS) {
        tn_lower_registers<TN_WARPS == 8 ? 40 : 32>();
        if (warp == TN_WARPS && tn_elect()) tn_produce(args);
    } else {
        tn_raise_registers<TN_WARPS == 8 ? 232 : 160>();
        tn_consume(args, warp);
    }
}
