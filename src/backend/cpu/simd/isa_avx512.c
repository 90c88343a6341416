#include "backend/cpu/isa.h"

#if defined(__x86_64__)
#include <immintrin.h>

static bool present(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
}

#define ISA avx512
#define FLAGS                                                                                      \
    "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma", "-mf16c",                      \
        "-mprefer-vector-width=512", NULL
#define TARGET __attribute__((target("avx512f,avx512vl,avx512bw,avx512dq,fma")))
#define CONVERTS_HALVES true
#define LANES 16
#define VECTORS 4
#define SPLAT _mm512_set1_ps
#define MULTIPLY_ADD _mm512_fmadd_ps
#define GREATER _mm512_max_ps
#define LOAD_CODES(bytes) _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i_u *)(bytes)))
#define LOOK_UP(table, codes) _mm512_permutexvar_ps((__m512i)(codes), (table)[0])
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#include "backend/cpu/simd/floats.inc"
#endif
