// From q.k to the weights of an online softmax, for one warp's scores in the accumulators' layout.
//
// Keys come in groups of 32, permuted in shared memory so that the thread in column c of its quad
// holds keys 8c to 8c + 7 of a group. Its loads from masks and biases are then whole vectors. With
// relative positions they stay in order, and a thread holds every fourth pair.
//
// The generator gives the constants and functions in attention.h. Heads that share their keys and
// values are stacked, so a "row" here counts through the queries of HEADS heads.
#pragma once

#include "attention_common.cuh"

constexpr int WARP_ROWS = 16 * ROW_TILES;
constexpr int ROWS = 2 * ROW_TILES; // that one thread has a part of
constexpr int WARP_KEYS = 32 * GROUPS;
constexpr int SCRATCH_PITCH = 36;
constexpr bool RELATIVE = QUERY_TABLE || KEY_TABLE;

// Where a key lies among a tile's rows in shared memory. The permutation is its own inverse.
TN_DEVICE int permuted(int key) {
    return RELATIVE ? key : (key & ~30) | (key & 6) << 2 | (key >> 2 & 6);
}

// The first of a thread's keys in a group, and how far its key `i` is from that.
TN_DEVICE int first_own_key() {
    return threadIdx.x % 4 * (RELATIVE ? 2 : 8);
}

TN_DEVICE int own_key_at(int i) {
    return RELATIVE ? i / 2 * 8 + i % 2 : i;
}

// e^(score - most). The difference comes first: scaled on its own, -FLT_MAX would overflow.
TN_DEVICE float weight(const tn_arguments *args, float score, float most) {
    return tn_fast_exp2((score - most) * EXPONENT_SCALE);
}

struct query_place {
    tn_index batch, row;
};

// The query at a row of a stack of heads; past the end, the last one.
TN_DEVICE query_place locate(const tn_arguments *args, tn_index stack, tn_index row) {
    (void)args;
    row = lesser<tn_index>(row, HEADS * QUERY_COUNT - 1);
    if (HEADS == 1) return {stack, row};
    return {stack * HEADS + row / QUERY_COUNT, row % QUERY_COUNT};
}

// A warp's first row and first key.
struct corner {
    tn_index stack, row, key;
};

TN_DEVICE long long span_at(const tn_arguments *args, tn_index stack, tn_index row) {
    query_place place = locate(args, stack, row);
    return span_of(args, place.batch, place.row);
}

// The spans of a thread's rows.
struct row_spans {
    key_range at[ROWS];
    bool masked; // the score needs its terms: there are no spans, or one of the warp's has holes
};

TN_DEVICE row_spans fetch_spans(const tn_arguments *args, corner first) {
    row_spans spans = {};
    UNROLLED for (int r = 0; r < ROWS; r++) {
        long long span = span_at(args, first.stack, first.row + 8 * r + threadIdx.x % 32 / 4);
        spans.at[r] = range_of(args, span);
        spans.masked |= has_holes(span);
    }
    spans.masked = !SPANS || tn_ballot(spans.masked);
    return spans;
}

// The parts of the score that only load, each in the order it is fetched in.
struct score_terms {
    float at[TERMS ? TERMS : 1][GROUPS][ROWS][8];
    row_spans spans;
};

enum { IN_PLACE, ALONG_KEYS, ALONG_ROWS };

TN_DEVICE int term_order(int which) {
    return TERM_ORDERS >> 2 * which & 3;
}

TN_DEVICE int term_lanes(int which) {
    return TERM_LANES >> 4 * which & 15;
}

// A term at its lanes' keys of a group. Those past the end repeat earlier ones, or are padding.
TN_DEVICE void fetch_lanes(const tn_arguments *args, int which, query_place place, tn_index group,
                           int column, float *values) {
    if (!WHOLE_TILES) {
        tn_index key = lesser<tn_index>(32 * group + column, (KEY_COUNT - 1) & -term_lanes(which));
        group = key >> 5;
        column = (int)(key & 31);
    }
    term(args, which, place.batch, place.row, group, column, values);
}

