// The host twin of the cuda back end's hopper.cuh. To show a stage that is reused too soon, loads
// land at once, while products and stores read their shared memory only when they are waited for.
#pragma once

#include "codes.cuh"

enum { TWIN_MOST_PENDING = 512, TWIN_CLUSTER_THREADS = 8 * 1024 };

struct tn_mbarrier {
    unsigned short arrivals, awaited;
    int bytes : 31;
    unsigned phase : 1;
};

struct twin_product {
    float *sums;
    unsigned long long a, b;
    unsigned group;
    void (*run)(const twin_product &product);
};

struct twin_store {
    const twin_tensor_map *map;
    const unsigned char *shared;
    int at[3];
};

// The barriers' counts only grow, from one cluster and launch to the next.
struct twin_hopper_thread {
    unsigned long long cluster_arrivals, among_arrivals;
    unsigned product_count, open_group, store_count;
    twin_product products[TWIN_MOST_PENDING];
    twin_store stores[32];
};

static twin_hopper_thread twin_hopper_threads[TWIN_CLUSTER_THREADS];

TN_DEVICE twin_hopper_thread &twin_self() {
    return twin_hopper_threads[twin->thread->cluster_rank * blockDim.x + twin->thread->number];
}

TN_DEVICE bool tn_elect() {
    tn_warp_barrier();
    return twin->thread->number % 32 == 0;
}

template <int count> TN_DEVICE void tn_lower_registers() {
    twin->meet(TWIN_WARPGROUP, nullptr, nullptr);
}

template <int count> TN_DEVICE void tn_raise_registers() {
    twin->meet(TWIN_WARPGROUP, nullptr, nullptr);
}

TN_DEVICE void tn_pin(float &) {}

TN_DEVICE void tn_pin(int &) {}

TWIN_OUT_OF_LINE void twin_wait_for_count(const unsigned long long *count,
                                          unsigned long long wanted) {
    struct goal {
        const unsigned long long *count;
        unsigned long long wanted;
    } own = {count, wanted};
    twin->wait_until(
        [](const void *state) -> int { return *((goal *)state)->count >= ((goal *)state)->wanted; },
        &own);
}

template <int threads> TN_DEVICE void tn_barrier_among() {
    static unsigned long long arrivals[8];
    unsigned long long *count = &arrivals[twin->thread->cluster_rank];
    ++*count;
    twin_wait_for_count(count, ++twin_self().among_arrivals * threads);
}

// ---- Clusters ----

static unsigned long long twin_cluster_arrivals;

TN_DEVICE void tn_cluster_arrive() {
    twin_cluster_arrivals++;
    twin_self().cluster_arrivals++;
}

TN_DEVICE void tn_cluster_wait() {
    twin_wait_for_count(&twin_cluster_arrivals,
                        twin_self().cluster_arrivals * twin->cluster_blocks * blockDim.x);
}

// The same place in block `rank`.
TWIN_OUT_OF_LINE unsigned char *twin_place(const void *own, unsigned rank, unsigned bytes,
                                           unsigned alignment) {
    unsigned long long offset = (const unsigned char *)own - tn_shared();
    if (rank >= twin->cluster_blocks) twin->fault("block %u is outside the cluster", rank);
    if (offset >= twin->shared_bytes || offset + bytes > twin->shared_bytes || offset % alignment)
        twin->fault("offset %lld in shared memory is outside it or misaligned", offset);
    return twin->cluster_shared[rank] + offset;
}

// ---- Mbarriers ----

TWIN_OUT_OF_LINE void twin_count(tn_mbarrier *own, unsigned rank, int arrivals, int bytes) {
    tn_mbarrier *barrier = (tn_mbarrier *)twin_place(own, rank, 8, 8);
    if (barrier->awaited < arrivals || barrier->arrivals > 1024)
        twin->fault("an mbarrier is not ready, or has too many arrivals");
    barrier->awaited -= arrivals;
    barrier->bytes += bytes;
    if (barrier->awaited || barrier->bytes) return;
    barrier->awaited = barrier->arrivals;
    barrier->phase ^= 1;
}

