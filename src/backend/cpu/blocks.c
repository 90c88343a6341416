// A product is cut into units of one block of rows by one panel of columns, and each task takes a
// run of them. It works on a few panels at a time, a slice of the depth at a time, so that the
// slice of a, the slice of b and the sums all stay in the second-level cache. While one slice of
// packed weights is in use the next is prefetched, which hides main memory.
#include <string.h>

#include "backend/cpu/product.h"

const tn_loose_float *tn_next_weights(const tn_product *p, const tn_part *at, int64_t column,
                                      int64_t first, int64_t depth) {
    const tn_cpu_matmul *m = &p->matmul;
    int64_t panel = p->workers->isa->panel;
    column += panel;
    if (column >= at->first_column + at->columns) {
        first = first + depth < m->depth ? first + depth : 0;
        if (first) column = at->first_column;
    }
    return tn_right_operand(p, at->batch) + (column < m->columns ? column : 0) * m->depth +
           first * panel;
}

static void find_panel(const tn_product *p, const tn_part *at, int64_t column, int64_t first,
                       tn_product_scratch *memory, tn_tile *tile) {
    const tn_cpu_matmul *m = &p->matmul;
    const tn_isa *isa = p->workers->isa;
    const tn_loose_float *b = tn_right_operand(p, at->batch);
    int64_t depth = tile->segments * tile->depth, end = at->first_column + at->columns;
    tile->b_stride = isa->panel;
    if (m->packing.group) {
        tn_packed_panel weights = tn_packed_panel_at(m, column);
        isa->unpack(memory->b, &weights, first, depth);
        tile->b = memory->b;
        tile->ahead = (uintptr_t)(weights.words + tn_packed_words(m, first + depth) * isa->panel);
        tile->ahead_step = tn_ahead_step(isa, 6 * at->rows) + 1;
        return;
    }
    if (m->packed) {
        tile->b = b + column * m->depth + first * isa->panel;
        tile->ahead = (uintptr_t)tn_next_weights(p, at, column, first, depth);
        tile->ahead_step = tn_ahead_step(isa, at->rows);
        return;
    }
    int64_t columns = tn_least(isa->panel, end - column);
    b += first * m->b.row_stride + column * m->b.column_stride;
    if (m->b.column_stride == 1 && columns % isa->lanes == 0 && at->rows <= 2L * TN_TILE_ROWS) {
        tile->b = b;
        tile->b_stride = m->b.row_stride;
    } else {
        isa->pack(memory->b, b, m->b.row_stride, m->b.column_stride, depth, columns);
        tile->b = memory->b;
    }
    tile->ahead = (uintptr_t)tile->b;
}

static void sum_tiles(const tn_product *p, const tn_part *at, tn_product_scratch *memory,
                      tn_loose_float *sums, int64_t stride) {
    const tn_isa *isa = p->workers->isa;
    const tn_cpu_matmul *m = &p->matmul;
    bool wide = m->packed && !m->packing.group && at->rows <= TN_WIDE_ROWS;
    tn_tile tile = {.a = memory->rows,
                    .a_stride = BLOCK_ROWS,
                    .panel_stride = isa->panel * m->depth,
                    .c_stride = stride};
    for (int64_t first = 0; first < m->depth; first += tile.segments * tile.depth) {
        tn_find_rows_of_a(p, at, first, memory, &tile);
        for (int64_t column = 0, columns; column < at->columns; column += columns) {
            find_panel(p, at, at->first_column + column, first, memory, &tile);
            tile.c = sums + column;
            tn_start_tile(&tile, first, memory->bias + column);
            columns = (int64_t)TN_WIDE_PANELS(at->rows) * isa->panel;
            if (wide && column + columns <= at->columns) {
                tile.ahead = (uintptr_t)tile.c, tile.ahead_step = 0;
                tn_tiles_for(p, NULL, at->rows, 0)->wide[at->rows - 1](&tile);
                continue;
            }
            columns = tn_least(isa->panel, at->columns - column);
            tn_multiply_panel(isa, tn_tiles_for(p, &tile, at->rows, columns), &tile, at->rows,
                              columns);
        }
    }
}