// A term at 8 keys, spaced as a thread's own are.
TN_DEVICE void fetch_run(const tn_arguments *args, int which, query_place place, tn_index group,
                         int column, float (&values)[8]) {
    UNROLLED for (int i = 0; i < 8; i++) {
        if (i % term_lanes(which) == 0)
            fetch_lanes(args, which, place, group, column + own_key_at(i), values + i);
    }
}

// Starts the loads early, so that they are under way while keys arrive and multiply. A gather is
// fetched with the lanes along the axis in which its addresses lie close together.
TN_DEVICE void fetch_terms(const tn_arguments *args, corner first, score_terms &terms) {
    if (!terms.spans.masked) return;
    int lane = threadIdx.x % 32;
    UNROLLED for (int t = 0; t < TERMS; t++) UNROLLED for (int g = 0; g < GROUPS; g++) {
        tn_index group = (first.key >> 5) + g;
        UNROLLED for (int r = 0; r < ROWS; r++) {
            float(&values)[8] = terms.at[t][g][r];
            UNROLLED for (int i = 0; i < 8; i++) values[i] = 0.0f;
            if (term_order(t) == IN_PLACE) {
                query_place place = locate(args, first.stack, first.row + 8 * r + lane / 4);
                fetch_run(args, t, place, group, first_own_key(), values);
            } else if (term_order(t) == ALONG_ROWS) {
                query_place place = locate(args, first.stack, first.row + lane % WARP_ROWS);
                fetch_run(args, t, place, group, (lane / WARP_ROWS * ROWS + r) * 8, values);
            } else {
                UNROLLED for (int i = 0; i < 8; i++) {
                    query_place place = locate(args, first.stack, first.row + 8 * r + i);
                    fetch_lanes(args, t, place, group, lane, values + i);
                }
            }
        }
    }
}

// Moves one group of a term to the threads that hold its scores, through the warp's `scratch`.
TN_DEVICE void arrange_term(int order, float (&values)[ROWS][8], float *scratch) {
    typedef tn_vector<float, 4> four;
    int lane = threadIdx.x % 32;
    UNROLLED for (int r = 0; r < ROWS; r++) {
        const float(&v)[8] = values[r];
        if (order == ALONG_KEYS) {
            UNROLLED for (int i = 0; i < 8; i++) scratch[(8 * r + i) * SCRATCH_PITCH + lane] = v[i];
        } else {
            four *run = (four *)(scratch + lane % WARP_ROWS * SCRATCH_PITCH +
                                 (lane / WARP_ROWS * ROWS + r) * 8);
            run[0] = four{{v[0], v[1], v[2], v[3]}};
            run[1] = four{{v[4], v[5], v[6], v[7]}};
        }
    }
    tn_warp_barrier();
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int half = 0; half < 2; half++) {
        four run = ((four *)(scratch + (8 * r + lane / 4) * SCRATCH_PITCH))[lane % 4 * 2 + half];
        UNROLLED for (int i = 0; i < 4; i++) values[r][4 * half + i] = run.at[i];
    }
    tn_warp_barrier();
}

// A thread's part of its rows' softmax so far.
template <int COLUMN_TILES> struct softmax_state {
    float most[ROWS];
    float total[ROWS]; // of this thread's weights only, until finish_totals
    float sums[ROW_TILES][COLUMN_TILES][4];
    bool begun;
};

template <int COLUMN_TILES> TN_DEVICE void clear(softmax_state<COLUMN_TILES> &state) {
    state.begun = false;
    UNROLLED for (int r = 0; r < ROWS; r++) {
        state.most[r] = minus_infinity();
        state.total[r] = 0.0f;
        UNROLLED for (int c = 0; c < 2 * COLUMN_TILES; c++) {
            state.sums[r / 2][c / 2][r % 2 * 2 + c % 2] = 0.0f;
        }
    }
}

