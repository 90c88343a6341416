// How a block of attention is laid out, and how its queries, keys and values reach shared memory.
#pragma once

#include "attention_scores.cuh"
#include "tf32.cuh"

constexpr int THREADS = 32 * ROW_WARPS * KEY_WARPS;
constexpr int BLOCK_ROWS = WARP_ROWS * ROW_WARPS;
constexpr int PASS_KEYS = WARP_KEYS * KEY_WARPS;
constexpr int TILE_KEYS = PASS_KEYS * PASSES;
constexpr int DEPTH_STEPS = (DEPTH + STEP - 1) / STEP;
// wgmma reads tiles of 16-bit floats as they arrive, and those of float32 once they are recast.
constexpr bool SWIZZLES = WARPGROUPS && !FLOATS, RECASTS = WARPGROUPS && FLOATS;
constexpr int WIDTH_STEPS = SWIZZLES  ? (WIDTH + 63) / 64 * 4
                            : RECASTS ? (WIDTH + 31) / 32 * 2
                                      : (WIDTH + 15) / 16;
constexpr int RECAST_KEY_BYTES = (DEPTH + 31) / 32 * 128 * TILE_KEYS;
constexpr int RECAST_BYTES = RECASTS ? RECAST_KEY_BYTES + 64 * WIDTH_STEPS * TILE_KEYS : 0;

// For ldmatrix, rows are padded by 16 bytes against bank conflicts. wgmma reads panels of 64
// columns, whose rows are swizzled instead.
template <int COLUMNS> struct tile_layout {
    static constexpr int PADDED = (COLUMNS + 15) / 16 * 16;
    static constexpr int PITCH = SWIZZLES ? 64 : PADDED + CHUNK;
    static constexpr int ELEMENTS = TILE_KEYS * (SWIZZLES ? (COLUMNS + 63) / 64 * 64 : PITCH);

    TN_DEVICE int place(int row, int column) {
        if (!SWIZZLES) return row * PITCH + column;
        return (column / 64 * TILE_KEYS + row) * 64 + (column % 64 ^ row % 8 * 8);
    }
};

// An element of keys or values may be several of a cache's codes, or half of one of its floats.
constexpr int KEY_CODES = key_format::BITS < 16 ? 16 / key_format::BITS : 1;
constexpr int VALUE_CODES = value_format::BITS < 16 ? 16 / value_format::BITS : 1;
constexpr int KEY_COLUMNS = DEPTH * key_format::BITS / 16,
              VALUE_COLUMNS = WIDTH * value_format::BITS / 16;
typedef tile_layout<KEY_COLUMNS> key_layout;
typedef tile_layout<VALUE_COLUMNS> value_layout;
constexpr int TILE_ELEMENTS = key_layout::ELEMENTS + value_layout::ELEMENTS;

// The queries' rows are wide enough to carry the results out.
constexpr int QUERY_PITCH = tile_layout<(DEPTH > WIDTH ? DEPTH : WIDTH)>::PADDED + CHUNK;
constexpr bool KEEPS_QUERIES = !WARPGROUPS && DEPTH_STEPS * ROW_TILES <= 8; // in registers

typedef softmax_state<2 * WIDTH_STEPS> warp_state;
typedef unsigned query_fragments[ROW_TILES][KEEPS_QUERIES ? DEPTH_STEPS : 1][4];

// Where one warp's operands start.
struct warp_memory {
    const element *queries, *keys, *values;
    float *scratch;
    const element *tables;
    unsigned window; // the distance from its last row to its first key, as the tables count
};

TN_DEVICE void copy_queries(const tn_arguments *args, tn_index stack, tn_index first_row,
                            element *queries) {
    constexpr int CHUNKS = 2 * DEPTH_STEPS, COUNT = BLOCK_ROWS * CHUNKS;
    UNROLLED for (int first = 0; first < COUNT; first += THREADS) {
        unsigned index = first + threadIdx.x, row = index / CHUNKS, column = index % CHUNKS * CHUNK;
        if (COUNT % THREADS && index >= COUNT) break;
        query_place place = locate(args, stack, first_row + (tn_index)row);
        tn_copy_async(queries + row * QUERY_PITCH + column,
                      QUERIES + (query_offset(args, place.batch) + place.row * QUERY_STRIDE) +
                          column,
                      DEPTH % 16 == 0 || column < DEPTH);
    }
}

