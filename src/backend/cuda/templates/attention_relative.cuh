// Relative positions: each product gains its query, or its key, times a table's row for the
// distance from one to the other. A warp multiplies its rows and keys by all the distances that
// they span, and shuffles each result along its diagonal to the thread that needs it.
//
// A block's distances count from that of its last row and first key. They stream through a ring in
// shared memory, in step with the keys.
#pragma once

#include "attention_tiles.cuh"

constexpr int RING_ROWS = BLOCK_ROWS + STAGES * TILE_KEYS;
constexpr int TABLE_PITCH = key_layout::PADDED + CHUNK;
constexpr int TABLES_ELEMENTS = (QUERY_TABLE + KEY_TABLE) * RING_ROWS * TABLE_PITCH;

static_assert(!RELATIVE || (!WARPGROUPS && HEADS == 1), "tables take mma, and one head");

// Copies `count` distances from `first`, for the block whose first row and key are at `block`.
template <int count>
TN_DEVICE void copy_distances(const tn_arguments *args, corner block, unsigned first,
                              element *tables) {
    constexpr int CHUNKS = key_layout::PADDED / CHUNK;
    tn_index origin = block.key - block.row + QUERY_COUNT - BLOCK_ROWS;
    UNROLLED for (int done = 0; done < count * CHUNKS; done += THREADS) {
        unsigned index = done + threadIdx.x, own = first + index / CHUNKS;
        if (count * CHUNKS % THREADS && index >= count * CHUNKS) break;
        int column = index % CHUNKS * CHUNK;
        tn_index row = origin + (tn_index)own;
        bool valid = row >= 0 && row < QUERY_COUNT + KEY_COUNT - 1 && column < DEPTH;
        element *to = tables + own % RING_ROWS * TABLE_PITCH + column;
        UNROLLED for (int side = !QUERY_TABLE; side <= KEY_TABLE; side++) {
            tn_copy_async(to + side * QUERY_TABLE * RING_ROWS * TABLE_PITCH,
                          table_row(args, side, block.stack, valid ? row : 0) + column, valid);
        }
    }
}

// The 16 distances that make tile `u` of a window.
TN_DEVICE const element *window_tile(const element *table, unsigned window, int u) {
    return table + (window + 16 * u) % RING_ROWS * TABLE_PITCH;
}

// Counted in eights, row R and key t meet the window's distances V = t - R + ROWS - 1 and V + 1.
// This is where a thread's pair `e` lies among those sixteen.
TN_DEVICE int diagonal_place(int e) {
    int lane = threadIdx.x % 32;
    return lane % 4 * 2 + e + 7 - lane / 4;
}

// Adds the queries' term for group `g`. The products of a row stay within its quad of threads.
template <int tiles>
TN_DEVICE void add_query_term(warp_memory memory, query_fragments &queries, int g,
                              float (&products)[ROW_TILES][tiles][4]) {
    int lane = threadIdx.x % 32,
        place = (lane % 8 + lane / 16 * 8) * TABLE_PITCH + lane / 8 % 2 * CHUNK;
    float spans[ROW_TILES][6][4] = {};
    UNROLLED for (int step = 0; step < DEPTH_STEPS; step++) {
        int kept = refresh_queries(queries, memory, step);
        UNROLLED for (int u = 0; u < ROW_TILES + 2; u++) {
            unsigned b[4];
            tn_load_matrices(b, window_tile(memory.tables, memory.window, 2 * g + u) + place +
                                    STEP * step);
            UNROLLED for (int m = 0; m < ROW_TILES; m++) {
                int own = u - (ROW_TILES - 1 - m);
                if (own < 0 || own > 2) continue;
                mma(spans[m][2 * own], queries[m][kept], b[0], b[1]);
                mma(spans[m][2 * own + 1], queries[m][kept], b[2], b[3]);
            }
        }
    }
    UNROLLED for (int e = 0; e < 2; e++) {
        int p = diagonal_place(e), from = lane / 4 * 4 + p % 8 / 2;
        UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int t = 0; t < 5; t++) {
            const float *pair = spans[r / 2][t + 1 - r % 2] + r % 2 * 2;
            float x = tn_shuffle(p % 2 ? pair[1] : pair[0], from);
            if (t < 4 && p < 8) products[r / 2][4 * g + t][r % 2 * 2 + e] += x;
            if (t > 0 && p >= 8) products[r / 2][4 * g + t - 1][r % 2 * 2 + e] += x;
        }
    }
}

// Multiplies group `g` of the keys by the queries and by their own table, whose distances are the
// rows of that product. The products of a key stay within its column of threads.
template <int tiles>
TN_DEVICE void multiply_with_key_term(warp_memory memory, query_fragments &queries, int g,
                                      float (&products)[ROW_TILES][tiles][4]) {
    int lane = threadIdx.x % 32;
    const element *table = memory.tables + QUERY_TABLE * RING_ROWS * TABLE_PITCH +
                           lane % 16 * TABLE_PITCH + lane / 16 * CHUNK;
    float spans[4][ROW_TILES + 1][4] = {};
    UNROLLED for (int step = 0; step < DEPTH_STEPS; step++) {
        unsigned keys[2][4];
        int kept = refresh_queries(queries, memory, step);
        UNROLLED for (int n = 0; n < 2; n++)
            multiply_keys(memory, queries, kept, step, 2 * g + n, keys[n], products);
        UNROLLED for (int u = 0; u < ROW_TILES + 2; u++) {
            unsigned a[4];
            tn_load_matrices(a, window_tile(table, memory.window, 2 * g + u) + STEP * step);
            UNROLLED for (int t = 0; t < 4; t++) {
                int own = u - t / 2;
                if (own < 0 || own > ROW_TILES) continue;
                mma(spans[t][own], a, keys[t / 2][t % 2 * 2], keys[t / 2][t % 2 * 2 + 1]);
            }
        }
    }
    UNROLLED for (int e = 0; e < 2; e++) {
        int p = diagonal_place(e), from = p % 8 * 4 + lane % 4;
        UNROLLED for (int t = 0; t < 4; t++) UNROLLED for (int r = 0; r <= ROWS; r++) {
            int v = t % 2 + ROWS - r;
            float x = tn_shuffle(spans[t][v / 2][v % 2 * 2 + e], from);
            if (r < ROWS && p >= 8) products[r / 2][4 * g + t][r % 2 * 2 + e] += x;
            if (r > 0 && p < 8) products[(r - 1) / 2][4 * g + t][(r - 1) % 2 * 2 + e] += x;
        }
    }
}
