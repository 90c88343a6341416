// Matmul and convolution by mma.sync, for Ampere and later. A block takes one tile, which it feeds
// through a ring of TN_STAGES by asynchronous copies. If the grid has a y, the depth is split along
// it: each block leaves its sums in the workspace, and the last to end adds them in a fixed order.
#pragma once

#include "matmul.cuh"

enum {
    TN_THREADS = 32 * TN_WARPS_M * TN_WARPS_N,
    TN_STAGE_BYTES = TN_A_BYTES + TN_B_BYTES,
    // A thread copies one chunk in each of several rows, this far apart.
    TN_COPY_ROWS = TN_THREADS / 8,
    TN_A_COPIES = TN_TILE_M / TN_COPY_ROWS,
    TN_B_COPIES = TN_TILE_N / TN_COPY_ROWS,
    // A warp's share of the tile, in squares of 16.
    TN_SQUARES_M = TN_TILE_M / TN_WARPS_M / 16,
    TN_SQUARES_N = TN_TILE_N / TN_WARPS_N / 16,
    TN_PITCH = TN_TILE_N + 8, // of the finished tile in shared memory
};

struct tn_copier {
    const unsigned short *a, *b;
    tn_index column;
    tn_index a_rows[TN_A_COPIES];
#if TN_CONV
    int d[TN_A_COPIES], h[TN_A_COPIES], w[TN_A_COPIES];
#endif
};

// Rows beyond the operands repeat the last: their results are never stored.
TN_DEVICE tn_copier tn_copier_for(const tn_arguments *args, tn_index batch, tn_index row,
                                  tn_index column) {
    tn_copier copier;
    copier.a = (const unsigned short *)TN_A + tn_a_offset(args, batch);
    copier.b = (const unsigned short *)TN_B + tn_b_offset(args, batch);
    copier.column = column;
#pragma unroll
    for (int i = 0; i < TN_A_COPIES; i++) {
        tn_index own = tn_row_within(args, row + (int)threadIdx.x / 8 + i * TN_COPY_ROWS);
#if TN_CONV
        tn_corner corner = tn_corner_of(args, own);
        tn_index image = corner.volume * TN_IN_D + corner.d;
        copier.d[i] = corner.d;
        copier.h[i] = corner.h;
        copier.w[i] = corner.w;
        copier.a_rows[i] = ((image * TN_IN_H + corner.h) * TN_IN_W + corner.w) * TN_PIXEL +
                           tn_first_channel((int)column);
#elif TN_A_M_MAJOR
        own = row + ((int)threadIdx.x / 8 + i * TN_COPY_ROWS) / 64 * 64 + (int)threadIdx.x % 8 * 8;
        copier.a_rows[i] = TN_WHOLE_ROWS ? own : tn_lesser<tn_index>(own, TN_M - 8);
#else
        copier.a_rows[i] = own * TN_A_STRIDE;
#endif
    }
    return copier;
}

// An M-major a lies in panels of 64 rows, each with a line for every k; and so does an N-major b.
TN_DEVICE void tn_copy_a(const tn_arguments *args, const tn_copier &copier, unsigned char *stage,
                         int step) {
    int chunk = threadIdx.x % 8;
    unsigned char *to = stage + tn_swizzled<8>(threadIdx.x / 8, chunk);
    const unsigned short *start = copier.a;
    tn_index k = (tn_index)step * TN_STEP + chunk * 8, stride = 1;
    bool deep_enough = TN_WHOLE_STEPS || k < TN_K;
#if TN_CONV
    tn_reach reach = tn_reach_of((unsigned)(k / TN_CHANNELS));
    k %= TN_CHANNELS;
#endif
#if TN_LEFT_PARTS
    tn_part part = TN_CONV ? tn_part_at<8>(args, (int)k / 8) : tn_part_at<TN_STEP>(args, step);
    start = part.start;
    stride = part.stride;
    k = part.within + (TN_CONV ? 0 : chunk * 8);
    deep_enough = deep_enough && k < part.width;
#endif
#if TN_CONV
    k += (((tn_index)reach.d * TN_IN_H + reach.h) * TN_IN_W + reach.w) * TN_PIXEL * stride;
#endif
#pragma unroll
    for (int i = 0; i < TN_A_COPIES; i++) {
        bool valid = deep_enough;
#if TN_A_M_MAJOR
        k = (tn_index)step * TN_STEP + ((int)threadIdx.x / 8 + i * TN_COPY_ROWS) % 64;
        valid = TN_WHOLE_STEPS || k < TN_K;
        k = valid ? k * TN_A_STRIDE : 0;
#elif TN_CONV
        valid = valid && (unsigned)(copier.h[i] + reach.h) < (unsigned)TN_IN_H &&
                (unsigned)(copier.w[i] + reach.w) < (unsigned)TN_IN_W &&
                (!TN_SLICED || (unsigned)(copier.d[i] + reach.d) < (unsigned)TN_IN_D);
#endif
        tn_copy_async(to + i * TN_COPY_ROWS * 128,
                      start + (valid ? copier.a_rows[i] * stride + k : 0), valid);
    }
}

