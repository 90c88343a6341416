// A scan whose order of combining depends only on the sizes. TN_DEPTH threads share a line, each
// with TN_ITEMS consecutive elements a round, and TN_WIDTH neighbouring lines lie side by side in a
// warp. Long lines are cut into segments: a first launch finds each one's total, and the one that
// TN_WRITES starts each from the totals before it.

struct tn_prefix {
    tn_element before, total;
};

// Combines one value from each of a line's threads, of which this is number `place`.
TN_DEVICE tn_prefix tn_scan_threads(const tn_arguments *args, tn_element value, unsigned place) {
    const unsigned width = TN_WIDTH, depth = TN_DEPTH;
    tn_element *shared = (tn_element *)tn_shared() + threadIdx.x, *other = shared + TN_THREADS;
    tn_barrier();
    *shared = value;
    tn_barrier();
    for (unsigned distance = 1; distance < depth; distance *= 2) {
        if (place >= distance) value = tn_combine(*(shared - distance * width), value);
        tn_element *read = shared;
        *(shared = other) = value;
        other = read;
        tn_barrier();
    }
    return {place ? *(shared - width) : tn_neutral(args, 0), shared[(depth - 1 - place) * width]};
}

TN_KERNEL(TN_THREADS, 4) {
    const unsigned width = TN_WIDTH, depth = TN_DEPTH, place = threadIdx.x / width % depth;
    const tn_count line = (tn_count)blockIdx.x * (TN_THREADS / depth) +
                          threadIdx.x / (width * depth) * width + threadIdx.x % width;
    const tn_count base = line / TN_INNER * TN_LENGTH * TN_INNER + line % TN_INNER;
    const tn_count round = depth * TN_ITEMS, rounds = (TN_LENGTH + round - 1) / round;
    const tn_count segment = (rounds + gridDim.y - 1) / gridDim.y * round;
    const tn_count first = blockIdx.y * segment, end = min(first + segment, TN_LENGTH);
    const bool present = line < TN_LINES;
    tn_element *totals = (tn_element *)TN_WORKSPACE;
    tn_element carry = tn_neutral(args, 0);
    tn_wait_for_previous();
    tn_release_next();

#if TN_WRITES
    if (blockIdx.y > 0) {
        for (unsigned earlier = place; present && earlier < blockIdx.y; earlier += depth)
            carry = tn_combine(carry, totals[earlier * TN_LINES + line]);
        carry = tn_scan_threads(args, carry, place).total;
    }
    for (tn_count start = first; start < end; start += round) {
        const tn_count own = start + place * TN_ITEMS;
        tn_element items[TN_ITEMS];
#pragma unroll
        for (int i = 0; i < TN_ITEMS; i++)
            items[i] = present && own + i < end ? tn_input(args, base + (own + i) * TN_INNER)
                                                : tn_neutral(args, 0);
#pragma unroll
        for (int i = 1; i < TN_ITEMS; i++) items[i] = tn_combine(items[i - 1], items[i]);
        const tn_prefix prefix = tn_scan_threads(args, items[TN_ITEMS - 1], place);
        const tn_element before = tn_combine(carry, prefix.before);
#pragma unroll
        for (int i = 0; i < TN_ITEMS; i++)
            if (present && own + i < end)
                tn_output(args, base + (own + i) * TN_INNER, tn_combine(before, items[i]));
        carry = tn_combine(carry, prefix.total);
    }
#else
#pragma unroll 8
    for (tn_count at = present ? first + place : end; at < end; at += depth)
        carry = tn_combine(carry, tn_input(args, base + at * TN_INNER));
    carry = tn_scan_threads(args, carry, place).total;
    if (present && place == 0) totals[blockIdx.y * TN_LINES + line] = carry;
#endif
}
