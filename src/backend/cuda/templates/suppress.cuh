// Non-maximum suppression, over words of 32 boxes. The launch that TN_WALKS gives each row a block
// and each box of a tile a thread. A box drops out if it overlaps one that an earlier word took;
// then the tile's warps settle their own words in turn. If TN_TABLED, a first launch has worked out
// each box's overlaps with every earlier word, as bits.

TN_DEVICE float4 tn_box(const tn_arguments *args, tn_count row, tn_count at) {
    const tn_index first = (row * TN_LENGTH + at) * 4;
    return make_float4(tn_corner(args, first), tn_corner(args, first + 1),
                       tn_corner(args, first + 2), tn_corner(args, first + 3));
}

// No product is fused into a sum, so that a borderline pair goes as it does on the host.
TN_DEVICE bool tn_overlaps(float4 a, float4 b, float threshold) {
    const float width = min(a.z, b.z) - max(a.x, b.x), height = min(a.w, b.w) - max(a.y, b.y);
    if (!(width > 0 && height > 0)) return false;
    const float shared = __fmul_rn(width, height);
    const float both = __fmul_rn(a.z - a.x, a.w - a.y) + __fmul_rn(b.z - b.x, b.w - b.y);
    return __fdiv_rn(shared, both - shared) > threshold;
}

// Which of a word's boxes, among those in `bits`, overlap `box`.
TN_DEVICE unsigned tn_overlapping(const float4 *word, unsigned bits, float4 box, float threshold) {
    unsigned found = 0;
    for (; bits; bits &= bits - 1)
        if (tn_overlaps(word[__ffs(bits) - 1], box, threshold)) found |= bits & -bits;
    return found;
}

TN_KERNEL(TN_THREADS, 1) {
    enum { WARPS = TN_THREADS / 32 };
    const tn_count row = blockIdx.x, length = TN_LENGTH, words = (length + 31) / 32;
    unsigned *taken = (unsigned *)TN_WORKSPACE + row * words;
    // By word, and then by box.
    unsigned *table =
        (unsigned *)TN_WORKSPACE + TN_ROWS * words + (TN_TABLED ? row * words * length : 0);
    float4 *boxes = (float4 *)tn_shared();
    tn_wait_for_previous();
    tn_release_next();
    const float threshold = tn_threshold(args, 0);

#if TN_WALKS
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    unsigned *living = (unsigned *)(boxes + TN_THREADS), *settled = living + WARPS;
    tn_count count = 0;
    for (tn_count start = 0; start < length; start += TN_THREADS) {
        const tn_count at = start + threadIdx.x, first_word = start / 32;
        if (count >= TN_MOST) {
            if (at < length) tn_put_taken(args, row * length + at, false);
            continue;
        }
        bool alive = at < length && tn_is_allowed(args, row * length + at);
        float4 box = {};
        unsigned overlaps[WARPS] = {}, own = 0;
        if (TN_TABLED && alive) {
            unsigned hits = 0;
#pragma unroll 16
            for (tn_count word = 0; word < first_word; word++)
                hits |= table[word * length + at] & taken[word];
#pragma unroll
            for (unsigned word = 0; word < WARPS; word++)
                if (word < warp) overlaps[word] = table[(first_word + word) * length + at];
            own = table[(first_word + warp) * length + at] & ((1u << lane) - 1);
            alive = !hits;
        } else if (alive) {
            boxes[threadIdx.x] = box = tn_box(args, row, at);
            for (tn_count word = 0; alive && word < first_word; word++)
                for (unsigned bits = taken[word]; alive && bits; bits &= bits - 1)
                    alive = !tn_overlaps(tn_box(args, row, word * 32 + __ffs(bits) - 1), box,
                                         threshold);
        }
        const unsigned survivors = tn_ballot(alive);
        if (lane == 0) living[warp] = survivors;
        tn_barrier();
        if (!TN_TABLED && alive)
            own = tn_overlapping(boxes + warp * 32, survivors & ((1u << lane) - 1), box, threshold);

        unsigned mine = 0;
#pragma unroll
        for (unsigned word = 0; word < WARPS; word++) {
            if (!living[word] || count >= TN_MOST) continue;
            if (word == warp) {
                // After n rounds the first n lanes are right, and mostly all are much sooner.
                mine = tn_ballot(alive);
                for (unsigned before = 0; mine != before;) {
                    before = mine;
                    mine = tn_ballot(alive && !(own & before));
                }
                mine = tn_ballot(mine >> lane & 1 &&
                                 count + __popc(mine & ((1u << lane) - 1)) < TN_MOST);
                if (lane == 0) settled[word] = mine;
            }
            tn_barrier();
            const unsigned bits = settled[word];
            count += __popc(bits);
            if (alive && word < warp)
                alive = !(TN_TABLED ? overlaps[word] & bits
                                    : tn_overlapping(boxes + word * 32, bits, box, threshold));
        }
        if (at < length) tn_put_taken(args, row * length + at, mine >> lane & 1);
        if (at < length && lane == 0) taken[first_word + warp] = mine;
        tn_barrier();
    }
#else
    if (blockIdx.z > blockIdx.y) return;
    const tn_count at = blockIdx.y * TN_THREADS + threadIdx.x, start = blockIdx.z * TN_THREADS;
    boxes[threadIdx.x] = tn_box(args, row, min(start + threadIdx.x, length - 1));
    tn_barrier();
    if (at >= length || !tn_is_allowed(args, row * length + at)) return;
    const float4 box = tn_box(args, row, at);
    for (unsigned word = 0; word < WARPS && start + word * 32 <= at; word++) {
        unsigned bits = 0;
#pragma unroll 8
        for (unsigned i = 0; i < 32; i++)
            bits |= (unsigned)tn_overlaps(boxes[word * 32 + i], box, threshold) << i;
        table[(start / 32 + word) * length + at] = bits;
    }
#endif
}
