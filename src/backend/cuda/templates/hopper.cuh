// Hopper's own operations: mbarriers, clusters, the tensor copy engine (TMA) and wgmma. As with
// warp.cuh, the tests hold a host twin of this file.
#pragma once

typedef unsigned long long tn_mbarrier;

// True in one lane of a converged warp, always the same one.
TN_DEVICE bool tn_elect() {
    unsigned elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

// A whole warpgroup gives up registers, or waits for those that others gave up.
template <int count> TN_DEVICE void tn_lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count> TN_DEVICE void tn_raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

// Keeps the compiler from moving a register's uses across this point.
TN_DEVICE void tn_pin(float &x) {
    asm volatile("" : "+f"(x)::"memory");
}

TN_DEVICE void tn_pin(int &x) {
    asm volatile("" : "+r"(x)::"memory");
}

// A barrier among the block's first `threads`.
template <int threads> TN_DEVICE void tn_barrier_among() {
    asm volatile("bar.sync 1, %0;" ::"n"(threads) : "memory");
}

// ---- Clusters, which lie along x ----

// The two halves of a barrier among all of a cluster's threads. It orders nothing but
// tn_publish_mbarriers.
TN_DEVICE void tn_cluster_arrive() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

TN_DEVICE void tn_cluster_wait() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

TN_DEVICE unsigned tn_cluster_address(const void *pointer, int rank) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(tn_shared_address(pointer)), "r"(rank));
    return address;
}

// ---- Mbarriers. A phase ends when all have arrived and all expected bytes have landed ----

TN_DEVICE void tn_mbarrier_init(tn_mbarrier *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(tn_shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

// Comes between tn_mbarrier_init and the barrier that lets others use it.
TN_DEVICE void tn_publish_mbarriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

TN_DEVICE void tn_mbarrier_arrive(tn_mbarrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(tn_shared_address(barrier))
                 : "memory");
}

// Arrives at the same place in the cluster's block `rank`.
TN_DEVICE void tn_mbarrier_arrive_at(tn_mbarrier *barrier, int rank) {
    asm volatile(
        "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(tn_cluster_address(barrier, rank))
        : "memory");
}

// Arrives, and adds to the bytes that the phase waits for.
TN_DEVICE void tn_mbarrier_expect(tn_mbarrier *barrier, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(tn_shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

// Waits for the end of the phase with this parity; on a new barrier, parity 1 has ended. It traps
// after some seconds rather than hang, so it must not stand in for tn_wait_for_previous.
TN_DEVICE void tn_mbarrier_wait(tn_mbarrier *barrier, int parity) {
    asm volatile("{ .reg .pred p; .reg .u32 start, now;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                 "@p bra DONE;\n"
                 "mov.u32 start, %%clock_hi;\n"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                 "@p bra DONE;\n"
                 "mov.u32 now, %%clock_hi;\n"
                 "sub.u32 now, now, start;\n"
                 "setp.lt.u32 p, now, 2;\n"
                 "@p bra AGAIN;\n"
                 "trap;\n"
                 "DONE: }" ::"r"(tn_shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

// Writes four floats to the same place in block `rank`, and counts them at its `barrier`.
TN_DEVICE void tn_send(void *shared, tn_mbarrier *barrier, int rank, const float *x) {
    asm volatile(
#if TN_HAS_PTX_8_1
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
        "[%0], {%2, %3, %4, %5}, [%1];"
#else
        "st.shared::cluster.v4.f32 [%0], {%2, %3, %4, %5};\n"
        "fence.acq_rel.cluster;\n"
        "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%1], 16;"
#endif
        ::"r"(tn_cluster_address(shared, rank)),
        "r"(tn_cluster_address(barrier, rank)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
        : "memory");
}

// ---- The copy engine. What lies outside a tensor reads as zero and is not written ----

TN_DEVICE void tn_prefetch_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Brings a box into L2.
TN_DEVICE void tn_prefetch_box(const void *map, int x, int y, int z) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map),
                 "r"(x), "r"(y), "r"(z)
                 : "memory");
}

// Copies bytes that need no map, and counts them at `barrier`. The count and both of the copy's
// addresses are multiples of 16.
TN_DEVICE void tn_load_bytes(void *shared, const void *global, int bytes, tn_mbarrier *barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(tn_shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(tn_shared_address(barrier))
                 : "memory");
}

// Copies a box of a three-dimensional map, and counts its bytes at `barrier`. With `multicast`, it
// does so in each block of the cluster whose bit is set in `blocks`. What is `spent` will not be
// read again, and is the first to leave L2.
template <bool multicast>
TN_DEVICE void tn_load_box(void *shared, const void *map, tn_mbarrier *barrier, int x, int y, int z,
                           unsigned short blocks = 0, bool spent = false) {
    unsigned to = tn_shared_address(shared), counter = tn_shared_address(barrier);
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    if (spent && multicast)
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6, %7;" ::"r"(to),
            "l"(map), "r"(counter), "r"(x), "r"(y), "r"(z), "h"(blocks), "l"(policy)
            : "memory");
    else if (spent)
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
                     "l"(map), "r"(counter), "r"(x), "r"(y), "r"(z), "l"(policy)
                     : "memory");
    else if (multicast)
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
                     "l"(map), "r"(counter), "r"(x), "r"(y), "r"(z), "h"(blocks)
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
                     "l"(map), "r"(counter), "r"(x), "r"(y), "r"(z)
                     : "memory");
}

// The same for a four-dimensional map, in this block alone.
TN_DEVICE void tn_load_area(void *shared, const void *map, tn_mbarrier *barrier, int c, int w,
                            int h, int n) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(tn_shared_address(shared)),
                 "l"(map), "r"(tn_shared_address(barrier)), "r"(c), "r"(w), "r"(h), "r"(n)
                 : "memory");
}

