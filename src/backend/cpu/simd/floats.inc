// The loops of tn_isa, written once over the compiler's vector types. Each isa_*.c includes this
// after defining what vectors.inc needs, and:
//   ISA, FLAGS, present      its name, compiler flags and test
//   CONVERTS_HALVES          as in tn_isa
//   MULTIPLY_ADD             a * b + c
//   GREATER                  the greater of each pair of lanes; either one, if one is NaN
//   LOW_HALVES, HIGH_HALVES  the lanes that interleave two vectors' first and second halves
//   LOAD_CODES               optional: a vector of int32s from as many of its code sets' bytes
//   LOOK_UP                  optional: for each lane, one of 16 floats that lie in vectors

#include <math.h>
#include <string.h>

#include "backend/cpu/simd/vectors.inc"

#define TILES float_tiles
#define TERM(sum, a, b) MULTIPLY_ADD(a, b, sum)
#define INTEGER_SUMS 0
#include "backend/cpu/simd/tiles.inc"

#include "backend/cpu/simd/packed.inc"
#include "backend/cpu/simd/slide.inc"

// These two leave their answer in every lane.
INLINE vector sum_lanes(vector x) {
    UNROLLED for (int width = 1; width < LANES; width *= 2) {
        x = SHUFFLE(x, x, LOW_HALVES) + SHUFFLE(x, x, HIGH_HALVES);
    }
    return x;
}

INLINE vector greatest_lane(vector x) {
    UNROLLED for (int width = 1; width < LANES; width *= 2) {
        x = GREATER(SHUFFLE(x, x, LOW_HALVES), SHUFFLE(x, x, HIGH_HALVES));
    }
    return x;
}

// Interleaving the two halves of a square, log2(LANES) times, transposes it.
INLINE void transpose_square(float *packed, const tn_loose_float *source, int64_t stride,
                             int64_t columns) {
    vector square[LANES], next[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
        square[i] = i < columns ? load(source + i * stride) : (vector){0};
    }
    UNROLLED for (int width = 1; width < LANES; width *= 2) {
        UNROLLED for (int64_t i = 0; i < LANES / 2; i++) {
            next[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], LOW_HALVES);
            next[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], HIGH_HALVES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
    UNROLLED for (int64_t i = 0; i < LANES; i++) store(packed + i * PANEL, square[i]);
}

static TARGET void pack(float *packed, const tn_loose_float *source, int64_t row_stride,
                        int64_t column_stride, int64_t depth, int64_t columns) {
    int64_t row = 0;
    if (row_stride == 1 && column_stride != 1) {
        row = depth / LANES * LANES;
        for (int64_t column = 0; column < columns; column += LANES)
            for (int64_t first = 0; first < row; first += LANES)
                transpose_square(packed + first * PANEL + column,
                                 source + column * column_stride + first, column_stride,
                                 columns - column);
    }
    for (; row < depth; row++) {
        const tn_loose_float *from = source + row * row_stride;
        float *to = packed + row * PANEL;
        int64_t column = 0;
        if (column_stride == 1)
            for (; column + LANES <= columns; column += LANES)
                store(to + column, load(from + column));
        if (columns % LANES) store(to + columns / LANES * LANES, (vector){0});
        for (; column < columns; column++) to[column] = from[column * column_stride];
    }
}

INLINE void add_some_dots(float *sums, const tn_loose_float *x, const tn_loose_float *rows,
                          int64_t stride, int count, int64_t depth) {
    vector partial[4] = {{0}};
    int64_t term = 0;
    for (; term + LANES <= depth; term += LANES) {
        UNROLLED for (int i = 0; i < count; i++) {
            partial[i] = MULTIPLY_ADD(load(x + term), load(rows + i * stride + term), partial[i]);
        }
    }
    UNROLLED for (int i = 0; i < count; i++) {
        float sum = sum_lanes(partial[i])[0];
        for (int64_t rest = term; rest < depth; rest++) sum += x[rest] * rows[i * stride + rest];
        sums[i] += sum;
    }
}

static TARGET void add_dots(float *sums, const tn_loose_float *x, const tn_loose_float *rows,
                            int64_t stride, int64_t count, int64_t depth) {
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) add_some_dots(sums + i, x, rows + i * stride, stride, 4, depth);
    for (; i < count; i++) add_some_dots(sums + i, x, rows + i * stride, stride, 1, depth);
}

