// It goes by tiles, so that each element is decoded once for many products.
#include "backend/reference/product.h"

#include <string.h>

enum { TILE = 64, LANES = 32 };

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

static void *data_of(const product *p, const tn_value *value) {
    return p->frame->buffers[value->buffer];
}

// Integers wrap, as their sums do.
typedef union tile {
    double real[TILE][TILE];
    uint32_t integer[TILE][TILE];
} tile;

static void read_row(const product *p, const matrix *m, int64_t offset, int columns, tile *t,
                     int row) {
    tn_type type = m->value->storage;
    const char *data = data_of(p, m->value);
    int64_t stride = m->strides[1];
    if (type == TN_INT32) {
        if (stride == 1) memcpy(t->integer[row], data + offset * 4, (size_t)columns * 4);
        for (int j = 0; stride != 1 && j < columns; j++)
            memcpy(&t->integer[row][j], data + (offset + j * stride) * 4, 4);
        memset(t->integer[row] + columns, 0, (size_t)(-columns & (LANES - 1)) * 4);
        return;
    }
    for (int j = 0; j < columns; j++) {
        int64_t place = offset + j * stride;
        float single;
        if (type == TN_FLOAT64) {
            memcpy(&t->real[row][j], data + place * 8, 8);
        } else if (type == TN_FLOAT32) {
            memcpy(&single, data + place * 4, 4);
            t->real[row][j] = single;
        } else {
            t->real[row][j] = tn_read_element(type, data, place).real;
        }
    }
    memset(t->real[row] + columns, 0, (size_t)(-columns & (LANES - 1)) * 8);
}

// Rows are padded with zeros to a multiple of LANES.
static void read_tile(const product *p, const matrix *m, int64_t row, int rows, int64_t column,
                      int columns, tile *t) {
    for (int i = 0; i < rows; i++) read_row(p, m, offset_of(m, row + i, column), columns, t, i);
}

#define ADD_PRODUCTS(kind)                                                                         \
    for (int i = 0; i < rows; i++)                                                                 \
        for (int first = 0; first < columns; first += LANES) {                                     \
            __typeof__(a->kind[0][0] + 0) some[LANES];                                             \
            memcpy(some, &sums->kind[i][first], sizeof some);                                      \
            for (int k = 0; k < depth; k++) {                                                      \
                _Pragma("GCC unroll 32") for (int j = 0; j < LANES; j++) some[j] +=                \
                    a->kind[i][k] * b->kind[k][first + j];                                         \
            }                                                                                      \
            memcpy(&sums->kind[i][first], some, sizeof some);                                      \
        }

static inline __attribute__((always_inline)) void add_products(bool integers, tile *sums,
                                                               const tile *a, const tile *b,
                                                               int rows, int columns, int depth) {
    if (integers) {
        ADD_PRODUCTS(integer)
    } else {
        ADD_PRODUCTS(real)
    }
}

// The same loops in wider vectors. With no fused multiply-add, they give the same bits.
#if defined(__x86_64__)
#define HAS_WIDE_VECTORS __builtin_cpu_supports("avx2")
__attribute__((target("avx2")))
#else
#define HAS_WIDE_VECTORS false
#endif
static void
add_products_widely(bool integers, tile *sums, const tile *a, const tile *b, int rows, int columns,
                    int depth) {
    add_products(integers, sums, a, b, rows, columns, depth);
}

static void compute_tile(void *argument, int64_t index, int worker) {
    (void)worker;
    const product *p = argument;
    const tn_value *output = p->output.value;
    bool integers = p->a.value->storage == TN_INT32;
    int64_t across = (p->columns + TILE - 1) / TILE;
    int64_t row = index / across * TILE, column = index % across * TILE;
    int rows = part_of(p->rows, row), columns = part_of(p->columns, column);
    tile a, b, sums;
    if (p->bias)
        read_tile(p, &(matrix){p->bias, 0, {0, 1}}, row, rows, column, columns, &sums);
    else
        memset(&sums, 0, (size_t)rows * sizeof sums.real[0]);
    for (int64_t k = 0; k < p->depth; k += TILE) {
        int depth = part_of(p->depth, k);
        read_tile(p, &p->a, row, rows, k, depth, &a);
        read_tile(p, &p->b, k, depth, column, columns, &b);
        if (HAS_WIDE_VECTORS)
            add_products_widely(integers, &sums, &a, &b, rows, columns, depth);
        else
            add_products(integers, &sums, &a, &b, rows, columns, depth);
    }
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++)
            tn_write_element(output->storage, data_of(p, output),
                             offset_of(&p->output, row + i, column + j),
                             integers ? (tn_scalar){.integer = sums.integer[i][j]}
                                      : (tn_scalar){.real = sums.real[i][j]});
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
