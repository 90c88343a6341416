#include "backend/cpu/isa.h"

static bool present(void) {
    return true;
}

#define ISA portable
#define FLAGS NULL
#define TARGET
#define CONVERTS_HALVES false
#define LANES 4
#define VECTORS 2
#define SPLAT(x) ((vector){x, x, x, x})
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define GREATER(a, b) choose((a) > (b), a, b)
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#include "backend/cpu/simd/floats.inc"
