// Defines `matrix_unit`, over eight registers of 16 x 16 words. It needs TARGET, and:
//   CONFIGURE(), RELEASE()
//   LOAD(register, address, stride), STORE(the same)   the stride counts words
//   ADD_PRODUCT(sums, left, right)                     of uint8 by int8

#include <string.h>

enum { SIDE = TN_MATRIX_SIDE };

typedef int32_t matrix_row __attribute__((vector_size(SIDE * 4), aligned(1), may_alias));

static TARGET void begin_matrices(void) {
    CONFIGURE();
}

static TARGET void end_matrices(void) {
    RELEASE();
}

// The last step ends where the depth does, so that it reads nothing past b. What it shares with
// the step before is zero in a.
static TARGET void gather_rows(int32_t *to, int64_t stride, const tn_tile *tile, int64_t rows) {
    const int64_t run = tile->depth, depth = tile->segments * run;
    for (int64_t segment = 0; segment < tile->segments; segment++) {
        for (int64_t row = 0; row < rows; row++) {
            const tn_loose_float *from = tile->a[segment * tile->a_stride + row];
            int32_t *own = to + row * stride + segment * run;
            int64_t i = 0;
            for (; i + SIDE <= run; i += SIDE) memcpy(own + i, from + i, sizeof(matrix_row));
            for (; i + 4 <= run; i += 4) memcpy(own + i, from + i, 4 * sizeof *own);
            for (; i < run; i++) memcpy(own + i, from + i, sizeof *own);
        }
    }
    if (depth % SIDE == 0) return;
    const matrix_row places = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const matrix_row is_new = places >= (int32_t)(SIDE - depth % SIDE);
    for (int64_t row = 0; row < rows; row++, to += stride)
        *(matrix_row *)(to + depth / SIDE * SIDE) = *(matrix_row *)(to + depth - SIDE) & is_new;
}

// Registers 0 to 3 hold the sums, 4 and 5 a, and 6 and 7 b.
static inline __attribute__((always_inline)) TARGET void add_patch(tn_matrix_patch *patch, bool tall,
                                                                   bool wide) {
    const tn_matrix_patch p = *patch;
    const int32_t *lower_start = p.start + SIDE * p.start_stride;
    LOAD(0, p.start, p.start_stride);
    if (wide) LOAD(1, p.start + SIDE, p.start_stride);
    if (tall) LOAD(2, lower_start, p.start_stride);
    if (tall && wide) LOAD(3, lower_start + SIDE, p.start_stride);
    uintptr_t ahead = p.ahead;
    for (int64_t term = 0; term < p.depth; term += SIDE) {
        const tn_loose_float *b = p.b + tn_least(term, p.depth - SIDE) * p.b_stride;
        LOAD(4, p.a + term, p.a_stride);
        LOAD(6, b, p.b_stride);
        ADD_PRODUCT(0, 4, 6);
        if (wide) LOAD(7, b + SIDE, p.b_stride);
        if (wide) ADD_PRODUCT(1, 4, 7);
        if (tall) LOAD(5, p.a + SIDE * p.a_stride + term, p.a_stride);
        if (tall) ADD_PRODUCT(2, 5, 6);
        if (tall && wide) ADD_PRODUCT(3, 5, 7);
        for (int64_t line = 0; line < p.ahead_lines; line++, ahead += 64)
            __builtin_prefetch((const void *)ahead, 0, 2); // NOLINT(performance-no-int-to-ptr)
    }
    patch->ahead = ahead;
    int32_t *lower = p.c + SIDE * p.c_stride;
    STORE(0, p.c, p.c_stride);
    if (wide) STORE(1, p.c + SIDE, p.c_stride);
    if (tall) STORE(2, lower, p.c_stride);
    if (tall && wide) STORE(3, lower + SIDE, p.c_stride);
}

static TARGET void multiply_patch(tn_matrix_patch *patch, int64_t rows, int64_t columns) {
    if (rows > SIDE && columns > SIDE)
        add_patch(patch, true, true);
    else if (rows > SIDE)
        add_patch(patch, true, false);
    else if (columns > SIDE)
        add_patch(patch, false, true);
    else
        add_patch(patch, false, false);
}

static const tn_matrix_unit matrix_unit = {begin_matrices, end_matrices, gather_rows,
                                           multiply_patch};
