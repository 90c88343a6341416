// wgmma with its left operand in registers. The tests hold a host twin of this file.
#pragma once

#include "hopper.cuh"

TN_DEVICE void tn_pin(unsigned &x) {
    asm volatile("" : "+r"(x)::"memory");
}

#define TN_TILE(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define TN_OPERANDS                                                                                \
    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)adds), "n"((int)n_major)

#define TN_WGMMA_32(shape, type, turning)                                                          \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %21, 0;\n"                                        \
                 "wgmma.mma_async.sync.aligned.m64n32" shape ".f32." type "." type                 \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"        \
                 " {%16, %17, %18, %19}, %20, p, 1, 1" turning "; }"                               \
                 : TN_TILE(0), TN_TILE(1), TN_TILE(2), TN_TILE(3)                                  \
                 : TN_OPERANDS                                                                     \
                 : "memory")

#define TN_WGMMA_64(shape, type, turning)                                                          \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;\n"                                        \
                 "wgmma.mma_async.sync.aligned.m64n64" shape ".f32." type "." type                 \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16,"    \
                 " %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"    \
                 " {%32, %33, %34, %35}, %36, p, 1, 1" turning "; }"                               \
                 : TN_TILE(0), TN_TILE(1), TN_TILE(2), TN_TILE(3), TN_TILE(4), TN_TILE(5),         \
                   TN_TILE(6), TN_TILE(7)                                                          \
                 : TN_OPERANDS                                                                     \
                 : "memory")

// Starts sums = a b, or with `adds` sums += a b, of 64 x 16 by 16 x (8 * tiles). Each warp holds 16
// rows of `a` and of the sums, laid out as for mma.
template <int tiles, bool bfloat, bool n_major>
TN_DEVICE void tn_wgmma_from_registers(float (*sums)[4], const unsigned (&a)[4],
                                       unsigned long long b, bool adds) {
    static_assert(tiles == 4 || tiles == 8, "each width is spelt out");
    if (tiles == 4 && bfloat) TN_WGMMA_32("k16", "bf16", ", %22");
    if (tiles == 4 && !bfloat) TN_WGMMA_32("k16", "f16", ", %22");
    if (tiles == 8 && bfloat) TN_WGMMA_64("k16", "bf16", ", %38");
    if (tiles == 8 && !bfloat) TN_WGMMA_64("k16", "f16", ", %38");
}

// The same for floats, of which tensor cores read the first 11 bits: 64 x 8 by 8 x (8 * tiles).
template <int tiles>
TN_DEVICE void tn_wgmma_tf32(float (*sums)[4], const unsigned (&a)[4], unsigned long long b,
                             bool adds) {
    static_assert(tiles == 4 || tiles == 8, "each width is spelt out");
    constexpr bool n_major = false;
    if (tiles == 4) TN_WGMMA_32("k8", "tf32", "");
    if (tiles == 8) TN_WGMMA_64("k8", "tf32", "");
}

// Either with `adds`, for any width: the program spells it, as for tn_wgmma.
#ifdef TN_WGMMA
template <bool bfloat, int count>
TN_DEVICE void tn_wgmma_from_registers(float (&sums)[count], const unsigned (&a)[4],
                                       unsigned long long b) {
    asm volatile(TN_WGMMA
                 : TN_WGMMA_SUMS(sums)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
                 : "memory");
}
#endif

#undef TN_TILE
#undef TN_OPERANDS
#undef TN_WGMMA_32
#undef TN_WGMMA_64
