// Keys and values that lie in shared memory as a cache stores them. Its codes are 2 or 4 to
// an element, and ldmatrix moves them as it would floats. Of a register's two elements, the codes
// at one place in each then make a pair of 16-bit floats, exactly.
//
// For keys, that takes the depth out of order, so the queries are loaded in the same order. For
// values, it deals neighbouring columns out to neighbouring tiles of sums.
#pragma once

#include "attention_tiles.cuh"
#include "codes.cuh"

constexpr unsigned both_halves(unsigned bits) {
    return bits * 0x10001u;
}

constexpr unsigned ONES = both_halves(BFLOAT16 ? 0x3f80 : 0x3c00), NO_ADDEND = both_halves(0x8000);

TN_DEVICE unsigned plus(unsigned pair, int whole) {
    return tn_fma_pairs<BFLOAT16>(pair, ONES, pack((float)whole, (float)whole));
}

// The bits go where the wider type has them, whose subnormals are then the codes' own.
TN_DEVICE unsigned float8_pair(unsigned codes, int place) {
#ifdef TN_ROUNDS_PAIRS
    if (!BFLOAT16) return tn_widen_float8_pair(tn_pick_bytes(codes, 0, 0x20 + 0x11 * place));
#endif
    constexpr int SHIFT = BFLOAT16 ? 4 : 1;
    codes <<= 8 - 8 * place;
    unsigned size = codes >> SHIFT & both_halves(0x7f00 >> SHIFT);
    unsigned nans = (size + both_halves(0x100 >> SHIFT)) & both_halves(0x8000 >> SHIFT);
    return tn_fma_pairs<BFLOAT16>((codes & NO_ADDEND) | size | nans * (BFLOAT16 ? 15 : 1),
                                  both_halves(BFLOAT16 ? 0x7b80 : 0x5c00), NO_ADDEND);
}

// A code in the low bits of 1024, or in bfloat16 of 128, adds itself to that. There, the eighth bit
// of a byte chooses what is taken off again.
template <typename format> TN_DEVICE unsigned pair_at(unsigned codes, int place) {
    if (format::FLOAT8) return float8_pair(codes, place);
    constexpr unsigned RAISED = both_halves(BFLOAT16 ? 0x4300 : 0x6400);
    constexpr unsigned FLIPS = both_halves(format::SIGNED ? 0x80 : 0);
    constexpr int ZERO = format::ZERO + (format::SIGNED ? 128 : 0);
    codes >>= format::BITS * place;
    if (format::BITS == 4)
        return plus(tn_mask_and_flip<0x000f000f, RAISED>(codes), -(BFLOAT16 ? 128 : 1024) - ZERO);
    if (!BFLOAT16) return plus(tn_mask_and_flip<0x00ff00ff, RAISED | FLIPS>(codes), -1024 - ZERO);
    unsigned centered = tn_fma_pairs<true>(tn_mask_and_flip<0x007f007f, RAISED>(codes), ONES,
                                           tn_mask_and_flip<0x00800080, 0xc380c380 ^ FLIPS>(codes));
    return ZERO == 128 ? centered : plus(centered, 128 - ZERO);
}

template <int tiles>
TN_DEVICE void multiply_key_codes(warp_memory memory, query_fragments &queries,
                                  float (&products)[ROW_TILES][tiles][4]) {
    int lane = threadIdx.x % 32;
    const element *keys =
        memory.keys + (lane % 8 + lane / 16 * 8) * key_layout::PITCH + lane / 8 % 2 * 8;
    unsigned codes[tiles / 2][4];
    UNROLLED for (int step = 0; step < DEPTH_STEPS; step++) {
        int kept = refresh_queries(queries, memory, step);
        int word = step / SHARED_STEPS, place = step % SHARED_STEPS * 2;
        UNROLLED for (int n = 0; step % (2 * SHARED_STEPS) == 0 && n < tiles / 2; n++) {
            tn_load_matrices(codes[n], keys + 16 * n * key_layout::PITCH + 8 * word);
        }
        UNROLLED for (int n = 0; n < tiles; n++) {
            unsigned own = codes[n / 2][n % 2 * 2 + word % 2];
            unsigned b0 = pair_at<key_format>(own, place), b1 = pair_at<key_format>(own, place + 1);
            UNROLLED for (int m = 0; m < ROW_TILES; m++) {
                mma(products[m][n], queries[m][kept], b0, b1);
            }
        }
    }
}

template <int steps>
TN_DEVICE void mix_codes(const element *values, const unsigned (&weights)[ROW_TILES][steps][4],
                         warp_state &state) {
    constexpr int CODES = VALUE_CODES;
    int lane = threadIdx.x % 32;
    values += lane % 16 * value_layout::PITCH + lane / 16 * 8;
    UNROLLED for (int step = 0; step < steps; step++) {
        unsigned codes[4];
        UNROLLED for (int n = 0; n < WIDTH / 8; n++) {
            if (n % (2 * CODES) == 0)
                tn_load_matrices_transposed(codes, values + 16 * step * value_layout::PITCH +
                                                       n / CODES * 8);
            const unsigned *own = codes + n / CODES % 2 * 2;
            unsigned b0 = pair_at<value_format>(own[0], n % CODES);
            unsigned b1 = pair_at<value_format>(own[1], n % CODES);
            UNROLLED for (int m = 0; m < ROW_TILES; m++) {
                mma(state.sums[m][n], weights[m][step], b0, b1);
            }
        }
    }
}

// ---- Floats, which a thread reads and rounds by itself ----

template <int tiles>
TN_DEVICE void multiply_key_floats(warp_memory memory, query_fragments &queries,
                                   float (&products)[ROW_TILES][tiles][4]) {
    typedef tn_vector<float, 2> two;
    int lane = threadIdx.x % 32;
    const element *keys = memory.keys + lane / 4 * key_layout::PITCH + lane % 4 * 4;
    UNROLLED for (int step = 0; step < DEPTH_STEPS; step++) {
        int kept = refresh_queries(queries, memory, step);
        UNROLLED for (int n = 0; n < tiles; n++) {
            const two *own = (const two *)(keys + 8 * n * key_layout::PITCH + 32 * step);
            two low = own[0], high = own[4];
            unsigned b0 = pack(low.at[0], low.at[1]), b1 = pack(high.at[0], high.at[1]);
            UNROLLED for (int m = 0; m < ROW_TILES; m++) {
                mma(products[m][n], queries[m][kept], b0, b1);
            }
        }
    }
}

template <int steps>
TN_DEVICE void mix_rounded(const element *values, const unsigned (&weights)[ROW_TILES][steps][4],
                           warp_state &state) {
    constexpr int PITCH = value_layout::PITCH / 2;
    int lane = threadIdx.x % 32;
    UNROLLED for (int step = 0; step < steps; step++) {
        UNROLLED for (int n = 0; n < WIDTH / 8; n++) {
            const float *own =
                (const float *)values + (16 * step + lane % 4 * 2) * PITCH + 8 * n + lane / 4;
            unsigned b0 = pack(own[0], own[PITCH]), b1 = pack(own[8 * PITCH], own[9 * PITCH]);
            UNROLLED for (int m = 0; m < ROW_TILES; m++) {
                mma(state.sums[m][n], weights[m][step], b0, b1);
            }
        }
    }
}