TN_DEVICE void tn_copy_b(const tn_arguments *args, const tn_copier &copier, unsigned char *stage,
                         int step) {
    int chunk = threadIdx.x % 8;
    unsigned char *to = stage + TN_A_BYTES + tn_swizzled<8>(threadIdx.x / 8, chunk);
#pragma unroll
    for (int i = 0; i < TN_B_COPIES; i++) {
        int line = (int)threadIdx.x / 8 + i * TN_COPY_ROWS;
        tn_index k = (tn_index)step * TN_STEP + (TN_B_N_MAJOR ? line % 64 : chunk * 8);
        tn_index n = copier.column + (TN_B_N_MAJOR ? line / 64 * 64 + chunk * 8 : line);
        if (!TN_WHOLE_COLUMNS) n = tn_lesser<tn_index>(n, TN_N - (TN_B_N_MAJOR ? 8 : 1));
        bool valid = TN_WHOLE_STEPS || k < TN_K;
        tn_index offset = TN_B_N_MAJOR ? k * TN_B_STRIDE + n : n * TN_B_STRIDE + k;
        tn_copy_async(to + i * TN_COPY_ROWS * 128, copier.b + (valid ? offset : 0), valid);
    }
}

struct tn_fragments {
    unsigned a[TN_SQUARES_M][4], b[TN_SQUARES_N][4];
};

// Where this warp's share of the tile starts.
TN_DEVICE int tn_warp_row() {
    return threadIdx.x / 32 / TN_WARPS_N * TN_SQUARES_M * 16;
}

TN_DEVICE int tn_warp_column() {
    return threadIdx.x / 32 % TN_WARPS_N * TN_SQUARES_N * 16;
}

// Loads one of a step's four slices of 16.
TN_DEVICE void tn_load_fragments(tn_fragments &to, const unsigned char *stage, int slice) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < TN_SQUARES_M; i++) {
#if TN_A_M_MAJOR
        int m = tn_warp_row() + i * 16, k = lane / 16 * 8 + lane % 8;
        tn_load_matrices_transposed(to.a[i], stage + (m / 64 * 64 + slice * 16) * 128 +
                                                 tn_swizzled<8>(k, m % 64 / 8 + lane / 8 % 2));
#else
        int m = tn_warp_row() + lane % 16;
        tn_load_matrices(to.a[i], stage + tn_swizzled<8>(m, slice * 2 + lane / 16) + i * 16 * 128);
#endif
    }
    const unsigned char *b = stage + TN_A_BYTES;
#pragma unroll
    for (int j = 0; j < TN_SQUARES_N; j++) {
#if TN_B_N_MAJOR
        int n = tn_warp_column() + j * 16;
        tn_load_matrices_transposed(to.b[j], b + (n / 64 * 64 + slice * 16) * 128 +
                                                 tn_swizzled<8>(lane % 16, n % 64 / 8 + lane / 16));
#else
        int n = tn_warp_column() + lane / 16 * 8 + lane % 8;
        tn_load_matrices(to.b[j], b + j * 16 * 128 + tn_swizzled<8>(n, slice * 2 + lane / 8 % 2));
#endif
    }
}

typedef tn_sum tn_sums[TN_SQUARES_M][2 * TN_SQUARES_N][4];

TN_DEVICE void tn_multiply_fragments(tn_sums &sums, tn_fragments &from) {
#pragma unroll
    for (int j = 0; TN_FLOATS && !TN_STRICT && j < TN_SQUARES_N; j++) tn_round_to_heads(from.b[j]);
#pragma unroll
    for (int i = 0; i < TN_SQUARES_M; i++) {
        if (TN_FLOATS && !TN_STRICT) tn_round_to_heads(from.a[i]);
#pragma unroll
        for (int j = 0; j < 2 * TN_SQUARES_N; j++) {
            unsigned b0 = from.b[j / 2][j % 2 * 2], b1 = from.b[j / 2][j % 2 * 2 + 1];
#if TN_STRICT
            float run[4] = {};
            tn_mma_strictly(run, from.a[i], tn_terms_of(from.a[i]), b0, b1);
#pragma unroll
            for (int k = 0; k < 4; k++) sums[i][j][k] += run[k];
#else
            tn_multiply_squares(sums[i][j], from.a[i], b0, b1);
#endif
        }
    }
}

