// The attention kernel, which follows attention_mma.cuh, attention_wgmma.cuh or attention_tf32.cuh.
// A block takes BLOCK_ROWS queries of one stack of heads, whose keys and values stream through a
// ring of STAGES tiles in shared memory.
//
// The warps divide the rows ROW_WARPS ways and each pass's keys KEY_WARPS ways; with SPLITS_KEYS,
// the grid's y axis divides the tiles too. Each part keeps a softmax of its own, and they are
// merged at the end, in a fixed order.
#pragma once

#include "attention_relative.cuh"
#include "attention_results.cuh"

constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1;                // tiles under way
constexpr bool TAKES_WHOLE_ROWS = KEY_WARPS == 1 && !SPLITS_KEYS; // each warp does

static_assert(GROUPS <= 2, "a short pass has one group or all");
static_assert(!WEIGHTS || !(SPLITS_KEYS || RELATIVE), "one block surveys all of a row's keys");

// This block's share of the work.
struct share {
    corner first;
    tn_index end_key;
    unsigned splits; // how many blocks have keys for its rows, or 1
};

// Under a causal mask the last queries take longest, so they go first.
TN_DEVICE share find_share(const tn_arguments *args) {
    unsigned per_stack = (unsigned)((HEADS * QUERY_COUNT + BLOCK_ROWS - 1) / BLOCK_ROWS);
    unsigned job = SPANS && TAKES_WHOLE_ROWS ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    return {
        {(tn_index)(job / per_stack), (tn_index)(job % per_stack) * BLOCK_ROWS, 0}, KEY_COUNT, 1};
}

// Leaves out the tiles that none of the block's queries sees.
TN_DEVICE void narrow_share(const tn_arguments *args, share &own) {
    key_range seen = {KEY_COUNT - 1, 1};
    UNROLLED for (int row = 0; row < BLOCK_ROWS; row += 32) {
        int within = lesser<int>(row + threadIdx.x % 32, BLOCK_ROWS - 1);
        seen = joined(seen, range_of(args, span_at(args, own.first.stack, own.first.row + within)));
    }
    seen = joined_over_warp(seen);
    own.first.key = tn_shuffle(seen.first, 0) / TILE_KEYS * TILE_KEYS;
    own.end_key = tn_shuffle(seen.end, 0);
}

// Keeps this block's part of the keys.
TN_DEVICE void split_share(share &own) {
    tn_index keys = greater<tn_index>(own.end_key - own.first.key, 1);
    tn_index round = (keys > MOST_UNSPLIT_TILES * TILE_KEYS ? (tn_index)gridDim.y : 1) * TILE_KEYS;
    tn_index each = (keys + round - 1) / round * TILE_KEYS;
    own.splits = (unsigned)((keys + each - 1) / each);
    own.first.key += (tn_index)blockIdx.y * each;
    own.end_key = lesser<tn_index>(own.first.key + each, own.end_key);
}

// Such a tile stays where it is after a survey.
TN_DEVICE bool has_one_tile(const share &own) {
    return own.end_key - own.first.key <= TILE_KEYS;
}

// A place in the stream of tiles.
struct cursor {
    unsigned stage;
    tn_index key;
    bool surveys; // the keys come again, with their values
};

TN_DEVICE element *tile_at(unsigned stage) {
    return (element *)(tn_shared() + (1 + STRICT) * RECAST_BYTES) + stage * TILE_ELEMENTS;
}

TN_DEVICE element *queries_at() {
    return tile_at(STAGES);
}

TN_DEVICE element *tables_at() {
    return queries_at() + BLOCK_ROWS * QUERY_PITCH;
}

struct tally {
    float most, total;
};

constexpr int TALLIES = WEIGHTS ? KEY_WARPS * BLOCK_ROWS : 0;

TN_DEVICE tally *tallies_at() {
    return (tally *)(tables_at() + TABLES_ELEMENTS);
}

TN_DEVICE unsigned following(unsigned stage) {
    return stage + 1 == STAGES ? 0 : stage + 1;
}

