// The compiler's vector types, for a file that has defined:
//   TARGET           the attribute that lets a function use the instruction set
//   LANES, VECTORS   floats in a vector, and vectors in a panel's row
//   SPLAT            a float in every lane

enum { PANEL = LANES * VECTORS };

typedef float vector __attribute__((vector_size(LANES * 4)));
typedef float loose_vector __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef int32_t lane_mask __attribute__((vector_size(LANES * 4)));
typedef uint32_t lane_bits __attribute__((vector_size(LANES * 4)));

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")

// Stops the compiler from loading a value again for each of its uses.
#if defined(__x86_64__)
#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))
#else
#define KEEP_IN_REGISTER(x) (void)(x)
#endif

#if defined(__clang__)
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (lane_mask){lanes})
#endif

INLINE vector load(const tn_loose_float *address) {
    return *(const loose_vector *)address;
}

INLINE void store(tn_loose_float *address, vector value) {
    *(loose_vector *)address = value;
}

// Into the second-level cache. The address need not be valid.
INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2); // NOLINT(performance-no-int-to-ptr)
}

INLINE vector choose(lane_mask condition, vector yes, vector no) {
    return (vector)((condition & (lane_mask)yes) | (~condition & (lane_mask)no));
}

#if VECTORS == 4
#define TILE_WIDTHS(X, rows) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#else
#define TILE_WIDTHS(X, rows) X(rows, 1) X(rows, 2)
#endif
#define TILE_SHAPES(X)                                                                             \
    TILE_WIDTHS(X, 1)                                                                              \
    TILE_WIDTHS(X, 2) TILE_WIDTHS(X, 3) TILE_WIDTHS(X, 4) TILE_WIDTHS(X, 5) TILE_WIDTHS(X, 6)
