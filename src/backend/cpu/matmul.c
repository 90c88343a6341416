#include <string.h>

#include "backend/cpu/product.h"

const float tn_zeros[TN_ZEROS];

size_t tn_product_scratch_size(void) {
    return (size_t)tn_whole_pieces(sizeof(tn_product_scratch), CACHE_LINE);
}

void tn_multiply_panel(const tn_isa *isa, const tn_tiles *tiles, tn_tile *tile, int64_t rows,
                       int64_t columns) {
    int64_t vectors = tn_vectors(isa, columns);
    const tn_loose_float *const *a = tile->a, *start = tile->start;
    tn_loose_float *c = tile->c;
    while (rows > 0) {
        // Two middling tiles are faster than a full one and a sliver.
        int64_t some = rows > TN_TILE_ROWS + 2 ? TN_TILE_ROWS : rows > TN_TILE_ROWS ? 4 : rows;
        tiles->narrow[some - 1][vectors - 1](tile);
        rows -= some;
        tile->a += some;
        tile->start += some * tile->start_stride;
        tile->c += some * tile->c_stride;
    }
    tile->a = a, tile->start = start, tile->c = c;
}

uintptr_t tn_ahead_step(const tn_isa *isa, int64_t rows) {
    int64_t term = isa->panel * (int64_t)sizeof(float);
    return (uintptr_t)tn_least(tn_pieces(term, tn_pieces(rows, TN_TILE_ROWS)), CACHE_LINE);
}

void tn_copy_bias(float *bias, const tn_product_output *output, int64_t first, int64_t columns) {
    memset(bias, 0, (size_t)tn_whole_pieces(columns, TN_MAX_PANEL) * sizeof(float));
    if (output->bias)
        memcpy(bias, (const char *)output->bias + first * 4, (size_t)columns * sizeof(float));
}

static void finish(const tn_product_output *output, const void *arguments, const tn_part *at,
                   int64_t corner, int64_t output_stride, const float *sums, int64_t stride) {
    if (output->epilogue) {
        output->epilogue(arguments, at->batch, at->first_row, at->rows, at->first_column,
                         at->columns, sums, stride);
        return;
    }
    for (int64_t row = 0; row < at->rows; row++)
        memcpy((char *)output->dense + (corner + row * output_stride) * 4, sums + row * stride,
               (size_t)at->columns * sizeof(float));
}

void tn_finish_block(const tn_cpu_conv *conv, int64_t first_row, int64_t rows, int64_t first_column,
                     int64_t columns, const float *sums, int64_t stride) {
    finish(&conv->output, conv->arguments, &(tn_part){0, first_row, rows, first_column, columns},
           first_row * conv->filters + first_column, conv->filters, sums, stride);
}

// ---- The rows of a.

static void find_matrix_rows(const tn_product *p, const tn_part *at, int64_t first,
                             tn_product_scratch *memory, tn_tile *tile) {
    const tn_cpu_matmul *m = &p->matmul;
    tile->segments = 1;
    tile->depth = tn_least(p->slice, m->depth - first);
    const tn_loose_float *a = tn_matrix_at(&m->a, m->arguments, at->batch) +
                              at->first_row * m->a.row_stride + first * m->a.column_stride;
    if (m->a.column_stride == 1) {
        for (int64_t row = 0; row < at->rows; row++) memory->rows[row] = a + row * m->a.row_stride;
        return;
    }
    // Packing a's transpose gives runs of one panel's length, as segments.
    const tn_isa *isa = p->workers->isa;
    tile->segments = tn_least(tile->depth / isa->panel, BLOCK_TAPS);
    if (tile->segments)
        tile->depth = isa->panel;
    else
        tile->segments = 1;
    for (int64_t segment = 0; segment < tile->segments; segment++) {
        float *packed = memory->a + segment * at->rows * isa->panel;
        isa->pack(packed, a + segment * isa->panel * m->a.column_stride, m->a.row_stride,
                  m->a.column_stride, at->rows, tile->depth);
        for (int64_t row = 0; row < at->rows; row++)
            memory->rows[segment * BLOCK_ROWS + row] = packed + row * isa->panel;
    }
}

