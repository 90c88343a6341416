// A matmul of a few rows with weights, whose time is that of reading them. They go from memory
// straight to registers, and a block asks for its first round of them while the previous kernel
// still runs.
//
// A block has TN_TILE_N columns, and its warps share out the depth. Four lanes read a slice of a
// column, 64 bytes, and a warp takes TN_AHEAD slices in a round. A lane's chunk of a row of `a`
// meets its chunk of the weights in the same order, so mma's own order of the depth does not
// matter. Float32 is multiplied by the lanes themselves.
#pragma once

#include "matmul.cuh"

enum {
    TN_THREADS = 32 * TN_WARPS,
    TN_BANDS = TN_TILE_N / 8,
    TN_RESULTS = TN_TILE_M * TN_TILE_N,
    TN_OWN_RESULTS = (TN_RESULTS / TN_LANES + TN_THREADS - 1) / TN_THREADS, // runs of TN_LANES
    TN_ROUND_CHUNKS = 4 * TN_AHEAD * TN_WARPS,
    TN_ROUNDS = (TN_CHUNKS + TN_ROUND_CHUNKS - 1) / TN_ROUND_CHUNKS,
    TN_LANE_ROWS = TN_FLOATS ? TN_TILE_M : TN_TILE_M / 8, // of which a lane reads chunks
};

typedef tn_vector<unsigned, 4> tn_chunk;

TN_DEVICE bool tn_has_chunk(int chunk) {
    return TN_CHUNKS % TN_ROUND_CHUNKS == 0 || chunk < TN_CHUNKS;
}

// A lane's share of a round, in bands of eight columns.
typedef tn_chunk tn_weights[TN_BANDS][TN_AHEAD];

TN_DEVICE void tn_fetch_round(tn_weights &weights, const tn_chunk *(&columns)[TN_BANDS],
                              int first) {
#pragma unroll
    for (int i = 0; i < TN_BANDS * TN_AHEAD; i++) {
        int band = i / TN_AHEAD, slice = i % TN_AHEAD, chunk = first + 4 * slice;
        weights[band][slice] = {};
        if (tn_has_chunk(chunk)) tn_load_once(weights[band][slice].at, columns[band] + chunk);
    }
}

#if TN_FLOATS
typedef float tn_band_sums[TN_TILE_M];

TN_DEVICE int tn_lane_row(int i) {
    return i;
}

TN_DEVICE void tn_add_chunk(tn_band_sums &sums, const tn_chunk (&a)[TN_LANE_ROWS],
                            const tn_chunk &b) {
#pragma unroll
    for (int i = 0; i < 4 * TN_TILE_M; i++)
        sums[i / 4] += tn_float32_to_float(a[i / 4].at[i % 4]) * tn_float32_to_float(b.at[i % 4]);
}

// `band` is its first column, in the warp's tile.
TN_DEVICE void tn_put_sums(tn_sum *band, const tn_band_sums &sums) {
#pragma unroll
    for (int row = 0; row < TN_TILE_M; row++) {
        float sum = sums[row] + tn_shuffle_xor(sums[row], 1);
        sum += tn_shuffle_xor(sum, 2);
        if (threadIdx.x % 4 == 0) band[row * TN_TILE_N + threadIdx.x % 32 / 4] = sum;
    }
}
#else
// One for each half of a chunk, so that neither product waits for the other.
typedef tn_sum tn_band_sums[2][4];

TN_DEVICE int tn_lane_row(int i) {
    return 8 * i + threadIdx.x % 32 / 4;
}

TN_DEVICE void tn_add_chunk(tn_band_sums &sums, const tn_chunk (&a)[TN_LANE_ROWS],
                            const tn_chunk &b) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        unsigned left[4] = {};
#pragma unroll
        for (int i = 0; i < 2 * TN_LANE_ROWS; i++)
            left[i % 2 * 2 + i / 2] = a[i / 2].at[2 * half + i % 2];
        tn_multiply_squares(sums[half], left, b.at[2 * half], b.at[2 * half + 1]);
    }
}

TN_DEVICE void tn_put_sums(tn_sum *band, const tn_band_sums &sums) {
#pragma unroll
    for (int i = 0; i < 2 * TN_LANE_ROWS; i++)
        band[tn_lane_row(i / 2) * TN_TILE_N + threadIdx.x % 4 * 2 + i % 2] =
            sums[0][i] + sums[1][i];
}
#endif

