// A bitonic sort with one item to a thread. A tile is TN_SPAN threads, so short rows share a block.
#include "sort.cuh"

TN_KERNEL(TN_THREADS, 2) {
    const unsigned span = TN_SPAN, lane = threadIdx.x % span;
    const tn_count tiles = (TN_LENGTH + TN_THREADS - 1) / TN_THREADS;
    const tn_count number = (tn_count)blockIdx.x * (TN_THREADS / span) + threadIdx.x / span;
    const tn_count row = number / tiles, tile = number % tiles;
    const tn_count at = tile * span + lane;
    const bool present = row < TN_ROWS && at < TN_LENGTH;
    tn_item item = {(tn_key)-1, (tn_count)-1};
    tn_wait_for_previous();
#ifdef TN_SIFTED_ROOM
    if (present) item = tn_sifted_row(args, 2, row)[at];
#else
    if (present) item = {tn_key_at(args, row * TN_LENGTH + at), at};
#endif
    tn_release_next();

    unsigned half = 0;
#pragma unroll
    for (unsigned size = 2; size <= TN_THREADS; size *= 2) {
        if (size > span) break;
#pragma unroll
        for (unsigned stride = size / 2; stride > 0; stride /= 2) {
            tn_item other;
            if (stride < 32) {
                other = {tn_shuffle_xor(item.key, stride), tn_shuffle_xor(item.position, stride)};
            } else {
                tn_item *shared = (tn_item *)tn_shared() + (half ^= 1) * TN_THREADS;
                shared[threadIdx.x] = item;
                tn_barrier();
                other = shared[threadIdx.x ^ stride];
            }
            const bool keeps_first = !(lane & stride) == !(lane & size);
            if (tn_precedes(other, item) == keeps_first) item = other;
        }
    }

    if (!present || lane >= TN_COUNT) return;
    if (tiles == 1)
        tn_put_sorted(args, row, lane, item);
    else
        tn_row_in_area(args, 0, row)[tile * min(TN_COUNT, (tn_count)TN_THREADS) + lane] = item;
}
