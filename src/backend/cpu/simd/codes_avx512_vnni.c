#include "backend/cpu/isa.h"

#if defined(__x86_64__)
#include <immintrin.h>

static bool present(void) {
    return __builtin_cpu_supports("avx512vnni");
}

#define TARGET __attribute__((target("avx512f,avx512vl,avx512bw,avx512dq,avx512vnni")))
#define LANES 16
#define VECTORS 4
#define SPLAT _mm512_set1_ps
#include "backend/cpu/simd/vectors.inc"

// The intrinsic has GCC copy each sum to and from another register.
INLINE vector add_dots(vector sum, vector a, vector b) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#define TILES tiles
#define TERM add_dots
#define INTEGER_SUMS 1
#include "backend/cpu/simd/tiles.inc"

INLINE __m512i add_pairs(__m512i sum, __m512i a, __m512i b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#define INTEGERS __m512i
#define X86(name) _mm512_##name
#define ADD_PAIRS add_pairs
#include "backend/cpu/simd/fixed_point.inc"

const tn_code_set tn_codes_avx512_vnni = {"avx512_vnni", "avx512", present, TN_UINT8,
                                          &tiles,        NULL,     NULL,    &fixed_point};
#endif
