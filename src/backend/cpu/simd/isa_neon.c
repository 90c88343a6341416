#include "backend/cpu/isa.h"

#if defined(__aarch64__)
#include <arm_neon.h>

static bool present(void) {
    return true;
}

#define ISA neon
#define FLAGS NULL
#define TARGET
#define CONVERTS_HALVES true
#define LANES 4
#define VECTORS 4
#define SPLAT vdupq_n_f32
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define GREATER vmaxq_f32
#define LOOK_UP(table, codes)                                                                      \
    (vector) vqtbl4q_u8((uint8x16x4_t){{(uint8x16_t)(table)[0], (uint8x16_t)(table)[1],            \
                                        (uint8x16_t)(table)[2], (uint8x16_t)(table)[3]}},          \
                        (uint8x16_t)(((codes)&15) * 0x04040404 + 0x03020100))
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#include "backend/cpu/simd/floats.inc"
#endif
