// The attention kernel, which follows attention_mma.cuh or attention_wgmma.cuh. A job is BLOCK_ROWS
// queries of one stack of heads, whose keys and values stream through a ring of STAGES tiles in
// shared memory. A PERSISTENT block takes job after job, and the ring runs on from each into the
// next.
//
// The warps divide the rows ROW_WARPS ways and each pass's keys KEY_WARPS ways; with SPLITS_KEYS,
// the grid's y axis divides the tiles too. Each part keeps a softmax of its own, and they are
// merged at the end, in a fixed order.
#pragma once

#include "attention_relative.cuh"
#include "attention_results.cuh"

constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1; // tiles under way; no more than a job has
constexpr int QUERY_BUFFERS = PERSISTENT ? 2 : 1;

static_assert(GROUPS <= 2, "a short pass has one group or all");
static_assert(!PERSISTENT || (STAGES > 1 && KEY_WARPS == 1 && !SPLITS_KEYS), "parts need the ring");

// This block's share of the work.
struct share {
    unsigned jobs, jobs_per_stack;
    tn_index first_key, end_key;
};

TN_DEVICE share find_share(const tn_arguments *args) {
    unsigned per_stack = (unsigned)((HEADS * QUERY_COUNT + BLOCK_ROWS - 1) / BLOCK_ROWS);
    share own = {(unsigned)STACK_COUNT * per_stack, per_stack, 0, KEY_COUNT};
    if (SPLITS_KEYS) {
        tn_index round = (tn_index)gridDim.y * TILE_KEYS;
        tn_index each = (KEY_COUNT + round - 1) / round * TILE_KEYS;
        own.first_key = (tn_index)blockIdx.y * each;
        own.end_key = lesser<tn_index>(own.first_key + each, KEY_COUNT);
    }
    return own;
}

// A place in the stream of tiles.
struct cursor {
    unsigned job, query_buffer, stage;
    tn_index key;
};

TN_DEVICE corner corner_of(const share &own, unsigned job, tn_index key) {
    return {(tn_index)(job / own.jobs_per_stack), (tn_index)(job % own.jobs_per_stack) * BLOCK_ROWS,
            key};
}

TN_DEVICE element *tile_at(unsigned stage) {
    return (element *)tn_shared() + stage * TILE_ELEMENTS;
}

TN_DEVICE element *queries_at(unsigned buffer) {
    return tile_at(STAGES) + buffer * BLOCK_ROWS * QUERY_PITCH;
}

TN_DEVICE element *tables_at() {
    return queries_at(QUERY_BUFFERS);
}

TN_DEVICE unsigned following(unsigned stage) {
    return stage + 1 == STAGES ? 0 : stage + 1;
}

// Starts copying the next tile, if there is one, as one group. A job's queries go with its first,
// whose distances are under way already.
template <bool may_start_job>
TN_DEVICE void copy_next(const tn_arguments *args, const share &own, cursor &next) {
    if (next.key < own.end_key && (!PERSISTENT || next.job < own.jobs)) {
        corner at = corner_of(own, next.job, next.key);
        if (may_start_job && next.key == own.first_key)
            copy_queries(args, at.stack, at.row, queries_at(next.query_buffer));
        copy_tile(args, at.stack, at.key, tile_at(next.stage));
        if (RELATIVE && !may_start_job)
            copy_distances<TILE_KEYS>(args, {at.stack, at.row, own.first_key},
                                      BLOCK_ROWS + (unsigned)(at.key - own.first_key), tables_at());
    }
    tn_commit_copies();
    next.stage = following(next.stage);
    next.key += TILE_KEYS;
    if (PERSISTENT && next.key >= own.end_key)
        next = {next.job + gridDim.x, next.query_buffer ^ 1, next.stage, own.first_key};
}

// Waits for the oldest tile under way, and refills the one that all have now finished with.
TN_DEVICE void turn_ring(const tn_arguments *args, const share &own, cursor &next, bool first) {
    if (STAGES == 1 && !first) {
        tn_barrier();
        copy_next<false>(args, own, next);
    }
    tn_wait_for_copies<AHEAD - 1>();
    publish_copies();
    tn_barrier();
    if (STAGES > 1) copy_next<PERSISTENT>(args, own, next);
}