TN_DEVICE void tn_mbarrier_init(tn_mbarrier *barrier, int arrivals) {
    *barrier = {(unsigned short)arrivals, (unsigned short)arrivals, 0, 0};
}

TN_DEVICE void tn_publish_mbarriers() {}

TN_DEVICE void tn_mbarrier_arrive(tn_mbarrier *barrier) {
    twin_count(barrier, twin->thread->cluster_rank, 1, 0);
}

TN_DEVICE void tn_mbarrier_arrive_at(tn_mbarrier *barrier, int rank) {
    twin_count(barrier, rank, 1, 0);
}

TN_DEVICE void tn_mbarrier_expect(tn_mbarrier *barrier, int bytes) {
    twin_count(barrier, twin->thread->cluster_rank, 1, bytes);
}

TWIN_OUT_OF_LINE void tn_mbarrier_wait(tn_mbarrier *barrier, int parity) {
    if (parity)
        twin->wait_until([](const void *b) -> int { return !((tn_mbarrier *)b)->phase; }, barrier);
    else
        twin->wait_until([](const void *b) -> int { return ((tn_mbarrier *)b)->phase; }, barrier);
}

TWIN_OUT_OF_LINE void tn_send(void *shared, tn_mbarrier *barrier, int rank, const float *x) {
    __builtin_memcpy(twin_place(shared, rank, 16, 16), x, 16);
    twin_count(barrier, rank, 0, -16);
}

// ---- The copy engine ----

TN_DEVICE unsigned twin_swizzle(unsigned address, unsigned swizzle_bytes) {
    return swizzle_bytes ? address ^ (address >> 7 & (swizzle_bytes / 16 - 1)) << 4 : address;
}

// Moves one row of a box between block `rank` and the tensor, 16 bits at a time.
TWIN_OUT_OF_LINE void twin_move_row(const twin_tensor_map *map, const void *box, unsigned rank,
                                    unsigned row, const int *at, bool store) {
    unsigned halves = map->strides[0] / 2, bytes = map->box[0] * halves * 2;
    if (!halves || at[0] * halves % 8) twin->fault("a box is not of whole 16-byte chunks");
    twin_place(box, rank, (row + 1) * bytes, 128);
    bool inside = true;
    unsigned long long offset = 0;
    for (int i = 1; i < map->rank; i++) {
        inside = inside && (unsigned)at[i] < map->sizes[i];
        offset += at[i] * map->strides[i];
    }
    for (unsigned i = 0; i < bytes / 2; i++) {
        unsigned address = tn_shared_address(box) + row * bytes + 2 * i, x = at[0] * halves + i;
        unsigned short *shared = (unsigned short *)(twin->cluster_shared[rank] +
                                                    twin_swizzle(address, map->swizzle_bytes));
        unsigned short *global = inside && x < map->sizes[0] * halves
                                     ? (unsigned short *)(map->address + offset) + x
                                     : nullptr;
        if (!store) *shared = global ? *global : 0;
        if (store && global) *global = *shared;
        if (map->rounds && i % 2) {
            unsigned bits = tn_nearest_tf32(shared[-1] | (unsigned)*shared << 16);
            __builtin_memcpy(shared - 1, &bits, sizeof bits);
        }
    }
}

