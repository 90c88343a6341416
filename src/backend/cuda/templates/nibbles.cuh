// What the templates for 4-bit weights share: turning codes into pairs of 16-bit floats. The
// weights are packed as graph.h says, in panels of 32 columns.
#pragma once

#include "codes.cuh"

enum {
    // A nibble in the low bits of this is 128 or 1024 more than itself.
    TN_OFFSET = TN_BFLOAT ? 0x43004300 : 0x64006400,
    TN_ONES = TN_BFLOAT ? 0x3f803f80 : 0x3c003c00,
};

// Where a column of a panel has its word, among the line of 32 that hold that word.
TN_DEVICE int tn_staggered(int column, int word) {
    return (column + 8 * word) & 31;
}

// These two read a group's last word.
TN_DEVICE float tn_scale_of(unsigned last) {
    return tn_float32_to_float(last & ~15u);
}

template <unsigned offset = TN_OFFSET> TN_DEVICE unsigned tn_minus_zero_of(unsigned last) {
    return tn_mask_and_set<0x000f000f, offset | 0x80008000>(tn_pick_bytes(last, 0, 0));
}

// The codes at depths 2 * pair and 2 * pair + 1 of a word, less their zero point.
template <unsigned offset = TN_OFFSET>
TN_DEVICE unsigned tn_code_pair(unsigned codes, int pair, unsigned minus_zero) {
    unsigned raised = tn_mask_and_set<0x000f000f, offset>(codes >> 4 * pair);
    return tn_fma_pairs<TN_BFLOAT>(raised, TN_ONES, minus_zero);
}
