// What the ways of doing a product share: blocks.c, strips.c and bands.c, and the sums of
// fixed_point.c and matrices.c. The rows of a are read where they lie, through a table of pointers;
// for a convolution that table has an entry for each tap of the window, which is all that tells it
// from a matmul.
#pragma once

#include "backend/cpu/patches.h"

enum {
    BLOCK_ROWS = 216,
    BLOCK_COLUMNS = 256,
    BLOCK_DEPTH = TN_SLICE_DEPTH,
    BLOCK_TAPS = TN_SLICE_SEGMENTS,
    SUMS_STRIDE = TN_SUMS_STRIDE,
    SMALL_B = 64 << 10, // floats
    STRIP_COLUMNS = 1024,
    CACHE_LINE = 64,
    MATRIX_ROWS = 160, // of a block on a matrix unit
};

_Static_assert(BLOCK_COLUMNS <= SUMS_STRIDE, "a block's sums fit");

typedef struct tn_product_scratch {
    float sums[BLOCK_ROWS * SUMS_STRIDE];
    float a[BLOCK_ROWS * BLOCK_DEPTH];
    float b[SMALL_B];
    float bias[STRIP_COLUMNS];
    const tn_loose_float *rows[BLOCK_TAPS * BLOCK_ROWS];
} tn_product_scratch;

typedef struct tn_product {
    const tn_workers *workers;
    tn_cpu_matmul matmul;
    const tn_cpu_conv *conv; // stands for matmul.a, unless NULL
    int64_t slice, block_rows, row_blocks, panels, units, tasks;
} tn_product;

typedef struct tn_part {
    int64_t batch, first_row, rows, first_column, columns;
} tn_part;

// Fills in the tile's `segments` and `depth` for the slice that starts at `first`, and the table of
// rows.
void tn_find_rows_of_a(const tn_product *p, const tn_part *at, int64_t first,
                       tn_product_scratch *memory, tn_tile *tile);

static inline const tn_loose_float *tn_right_operand(const tn_product *p, int64_t batch) {
    const tn_cpu_matmul *m = &p->matmul;
    return tn_matrix_at(&m->b, m->arguments, batch) + (p->conv ? batch * m->columns * m->depth : 0);
}

// The words that hold a column's first `depth` weights.
static inline int64_t tn_packed_words(const tn_cpu_matmul *m, int64_t depth) {
    return depth / tn_codes_in_word(m->packing.kind) + depth / m->packing.group;
}

static inline tn_packed_panel tn_packed_panel_at(const tn_cpu_matmul *m, int64_t column) {
    return (tn_packed_panel){
        (const tn_loose_float *)m->b.base + column * tn_packed_words(m, m->depth), &m->packing};
}

// The packed weights that a block takes after a panel's slice.
const tn_loose_float *tn_next_weights(const tn_product *p, const tn_part *at, int64_t column,
                                      int64_t first, int64_t depth);

// Says where a tile's sums come from, given its `c` and its slice.
static inline void tn_start_tile(tn_tile *tile, int64_t first, const float *bias) {
    tile->start = first ? tile->c : bias;
    tile->start_stride = first ? tile->c_stride : 0;
}

// The best tiles for some columns of a tile's b; with no tile, those that serve any.
const tn_tiles *tn_tiles_for(const tn_product *p, const tn_tile *tile, int64_t rows,
                             int64_t columns);

// A convolution's groups are worked as batches, but lie side by side in its output.
static inline int64_t tn_output_stride(const tn_product *p) {
    return p->conv ? p->conv->filters : p->matmul.columns;
}

static inline int64_t tn_output_column(const tn_product *p, const tn_part *at) {
    return at->first_column + (p->conv ? at->batch * p->matmul.columns : 0);
}

static inline int64_t tn_output_corner(const tn_product *p, const tn_part *at) {
    int64_t row = at->first_row + (p->conv ? 0 : at->batch * p->matmul.rows);
    return row * tn_output_stride(p) + tn_output_column(p, at);
}

// Where a part's sums can be made in place; NULL if they cannot.
tn_loose_float *tn_own_output(const tn_product *p, const tn_part *at);
void tn_finish_sums(const tn_product *p, const tn_part *at, const float *sums, int64_t stride);

// Fills the matmul's records; and from those, the scratch's sums.
void tn_round_to_fixed_point(tn_product *p);
void tn_sum_in_fixed_point(const tn_product *p, const tn_part *at, tn_product_scratch *memory);

// The same sums, on the workers' matrix unit.
bool tn_suits_matrices(const tn_product *p);
void tn_sum_on_matrices(const tn_product *p, const tn_part *at, tn_product_scratch *memory);

bool tn_suits_dots(const tn_product *p);
bool tn_suits_bands(const tn_product *p);
bool tn_suits_strips(const tn_product *p, int64_t threads);

// `work` is as for tn_task_count.
void tn_run_blocks(tn_product *p, int64_t threads, double work);
void tn_run_bands(tn_product *p, double work);
void tn_run_strips(tn_product *p, double work);
