#include "backend/cpu/isa.h"

#if defined(TN_HAS_AVX_VNNI)
#include <cpuid.h>
#include <immintrin.h>

static bool present(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1U << 4;
}

#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define VECTORS 2
#define SPLAT _mm256_set1_ps
#include "backend/cpu/simd/vectors.inc"

// The intrinsic has GCC copy each sum to and from another register.
INLINE vector add_dots(vector sum, vector a, vector b) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

#define TILES tiles
#define TERM add_dots
#define INTEGER_SUMS 1
#include "backend/cpu/simd/tiles.inc"

INLINE __m256i add_pairs(__m256i sum, __m256i a, __m256i b) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

#define INTEGERS __m256i
#define X86(name) _mm256_##name
#define ADD_PAIRS add_pairs
#include "backend/cpu/simd/fixed_point.inc"

const tn_code_set tn_codes_avx2_vnni = {"avx2_vnni", "avx2", present, TN_UINT8,
                                        &tiles,      NULL,   NULL,    &fixed_point};
#endif
