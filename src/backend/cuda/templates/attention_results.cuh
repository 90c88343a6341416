// Writes attention's results, merging the softmaxes of those who shared a row's keys.
#pragma once

#include "attention_tiles.cuh"

// A row's partial result: its weighted sums, then its maximum and its total weight.
constexpr int PART_MOST = tile_layout<WIDTH>::PADDED;
constexpr int PART_PITCH = PART_MOST + 8;

TN_DEVICE result_element *result_row(const tn_arguments *args, tn_index stack, tn_index row) {
    query_place place = locate(args, stack, row);
    return RESULTS + (result_offset(args, place.batch) + place.row * RESULT_STRIDE);
}

TN_DEVICE float row_scale(const tn_arguments *args, tn_index stack, tn_index row, float total,
                          float most) {
    return result_scale(
        args, with_sink(args, locate(args, stack, row).batch, total, most, EXPONENT_SCALE));
}

typedef tn_vector<float, 4> four_sums;

// With FLOATS: puts a thread's sums for its row r in their places, times `scale`.
TN_DEVICE void write_floats(const warp_state &state, int r, float scale, float *row) {
    int column = threadIdx.x % 4 * 4;
    UNROLLED for (int n = 0; n < (WIDTH + 15) / 16; n++) {
        const float *even = state.sums[r / 2][2 * n] + r % 2 * 2,
                    *odd = state.sums[r / 2][2 * n + 1] + r % 2 * 2;
        if (WIDTH % 16 == 0 || 16 * n + column < WIDTH)
            *(four_sums *)(row + 16 * n + column) = {
                {even[0] * scale, odd[0] * scale, even[1] * scale, odd[1] * scale}};
    }
}

// Two neighbouring columns of a row's sums.
struct sum_pair {
    int place; // among the row's pairs
    float at[2];
};

// A thread's pair n of its row r, without FLOATS. Values that are codes deal out their columns.
TN_DEVICE sum_pair pair_of_sums(const warp_state &state, int r, int n) {
    constexpr int CODES = VALUE_CODES;
    sum_pair pair = {(n / CODES * 4 + (int)threadIdx.x % 4) * CODES + n % CODES};
    UNROLLED for (int i = 0; i < 2; i++) {
        int own = n % CODES * 2 + i;
        pair.at[i] = state.sums[r / 2][n / CODES * CODES + own % CODES][r % 2 * 2 + own / CODES];
    }
    return pair;
}

// For a warp that has seen all of its rows' keys. `staging` is where its queries were.
TN_DEVICE void write_whole_rows(const tn_arguments *args, corner first, const warp_state &state,
                                element *staging) {
    int lane = threadIdx.x % 32;
    UNROLLED for (int r = 0; FLOATS && r < ROWS; r++) {
        tn_index row = first.row + 8 * r + lane / 4;
        if (row < HEADS * QUERY_COUNT)
            write_floats(state, r, row_scale(args, first.stack, row, state.total[r], state.most[r]),
                         (float *)result_row(args, first.stack, row));
    }
    if (FLOATS) return;
    tn_warp_barrier();
    UNROLLED for (int r = 0; r < ROWS; r++) {
        tn_index row = first.row + 8 * r + lane / 4;
        float scale = row_scale(args, first.stack, row, state.total[r], state.most[r]);
        unsigned *pairs = (unsigned *)(staging + (8 * r + lane / 4) * QUERY_PITCH);
        UNROLLED for (int n = 0; n < WIDTH / 8; n++) {
            sum_pair sums = pair_of_sums(state, r, n);
            finish(args, locate(args, first.stack, row).batch, 2 * sums.place, scale, sums.at);
            pairs[sums.place] = pack(sums.at[0], sums.at[1]);
        }
    }
    tn_warp_barrier();
    typedef tn_vector<unsigned, 4> chunk;
    constexpr int CHUNKS = WIDTH / 8;
    UNROLLED for (int pass = 0; pass < WARP_ROWS * CHUNKS; pass += 32) {
        int row = (pass + lane) / CHUNKS, column = (pass + lane) % CHUNKS * 8;
        if (row < WARP_ROWS && first.row + row < HEADS * QUERY_COUNT)
            store_results(args, result_row(args, first.stack, first.row + row) + column,
                          *(const chunk *)(staging + row * QUERY_PITCH + column));
    }
}

