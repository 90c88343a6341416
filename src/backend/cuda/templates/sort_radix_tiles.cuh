// A pass over rows of several tiles is three launches: TN_PHASE 0 counts each tile's digits, 1 sums
// those along the row, and 2 moves the items. The first pass also counts, for each byte, where it
// differs from that of the row's first key. A byte that never does needs no pass.
#include "sort_radix.cuh"

constexpr int TALLIES = BINS + 8;

TN_DEVICE tn_count count_tiles(const tn_arguments *args) {
    return (TN_LENGTH + TILE - 1) / TILE;
}

// One count for each tile, and then their total.
TN_DEVICE tn_count *tally_of(const tn_arguments *args, tn_count row, unsigned tally) {
    return (tn_count *)tn_row_in_area(args, TN_AREAS, 0) +
           ((unsigned long long)row * TALLIES + tally) * (count_tiles(args) + 1);
}

// A bit for each pass that the row needs. Only the first is known before it has been summed.
TN_DEVICE unsigned passes_of(const tn_arguments *args, tn_count row) {
    if (TN_PASS == 0 && TN_PHASE < 2) return 1;
    unsigned passes = 1;
#pragma unroll
    for (int byte = 1; byte < KEY_BYTES; byte++)
        passes |= (tally_of(args, row, BINS + byte)[count_tiles(args)] != 0) << byte;
    return passes;
}

// Where the items lie after these passes.
TN_DEVICE tn_item *row_after(const tn_arguments *args, tn_count row, unsigned passes) {
    return passes ? tn_row_in_area(args, __popc(passes) % 2, row) : nullptr;
}

#if TN_PHASE == 1
// TN_SPAN lanes take a tally.
TN_KERNEL(TN_THREADS, 4) {
    constexpr int BATCH = 8;
    const unsigned span = TN_SPAN, member = threadIdx.x % span, lane = threadIdx.x % 32;
    const tn_count number = (tn_count)blockIdx.x * (TN_THREADS / span) + threadIdx.x / span;
    const tn_count row = number / TALLIES, tiles = count_tiles(args);
    const unsigned tally = number % TALLIES;
    tn_wait_for_previous();
    tn_release_next();
    const bool works =
        row < TN_ROWS && (TN_PASS == 0 || tally < BINS) && passes_of(args, row) >> TN_PASS & 1;
    if (!tn_ballot(works)) return;
    tn_count *counts = tally_of(args, works ? row : 0, tally), total = 0;
    for (tn_count start = 0; start < tiles; start += BATCH * span) {
        tn_count own[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const tn_count at = start + i * span + member;
            own[i] = works && at < tiles ? counts[at] : 0;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (start + i * span >= tiles) break;
            const tn_count lower = tn_sum_of_lower_lanes(own[i]), at = start + i * span + member;
            const tn_count before = lower - tn_shuffle(lower, lane - member);
            if (works && at < tiles) counts[at] = total + before;
            total += tn_shuffle(before + own[i], lane - member + span - 1);
        }
    }
    if (works && member == 0) counts[tiles] = total;
}
#else
TN_DEVICE void count_digits(const tn_arguments *args, tn_count row, tn_count tile,
                            const tn_item (&items)[TN_KEYS]) {
    unsigned *bins = (unsigned *)tn_shared();
    for (int i = threadIdx.x; i < TALLIES; i += TN_THREADS) bins[i] = 0;
    tn_barrier();
    const tn_key first = TN_PASS == 0 ? tn_key_at(args, row * TN_LENGTH) : 0;
    tn_key differences = 0;
#pragma unroll
    for (int i = 0; i < TN_KEYS; i++) {
        if (tile * TILE + place_of(i) >= TN_LENGTH) break;
        tn_atomic_add(bins + digit_of(items[i].key, TN_PASS), 1u);
        differences |= items[i].key ^ first;
    }
    for (int byte = 1; byte < KEY_BYTES && TN_PASS == 0; byte++)
        if (digit_of(differences, byte)) tn_atomic_add(bins + BINS + byte, 1u);
    tn_barrier();
    for (int i = threadIdx.x; i < (TN_PASS == 0 ? TALLIES : BINS); i += TN_THREADS)
        tally_of(args, row, i)[tile] = bins[i];
}

// `target` is NULL in the last pass.
TN_DEVICE void move_items(const tn_arguments *args, tn_count row, tn_count tile,
                          const tn_item (&items)[TN_KEYS], tn_item *target) {
    static_assert(TN_THREADS == BINS, "a thread fetches the tally of one digit");
    tn_ranking &shared = *(tn_ranking *)tn_shared();
    const tn_count *tally = tally_of(args, row, threadIdx.x), in_earlier_tiles = tally[tile];
    shared.moves[threadIdx.x] = tally[count_tiles(args)];
    unsigned starts[LANE_BINS];
    order_by_digit(items, TN_PASS, shared, starts);
    if (threadIdx.x < 32) {
        tn_count *moves = shared.moves + threadIdx.x * LANE_BINS, in_row[LANE_BINS];
#pragma unroll
        for (int i = 0; i < LANE_BINS; i++) in_row[i] = moves[i];
        sum_earlier_bins(in_row);
#pragma unroll
        for (int i = 0; i < LANE_BINS; i++) moves[i] = in_row[i] - starts[i];
    }
    tn_barrier();
    shared.moves[threadIdx.x] += in_earlier_tiles;
    tn_barrier();
#pragma unroll
    for (int i = 0; i < TN_KEYS; i++) {
        const unsigned place = i * TN_THREADS + threadIdx.x;
        const tn_item item = shared.items[place];
        const tn_count rank = shared.moves[digit_of(item.key, TN_PASS)] + place;
        if (tile * TILE + place >= TN_LENGTH) continue;
        if (target)
            target[rank] = item;
        else if (rank < TN_COUNT)
            tn_put_sorted(args, row, rank, item);
    }
}

TN_KERNEL(TN_THREADS, 3) {
    // Each launch starts with what the last one left in the cache.
    const tn_count block = TN_PHASE == 0 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const tn_count row = block / count_tiles(args), tile = block % count_tiles(args);
    tn_wait_for_previous();
    tn_release_next();
    const unsigned passes = passes_of(args, row), own = 1u << TN_PASS;
    if (!(passes & own)) return;
    tn_item items[TN_KEYS];
    fetch_tile(args, row_after(args, row, passes & (own - 1)), row, tile * TILE, items);
    if (TN_PHASE == 0)
        count_digits(args, row, tile, items);
    else
        move_items(args, row, tile, items,
                   passes < 2 * own ? nullptr : row_after(args, row, passes & (2 * own - 1)));
}
#endif
