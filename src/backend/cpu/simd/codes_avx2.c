#include "backend/cpu/isa.h"

#if defined(__x86_64__)
#include <immintrin.h>

static bool present(void) {
    return true;
}

#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define VECTORS 2
#define SPLAT _mm256_set1_ps
#include "backend/cpu/simd/vectors.inc"

#define INTEGERS __m256i
#define X86(name) _mm256_##name
#include "backend/cpu/simd/pairs.inc"

const tn_code_set tn_codes_avx2 = {"avx2",         "avx2",      present,     TN_UINT8,
                                   &widened_tiles, &pair_tiles, suits_pairs, &fixed_point};
#endif
