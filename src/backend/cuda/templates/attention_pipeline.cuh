// Attention on Hopper, for throughput. Each multiprocessor keeps one block, in which one warp
// fetches and each of TEAMS warpgroups takes 64 of a job's queries. A team has the tensor
// cores score one tile and mix the values of the one before, and the teams fill each other's gaps.
#pragma once

#include "attention_jobs.cuh"
#include "attention_weights.cuh"
#include "hopper_attention.cuh"

constexpr int SUMS = WIDTH / 2;

// ---- Products ----

typedef ring_place<STAGES> stage_place;

template <int size> TN_DEVICE void release(ring<size> &r, ring_place<size> place) {
    if (threadIdx.x % 32 == 0) tn_mbarrier_arrive(&r.empty[place.slot]);
}

TN_DEVICE void start_scores(const unsigned char *queries, stage_place stage,
                            float (&scores)[SCORES]) {
    unsigned long long a = tn_describe(queries), b = tn_describe(keys_at(stage.slot));
    tn_mbarrier_wait(&block().keys.full[stage.slot], stage.phase);
    tn_begin_products();
    UNROLLED for (int step = 0; step < (DEPTH_BYTES + 31) / 32; step++) {
        tn_wgmma_scores<BFLOAT16>(scores, a + (step / 4 * QUERY_PANEL_BYTES + step % 4 * 32) / 16,
                                  b + (step / 4 * PANEL_BYTES + step % 4 * 32) / 16, step > 0);
    }
    tn_commit_products();
}

// `later` products may still be under way.
template <int later>
TN_DEVICE void finish_scores(const tn_arguments *args, const query_pair &own, tn_index key,
                             stage_place stage, float (&scores)[SCORES]) {
    tn_wait_for_products<later>();
    pin(scores);
    release(block().keys, stage);
    score_tile(args, own, key, scores);
}

TN_DEVICE void start_mixing(const tile_weights &weights, stage_place stage, float (&sums)[SUMS]) {
    unsigned long long b = tn_describe(values_at(stage.slot), PANEL_BYTES);
    tn_mbarrier_wait(&block().values.full[stage.slot], stage.phase);
    tn_begin_products();
    UNROLLED for (int step = 0; step < TILE_KEYS / 16; step++) {
        tn_wgmma_mix<BFLOAT16>(sums, weights[step], b + step * 128);
    }
    tn_commit_products();
}

TN_DEVICE void finish_mixing(stage_place stage, float (&sums)[SUMS]) {
    tn_wait_for_products<0>();
    pin(sums);
    release(block().values, stage);
}

TN_DEVICE void pass_over_values(stage_place stage) {
    tn_mbarrier_wait(&block().values.full[stage.slot], stage.phase);
    tn_warp_barrier();
    release(block().values, stage);
}

// This and `attend` take one or more tiles, from `key` on.
TN_DEVICE void survey(const tn_arguments *args, const unsigned char *queries, query_pair &own,
                      tn_index key, int tiles, stage_place &stage) {
    _Pragma("unroll 1") for (int tile = 0; tile < tiles; tile++, advance(stage)) {
        float scores[SCORES];
        tile_weights unused;
        start_scores(queries, stage, scores);
        pass_over_values(stage);
        finish_scores<0>(args, own, key + tile * TILE_KEYS, stage, scores);
        if (tile == 0)
            start_softmax(own, scores);
        else
            weigh<0>(own, scores, unused, nullptr);
    }
    end_survey(args, own);
}

template <bool is_first>
TN_DEVICE void make_weights(const tn_arguments *args, query_pair &own, float (&scores)[SCORES],
                            tile_weights &weights, float (&sums)[SUMS]) {
    if (SURVEYS) {
        weigh_surveyed(args, own, scores, weights);
    } else if (WEIGHTS) {
        weigh_all_keys(args, own, scores, weights);
    } else if (is_first) {
        start_softmax(own, scores);
        pack_weights(scores, weights);
    } else {
        weigh<SUMS>(own, scores, weights, sums);
    }
    UNROLLED for (int step = 0; step < TILE_KEYS / 16; step++) pin(weights[step]);
    UNROLLED for (int i = 0; is_first && i < SUMS; i++) sums[i] = 0.0f;
    pin(sums);
}

TN_DEVICE void attend(const tn_arguments *args, const unsigned char *queries, query_pair &own,
                      tn_index key, int tiles, stage_place &stage, float (&sums)[SUMS]) {
    float scores[SCORES];
    tile_weights weights;
    start_scores(queries, stage, scores);
    finish_scores<0>(args, own, key, stage, scores);
    make_weights<true>(args, own, scores, weights, sums);
    _Pragma("unroll 1") for (int tile = 1; !ONE_TILE && tile < tiles; tile++) {
        stage_place before = stage;
        advance(stage);
        start_scores(queries, stage, scores);
        start_mixing(weights, before, sums);
        finish_scores<1>(args, own, key + tile * TILE_KEYS, stage, scores);
        finish_mixing(before, sums);
        make_weights<false>(args, own, scores, weights, sums);
    }
    start_mixing(weights, stage, sums);
    finish_mixing(stage, sums);
    advance(stage);
}

