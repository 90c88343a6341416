// From a tile's products to its weights, for a thread of attention_pipeline.cuh.
//
// Lane l holds rows l / 4 and l / 4 + 8 of its warp's 16. Element i of its scores or sums stands in
// the second if i % 4 >= 2, at column i / 4 * 8 + l % 4 * 2 + i % 2.
#pragma once

#include "attention_common.cuh"
#include "hopper_registers.cuh"

constexpr int SCORES = TILE_KEYS / 2;

// A thread's two queries, and its part of their softmax so far.
struct query_pair {
    tn_index batch, row[2];
    key_range range[2];
    bool holes;    // in any span of the warp
    bool moderate; // is every `most` of the warp
    float most[2], total[2];
    float after[2]; // of their exponents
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

// ---- From products to scores ----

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

// A bit for each of the 32 keys that a thread holds of 128, set if it is less than `distance` past
// the first. A test of bits costs a third of what comparing each key does.
TN_DEVICE unsigned keys_before(tn_index distance) {
    unsigned within = (unsigned)greater<tn_index>(lesser<tn_index>(distance, 128), 0);
    return (unsigned)((1ull << (within / 8 * 2 + lesser(within % 8, 2u))) - 1);
}

TN_DEVICE void hide_outside(const query_pair &own, tn_index own_key, float (&scores)[SCORES]) {
    UNROLLED for (int r = 0; r < 2; r++) UNROLLED for (int k = 0; k < SCORES / 2; k++) {
        tn_index first = own_key + k / 32 * 128;
        unsigned early = SPANS ? keys_before(own.range[r].first - first) : 0;
        unsigned seen = keys_before(own.range[r].end - first) & ~early;
        if (!(seen & 1u << k % 32)) scores[k / 2 * 4 + 2 * r + k % 2] = minus_infinity();
    }
}

TN_DEVICE void score_tile(const tn_arguments *args, const query_pair &own, tn_index key,
                          float (&scores)[SCORES]) {
    tn_index own_key = key + threadIdx.x % 4 * 2;
    if (own.holes)
        apply_score<true>(args, own, own_key, scores);
    else
        apply_score<false>(args, own, own_key, scores);
    bool cut = !covers(own.range[0], key, TILE_KEYS) || !covers(own.range[1], key, TILE_KEYS);
    if (SPANS ? tn_ballot(cut) : !WHOLE_TILES && cut) hide_outside(own, own_key, scores);
}

// ---- From scores to weights ----

TN_DEVICE float exponent_scale(const query_pair &own) {
    return own.holes ? MASKED_SCALE : PLAIN_SCALE;
}

// Takes the exponents' `before` off the scores.
TN_DEVICE void lower_scores(const query_pair &own, float (&scores)[SCORES]) {
    if (own.moderate) return;
    UNROLLED for (int i = 0; i < SCORES; i++) {
        scores[i] -= exponent_against(own.most[row_of(i)], exponent_scale(own)).before;
    }
}

// Takes each row's `most` up to the scores of its threads whose `totals` are heavy, and lowers the
// scores. Gives what the sums so far must be multiplied by.
TN_DEVICE void seek_maxima(query_pair &own, float (&scores)[SCORES], const float (&totals)[2],
                           float (&shrink)[2]) {
    float scale = exponent_scale(own), peaks[4];
    UNROLLED for (int i = 0; i < SCORES; i++) {
        peaks[i % 4] = i < 4 ? scores[i] : fmaxf(peaks[i % 4], scores[i]);
    }
    UNROLLED for (int r = 0; r < 2; r++) {
        float most = fmaxf(own.most[r], fmaxf(peaks[2 * r], peaks[2 * r + 1]));
        most = totals[r] < HEAVY ? own.most[r] : most;
        most = fmaxf(most, tn_shuffle_xor(most, 1));
        most = fmaxf(most, tn_shuffle_xor(most, 2));
        shrink[r] = tn_fast_exp2((own.most[r] - reference(most)) * scale);
        own.most[r] = most;
        own.total[r] *= shrink[r];
        own.after[r] = exponent_against(most, scale).after;
    }
    own.moderate = !tn_ballot(!is_moderate(own.most[0], scale) || !is_moderate(own.most[1], scale));
    lower_scores(own, scores);
}

// `powers` may be the scores themselves.
TN_DEVICE void exponentiate(const query_pair &own, const float (&scores)[SCORES],
                            float (&powers)[SCORES], float (&totals)[2]) {
    float parts[4];
    UNROLLED for (int i = 0; i < SCORES; i++) {
        powers[i] = tn_fast_exp2(fmaf(scores[i], exponent_scale(own), own.after[row_of(i)]));
        parts[i % 4] = i < 4 ? powers[i] : parts[i % 4] + powers[i];
    }
    UNROLLED for (int r = 0; r < 2; r++) totals[r] = parts[2 * r] + parts[2 * r + 1];
}

TN_DEVICE void pack_weights(const float (&powers)[SCORES], tile_weights &weights) {
    UNROLLED for (int i = 0; i < SCORES / 2; i++) {
        weights[i / 4][i % 4] = pack_weighted(powers[2 * i], powers[2 * i + 1]);
    }
}

// For a row's first tile. Its powers are left in `scores`.
TN_DEVICE void start_softmax(query_pair &own, float (&scores)[SCORES]) {
    float shrink[2];
    seek_maxima(own, scores, {HEAVY, HEAVY}, shrink);
    exponentiate(own, scores, scores, own.total);
}

// Adds a later tile's weights to the totals, and keeps `count` sums in step with those. The first
// try is made even where it cannot hold: a branch before it costs up to a fifth of the time.
template <int count>
TN_DEVICE void weigh(query_pair &own, float (&scores)[SCORES], tile_weights &weights, float *sums) {
    float powers[SCORES], totals[2], shrink[2];
    exponentiate(own, scores, powers, totals);
    pack_weights(powers, weights);
    if (tn_ballot(!(own.moderate && totals[0] < HEAVY && totals[1] < HEAVY))) {
        UNROLLED for (int r = 0; r < 2; r++) {
            if (!is_moderate(own.most[r], exponent_scale(own))) totals[r] = HEAVY;
        }
        seek_maxima(own, scores, totals, shrink);
        UNROLLED for (int i = 0; i < count; i++) sums[i] *= shrink[row_of(i)];
        exponentiate(own, scores, powers, totals);
        pack_weights(powers, weights);
    }
    UNROLLED for (int r = 0; r < 2; r++) own.total[r] += totals[r];
}

TN_DEVICE float whole_total(const query_pair &own, int r) {
    float total = own.total[r] + tn_shuffle_xor(own.total[r], 1);
    return total + tn_shuffle_xor(total, 2);
}

// ---- With WEIGHTS ----

// For a tile that holds all the keys.
TN_DEVICE void weigh_all_keys(const tn_arguments *args, query_pair &own, float (&scores)[SCORES],
                              tile_weights &weights) {
    float scales[2];
    start_softmax(own, scores);
    UNROLLED for (int r = 0; r < 2; r++) scales[r] = share_scale(args, whole_total(own, r));
    UNROLLED for (int i = 0; i < SCORES; i++) {
        scores[i] = weighting(args, scores[i] * scales[row_of(i)]);
    }
    pack_weights(scores, weights);
}

// From here on, the rows' exponents give shares.
TN_DEVICE void end_survey(const tn_arguments *args, query_pair &own) {
    UNROLLED for (int r = 0; r < 2; r++) {
        own.after[r] += log2f(share_scale(args, whole_total(own, r)));
    }
}

TN_DEVICE void weigh_surveyed(const tn_arguments *args, const query_pair &own,
                              float (&scores)[SCORES], tile_weights &weights) {
    float totals[2];
    lower_scores(own, scores);
    exponentiate(own, scores, scores, totals);
    UNROLLED for (int i = 0; i < SCORES; i++) scores[i] = weighting(args, scores[i]);
    pack_weights(scores, weights);
}
