// What the radix sorts share. They order by one byte of the keys at a time, from the lowest, and
// each such pass is stable. A block holds a tile, in which each warp has TN_KEYS runs of 32 items.
// A short tile is filled up with the greatest key, which stays behind the row's own.
#pragma once
#include "sort.cuh"

constexpr int BINS = 256, LANE_BINS = BINS / 32, KEY_BYTES = sizeof(tn_key);
constexpr int WARPS = TN_THREADS / 32, TILE = TN_THREADS * TN_KEYS;

TN_DEVICE unsigned digit_of(tn_key key, unsigned pass) {
    return (unsigned)(key >> 8 * pass) % BINS;
}

// Where in the tile this thread's item lies.
TN_DEVICE unsigned place_of(int item) {
    return (threadIdx.x / 32 * TN_KEYS + item) * 32 + threadIdx.x % 32;
}

// Each lane has LANE_BINS consecutive counts, and gets for each the sum of all before it.
template <typename T> TN_DEVICE void sum_earlier_bins(T (&counts)[LANE_BINS]) {
    T total = 0;
#pragma unroll
    for (int i = 0; i < LANE_BINS; i++) total += counts[i];
    T before = tn_sum_of_lower_lanes(total);
#pragma unroll
    for (int i = 0; i < LANE_BINS; i++) {
        const T own = counts[i];
        counts[i] = before;
        before += own;
    }
}

struct tn_ranking {
    tn_item items[TILE];
    unsigned of_warps[WARPS][BINS], totals[BINS];
    tn_count moves[BINS]; // from a digit's places in the tile to those in the row
};

// The lanes that have the same digit.
TN_DEVICE unsigned peers_of(unsigned digit) {
    unsigned peers = ~0u;
#pragma unroll
    for (int bit = 0; bit < 8; bit++) {
        const bool is_set = digit >> bit & 1;
        peers &= tn_ballot(is_set) ^ (is_set ? 0 : ~0u);
    }
    return peers;
}

// Puts the items into shared memory, in order of their digits, and leaves in `starts` where each of
// this lane's digits begins. A barrier must follow before they are read.
TN_DEVICE void order_by_digit(const tn_item (&items)[TN_KEYS], unsigned pass, tn_ranking &shared,
                              unsigned (&starts)[LANE_BINS]) {
    const unsigned lane = threadIdx.x % 32;
    unsigned *bins = shared.of_warps[threadIdx.x / 32], ranks[TN_KEYS];
#pragma unroll
    for (int i = 0; i < LANE_BINS; i++) bins[32 * i + lane] = 0;
    tn_warp_barrier();
#pragma unroll
    for (int i = 0; i < TN_KEYS; i++) {
        const unsigned digit = digit_of(items[i].key, pass), peers = peers_of(digit);
        const unsigned leader = 31 - __clz(peers), lower = __popc(peers & ((1u << lane) - 1));
        const unsigned earlier = lane == leader ? tn_atomic_add(bins + digit, lower + 1) : 0;
        ranks[i] = tn_shuffle(earlier, leader) + lower;
    }
    tn_barrier();
    for (int digit = threadIdx.x; digit < BINS; digit += TN_THREADS) {
        unsigned total = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            const unsigned own = shared.of_warps[warp][digit];
            shared.of_warps[warp][digit] = total;
            total += own;
        }
        shared.totals[digit] = total;
    }
    tn_barrier();
    typedef tn_vector<unsigned, LANE_BINS> lane_bins;
    const lane_bins totals = ((const lane_bins *)shared.totals)[lane];
    lane_bins own = ((const lane_bins *)bins)[lane];
#pragma unroll
    for (int i = 0; i < LANE_BINS; i++) starts[i] = totals.at[i];
    sum_earlier_bins(starts);
#pragma unroll
    for (int i = 0; i < LANE_BINS; i++) own.at[i] += starts[i];
    ((lane_bins *)bins)[lane] = own;
    tn_warp_barrier();
#pragma unroll
    for (int i = 0; i < TN_KEYS; i++)
        shared.items[bins[digit_of(items[i].key, pass)] + ranks[i]] = items[i];
}

// `source` is NULL for the input itself. No load is conditional, so that all are under way
// together.
TN_DEVICE void fetch_tile(const tn_arguments *args, const tn_item *source, tn_count row,
                          tn_count first, tn_item (&items)[TN_KEYS]) {
    if (source) {
#pragma unroll
        for (int i = 0; i < TN_KEYS; i++)
            items[i] = source[min(first + place_of(i), TN_LENGTH - 1)];
    } else {
#pragma unroll
        for (int i = 0; i < TN_KEYS; i++) {
            const tn_count at = min(first + place_of(i), TN_LENGTH - 1);
            items[i] = {tn_key_at(args, row * TN_LENGTH + at), at};
        }
    }
#pragma unroll
    for (int i = 0; i < TN_KEYS; i++)
        if (first + place_of(i) >= TN_LENGTH) items[i].key = (tn_key)-1;
}