// Leaves each warp's sums in shared memory. `weights` comes with the first round's.
TN_DEVICE void tn_multiply_rounds(const tn_arguments *args, tn_weights &weights,
                                  const tn_chunk *(&columns)[TN_BANDS], tn_index top, int first) {
    const tn_chunk *rows[TN_LANE_ROWS];
#pragma unroll
    for (int i = 0; i < TN_LANE_ROWS; i++)
        rows[i] = (const tn_chunk *)TN_A + tn_a_offset(args, 0) +
                  tn_row_within(args, top + tn_lane_row(i)) * TN_A_STRIDE;
    tn_band_sums sums[TN_BANDS] = {};
#pragma unroll 1
    for (int round = 0; round < TN_ROUNDS; round++, first += TN_ROUND_CHUNKS) {
#pragma unroll
        for (int slice = 0; slice < TN_AHEAD; slice++) {
            int chunk = first + 4 * slice;
            tn_chunk a[TN_LANE_ROWS] = {};
#pragma unroll
            for (int i = 0; i < TN_LANE_ROWS; i++)
                if (tn_has_chunk(chunk)) a[i] = rows[i][chunk];
#pragma unroll
            for (int band = 0; band < TN_BANDS; band++)
                tn_add_chunk(sums[band], a, weights[band][slice]);
        }
        if (round + 1 < TN_ROUNDS) tn_fetch_round(weights, columns, first + TN_ROUND_CHUNKS);
    }
#pragma unroll
    for (int band = 0; band < TN_BANDS; band++)
        tn_put_sums((tn_sum *)tn_shared() + threadIdx.x / 32 * TN_RESULTS + 8 * band, sums[band]);
}

// The place in the tile of a thread's `i`th run of results.
TN_DEVICE int tn_result(int i) {
    return (threadIdx.x + i * TN_THREADS) * TN_LANES;
}

TN_KERNEL(TN_THREADS, TN_RESIDENT_BLOCKS) {
    tn_release_next();
    tn_warm(args);
    tn_index down = tn_tiles(TN_M, TN_TILE_M);
    tn_index top = blockIdx.x % down * TN_TILE_M, left = blockIdx.x / down * TN_TILE_N;
    int first = threadIdx.x / 32 * 4 * TN_AHEAD + threadIdx.x % 4;

    const tn_chunk *columns[TN_BANDS];
#pragma unroll
    for (int band = 0; band < TN_BANDS; band++) {
        tn_index column = left + 8 * band + threadIdx.x % 32 / 4;
        if (!TN_WHOLE_COLUMNS) column = tn_lesser<tn_index>(column, TN_N - 1);
        columns[band] = (const tn_chunk *)TN_B + tn_b_offset(args, 0) + column * TN_B_STRIDE;
    }
    tn_weights weights;
    tn_fetch_round(weights, columns, first);

    tn_sum bias[TN_OWN_RESULTS][TN_LANES];
    if (!TN_BIAS_FIXED) tn_wait_for_previous();
#pragma unroll
    for (int i = 0; i < TN_OWN_RESULTS; i++)
        tn_read_bias<TN_LANES>(args, left + tn_result(i) % TN_TILE_N, bias[i]);
    if (TN_BIAS_FIXED) tn_wait_for_previous();
    tn_residual residual[TN_OWN_RESULTS] = {};
#ifdef TN_RESIDUAL
#pragma unroll
    for (int i = 0; i < TN_OWN_RESULTS; i++) {
        if (tn_result(i) >= TN_RESULTS) break;
        tn_index row = tn_row_within(args, top + tn_result(i) / TN_TILE_N);
        tn_index column = tn_column_within(args, left + tn_result(i) % TN_TILE_N);
        residual[i] = ((const unsigned short *)TN_RESIDUAL)[row * TN_N + column];
    }
#endif

    tn_multiply_rounds(args, weights, columns, top, first);
    tn_barrier();
#pragma unroll
    for (int i = 0; i < TN_OWN_RESULTS; i++) {
        int result = tn_result(i);
        tn_index row = top + result / TN_TILE_N, column = left + result % TN_TILE_N;
        if (result >= TN_RESULTS || row >= TN_M) return;
        float values[TN_LANES];
#pragma unroll
        for (int j = 0; j < TN_LANES; j++) {
            tn_sum sum = 0;
#pragma unroll
            for (int warp = 0; warp < TN_WARPS; warp++)
                sum += ((const tn_sum *)tn_shared())[warp * TN_RESULTS + result + j];
            values[j] = tn_as_value(sum + bias[i][j]);
        }
        tn_finish<TN_LANES>(args, 0, row, column, values, residual + i);
        tn_write_output<TN_LANES>(args, 0, row, column, values);
    }
}
