// What printed expressions call: conversions, integer arithmetic without traps, and float32
// functions. It compiles as C for the CPU and as CUDA C++ with no headers. On the CPU, all that a
// hot loop needs is free of branches and calls, so that the loop vectorises.

#ifdef __cplusplus
#define TN_INLINE TN_DEVICE
typedef bool tn_bool;
#define TN_STORED(type, name) typedef type tn_stored_##name;

// Elements that are loaded or stored at once.
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) tn_vector {
    T at[N];
};
#else
#include <math.h>
#include <stdint.h>
#define TN_INLINE static inline __attribute__((always_inline))
typedef int tn_bool;
// Weights lie in a mapped file, at any address.
#define TN_STORED(type, name) typedef type tn_stored_##name __attribute__((aligned(1)));
#endif

typedef union tn_slot {
    void *pointer;
    long long integer;
    double real;
} tn_slot;

// Complex numbers and strings, which are only moved.
typedef struct tn_bits128 {
    unsigned long long low, high;
} tn_bits128;

TN_STORED(signed char, int8)
TN_STORED(unsigned char, uint8)
TN_STORED(short, int16)
TN_STORED(unsigned short, uint16)
TN_STORED(int, int32)
TN_STORED(unsigned, uint32)
TN_STORED(long long, int64)
TN_STORED(unsigned long long, uint64)
TN_STORED(float, float32)
TN_STORED(double, float64)
TN_STORED(tn_bits128, bits128)

TN_INLINE tn_bits128 tn_make_bits128(unsigned long long low, unsigned long long high) {
    tn_bits128 bits = {low, high};
    return bits;
}

// ---- Bit patterns ----

#define TN_REINTERPRET(name, from, to)                                                             \
    TN_INLINE to name(from x) {                                                                    \
        union {                                                                                    \
            from given;                                                                            \
            to taken;                                                                              \
        } both;                                                                                    \
        both.given = x;                                                                            \
        return both.taken;                                                                         \
    }
TN_REINTERPRET(tn_float_to_float32, float, unsigned)
TN_REINTERPRET(tn_float32_to_float, unsigned, float)
TN_REINTERPRET(tn_float_to_float64, double, unsigned long long)
TN_REINTERPRET(tn_float64_to_float, unsigned long long, double)

#define TN_NAN tn_float32_to_float(0x7fc00000u)
#define TN_INFINITY tn_float32_to_float(0x7f800000u)

#ifdef __CUDA_ARCH__
#define TN_PTX(name, result, result_kind, argument, argument_kind, instruction)                    \
    TN_INLINE result name(argument x) {                                                            \
        result y;                                                                                  \
        asm(instruction " %0, %1;" : "=" result_kind(y) : argument_kind(x));                       \
        return y;                                                                                  \
    }
TN_PTX(tn_float16_to_float, float, "f", unsigned short, "h", "cvt.f32.f16")
TN_PTX(tn_float_to_float16, unsigned short, "h", float, "f", "cvt.rn.f16.f32")
TN_PTX(tn_float_to_bfloat16, unsigned short, "h", float, "f", "cvt.rn.bf16.f32")
#else
TN_INLINE float tn_float16_to_float(unsigned short bits) {
    unsigned sign = (unsigned)(bits & 0x8000) << 16, shifted = (unsigned)(bits & 0x7fff) << 13;
    unsigned normal = shifted + (shifted >= 0x0f800000u ? 0x70000000u : 0x38000000u);
    normal |= shifted > 0x0f800000u ? 0x00400000u : 0; // a NaN becomes quiet, as in hardware
    unsigned subnormal = tn_float_to_float32((float)(bits & 0x3ff) * 0x1p-24f);
    return tn_float32_to_float(sign | (shifted < 0x00800000u ? subnormal : normal));
}

