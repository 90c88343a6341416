// What the sorting kernels share. Unless a radix sort takes it, each row is sorted in tiles, and
// then runs are merged, several at a time, until one is left. No run keeps more than the TN_COUNT
// items that are wanted. An item's position breaks ties, so no two are equal and the sort is
// stable.
#pragma once

struct alignas(TN_ITEM_BYTES) tn_item {
    tn_key key;
    tn_count position;
};

TN_DEVICE bool tn_precedes(tn_item a, tn_item b) {
    return a.key < b.key || (a.key == b.key && a.position < b.position);
}

template <typename T> TN_DEVICE T tn_sum_of_lower_lanes(T x) {
    const int lane = threadIdx.x % 32;
    T sum = x;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const T other = tn_shuffle(sum, (lane - distance) & 31);
        if (lane >= distance) sum += other;
    }
    return sum - x;
}

// Passes go back and forth between areas 0 and 1. Area 2 takes the result if it has no other place.
TN_DEVICE tn_item *tn_row_in_area(const tn_arguments *args, tn_count area, tn_count row) {
    return (tn_item *)TN_WORKSPACE + ((unsigned long long)area * TN_ROWS + row) * TN_ROOM;
}

#ifdef TN_SIFTED_ROOM
// Sifting has three areas after those, and leaves its result in the last.
TN_DEVICE tn_item *tn_sifted_row(const tn_arguments *args, tn_count area, tn_count row) {
    return tn_row_in_area(args, 2, 0) + ((unsigned long long)area * TN_ROWS + row) * TN_SIFTED_ROOM;
}
#endif

TN_DEVICE void tn_put_sorted(const tn_arguments *args, tn_count row, tn_count rank, tn_item item) {
#ifdef TN_HAS_ORDER
    tn_put_order(args, row * TN_COUNT + rank, item.position);
#else
    tn_row_in_area(args, 2, row)[rank] = item;
#endif
}
