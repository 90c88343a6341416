// How a recurrent layer's hidden state gets from one step to the next. Every block of a cluster has
// all of it, padded with zeros to TN_DEPTH units, in shared memory, twice, so that a step can write
// the next while others still read.
#pragma once

#define UNROLLED _Pragma("unroll")

constexpr int EXCHANGE_BYTES = 2 * TN_HIDDEN_BYTES + 16;

TN_DEVICE unsigned char *hidden_for(tn_count step) {
    return tn_shared() + step % 2 * TN_HIDDEN_BYTES;
}

#if TN_BLOCKS > 1
#include "hopper.cuh"

TN_DEVICE tn_mbarrier *arrival_for(tn_count step) {
    return (tn_mbarrier *)(tn_shared() + 2 * TN_HIDDEN_BYTES) + step % 2;
}

TN_DEVICE void begin_exchanges() {
    if (threadIdx.x == 0) {
        for (int step = 0; step < 2; step++) tn_mbarrier_init(arrival_for(step), 1);
        tn_publish_mbarriers();
    }
    tn_barrier();
    tn_cluster_arrive();
    tn_cluster_wait();
}

// Each lane has a word for byte `place`. The lanes that differ only in the two bits from `apart` up
// have 16 bytes between them, and `spares` neighbours have the same word. A warp sends only once it
// has read the last state, so none can be more than a step ahead.
template <int apart, int spares> TN_DEVICE void exchange(tn_count step, int place, unsigned word) {
    const int lane = threadIdx.x % 32, own = lane / apart % 4;
    if (threadIdx.x == 0) tn_mbarrier_expect(arrival_for(step), TN_HIDDEN_BYTES);
    float four[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        four[i] = __uint_as_float(tn_shuffle(word, lane + (i - own) * apart));
    }
    for (int rank = own * spares + lane % spares; rank < TN_BLOCKS; rank += 4 * spares)
        tn_send(hidden_for(step) + place / 16 * 16, arrival_for(step), rank, four);
}

TN_DEVICE void await_exchange(tn_count step) {
    tn_mbarrier_wait(arrival_for(step), (step - 1) / 2 % 2);
}
#else
TN_DEVICE void begin_exchanges() {
    tn_barrier();
}

template <int apart, int spares> TN_DEVICE void exchange(tn_count step, int place, unsigned word) {
    if (threadIdx.x % spares == 0) *(unsigned *)(hidden_for(step) + place) = word;
}

TN_DEVICE void await_exchange(tn_count) {
    tn_barrier();
}
#endif
