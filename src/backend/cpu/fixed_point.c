// Packed integer weights by activations in 16-bit fixed point, which multiply twice as fast as
// floats do. The activations are rounded once, with a step for each group. A group's sum is then
// exact, so a result does not depend on which loop makes it.
#include <string.h>

#include "backend/cpu/product.h"

enum {
    SLICE = 256,   // of the depth: a panel's unpacked weights fit the first-level cache
    FEW_ROWS = 18, // take their weights as they come
};

static int64_t group_stride(const tn_cpu_matmul *m) {
    return m->batches * m->rows * tn_fixed_record(&m->packing);
}

static void round_rows(void *argument, int64_t task, int worker) {
    (void)worker;
    const tn_product *p = argument;
    const tn_cpu_matmul *m = &p->matmul;
    tn_range rows = tn_task_units(p->workers, p->units, p->tasks, task);
    for (int64_t row = rows.first; row < rows.end; row++)
        m->fixed_point->round_row(m->records + row * tn_fixed_record(&m->packing), group_stride(m),
                                  tn_matrix_at(&m->a, m->arguments, row / m->rows) +
                                      row % m->rows * m->a.row_stride,
                                  m->depth / m->packing.group, m->packing.group);
}

void tn_round_to_fixed_point(tn_product *p) {
    enum { WORK = 16 }; // of rounding an element, in multiply-adds
    p->units = p->matmul.batches * p->matmul.rows;
    p->tasks = tn_task_count(p->workers, p->units, (double)(p->units * p->matmul.depth) * WORK);
    tn_parallel(p->workers->pool, p->tasks, round_rows, p);
}

static void multiply_rows(const tn_cpu_matmul *m, tn_fixed_tile tile, int bits, int64_t rows) {
    while (rows > 0) {
        int64_t some =
            rows > 2L * TN_TILE_ROWS ? TN_TILE_ROWS : tn_even_piece(rows, TN_TILE_ROWS, 1);
        m->fixed_point->multiply[bits / 8][some - 1](&tile);
        rows -= some;
        tile.records += some * tn_fixed_record(&m->packing);
        tile.sums += some * SUMS_STRIDE;
    }
}

void tn_sum_in_fixed_point(const tn_product *p, const tn_part *at, tn_product_scratch *memory) {
    const tn_cpu_matmul *m = &p->matmul;
    const tn_isa *isa = p->workers->isa;
    bool unpacks = at->rows > FEW_ROWS;
    int64_t slice = unpacks ? SLICE : m->depth;
    for (int64_t row = 0; row < at->rows; row++)
        memcpy(memory->sums + row * SUMS_STRIDE, memory->bias, BLOCK_COLUMNS * sizeof(float));
    const uint32_t *records =
        m->records + (at->batch * m->rows + at->first_row) * tn_fixed_record(&m->packing);
    tn_fixed_tile tile = {.group_stride = group_stride(m),
                          .ahead_step = tn_ahead_step(isa, 2 * at->rows) + 1};
    for (int64_t column = 0; column < at->columns; column += isa->panel) {
        for (int64_t first = 0; first < m->depth; first += slice) {
            int64_t depth = tn_least(slice, m->depth - first);
            tile.records = records + first / m->packing.group * tile.group_stride;
            tile.groups = depth / m->packing.group;
            tile.sums = memory->sums + column;
            tile.b = tn_packed_panel_at(m, at->first_column + column);
            tile.b.words += tn_packed_words(m, first) * isa->panel;
            if (unpacks) {
                m->fixed_point->unpack(memory->b, &tile.b, tile.groups);
                tile.ahead = (uintptr_t)(tile.b.words + tn_packed_words(m, depth) * isa->panel);
                tile.b.words = memory->b;
            }
            multiply_rows(m, tile, unpacks ? 16 : tn_code_bits(m->packing.kind), at->rows);
        }
    }
}
