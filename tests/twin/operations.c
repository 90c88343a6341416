// What a warp does together, with the fragment layouts of the PTX manual.
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "grid.h"

enum { LANES = 32 };

static uint32_t bits_of_float(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static uint32_t shift_to_even(uint32_t bits, int by) {
    return (bits + (1u << (by - 1)) - 1 + (bits >> by & 1)) >> by;
}

static unsigned short to_float16(float x) {
    uint32_t sign = bits_of_float(x) >> 16 & 0x8000;
    float size = fabsf(x);
    if (isnan(x)) return 0x7fff;
    if (size >= 65520.0f) return (unsigned short)(sign | 0x7c00);
    if (size < 0x1p-14f) return (unsigned short)(sign | (uint32_t)rintf(size * 0x1p24f));
    return (unsigned short)(sign | shift_to_even(bits_of_float(size) - (112u << 23), 13));
}

static unsigned short to_bfloat16(float x) {
    return isnan(x) ? 0x7fff : (unsigned short)shift_to_even(bits_of_float(x), 16);
}

static void shuffle(void *const *records) {
    for (int lane = 0; lane < LANES; lane++) {
        twin_shuffle *own = records[lane];
        if (!own) continue;
        const twin_shuffle *source = records[own->source];
        own->result = source ? source->value : ~0ull;
    }
}

static void ballot(void *const *records) {
    unsigned votes = 0;
    for (int lane = 0; lane < LANES; lane++)
        if (records[lane] && ((twin_shuffle *)records[lane])->value) votes |= 1u << lane;
    for (int lane = 0; lane < LANES; lane++)
        if (records[lane]) ((twin_shuffle *)records[lane])->result = votes;
}

static void require_whole_warp(void *const *records) {
    for (int lane = 0; lane < LANES; lane++)
        if (!records[lane]) twin.fault("lane %d is missing from a matrix operation", lane);
}

static void load(void *const *records, bool transposed) {
    require_whole_warp(records);
    uint16_t rows[LANES][8];
    for (int lane = 0; lane < LANES; lane++) {
        const void *row = ((const twin_matrix_load *)records[lane])->row;
        twin_check_shared(row, sizeof rows[lane]);
        memcpy(rows[lane], row, sizeof rows[lane]);
    }
    for (int lane = 0; lane < LANES; lane++) {
        unsigned *result = ((twin_matrix_load *)records[lane])->result;
        int row = lane / 4, column = lane % 4 * 2;
        for (int first = 0; first < LANES; first += 8)
            *result++ =
                transposed
                    ? rows[first + column][row] | (unsigned)rows[first + column + 1][row] << 16
                    : rows[first + row][column] | (unsigned)rows[first + row][column + 1] << 16;
    }
}

static void load_matrices(void *const *records) {
    load(records, false);
}

static void load_matrices_transposed(void *const *records) {
    load(records, true);
}

static void mma(void *const *records, bool bfloat) {
    require_whole_warp(records);
    // By lane, and then by the half of each word.
    twin_floats a[LANES][2], b[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        const twin_mma *own = records[lane];
        twin_words words;
        memcpy(&words, own->a, sizeof words);
        a[lane][0] = twin_widen(words, bfloat);
        a[lane][1] = twin_widen(words >> 16, bfloat);
        b[lane] = twin_widen((twin_words){own->b[0], own->b[0] >> 16, own->b[1], own->b[1] >> 16},
                             bfloat);
    }
    twin_floats left[8][16], right[4][16];
    for (int k = 0; k < 16; k++) {
        int holder = k % 8 / 2, word = k / 8 * 2, half = k % 2;
        for (int row = 0; row < 8; row++) {
            const twin_floats *x = &a[4 * row + holder][half];
            left[row][k] = (twin_floats){(*x)[word], (*x)[word], (*x)[word + 1], (*x)[word + 1]};
        }
        for (int pair = 0; pair < 4; pair++) {
            float even = b[8 * pair + holder][word + half];
            float odd = b[8 * pair + 4 + holder][word + half];
            right[pair][k] = (twin_floats){even, odd, even, odd};
        }
    }
    twin_floats sums[LANES] = {0};
    for (int k = 0; k < 16; k++)
        for (int row = 0; row < 8; row++)
            for (int pair = 0; pair < 4; pair++)
                sums[4 * row + pair] += left[row][k] * right[pair][k];
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < 4; i++) ((twin_mma *)records[lane])->d[i] += sums[lane][i];
}

static void mma_float16(void *const *records) {
    mma(records, false);
}

static void mma_bfloat16(void *const *records) {
    mma(records, true);
}

static double head_of(unsigned bits) {
    float head;
    bits &= 0xffffe000u;
    memcpy(&head, &bits, sizeof head);
    return head;
}

// As on tensor cores, the sum is rounded toward zero.
static void mma_tf32(void *const *records) {
    require_whole_warp(records);
    const twin_mma *const *lanes = (const twin_mma *const *)records;
    double a[16][8], b[8][8];
    for (int lane = 0; lane < LANES; lane++) {
        for (int i = 0; i < 4; i++)
            a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = head_of(lanes[lane]->a[i]);
        for (int i = 0; i < 2; i++) b[lane / 4][lane % 4 + i * 4] = head_of(lanes[lane]->b[i]);
    }
    for (int lane = 0; lane < LANES; lane++) {
        for (int i = 0; i < 4; i++) {
            double sum = lanes[lane]->d[i];
            for (int k = 0; k < 8; k++)
                sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
            float near = (float)sum;
            uint32_t bits = bits_of_float(near) - (!isinf(near) & (fabsf(near) > fabs(sum)));
            memcpy(&lanes[lane]->d[i], &bits, sizeof bits);
        }
    }
}

void twin_install_operations(void) {
    twin.to_float16 = to_float16;
    twin.to_bfloat16 = to_bfloat16;
    twin.shuffle = shuffle;
    twin.ballot = ballot;
    twin.load_matrices = load_matrices;
    twin.load_matrices_transposed = load_matrices_transposed;
    twin.mma_float16 = mma_float16;
    twin.mma_bfloat16 = mma_bfloat16;
    twin.mma_tf32 = mma_tf32;
}