// The product at row r of a thread's rows and key i of its keys.
#define PRODUCT(r, i) products[(r) / 2][(i) / 2][(r) % 2 * 2 + (i) % 2]

template <int groups>
TN_DEVICE void apply_terms(const tn_arguments *args, corner first, score_terms &terms,
                           float *scratch, float (&products)[ROW_TILES][4 * groups][4]) {
    int lane = threadIdx.x % 32;
    tn_index own_key = first.key + first_own_key();
    UNROLLED for (int g = 0; g < groups; g++) {
        UNROLLED for (int t = 0; t < TERMS; t++) {
            if (term_order(t) != IN_PLACE) arrange_term(term_order(t), terms.at[t][g], scratch);
        }
        UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int i = 0; i < 8; i++) {
            query_place place = locate(args, first.stack, first.row + 8 * r + lane / 4);
            tn_index column = own_key + 32 * g + own_key_at(i);
            if (!WHOLE_TILES) column = lesser<tn_index>(column, KEY_COUNT - 1);
            float values[TERMS ? TERMS : 1] = {};
            UNROLLED for (int t = 0; t < TERMS; t++) values[t] = terms.at[t][g][r][i];
            float &product = PRODUCT(r, 8 * g + i);
            product = score(args, place.batch, place.row, column, product, values);
        }
    }
}

template <int groups>
TN_DEVICE void hide_outside(const row_spans &spans, tn_index key,
                            float (&products)[ROW_TILES][4 * groups][4]) {
    bool cut = false;
    UNROLLED for (int r = 0; r < ROWS; r++) cut |= !covers(spans.at[r], key, 32 * groups);
    if (!tn_ballot(cut)) return;
    tn_index own_key = key + first_own_key();
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int i = 0; i < 8 * groups; i++) {
        int column = i / 8 * 32 + own_key_at(i % 8);
        if (column < spans.at[r].first - own_key || column >= spans.at[r].end - own_key)
            PRODUCT(r, i) = minus_infinity();
    }
}

// Turns the first `groups` groups of products into scores, with -infinity past the last key.
template <int groups>
TN_DEVICE void apply_score(const tn_arguments *args, corner first, score_terms &terms,
                           float *scratch, float (&products)[ROW_TILES][4 * groups][4]) {
    if (terms.spans.masked) {
        apply_terms<groups>(args, first, terms, scratch, products);
    } else {
        UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int i = 0; i < 8 * groups; i++) {
            PRODUCT(r, i) = plain_score(args, PRODUCT(r, i));
        }
    }
    if (SPANS) hide_outside<groups>(terms.spans, first.key, products);
    if (SPANS || WHOLE_TILES || first.key + 32 * groups <= KEY_COUNT) return;
    tn_index own_key = first.key + first_own_key();
    int left = (int)(KEY_COUNT - own_key) - 32 * (groups - 1);
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int i = 0; i < 8; i++) {
        if (own_key_at(i) >= left) PRODUCT(r, 8 * (groups - 1) + i) = minus_infinity();
    }
}

// ---- From scores to weights, as the left operands of a product with the values ----

constexpr int GROUP_STEPS = 32 / STEP;

// Returns `total` with the thread's weights in row r added.
template <int groups>
TN_DEVICE float weigh_row(const tn_arguments *args,
                          const float (&products)[ROW_TILES][4 * groups][4], int r, exponent e,
                          float total, unsigned (&weights)[ROW_TILES][GROUP_STEPS * groups][4]) {
    UNROLLED for (int i = 0; i < 8 * groups; i += 2) {
        float low = tn_fast_exp2(fmaf(PRODUCT(r, i) - e.before, EXPONENT_SCALE, e.after));
        float high = tn_fast_exp2(fmaf(PRODUCT(r, i + 1) - e.before, EXPONENT_SCALE, e.after));
        total += low + high;
        if (FLOATS) {
            weights[r / 2][i / 2][r % 2] = __float_as_uint(low);
            weights[r / 2][i / 2][r % 2 + 2] = __float_as_uint(high);
        } else {
            weights[r / 2][i / 4][i % 4 + r % 2] = pack(low, high);
        }
    }
    return total;
}

