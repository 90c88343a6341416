#include "backend/cpu/isa.h"

#if defined(__x86_64__)
#include <immintrin.h>

static bool present(void) {
    return true;
}

#define TARGET __attribute__((target("avx512f,avx512vl,avx512bw,avx512dq")))
#define LANES 16
#define VECTORS 4
#define SPLAT _mm512_set1_ps
#include "backend/cpu/simd/vectors.inc"

#define INTEGERS __m512i
#define X86(name) _mm512_##name
#include "backend/cpu/simd/pairs.inc"

const tn_code_set tn_codes_avx512 = {"avx512",       "avx512",    present,     TN_UINT8,
                                     &widened_tiles, &pair_tiles, suits_pairs, &fixed_point};
#endif