TN_INLINE unsigned short tn_float_to_float16(float x) {
    unsigned bits = tn_float_to_float32(x), size = bits & 0x7fffffffu;
    // Adding one half lines a subnormal's last place up with the float's, and the hardware rounds.
    unsigned subnormal = tn_float_to_float32(tn_float32_to_float(size) + 0.5f) - 0x3f000000u;
    unsigned normal = (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13;
    unsigned code = size < 0x38800000u ? subnormal : normal;
    code = size > 0x7f800000u ? 0x7e00u : size >= 0x477ff000u ? 0x7c00u : code;
    return (unsigned short)(code | (bits >> 16 & 0x8000u));
}

TN_INLINE unsigned short tn_float_to_bfloat16(float x) {
    unsigned bits = tn_float_to_float32(x);
    return (unsigned short)((x != x ? bits | 0x00400000u : bits + 0x7fffu + (bits >> 16 & 1)) >>
                            16);
}
#endif

TN_INLINE float tn_bfloat16_to_float(unsigned short bits) {
#ifdef __CUDA_ARCH__
    float x;
    asm("mov.b32 %0, {0, %1};" : "=f"(x) : "h"(bits));
    return x;
#else
    return tn_float32_to_float((unsigned)bits << 16);
#endif
}

// NVRTC 12.9 to 13.5 join two numbers' roundings to 16 bits into one instruction, which no longer
// waits for the wgmma that makes them. An addition that changes nothing does wait.
TN_INLINE float tn_awaited(float x) {
#if defined(__CUDA_ARCH__) && TN_ARCH == 90
    asm("add.rn.f32 %0, %0, 0f80000000;" : "+f"(x));
#endif
    return x;
}

// The floats of 8 bits and fewer. `largest` is the code of the greatest finite value; `overflow`
// and `nan` are the codes that those become, before the sign. A `nan` of just the sign bit means
// that there is no negative zero.
#define TN_SMALL_FLOAT(name, width, mantissa, bias, largest, overflow, nan)                        \
    TN_INLINE float tn_##name##_to_float(unsigned bits) {                                          \
        const unsigned sign_bit = 1u << ((width)-1), code = bits & (sign_bit - 1);                 \
        float normal = tn_float32_to_float((code << (23 - (mantissa))) + ((127u - (bias)) << 23)); \
        float unit = tn_float32_to_float((128u - (bias) - (mantissa)) << 23);                      \
        float size = code >> (mantissa) ? normal : (float)code * unit;                             \
        if (code > (largest)) size = code == (overflow) && code != (nan) ? TN_INFINITY : TN_NAN;   \
        if ((nan) == sign_bit && bits == sign_bit) size = TN_NAN;                                  \
        return bits & sign_bit ? -size : size;                                                     \
    }                                                                                              \
    TN_INLINE unsigned char tn_float_to_##name(float x) {                                          \
        const unsigned sign_bit = 1u << ((width)-1), dropped = 23 - (mantissa);                    \
        unsigned bits = tn_float_to_float32(x), size = bits & 0x7fffffffu;                         \
        unsigned anchor = (151u - (bias) - (mantissa)) << 23;                                      \
        unsigned subnormal =                                                                       \
            tn_float_to_float32(tn_float32_to_float(size) + tn_float32_to_float(anchor)) - anchor; \
        unsigned normal = (size - ((127u - (bias)) << 23) + (1u << (dropped - 1)) - 1 +            \
                           (size >> dropped & 1)) >>                                               \
                          dropped;                                                                 \
        unsigned code = size < (128u - (bias)) << 23 ? subnormal : normal;                         \
        code = size > 0x7f800000u ? (nan) : code > (largest) ? (overflow) : code;                  \
        unsigned sign = bits >> 31 && (code || (nan) != sign_bit) ? sign_bit : 0;                  \
        return (unsigned char)(code | sign);                                                       \
    }
#if defined(__CUDA_ARCH__) && TN_ARCH >= 89
TN_INLINE float tn_float8_e4m3fn_to_float(unsigned bits) {
    unsigned pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bits));
    return tn_float16_to_float((unsigned short)pair);
}

// This one saturates.
TN_INLINE unsigned char tn_nearest_float8_e4m3fn(float x) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return (unsigned char)pair;
}

// The same for two, as a pair of float16s.
#define TN_ROUNDS_PAIRS
TN_INLINE unsigned tn_nearest_float8_pair(float low, float high) {
    unsigned short codes;
    unsigned pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
}

// The two codes in the low half, as a pair of float16s.
TN_INLINE unsigned tn_widen_float8_pair(unsigned codes) {
    unsigned pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)codes));
    return pair;
}