TWIN_OUT_OF_LINE void twin_load(void *shared, const twin_tensor_map *map, tn_mbarrier *barrier,
                                const int (&start)[5], const int (&reach)[3], unsigned blocks) {
    unsigned line = (map->box[1] + map->steps[1] - 1) / map->steps[1];
    unsigned rows = map->im2col ? map->box[1] : line * map->box[2];
    for (unsigned rank = 0; blocks >> rank; rank++) {
        if (!(blocks >> rank & 1)) continue;
        int at[5] = {start[0], start[1], start[2], start[3], start[4]};
        for (unsigned row = 0; row < rows; row++) {
            int tap[5] = {at[0], at[1] + reach[0], at[2] + reach[1], at[3] + reach[2], at[4]};
            twin_move_row(map, shared, rank, row, tap, false);
            at[1] += map->steps[1];
            if (!map->im2col && (row + 1) % line == 0) {
                at[1] = start[1];
                at[2]++;
            }
            for (int i = 1; map->im2col && i < map->rank - 1; i++) {
                if (at[i] < (int)map->sizes[i] + map->upper_corner[i - 1]) break;
                at[i] = map->lower_corner[i - 1];
                at[i + 1] += map->steps[i + 1];
            }
        }
        twin_count(barrier, rank, 0, -(int)(map->strides[0] * map->box[0] * rows));
    }
}

TN_DEVICE const twin_tensor_map *twin_map(const void *bytes, int rank, bool im2col) {
    const twin_tensor_map *map = (const twin_tensor_map *)bytes;
    if (map->rank != rank || map->im2col != im2col) twin->fault("a map does not suit its copy");
    return map;
}

TWIN_OUT_OF_LINE void tn_load_bytes(void *shared, const void *global, int bytes,
                                    tn_mbarrier *barrier) {
    unsigned rank = twin->thread->cluster_rank;
    if (bytes <= 0 || bytes % 16 || (unsigned long long)global % 16)
        twin->fault("a copy of %d bytes is not of whole 16-byte chunks", bytes);
    __builtin_memcpy(twin_place(shared, rank, bytes, 16), global, bytes);
    twin_count(barrier, rank, 0, -bytes);
}

TN_DEVICE void tn_prefetch_map(const void *) {}

TN_DEVICE void tn_prefetch_box(const void *, int, int, int) {}

template <bool multicast>
TN_DEVICE void tn_load_pixels(void *shared, const void *map, tn_mbarrier *barrier, int c, int w,
                              int h, int n, unsigned short across, unsigned short down,
                              unsigned short blocks = 0) {
    twin_load(shared, twin_map(map, 4, true), barrier, {c, w, h, n}, {across, down},
              multicast ? blocks : 1u << twin->thread->cluster_rank);
}

template <bool multicast>
TN_DEVICE void tn_load_voxels(void *shared, const void *map, tn_mbarrier *barrier, int c, int w,
                              int h, int d, int n, unsigned short across, unsigned short down,
                              unsigned short deep, unsigned short blocks = 0) {
    if ((across | down | deep) >> 5) twin->fault("a tap is too far from its corner");
    twin_load(shared, twin_map(map, 5, true), barrier, {c, w, h, d, n}, {across, down, deep},
              multicast ? blocks : 1u << twin->thread->cluster_rank);
}

template <bool multicast>
TN_DEVICE void tn_load_box(void *shared, const void *map, tn_mbarrier *barrier, int x, int y, int z,
                           unsigned short blocks = 0, bool = false) {
    twin_load(shared, twin_map(map, 3, false), barrier, {x, y, z}, {},
              multicast ? blocks : 1u << twin->thread->cluster_rank);
}

TN_DEVICE void tn_load_area(void *shared, const void *map, tn_mbarrier *barrier, int c, int w,
                            int h, int n) {
    twin_load(shared, twin_map(map, 4, false), barrier, {c, w, h, n}, {},
              1u << twin->thread->cluster_rank);
}

TN_DEVICE void tn_fence_for_copy_engine() {}

TWIN_OUT_OF_LINE void tn_store_box(const void *map, const void *shared, int x, int y, int z) {
    twin_hopper_thread &self = twin_self();
    if (self.store_count == 32) twin->fault("too many stores are pending");
    self.stores[self.store_count++] = {
        (const twin_tensor_map *)map, (const unsigned char *)shared, {x, y, z}};
}