// Divides some rows by their codes' place values, and sums each group of them.
static void prepare_rows(const tn_packing *packing, tn_packed_rows *r, int64_t rows, float *x,
                         float *group_sums) {
    typedef float four __attribute__((vector_size(16), aligned(1), may_alias));
    four shrink[2];
    for (int i = 0; i < 8; i++) shrink[i / 4][i % 4] = 1 / (float)tn_place_value(packing->kind, i);
    int64_t groups = r->groups, depth = groups * packing->group;
    for (int64_t row = 0; row < rows; row++) {
        const four *given = (const four *)(r->x + row * r->x_stride);
        four *made = (four *)(x + row * depth);
        for (int64_t group = 0; group < groups; group++) {
            four parts = {0};
            for (int i = 0; i < packing->group; i += 8, given += 2, made += 2) {
                parts += given[0] + given[1];
                made[0] = given[0] * shrink[0];
                made[1] = given[1] * shrink[1];
            }
            group_sums[row * groups + group] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
        }
    }
    r->x = x, r->x_stride = depth, r->group_sums = group_sums;
}

// Few rows take their packed weights as they come, without unpacking them. Decoding them again
// for each few rows costs less the wider the vectors are.
static bool suits_packed_rows(const tn_product *p, const tn_product_scratch *memory) {
    const tn_cpu_matmul *m = &p->matmul;
    return m->packing.group && m->rows <= tn_least(p->workers->isa->lanes, 3L * TN_PACKED_ROWS) &&
           (!tn_zero_mask(m->packing.kind) || m->rows * m->depth <= TN_COUNT(memory->a));
}

static void sum_packed_rows(const tn_product *p, const tn_part *at, tn_product_scratch *memory) {
    const tn_cpu_matmul *m = &p->matmul;
    const tn_isa *isa = p->workers->isa;
    tn_packed_rows r = {.x = tn_matrix_at(&m->a, m->arguments, at->batch) +
                             at->first_row * m->a.row_stride,
                        .group_sums = memory->b,
                        .groups = m->depth / m->packing.group,
                        .x_stride = m->a.row_stride,
                        .sums_stride = SUMS_STRIDE};
    if (tn_zero_mask(m->packing.kind))
        prepare_rows(&m->packing, &r, at->rows, memory->a, memory->b);
    for (int64_t row = 0; row < at->rows; row++)
        memcpy(memory->sums + row * SUMS_STRIDE, memory->bias, BLOCK_COLUMNS * sizeof(float));
    for (int64_t column = 0; column < at->columns; column += isa->panel) {
        tn_packed_panel weights = tn_packed_panel_at(m, at->first_column + column);
        for (int64_t row = 0, rows; row < at->rows; row += rows) {
            tn_packed_rows some = r;
            rows = tn_even_piece(at->rows - row, TN_PACKED_ROWS, 1);
            some.x += row * r.x_stride;
            some.group_sums += row * r.groups;
            some.sums = memory->sums + row * SUMS_STRIDE + column;
            isa->add_packed_rows[rows - 1](&some, &weights);
        }
    }
}

// With one or two rows or columns, and both operands running along the depth, packing would cost
// more than the product. An empty depth needs no operands at all.
bool tn_suits_dots(const tn_product *p) {
    const tn_cpu_matmul *m = &p->matmul;
    return m->depth == 0 || (!m->packed && !m->codes && m->a.column_stride == 1 &&
                             m->b.row_stride == 1 && (m->rows <= 2 || m->columns <= 2));
}

