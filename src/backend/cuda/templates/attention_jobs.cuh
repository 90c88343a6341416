// The fetching side of attention_pipeline.cuh: which job comes next, and the rings in shared memory
// through which its operands reach the teams. A job is BLOCK_ROWS queries of one head.
//
// maps[0] is the queries, maps[1] the keys and maps[2] the values. The third dimension of each has
// a stride of 16 bytes, through which any function of the batch can be the offset.
#pragma once

#include "attention_common.cuh"
#include "hopper.cuh"

constexpr int BLOCK_ROWS = 64 * TEAMS;
constexpr int TEAM_WARPS = 4 * TEAMS;
constexpr bool SURVEYS = WEIGHTS && !ONE_TILE;
// Queries and keys have 8 or 16 bits.
constexpr int CHUNK_DEPTH = 16 * DEPTH / DEPTH_BYTES;
// Operands lie in panels, whose rows are 128 swizzled bytes.
constexpr int DEPTH_PANELS = (DEPTH_BYTES + 127) / 128, WIDTH_PANELS = (WIDTH + 63) / 64;
constexpr int QUERY_PANEL_BYTES = 128 * BLOCK_ROWS, PANEL_BYTES = 128 * TILE_KEYS;
// The queries' rows are wide enough to carry the results out.
constexpr int QUERY_BYTES =
    (DEPTH_PANELS > WIDTH_PANELS ? DEPTH_PANELS : WIDTH_PANELS) * QUERY_PANEL_BYTES;
constexpr int STAGE_BYTES = (DEPTH_PANELS + WIDTH_PANELS) * PANEL_BYTES;
// The keys and values of the heads that are worked on together should stay in L2.
constexpr int STRIPE_BYTES = 1 << 24;

template <int size> struct ring { tn_mbarrier full[size], empty[size]; };

template <int size> struct ring_place { int slot, phase; };

template <int size> TN_DEVICE void advance(ring_place<size> &place) {
    if (++place.slot == size) place = {0, place.phase ^ 1};
}

// What the teams are told of a job. A team takes the tiles that its queries see, and at least one
// if it has any queries.
struct job_note {
    int batch, row, first_key, tiles; // no tiles: no more jobs
    int first_tile[4], end_tile[4];
    long long spans[SPANS ? BLOCK_ROWS : 1];
};

struct block_state {
    ring<QUERY_BUFFERS> queries;
    ring<STAGES> keys, values;
    job_note notes[QUERY_BUFFERS];
};

TN_DEVICE unsigned char *queries_at(int slot) {
    return tn_shared() + slot * QUERY_BYTES;
}

TN_DEVICE unsigned char *keys_at(int slot) {
    return queries_at(QUERY_BUFFERS) + slot * STAGE_BYTES;
}

TN_DEVICE unsigned char *values_at(int slot) {
    return keys_at(slot) + DEPTH_PANELS * PANEL_BYTES;
}

TN_DEVICE block_state &block() {
    return *(block_state *)keys_at(STAGES);
}

template <int size> TN_DEVICE void open_ring(ring<size> &r, int fillers, int emptiers) {
    for (int i = 0; i < size; i++) {
        tn_mbarrier_init(&r.full[i], fillers);
        tn_mbarrier_init(&r.empty[i], emptiers);
    }
}

// A note travels with its queries. Every lane writes or reads a part of it, so every lane arrives
// at that ring, and one once more for the copy. At the others one lane arrives for its warp.
TN_DEVICE void open_rings(block_state &b) {
    open_ring(b.queries, 32 + 1, 32 * TEAM_WARPS);
    open_ring(b.keys, 1, TEAM_WARPS);
    open_ring(b.values, 1, TEAM_WARPS);
    tn_publish_mbarriers();
}

TN_DEVICE unsigned jobs_per_head(const tn_arguments *args) {
    (void)args;
    return (unsigned)((QUERY_COUNT + BLOCK_ROWS - 1) / BLOCK_ROWS);
}

struct job_place {
    int batch, row;
};

// Under a causal mask the last queries take longest, so a stripe of heads starts with those.
TN_DEVICE job_place place_of(const tn_arguments *args, unsigned job) {
    unsigned each = jobs_per_head(args), heads = (unsigned)STACK_COUNT;
    if (!SPANS) return {(int)TN_IN_COURSE(job / each, heads), (int)(job % each) * BLOCK_ROWS};
    unsigned most = STRIPE_BYTES / (DEPTH_BYTES + 2 * WIDTH) / (unsigned)KEY_COUNT + 1;
    unsigned stripes = (heads + most - 1) / most, width = (heads + stripes - 1) / stripes;
    unsigned first = job / (width * each) * width, within = job - first * each;
    width = lesser(width, heads - first);
    return {(int)TN_IN_COURSE(first + within % width, heads),
            (int)(each - 1 - within / width) * BLOCK_ROWS};
}

