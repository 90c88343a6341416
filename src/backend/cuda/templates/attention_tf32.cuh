// One warpgroup's pass over `groups` groups of float32 keys, on wgmma. That rounds nothing and
// transposes no floats, so the block first recasts each tile: the keys as they are, and the values
// with a row for each column, each rounded or followed by its rests. The next tile arrives while
// that is multiplied.
#pragma once

#include "attention_tiles.cuh"
#include "hopper_registers.cuh"

constexpr int TEAM_WARPS = 4;                             // that must take a pass together
constexpr int KEY_PANEL_BYTES = 128 * TILE_KEYS;          // for 32 of the depth
constexpr int VALUE_PANEL_BYTES = 128 * 16 * WIDTH_STEPS; // for 32 keys

static_assert(ROW_TILES == 1 && KEY_WARPS == 1 && ROW_WARPS % 4 == 0, "warps are rows of 16");
static_assert(!WEIGHTS, "it makes no survey");
static_assert(STAGES == 1 && PASSES == 1, "one tile is recast at a time");

typedef tn_vector<unsigned, 4> four_words;

TN_DEVICE unsigned char *recast_keys() {
    return tn_shared();
}

TN_DEVICE unsigned char *recast_values() {
    return tn_shared() + RECAST_KEY_BYTES;
}

// ---- Recasting ----

TN_DEVICE void put_chunk(unsigned char *panels, int panel_bytes, int row, int chunk, four_words x) {
    four_words *to =
        (four_words *)(panels + chunk / 8 * panel_bytes + row * 128) + (chunk % 8 ^ row % 8);
    if (!STRICT) tn_round_to_heads(x.at);
    *to = x;
    UNROLLED for (int i = 0; i < 4; i++) x.at[i] = tn_rest_of(x.at[i]);
    if (STRICT) to[RECAST_BYTES / 16] = x;
}

// The values get the orders that attention_mma.cuh reads them in: of every 8 keys, and of every 16
// columns, the even ones come first.
TN_DEVICE void recast_tile(const element *tile) {
    constexpr int KEY_CHUNKS = DEPTH / 4, VALUE_CHUNKS = WIDTH / 4;
    UNROLLED for (int done = 0; done < TILE_KEYS * KEY_CHUNKS; done += THREADS) {
        unsigned index = done + threadIdx.x, row = index / KEY_CHUNKS, chunk = index % KEY_CHUNKS;
        if (TILE_KEYS * KEY_CHUNKS % THREADS && row >= TILE_KEYS) break;
        put_chunk(recast_keys(), KEY_PANEL_BYTES, row, chunk,
                  ((const four_words *)(tile + row * key_layout::PITCH))[chunk]);
    }
    UNROLLED for (int done = 0; done < TILE_KEYS / 4 * VALUE_CHUNKS; done += THREADS) {
        unsigned index = done + threadIdx.x, chunk = index / VALUE_CHUNKS,
                 column = index % VALUE_CHUNKS * 4;
        if (TILE_KEYS / 4 * VALUE_CHUNKS % THREADS && chunk >= TILE_KEYS / 4) break;
        const element *first = tile + key_layout::ELEMENTS +
                               (chunk / 2 * 8 + chunk % 2) * value_layout::PITCH + column;
        four_words rows[4];
        UNROLLED for (int i = 0; i < 4; i++) rows[i] =
            *(const four_words *)(first + 2 * i * value_layout::PITCH);
        UNROLLED for (int i = 0; i < 4; i++) {
            put_chunk(recast_values(), VALUE_PANEL_BYTES,
                      column / 16 * 16 + i % 2 * 8 + column % 16 / 2 + i / 2, chunk,
                      {{rows[0].at[i], rows[1].at[i], rows[2].at[i], rows[3].at[i]}});
        }
    }
}

TN_DEVICE void round_queries(element *queries) {
    for (unsigned i = threadIdx.x; i < BLOCK_ROWS * DEPTH / 4; i += THREADS) {
        four_words &place =
            ((four_words *)(queries + i / (DEPTH / 4) * QUERY_PITCH))[i % (DEPTH / 4)];
        four_words x = place;
        tn_round_to_heads(x.at);
        place = x;
    }
}

// `queries` is null unless they came with this tile.
TN_DEVICE void publish_copies(const element *tile, element *queries) {
    tn_barrier();
    if (!STRICT && queries) round_queries(queries);
    recast_tile(tile);
    tn_fence_for_copy_engine();
}