void tn_find_rows_of_a(const tn_product *p, const tn_part *at, int64_t first,
                       tn_product_scratch *memory, tn_tile *tile) {
    // Zero times an infinite weight is NaN, which is given up only where much may be padding.
    if (p->conv && (p->conv->codes || p->conv->height.dilation > 1 || p->conv->width.dilation > 1))
        tile->zeros = tn_zeros;
    if (p->conv)
        tn_find_patches(
            &(tn_patches){p->conv, at->batch, at->first_row, at->rows, memory->rows, memory->a},
            first, tile);
    else
        find_matrix_rows(p, at, first, memory, tile);
}

// ---- The output.

tn_loose_float *tn_own_output(const tn_product *p, const tn_part *at) {
    const tn_product_output *output = &p->matmul.output;
    if (output->epilogue || at->columns & (p->workers->isa->lanes - 1)) return NULL;
    return (tn_loose_float *)output->dense + tn_output_corner(p, at);
}

void tn_finish_sums(const tn_product *p, const tn_part *at, const float *sums, int64_t stride) {
    tn_part place = *at;
    place.first_column = tn_output_column(p, at);
    if (p->conv) place.batch = 0;
    finish(&p->matmul.output, p->matmul.arguments, &place, tn_output_corner(p, at),
           tn_output_stride(p), sums, stride);
}

// ---- The whole product.

// Looking at the weights does not pay for few rows, which wait on memory anyway.
const tn_tiles *tn_tiles_for(const tn_product *p, const tn_tile *tile, int64_t rows,
                             int64_t columns) {
    const tn_code_set *codes = p->matmul.codes;
    if (!codes) return p->workers->isa->tiles;
    bool quick = codes->quick && tile && rows > TN_WIDE_ROWS &&
                 codes->suits_quick(tile->b, tile->segments * tile->depth, tile->b_stride,
                                    tn_vectors(p->workers->isa, columns));
    return quick ? codes->quick : codes->tiles;
}

static void run_product(tn_product *p) {
    const tn_cpu_matmul *m = &p->matmul;
    if (m->batches == 0 || m->rows == 0 || m->columns == 0) return;
    p->panels = tn_pieces(m->columns, p->workers->isa->panel);
    // Reading b costs about as much as 8 rows do, and storing a sum as 16 of its terms.
    double work =
        (double)m->batches * (double)(m->rows + 8) * (double)(m->columns * (m->depth + 16));
    int64_t wanted = tn_task_count(p->workers, INT64_MAX, work);
    int64_t threads = tn_least(wanted, tn_pool_size(p->workers->pool));
    // Weights that are unpacked for few rows should stay in the first-level cache.
    p->slice = tn_even_piece(m->depth, m->packing.group && m->rows <= 48 ? 64 : BLOCK_DEPTH, 16);
    if (m->fixed_point) tn_round_to_fixed_point(p);
    if (tn_suits_bands(p))
        tn_run_bands(p, work);
    else if (!tn_suits_matrices(p) && tn_suits_strips(p, threads))
        tn_run_strips(p, work);
    else
        tn_run_blocks(p, threads, work);
}

void tn_run_matmul(const tn_workers *workers, const tn_cpu_matmul *matmul) {
    run_product(&(tn_product){.workers = workers, .matmul = *matmul});
}

void tn_run_conv(const tn_workers *workers, const tn_cpu_conv *conv) {
    tn_cpu_matmul matmul = {
        .batches = conv->groups,
        .rows = conv->images * conv->height.output * conv->width.output,
        .columns = conv->filters / conv->groups,
        .depth = conv->height.window * conv->width.window * conv->channels / conv->groups,
        .packed = conv->packed,
        .codes = conv->codes,
        .output = conv->output,
        .arguments = conv->arguments,
    };
    matmul.b = (tn_matrices){.base = conv->weights, .row_stride = 1, .column_stride = matmul.depth};
    run_product(&(tn_product){.workers = workers, .matmul = matmul, .conv = conv});
}