// Jobs with spans differ in length, so each block takes the next that is left. Each job ends in one
// draw, and the last draw clears the counter.
TN_DEVICE unsigned next_job(const tn_arguments *args, unsigned job, unsigned jobs) {
    (void)args;
    if (!SPANS || jobs == gridDim.x) return job + gridDim.x;
    unsigned drawn = 0;
    if (threadIdx.x % 32 == 0) {
        drawn = tn_atomic_add(COUNTERS, 1u);
        if (drawn == jobs - 1) *COUNTERS = 0;
    }
    return gridDim.x + tn_shuffle(drawn, 0);
}

struct job_keys {
    int first, tiles;
};

TN_DEVICE int tiles_before(tn_index end, int first) {
    return (int)((end - first + TILE_KEYS - 1) / TILE_KEYS);
}

TN_DEVICE job_keys write_note(const tn_arguments *args, job_place job, job_note &note) {
    int lane = threadIdx.x % 32;
    UNROLLED for (int i = lane; SPANS && i < BLOCK_ROWS; i += 32) {
        note.spans[i] = span_of(args, job.batch, lesser<tn_index>(job.row + i, QUERY_COUNT - 1));
    }
    key_range teams[TEAMS], all = {KEY_COUNT - 1, 1};
    UNROLLED for (int t = 0; t < TEAMS; t++) {
        teams[t] =
            joined_over_warp(joined(range_of(args, SPANS ? note.spans[64 * t + lane] : 0),
                                    range_of(args, SPANS ? note.spans[64 * t + 32 + lane] : 0)));
        all = joined(all, teams[t]);
    }
    job_keys keys = {(int)all.first & (WORDS ? -32 : -2), 0};
    keys.tiles = greater(tiles_before(all.end, keys.first), 1);
    if (lane == 0) {
        note.batch = job.batch;
        note.row = job.row;
        note.first_key = keys.first;
        note.tiles = keys.tiles;
        UNROLLED for (int t = 0; t < TEAMS; t++) {
            bool has_rows = job.row + 64 * t < QUERY_COUNT;
            int first = lesser((int)(teams[t].first - keys.first) / TILE_KEYS, keys.tiles - 1);
            note.first_tile[t] = first;
            note.end_tile[t] =
                has_rows ? greater(tiles_before(teams[t].end, keys.first), first + 1) : 0;
        }
    }
    tn_warp_barrier();
    return keys;
}

template <int panels, int panel_bytes>
TN_DEVICE void fetch(unsigned char *to, const void *map, tn_mbarrier *full, int row, int chunk) {
    if (!tn_elect()) return;
    tn_mbarrier_expect(full, panels * panel_bytes);
    UNROLLED for (int i = 0; i < panels; i++) {
        tn_load_box<false>(to + i * panel_bytes, map, full, 64 * i, row, chunk);
    }
}

// For one whole warp.
TN_DEVICE void fetch_jobs(const tn_arguments *args) {
    block_state &b = block();
    ring_place<QUERY_BUFFERS> buffer = {0, 1};
    ring_place<STAGES> stage = {0, 1};
    unsigned jobs = (unsigned)STACK_COUNT * jobs_per_head(args);
    for (unsigned job = blockIdx.x; job < jobs; job = next_job(args, job, jobs)) {
        job_place at = place_of(args, job);
        int key_chunk = (int)(key_offset(args, at.batch) / CHUNK_DEPTH);
        int value_chunk = (int)(value_offset(args, at.batch) / 8);
        tn_wait_for_previous();
        tn_mbarrier_wait(&b.queries.empty[buffer.slot], buffer.phase);
        job_keys keys = write_note(args, at, b.notes[buffer.slot]);
        tn_mbarrier_arrive(&b.queries.full[buffer.slot]);
        fetch<DEPTH_PANELS, QUERY_PANEL_BYTES>(queries_at(buffer.slot), &args->maps[0],
                                               &b.queries.full[buffer.slot], at.row,
                                               (int)(query_offset(args, at.batch) / CHUNK_DEPTH));
        advance(buffer);
        // The tiles of a survey count from below zero, and have no values.
        _Pragma("unroll 1") for (int tile = SURVEYS ? -keys.tiles : 0; tile < keys.tiles;
                                 tile++, advance(stage)) {
            bool surveys = SURVEYS && tile < 0;
            int key = keys.first + (surveys ? tile + keys.tiles : tile) * TILE_KEYS;
            tn_mbarrier_wait(&b.keys.empty[stage.slot], stage.phase);
            fetch<DEPTH_PANELS, PANEL_BYTES>(keys_at(stage.slot), &args->maps[1],
                                             &b.keys.full[stage.slot], key, key_chunk);
            tn_mbarrier_wait(&b.values.empty[stage.slot], stage.phase);
            if (!surveys)
                fetch<WIDTH_PANELS, PANEL_BYTES>(values_at(stage.slot), &args->maps[2],
                                                 &b.values.full[stage.slot], key, value_chunk);
            else if (tn_elect())
                tn_mbarrier_arrive(&b.values.full[stage.slot]);
        }
    }
    tn_mbarrier_wait(&b.queries.empty[buffer.slot], buffer.phase);
    tn_mbarrier_arrive(&b.queries.full[buffer.slot]);
    if (tn_elect()) {
        b.notes[buffer.slot].tiles = 0;
        tn_mbarrier_arrive(&b.queries.full[buffer.slot]);
    }
}
