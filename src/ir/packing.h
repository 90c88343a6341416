// The form of quantised weights that a matmul unpacks itself.
//
// They are uint32 [ceil(N / panel), K / group, words + 1, panel]. A group's `words` hold a column's
// codes, as tn_code_shift has it, and word w of column j lies at (j + stagger * w) % panel. Its
// last word lies at j, and is their scale: a float32 whose low bits may be their zero point
// instead.
#pragma once

#include <stdbool.h>

// X(kind, bits of a code, bits of a zero point, what `tenon inspect` says)
#define TN_PACKED_KINDS(X)                                                                         \
    X(NIBBLES, 4, 4, "4 bits")               /* less their zero point */                           \
    X(LEVELS, 4, 0, "4 bits from a table")   /* each picks one of the levels */                    \
    X(BYTES, 8, 0, "8 bits")                 /* less 128 */                                        \
    X(SHIFTED_BYTES, 8, 8, "8 bits")         /* less their zero point */                           \
    X(FLOAT_BYTES, 8, 0, "8 bits of floats") /* E4M3FN, and never NaN */

typedef enum tn_packed_kind {
#define X(kind, bits, zero_bits, name) TN_PACKED_##kind,
    TN_PACKED_KINDS(X)
#undef X
} tn_packed_kind;

// K is a multiple of the group and of TN_PACKED_DEPTH.
enum { TN_LEAST_GROUP = 16, TN_LARGEST_GROUP = 128, TN_PACKED_DEPTH = 32, TN_LEVEL_COUNT = 16 };

typedef struct tn_packing {
    tn_packed_kind kind;
    int group; // a power of two; 0 if the weights are not packed
    int stagger;
    const float *levels; // the largest is from 1 below 2 in size
    bool fixed_point;    // each group of activations is rounded to 16-bit integers
} tn_packing;

static inline int tn_code_bits(tn_packed_kind kind) {
#define X(kind, bits, zero_bits, name) bits,
    return (const int[]){TN_PACKED_KINDS(X)}[kind];
#undef X
}

static inline unsigned tn_zero_mask(tn_packed_kind kind) {
#define X(kind, bits, zero_bits, name) (1U << (zero_bits)) - 1,
    return (const unsigned[]){TN_PACKED_KINDS(X)}[kind];
#undef X
}

static inline int tn_codes_in_word(tn_packed_kind kind) {
    return 32 / tn_code_bits(kind);
}

static inline int tn_code_words(const tn_packing *packing) {
    return packing->group / tn_codes_in_word(packing->kind);
}

// Where a word's code for one of its depths starts. Neighbours are 16 bits apart.
static inline int tn_code_shift(tn_packed_kind kind, int depth) {
    return tn_code_bits(kind) * (depth / 2) + 16 * (depth % 2);
}