// 464 is halfway from the greatest value to the next step.
TN_INLINE unsigned char tn_float_to_float8_e4m3fn(float x) {
    return tn_nearest_float8_e4m3fn(x) | (fabsf(x) > 464 ? 0x7f : 0);
}
#else
TN_SMALL_FLOAT(float8_e4m3fn, 8, 3, 7, 0x7eu, 0x7fu, 0x7fu)
#define tn_nearest_float8_e4m3fn(x) tn_float_to_float8_e4m3fn(tn_max(tn_min(x, 448), -448))
#endif
TN_SMALL_FLOAT(float8_e4m3fnuz, 8, 3, 8, 0x7fu, 0x80u, 0x80u)
TN_SMALL_FLOAT(float8_e5m2, 8, 2, 15, 0x7bu, 0x7cu, 0x7eu)
TN_SMALL_FLOAT(float8_e5m2fnuz, 8, 2, 16, 0x7fu, 0x80u, 0x80u)
TN_SMALL_FLOAT(float4_e2m1fn, 4, 1, 1, 0x7u, 0x7u, 0x0u)
TN_SMALL_FLOAT(float6_e2m3fn, 6, 3, 1, 0x1fu, 0x1fu, 0x0u)
TN_SMALL_FLOAT(float6_e3m2fn, 6, 2, 3, 0x1fu, 0x1fu, 0x0u)

TN_INLINE float tn_float8_e8m0fnu_to_float(unsigned bits) {
    return bits == 0xff ? TN_NAN : tn_float32_to_float(bits ? bits << 23 : 0x00400000u);
}

TN_INLINE unsigned char tn_float_to_float8_e8m0fnu(float x) {
    unsigned bits = tn_float_to_float32(x);
    unsigned code = bits < 0x00800000u ? bits >= 0x00600000u : (bits + 0x00400000u) >> 23;
    return (unsigned char)(x > 0 ? code : 0xff);
}

// ---- Integers ----

// These two stay in their operands' type. The divisor is positive.
#define tn_quotient(a, b) ((a) / (b) - ((a) % (b) < 0))
#define tn_remainder(a, b) ((a) % (b) + ((a) % (b) < 0 ? (b) : 0))

// GCC 12 vectorises table[a < b] with the comparison's mask, -1, as the offset. This hides from it
// where an offset comes from.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__cplusplus)
__attribute__((const, noipa)) static int tn_hidden_zero(void) {
    return 0;
}
#define tn_opaque(offset) ((offset) ^ tn_hidden_zero())
#else
#define tn_opaque(offset) (offset)
#endif

TN_INLINE long long tn_truncate(double x) {
    if (x != x) return 0;
    return x >= 0x1p63    ? 0x7fffffffffffffffll
           : x <= -0x1p63 ? -0x7fffffffffffffffll - 1
                          : (long long)x;
}

TN_INLINE unsigned long long tn_truncate_unsigned(double x) {
    return x >= 0x1p64   ? ~0ull
           : x >= 0x1p63 ? (unsigned long long)x
                         : (unsigned long long)tn_truncate(x);
}

TN_INLINE unsigned long long tn_power_unsigned(unsigned long long base,
                                               unsigned long long exponent) {
    unsigned long long result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

TN_INLINE long long tn_power_signed(long long base, long long exponent) {
    if (exponent < 0) return base == -1 ? (exponent & 1 ? -1 : 1) : base == 1;
    return (long long)tn_power_unsigned((unsigned long long)base, (unsigned long long)exponent);
}

// An index from data. One out of range is written to the tn_fault, and reads as 0.
TN_INLINE long long tn_checked(void *fault, long long origin, long long index, long long extent) {
#ifdef __CUDA_ARCH__
    // With no branch, the loads of an unrolled loop can all be under way at once.
    const long long place = index < 0 ? index + extent : index;
    const bool bad = place < 0 || place >= extent;
    asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p st.global.v2.b64 [%0], {%1, %2};"
                 "@p st.global.b64 [%0 + 16], %3;}" ::"l"(fault),
                 "l"(origin), "l"(index), "l"(extent), "r"((int)bad));
    return bad ? 0 : place;
#else
    if (index >= -extent && index < extent) return index < 0 ? index + extent : index;
    volatile long long *record = (volatile long long *)fault;
    record[1] = index;
    record[2] = extent;
    record[0] = origin;
    return 0;
#endif
}

// ---- Float32 functions ----

