// It goes by tiles, so that each element is decoded once for many products.
#include "backend/reference/product.h"

enum { TILE = 64, LANES = 8 };

typedef struct matrix {
    const tn_value *value;
    int64_t offset, strides[2];
} matrix;

typedef struct product {
    const tn_frame *frame;
    matrix a, b, output;
    const tn_value *bias;
    int64_t rows, columns, depth;
} product;

static int part_of(int64_t extent, int64_t first) {
    return extent - first < TILE ? (int)(extent - first) : TILE;
}

static int64_t offset_of(const matrix *m, int64_t row, int64_t column) {
    return m->offset + row * m->strides[0] + column * m->strides[1];
}

static double read_real(const product *p, const tn_value *value, int64_t offset) {
    return tn_read_element(value->storage, p->frame->buffers[value->buffer], offset).real;
}

// Rows are padded with zeros to a multiple of LANES.
static void read_tile(const product *p, const matrix *m, int64_t row, int rows, int64_t column,
                      int columns, double tile[TILE][TILE]) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns || j % LANES; j++)
            tile[i][j] =
                j < columns ? read_real(p, m->value, offset_of(m, row + i, column + j)) : 0;
}

static void add_products(double *restrict sums, const double *a, double b[TILE][TILE], int first,
                         int depth) {
    for (int k = 0; k < depth; k++)
#pragma GCC unroll 8
        for (int j = 0; j < LANES; j++) sums[j] += a[k] * b[k][first + j];
}

static void compute_tile(void *argument, int64_t index, int worker) {
    (void)worker;
    const product *p = argument;
    int64_t across = (p->columns + TILE - 1) / TILE;
    int64_t row = index / across * TILE, column = index % across * TILE;
    int rows = part_of(p->rows, row), columns = part_of(p->columns, column);
    double a[TILE][TILE], b[TILE][TILE], sums[TILE][TILE];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns || j % LANES; j++)
            sums[i][j] = p->bias && j < columns ? read_real(p, p->bias, column + j) : 0;
    for (int64_t k = 0; k < p->depth; k += TILE) {
        int depth = part_of(p->depth, k);
        read_tile(p, &p->a, row, rows, k, depth, a);
        read_tile(p, &p->b, k, depth, column, columns, b);
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < columns; j += LANES) add_products(&sums[i][j], a[i], b, j, depth);
    }
    const tn_value *output = p->output.value;
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++)
            tn_write_element(output->storage, p->frame->buffers[output->buffer],
                             offset_of(&p->output, row + i, column + j),
                             (tn_scalar){.real = sums[i][j]});
}

static matrix matrix_of(const tn_view *view, int64_t offset, const int64_t *symbols) {
    return (matrix){
        view->value,
        offset,
        {tn_evaluate_size(view->strides[0], symbols), tn_evaluate_size(view->strides[1], symbols)}};
}

void tn_reference_product(tn_pool *pool, const tn_step *step, const tn_frame *frame, int64_t a,
                          int64_t b, int64_t output) {
    product p = {.frame = frame,
                 .a = matrix_of(&step->views[0], a, frame->symbols),
                 .b = matrix_of(&step->views[1], b, frame->symbols),
                 .bias = step->bias,
                 .rows = tn_evaluate_size(step->domain.at[1], frame->symbols),
                 .columns = tn_evaluate_size(step->domain.at[2], frame->symbols),
                 .depth = tn_evaluate_size(step->depth, frame->symbols)};
    p.output = (matrix){step->outputs.items[0], output, {p.columns, 1}};
    tn_parallel(pool, (p.rows + TILE - 1) / TILE * ((p.columns + TILE - 1) / TILE), compute_tile,
                &p);
}