// Sums `count` steps from `first`, and leaves the tile in shared memory.
TN_DEVICE void tn_multiply_tile(const tn_arguments *args, const tn_copier &copier, int first,
                                int count) {
    unsigned char *ring = tn_shared();
    if (!TN_B_FIXED) tn_wait_for_previous();
#pragma unroll 1
    for (int step = 0; step < tn_lesser<int>(TN_STAGES - 1, count); step++)
        tn_copy_b(args, copier, ring + step * TN_STAGE_BYTES, first + step);
    if (TN_B_FIXED) tn_wait_for_previous();
#pragma unroll 1
    for (int step = 0; step < TN_STAGES - 1; step++) {
        if (step < count) tn_copy_a(args, copier, ring + step * TN_STAGE_BYTES, first + step);
        tn_commit_copies();
    }

    tn_sums sums = {};
    tn_fragments fragments[2];
    unsigned char *stage = ring, *spare = ring + (TN_STAGES - 1) * TN_STAGE_BYTES;
    tn_wait_for_copies<TN_STAGES - 2>();
    tn_barrier();
    tn_load_fragments(fragments[0], stage, 0);
#pragma unroll 1
    for (int step = 0; step < count; step++) {
        // Strict work adds up a step apart, so that the whole sums are rounded less often.
        tn_sums own = {};
#pragma unroll
        for (int slice = 0; slice < 4; slice++) {
            if (slice == 3) {
                tn_commit_copies();
                tn_wait_for_copies<TN_STAGES - 2>();
                tn_barrier();
                spare = stage;
                stage += TN_STAGE_BYTES;
                if (stage == ring + TN_STAGES * TN_STAGE_BYTES) stage = ring;
            }
            tn_load_fragments(fragments[(slice + 1) % 2], stage, (slice + 1) % 4);
            int ahead = step + TN_STAGES - 1;
            if (slice == 0 && ahead < count) tn_copy_a(args, copier, spare, first + ahead);
            if (slice == 1 && ahead < count) tn_copy_b(args, copier, spare, first + ahead);
            tn_multiply_fragments(TN_STRICT ? own : sums, fragments[slice % 2]);
        }
#pragma unroll
        for (int i = 0; TN_STRICT && i < 8 * TN_SQUARES_M * TN_SQUARES_N; i++) {
            int down = i / (8 * TN_SQUARES_N), across = i / 4 % (2 * TN_SQUARES_N);
            sums[down][across][i % 4] += own[down][across][i % 4];
        }
    }

    tn_barrier();
    int lane = threadIdx.x % 32;
    tn_sum *own =
        (tn_sum *)ring + (tn_warp_row() + lane / 4) * TN_PITCH + tn_warp_column() + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * TN_SQUARES_M; i++) {
#pragma unroll
        for (int j = 0; j < 2 * TN_SQUARES_N; j++)
            tn_write_words<2>(own + i * 8 * TN_PITCH + j * 8, sums[i / 2][j] + i % 2 * 2);
    }
    tn_barrier();
}

// A thread finishes eight columns in each of several rows, in runs of TN_LANES that lie beside its
// neighbours'. It takes a few rows at once, so that their loads are in flight together.
enum {
    TN_ACROSS = TN_TILE_N / 8,
    TN_FINISH_ROWS = TN_THREADS / TN_ACROSS,
    TN_FINISHES = TN_TILE_M / TN_FINISH_ROWS,
    TN_AT_ONCE = TN_FINISHES < 4 || TN_COSTLY_EPILOGUE ? 1 : 4,
};

