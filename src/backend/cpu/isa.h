// The instruction sets that the float32 kernels are compiled for, and the innermost loops of each.
#pragma once

#include "base/error.h"
#include "ir/packing.h"

// A float at any address: weights lie wherever a mapped file has them.
typedef float tn_loose_float __attribute__((aligned(1)));

enum { TN_TILE_ROWS = 6, TN_TILE_VECTORS = 4, TN_MAX_PANEL = 64, TN_SOFTMAX_ROWS = 24 };

// Interpolation points that are exact in binary, and lose less to rounding than the usual 1 and 2.
#define TN_WINOGRAD_NEAR 0.625F
#define TN_WINOGRAD_FAR 1.5F

// c = start + a x b, for a few rows and a few vectors of columns. Strides count floats. Each sum
// runs in the order of its terms, so a result does not depend on how the work was divided.
typedef struct tn_tile {
    // A row of `a` comes in `segments` runs of `depth` floats, at a[segment * a_stride + row].
    const tn_loose_float *const *a;
    int64_t a_stride, segments, depth;
    const tn_loose_float *zeros; // a segment whose rows all lie here is passed over; or NULL
    const tn_loose_float *b;
    int64_t b_stride, panel_stride; // the second for a wide tile
    const tn_loose_float *start;
    int64_t start_stride;
    tn_loose_float *c;
    int64_t c_stride;
    // Memory wanted soon. Every term prefetches this address and advances it by the step.
    uintptr_t ahead, ahead_step;
} tn_tile;

// Few rows wait on memory, which comes faster from several panels at once.
enum { TN_WIDE_ROWS = 3 };
#define TN_WIDE_PANELS(rows) ((rows) == 1 ? 4 : 2)

typedef struct tn_tiles {
    void (*narrow[TN_TILE_ROWS][TN_TILE_VECTORS])(tn_tile *tile); // by rows - 1 and vectors - 1
    void (*wide[TN_WIDE_ROWS])(tn_tile *tile);                    // by rows - 1
} tn_tiles;

// One panel of packed weights, as a MATMUL node has them.
typedef struct tn_packed_panel {
    const tn_loose_float *words;
    const tn_packing *packing;
} tn_packed_panel;

// sums[rows][panel] += x b, for so few rows that b is not worth unpacking into memory.
enum { TN_PACKED_ROWS = 4 };
typedef struct tn_packed_rows {
    const tn_loose_float *x; // each has been divided by its tn_place_value
    const float *group_sums; // [rows][groups]: of x before that, if the codes have zero points
    float *sums;
    int64_t groups, x_stride, sums_stride;
} tn_packed_rows;

// Codes that have a zero point are left where they lie in their half of a word, and so are this
// many times too large.
static inline unsigned tn_place_value(tn_packed_kind kind, int depth) {
    return tn_zero_mask(kind) ? 1U << tn_code_shift(kind, depth % tn_codes_in_word(kind)) % 16 : 1;
}

// So many pixels' sums and a row of 7 taps fit in 16 registers.
enum { TN_SLIDE_PIXELS = 7 };

// A depthwise convolution's sums for a run of pixels along a line. It works on whole vectors of
// channels and whole groups of TN_SLIDE_PIXELS.
typedef struct tn_window_run {
    const char *const *columns;           // [rows][span]: the input's pixels under the run
    const tn_loose_float *weights;        // packed
    int64_t rows, taps, stride, dilation; // of the window; all but the first along the line
    int64_t span, pixels, channels;
    bool has_codes; // the input is uint8, which only x86 takes
    const float *bias;
    float *sums;
    int64_t sums_stride;
} tn_window_run;

// One step of a running softmax. For each row, it raises the maximum to cover `count` more scores,
// replaces each with exp(score - maximum), rescales the sum and the weighted row to the new
// maximum, and adds to the sum. Strides are whole vectors. exp is within 2 ulp, and is zero below
// 2^-125.
typedef struct tn_softmax_step {
    int64_t rows, count; // at most TN_SOFTMAX_ROWS rows
    float *scores, *weighted;
    int64_t stride, weighted_stride;
    float *maxima, *sums;
} tn_softmax_step;

typedef struct tn_isa {
    const char *name;
    const char *const *flags; // have a C compiler use this set; ends with NULL
    bool (*present)(void);
    bool converts_halves; // with those flags, it has instructions for float16
    int lanes;            // floats in a vector
    int panel;            // columns in a panel of a packed matrix

    const tn_tiles *tiles;

    // Turns `depth` rows of weights from `first`, both multiples of 8, into packed[depth][panel].
    void (*unpack)(float *packed, const tn_packed_panel *b, int64_t first, int64_t depth);
    // By rows - 1.
    void (*add_packed_rows[TN_PACKED_ROWS])(const tn_packed_rows *rows, const tn_packed_panel *b);

    void (*slide)(const tn_window_run *run);

    // Copies `depth` rows of at most `panel` columns to packed[depth][panel], with zeros up to a
    // whole vector.
    void (*pack)(float *packed, const tn_loose_float *source, int64_t row_stride,
                 int64_t column_stride, int64_t depth, int64_t columns);

    // sums[i] += the dot product of `x` with the `depth` floats at rows + i * stride.
    void (*add_dots)(float *sums, const tn_loose_float *x, const tn_loose_float *rows,
                     int64_t stride, int64_t count, int64_t depth);

    void (*soften)(const tn_softmax_step *step);

    // Winograd's transforms, for whole vectors of channels: from 6 x 6 pixels to 36 points,
    // `stride` apart; and from those to 4 x 4 pixels, TN_MAX_PANEL apart within a line.
    void (*spread_patch)(float *points, int64_t stride, const tn_loose_float *const *pixels,
                         int64_t channels);
    void (*collect_patch)(float *pixels, int64_t line_stride, const float *points, int64_t stride,
                          const float *bias, int64_t columns);
} tn_isa;