#ifdef __CUDA_ARCH__
TN_PTX(tn_rough_exp2, float, "f", float, "f", "ex2.approx.ftz.f32")
TN_PTX(tn_rough_reciprocal, float, "f", float, "f", "rcp.approx.ftz.f32")
TN_PTX(tn_rough_sqrt, float, "f", float, "f", "sqrt.approx.f32")

TN_INLINE float tn_min(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

TN_INLINE float tn_max(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// These saturate, and give 0 for NaN. From sm_86 on, each is one instruction at the full rate.
TN_INLINE unsigned tn_nearest_uint8(float x) {
    unsigned byte;
    asm("cvt.rni.sat.u8.f32 %0, %1;" : "=r"(byte) : "f"(x));
    __builtin_assume(byte < 256);
    return byte;
}

TN_INLINE int tn_nearest_int8(float x) {
    int byte;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
        : "=r"(byte)
        : "r"(__float2int_rn(x)), "r"(__float2int_rn(x)));
    return (signed char)byte;
}

// rint(x) + shift, as far as a byte can tell.
TN_INLINE float tn_shifted_whole(float x, float shift) {
    return __fadd_rn(x, 0x1.8p23f) + (shift - 0x1.8p23f);
}

// Each nibble of `places` picks one of the eight bytes of x and y.
TN_INLINE unsigned tn_pick_bytes(unsigned x, unsigned y, unsigned places) {
    return __byte_perm(x, y, places);
}

#define tn_max_signed_pairs __vmaxs2
#define tn_max_unsigned_pairs __vmaxu2
#define tn_exact_multiply __fmul_rn
#define tn_exp expf
#define tn_erf erff
#define tn_tanh tanhf
#define tn_expm1 expm1f
#define tn_log logf
#define tn_log1p log1pf
#define tn_sin sinf
#define tn_cos cosf
#define tn_atan atanf

// For any divisor. The rough one needs the reciprocal to be neither subnormal nor infinite.
TN_INLINE float tn_full_range_divide(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

TN_INLINE float tn_rough_divide(float a, float b) {
    return a * tn_rough_reciprocal(b);
}

TN_INLINE float tn_rough_exp(float x) {
    return tn_rough_exp2(x * 1.44269504f);
}

// x less its whole turns. The hardware's sine is good only within one.
TN_INLINE float tn_within_turn(float x) {
    float turns = __fadd_rn(fmaf(x, 0.159154937f, 0x1.8p23f), -0x1.8p23f);
    return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x));
}

// The hardware's error is absolute, which a small sine could not bear.
TN_INLINE float tn_rough_sin(float x) {
    return fabsf(x) < 0x1p-7f ? x : __sinf(tn_within_turn(x));
}

TN_INLINE float tn_rough_cos(float x) {
    return __cosf(tn_within_turn(x));
}

TN_INLINE float tn_rough_tanh(float x) {
    return fmaf(tn_rough_reciprocal(tn_rough_exp2(x * 2.88539008f) + 1), -2, 1);
}

// 1 - 2^(x p(x)), within 7e-7. The exponent only falls as x grows, so nothing needs clamping.
TN_INLINE float tn_rough_erf(float x) {
    float size = fabsf(x);
    float p = fmaf(-0.00294400871f, size, 0.0295895453f);
    p = fmaf(fmaf(fmaf(p, size, -0.148665088f), size, -0.918509584f), size, -1.62788898f);
    return copysignf(1 - tn_rough_exp2(p * size), x);
}

// x (1 + erf(x gain)) / 2, for a positive gain that the compiler knows. It is the same polynomial,
// with the gain in its coefficients and the half in its exponent.
TN_INLINE float tn_rough_gelu(float x, float gain) {
    float size = fabsf(x), square = gain * gain;
    float p = fmaf(-0.00294400871f * square * square * gain, size, 0.0295895453f * square * square);
    p = fmaf(fmaf(p, size, -0.148665088f * square * gain), size, -0.918509584f * square);
    float share = tn_rough_exp2(fmaf(fmaf(p, size, -1.62788898f * gain), size, -1));
    return x * (x > 0 ? 1 - share : share);
}
#else
TN_INLINE float tn_min(float a, float b) {
    if (__builtin_constant_p(b) && b == b) return a >= b ? b : a;
    return (a < b) | (a != a) ? a : b;
}

TN_INLINE float tn_max(float a, float b) {
    if (__builtin_constant_p(b) && b == b) return a <= b ? b : a;
    return (a > b) | (a != a) ? a : b;
}

