// Merges each TN_WAYS sorted runs into one. An item's place is how many precede it in each run,
// which binary searches of the others find side by side. A row has TN_ITEMS items, in runs of
// TN_KEPT.
#include "sort.cuh"

TN_KERNEL(TN_THREADS, 4) {
    const tn_count number = (tn_count)blockIdx.x * TN_THREADS + threadIdx.x;
    const tn_count items = TN_ITEMS, kept = TN_KEPT, row = number / items, at = number % items;
    tn_wait_for_previous();
    tn_release_next();
    if (row >= TN_ROWS) return;
    const tn_item *source = tn_row_in_area(args, TN_SOURCE, row);
    const tn_item item = source[at];
    const tn_count own = at / kept, group = own / TN_WAYS;

    tn_count passed[TN_WAYS - 1], ends[TN_WAYS - 1];
#pragma unroll
    for (int way = 0; way < TN_WAYS - 1; way++) {
        const tn_count run = group * TN_WAYS + (own + 1 + way) % TN_WAYS;
        passed[way] = run < TN_RUNS ? run * kept : items;
        ends[way] = min(passed[way] + kept, items);
    }
    tn_count rank = at - own * kept;
    for (tn_count step = (tn_count)1 << (63 - __clzll(kept)); step > 0; step /= 2) {
#pragma unroll
        for (int way = 0; way < TN_WAYS - 1; way++) {
            const bool inside = passed[way] + step <= ends[way];
            if (!tn_precedes(source[inside ? passed[way] + step - 1 : at], item)) continue;
            passed[way] += step;
            rank += step;
        }
    }

    if (rank >= TN_COUNT) return;
    if (TN_RUNS <= TN_WAYS)
        tn_put_sorted(args, row, rank, item);
    else
        tn_row_in_area(args, 1 - TN_SOURCE, row)[group * TN_NEXT_KEPT + rank] = item;
}
