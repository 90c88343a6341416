// What the CPU's printed kernels need besides scalar.h.

typedef struct tn_arguments {
    tn_slot slot[1 << 20]; // as many as the step has
} tn_arguments;

#if defined(__clang__)
#define TN_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define TN_UNROLLED
#else
#define TN_INDEPENDENT _Pragma("GCC ivdep")
#define TN_UNROLLED _Pragma("GCC unroll 16")
#endif

// GCC would fill and copy arrays of totals with string instructions, which are slow to start.
// Before version 12, this pragma drops the command line's options.
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("no-tree-loop-distribute-patterns")
#endif

// tn_fold_add, tn_fold_max and tn_fold_min combine 8 totals by halves. Left to itself, a compiler
// takes the last few apart, with a branch for each maximum.
#if __GNUC__ >= 12 || defined(__clang__)
typedef float tn_four __attribute__((vector_size(16), aligned(4)));
typedef int tn_four_masks __attribute__((vector_size(16)));
#define TN_PICK(mask, a, b)                                                                        \
    (tn_four)(((mask) & (tn_four_masks)(a)) | (~(mask) & (tn_four_masks)(b)))
#define TN_FOLD(name, scalar, vector)                                                              \
    TN_INLINE float tn_fold_##name(const float *totals) {                                          \
        tn_four a = *(const tn_four *)totals, b = *(const tn_four *)(totals + 4);                  \
        a = (vector), b = __builtin_shufflevector(a, a, 2, 3, 2, 3);                               \
        a = (vector), b = __builtin_shufflevector(a, a, 1, 1, 1, 1);                               \
        return (vector)[0];                                                                        \
    }
#else
#define TN_FOLD(name, scalar, vector)                                                              \
    TN_INLINE float tn_fold_##name(float *totals) {                                                \
        for (int half = 4; half; half /= 2) {                                                      \
            for (int lane = 0; lane < half; lane++) {                                              \
                const float a = totals[lane], b = totals[lane + half];                             \
                totals[lane] = (scalar);                                                           \
            }                                                                                      \
        }                                                                                          \
        return totals[0];                                                                          \
    }
#endif
TN_FOLD(add, a + b, a + b)
TN_FOLD(max, tn_max(a, b), TN_PICK((a > b) | (a != a), a, b))
TN_FOLD(min, tn_min(a, b), TN_PICK((a < b) | (a != a), a, b))

// tn_widen_int8, tn_widen_uint8 and tn_narrow_words convert between bytes and words, a vector of
// words at a time. Before version 14, GCC keeps a conversion in vectors only by way of 16 bits.
#if __GNUC__ >= 12 || defined(__clang__)
#define TN_VECTOR_OF(type, lanes) type __attribute__((vector_size(lanes * sizeof(type))))
#define TN_CONVERT_VECTORS(from, to, lanes)                                                        \
    for (; count - i >= lanes; i += lanes) {                                                       \
        TN_VECTOR_OF(from, lanes) given;                                                           \
        __builtin_memcpy(&given, source + i, sizeof given);                                        \
        TN_VECTOR_OF(short, lanes) half = __builtin_convertvector(given, __typeof__(half));        \
        TN_VECTOR_OF(to, lanes) made = __builtin_convertvector(half, __typeof__(made));            \
        __builtin_memcpy(target + i, &made, sizeof made);                                          \
    }
#else
#define TN_CONVERT_VECTORS(from, to, lanes)
#endif
#ifdef __AVX512BW__
#define TN_CONVERT_WIDE_VECTORS(from, to) TN_CONVERT_VECTORS(from, to, 16)
#else
#define TN_CONVERT_WIDE_VECTORS(from, to)
#endif
#define TN_CONVERT(name, from, to)                                                                 \
    TN_INLINE void name(void *results, const void *operands, int count) {                          \
        to *target = results;                                                                      \
        const from *source = operands;                                                             \
        int i = 0;                                                                                 \
        TN_CONVERT_WIDE_VECTORS(from, to)                                                          \
        TN_CONVERT_VECTORS(from, to, 8)                                                            \
        for (; i < count; i++) target[i] = (to)source[i];                                          \
    }
TN_CONVERT(tn_widen_int8, signed char, int)
TN_CONVERT(tn_widen_uint8, unsigned char, int)
TN_CONVERT(tn_narrow_words, int, unsigned char)