// ---- Products ----

template <int tiles> TN_DEVICE void pin(float (*sums)[4]) {
    UNROLLED for (int i = 0; i < 4 * tiles; i++) tn_pin(sums[i / 4][i % 4]);
}

// Starts sums = a b or sums += a b, for `steps` of a panel of b.
template <int tiles, int steps>
TN_DEVICE void start_run(float (*sums)[4], unsigned (*a)[4], unsigned long long b, bool adds) {
    tn_left_terms terms[steps];
    UNROLLED for (int i = 0; i < 4 * steps; i++) {
        tn_pin(a[i / 4][i % 4]);
        if (!STRICT) continue;
        tn_pin(terms[i / 4].rest[i % 4] = tn_rest_of(a[i / 4][i % 4]));
        tn_pin(terms[i / 4].nearest[i % 4] = a[i / 4][i % 4] + TN_HALF_HEAD_UNIT);
    }
    tn_begin_products();
    UNROLLED for (int i = 0; STRICT && i < steps; i++) {
        tn_wgmma_tf32<tiles>(sums, terms[i].rest, b + 2 * i, adds || i);
        tn_wgmma_tf32<tiles>(sums, terms[i].nearest, b + RECAST_BYTES / 16 + 2 * i, true);
    }
    UNROLLED for (int i = 0; i < steps; i++)
        tn_wgmma_tf32<tiles>(sums, a[i], b + 2 * i, adds || i || STRICT);
    tn_commit_products();
}

// The same, but in strict work it is over when this returns.
template <int tiles, int steps>
TN_DEVICE void add_run(float (*sums)[4], unsigned (*a)[4], unsigned long long b, bool adds) {
    if (!STRICT) return start_run<tiles, steps>(sums, a, b, adds);
    float run[tiles][4];
    start_run<tiles, steps>(run, a, b, false);
    tn_wait_for_products<0>();
    pin<tiles>(run);
    UNROLLED for (int i = 0; i < 4 * tiles; i++) {
        sums[i / 4][i % 4] = adds ? sums[i / 4][i % 4] + run[i / 4][i % 4] : run[i / 4][i % 4];
    }
}

template <int groups, bool surveys>
TN_DEVICE void attend(const tn_arguments *args, corner first, warp_memory memory, query_fragments &,
                      score_terms &terms, warp_state &state) {
    constexpr int LAST_STEPS = (DEPTH_STEPS - 1) % 4 + 1, SUM_TILES = 2 * WIDTH_STEPS;
    float products[1][4 * groups][4];
    unsigned long long keys = tn_describe(recast_keys()), values = tn_describe(recast_values());
    unsigned queries[DEPTH_STEPS][4];
    UNROLLED for (int start = 0; start < DEPTH_STEPS; start += 4, keys += KEY_PANEL_BYTES / 16) {
        UNROLLED for (int step = start; step < start + 4 && step < DEPTH_STEPS; step++) {
            load_query(queries[step], memory.queries, 0, step);
        }
        if (start + 4 <= DEPTH_STEPS)
            add_run<4 * groups, 4>(products[0], queries + start, keys, start > 0);
        else
            add_run<4 * groups, LAST_STEPS>(products[0], queries + start, keys, start > 0);
    }
    tn_wait_for_products<0>();
    pin<4 * groups>(products[0]);

    unsigned weights[1][4 * groups][4];
    apply_score<groups>(args, first, terms, memory.scratch, products);
    weigh<groups, surveys>(args, products, state, weights);
    // A weight that is NaN shows in its row's total.
    UNROLLED for (int i = 0; !STRICT && i < 16 * groups; i++)
        tn_pin(weights[0][i / 4][i % 4] += TN_HALF_HEAD_UNIT);
    pin<SUM_TILES>(state.sums[0]);
    UNROLLED for (int g = 0; g < groups; g++) UNROLLED for (int n = 0; n < SUM_TILES; n += 8) {
        unsigned long long b = values + (g * VALUE_PANEL_BYTES + 8 * n * 128) / 16;
        if (n + 8 <= SUM_TILES)
            add_run<8, 4>(state.sums[0] + n, weights[0] + 4 * g, b, true);
        else
            add_run<4, 4>(state.sums[0] + n, weights[0] + 4 * g, b, true);
    }
    tn_wait_for_products<0>();
    pin<SUM_TILES>(state.sums[0]);
}
