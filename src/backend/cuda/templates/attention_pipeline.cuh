// Attention on Hopper, for throughput. Each multiprocessor keeps one block, in which one warp
// fetches and each of TEAMS warpgroups takes 64 of a job's queries. A team starts on one tile's
// scores while the tensor cores mix the values of the tile before, and the teams fill each other's
// gaps.
//
// Lane l holds rows l / 4 and l / 4 + 8 of its warp's 16. Element i of its scores or sums stands in
// the second if i % 4 >= 2, at column i / 4 * 8 + l % 4 * 2 + i % 2.
#pragma once

#include "attention_jobs.cuh"
#include "hopper_attention.cuh"

constexpr int SCORES = TILE_KEYS / 2, SUMS = WIDTH / 2;
// Up to this exponent, rounding it costs a weight less than its own rounding does.
constexpr float MODERATE = 1024.0f;

// A thread's two queries, and its part of their softmax so far.
struct query_pair {
    tn_index batch, row[2];
    key_range range[2];
    bool holes; // in any span of the warp
    float most[2], total[2];
    float share[2]; // with WEIGHTS: of the softmax, for a weight of 1
};

typedef unsigned tile_weights[TILE_KEYS / 16][4];

template <typename T, int count> TN_DEVICE void pin(T (&values)[count]) {
    UNROLLED for (int i = 0; i < count; i++) tn_pin(values[i]);
}

TN_DEVICE int row_of(int i) {
    return i / 2 % 2;
}

TN_DEVICE int column_of(int i) {
    return i / 4 * 8 + i % 2;
}

// ---- From products to weights ----

template <bool masked>
TN_DEVICE void apply_score(const tn_arguments *args, const query_pair &own, tn_index own_key,
                           float (&scores)[SCORES]) {
    UNROLLED for (int i = 0; i < SCORES; i += LANES) {
        tn_index key = lesser<tn_index>(own_key + column_of(i), KEY_COUNT - LANES);
        if (!masked) {
            plain_score(args, own.batch, own.row[row_of(i)], key, scores + i);
            continue;
        }
#if WORDS
        tn_index word = lesser<tn_index>((own_key >> 5) + column_of(i) / 32, KEY_COUNT / 32 - 1);
        masked_score(args, own.batch, own.row[row_of(i)], word,
                     threadIdx.x % 4 * 2 + column_of(i) % 32, scores + i);
#else
        masked_score(args, own.batch, own.row[row_of(i)], key, scores + i);
#endif
    }
}

TN_DEVICE void hide_outside(const query_pair &own, tn_index own_key, float (&scores)[SCORES]) {
    UNROLLED for (int i = 0; i < SCORES; i++) {
        key_range range = own.range[row_of(i)];
        bool early = SPANS && column_of(i) < range.first - own_key;
        if (early || column_of(i) >= range.end - own_key) scores[i] = minus_infinity();
    }
}

// Turns a tile's products into weights, and gives what the sums so far must be multiplied by. Once
// the rows are `surveyed`, their maxima and totals stand.
template <bool surveyed>
TN_DEVICE void weigh(const tn_arguments *args, query_pair &own, tn_index key,
                     float (&scores)[SCORES], float (&shrink)[2]) {
    tn_index own_key = key + threadIdx.x % 4 * 2;
    if (own.holes)
        apply_score<true>(args, own, own_key, scores);
    else
        apply_score<false>(args, own, own_key, scores);
    bool cut = !covers(own.range[0], key, TILE_KEYS) || !covers(own.range[1], key, TILE_KEYS);
    if (SPANS ? tn_ballot(cut) : !WHOLE_TILES && cut) hide_outside(own, own_key, scores);

    float scale = own.holes ? MASKED_SCALE : PLAIN_SCALE;
    float peaks[4], against[2], offset[2];
    UNROLLED for (int i = 0; i < SCORES; i++) {
        peaks[i % 4] = i < 4 ? scores[i] : fmaxf(peaks[i % 4], scores[i]);
    }
    UNROLLED for (int r = 0; r < 2; r++) {
        float most = own.most[r];
        if (!surveyed) {
            most = fmaxf(most, fmaxf(peaks[2 * r], peaks[2 * r + 1]));
            most = fmaxf(most, tn_shuffle_xor(most, 1));
            most = fmaxf(most, tn_shuffle_xor(most, 2));
        }
        against[r] = reference(most);
        offset[r] = -against[r] * scale;
        shrink[r] = tn_fast_exp2((own.most[r] - against[r]) * scale);
        own.most[r] = most;
    }
    // Scaled before the maximum is subtracted, -FLT_MAX would overflow.
    if (tn_ballot(fmaxf(fabsf(offset[0]), fabsf(offset[1])) > MODERATE)) {
        UNROLLED for (int i = 0; i < SCORES; i++) scores[i] -= against[row_of(i)];
        offset[0] = offset[1] = 0.0f;
    }
    float totals[4];
    UNROLLED for (int i = 0; i < SCORES; i++) {
        scores[i] = tn_fast_exp2(fmaf(scores[i], scale, offset[row_of(i)]));
        totals[i % 4] = i < 4 ? scores[i] : totals[i % 4] + scores[i];
    }
    UNROLLED for (int r = 0; !surveyed && r < 2; r++) {
        own.total[r] = fmaf(own.total[r], shrink[r], totals[2 * r] + totals[2 * r + 1]);
    }
}