TWIN_OUT_OF_LINE void twin_finish_stores(unsigned pending) {
    twin_hopper_thread &self = twin_self();
    while (self.store_count > pending) {
        twin_store store = self.stores[0];
        for (unsigned row = 0; row < store.map->box[1]; row++, store.at[1]++)
            twin_move_row(store.map, store.shared, twin->thread->cluster_rank, row, store.at, true);
        __builtin_memmove(self.stores, self.stores + 1, --self.store_count * sizeof store);
    }
}

template <int pending> TN_DEVICE void tn_wait_for_stores() {
    twin_finish_stores(pending);
}

TWIN_OUT_OF_LINE void tn_store_matrices(void *row, const unsigned (&r)[4]) {
    twin_matrix_load record = {twin_place(row, twin->thread->cluster_rank, 16, 16), (unsigned *)r};
    twin_operation *store = [](void *const *records) {
        twin_matrix_load *const *lanes = (twin_matrix_load *const *)records;
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 4; i++)
                ((unsigned *)lanes[8 * i + lane / 4]->row)[lane % 4] = lanes[lane]->result[i];
    };
    twin->meet(TWIN_WARP, store, &record);
}

// ---- wgmma ----

template <int row_bytes>
TN_DEVICE unsigned long long tn_describe_rows(const void *shared, unsigned long long group_bytes) {
    return (twin_place(shared, twin->thread->cluster_rank, 256, 1024) - tn_shared()) / 16 |
           group_bytes / 16 << 32 | (3ull - row_bytes / 64) << 62;
}

TN_DEVICE unsigned long long tn_describe(const void *shared,
                                         unsigned long long panel_bytes = 8192) {
    return tn_describe_rows<128>(shared, 1024) | panel_bytes / 16 << 16;
}

// Where an operand has a byte of a row. An N-major operand's rows go on in the next panel.
TN_DEVICE unsigned twin_operand(unsigned long long descriptor, unsigned row, unsigned byte) {
    unsigned row_bytes = 256 >> (descriptor >> 62);
    unsigned chunks = (descriptor & 0x3fff) + byte / 128 * (descriptor >> 16 & 0x3fff) +
                      row / 8 * (descriptor >> 32 & 0x3fff);
    unsigned at = twin_swizzle(16 * chunks + row % 8 * row_bytes + byte % 128, row_bytes);
    if (at >= twin->shared_bytes) twin->fault("wgmma reads outside shared memory, at %u", at);
    return at;
}

// The 32 bytes of an operand's row that one product takes.
TN_DEVICE void twin_read_row(void *to, unsigned long long descriptor, unsigned row) {
    for (unsigned byte = 0; byte < 32; byte += 16)
        __builtin_memcpy((char *)to + byte, tn_shared() + twin_operand(descriptor, row, byte), 16);
}