TN_INLINE float tn_exact_multiply(float a, float b) {
    volatile float product = a * b;
    return product;
}

TN_INLINE float tn_fma(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

// The polynomials below are minimax fits, and each function is within 4 units in the last place.
TN_INLINE float tn_exp(float x) {
    x = x > 89 ? 89 : x;
    x = x < -104 ? -104 : x;
    float shifted = tn_fma(x, 1.44269504f, 0x1.8p23f + 254), whole = shifted - (0x1.8p23f + 254);
    float r = tn_fma(whole, 2.12194440e-4f, tn_fma(whole, -0.693359375f, x));
    float p = tn_fma(tn_fma(0.0013950498f, r, 0.00836889397f), r, 0.0416662057f);
    p = tn_fma(tn_fma(tn_fma(p, r, 0.166665188f), r, 0.5f), r * r, r) + 1;
    // In two factors, so that the result can be subnormal or infinite.
    unsigned exponent = tn_float_to_float32(shifted), half = exponent << 22 & 0x7f800000u;
    return p * tn_float32_to_float(half) * tn_float32_to_float((exponent << 23) - half);
}

// 1 - 2^(x p(x)), with the whole part of the power kept apart so that nothing cancels near 0.
TN_INLINE float tn_erf(float x) {
    float size = fabsf(x);
    size = 4 < size ? 4 : size;
    float p = tn_fma(tn_fma(1.25692022e-05f, size, -0.000163494115f), size, 0.000893504475f);
    p = tn_fma(tn_fma(tn_fma(p, size, -0.00237423461f), size, 0.000205349279f), size,
               0.0276435986f);
    p = tn_fma(tn_fma(tn_fma(p, size, -0.148279503f), size, -0.918447435f), size, -1.62790704f);
    float shifted = tn_fma(p, size, 0x1.8p23f + 127),
          r = tn_fma(p, size, 0x1.8p23f + 127 - shifted);
    float scale = tn_float32_to_float(tn_float_to_float32(shifted) << 23);
    float q = tn_fma(tn_fma(0.000153820729f, r, 0.0013387386f), r, 0.00961831119f);
    q = tn_fma(tn_fma(tn_fma(q, r, 0.0555036739f), r, 0.240226492f), r, 0.693147182f);
    return copysignf(tn_fma(q, r * scale, scale - 1), x);
}

// t / (t + 2), for t = exp(2x) - 1 by the same means.
TN_INLINE float tn_tanh(float x) {
    float twice = 2 * fabsf(x);
    twice = 20 < twice ? 20 : twice;
    float shifted = tn_fma(twice, 1.44269504f, 0x1.8p23f + 127);
    float r = tn_fma(shifted - (0x1.8p23f + 127), -0.693147182f, twice);
    float scale = tn_float32_to_float(tn_float_to_float32(shifted) << 23);
    float q = tn_fma(tn_fma(0.0013869839f, r, 0.00836625323f), r, 0.0416674428f);
    q = tn_fma(tn_fma(tn_fma(q, r, 0.166665465f), r, 0.49999997f), r * r, r);
    float t = tn_fma(q, scale, scale - 1);
    return copysignf(t / (t + 2), x);
}

TN_INLINE float tn_expm1(float x) {
    float p = tn_fma(tn_fma(0.000198497568f, x, 0.00139961764f), x, 0.00833357964f);
    p = tn_fma(tn_fma(tn_fma(p, x, 0.0416653603f), x, 0.166666642f), x, 0.50000006f);
    float near = x * tn_fma(p, x, 1), far = tn_exp(x) - 1;
    return fabsf(x) < 0.5f ? near : far;
}

// As a power of two times 1 + r, which lies between the square roots of a half and of two.
TN_INLINE float tn_log(float x) {
    int subnormal = x < 0x1p-126f;
    unsigned bits = tn_float_to_float32(x * (subnormal ? 0x1p23f : 1)) - 0x3f3504f3u;
    float power = (float)((int)bits >> 23) - (subnormal ? 23.0f : 0);
    float r = tn_float32_to_float((bits & 0x007fffffu) + 0x3f3504f3u) - 1;
    float p = tn_fma(tn_fma(-0.0762175918f, r, 0.129044101f), r, -0.132429838f);
    p = tn_fma(tn_fma(tn_fma(p, r, 0.141818285f), r, -0.166090831f), r, 0.200019732f);
    p = tn_fma(tn_fma(tn_fma(p, r, -0.250015825f), r, 0.333333254f), r, -0.499999881f);
    float usual = tn_fma(power, 0.693147181f, tn_fma(p, r * r, r));
    float other = x == 0 ? -TN_INFINITY : TN_NAN;
    usual = x > 0 ? usual : other;
    return x == TN_INFINITY ? x : usual;
}

// The second term puts back what the sum rounded away.
TN_INLINE float tn_log1p(float x) {
    float sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return copysignf(tn_log(sum) + (lost == lost ? lost : 0), x);
}

TN_INLINE double tn_past_whole(double x) {
    return x - rint(x);
}

// sin(x + 2 pi turns). The products with the first four pieces of 1 / (2 pi) are exact, so whole
// turns drop out of any float without a branch.
TN_INLINE float tn_turned_sin(double x, double turns) {
    turns += tn_past_whole(x * 0x1.45f306dp-3);
    turns += tn_past_whole(x * 0x1.9391054p-32);
    turns += tn_past_whole(x * 0x1.4fe13abp-61);
    turns += tn_past_whole(x * 0x1.d1f534dp-90);
    double halves = 2 * tn_past_whole(turns + x * 0x1.b81b6c52b3279p-119), whole = rint(halves);
    float r = (float)(halves - whole), square = r * r;
    float p = tn_fma(tn_fma(0.0775603876f, square, -0.598242104f), square, 2.55006981f);
    p = tn_fma(tn_fma(p, square, -5.16770983f), square, 3.14159274f) * r;
    p = fabsf(r) > 0.49992f ? copysignf(1, r) : p;
    return (float)whole == 0 ? p : -p;
}

TN_INLINE float tn_sin(float x) {
    float sine = tn_turned_sin(x, 0);
    return fabsf(x) < 0x1p-12f ? x : sine;
}

TN_INLINE float tn_cos(float x) {
    return tn_turned_sin(x, 0.25);
}

// Beyond 1, by the reciprocal's.
TN_INLINE float tn_atan(float x) {
    float size = fabsf(x), t = size > 1 ? 1 / size : size, square = t * t;
    float p = tn_fma(tn_fma(0.00292069186f, square, -0.0163679272f), square, 0.0432118587f);
    p = tn_fma(tn_fma(tn_fma(p, square, -0.0755221397f), square, 0.106660046f), square,
               -0.142110556f);
    p = tn_fma(tn_fma(tn_fma(p, square, 0.199937731f), square, -0.333331525f) * square, t, t);
    return copysignf(size > 1 ? 1.57079637f - p : p, x);
}

TN_INLINE unsigned tn_pick_bytes(unsigned x, unsigned y, unsigned places) {
    unsigned long long bytes = (unsigned long long)y << 32 | x;
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= (bytes >> (places >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return picked;
}

#define TN_MAX_PAIRS(name, type)                                                                   \
    TN_INLINE unsigned name(unsigned a, unsigned b) {                                              \
        return (((type)(a >> 16) > (type)(b >> 16) ? a : b) & 0xffff0000) |                        \
               (((type)a > (type)b ? a : b) & 0xffff);                                             \
    }
TN_MAX_PAIRS(tn_max_signed_pairs, short)
TN_MAX_PAIRS(tn_max_unsigned_pairs, unsigned short)

TN_INLINE unsigned tn_nearest_uint8(float x) {
    return x == x ? (unsigned)rintf(tn_min(tn_max(x, 0), 255)) : 0;
}

TN_INLINE int tn_nearest_int8(float x) {
    return x == x ? (int)rintf(tn_min(tn_max(x, -128), 127)) : 0;
}

#define tn_shifted_whole(x, shift) (rintf(x) + (shift))
#define tn_full_range_divide(a, b) ((a) / (b))
#define tn_rough_divide(a, b) ((a) / (b))
#define tn_rough_sqrt sqrtf
#define tn_rough_exp tn_exp
#define tn_rough_erf tn_erf
#define tn_rough_gelu(x, gain) ((x) * (1 + tn_erf((x) * (gain))) / 2)
#define tn_rough_sin tn_sin
#define tn_rough_cos tn_cos
#define tn_rough_tanh tn_tanh
#endif
