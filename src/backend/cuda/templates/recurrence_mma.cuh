// A recurrent layer's products in 16 bits, on tensor cores. The weights are the left operand: two
// gates of a warp's eight units, by the eight rows. So each thread is left with all the gates of
// one unit, for two rows. The hidden state lies as [TN_DEPTH, 8].
#pragma once

#include "recurrence_exchange.cuh"

constexpr int TEAM = 4, OWN_ROWS = 2, SPARES = 1, PAIRS = (TN_GATES + 1) / 2;

static_assert(TN_ROWS == 8, "they are an mma's columns");

// A thread's part of 16 by 16 weights. Those past TN_HELD_DEPTH lie in shared memory.
typedef tn_vector<unsigned, 4> tn_square;
typedef tn_square tn_weights[TN_HELD_DEPTH / 16][PAIRS];

TN_DEVICE tn_square &square_at(tn_weights &weights, int slice, int pair) {
    if (slice < TN_HELD_DEPTH / 16) return weights[slice][pair];
    const int place = (slice - TN_HELD_DEPTH / 16) * PAIRS + pair;
    return ((tn_square *)(tn_shared() + EXCHANGE_BYTES))[place * TN_THREADS + threadIdx.x];
}

TN_DEVICE tn_square load_eight(const tn_arguments *args, tn_index row, int first) {
    const unsigned short *const from = (const unsigned short *)TN_WEIGHTS + row * TN_WIDTH + first;
    tn_square eight = {};
    if (TN_WIDTH % 8 == 0) return first < TN_WIDTH ? *(const tn_square *)from : eight;
    UNROLLED for (int i = 0; i < 8; i++) {
        if (first + i < TN_WIDTH) eight.at[i / 2] |= (unsigned)from[i] << i % 2 * 16;
    }
    return eight;
}

// Of a team's 32 weights, each thread has loaded eight neighbours, and needs two of every eight.
TN_DEVICE tn_square dealt_out(tn_square x) {
    UNROLLED for (int distance = 1; distance < TEAM; distance *= 2) {
        UNROLLED for (int low = 0; low < 4; low++) {
            if (low & distance) continue;
            const bool is_high = threadIdx.x & distance;
            const unsigned taken =
                tn_shuffle_xor(is_high ? x.at[low] : x.at[low + distance], distance);
            x.at[low] = is_high ? taken : x.at[low];
            x.at[low + distance] = is_high ? x.at[low + distance] : taken;
        }
    }
    return x;
}

TN_DEVICE void load_weights(const tn_arguments *args, tn_index first_row, tn_weights &weights) {
    UNROLLED for (int i = TN_DEPTH / 32 - 1; i >= 0; i--) {
        UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
            tn_square gates[2] = {};
            UNROLLED for (int gate = 2 * pair; gate < 2 * pair + 2; gate++) {
                if (gate < TN_GATES)
                    gates[gate % 2] = dealt_out(load_eight(args, first_row + gate * TN_WIDTH,
                                                           32 * i + threadIdx.x % TEAM * 8));
            }
            UNROLLED for (int j = 0; j < 2; j++) {
                square_at(weights, 2 * i + j,
                          pair) = {{gates[0].at[2 * j], gates[1].at[2 * j], gates[0].at[2 * j + 1],
                                    gates[1].at[2 * j + 1]}};
            }
        }
    }
}

TN_DEVICE void set_hidden(unsigned char *hidden, int row, int unit, float x) {
    ((unsigned short *)hidden)[unit * TN_ROWS + row] = (unsigned short)TN_PACK(x, 0);
}

// An mma waits for the one before it in its chain, so there are two for each pair of gates.
TN_DEVICE void multiply(const unsigned char *hidden, tn_weights &weights,
                        float (&own)[OWN_ROWS][TN_GATES]) {
    float sums[PAIRS][2][4] = {};
    UNROLLED for (int i = 0; i < TN_DEPTH / 32; i++) {
        unsigned x[4];
        tn_load_matrices_transposed(x, hidden + (32 * i + threadIdx.x % 32) * 16);
        UNROLLED for (int j = 0; j < 2; j++) UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
            const tn_square square = square_at(weights, 2 * i + j, pair);
            TN_MMA(sums[pair][j], square.at, x[2 * j], x[2 * j + 1]);
        }
    }
    UNROLLED for (int gate = 0; gate < TN_GATES; gate++) UNROLLED for (int r = 0; r < 2; r++) {
        own[r][gate] = sums[gate / 2][0][gate % 2 * 2 + r] + sums[gate / 2][1][gate % 2 * 2 + r];
    }
}

TN_DEVICE void pass_on(tn_count step, int row, int unit, const float (&hidden)[OWN_ROWS]) {
    exchange<1, SPARES>(step, 2 * (unit * TN_ROWS + row), TN_PACK(hidden[0], hidden[1]));
}
