// The host twin of the cuda back end's warp.cuh, with the part of CUDA C that kernels use.
#pragma once

#include <math.h>

#include "twin.h"

static twin_machine *twin;

#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define TN_DEVICE static inline

#define threadIdx ((const twin_dim3 &)twin->thread->thread_index)
#define blockIdx ((const twin_dim3 &)twin->thread->block_index)
#define blockDim ((const twin_dim3 &)twin->block_size)
#define gridDim ((const twin_dim3 &)twin->grid_size)

#define TWIN_QUOTE(name) #name
#define TWIN_STRING(name) TWIN_QUOTE(name)

#define TN_KERNEL(threads, blocks_per_multiprocessor)                                              \
    TN_DEVICE void tn_body(const tn_arguments *args);                                              \
    static void twin_run(const void *arguments) {                                                  \
        tn_body((const tn_arguments *)arguments);                                                  \
    }                                                                                              \
    extern "C" const twin_kernel twin_kernel_entry = {TWIN_STRING(TN_NAME), sizeof(tn_arguments),  \
                                                      threads, &twin, twin_run};                   \
    TN_DEVICE void tn_body(const tn_arguments *args)

#ifndef TWIN_SANITIZE
// Without the sanitizers' own runtime, the compiler's alignment checks end here.
extern "C" __attribute__((visibility("hidden"))) void
__ubsan_handle_type_mismatch_v1_abort(void *check, void *at) {
    struct source_location {
        const char *file;
        unsigned line;
    } *where = (source_location *)check;
    twin->fault("misaligned address %p at %s:%u", at, where->file, where->line);
}
#endif

// ---- CUDA C's own types and functions ----

#define TWIN_VECTORS(name, T)                                                                      \
    struct alignas(2 * sizeof(T)) name##2 {                                                        \
        T x, y;                                                                                    \
    };                                                                                             \
    struct alignas(4 * sizeof(T)) name##4 {                                                        \
        T x, y, z, w;                                                                              \
    };                                                                                             \
    TN_DEVICE name##2 make_##name##2(T x, T y) {                                                   \
        return {x, y};                                                                             \
    }                                                                                              \
    TN_DEVICE name##4 make_##name##4(T x, T y, T z, T w) {                                         \
        return {x, y, z, w};                                                                       \
    }
TWIN_VECTORS(int, int)
TWIN_VECTORS(uint, unsigned)
TWIN_VECTORS(float, float)

template <typename A, typename B> TN_DEVICE auto min(A a, B b) -> decltype(a + b) {
    return a != a || b < a ? b : a;
}

template <typename A, typename B> TN_DEVICE auto max(A a, B b) -> decltype(a + b) {
    return a != a || b > a ? b : a;
}

template <typename To, typename From> TN_DEVICE To twin_bits(From x) {
    To bits = 0;
    __builtin_memcpy(&bits, &x, sizeof x < sizeof bits ? sizeof x : sizeof bits);
    return bits;
}

#define __float_as_int(x) twin_bits<int, float>(x)
#define __float_as_uint(x) twin_bits<unsigned, float>(x)
#define __int_as_float(x) twin_bits<float, int>(x)
#define __uint_as_float(x) twin_bits<float, unsigned>(x)
#define __double_as_longlong(x) twin_bits<long long, double>(x)
#define __longlong_as_double(x) twin_bits<double, long long>(x)
#define __popc(x) __builtin_popcount(x)
#define __popcll(x) __builtin_popcountll(x)
#define __ffs(x) __builtin_ffs(x)
#define __ffsll(x) __builtin_ffsll(x)
#define __expf(x) expf(x)
#define __logf(x) logf(x)
#define __fdividef(a, b) ((float)(a) / (float)(b))
#define __frcp_rn(x) (1.0f / (x))
#define __fmul_rn(a, b) ((float)(a) * (float)(b))
#define __fdiv_rn(a, b) ((float)(a) / (float)(b))
#define rsqrtf(x) (1.0f / sqrtf(x))
#define __umulhi(a, b) ((unsigned)((unsigned long long)(unsigned)(a) * (unsigned)(b) >> 32))
#define __ldg(pointer) (*(pointer))
#define __ldcg(pointer) (*(pointer))
#define __stcg(pointer, value) ((void)(*(pointer) = (value)))
#define __trap() twin->fault("trap")

TN_DEVICE int __clz(unsigned x) {
    return x ? __builtin_clz(x) : 32;
}

TN_DEVICE int __clzll(unsigned long long x) {
    return x ? __builtin_clzll(x) : 64;
}

// ---- The operations of warp.cuh ----

TN_DEVICE unsigned char *tn_shared() {
    return twin->thread->shared;
}

TN_DEVICE unsigned tn_shared_address(const void *pointer) {
    return (unsigned)((const unsigned char *)pointer - tn_shared());
}

TN_DEVICE void tn_wait_for_previous() {
    twin->waited = 1;
}

TN_DEVICE void tn_release_next() {}

