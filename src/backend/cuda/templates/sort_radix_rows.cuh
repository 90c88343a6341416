// A block sorts a row that fits in one tile.
#include "sort_radix.cuh"

TN_KERNEL(TN_THREADS, 768 / TN_THREADS) {
    tn_ranking &shared = *(tn_ranking *)tn_shared();
    tn_item items[TN_KEYS];
    tn_wait_for_previous();
    fetch_tile(args, nullptr, blockIdx.x, 0, items);
    tn_release_next();
#pragma unroll 1
    for (unsigned pass = 0; pass < KEY_BYTES; pass++) {
        unsigned starts[LANE_BINS];
        order_by_digit(items, pass, shared, starts);
        tn_barrier();
#pragma unroll
        for (int i = 0; i < TN_KEYS; i++) items[i] = shared.items[place_of(i)];
    }
#pragma unroll
    for (int i = 0; i < TN_KEYS; i++)
        if (place_of(i) < TN_COUNT) tn_put_sorted(args, blockIdx.x, place_of(i), items[i]);
}
