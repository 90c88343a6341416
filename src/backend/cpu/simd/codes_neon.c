#include "backend/cpu/isa.h"

#if defined(TN_HAS_NEON_DOT)
#include <arm_neon.h>
#include <sys/auxv.h>

static bool present(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

#if defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define LANES 4
#define VECTORS 4
#define SPLAT vdupq_n_f32
#include "backend/cpu/simd/vectors.inc"

INLINE vector add_dots(vector sum, vector a, vector b) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}

#define TILES tiles
#define TERM add_dots
#define INTEGER_SUMS 1
#include "backend/cpu/simd/tiles.inc"

const tn_code_set tn_codes_neon = {"neon_dot", "neon", present, TN_INT8, &tiles, NULL, NULL, NULL};
#endif
