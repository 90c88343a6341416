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

// A quantiser's code less its zero point, plus 1.5 * 2^23, which rounds it into the low bits. NaN
// gives code 0. The comparisons have the forms of x86's own maximum and minimum.
TN_INLINE float tn_raised_within(float steps, float low, float high) {
    steps = steps > low ? steps : low;
    return (steps < high ? steps : high) + 0x1.8p23f;
}

TN_INLINE float tn_raised_uint8(float steps, float zero) {
    return tn_raised_within(steps, -zero, 255 - zero);
}

TN_INLINE float tn_raised_int8(float steps, float zero) {
    return tn_raised_within(steps == steps ? steps : -zero, -128 - zero, 127 - zero);
}

TN_INLINE int tn_lower_to_int(float raised, float zero) {
    return (int)tn_float_to_float32(raised) + ((int)zero - 0x4b400000);
}

TN_INLINE float tn_lower_to_float(float raised, float zero) {
    return raised + (zero - 0x1.8p23f);
}

#ifdef __AVX512F__
// Replaces each code by its entry in a table of 256 bytes, which four vectors of words hold. It
// takes whole vectors of codes, whatever they hold past the count.
TN_INLINE void tn_look_up_bytes(int *codes, const void *table, int least_code, int is_signed,
                                int count) {
    typedef int words __attribute__((vector_size(64), aligned(1)));
    typedef unsigned bits __attribute__((vector_size(64)));
    const words *quarters = table;
    for (int i = 0; i < count; i += 16) {
        words *own = (words *)(codes + i);
        bits place = (bits)(*own - least_code), low = place >> 2, high = low;
        __asm__("vpermi2d %2, %1, %0" : "+v"(low) : "v"(quarters[0]), "v"(quarters[1]));
        __asm__("vpermi2d %2, %1, %0" : "+v"(high) : "v"(quarters[2]), "v"(quarters[3]));
        bits is_high = (bits)((words)(place << 24) >> 31);
        bits top = ((low & ~is_high) | (high & is_high)) << (~place << 3 & 24);
        *own = is_signed ? (words)top >> 24 : (words)(top >> 24);
    }
}
#endif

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

// tn_widen_float16 and tn_narrow_float16 give scalar.h's bits by the processor's conversions. Those
// keep a NaN's payload, which is therefore cleared first. Intrinsics' headers are slow to compile.
#if defined(__GNUC__) && (defined(__F16C__) || defined(__aarch64__))
#define TN_LANES_OF(type, lanes) type __attribute__((vector_size(lanes * sizeof(type))))
#ifdef __aarch64__
#define TN_HALF_WIDTHS(X) X(4, 4)
#define TN_LEAST_HALVES 4
#define TN_TO_FLOATS(to, from) __asm__("fcvtl %0.4s, %1.4h" : "=w"(to) : "w"(from))
#define TN_TO_HALVES(to, from) __asm__("fcvtn %0.4h, %1.4s" : "=w"(to) : "w"(from))
#else
#define TN_LEAST_HALVES 8
// X(lanes, the float16s in the register that holds them)
#ifdef __AVX512F__
#define TN_HALF_WIDTHS(X) X(16, 16) X(8, 8) X(4, 8)
#else
#define TN_HALF_WIDTHS(X) X(8, 8) X(4, 8)
#endif
#define TN_TO_FLOATS(to, from) __asm__("vcvtph2ps %1, %0" : "=v"(to) : "v"(from))
#define TN_TO_HALVES(to, from) __asm__("vcvtps2ph $0, %1, %0" : "=v"(to) : "v"(from))
#endif

#define TN_WIDEN_HALVES(lanes, held)                                                               \
    for (; count - i >= lanes; i += lanes) {                                                       \
        TN_LANES_OF(unsigned short, held) halves = {0};                                            \
        TN_LANES_OF(float, lanes) reals;                                                           \
        __builtin_memcpy(&halves, source + i, lanes * 2);                                          \
        TN_TO_FLOATS(reals, halves);                                                               \
        __builtin_memcpy(target + i, &reals, sizeof reals);                                        \
    }
TN_INLINE void tn_widen_float16(float *target, const tn_stored_uint16 *source, int count) {
    int i = 0;
    TN_HALF_WIDTHS(TN_WIDEN_HALVES)
    for (; i < count; i++) {
        TN_LANES_OF(unsigned short, TN_LEAST_HALVES) halves = {source[i]};
        TN_LANES_OF(float, 4) reals;
        TN_TO_FLOATS(reals, halves);
        target[i] = reals[0];
    }
}

#define TN_ROUND_LANES(halves, reals)                                                              \
    __typeof__(reals != reals) kept = (__typeof__(kept))reals & ~((reals != reals) & 0x003fffff);  \
    kept |= (reals != reals) & 0x00400000;                                                         \
    TN_TO_HALVES(halves, kept)
#define TN_NARROW_HALVES(lanes, held)                                                              \
    for (; count - i >= lanes; i += lanes) {                                                       \
        TN_LANES_OF(unsigned short, held) halves;                                                  \
        TN_LANES_OF(float, lanes) reals;                                                           \
        __builtin_memcpy(&reals, source + i, sizeof reals);                                        \
        TN_ROUND_LANES(halves, reals);                                                             \
        __builtin_memcpy(target + i, &halves, lanes * 2);                                          \
    }
TN_INLINE void tn_narrow_float16(tn_stored_uint16 *target, const float *source, int count) {
    int i = 0;
    TN_HALF_WIDTHS(TN_NARROW_HALVES)
    for (; i < count; i++) {
        TN_LANES_OF(unsigned short, TN_LEAST_HALVES) halves;
        TN_LANES_OF(float, 4) reals = {source[i]};
        TN_ROUND_LANES(halves, reals);
        target[i] = halves[0];
    }
}
#else
TN_INLINE void tn_widen_float16(float *target, const tn_stored_uint16 *source, int count) {
    for (int i = 0; i < count; i++) target[i] = tn_float16_to_float(source[i]);
}

TN_INLINE void tn_narrow_float16(tn_stored_uint16 *target, const float *source, int count) {
    for (int i = 0; i < count; i++) target[i] = tn_float_to_float16(source[i]);
}
#endif
