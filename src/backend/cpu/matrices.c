// A block of a product of codes, on a matrix unit. That needs rows that are evenly spaced, so each
// slice of a is copied first. Packed weights already lie as it wants them.
#include "backend/cpu/product.h"

enum { SIDE = TN_MATRIX_SIDE, PATCH = 2 * SIDE };

_Static_assert(SIDE + MATRIX_ROWS * (BLOCK_DEPTH + SIDE) <= SMALL_B, "the copy of a fits");

bool tn_suits_matrices(const tn_product *p) {
    enum { LEAST_ROWS = 8 };
    const tn_cpu_matmul *m = &p->matmul;
    return p->workers->matrices && m->codes && m->packed && m->rows >= LEAST_ROWS &&
           m->depth >= SIDE;
}

void tn_sum_on_matrices(const tn_product *p, const tn_part *at, tn_product_scratch *memory) {
    const tn_cpu_matmul *m = &p->matmul;
    const tn_matrix_unit *unit = p->workers->matrices;
    int64_t panel = p->workers->isa->panel;
    int32_t *a = (int32_t *)memory->b + SIDE, *sums = (int32_t *)memory->sums;
    tn_tile rows = {.a = memory->rows, .a_stride = BLOCK_ROWS};
    tn_matrix_patch patch = {.b_stride = panel, .c_stride = SUMS_STRIDE};
    if (p->panels * panel * m->depth > SMALL_B)
        patch.ahead_lines = tn_pieces(PATCH, tn_pieces(at->rows, PATCH));
    unit->begin();
    for (int64_t first = 0; first < m->depth; first += patch.depth) {
        tn_find_rows_of_a(p, at, first, memory, &rows);
        patch.depth = rows.segments * rows.depth;
        patch.a_stride = (tn_pieces(patch.depth, SIDE) | 1) * SIDE;
        patch.start_stride = first ? SUMS_STRIDE : 0;
        unit->gather(a, patch.a_stride, &rows, at->rows);
        for (int64_t left = 0; left < at->columns; left += panel) {
            int64_t own = at->first_column + left, end = tn_least(left + panel, at->columns);
            const tn_loose_float *b = tn_right_operand(p, at->batch) + own * m->depth;
            patch.ahead = (uintptr_t)tn_next_weights(p, at, own, first, patch.depth);
            for (int64_t row = 0; row < at->rows; row += PATCH) {
                for (int64_t column = left; column < end; column += PATCH) {
                    patch.a = a + row * patch.a_stride;
                    patch.b = b + first * panel + (column - left);
                    patch.c = sums + row * SUMS_STRIDE + column;
                    patch.start = first ? patch.c : (const int32_t *)memory->bias + column;
                    unit->multiply(&patch, at->rows - row, end - column);
                }
            }
        }
    }
    unit->end();
}