// Reading both ends shows a range that leaves its allocation.
TN_DEVICE void tn_prefetch_bytes(const void *start, unsigned bytes) {
    if ((unsigned long long)start % 16 || bytes % 16 || !bytes) __builtin_trap();
    (void)((const volatile char *)start)[0];
    (void)((const volatile char *)start)[bytes - 1];
    twin->prefetched = 1;
}

TN_DEVICE void tn_load_once(unsigned (&r)[4], const void *global) {
    if ((unsigned long long)global % 16) __builtin_trap();
    __builtin_memcpy(r, global, 16);
}

TN_DEVICE void tn_prefetch_line(const void *global) {
    (void)*(const volatile unsigned char *)global;
}

TN_DEVICE void tn_prefetch_small(const void *start, unsigned bytes) {
    if (blockIdx.x) return;
#pragma unroll 1
    for (unsigned at = 128 * threadIdx.x; at < bytes; at += 128 * blockDim.x)
        tn_prefetch_line((const char *)start + at);
}

TN_DEVICE void tn_barrier() {
    twin->meet(TWIN_BLOCK, nullptr, nullptr);
}

TN_DEVICE void tn_warp_barrier() {
    twin->meet(TWIN_WARP, nullptr, nullptr);
}

TN_DEVICE unsigned tn_count_arrival(unsigned *counter) {
    return (*counter)++;
}

template <typename T> TN_DEVICE T tn_shuffle(T value, int lane) {
    twin_shuffle record = {twin_bits<unsigned long long>(value), 0, lane & 31};
    twin->meet(TWIN_WARP, twin->shuffle, &record);
    return twin_bits<T>(record.result);
}

template <typename T> TN_DEVICE T tn_shuffle_xor(T value, int mask) {
    return tn_shuffle(value, (int)twin->thread->number ^ mask);
}

TN_DEVICE unsigned tn_least_in_warp(unsigned value) {
    for (int mask = 16; mask; mask /= 2) value = min(value, tn_shuffle_xor(value, mask));
    return value;
}

TN_DEVICE unsigned tn_ballot(bool vote) {
    twin_shuffle record = {vote, 0, 0};
    twin->meet(TWIN_WARP, twin->ballot, &record);
    return (unsigned)record.result;
}

template <typename T> TN_DEVICE T tn_atomic_add(T *target, T value) {
    T old = *target;
    *target = old + value;
    return old;
}

TN_DEVICE void tn_atomic_add_four(float *target, const float (&x)[4]) {
    if ((unsigned long long)target % 16) twin->fault("four floats are added out of alignment");
    for (int i = 0; i < 4; i++) target[i] += x[i];
}

template <typename T> TN_DEVICE T tn_atomic_swap_if(T *target, T expected, T value) {
    T old = *target;
    if (old == expected) *target = value;
    return old;
}

TN_DEVICE void tn_copy_async(void *shared, const void *global, bool valid) {
    twin->copy_async(shared, global, valid);
}

TN_DEVICE void tn_commit_copies() {
    twin->commit_copies();
}

template <int pending> TN_DEVICE void tn_wait_for_copies() {
    twin->wait_for_copies(pending);
}

// These are called from deep in unrolled loops, and compile much sooner out of line.
#define TWIN_OUT_OF_LINE static __attribute__((noinline, unused))

TWIN_OUT_OF_LINE void tn_load_matrices(unsigned (&r)[4], const void *row) {
    twin_matrix_load record = {row, r};
    twin->meet(TWIN_WARP, twin->load_matrices, &record);
}

TWIN_OUT_OF_LINE void tn_load_matrices_transposed(unsigned (&r)[4], const void *row) {
    twin_matrix_load record = {row, r};
    twin->meet(TWIN_WARP, twin->load_matrices_transposed, &record);
}

TWIN_OUT_OF_LINE void tn_mma_float16(float (&d)[4], const unsigned (&a)[4], unsigned b0,
                                     unsigned b1) {
    twin_mma record = {d, a, {b0, b1}};
    twin->meet(TWIN_WARP, twin->mma_float16, &record);
}

TWIN_OUT_OF_LINE void tn_mma_bfloat16(float (&d)[4], const unsigned (&a)[4], unsigned b0,
                                      unsigned b1) {
    twin_mma record = {d, a, {b0, b1}};
    twin->meet(TWIN_WARP, twin->mma_bfloat16, &record);
}

TWIN_OUT_OF_LINE void tn_mma_tf32(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    twin_mma record = {d, a, {b0, b1}};
    twin->meet(TWIN_WARP, twin->mma_tf32, &record);
}

TN_DEVICE unsigned tn_nearest_tf32(unsigned bits) {
    return isfinite(__uint_as_float(bits)) ? (bits + 0x1000) & 0xffffe000u : bits;
}

TN_DEVICE unsigned tn_pack_float16(float low, float high) {
    return twin->to_float16(low) | (unsigned)twin->to_float16(high) << 16;
}

TN_DEVICE unsigned tn_pack_bfloat16(float low, float high) {
    return twin->to_bfloat16(low) | (unsigned)twin->to_bfloat16(high) << 16;
}

TN_DEVICE float tn_fast_exp2(float x) {
    return x < -126.0f ? 0.0f : exp2f(x);
}
