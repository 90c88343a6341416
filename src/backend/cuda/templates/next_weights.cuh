// Brings the next matmul's or convolution's weights into L2, since its own blocks may find no room
// to start until this kernel ends. The slot TN_NEXT_WEIGHTS holds their address, and the one after
// it their bytes, a multiple of 128.
#pragma once

// One thread of each block calls this, once its own fetches are all under way. A few blocks fetch
// only some of the weights, since all would take them longer than it saves.
TN_DEVICE void tn_prefetch_next_weights(const tn_arguments *args) {
    constexpr unsigned most_lines = 1024;
    unsigned lines = (unsigned)args->slot[TN_NEXT_WEIGHTS + 1].integer / 128;
    unsigned share = (lines + gridDim.x - 1) / gridDim.x;
    if (share > most_lines) share = most_lines;
    unsigned first = blockIdx.x * share;
    if (first >= lines) return;
    tn_prefetch_bytes((const char *)args->slot[TN_NEXT_WEIGHTS].pointer + first * 128,
                      (share < lines - first ? share : lines - first) * 128);
}