// Lets tiles go by that only other teams need.
TN_DEVICE void pass_over(int tiles, stage_place &stage) {
    _Pragma("unroll 1") for (int tile = 0; tile < tiles; tile++, advance(stage)) {
        tn_mbarrier_wait(&block().keys.full[stage.slot], stage.phase);
        tn_warp_barrier();
        release(block().keys, stage);
        pass_over_values(stage);
    }
}

// ---- Jobs ----

TN_DEVICE unsigned char *chunk_at(unsigned char *rows, int row, int chunk) {
    return rows + chunk / 8 * QUERY_PANEL_BYTES + row * 128 + (chunk % 8 ^ row % 8) * 16;
}

// The results leave by way of `rows`, where the warp's queries were.
TN_DEVICE void write_results(const tn_arguments *args, const query_pair &own, tn_index first_row,
                             const float (&sums)[SUMS], unsigned char *rows) {
    typedef tn_vector<unsigned, 4> chunk;
    constexpr int CHUNKS = WIDTH / 8;
    int lane = threadIdx.x % 32;
    UNROLLED for (int r = 0; r < 2; r++) {
        float total = WEIGHTS ? 0.0f : whole_total(own, r);
        float scale =
            result_scale(args, with_sink(args, own.batch, total, own.most[r], exponent_scale(own)));
        UNROLLED for (int n = 0; n < CHUNKS; n++) {
            float pair[] = {sums[4 * n + 2 * r], sums[4 * n + 2 * r + 1]};
            finish(args, own.batch, 8 * n + lane % 4 * 2, scale, pair);
            ((unsigned *)chunk_at(rows, 8 * r + lane / 4, n))[lane % 4] = pack(pair[0], pair[1]);
        }
    }
    tn_warp_barrier();
    result_element *results =
        RESULTS + (result_offset(args, own.batch) + first_row * RESULT_STRIDE);
    UNROLLED for (int pass = 0; pass < 16 * CHUNKS; pass += 32) {
        int row = (pass + lane) / CHUNKS, n = (pass + lane) % CHUNKS;
        if (row < 16 && first_row + row < QUERY_COUNT)
            store_results(args, results + row * RESULT_STRIDE + 8 * n,
                          *(chunk *)chunk_at(rows, row, n));
    }
    tn_fence_for_copy_engine();
}

TN_DEVICE query_pair open_rows(const tn_arguments *args, const job_note &note, int warp) {
    query_pair own = {note.batch};
    UNROLLED for (int r = 0; r < 2; r++) {
        int row = 16 * warp + 8 * r + threadIdx.x % 32 / 4;
        long long span = SPANS ? note.spans[row] : 0;
        own.row[r] = lesser<tn_index>(note.row + row, QUERY_COUNT - 1);
        own.range[r] = range_of(args, span);
        own.holes |= has_holes(span);
        own.most[r] = minus_infinity();
    }
    if (SPANS) own.holes = tn_ballot(own.holes);
    return own;
}

// In a form that the compiler knows all lanes to share.
TN_DEVICE int uniform(int x) {
    return tn_shuffle(x, 0);
}

TN_DEVICE void take_jobs(const tn_arguments *args, int warp) {
    block_state &b = block();
    stage_place stage = {0, 0};
    tn_wait_for_previous();
    for (ring_place<QUERY_BUFFERS> buffer = {0, 0};; advance(buffer)) {
        tn_mbarrier_wait(&b.queries.full[buffer.slot], buffer.phase);
        const job_note &note = b.notes[buffer.slot];
        int tiles = uniform(note.tiles), end = uniform(note.end_tile[warp / 4]);
        if (!tiles) return;
        if (end > 0) {
            int first = SPANS ? uniform(note.first_tile[warp / 4]) : 0;
            unsigned char *queries = queries_at(buffer.slot);
            query_pair own = open_rows(args, note, warp);
            float sums[SUMS];
            tn_index key = (SPANS ? note.first_key : 0) + first * TILE_KEYS;
            pass_over(first, stage);
            if (SURVEYS) {
                survey(args, queries + warp / 4 * 64 * 128, own, key, end - first, stage);
                pass_over(tiles - end + first, stage);
            }
            attend(args, queries + warp / 4 * 64 * 128, own, key, end - first, stage, sums);
            write_results(args, own, note.row + 16 * warp, sums, queries + warp * 16 * 128);
        }
        tn_mbarrier_arrive(&b.queries.empty[buffer.slot]);
        pass_over(SURVEYS && !end ? 2 * tiles : tiles - end, stage);
    }
}

TN_KERNEL(32 * TEAM_WARPS + 128, 1) {
    tn_release_next();
    int warp = uniform((int)threadIdx.x / 32);
    if (threadIdx.x == 0) open_rings(block());
    if (warp == 1 && tn_elect())
        for (int i = 0; i < 3; i++) tn_prefetch_map(&args->maps[i]);
    tn_barrier();

    // The block starts with 168, 128 or 96 registers a thread, and cannot gain any in all.
    if (warp >= TEAM_WARPS) {
        tn_lower_registers<TEAMS == 2 ? 40 : 32>();
        if (warp == TEAM_WARPS) fetch_jobs(args);
    } else {
        tn_raise_registers<TEAMS == 2 ? 232 : TEAMS == 3 ? 160 : 112>();
        take_jobs(args, warp);
    }
}