// Copies a tile of keys or values, of which `left` exist, with zeros in the padding. A thread's
// rows are whole groups apart where they can be, so that its addresses differ by constants. Of
// floats it takes a chunk in each half of the row.
template <int COLUMNS, typename format>
TN_DEVICE void copy_rows(element *tile, const element *source, tn_index stride, tn_index left) {
    typedef tile_layout<COLUMNS> layout;
    constexpr int CHUNKS = layout::PADDED / (format::BITS == 32 ? 16 : 8), MOST = THREADS / CHUNKS;
    constexpr int SWEEP = MOST >= 32 ? MOST / 32 * 32 : MOST >= 8 ? 8 << MOST / 16 : MOST;
    int row = threadIdx.x / CHUNKS, column = threadIdx.x % CHUNKS * CHUNK;
    if (THREADS != SWEEP * CHUNKS && row >= SWEEP) return;
    source += row * stride + column;
    UNROLLED for (int first = 0; first < TILE_KEYS; first += SWEEP) {
        if (TILE_KEYS % SWEEP && first + row >= TILE_KEYS) break;
        int groups = first / 32 * 32, place = layout::place(permuted(first % 32 + row), column);
        UNROLLED for (int right = 0; right < layout::PADDED; right += CHUNKS * CHUNK) {
            bool valid = (WHOLE_TILES || first + row < left) &&
                         (COLUMNS % 16 == 0 || column + right < COLUMNS);
            tn_copy_async(tile + place + groups * layout::PITCH + right,
                          source + first * stride + right, valid);
        }
    }
}

TN_DEVICE void copy_tile(const tn_arguments *args, tn_index stack, tn_index key, element *tile,
                         bool with_values) {
    tn_index batch = stack * HEADS, left = KEY_COUNT - key;
    copy_rows<KEY_COLUMNS, key_format>(tile, KEYS + (key_offset(args, batch) + key * KEY_STRIDE),
                                       KEY_STRIDE, left);
    if (!with_values) return;
    copy_rows<VALUE_COLUMNS, value_format>(
        tile + key_layout::ELEMENTS, VALUES + (value_offset(args, batch) + key * VALUE_STRIDE),
        VALUE_STRIDE, left);
}

// How many steps of the depth a register of keys serves.
constexpr int SHARED_STEPS = KEY_CODES > 1 ? KEY_CODES / 2 : 1;

// In the order in which attention_caches.cuh takes the depth.
TN_DEVICE void load_query_for_codes(unsigned (&fragment)[4], const element *queries, int row_tile,
                                    int step) {
    constexpr int CODES = KEY_CODES;
    int lane = threadIdx.x % 32;
    queries += (16 * row_tile + lane / 4) * QUERY_PITCH + step / SHARED_STEPS * 8 * CODES +
               lane % 4 * 2 * CODES + step % SHARED_STEPS * 2;
    UNROLLED for (int r = 0; r < 2; r++) {
        const unsigned *pairs = (const unsigned *)(queries + 8 * r * QUERY_PITCH);
        fragment[r] = tn_pick_bytes(pairs[0], pairs[CODES / 2], 0x5410);
        fragment[2 + r] = tn_pick_bytes(pairs[0], pairs[CODES / 2], 0x7632);
    }
}

TN_DEVICE void load_query(unsigned (&fragment)[4], const element *queries, int row_tile, int step) {
    if (KEY_CODES > 1) return load_query_for_codes(fragment, queries, row_tile, step);
    int lane = threadIdx.x % 32;
    tn_load_matrices(fragment, queries + (16 * row_tile + lane % 16) * QUERY_PITCH + STEP * step +
                                   lane / 16 * CHUNK);
}

// Returns where the fragments for a step of the depth are, loading them unless they are kept.
TN_DEVICE int refresh_queries(query_fragments &queries, warp_memory memory, int step) {
    UNROLLED for (int m = 0; !KEEPS_QUERIES && m < ROW_TILES; m++) {
        load_query(queries[m][0], memory.queries, m, step);
    }
    return KEEPS_QUERIES ? step : 0;
}

TN_DEVICE void mma(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if (STRICT) {
        tn_mma_strictly(d, a, tn_terms_of(a), b0, b1);
    } else if (FLOATS) {
        unsigned heads[] = {a[0], a[1], a[2], a[3]};
        tn_round_to_heads(heads);
        tn_mma_tf32(d, heads, tn_nearest_tf32(b0), tn_nearest_tf32(b1));
    } else if (BFLOAT16) {
        tn_mma_bfloat16(d, a, b0, b1);
    } else {
        tn_mma_float16(d, a, b0, b1);
    }
}

// One step of the depth for the warp's keys from 16 * n, which it leaves in `keys`. Not for wgmma.
template <int tiles>
TN_DEVICE void multiply_keys(warp_memory memory, const query_fragments &queries, int kept, int step,
                             int n, unsigned (&keys)[4], float (&products)[ROW_TILES][tiles][4]) {
    int lane = threadIdx.x % 32;
    tn_load_matrices(keys, memory.keys + (16 * n + lane % 8 + lane / 16 * 8) * key_layout::PITCH +
                               lane / 8 % 2 * CHUNK + STEP * step);
    UNROLLED for (int m = 0; m < ROW_TILES; m++) {
        mma(products[m][2 * n], queries[m][kept], keys[0], keys[1]);
        mma(products[m][2 * n + 1], queries[m][kept], keys[2], keys[3]);
    }
}