// Starts copying the next tile, if there is one, as one group. The queries go with the first, whose
// distances are under way already.
template <bool is_first>
TN_DEVICE void copy_next(const tn_arguments *args, const share &own, cursor &next) {
    if (next.key < own.end_key) {
        if (is_first) copy_queries(args, own.first.stack, own.first.row, queries_at());
        copy_tile(args, own.first.stack, next.key, tile_at(next.stage), !next.surveys);
        if (RELATIVE && !is_first)
            copy_distances<TILE_KEYS>(
                args, own.first, BLOCK_ROWS + (unsigned)(next.key - own.first.key), tables_at());
    }
    tn_commit_copies();
    next = {following(next.stage), next.key + TILE_KEYS, WEIGHTS && next.surveys};
    if (next.surveys && next.key >= own.end_key) next = {next.stage, own.first.key, false};
}

// Waits for the oldest tile under way, and refills the one that all have now finished with.
TN_DEVICE void turn_ring(const tn_arguments *args, const share &own, cursor &next, bool first) {
    if (STAGES == 1 && !RECASTS && !first) {
        tn_barrier();
        copy_next<false>(args, own, next);
    }
    tn_wait_for_copies<AHEAD - 1>();
    publish_copies(tile_at(0), first ? queries_at() : nullptr);
    tn_barrier();
    if (STAGES > 1 || RECASTS) copy_next<false>(args, own, next);
}

// Where a warp stands in its block.
struct seat {
    int warp, row_warp, key_warp;
    corner first;
    bool has_rows;
    element *queries;
};

TN_DEVICE seat find_seat(const tn_arguments *args, corner block) {
    int warp = threadIdx.x / 32;
    if (WARPGROUPS) warp = tn_shuffle(warp, 0); // so that the compiler knows it to be uniform
    int row_warp = KEY_WARPS > 1 ? warp % ROW_WARPS : warp;
    corner first = {block.stack, block.row + row_warp * WARP_ROWS, 0};
    bool has_rows = ROW_WARPS == TEAM_WARPS ||
                    first.row - row_warp % TEAM_WARPS * WARP_ROWS < HEADS * QUERY_COUNT;
    return {warp,  row_warp, KEY_WARPS > 1 ? warp / ROW_WARPS : 0,
            first, has_rows, queries_at() + row_warp * WARP_ROWS * QUERY_PITCH};
}

// `stage` holds the tile that was last taken.
template <bool surveys>
TN_DEVICE void sweep(const tn_arguments *args, const share &own, const seat &at, cursor &next,
                     unsigned &stage, warp_state &state) {
    constexpr bool is_second = WEIGHTS && !surveys;
    corner block = own.first, first = at.first;
    float *scratch = (float *)(tallies_at() + TALLIES) + at.warp * WARP_ROWS * SCRATCH_PITCH;
    query_fragments fragments;
    row_spans spans = fetch_spans(args, first);
    _Pragma("unroll 1") for (tn_index key = block.key; key < own.end_key; key += PASS_KEYS) {
        first.key = key + at.key_warp * WARP_KEYS;
        score_terms terms;
        terms.spans = spans;
        fetch_terms(args, first, terms);
        unsigned pass = (unsigned)key / PASS_KEYS % PASSES;
        if (pass == 0 && !(is_second && has_one_tile(own))) {
            turn_ring(args, own, next, key == block.key && !is_second);
            stage = following(stage);
        }
        if (!at.has_rows || (KEY_WARPS > 1 && !WHOLE_TILES && first.key >= KEY_COUNT)) continue;
        if (KEEPS_QUERIES && key == block.key) {
            UNROLLED for (int i = 0; i < ROW_TILES * DEPTH_STEPS; i++) {
                int m = i / DEPTH_STEPS, step = i % DEPTH_STEPS;
                load_query(fragments[m][KEEPS_QUERIES ? step : 0], at.queries, m, step);
            }
        }
        const element *tile = tile_at(stage);
        int row = pass * PASS_KEYS + at.key_warp * WARP_KEYS;
        warp_memory memory = {at.queries,
                              tile + row * key_layout::PITCH,
                              tile + key_layout::ELEMENTS + row * value_layout::PITCH,
                              scratch,
                              tables_at(),
                              (unsigned)(first.key - block.key) + BLOCK_ROWS -
                                  (at.row_warp + 1) * WARP_ROWS};
        if (GROUPS > 1 && !WHOLE_TILES && first.key + 32 >= KEY_COUNT)
            attend<1, surveys>(args, first, memory, fragments, terms, state);
        else
            attend<GROUPS, surveys>(args, first, memory, fragments, terms, state);
    }
}

