// Keeps the TN_COUNT items that come first of each tile, in the order that they had. A block finds
// the last key that it keeps a byte at a time, by counting. Passes follow each other until a row is
// one tile, whose items are then all that has to be sorted.
//
// A row has TN_ITEMS, which the first pass makes of the input. A short tile is filled up with the
// greatest key; that comes after the row's own, which are enough.
#include "sort.cuh"

constexpr int BINS = 256, LANE_BINS = BINS / 32;

// The keys that are kept: all below `key`, and the first `ties` that equal it.
struct tn_limit {
    tn_key key;
    unsigned ties;
};

// Gives the limit one more byte. Every warp does so for itself.
TN_DEVICE void narrow_down(tn_limit &limit, const unsigned *bins, int shift) {
    const int lane = threadIdx.x % 32;
    const auto own = ((const tn_vector<unsigned, LANE_BINS> *)bins)[lane];
    unsigned total = 0;
#pragma unroll
    for (int i = 0; i < LANE_BINS; i++) total += own.at[i];
    unsigned before = tn_sum_of_lower_lanes(total), found = 0;
    const int holder = __ffs(tn_ballot(before + total >= limit.ties)) - 1;
#pragma unroll
    for (int i = 0; i < LANE_BINS; before += own.at[i++])
        if (before < limit.ties) found = before * BINS + lane * LANE_BINS + i;
    found = tn_shuffle(found, holder);
    limit = {limit.key | (tn_key)(found % BINS) << shift, limit.ties - found / BINS};
}

TN_DEVICE tn_limit find_limit(const tn_key (&keys)[TN_KEYS], unsigned count, unsigned *bins) {
    tn_limit limit = {0, count};
#pragma unroll
    for (int shift = 8 * sizeof(tn_key) - 8; shift >= 0; shift -= 8, bins += BINS) {
#pragma unroll
        for (int i = 0; i < TN_KEYS; i++)
            if ((keys[i] ^ limit.key) >> shift < BINS)
                tn_atomic_add(bins + (keys[i] >> shift) % BINS, 1u);
        tn_barrier();
        narrow_down(limit, bins, shift);
    }
    return limit;
}

TN_KERNEL(TN_THREADS, 1) {
    constexpr unsigned TILE = TN_THREADS * TN_KEYS, TIE = 1 << 16; // counts of ties are shifted
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const tn_count items = TN_ITEMS, tiles = (items + TILE - 1) / TILE;
    const tn_count row = blockIdx.x / tiles, tile = blockIdx.x % tiles;
    const tn_count first = tile * TILE + warp * 32 * TN_KEYS + lane;
    unsigned *counts = (unsigned *)tn_shared(), *bins = counts + 32;
    for (int i = threadIdx.x; i < 32 + (int)sizeof(tn_key) * BINS; i += TN_THREADS) counts[i] = 0;
    tn_wait_for_previous();

    const tn_item *source = tn_sifted_row(args, TN_SOURCE, row);
    tn_key keys[TN_KEYS];
#pragma unroll
    for (int i = 0; i < TN_KEYS; i++) {
        const tn_count at = min(first + 32 * i, items - 1);
        keys[i] = TN_IS_FIRST ? tn_key_at(args, row * items + at) : source[at].key;
        if (at != first + 32 * i) keys[i] = (tn_key)-1;
    }
    tn_release_next();
    tn_barrier();
    const tn_limit limit = find_limit(keys, (unsigned)TN_COUNT, bins);

    unsigned own = 0;
#pragma unroll
    for (int i = 0; i < TN_KEYS; i++) own += keys[i] == limit.key ? TIE : keys[i] < limit.key;
    own += tn_sum_of_lower_lanes(own);
    if (lane == 31) counts[warp] = own;
    tn_barrier();
    unsigned before = tn_shuffle(tn_sum_of_lower_lanes(counts[lane]), warp);

    tn_item *kept = tn_sifted_row(args, tiles == 1 ? 2 : 1 - TN_SOURCE, row) + tile * TN_COUNT;
#pragma unroll
    for (int i = 0; i < TN_KEYS; i++) {
        const unsigned less = tn_ballot(keys[i] < limit.key),
                       ties = tn_ballot(keys[i] == limit.key);
        if (!(less | ties)) continue;
        const unsigned lower = (1u << lane) - 1;
        const unsigned passed = before + __popc(less & lower) + __popc(ties & lower) * TIE;
        const tn_count at = first + 32 * i;
        if (keys[i] < limit.key || (keys[i] == limit.key && passed / TIE < limit.ties))
            kept[passed % TIE + min(passed / TIE, limit.ties)] = {
                keys[i], TN_IS_FIRST || at >= items ? at : source[at].position};
        before += __popc(less) + __popc(ties) * TIE;
    }
}