TN_DEVICE float whole_total(const query_pair &own, int r) {
    float total = own.total[r] + tn_shuffle_xor(own.total[r], 1);
    return total + tn_shuffle_xor(total, 2);
}

TN_DEVICE void settle(const tn_arguments *args, query_pair &own) {
    UNROLLED for (int r = 0; r < 2; r++) own.share[r] = normaliser(args, whole_total(own, r));
}

TN_DEVICE void apply_weighting(const tn_arguments *args, const query_pair &own,
                               float (&scores)[SCORES]) {
    UNROLLED for (int i = 0; WEIGHTS && i < SCORES; i++) {
        scores[i] = weighting(args, scores[i] * own.share[row_of(i)]);
    }
}

TN_DEVICE void pack_weights(const float (&scores)[SCORES], tile_weights &weights) {
    UNROLLED for (int i = 0; i < SCORES / 2; i++) {
        weights[i / 4][i % 4] = pack_weighted(scores[2 * i], scores[2 * i + 1]);
        tn_pin(weights[i / 4][i % 4]);
    }
}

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
    UNROLLED for (int step = 0; step < (DEPTH + 15) / 16; step++) {
        tn_wgmma_scores<BFLOAT16>(scores, a + (step / 4 * QUERY_PANEL_BYTES + step % 4 * 32) / 16,
                                  b + (step / 4 * PANEL_BYTES + step % 4 * 32) / 16, step > 0);
    }
    tn_commit_products();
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

// This and the next take one or more tiles, from `key` on.
TN_DEVICE void survey(const tn_arguments *args, const unsigned char *queries, query_pair &own,
                      tn_index key, int tiles, stage_place &stage) {
    _Pragma("unroll 1") for (int tile = 0; tile < tiles; tile++, advance(stage)) {
        float scores[SCORES], shrink[2];
        start_scores(queries, stage, scores);
        pass_over_values(stage);
        tn_wait_for_products<0>();
        pin(scores);
        release(block().keys, stage);
        weigh<false>(args, own, key + tile * TILE_KEYS, scores, shrink);
    }
    settle(args, own);
}

TN_DEVICE void attend(const tn_arguments *args, const unsigned char *queries, query_pair &own,
                      tn_index key, int tiles, stage_place &stage, float (&sums)[SUMS]) {
    float scores[SCORES], shrink[2];
    tile_weights weights;
    start_scores(queries, stage, scores);
    tn_wait_for_products<0>();
    pin(scores);
    release(block().keys, stage);
    weigh<SURVEYS>(args, own, key, scores, shrink);
    if (WEIGHTS && !SURVEYS) settle(args, own);
    apply_weighting(args, own, scores);
    pack_weights(scores, weights);
    UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = 0.0f;
    pin(sums);
    _Pragma("unroll 1") for (int tile = 1; tile < tiles; tile++) {
        stage_place before = stage;
        advance(stage);
        start_scores(queries, stage, scores);
        start_mixing(weights, before, sums);
        tn_wait_for_products<1>();
        pin(scores);
        release(block().keys, stage);
        weigh<SURVEYS>(args, own, key + tile * TILE_KEYS, scores, shrink);
        apply_weighting(args, own, scores);
        finish_mixing(before, sums);
        UNROLLED for (int i = 0; !WEIGHTS && i < SUMS; i++) sums[i] *= shrink[row_of(i)];
        pin(sums);
        pack_weights(scores, weights);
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
        float scale = result_scale(args, WEIGHTS ? 0.0f : whole_total(own, r));
        UNROLLED for (int n = 0; n < CHUNKS; n++) {
            ((unsigned *)chunk_at(rows, 8 * r + lane / 4, n))[lane % 4] =
                pack(sums[4 * n + 2 * r] * scale, sums[4 * n + 2 * r + 1] * scale);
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