// Gives each of the warps that surveyed a row the maximum and the total of all of them.
TN_DEVICE void pool_surveys(const tn_arguments *args, const seat &at, warp_state &state) {
    tally *rows = tallies_at() + at.row_warp * WARP_ROWS + threadIdx.x % 32 / 4;
    UNROLLED for (int r = 0; r < ROWS && threadIdx.x % 4 == 0; r++) {
        rows[at.key_warp * BLOCK_ROWS + 8 * r] = {state.most[r], state.total[r]};
    }
    tn_barrier();
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int i = 0; i < KEY_WARPS; i++) {
            state.most[r] = fmaxf(state.most[r], rows[i * BLOCK_ROWS + 8 * r].most);
        }
        state.total[r] = 0.0f;
        UNROLLED for (int i = 0; i < KEY_WARPS; i++) {
            tally part = rows[i * BLOCK_ROWS + 8 * r];
            state.total[r] += weight(args, part.most, reference(state.most[r])) * part.total;
        }
    }
}

TN_DEVICE void run_share(const tn_arguments *args, const share &own, cursor &next) {
    corner block = own.first;
    seat at = find_seat(args, block);
    unsigned stage = STAGES - 1;
    warp_state state;
    clear(state);
    sweep<WEIGHTS>(args, own, at, next, stage, state);
    finish_totals(state);
    if constexpr (WEIGHTS) {
        if (KEY_WARPS > 1) pool_surveys(args, at, state);
        sweep<false>(args, own, at, next, stage, state);
    }

    if (TAKES_WHOLE_ROWS) {
        if (at.has_rows) write_whole_rows(args, at.first, state, at.queries);
        return;
    }
    float *parts = (float *)tn_shared();
    tn_barrier();
    write_part(state, parts + at.warp * WARP_ROWS * PART_PITCH);
    tn_barrier();
    if (SPLITS_KEYS && own.splits > 1)
        merge_blocks(args, block.stack, block.row, parts, own.splits);
    else
        merge_parts(args, block.stack, block.row, parts, KEY_WARPS, nullptr);
}

TN_KERNEL(THREADS, RESIDENT_BLOCKS) {
#if GAINS
    PREFETCH_GAINS(); // which the results would otherwise wait for
#endif
    share own = find_share(args);
    if (SPLITS_KEYS && RELATIVE) split_share(own);
    if (!FIXED_TABLES) tn_wait_for_previous();
    if (RELATIVE && own.first.key < own.end_key)
        copy_distances<BLOCK_ROWS + TILE_KEYS>(args, own.first, 0, tables_at());
    if (FIXED_TABLES) tn_wait_for_previous();
    tn_release_next();
    // The first copy waits for the spans, which a few tiles do not repay.
    if (SPANS && (TAKES_WHOLE_ROWS || KEY_COUNT > 4 * TILE_KEYS)) narrow_share(args, own);
    if (SPLITS_KEYS && !RELATIVE) split_share(own);
    if (SPLITS_KEYS && blockIdx.y >= own.splits) return;
    cursor next = {0, own.first.key, WEIGHTS && !has_one_tile(own)};
    copy_next<true>(args, own, next);
    UNROLLED for (int tile = 1; tile < AHEAD; tile++) copy_next<false>(args, own, next);
    run_share(args, own, next);
}