static void sum_dots(const tn_product *p, const tn_part *at, tn_product_scratch *memory) {
    const tn_cpu_matmul *m = &p->matmul;
    for (int64_t row = 0; row < at->rows; row++) {
        float *sums = memory->sums + row * SUMS_STRIDE;
        memcpy(sums, memory->bias, (size_t)at->columns * sizeof(float));
        if (m->depth == 0) continue;
        const tn_loose_float *a = tn_matrix_at(&m->a, m->arguments, at->batch);
        const tn_loose_float *b = tn_matrix_at(&m->b, m->arguments, at->batch);
        p->workers->isa->add_dots(sums, a + (at->first_row + row) * m->a.row_stride,
                                  b + at->first_column * m->b.column_stride, m->b.column_stride,
                                  at->columns, m->depth);
    }
}

static void run_block(const tn_product *p, const tn_part *at, tn_product_scratch *memory) {
    tn_copy_bias(memory->bias, &p->matmul.output, tn_output_column(p, at), at->columns);
    tn_loose_float *output = tn_own_output(p, at);
    if (tn_suits_dots(p)) {
        sum_dots(p, at, memory);
    } else if (tn_suits_matrices(p)) {
        tn_sum_on_matrices(p, at, memory);
    } else if (p->matmul.fixed_point) {
        tn_sum_in_fixed_point(p, at, memory);
    } else if (suits_packed_rows(p, memory)) {
        sum_packed_rows(p, at, memory);
    } else if (output) {
        sum_tiles(p, at, memory, output, tn_output_stride(p));
        return;
    } else {
        sum_tiles(p, at, memory, memory->sums, SUMS_STRIDE);
    }
    tn_finish_sums(p, at, memory->sums, SUMS_STRIDE);
}

static void run_blocks(void *argument, int64_t task, int worker) {
    const tn_product *p = argument;
    tn_product_scratch *memory = tn_scratch_of(p->workers, worker);
    tn_range units = tn_task_units(p->workers, p->units, p->tasks, task);
    int64_t width = p->workers->isa->panel, end = units.end;
    for (int64_t unit = units.first; unit < end;) {
        int64_t panel = unit % p->panels, row_block = unit / p->panels;
        int64_t panels =
            tn_even_piece(tn_least(p->panels - panel, end - unit), BLOCK_COLUMNS / width, 1);
        tn_part at = {.batch = row_block / p->row_blocks,
                      .first_row = row_block % p->row_blocks * p->block_rows,
                      .first_column = panel * width};
        at.rows = tn_least(p->block_rows, p->matmul.rows - at.first_row);
        at.columns = tn_least(panels * width, p->matmul.columns - at.first_column);
        if (p->matmul.backwards && p->units == p->panels) {
            at.first_column = (units.first + end - unit - panels) * width;
            at.columns = tn_least(panels * width, p->matmul.columns - at.first_column);
        }
        run_block(p, &at, memory);
        unit += panels;
    }
}

void tn_run_blocks(tn_product *p, int64_t threads, double work) {
    const tn_cpu_matmul *m = &p->matmul;
    bool on_matrices = tn_suits_matrices(p);
    int64_t grain = on_matrices ? 2 * TN_MATRIX_SIDE : TN_TILE_ROWS;
    // Blocks get shorter until the threads can have nearly equal shares.
    for (int64_t limit = on_matrices ? MATRIX_ROWS : BLOCK_ROWS;; limit = p->block_rows - grain) {
        p->block_rows = tn_even_piece(m->rows, limit, grain);
        p->row_blocks = tn_pieces(m->rows, p->block_rows);
        p->units = m->batches * p->row_blocks * p->panels;
        bool even = p->units % threads == 0 || p->units >= 12 * threads;
        if (even || p->block_rows <= grain || p->block_rows <= 4L * TN_TILE_ROWS) break;
    }
    p->tasks = tn_task_count(p->workers, p->units, work);
    tn_parallel(p->workers->pool, p->tasks, run_blocks, p);
}
