// Applies a scatter's updates, which have been sorted by offset. The first thread of each offset
// takes all of its updates in turn.
#include "sort.cuh"

TN_KERNEL(TN_THREADS, 4) {
    tn_count at = (tn_count)blockIdx.x * TN_THREADS + threadIdx.x;
    tn_wait_for_previous();
    tn_release_next();
    if (at >= TN_LENGTH) return;
    const tn_item *items = tn_row_in_area(args, 2, 0);
    const tn_key offset = items[at].key;
    if ((tn_index)offset < 0 || (at > 0 && items[at - 1].key == offset)) return;
    tn_element total = tn_old(args, offset);
    for (; at < TN_LENGTH && items[at].key == offset; at++)
        total = tn_combine(total, tn_update(args, items[at].position));
    tn_output(args, offset, total);
}