// Against the maxima as they stand. Returns false, and leaves the state, unless all are `light`.
template <int groups, int COLUMN_TILES>
TN_DEVICE bool weigh_hopefully(const tn_arguments *args,
                               const float (&products)[ROW_TILES][4 * groups][4],
                               softmax_state<COLUMN_TILES> &state, bool (&light)[ROWS],
                               unsigned (&weights)[ROW_TILES][GROUP_STEPS * groups][4]) {
    float totals[ROWS];
    bool heavy = false;
    UNROLLED for (int r = 0; r < ROWS; r++) {
        totals[r] = weigh_row<groups>(args, products, r, {0.0f, -state.most[r] * EXPONENT_SCALE},
                                      state.total[r], weights);
        light[r] = totals[r] - state.total[r] < HEAVY && is_moderate(state.most[r], EXPONENT_SCALE);
        heavy |= !light[r];
    }
    if (tn_ballot(heavy)) return false;
    UNROLLED for (int r = 0; r < ROWS; r++) state.total[r] = totals[r];
    return true;
}

// Brings the state to the rows' new maxima. After a survey it is there already.
template <int groups, bool surveys, int COLUMN_TILES>
TN_DEVICE void weigh(const tn_arguments *args, float (&products)[ROW_TILES][4 * groups][4],
                     softmax_state<COLUMN_TILES> &state,
                     unsigned (&weights)[ROW_TILES][GROUP_STEPS * groups][4]) {
    if (WEIGHTS && !surveys) {
        UNROLLED for (int r = 0; r < ROWS; r++) {
            float against = reference(state.most[r]), scale = share_scale(args, state.total[r]);
            UNROLLED for (int i = 0; i < 8 * groups; i += 2) {
                weights[r / 2][i / 4][i % 4 + r % 2] = pack_weighted(
                    weighting(args, weight(args, PRODUCT(r, i), against) * scale),
                    weighting(args, weight(args, PRODUCT(r, i + 1), against) * scale));
            }
        }
        return;
    }
    bool light[ROWS] = {};
    if (KEEPS_MAXIMA && state.begun &&
        weigh_hopefully<groups>(args, products, state, light, weights))
        return;
    UNROLLED for (int r = 0; r < ROWS; r++) {
        float most = state.most[r];
        UNROLLED for (int i = 0; i < 8 * groups; i += 2) {
            most = fmaxf(most, fmaxf(PRODUCT(r, i), PRODUCT(r, i + 1)));
        }
        if (light[r]) most = state.most[r];
        most = fmaxf(most, tn_shuffle_xor(most, 1));
        most = fmaxf(most, tn_shuffle_xor(most, 2));
        float shrink = weight(args, state.most[r], reference(most));
        // Adding -0 changes nothing, so the compiler leaves that out.
        exponent e = KEEPS_MAXIMA ? exponent_against(most, EXPONENT_SCALE)
                                  : exponent{reference(most), -0.0f};
        state.most[r] = most;
        state.total[r] = weigh_row<groups>(args, products, r, e, state.total[r] * shrink, weights);
        UNROLLED for (int c = 0; !surveys && c < 2 * COLUMN_TILES; c++) {
            state.sums[r / 2][c / 2][r % 2 * 2 + c % 2] *= shrink;
        }
    }
    state.begun = true;
}

#undef PRODUCT

template <int COLUMN_TILES> TN_DEVICE void finish_totals(softmax_state<COLUMN_TILES> &state) {
    UNROLLED for (int r = 0; r < ROWS; r++) {
        state.total[r] += tn_shuffle_xor(state.total[r], 1);
        state.total[r] += tn_shuffle_xor(state.total[r], 2);
    }
}