// The same for an im2col map: one tap (`across`, `down`) of the windows from (w, h, n) onwards.
template <bool multicast>
TN_DEVICE void tn_load_pixels(void *shared, const void *map, tn_mbarrier *barrier, int c, int w,
                              int h, int n, unsigned short across, unsigned short down,
                              unsigned short blocks = 0) {
    unsigned to = tn_shared_address(shared), counter = tn_shared_address(barrier);
    if (multicast)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col"
                     ".mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8}, %9;" ::"r"(to),
                     "l"(map), "r"(counter), "r"(c), "r"(w), "r"(h), "r"(n), "h"(across), "h"(down),
                     "h"(blocks)
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col"
                     ".mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
                     "l"(map), "r"(counter), "r"(c), "r"(w), "r"(h), "r"(n), "h"(across), "h"(down)
                     : "memory");
}

// The same from a map of volumes.
template <bool multicast>
TN_DEVICE void tn_load_voxels(void *shared, const void *map, tn_mbarrier *barrier, int c, int w,
                              int h, int d, int n, unsigned short across, unsigned short down,
                              unsigned short deep, unsigned short blocks = 0) {
    unsigned to = tn_shared_address(shared), counter = tn_shared_address(barrier);
    if (multicast)
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.im2col"
                     ".mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10}, %11;" ::"r"(to),
                     "l"(map), "r"(counter), "r"(c), "r"(w), "r"(h), "r"(d), "r"(n), "h"(across),
                     "h"(down), "h"(deep), "h"(blocks)
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.im2col"
                     ".mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(to),
                     "l"(map), "r"(counter), "r"(c), "r"(w), "r"(h), "r"(d), "r"(n), "h"(across),
                     "h"(down), "h"(deep)
                     : "memory");
}

// Lets the copy engine see this thread's writes to shared memory.
TN_DEVICE void tn_fence_for_copy_engine() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

TN_DEVICE void tn_store_box(const void *map, const void *shared, int x, int y, int z) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];\n"
                 "cp.async.bulk.commit_group;" ::"l"(map),
                 "r"(tn_shared_address(shared)), "r"(x), "r"(y), "r"(z)
                 : "memory");
}

// Waits until at most `pending` of this thread's stores have yet to read their shared memory.
template <int pending> TN_DEVICE void tn_wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

// stmatrix: the reverse of tn_load_matrices.
TN_DEVICE void tn_store_matrices(void *row, const unsigned (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     tn_shared_address(row)),
                 "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

// ---- wgmma ----

// Describes rows of 128 swizzled bytes. An N-major operand is panels of such rows, one for each 64
// columns. Adding bytes / 16 moves it.
TN_DEVICE unsigned long long tn_describe(const void *shared,
                                         unsigned long long panel_bytes = 8192) {
    return (tn_shared_address(shared) & 0x3ffff) >> 4 | (panel_bytes >> 4) << 16 |
           (1024ull >> 4) << 32 | 1ull << 62;
}

// Describes rows of 32, 64 or 128 swizzled bytes, each eight of which are `group_bytes` after the
// last. The swizzle follows the address, so it may be moved by any number of rows.
template <int row_bytes>
TN_DEVICE unsigned long long tn_describe_rows(const void *shared, unsigned long long group_bytes) {
    return (tn_shared_address(shared) & 0x3ffff) >> 4 | 1ull << 16 | (group_bytes >> 4) << 32 |
           (3ull - row_bytes / 64) << 62;
}

TN_DEVICE void tn_begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Starts sums += a b, of 64 x 16 by 16 x (2 * count). The program spells the instruction, whose
// operands are too many to list for each width: TN_WGMMA is its text and TN_WGMMA_SUMS its outputs.
#ifdef TN_WGMMA
template <int count, bool bfloat, bool n_major, typename T>
TN_DEVICE void tn_wgmma(T (&sums)[count], unsigned long long a, unsigned long long b) {
    asm volatile(TN_WGMMA : TN_WGMMA_SUMS(sums) : "l"(a), "l"(b) : "memory");
}
#endif

TN_DEVICE void tn_commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int pending> TN_DEVICE void tn_wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}
