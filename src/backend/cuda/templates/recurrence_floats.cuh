// A recurrent layer's products in float32. Eight threads share a unit's sums, and each is then left
// with those of one row. The hidden state lies as [TN_ROWS, TN_DEPTH].
#pragma once

#include "recurrence_exchange.cuh"

constexpr int TEAM = 8, OWN_ROWS = 1, SPARES = TEAM / TN_ROWS, RUNS = TN_DEPTH / (4 * TEAM);

typedef float tn_weights[TN_GATES][4 * RUNS];

TN_DEVICE void load_weights(const tn_arguments *args, tn_index first_row, tn_weights &weights) {
    UNROLLED for (int gate = 0; gate < TN_GATES; gate++) {
        const tn_index start = (first_row + gate * TN_WIDTH) * TN_WIDTH;
        UNROLLED for (int i = 0; i < 4 * RUNS; i++) {
            const int k = (i / 4 * TEAM + threadIdx.x % TEAM) * 4 + i % 4;
            weights[gate][i] = k < TN_WIDTH ? ((const float *)TN_WEIGHTS)[start + k] : 0.0f;
        }
    }
}

TN_DEVICE void set_hidden(unsigned char *hidden, int row, int unit, float x) {
    ((float *)hidden)[row * TN_DEPTH + unit] = x;
}

TN_DEVICE void multiply(const unsigned char *hidden, const tn_weights &weights,
                        float (&own)[OWN_ROWS][TN_GATES]) {
    const int member = threadIdx.x % TEAM;
    float sums[TN_ROWS][TN_GATES] = {};
    UNROLLED for (int run = 0; run < RUNS; run++) UNROLLED for (int row = 0; row < TN_ROWS; row++) {
        const auto x = ((const tn_vector<float, 4> *)hidden)[(row * RUNS + run) * TEAM + member];
        UNROLLED for (int i = 0; i < 4; i++) UNROLLED for (int gate = 0; gate < TN_GATES; gate++) {
            sums[row][gate] += x.at[i] * weights[gate][4 * run + i];
        }
    }
    UNROLLED for (int distance = TEAM / 2; distance > 0; distance /= 2) {
        const int half = distance / SPARES; // of the rows that are left, which the partner takes
        UNROLLED for (int row = 0; row < (half ? half : 1); row++) {
            UNROLLED for (int gate = 0; gate < TN_GATES; gate++) {
                const float low = sums[row][gate], high = sums[row + half][gate];
                sums[row][gate] = (member & distance ? high : low) +
                                  tn_shuffle_xor(member & distance ? low : high, distance);
            }
        }
    }
    UNROLLED for (int gate = 0; gate < TN_GATES; gate++) own[0][gate] = sums[0][gate];
}

TN_DEVICE void pass_on(tn_count step, int row, int unit, const float (&hidden)[OWN_ROWS]) {
    exchange<TEAM, SPARES>(step, 4 * (row * TN_DEPTH + unit), __float_as_uint(hidden[0]));
}
