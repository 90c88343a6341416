// A convolution's input as the left operand of a product, read where it lies.
#pragma once

#include "backend/cpu/matmul.h"

// A slice of the depth has at most so many terms, in at most so many segments.
enum { TN_SLICE_DEPTH = 384, TN_SLICE_SEGMENTS = 16 };

typedef struct tn_patches {
    const tn_cpu_conv *conv;
    int64_t group, first_row, rows;
    const tn_loose_float **table; // a tile's `a`
    float *spare;                 // TN_SLICE_DEPTH floats for each row
} tn_patches;

// Sets the tile's `segments` and `depth` for the slice that starts at term `first`, and fills the
// table.
void tn_find_patches(const tn_patches *patches, int64_t first, tn_tile *tile);

// The same for the whole depth, with a segment for each tap. It needs no `spare`.
void tn_find_taps(const tn_patches *patches, tn_tile *tile);