// Every set in this build, best first, whether or not the processor has it. Ends with NULL.
extern const tn_isa *const tn_isas[];

// The best set present, or the one that TENON_CPU_ISA names. Raises if that one is not present.
const tn_isa *tn_choose_isa(void);

// A group of a row's activations in fixed point is a record of words: its 16-bit integers, their
// sum, and the bits of their float32 step. That is NaN if one of them was not finite.
static inline int64_t tn_fixed_record(const tn_packing *packing) {
    return packing->group / 2 + 2;
}

// Not a power of two, which would crowd a few cache sets.
enum { TN_SUMS_STRIDE = 256 + 16 };

// A panel of sums[rows][TN_SUMS_STRIDE] += some groups of activations x their weights.
typedef struct tn_fixed_tile {
    const uint32_t *records; // [groups][rows]
    int64_t groups, group_stride;
    tn_packed_panel b;
    float *sums;
    uintptr_t ahead, ahead_step; // as a tn_tile's, if b is unpacked
} tn_fixed_tile;

// The loops for packed integer weights and activations in fixed point.
typedef struct tn_fixed_point {
    void (*round_row)(uint32_t *records, int64_t group_stride, const tn_loose_float *x,
                      int64_t groups, int group);
    // Gives a panel's first groups codes of 16 bits, less their zero points.
    void (*unpack)(float *words, const tn_packed_panel *b, int64_t groups);
    void (*multiply[3][TN_TILE_ROWS])(tn_fixed_tile *tile); // by a code's bits / 8, and rows - 1
} tn_fixed_point;

// Products of 8-bit integers with exact 32-bit sums. Four codes along the depth stand for one float
// of a tile, so all that moves floats about serves these too.
typedef struct tn_code_set {
    const char *name, *isa;
    bool (*present)(void); // given that `isa` is
    tn_type left;          // a's type; b's is int8
    const tn_tiles *tiles;
    // NULL, or faster tiles that are exact for the weights which `suits_quick` accepts.
    const tn_tiles *quick;
    bool (*suits_quick)(const tn_loose_float *b, int64_t depth, int64_t stride, int64_t vectors);
    const tn_fixed_point *fixed_point; // NULL if that is no faster than floats
} tn_code_set;

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define TN_HAS_AVX_VNNI
#elif defined(__aarch64__) && defined(__linux__)
#define TN_HAS_NEON_DOT
#endif

// As tn_isas.
extern const tn_code_set *const tn_code_sets[];

// NULL if the processor has nothing better than floats for such products.
const tn_code_set *tn_choose_code_set(const tn_isa *isa);

enum { TN_MATRIX_SIDE = 16 };

// c = start + a x b, for codes as a tn_code_set has them, in whole squares of TN_MATRIX_SIDE.
typedef struct tn_matrix_patch {
    const int32_t *a, *start;
    const tn_loose_float *b; // what precedes it is read too, if the depth is less than a side
    int32_t *c;
    int64_t depth, a_stride, b_stride, start_stride, c_stride;
    uintptr_t ahead;     // memory wanted soon
    int64_t ahead_lines; // of which each step along the depth prefetches this much
} tn_matrix_patch;

// Hardware that multiplies such squares of uint8 by int8.
typedef struct tn_matrix_unit {
    void (*begin)(void), (*end)(void); // around a thread's calls of `multiply`
    // Copies a tile's rows of a, for a patch. It may read a side's words before `to`.
    void (*gather)(int32_t *to, int64_t stride, const tn_tile *tile, int64_t rows);
    void (*multiply)(tn_matrix_patch *patch, int64_t rows, int64_t columns); // up to two sides each
} tn_matrix_unit;

// NULL if the processor has none, or the system does not allow it.
const tn_matrix_unit *tn_open_amx(void);
// That, if it goes with `isa` and TENON_CPU_AMX is not 0.
const tn_matrix_unit *tn_choose_matrix_unit(const tn_isa *isa);

static inline int64_t tn_least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t tn_pieces(int64_t total, int64_t piece) {
    return (total + piece - 1) / piece;
}

// The vectors that hold `columns`, without a division.
static inline int64_t tn_vectors(const tn_isa *isa, int64_t columns) {
    return (columns + isa->lanes - 1) >> __builtin_ctz((unsigned)isa->lanes);
}

static inline int64_t tn_whole_pieces(int64_t total, int64_t piece) {
    return tn_pieces(total, piece) * piece;
}

// The size of equal pieces of `total`, at most `limit`, which is a multiple of `multiple` as they
// are.
static inline int64_t tn_even_piece(int64_t total, int64_t limit, int64_t multiple) {
    return total ? tn_whole_pieces(tn_pieces(total, tn_pieces(total, limit)), multiple) : multiple;
}
