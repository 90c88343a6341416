// Intel's matrix registers. They are named in assembly, so that any compiler flags serve.
#include "backend/cpu/isa.h"

#if defined(TN_HAS_AVX_VNNI) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TARGET __attribute__((target("avx512f,avx512vl,avx512bw,avx512dq")))

static const struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
} shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

#define CONFIGURE() __asm__ volatile("ldtilecfg %0" : : "m"(shapes))
#define RELEASE() __asm__ volatile("tilerelease")
#define LOAD(tile, address, stride)                                                                \
    __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #tile : : "r"(address), "r"(stride) : "memory")
#define STORE(tile, address, stride)                                                               \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,4)"                                        \
                     :                                                                             \
                     : "r"(address), "r"(stride)                                                   \
                     : "memory")
#define ADD_PRODUCT(sums, left, right)                                                             \
    __asm__ volatile("tdpbusd %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)
#include "backend/cpu/simd/matrices.inc"

// Linux saves these registers only for a process that has asked.
const tn_matrix_unit *tn_open_amx(void) {
    enum { TILES = 1 << 24, INT8 = 1 << 25, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    bool is_present = __get_cpuid_count(7, 0, &a, &b, &c, &d) && d & TILES && d & INT8;
    return is_present && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) ? &matrix_unit
                                                                                 : NULL;
}
#else
const tn_matrix_unit *tn_open_amx(void) {
    return NULL;
}
#endif