// This thread's share of a product.
#ifdef TN_CODE_TYPES
template <int count, bool bfloat, bool n_major, typename T>
static void twin_multiply(const twin_product &product) {
    unsigned lane = twin->thread->number % 32, row = twin->thread->number / 32 % 4 * 16 + lane / 4;
    unsigned char bytes[32];
    float left[2][32];
    for (unsigned lower = 0; lower < 2; lower++) {
        twin_read_row(bytes, product.a, row + 8 * lower);
        for (unsigned k = 0; k < 32; k++) left[lower][k] = twin_code<0>(bytes[k]);
    }
    for (unsigned i = 0; i < count / 2; i++) {
        T *sums = (T *)product.sums + i / 2 * 4 + i % 2, upper = sums[0], lower = sums[2];
        twin_read_row(bytes, product.b, i / 2 * 8 + lane % 4 * 2 + i % 2);
        for (unsigned k = 0; k < 32; k++) {
            float b = twin_code<1>(bytes[k]);
            upper += (T)(left[0][k] * b);
            lower += (T)(left[1][k] * b);
        }
        sums[0] = upper;
        sums[2] = lower;
    }
}
#elif TN_FLOATS
template <int count, bool bfloat, bool n_major, typename T>
static void twin_multiply(const twin_product &product) {
    unsigned lane = twin->thread->number % 32, row = twin->thread->number / 32 % 4 * 16 + lane / 4;
    unsigned upper[8], lower[8], even[8], odd[8];
    twin_read_row(upper, product.a, row);
    twin_read_row(lower, product.a, row + 8);
    for (unsigned tile = 0; tile < count / 4; tile++) {
        twin_read_row(even, product.b, tile * 8 + lane % 4 * 2);
        twin_read_row(odd, product.b, tile * 8 + lane % 4 * 2 + 1);
        twin_floats sums;
        __builtin_memcpy(&sums, product.sums + 4 * tile, sizeof sums);
        for (unsigned k = 0; k < 8; k++)
            sums += (twin_floats)(twin_words{upper[k], upper[k], lower[k], lower[k]} & 0xffffe000) *
                    (twin_floats)(twin_words{even[k], odd[k], even[k], odd[k]} & 0xffffe000);
        __builtin_memcpy(product.sums + 4 * tile, &sums, sizeof sums);
    }
}
#else
#ifndef TN_A_M_MAJOR
#define TN_A_M_MAJOR 0
#endif
// The 16 elements along the depth, for one row of a product or one column.
template <bool is_across>
TN_DEVICE void twin_read_depth(unsigned short (&to)[16], unsigned long long operand, unsigned at) {
    if (!is_across) twin_read_row(to, operand, at);
    for (unsigned k = 0; is_across && k < 16; k++)
        __builtin_memcpy(&to[k], tn_shared() + twin_operand(operand, k, 2 * at), 2);
}

template <int count, bool bfloat, bool n_major, typename T>
static void twin_multiply(const twin_product &product) {
    unsigned lane = twin->thread->number % 32, row = twin->thread->number / 32 % 4 * 16 + lane / 4;
    unsigned short upper[16], lower[16], even[16], odd[16];
    twin_read_depth<TN_A_M_MAJOR>(upper, product.a, row);
    twin_read_depth<TN_A_M_MAJOR>(lower, product.a, row + 8);
    twin_floats left[16];
    for (unsigned k = 0; k < 16; k++)
        left[k] = twin_widen(twin_words{upper[k], upper[k], lower[k], lower[k]}, bfloat);
    for (unsigned tile = 0; tile < count / 4; tile++) {
        twin_read_depth<n_major>(even, product.b, tile * 8 + lane % 4 * 2);
        twin_read_depth<n_major>(odd, product.b, tile * 8 + lane % 4 * 2 + 1);
        twin_floats sums;
        __builtin_memcpy(&sums, product.sums + 4 * tile, sizeof sums);
        for (unsigned k = 0; k < 16; k++)
            sums += left[k] * twin_widen(twin_words{even[k], odd[k], even[k], odd[k]}, bfloat);
        __builtin_memcpy(product.sums + 4 * tile, &sums, sizeof sums);
    }
}
#endif

TN_DEVICE void tn_begin_products() {
    tn_warp_barrier();
}

template <int count, bool bfloat, bool n_major, typename T>
TWIN_OUT_OF_LINE void tn_wgmma(T (&sums)[count], unsigned long long a, unsigned long long b) {
    twin_hopper_thread &self = twin_self();
    if (self.product_count == TWIN_MOST_PENDING) twin->fault("too many products are pending");
    self.products[self.product_count++] = {(float *)sums, a, b, self.open_group,
                                           twin_multiply<count, bfloat, n_major, T>};
}

TN_DEVICE void tn_commit_products() {
    twin_self().open_group++;
}

template <int pending> TN_DEVICE void tn_wait_for_products() {
    twin_hopper_thread &self = twin_self();
    unsigned done = 0;
    for (; done < self.product_count && self.open_group - self.products[done].group > pending;
         done++)
        self.products[done].run(self.products[done]);
    self.product_count -= done;
    __builtin_memmove(self.products, self.products + done,
                      self.product_count * sizeof(twin_product));
    tn_warp_barrier();
}