TN_DEVICE void run_job(const tn_arguments *args, const share &own, cursor &now, cursor &next) {
    int warp = threadIdx.x / 32;
    if (WARPGROUPS) warp = tn_shuffle(warp, 0); // so that the compiler knows it to be uniform
    int row_warp = KEY_WARPS > 1 ? warp % ROW_WARPS : warp;
    int key_warp = KEY_WARPS > 1 ? warp / ROW_WARPS : 0;
    corner block = corner_of(own, now.job, own.first_key);
    corner first = {block.stack, block.row + row_warp * WARP_ROWS, 0};
    bool has_rows = ROW_WARPS == TEAM_WARPS ||
                    first.row - row_warp % TEAM_WARPS * WARP_ROWS < HEADS * QUERY_COUNT;
    element *queries = queries_at(now.query_buffer) + row_warp * WARP_ROWS * QUERY_PITCH;
    float *scratch = (float *)(tables_at() + TABLES_ELEMENTS) + warp * WARP_ROWS * SCRATCH_PITCH;

    warp_state state;
    clear(state);
    query_fragments fragments;
    _Pragma("unroll 1") for (tn_index key = own.first_key; key < own.end_key; key += PASS_KEYS) {
        first.key = key + key_warp * WARP_KEYS;
        score_terms terms;
        fetch_terms(args, first, terms);
        unsigned pass = (unsigned)key / PASS_KEYS % PASSES;
        if (pass == 0) {
            turn_ring(args, own, next, key == own.first_key);
            now.stage = following(now.stage);
        }
        if (!has_rows || (KEY_WARPS > 1 && !WHOLE_TILES && first.key >= KEY_COUNT)) continue;
        if (KEEPS_QUERIES && key == own.first_key) {
            UNROLLED for (int i = 0; i < ROW_TILES * DEPTH_STEPS; i++) {
                int m = i / DEPTH_STEPS, step = i % DEPTH_STEPS;
                load_query(fragments[m][KEEPS_QUERIES ? step : 0], queries, m, step);
            }
        }
        const element *tile = tile_at(now.stage);
        int row = pass * PASS_KEYS + key_warp * WARP_KEYS;
        warp_memory memory = {queries,
                              tile + row * key_layout::PITCH,
                              tile + key_layout::ELEMENTS + row * value_layout::PITCH,
                              scratch,
                              tables_at(),
                              (unsigned)(first.key - own.first_key) + BLOCK_ROWS -
                                  (row_warp + 1) * WARP_ROWS};
        if (GROUPS > 1 && !WHOLE_TILES && first.key + 32 >= KEY_COUNT)
            attend<1>(args, first, memory, fragments, terms, state);
        else
            attend<GROUPS>(args, first, memory, fragments, terms, state);
    }
    finish_totals(state);

    if (KEY_WARPS == 1 && !SPLITS_KEYS) {
        if (has_rows) write_whole_rows(args, first, state, queries);
        return;
    }
    float *parts = (float *)tn_shared();
    tn_barrier();
    write_part(state, parts + warp * WARP_ROWS * PART_PITCH);
    tn_barrier();
    if (SPLITS_KEYS && gridDim.y > 1)
        merge_blocks(args, block.stack, block.row, parts);
    else
        merge_parts(args, block.stack, block.row, parts, KEY_WARPS, nullptr);
}

TN_KERNEL(THREADS, RESIDENT_BLOCKS) {
    share own = find_share(args);
    cursor next = {blockIdx.x, 0, 0, own.first_key}, now = {blockIdx.x, 0, STAGES - 1, 0};
    if (!FIXED_TABLES) tn_wait_for_previous();
    if (RELATIVE && own.first_key < own.end_key)
        copy_distances<BLOCK_ROWS + TILE_KEYS>(args, corner_of(own, now.job, own.first_key), 0,
                                               tables_at());
    if (FIXED_TABLES) tn_wait_for_previous();
    tn_release_next();
    copy_next<true>(args, own, next);
    UNROLLED for (int tile = 1; tile < AHEAD; tile++) copy_next<false>(args, own, next);
    do {
        run_job(args, own, now, next);
        now.job += gridDim.x;
        now.query_buffer ^= 1;
    } while (PERSISTENT && now.job < own.jobs);
}