// For x <= 0 or NaN. With x = n ln 2 + r, it is 2^n times the Taylor series of exp(r). Adding
// 1.5 * 2^23 rounds n into a float's low bits; the further 127 is the exponent's bias.
INLINE vector exp_of_negative(vector x) {
    const vector rounder = SPLAT(12582912.0F + 127.0F);
    vector shifted = MULTIPLY_ADD(x, SPLAT(1.44269504F), rounder);
    vector n = shifted - rounder;
    vector r = MULTIPLY_ADD(n, SPLAT(-0.693359375F), x);
    r = MULTIPLY_ADD(n, SPLAT(2.12194440e-4F), r);
    static const float terms[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    vector series = SPLAT(1.0F / 5040);
    UNROLLED for (int i = 0; i < TN_COUNT(terms); i++) {
        series = MULTIPLY_ADD(series, r, SPLAT(terms[i]));
    }
    return choose(x < SPLAT(-86.6F), (vector){0}, series * (vector)((lane_bits)shifted << 23));
}

INLINE float greatest_score(float *scores, int64_t count, float so_far) {
    static const int32_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    if (count % LANES) {
        float *last = scores + count / LANES * LANES;
        lane_mask real = (lane_mask)load((const float *)lane_numbers) < (int32_t)(count % LANES);
        store(last, choose(real, load(last), SPLAT(-INFINITY)));
    }
    vector top = SPLAT(so_far);
    for (int64_t i = 0; i < count; i += LANES) top = GREATER(load(scores + i), top);
    return greatest_lane(top)[0];
}

// The maxima come first, for all rows, so that no exp waits on the reduction before it.
static TARGET void soften(const tn_softmax_step *step) {
    float tops[TN_SOFTMAX_ROWS];
    int64_t count = step->count;
    for (int64_t row = 0; row < step->rows; row++)
        tops[row] = greatest_score(step->scores + row * step->stride, count, step->maxima[row]);
    for (int64_t row = 0; row < step->rows; row++) {
        // While every score is -inf, each weighs nothing; a later block may still hold a real one.
        float shift = tops[row] == -INFINITY ? 0 : tops[row];
        float *scores = step->scores + row * step->stride, sum = step->sums[row];
        vector total = {0};
        for (int64_t i = 0; i < count; i += LANES) {
            vector weight = exp_of_negative(load(scores + i) - shift);
            store(scores + i, weight);
            total += weight;
        }
        if (sum != 0) {
            vector scale = exp_of_negative(SPLAT(step->maxima[row] - shift));
            float *weighted = step->weighted + row * step->weighted_stride;
            for (int64_t i = 0; i < step->weighted_stride; i += LANES)
                store(weighted + i, load(weighted + i) * scale);
            sum *= scale[0];
        }
        step->maxima[row] = tops[row];
        step->sums[row] = sum + sum_lanes(total)[0];
    }
}

// Winograd's transforms along one axis, for the points 0, +-NEAR, +-FAR and infinity.
#define NEAR TN_WINOGRAD_NEAR
#define FAR TN_WINOGRAD_FAR

INLINE void spread_line(vector out[6], const vector in[6]) {
    UNROLLED for (int i = 0; i < 2; i++) {
        vector rest = MULTIPLY_ADD(in[i + 2], SPLAT(-NEAR * NEAR - FAR * FAR), in[i + 4]);
        out[i ? 5 : 0] = MULTIPLY_ADD(in[i], SPLAT(NEAR * NEAR * FAR * FAR), rest);
        float point = i ? FAR : NEAR, other = i ? NEAR : FAR;
        vector even = MULTIPLY_ADD(in[2], SPLAT(-other * other), in[4]);
        vector odd = MULTIPLY_ADD(in[1], SPLAT(-other * other), in[3]);
        out[2 * i + 1] = MULTIPLY_ADD(odd, SPLAT(point), even);
        out[2 * i + 2] = MULTIPLY_ADD(odd, SPLAT(-point), even);
    }
}

INLINE void collect_line(vector out[4], const vector in[6]) {
    vector near_sum = in[1] + in[2], near_difference = in[1] - in[2];
    vector far_sum = in[3] + in[4], far_difference = in[3] - in[4];
    out[0] = in[0] + near_sum + far_sum;
    out[1] = MULTIPLY_ADD(near_difference, SPLAT(NEAR), far_difference * FAR);
    out[2] = MULTIPLY_ADD(near_sum, SPLAT(NEAR * NEAR), far_sum * (FAR * FAR));
    out[3] = MULTIPLY_ADD(near_difference, SPLAT(NEAR * NEAR * NEAR),
                          MULTIPLY_ADD(far_difference, SPLAT(FAR * FAR * FAR), in[5]));
}

static TARGET void spread_patch(float *points, int64_t stride, const tn_loose_float *const *pixels,
                                int64_t channels) {
    for (int64_t channel = 0; channel < channels; channel += LANES) {
        vector lines[6][6], in[6], out[6];
        UNROLLED for (int y = 0; y < 6; y++) {
            UNROLLED for (int x = 0; x < 6; x++) in[x] = load(pixels[6 * y + x] + channel);
            spread_line(lines[y], in);
        }
        UNROLLED for (int x = 0; x < 6; x++) {
            UNROLLED for (int y = 0; y < 6; y++) in[y] = lines[y][x];
            spread_line(out, in);
            UNROLLED for (int y = 0; y < 6; y++) {
                store(points + (6 * y + x) * stride + channel, out[y]);
            }
        }
    }
}

static TARGET void collect_patch(float *pixels, int64_t line_stride, const float *points,
                                 int64_t stride, const float *bias, int64_t columns) {
    for (int64_t column = 0; column < columns; column += LANES) {
        vector lines[6][4], in[6], out[4];
        UNROLLED for (int y = 0; y < 6; y++) {
            UNROLLED for (int x = 0; x < 6; x++) in[x] =
                load(points + (6 * y + x) * stride + column);
            collect_line(lines[y], in);
        }
        UNROLLED for (int64_t x = 0; x < 4; x++) {
            UNROLLED for (int y = 0; y < 6; y++) in[y] = lines[y][x];
            collect_line(out, in);
            UNROLLED for (int y = 0; y < 4; y++) {
                store(pixels + y * line_stride + x * TN_MAX_PANEL + column,
                      out[y] + load(bias + column));
            }
        }
    }
}

#define DEFINE_NAMED_ISA(isa)                                                                      \
    const tn_isa tn_isa_##isa = {                                                                  \
        .name = #isa,                                                                              \
        .flags = (const char *const[]){FLAGS},                                                     \
        .present = present,                                                                        \
        .converts_halves = CONVERTS_HALVES, \
    .lanes = LANES,                                                                            \
        .panel = PANEL,                                                                            \
        .tiles = &float_tiles,                                                                     \
        .slide = slide,                                                                            \
        .unpack = unpack,                                                          \
        .add_packed_rows = {PACKED_ROWS(LIST_PACKED_ROWS)},                                                          \
        .pack = pack,                                                                              \
        .add_dots = add_dots,                                                                      \
        .spread_patch = spread_patch,                                                              \
        .collect_patch = collect_patch,                                                            \
        .soften = soften,                                                                          \
    }
#define DEFINE_ISA(isa) DEFINE_NAMED_ISA(isa)
DEFINE_ISA(ISA);
