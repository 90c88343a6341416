// Matrix products and convolutions on a thread pool. Nothing here allocates or raises.
#pragma once

#include "backend/cpu/workers.h"

typedef int64_t tn_batch_offset(const void *arguments, int64_t batch);

// A batch of matrices. Offsets and strides count floats, and may be zero or negative.
typedef struct tn_matrices {
    const void *base;
    tn_batch_offset *offset; // NULL for zero
    int64_t row_stride, column_stride;
} tn_matrices;

static inline const tn_loose_float *tn_matrix_at(const tn_matrices *matrices, const void *arguments,
                                                 int64_t batch) {
    const tn_loose_float *base = matrices->base;
    return matrices->offset ? base + matrices->offset(arguments, batch) : base;
}

// Computes and stores the real output from a finished block of a product.
typedef void tn_tile_epilogue(const void *arguments, int64_t batch, int64_t first_row, int64_t rows,
                              int64_t first_column, int64_t columns, const float *tile,
                              int64_t tile_stride);

// What becomes of a product.
typedef struct tn_product_output {
    const void *bias;           // a float for each column, or NULL
    tn_tile_epilogue *epilogue; // or NULL, to store the product in `dense`
    void *dense;
    // For prefetching: where the epilogue stores floats densely, and loads them so. Either may be
    // NULL.
    const void *streams[2];
} tn_product_output;

// [batches, rows, depth] x [batches, depth, columns].
typedef struct tn_cpu_matmul {
    int64_t batches, rows, columns, depth;
    tn_matrices a, b;
    // Each b is [ceil(columns / panel)][depth][panel], padded with zeros, and its strides are
    // unused.
    bool packed;
    // If not NULL, the operands are this set's codes, and sizes count them by fours along the
    // depth. The bias and the sums then hold the bits of int32s.
    const tn_code_set *codes;
    bool backwards;     // the columns may as well be taken last first
    tn_packing packing; // of a packed b, if that is quantised
    // If not NULL, `a` is rounded to fixed point, into a record for each group of each row.
    const tn_fixed_point *fixed_point;
    uint32_t *records;
    tn_product_output output;
    const void *arguments; // for the callbacks
} tn_cpu_matmul;

// One spatial axis of a convolution.
typedef struct tn_conv_axis {
    int64_t input, output, window, stride, dilation, padding; // the padding before the input
} tn_conv_axis;

// x[images, height, width, channels] gives a product with a row for each output pixel, in batch 0.
typedef struct tn_cpu_conv {
    int64_t images, channels, filters;
    tn_conv_axis height, width;
    const void *x;
    // [filters][depth], or a packed b; the depth is (window row, window column, a group's channel).
    const void *weights;
    bool packed; // only with one group, or one for each filter
    int64_t groups;
    tn_product_output output;
    const void *arguments;
    const tn_code_set *codes; // as for a matmul
} tn_cpu_conv;

// The scratch that each worker needs for either.
size_t tn_product_scratch_size(void);

void tn_run_matmul(const tn_workers *workers, const tn_cpu_matmul *matmul);
void tn_run_conv(const tn_workers *workers, const tn_cpu_conv *conv);

// ---- Parts that the other kernels share.

enum { TN_ZEROS = 512 };
extern const float tn_zeros[TN_ZEROS];

// Runs `tile` down `rows` rows, for at most a panel of columns. It writes whole vectors. Of
// the tile, only `ahead` changes.
void tn_multiply_panel(const tn_isa *isa, const tn_tiles *tiles, tn_tile *tile, int64_t rows,
                       int64_t columns);

// The tile's `ahead_step` that prefetches as much as it reads of b, in the course of `rows` rows.
uintptr_t tn_ahead_step(const tn_isa *isa, int64_t rows);

// Copies some columns of the output's bias, or zeros, with zeros up to a multiple of TN_MAX_PANEL.
void tn_copy_bias(float *bias, const tn_product_output *output, int64_t first, int64_t columns);

// Turns a block of a convolution's sums into its output.
void tn_finish_block(const tn_cpu_conv *conv, int64_t first_row, int64_t rows, int64_t first_column,
                     int64_t columns, const float *sums, int64_t stride);
