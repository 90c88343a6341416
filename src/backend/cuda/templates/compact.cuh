// Each block owns consecutive rounds of 32 elements a thread. A first launch packs the tests into
// words and counts each block's; the one that TN_WRITES starts from the counts before it and
// unpacks the words as positions. A single block does both at once.

enum { TN_WARPS = TN_THREADS / 32 };

// The tests of word `word`'s 32 elements. A warp's lanes ask for consecutive words.
TN_DEVICE unsigned tn_test_word(const tn_arguments *args, tn_count word) {
    const unsigned lane = threadIdx.x % 32;
    const tn_count first = (word - lane) * 32 + lane, length = TN_LENGTH;
    if (first - lane >= length) return 0;
    unsigned own = 0;
    for (unsigned batch = 0; batch < 32; batch += 16) {
        // No load is conditional, so that all are under way together.
        bool tests[16];
#pragma unroll
        for (unsigned i = 0; i < 16; i++)
            tests[i] = tn_is_true(args, min(first + (batch + i) * 32, length - 1));
#pragma unroll
        for (unsigned i = 0; i < 16; i++) {
            const unsigned bits = tn_ballot(tests[i] && first + (batch + i) * 32 < length);
            if (lane == batch + i) own = bits;
        }
    }
    return own;
}

struct tn_sums {
    tn_count before, total;
};

TN_DEVICE tn_sums tn_sum_threads(tn_count value) {
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    tn_count *shared = (tn_count *)tn_shared(), through = value;
#pragma unroll
    for (unsigned distance = 1; distance < 32; distance *= 2) {
        const tn_count earlier = tn_shuffle(through, (lane - distance) % 32);
        if (lane >= distance) through += earlier;
    }
    tn_barrier();
    if (lane == 31) shared[warp] = through;
    tn_barrier();
    tn_sums sums = {through - value, 0};
#pragma unroll
    for (unsigned other = 0; other < TN_WARPS; other++) {
        if (other < warp) sums.before += shared[other];
        sums.total += shared[other];
    }
    return sums;
}

TN_KERNEL(TN_THREADS, 2) {
    const tn_count rounds = (TN_LENGTH + TN_THREADS * 32 - 1) / (TN_THREADS * 32);
    const tn_count share = (rounds + gridDim.x - 1) / gridDim.x;
    const tn_count first = blockIdx.x * share, end = min(first + share, rounds);
    unsigned *counts = (unsigned *)TN_WORKSPACE, *words = counts + TN_MOST_BLOCKS;
    tn_count count = 0;
    tn_wait_for_previous();
    tn_release_next();

#if TN_WRITES
    if (blockIdx.x > 0) {
        for (unsigned block = threadIdx.x; block < blockIdx.x; block += TN_THREADS)
            count += counts[block];
        count = tn_sum_threads(count).total;
    }
    for (tn_count round = first; round < end; round++) {
        const unsigned lane = threadIdx.x % 32;
        const tn_count word = round * TN_THREADS + threadIdx.x;
        const unsigned own = gridDim.x == 1 ? tn_test_word(args, word) : words[word];
        const tn_sums sums = tn_sum_threads(__popc(own));
        if (tn_ballot(own != 0)) {
            tn_count next = count + tn_shuffle(sums.before, 0);
#pragma unroll
            for (unsigned source = 0; source < 32; source++) {
                const unsigned bits = tn_shuffle(own, source);
                if (bits >> lane & 1)
                    tn_put_position(args, next + __popc(bits & ((1u << lane) - 1)),
                                    (word - lane + source) * 32 + lane);
                next += __popc(bits);
            }
        }
        count += sums.total;
    }
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) tn_put_count(args, 0, count);
#else
    for (tn_count round = first; round < end; round++) {
        const tn_count word = round * TN_THREADS + threadIdx.x;
        count += __popc(words[word] = tn_test_word(args, word));
    }
    count = tn_sum_threads(count).total;
    if (threadIdx.x == 0) counts[blockIdx.x] = (unsigned)count;
#endif
}