TN_DEVICE void write_part(const warp_state &state, float *part) {
    typedef tn_vector<float, 2> two;
    int lane = threadIdx.x % 32;
    UNROLLED for (int r = 0; r < ROWS; r++) {
        two *pairs = (two *)(part + (8 * r + lane / 4) * PART_PITCH);
        if (FLOATS) write_floats(state, r, 1.0f, (float *)pairs);
        UNROLLED for (int n = 0; !FLOATS && n < WIDTH / 8; n++) {
            sum_pair sums = pair_of_sums(state, r, n);
            pairs[sums.place] = two{{sums.at[0], sums.at[1]}};
        }
        if (lane % 4 == 0) pairs[PART_MOST / 2] = two{{state.most[r], state.total[r]}};
    }
}

struct merged {
    four_sums sums;
    float most, total;
};

// Four columns of one row, from `count` parts. The loads of a batch are all under way at once.
template <int batch>
TN_DEVICE merged merge(const tn_arguments *args, const float *row, int column, int count) {
    merged all = {{}, minus_infinity(), 0.0f};
    _Pragma("unroll 1") for (int first = 0; first < count; first += batch) {
        tn_vector<float, 2> heads[batch];
        four_sums sums[batch];
        float most = all.most;
        UNROLLED for (int i = 0; i < batch; i++) {
            const float *part = row + lesser(first + i, count - 1) * BLOCK_ROWS * PART_PITCH;
            heads[i] = *(const tn_vector<float, 2> *)(part + PART_MOST);
            sums[i] = *(const four_sums *)(part + column);
            most = fmaxf(most, heads[i].at[0]);
        }
        if (first) {
            float kept = weight(args, all.most, reference(most));
            all.total *= kept;
            UNROLLED for (int c = 0; c < 4; c++) all.sums.at[c] *= kept;
        }
        all.most = most;
        UNROLLED for (int i = 0; i < batch; i++) {
            float share = first + i < count ? weight(args, heads[i].at[0], reference(most)) : 0.0f;
            all.total += share * heads[i].at[1];
            UNROLLED for (int c = 0; c < 4; c++) all.sums.at[c] += share * sums[i].at[c];
        }
    }
    return all;
}

// Merges `count` parts of the block's rows into the results or, if it is not null, into `larger`.
template <int batch = KEY_WARPS>
TN_DEVICE void merge_parts(const tn_arguments *args, tn_index stack, tn_index first_row,
                           const float *parts, int count, float *larger) {
    constexpr int CHUNKS = WIDTH / 4;
    UNROLLED for (int first = 0; first < BLOCK_ROWS * CHUNKS; first += THREADS) {
        int index = first + threadIdx.x, row = index / CHUNKS, column = index % CHUNKS * 4;
        if (row >= BLOCK_ROWS || first_row + row >= HEADS * QUERY_COUNT) break;
        merged all = merge<batch>(args, parts + row * PART_PITCH, column, count);
        if (larger) {
            float *part = larger + row * PART_PITCH;
            *(four_sums *)(part + column) = all.sums;
            if (column == 0) *(tn_vector<float, 2> *)(part + PART_MOST) = {{all.most, all.total}};
        } else {
            result_element *to = result_row(args, stack, first_row + row) + column;
            float(&sums)[4] = all.sums.at;
            float scale = row_scale(args, stack, first_row + row, all.total, all.most);
            finish(args, locate(args, stack, first_row + row).batch, column, scale, sums);
            if (FLOATS)
                *(four_sums *)to = all.sums;
            else
                store_results<2>(args, to, {{pack(sums[0], sums[1]), pack(sums[2], sums[3])}});
        }
    }
}

// Each block leaves its part in the workspace, and the last to do so merges them all.
TN_DEVICE void merge_blocks(const tn_arguments *args, tn_index stack, tn_index first_row,
                            float *parts, unsigned blocks) {
    constexpr int PART = BLOCK_ROWS * PART_PITCH;
    float *all = WORKSPACE + blockIdx.x * gridDim.y * PART;
    merge_parts(args, stack, first_row, parts, KEY_WARPS, all + blockIdx.y * PART);
    tn_barrier();
    unsigned *earlier = (unsigned *)parts;
    if (threadIdx.x == 0) *earlier = tn_count_arrival(COUNTERS + blockIdx.x);
    tn_barrier();
    if (*earlier != blocks - 1) return;
    if (threadIdx.x == 0) COUNTERS[blockIdx.x] = 0;
    merge_parts<KEY_WARPS == 1 ? 4 : 16>(args, stack, first_row, all, blocks, nullptr);
}
