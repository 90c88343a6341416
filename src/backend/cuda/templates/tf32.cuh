// Float32 on tensor cores, which read only a number's first 11 bits: its head. Work in tf32 rounds
// each operand to that. Strict work adds two products more, for the rest:
//
//     a b = head(a) head(b) + rest(a) head(b) + nearest(a) rest(b), to about 2^-23.
//
// Tensor cores round their sums toward zero, which adds up. So strict work sums only a short run of
// the depth there, small products first, and adds the runs itself.
#pragma once

// Added to a finite number's bits, it makes its head the nearest.
constexpr unsigned TN_HALF_HEAD_UNIT = 0x1000;

// It means nothing unless x is finite.
TN_DEVICE unsigned tn_rest_of(unsigned x) {
    return __float_as_uint(__uint_as_float(x) - __uint_as_float(x & 0xffffe000u)) +
           TN_HALF_HEAD_UNIT;
}

// A left operand, for the two small products.
struct tn_left_terms {
    unsigned rest[4], nearest[4];
};

// An infinity or a NaN stays out of them, where it would meet zeros.
TN_DEVICE tn_left_terms tn_terms_of(const unsigned (&a)[4]) {
    tn_left_terms terms;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        unsigned x = fabsf(__uint_as_float(a[i])) < 0x1.ffep127f ? a[i] : 0;
        terms.rest[i] = tn_rest_of(x);
        terms.nearest[i] = x + TN_HALF_HEAD_UNIT;
    }
    return terms;
}

// All three products of one mma.
TN_DEVICE void tn_mma_strictly(float (&sums)[4], const unsigned (&a)[4], const tn_left_terms &terms,
                               unsigned b0, unsigned b1) {
    tn_mma_tf32(sums, terms.rest, b0, b1);
    tn_mma_tf32(sums, terms.nearest, tn_rest_of(b0), tn_rest_of(b1));
    tn_mma_tf32(sums, a, b0, b1);
}

template <int count> TN_DEVICE void tn_round_to_heads(unsigned (&words)[count]) {
#pragma unroll
    for (int i = 0; i < count; i++) words[i] = tn_nearest_tf32(words[i]);
}