#if TN_SPLIT > 1
// Returns whether this block ended last, in which case its tile now holds the whole sums.
TN_DEVICE bool tn_combine_splits(const tn_arguments *args) {
    constexpr int area = TN_TILE_M * TN_TILE_N;
    tn_sum *own =
        (tn_sum *)tn_shared() + threadIdx.x / TN_ACROSS * TN_PITCH + threadIdx.x % TN_ACROSS * 8;
    tn_sum *parts = (tn_sum *)TN_WORKSPACE + blockIdx.x * TN_SPLIT * area + threadIdx.x * 8;
#pragma unroll
    for (int i = 0; i < TN_FINISHES; i++) {
        tn_sum values[8];
        tn_read_words<8>(values, own + i * TN_FINISH_ROWS * TN_PITCH);
        tn_write_words<8>(parts + blockIdx.y * area + i * TN_THREADS * 8, values);
    }
    tn_barrier();
    bool *last = (bool *)((tn_sum *)tn_shared() + TN_TILE_N);
    if (threadIdx.x == 0) {
        unsigned *counter = (unsigned *)TN_COUNTERS + blockIdx.x;
        *last = tn_count_arrival(counter) == TN_SPLIT - 1;
        if (*last) *counter = 0;
    }
    tn_barrier();
    if (!*last) return false;
#pragma unroll 2
    for (int i = 0; i < TN_FINISHES; i++) {
        tn_sum total[8] = {};
#pragma unroll
        for (int split = 0; split < TN_SPLIT; split++) {
            tn_sum values[8];
            tn_read_words<8>(values, parts + split * area + i * TN_THREADS * 8);
#pragma unroll
            for (int j = 0; j < 8; j++) total[j] += values[j];
        }
        tn_write_words<8>(own + i * TN_FINISH_ROWS * TN_PITCH, total);
    }
    if (TN_LANES < 8) tn_barrier();
    return true;
}
#endif

// The columns that are cut into tiles together.
#if TN_CONV && TN_GROUP_FILTERS
#define TN_TILED_COLUMNS TN_GROUP_FILTERS
#define TN_GROUP_COUNT (TN_N / TN_GROUP_FILTERS)
#else
#define TN_TILED_COLUMNS TN_N
#define TN_GROUP_COUNT 1
#endif

// A column past its group's `end` is as one past the output's.
TN_DEVICE tn_index tn_column_before(const tn_arguments *args, tn_index column, tn_index end) {
    return TN_GROUP_COUNT == 1 || TN_WHOLE_COLUMNS || column < end ? column : TN_N;
}

TN_KERNEL(TN_THREADS, TN_RESIDENT_BLOCKS) {
    tn_release_next();
    tn_warm(args);
    tn_index in_group = tn_tiles(TN_TILED_COLUMNS, TN_TILE_N);
    tn_index tiles_m = tn_tiles(TN_M, TN_TILE_M), tiles_n = TN_GROUP_COUNT * in_group;
    tn_index tile = blockIdx.x, batch = TN_BATCHED ? tile / tiles_n / tiles_m : 0;
    tn_index group = TN_GROUP_COUNT == 1 ? 0 : tile % tiles_n / in_group;
    tn_index row = TN_IN_COURSE(tile / tiles_n % tiles_m, tiles_m) * TN_TILE_M,
             column = group * TN_TILED_COLUMNS + tile % in_group * TN_TILE_N;
    int splits = TN_SPLIT > 1 ? gridDim.y : 1, split = TN_SPLIT > 1 ? blockIdx.y : 0;
    int steps = (int)tn_tiles(TN_K, TN_STEP), first = steps * split / splits;
    tn_multiply_tile(args, tn_copier_for(args, batch, row, column), first,
                     steps * (split + 1) / splits - first);

    int own_row = threadIdx.x / TN_ACROSS, own_column = threadIdx.x % TN_ACROSS * TN_LANES;
    tn_sum *own = (tn_sum *)tn_shared() + own_row * TN_PITCH + own_column;
    row += own_row;
    column += own_column;
    tn_sum bias[8];
#pragma unroll
    for (int j = 0; j < 8; j += TN_LANES)
        tn_read_bias<TN_LANES>(args, column + j * TN_ACROSS, bias + j);
#if TN_SPLIT > 1
    if (splits > 1 && !tn_combine_splits(args)) return;
#endif
#pragma unroll 1
    for (int done = 0; done < TN_FINISHES; done += TN_AT_ONCE) {
        float values[TN_AT_ONCE * 8];
        const tn_residual no_residual[TN_LANES] = {};
#pragma unroll
        for (int i = 0; i < TN_AT_ONCE * 8; i += TN_LANES) {
            int down = (done + i / 8) * TN_FINISH_ROWS, right = i % 8 * TN_ACROSS;
            tn_sum sums[TN_LANES];
            tn_read_words<TN_LANES>(sums, own + down * TN_PITCH + right);
#pragma unroll
            for (int j = i; j < i + TN_LANES; j++)
                values[j] = tn_as_value(sums[j - i] + bias[j % 8]);
            tn_finish<TN_LANES>(args, batch, row + down, column + right, values + i, no_residual);
        }
#pragma unroll
        for (int i = 0; i < TN_AT_ONCE * 8; i += TN_LANES)
            tn_write_output<TN_LANES>(
                args, batch, row + (done + i / 8) * TN_FINISH_ROWS,
                tn_column_before(args, column + i % 8 * TN_ACROSS, (group + 1) * TN_TILED_COLUMNS),
                values + i);
    }
}
