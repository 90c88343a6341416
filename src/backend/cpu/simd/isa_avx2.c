#include "backend/cpu/isa.h"

#if defined(__x86_64__)
#include <immintrin.h>

static bool present(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

#define ISA avx2
#define FLAGS "-mavx2", "-mfma", "-mf16c", NULL
#define TARGET __attribute__((target("avx2,fma")))
#define CONVERTS_HALVES true
#define LANES 8
#define VECTORS 2
#define SPLAT _mm256_set1_ps
#define MULTIPLY_ADD _mm256_fmadd_ps
#define GREATER _mm256_max_ps
#define LOAD_CODES(bytes) _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i_u *)(bytes)))
#define LOOK_UP(table, codes)                                                                      \
    _mm256_blendv_ps(_mm256_permutevar8x32_ps((table)[0], (__m256i)(codes)),                       \
                     _mm256_permutevar8x32_ps((table)[1], (__m256i)(codes)),                       \
                     (__m256)((codes) << 28))
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#include "backend/cpu/simd/floats.inc"
#endif
