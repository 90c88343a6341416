// In place of sort_tiles.cuh where few items are wanted: a warp takes the least out of its tile,
// again and again. The tile is 32 runs of 32 keys, and lane r knows the least that is left in run
// r.
#include "sort.cuh"

constexpr int TILE = 1024, PITCH = 33;
constexpr tn_key GREATEST = (tn_key)-1;

TN_DEVICE tn_key least_key(tn_key key) {
    const unsigned high = (unsigned)(key >> (8 * sizeof key - 32)), least = tn_least_in_warp(high);
    if (sizeof key == 4) return least;
    return (unsigned long long)least << 32 | tn_least_in_warp(high == least ? (unsigned)key : ~0u);
}

TN_DEVICE int first_lane(bool vote) {
    return __ffs(tn_ballot(vote)) - 1;
}

TN_KERNEL(TN_THREADS, 2) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const tn_count tiles = (TN_LENGTH + TILE - 1) / TILE;
    const tn_count number = (tn_count)blockIdx.x * (TN_THREADS / 32) + warp;
    const tn_count row = number / tiles, tile = number % tiles;
    tn_wait_for_previous();
    tn_release_next();
    if (row >= TN_ROWS) return;

    tn_key *keys = (tn_key *)tn_shared() + warp * 32 * PITCH;
    const int length = (int)min(TN_LENGTH - tile * TILE, (tn_count)TILE);
    unsigned left = 0; // bit r: this lane's key in run r is still there
#pragma unroll 16
    for (int run = 0; run < 32; run++) {
        const bool present = 32 * run + lane < length;
        const tn_count at = row * TN_LENGTH + tile * TILE + (present ? 32 * run + lane : 0);
        const tn_key key = tn_key_at(args, at);
        keys[run * PITCH + lane] = present ? key : GREATEST;
        left |= (unsigned)present << run;
    }
    tn_warp_barrier();
    tn_key own = GREATEST;
#pragma unroll
    for (int i = 0; i < 32; i++) own = min(own, keys[lane * PITCH + i]);
    bool has_any = 32 * lane < length;

    for (int rank = 0; rank < (int)min(TN_COUNT, (tn_count)length); rank++) {
        const tn_key least = least_key(own);
        const int run = first_lane(has_any && own == least);
        const tn_key key = keys[run * PITCH + lane];
        if (lane == first_lane(left >> run & 1 && key == least)) {
            left &= ~(1u << run);
            const tn_item item = {key, tile * TILE + 32 * run + lane};
            if (tiles == 1)
                tn_put_sorted(args, row, rank, item);
            else
                tn_row_in_area(args, 0, row)[tile * TN_COUNT + rank] = item;
        }
        const bool stays = left >> run & 1, any_stays = tn_ballot(stays);
        const tn_key next = least_key(stays ? key : GREATEST);
        if (lane == run) {
            own = next;
            has_any = any_stays;
        }
    }
}
