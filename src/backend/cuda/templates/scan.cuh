// A scan whose order of combining depends only on the sizes. TN_DEPTH threads share a line, each
// with TN_ITEMS consecutive elements a round, and TN_WIDTH neighbouring lines lie side by side in a
// warp. Long lines are cut into segments: a first launch finds each one's total, and the one that
// TN_WRITES starts each from the totals before it. With TN_HAS_VECTORS, a thread's elements are
// whole, adjacent and aligned.

struct tn_prefix {
    tn_element before, total;
};

// Combines one value from each of a line's threads, of which this is number `place`. Successive
// calls take the halves of shared memory in turn.
TN_DEVICE tn_prefix tn_scan_threads(const tn_arguments *args, tn_element value, unsigned place,
                                    unsigned &half) {
    const unsigned width = TN_WIDTH, depth = TN_DEPTH, lane = threadIdx.x % 32;
    const unsigned in_warp = min(depth, 32 / width), own = place % in_warp;
#pragma unroll
    for (unsigned distance = 1; distance < 32; distance *= 2) {
        if (distance >= in_warp) break;
        const tn_element earlier = tn_shuffle(value, (lane - distance * width) % 32);
        if (own >= distance) value = tn_combine(earlier, value);
    }
    const tn_element before = tn_shuffle(value, (lane - width) % 32), none = tn_neutral(args, 0);
    if (in_warp == depth)
        return {own ? before : none, tn_shuffle(value, lane + (depth - 1 - own) * width)};

    const unsigned warp = place / in_warp;
    tn_element *totals = (tn_element *)tn_shared() + (half ^= 1) * TN_THREADS +
                         (threadIdx.x / 32 - warp) * width + lane % width;
    if (own == in_warp - 1) totals[warp * width] = value;
    tn_barrier();
    tn_prefix prefix = {none, none};
#pragma unroll
    for (unsigned other = 0; other < TN_THREADS / 32; other++) {
        if (other >= depth / in_warp) break;
        if (other == warp) prefix.before = own ? tn_combine(prefix.total, before) : prefix.total;
        prefix.total = tn_combine(prefix.total, totals[other * width]);
    }
    return prefix;
}

// Those from `own` on in a line that starts at `base`, and neutral ones from `end` on.
TN_DEVICE void tn_fetch_items(const tn_arguments *args, tn_count base, tn_count own, tn_count end,
                              tn_element (&items)[TN_ITEMS]) {
#ifdef TN_HAS_VECTORS
#pragma unroll
    for (int i = 0; i < TN_ITEMS; i++) items[i] = tn_neutral(args, 0);
    if (own < end) tn_inputs(args, base + own, items);
#else
#pragma unroll
    for (int i = 0; i < TN_ITEMS; i++)
        items[i] =
            own + i < end ? tn_input(args, base + (own + i) * TN_INNER) : tn_neutral(args, 0);
#endif
}

TN_DEVICE void tn_store_items(const tn_arguments *args, tn_count base, tn_count own, tn_count end,
                              const tn_element (&items)[TN_ITEMS]) {
#ifdef TN_HAS_VECTORS
    if (own < end) tn_outputs(args, base + own, items);
#else
#pragma unroll
    for (int i = 0; i < TN_ITEMS; i++)
        if (own + i < end) tn_output(args, base + (own + i) * TN_INNER, items[i]);
#endif
}

TN_KERNEL(TN_THREADS, 4) {
    const unsigned width = TN_WIDTH, depth = TN_DEPTH, place = threadIdx.x / width % depth;
    const tn_count line = (tn_count)blockIdx.x * (TN_THREADS / depth) +
                          threadIdx.x / (width * depth) * width + threadIdx.x % width;
    const tn_count base = line / TN_INNER * TN_LENGTH * TN_INNER + line % TN_INNER;
    const tn_count round = depth * TN_ITEMS, rounds = (TN_LENGTH + round - 1) / round;
    const tn_count segment = (rounds + gridDim.y - 1) / gridDim.y * round;
    // The first launch goes backwards, and so leaves in the cache what the second starts with.
    const unsigned number = TN_WRITES ? blockIdx.y : gridDim.y - 1 - blockIdx.y;
    const tn_count first = number * segment, end = min(first + segment, TN_LENGTH);
    const bool present = line < TN_LINES;
    const tn_count own_end = present ? end : 0;
    tn_element *totals = (tn_element *)TN_WORKSPACE;
    tn_element carry = tn_neutral(args, 0);
    unsigned half = 0;
    tn_wait_for_previous();
    tn_release_next();

#if TN_WRITES
    tn_element items[TN_ITEMS], next[TN_ITEMS];
    tn_fetch_items(args, base, first + place * TN_ITEMS, own_end, next);
    if (number > 0) {
        for (unsigned earlier = place; present && earlier < number; earlier += depth)
            carry = tn_combine(carry, totals[earlier * TN_LINES + line]);
        carry = tn_scan_threads(args, carry, place, half).total;
    }
    for (tn_count start = first; start < end; start += round) {
        const tn_count own = start + place * TN_ITEMS;
#pragma unroll
        for (int i = 0; i < TN_ITEMS; i++)
            items[i] = i ? tn_combine(items[i - 1], next[i]) : next[0];
        tn_fetch_items(args, base, own + round, own_end, next);
        const tn_prefix prefix = tn_scan_threads(args, items[TN_ITEMS - 1], place, half);
        const tn_element before = tn_combine(carry, prefix.before);
#pragma unroll
        for (int i = 0; i < TN_ITEMS; i++) items[i] = tn_combine(before, items[i]);
        tn_store_items(args, base, own, own_end, items);
        carry = tn_combine(carry, prefix.total);
    }
#else
#ifdef TN_HAS_VECTORS
#pragma unroll 4
    for (tn_count at = first + place * TN_ITEMS; at < own_end; at += round) {
        tn_element items[TN_ITEMS];
        tn_inputs(args, base + at, items);
#pragma unroll
        for (int i = 0; i < TN_ITEMS; i++) carry = tn_combine(carry, items[i]);
    }
#else
#pragma unroll 8
    for (tn_count at = first + place; at < own_end; at += depth)
        carry = tn_combine(carry, tn_input(args, base + at * TN_INNER));
#endif
    carry = tn_scan_threads(args, carry, place, half).total;
    if (present && place == 0) totals[number * TN_LINES + line] = carry;
#endif
}
