// Every operation between threads that a kernel may use. The tests hold a host twin of this file,
// so a kernel that keeps to it and to plain C++ also runs without a GPU. TN_ARCH (80, 86, 89, 90,
// ...) says which forms to use, and TN_NAME names the kernel. Shared memory is addressed by plain
// pointers.
#pragma once

#define TN_DEVICE static __device__ __forceinline__

// Opens the one kernel of a program. Its body sees `const tn_arguments *args`.
#define TN_KERNEL(threads, blocks_per_multiprocessor)                                              \
    TN_DEVICE void tn_body(const tn_arguments *args);                                              \
    extern "C" __global__ void __launch_bounds__(threads, blocks_per_multiprocessor)               \
        TN_NAME(const __grid_constant__ tn_arguments arguments) {                                  \
        tn_body(&arguments);                                                                       \
    }                                                                                              \
    TN_DEVICE void tn_body(const tn_arguments *args)

// The block's dynamic shared memory: the only kind that kernels use.
TN_DEVICE unsigned char *tn_shared() {
    extern __shared__ __align__(1024) unsigned char tn_shared_memory[];
    return tn_shared_memory;
}

TN_DEVICE unsigned tn_shared_address(const void *pointer) {
    return (unsigned)__cvta_generic_to_shared(pointer);
}

// Programmatic dependent launch. Every thread waits before it reads what another kernel wrote, and
// before it writes anything; fixed values may be read earlier. A block that has called
// tn_release_next, or ended, lets the next kernel start early.
TN_DEVICE void tn_wait_for_previous() {
#if TN_ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TN_DEVICE void tn_release_next() {
#if TN_ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Brings memory into L2. The address and the count are multiples of 16.
TN_DEVICE void tn_prefetch_bytes(const void *start, unsigned bytes) {
#if TN_ARCH >= 90
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
#endif
}

// Reads 16 aligned bytes, and leaves them out of L1. With `.nc`, the assembler would move it past
// the wait for the previous kernel.
TN_DEVICE void tn_load_once(unsigned (&r)[4], const void *global) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "l"(global)
                 : "memory");
}

// Brings 128 bytes into L2.
TN_DEVICE void tn_prefetch_line(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// The same for a few kilobytes, which the first block's threads share out.
TN_DEVICE void tn_prefetch_small(const void *start, unsigned bytes) {
    if (blockIdx.x) return;
#pragma unroll 1
    for (unsigned at = 128 * threadIdx.x; at < bytes; at += 128 * blockDim.x)
        tn_prefetch_line((const char *)start + at);
}

TN_DEVICE void tn_barrier() {
    __syncthreads();
}

TN_DEVICE void tn_warp_barrier() {
    __syncwarp();
}

// Counts a block in, and returns how many came before it. With a barrier on each side, the block
// then sees all that those wrote before they came.
TN_DEVICE unsigned tn_count_arrival(unsigned *counter) {
    unsigned earlier;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(earlier)
                 : "l"(counter)
                 : "memory");
    return earlier;
}

// All 32 lanes take part in a shuffle, a ballot, a matrix load and an mma.
template <typename T> TN_DEVICE T tn_shuffle(T value, int lane) {
    return (T)__shfl_sync(0xffffffffu, value, lane);
}

template <typename T> TN_DEVICE T tn_shuffle_xor(T value, int mask) {
    return (T)__shfl_xor_sync(0xffffffffu, value, mask);
}

TN_DEVICE unsigned tn_least_in_warp(unsigned value) {
    return __reduce_min_sync(~0u, value);
}

TN_DEVICE unsigned tn_ballot(bool vote) {
    return __ballot_sync(0xffffffffu, vote);
}

// For int, unsigned, unsigned long long, float and double. Each returns the old value.
template <typename T> TN_DEVICE T tn_atomic_add(T *target, T value) {
    return atomicAdd(target, value);
}

// NVRTC 12.0 lacks two of Hopper's instructions.
#define TN_HAS_PTX_8_1 (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ > 0)

#if TN_ARCH >= 90
// Each by itself, at an address in global memory that is a multiple of 16.
TN_DEVICE void tn_atomic_add_four(float *target, const float (&x)[4]) {
#if TN_HAS_PTX_8_1
    asm volatile(
        "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(target)),
        "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
        : "memory");
#else
    for (int i = 0; i < 4; i++) tn_atomic_add(target + i, x[i]);
#endif
}
#endif

// For unsigned short, unsigned and unsigned long long.
template <typename T> TN_DEVICE T tn_atomic_swap_if(T *target, T expected, T value) {
    return atomicCAS(target, expected, value);
}

// Copies 16 aligned bytes from global to shared memory, or zeros if not `valid`, in the background.
TN_DEVICE void tn_copy_async(void *shared, const void *global, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(tn_shared_address(shared)),
                 "l"(global), "r"(valid ? 16 : 0)
                 : "memory");
}

// Closes a group of this thread's copies.
TN_DEVICE void tn_commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `pending` of this thread's groups are unfinished.
template <int pending> TN_DEVICE void tn_wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// ldmatrix: four 8x8 matrices of 16-bit elements, with lane i giving the address of row i % 8 of
// matrix i / 8.
TN_DEVICE void tn_load_matrices(unsigned (&r)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(tn_shared_address(row))
                 : "memory");
}

TN_DEVICE void tn_load_matrices_transposed(unsigned (&r)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(tn_shared_address(row))
                 : "memory");
}

// mma.m16n8k16, accumulating in float32.
TN_DEVICE void tn_mma_float16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

TN_DEVICE void tn_mma_bfloat16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// mma.m16n8k8 on the first 11 bits of floats. Each takes the place of a pair in the others.
TN_DEVICE void tn_mma_tf32(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A float's bits, rounded to those.
TN_DEVICE unsigned tn_nearest_tf32(unsigned bits) {
#if TN_ARCH >= 90
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
    return bits;
}

// Two floats rounded to nearest even, `low` in the low half.
TN_DEVICE unsigned tn_pack_float16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

TN_DEVICE unsigned tn_pack_bfloat16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// 2^x to about two units in the last place, with subnormal results flushed to zero.
TN_DEVICE float tn_fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
