// The SIMD kernels against plain loops, on every instruction set that this machine has. Operands
// end at or within a byte of an unreadable page.
#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "backend/cpu/attention.h"
#include "backend/cpu/depthwise.h"
#include "backend/cpu/winograd.h"

static tn_arena arena;
static tn_workers workers;

static void unmap(void *argument) {
    size_t *mapping = argument;
    munmap(mapping, *mapping);
}

// Multiples of 1/64, so that sums of their products are exact.
static tn_loose_float *random_floats(int64_t count) {
    static uint32_t state = 1, calls;
    size_t page = (size_t)sysconf(_SC_PAGESIZE), size = (size_t)count * 4 + calls++ % 2;
    size_t usable = (size / page + 2) * page;
    char *mapping =
        mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(mapping != MAP_FAILED);
    *(size_t *)mapping = usable + page;
    tn_defer(&arena, unmap, mapping);
    assert_int_equal(mprotect(mapping + usable, page, PROT_NONE), 0);
    tn_loose_float *floats = (tn_loose_float *)(mapping + usable - size);
    for (int64_t i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        floats[i] = (float)(state >> 25) / 64 - 1;
    }
    return floats;
}

static void on_every_isa(void (*check)(void)) {
    for (const tn_isa *const *isa = tn_isas; *isa; isa++) {
        for (int threads = 1; threads <= 3 && (*isa)->present(); threads += 2) {
            size_t size = tn_winograd_scratch_size(272) + tn_attention_scratch_size(80, 80, true);
            workers = (tn_workers){*isa, tn_pool_create(&arena, threads),
                                   aligned_alloc(64, size * (size_t)threads), size, NULL};
            tn_defer(&arena, free, workers.scratch);
            memset(workers.scratch, 0xff, size * (size_t)threads);
            check();
            tn_arena_release(&arena);
        }
    }
}

static void expect_near(double actual, double expected, double tolerance) {
    if (isnan(expected) ? !isnan(actual) : !(fabs(actual - expected) <= tolerance))
        fail_msg("%s: %.9g should be %.9g", workers.isa->name, actual, expected);
}

typedef enum layout { ROW_MAJOR, COLUMN_MAJOR, SPACED, PACKED } layout;

// What the callbacks are given. Operands keep their batches in reverse order.
typedef struct arguments {
    int64_t batches, sizes[5], rows, columns;
    double *output;
} arguments;

#define DEFINE_OFFSET(operand)                                                                     \
    static int64_t offset_##operand(const void *given, int64_t batch) {                            \
        const arguments *a = given;                                                                \
        return (a->batches - 1 - batch) * a->sizes[operand];                                       \
    }
DEFINE_OFFSET(0)
DEFINE_OFFSET(1)
DEFINE_OFFSET(2)
DEFINE_OFFSET(3)
DEFINE_OFFSET(4)

static tn_matrices random_matrices(arguments *a, int operand, int64_t rows, int64_t columns,
                                   layout order) {
    int64_t (*offsets[])(const void *, int64_t) = {offset_0, offset_1, offset_2, offset_3,
                                                   offset_4};
    int64_t spacing = order == SPACED ? 2 : 1;
    a->sizes[operand] = rows * columns * spacing;
    return (tn_matrices){random_floats(a->batches * a->sizes[operand]), offsets[operand],
                         order == COLUMN_MAJOR ? 1 : columns * spacing,
                         order == COLUMN_MAJOR ? rows : spacing};
}

static double element(const tn_matrices *m, const arguments *a, int64_t batch, int64_t row,
                      int64_t column) {
    return tn_matrix_at(m, a, batch)[row * m->row_stride + column * m->column_stride];
}

static const void *packed(const tn_loose_float *b, int64_t depth, int64_t columns) {
    int64_t panel = workers.isa->panel;
    tn_loose_float *result = random_floats(tn_whole_pieces(columns, panel) * depth);
    for (int64_t k = 0; k < depth; k++)
        for (int64_t n = 0; n < tn_whole_pieces(columns, panel); n++)
            result[(n / panel * depth + k) * panel + n % panel] =
                n < columns ? b[k * columns + n] : 0;
    return result;
}

// It adds, so that a block which comes twice shows.
static void widen(const void *given, int64_t batch, int64_t first_row, int64_t rows,
                  int64_t first_column, int64_t columns, const float *tile, int64_t stride) {
    const arguments *a = given;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++)
            a->output[(batch * a->rows + first_row + i) * a->columns + first_column + j] +=
                tile[i * stride + j];
}

// Successive calls go through every pairing of bias and epilogue.
static tn_product_output next_output(arguments *a) {
    static int calls;
    calls = (calls + 1) % 5;
    int64_t count = a->batches * a->rows * a->columns;
    a->output = TN_NEW(&arena, double, count);
    return (tn_product_output){calls & 1 ? random_floats(a->columns) : NULL,
                               calls & 2 ? widen : NULL,
                               random_floats(count),
                               {NULL}};
}

static void expect_product(const tn_product_output *output, const arguments *a, int64_t index,
                           double sum, double tolerance) {
    const tn_loose_float *bias = output->bias, *dense = output->dense;
    expect_near(output->epilogue ? a->output[index] : dense[index],
                sum + (bias ? bias[index % a->columns] : 0), tolerance);
}

static void check_matmul(const int64_t size[4], layout left, layout right) {
    arguments a = {.batches = size[0], .rows = size[1], .columns = size[2]};
    tn_cpu_matmul m = {size[0], size[1], size[2], size[3], .arguments = &a};
    m.a = random_matrices(&a, 0, m.rows, m.depth, left);
    tn_matrices b = m.b = random_matrices(&a, 1, m.depth, m.columns, right);
    if (right == PACKED && m.batches) {
        b.offset = NULL;
        m.b = (tn_matrices){.base = packed(b.base, m.depth, m.columns)};
        m.packed = true;
    }
    m.backwards = left == SPACED;
    m.output = next_output(&a);
    tn_run_matmul(&workers, &m);
    for (int64_t i = 0; i < m.batches * m.rows * m.columns; i++) {
        int64_t batch = i / m.columns / m.rows, row = i / m.columns % m.rows;
        const tn_loose_float *x = tn_matrix_at(&m.a, &a, batch) + row * m.a.row_stride;
        const tn_loose_float *y = tn_matrix_at(&b, &a, batch) + i % m.columns * b.column_stride;
        double sum = 0;
        for (int64_t k = 0; k < m.depth; k++)
            sum += (double)x[k * m.a.column_stride] * y[k * b.row_stride];
        expect_product(&m.output, &a, i, sum, 0);
    }
}

static void check_matmuls(void) {
    static const int64_t sizes[][4] = {
        {1, 1, 1, 1},    {2, 1, 300, 70},   {1, 2, 64, 801}, {3, 7, 17, 33},     {1, 230, 1, 50},
        {1, 13, 48, 1},  {1, 223, 33, 40},  {2, 8, 270, 19}, {1, 5, 9, 0},       {0, 3, 3, 3},
        {1, 0, 3, 3},    {1, 21, 70, 401},  {5, 10, 32, 16}, {1, 3, 0, 3},       {1, 3, 200, 30},
        {3, 50, 64, 20}, {1, 150, 20, 400}, {1, 50, 600, 9}, {1, 220, 70, 1030},
    };
    for (int i = 0; i < TN_COUNT(sizes); i++)
        for (layout left = ROW_MAJOR; left <= SPACED; left++)
            for (layout right = ROW_MAJOR; right <= PACKED; right++)
                check_matmul(sizes[i], left, right);
    for (int64_t rows = 1; rows <= TN_TILE_ROWS; rows++)
        for (int64_t columns = 3; columns < workers.isa->panel; columns += workers.isa->lanes)
            check_matmul((int64_t[]){1, rows, columns, 5}, ROW_MAJOR, PACKED);
}

// Four codes in place of each float, none larger than `limit`.
static tn_loose_float *random_codes(int64_t words, int limit) {
    static uint32_t state = 1;
    tn_loose_float *floats = random_floats(words);
    for (int64_t i = 0; i < 4 * words; i++) {
        state = state * 1664525 + 1013904223;
        int code = (int)(state >> 24) - 128;
        ((int8_t *)floats)[i] = (int8_t)(code > limit ? limit : code < -limit ? -limit : code);
    }
    return floats;
}

static void check_code_matmul(const tn_code_set *set, const int64_t size[3], bool pack, int limit) {
    arguments a = {.batches = 1, .rows = size[0], .columns = size[1]};
    tn_cpu_matmul m = {1, size[0], size[1], size[2], .packed = pack, .codes = set, .arguments = &a};
    const tn_loose_float *b = random_codes(m.depth * m.columns, limit);
    m.a = (tn_matrices){random_codes(m.rows * m.depth, 128), NULL, m.depth, 1};
    m.b = (tn_matrices){pack ? packed(b, m.depth, m.columns) : b, NULL, 1, m.depth};
    m.output = (tn_product_output){
        random_codes(m.columns, 100), NULL, random_floats(m.rows * m.columns), {NULL}};
    tn_run_matmul(&workers, &m);
    for (int64_t i = 0; i < m.rows * m.columns; i++) {
        int64_t column = i % m.columns;
        int32_t bias, found;
        memcpy(&bias, (const char *)m.output.bias + 4 * column, sizeof bias);
        memcpy(&found, (const char *)m.output.dense + 4 * i, sizeof found);
        int64_t sum = bias;
        for (int64_t k = 0; k < 4 * m.depth; k++) {
            int8_t left = ((const int8_t *)m.a.base)[i / m.columns * 4 * m.depth + k];
            int64_t word = pack ? k / 4 * m.columns + column : column * m.depth + k / 4;
            sum += (int64_t)(set->left == TN_UINT8 ? (uint8_t)left : left) *
                   ((const int8_t *)b)[4 * word + k % 4];
        }
        assert_int_equal(found, sum);
    }
}

// Weights of up to 64 take the quick tiles, where there are any; at 65 those would saturate.
static void check_code_matmuls(void) {
    static const int64_t sizes[][3] = {{1, 300, 9},  {2, 130, 5},  {3, 129, 1},
                                       {7, 33, 401}, {55, 70, 13}, {4, 1, 3}};
    static const int limits[] = {64, 65, 128};
    for (const tn_code_set *const *set = tn_code_sets; *set; set++)
        if (strcmp((*set)->isa, workers.isa->name) == 0 && (*set)->present())
            for (int i = 0; i < TN_COUNT(sizes); i++)
                for (int form = 0; form < 6; form++)
                    check_code_matmul(*set, sizes[i], form % 2, limits[form / 2]);
}

static void check_nibble_matmul(const tn_fixed_point *fixed_point, int64_t rows, int64_t columns,
                                int64_t depth, int64_t group) {
    arguments a = {.batches = 1, .rows = rows, .columns = columns};
    int64_t panel = workers.isa->panel, words = group / 8 + 1, each = depth / group * words;
    int64_t count = tn_whole_pieces(columns, panel) * each;
    typedef uint32_t loose_word __attribute__((aligned(1), may_alias));
    loose_word *b = (loose_word *)random_codes(count, 128);
    for (int64_t i = 0; i < count; i++) // scales of 1/2, 1, 2 and 4
        if (i / panel % words == words - 1) b[i] = 0x3f000000 + (b[i] & 0x0180000f);
    tn_cpu_matmul m = {1,
                       rows,
                       columns,
                       depth,
                       .b.base = b,
                       .packed = true,
                       .packing.group = (int)group,
                       .arguments = &a};
    m.a = random_matrices(&a, 0, rows, depth, ROW_MAJOR);
    m.output = next_output(&a);
    m.fixed_point = fixed_point;
    m.records = TN_NEW(&arena, uint32_t, rows * depth / group * tn_fixed_record(&m.packing));
    tn_run_matmul(&workers, &m);
    for (int64_t i = 0; i < rows * columns; i++) {
        double sum = 0;
        for (int64_t k = 0, n = i % columns; k < depth; k++) {
            const loose_word *own = b + (n / panel * each + k / group * words) * panel + n % panel;
            uint32_t code = own[k % group / 8 * panel] >> 4 * (k % 8 / 2 + 4 * (k % 2)) & 15;
            uint32_t last = own[(words - 1) * panel];
            sum += element(&m.a, &a, 0, i / columns, k) *
                   ldexp((double)code - (last & 15), (int)(last >> 23) - 127);
        }
        expect_product(&m.output, &a, i, sum, 0);
    }
}

static void check_nibble_sizes(const tn_fixed_point *fixed_point) {
    check_nibble_matmul(fixed_point, 1, 300, 256, 128);
    check_nibble_matmul(fixed_point, 2, 17, 48, 16);
    for (int rows = 3; rows <= 23; rows++) check_nibble_matmul(fixed_point, rows, 70, 128, 64);
    check_nibble_matmul(fixed_point, 13, 70, 384, 128);
    check_nibble_matmul(fixed_point, 50, 9, 416, 32);
    check_nibble_matmul(fixed_point, 230, 5, 32, 16);
}

static void check_nibble_matmuls(void) {
    check_nibble_sizes(NULL);
    for (const tn_code_set *const *set = tn_code_sets; *set; set++)
        if (strcmp((*set)->isa, workers.isa->name) == 0 && (*set)->present() && (*set)->fixed_point)
            check_nibble_sizes((*set)->fixed_point);
}

static tn_conv_axis axis(int64_t input, int64_t window, int64_t stride, int64_t dilation,
                         int64_t before, int64_t after) {
    int64_t output = (input + before + after - (window - 1) * dilation - 1) / stride + 1;
    return (tn_conv_axis){input, output, window, stride, dilation, before};
}

// Any other form is a count of groups, with weights that are not packed.
enum { DEPTHWISE = -2, WINOGRAD = -1, DIRECT = 0 };

static const void *spread(const tn_loose_float *weights, int64_t channels, int64_t filters) {
    int64_t plane = channels * filters;
    tn_loose_float *points = random_floats(36 * plane);
    for (int64_t i = 0; i < 36 * plane; i++) {
        double sum = 0;
        for (int tap = 0; tap < 9; tap++)
            sum += tn_winograd_factors[i / plane / 6][tap / 3] *
                   tn_winograd_factors[i / plane % 6][tap % 3] * weights[tap * plane + i % plane];
        points[i] = (float)sum;
    }
    return packed(points, 36 * channels, filters);
}

static void check_conv(int form, int64_t images, int64_t channels, int64_t filters, tn_conv_axis h,
                       tn_conv_axis w) {
    arguments a = {.batches = 1, .rows = images * h.output * w.output, .columns = filters};
    bool winograd = form == WINOGRAD;
    int64_t taps = h.window * w.window, groups = form == DEPTHWISE ? channels : form > 0 ? form : 1;
    int64_t share = channels / groups;
    const tn_loose_float *x = random_floats(images * h.input * w.input * channels);
    const tn_loose_float *weights = random_floats(taps * share * filters);
    tn_cpu_conv conv = {images, channels, filters,   h,      w,
                        x,      weights,  form <= 0, groups, .arguments = &a};
    if (conv.packed) conv.weights = packed(weights, taps * share, filters);
    conv.output = next_output(&a);
    if (winograd) conv.weights = spread(weights, channels, filters);
    (winograd            ? tn_run_winograd
     : form == DEPTHWISE ? tn_run_depthwise
                         : tn_run_conv)(&workers, &conv);
    for (int64_t i = 0; i < a.rows * filters; i++) {
        int64_t row = i / filters, image = row / w.output / h.output;
        double sum = 0;
        for (int64_t tap = 0; tap < taps; tap++) {
            int64_t y = row / w.output % h.output * h.stride + tap / w.window * h.dilation;
            int64_t z = row % w.output * w.stride + tap % w.window * w.dilation - w.padding;
            y -= h.padding;
            if (y < 0 || y >= h.input || z < 0 || z >= w.input) continue;
            int64_t filter = i % filters, first = filter / (filters / groups) * share;
            for (int64_t c = 0, k = tap * share; c < share; c++, k++)
                sum += (double)x[((image * h.input + y) * w.input + z) * channels + first + c] *
                       weights[conv.packed ? k * filters + filter : filter * taps * share + k];
        }
        expect_product(&conv.output, &a, i, sum,
                       winograd ? 1e-5 * sqrt(9.0 * (double)channels) : 0);
    }
}

static void check_convs(void) {
    check_conv(1, 2, 19, 70, axis(5, 3, 1, 1, 1, 1), axis(6, 2, 1, 1, 1, 1));
    check_conv(3, 2, 12, 48, axis(7, 3, 2, 1, 1, 1), axis(6, 3, 1, 1, 1, 1));
    check_conv(2, 1, 34, 10, axis(5, 1, 1, 1, 0, 0), axis(6, 3, 1, 2, 1, 1));
    check_conv(DIRECT, 2, 3, 20, axis(23, 7, 2, 1, 3, 3), axis(21, 7, 2, 1, 3, 3));
    check_conv(DIRECT, 1, 17, 70, axis(9, 3, 1, 1, 1, 1), axis(8, 3, 1, 1, 1, 1));
    check_conv(DIRECT, 3, 16, 5, axis(11, 5, 1, 2, 4, 0), axis(12, 5, 1, 1, 0, 7));
    check_conv(DIRECT, 1, 401, 16, axis(4, 2, 1, 1, 1, 0), axis(5, 3, 2, 1, 1, 1));
    check_conv(DIRECT, 1, 130, 9, axis(4, 3, 1, 1, 1, 1), axis(4, 3, 1, 1, 1, 1));
    check_conv(DIRECT, 2, 5, 7, axis(6, 2, 1, 3, 0, 0), axis(9, 3, 2, 2, 2, 1));
    check_conv(DIRECT, 1, 7, 3, axis(2, 2, 1, 1, 0, 1), axis(90, 61, 5, 1, 9, 9));
    check_conv(DIRECT, 1, 1, 3, axis(30, 19, 3, 1, 2, 2), axis(1, 1, 1, 1, 0, 0));
    check_conv(DIRECT, 1, 0, 3, axis(3, 3, 1, 1, 1, 1), axis(3, 3, 1, 1, 1, 1));
}

static void check_depthwise_convs(void) {
    check_conv(DEPTHWISE, 2, 72, 72, axis(9, 3, 1, 1, 1, 1), axis(11, 3, 1, 1, 1, 1));
    check_conv(DEPTHWISE, 1, 3, 3, axis(7, 5, 2, 1, 2, 2), axis(40, 5, 2, 1, 2, 2));
    check_conv(DEPTHWISE, 1, 2, 2, axis(4, 2, 1, 1, 0, 0), axis(21, 2, 1, 1, 0, 0));
    check_conv(DEPTHWISE, 1, 300, 300, axis(5, 3, 1, 2, 7, 1), axis(37, 3, 1, 3, 1, 9));
    check_conv(DEPTHWISE, 3, 16, 16, axis(1, 1, 1, 1, 0, 0), axis(300, 9, 1, 1, 8, 0));
    check_conv(DEPTHWISE, 1, 5, 5, axis(4, 2, 1, 1, 1, 0), axis(20, 17, 1, 1, 8, 8));
    check_conv(DEPTHWISE, 1, 29, 29, axis(3, 7, 1, 1, 3, 3), axis(3, 7, 1, 1, 3, 3));
    check_conv(DEPTHWISE, 1, 40, 40, axis(30, 3, 1, 1, 1, 1), axis(30, 3, 1, 1, 1, 1));
}

static void check_winograd_convs(void) {
    check_conv(WINOGRAD, 2, 16, 70, axis(13, 3, 1, 1, 1, 1), axis(18, 3, 1, 1, 1, 1));
    check_conv(WINOGRAD, 1, 48, 5, axis(7, 3, 1, 1, 0, 0), axis(140, 3, 1, 1, 2, 0));
    check_conv(WINOGRAD, 1, 272, 33, axis(8, 3, 1, 1, 1, 1), axis(8, 3, 1, 1, 1, 1));
    check_conv(WINOGRAD, 3, 32, 130, axis(1, 3, 1, 1, 1, 1), axis(3, 3, 1, 1, 0, 0));
    check_conv(WINOGRAD, 1, 16, 16, axis(9, 3, 1, 1, 5, 5), axis(4, 3, 1, 1, 0, 1));
}

// Queries take turns at each kind of mask.
static float masked(int64_t batch, int64_t query, int64_t key, float score) {
    switch ((query + batch) % 7) {
    case 1: return -FLT_MAX;
    case 2: return -INFINITY;
    case 3: return key < 260 ? -INFINITY : score;
    case 4: return score + (float)key / 8;
    case 5: return key == 2 ? NAN : score;
    case 6: return key % 2 ? -FLT_MAX : score - 500;
    default: return score / 2;
    }
}

static void mask(const void *given, int64_t batch, int64_t first_query, int64_t queries,
                 int64_t first_key, int64_t keys, float *block, int64_t stride) {
    (void)given;
    for (int64_t i = 0; i < queries; i++)
        for (int64_t j = 0; j < keys; j++)
            block[i * stride + j] =
                masked(batch, first_query + i, first_key + j, block[i * stride + j]);
}

static void expect_attention_row(const tn_cpu_attention *t, int64_t batch, int64_t query) {
    double weights[600], top = -INFINITY, total = 0;
    for (int64_t key = 0; key < t->keys; key++) {
        double score = 0;
        for (int64_t d = 0; d < t->depth; d++)
            score += element(&t->q, t->arguments, batch, query, d) *
                     element(&t->k, t->arguments, batch, key, d);
        for (int side = 0; side < 2; side++)
            for (int64_t d = 0; t->tables[side].base && d < t->depth; d++)
                score +=
                    element(side ? &t->k : &t->q, t->arguments, batch, side ? key : query, d) *
                    element(&t->tables[side], t->arguments, batch, key - query + t->queries - 1, d);
        weights[key] = t->score ? masked(batch, query, key, (float)score) : score;
        top = fmax(top, weights[key]);
    }
    for (int64_t key = 0; key < t->keys; key++) total += weights[key] = exp(weights[key] - top);
    for (int64_t e = 0; e < t->width; e++) {
        double sum = 0;
        for (int64_t key = 0; key < t->keys; key++)
            sum += weights[key] / total * element(&t->v, t->arguments, batch, key, e);
        expect_near(element(&t->output, t->arguments, batch, query, e),
                    top == -INFINITY && t->zero_masked_rows ? 0 : sum, 5e-5);
    }
}

static void check_attentions(void) {
    static const int64_t sizes[][5] = {
        {7, 1, 300, 33, 32}, {2, 31, 7, 64, 70}, {1, 271, 19, 5, 3}, {1, 8, 530, 17, 16},
        {2, 3, 0, 4, 4},     {1, 7, 1, 1, 1},    {3, 5, 64, 0, 80},
    };
    for (int i = 0; i < TN_COUNT(sizes); i++) {
        for (int form = 0; form < 7; form++) {
            const int64_t *size = sizes[i];
            arguments a = {.batches = size[0]};
            tn_cpu_attention t = {size[0], size[1], size[2], size[3], size[4], .arguments = &a};
            layout order = form < 3 ? form : ROW_MAJOR;
            for (int side = 0; side < 2; side++)
                if (form > 3 && (form - 3) >> side & 1)
                    t.tables[side] = random_matrices(&a, 4, t.queries + t.keys - 1, t.depth, order);
            t.q = random_matrices(&a, 0, t.queries, t.depth, order);
            t.k = random_matrices(&a, 1, t.keys, t.depth, order);
            t.v = random_matrices(&a, 2, t.keys, t.width, order);
            t.output = random_matrices(&a, 3, t.queries, t.width, order);
            t.score = form == 2 ? NULL : mask;
            t.zero_masked_rows = form == 3;
            tn_run_attention(&workers, &t);
            for (int64_t row = 0; row < t.batches * t.queries; row++)
                expect_attention_row(&t, row / t.queries, row % t.queries);
        }
    }
}

static void check_exp(void) {
    enum { COUNT = 86 * 256 };
    static float x[COUNT];
    for (int i = 0; i < COUNT; i++) x[i] = (float)-i / 255.7F;
    float maximum = -INFINITY, sum = 0;
    workers.isa->soften(&(tn_softmax_step){1, COUNT, x, x, .maxima = &maximum, .sums = &sum});
    for (int i = 0; i < COUNT; i++) {
        double expected = exp((double)((float)-i / 255.7F));
        expect_near(x[i], expected, 2 * ldexp(FLT_EPSILON, ilogb(expected)));
    }
}

#define DEFINE_TEST(name, check)                                                                   \
    static void name(void **state) {                                                               \
        (void)state;                                                                               \
        on_every_isa(check);                                                                       \
    }
DEFINE_TEST(matmul_matches_plain_loops, check_matmuls)
DEFINE_TEST(products_of_codes_are_exact, check_code_matmuls)
DEFINE_TEST(four_bit_weights_match_plain_loops, check_nibble_matmuls)
DEFINE_TEST(conv_matches_plain_loops, check_convs)
DEFINE_TEST(depthwise_matches_plain_loops, check_depthwise_convs)
DEFINE_TEST(winograd_matches_plain_loops, check_winograd_convs)
DEFINE_TEST(attention_matches_plain_loops, check_attentions)
DEFINE_TEST(exp_is_within_two_ulp, check_exp)

static void choose(void *chosen) {
    *(const tn_isa **)chosen = tn_choose_isa();
}

static void the_environment_forces_a_set(void **state) {
    (void)state;
    const tn_isa *isa = NULL;
    setenv("TENON_CPU_ISA", "portable", 1);
    assert_int_equal(tn_protect(choose, (void *)&isa), TN_OK);
    assert_string_equal(isa->name, "portable");
    setenv("TENON_CPU_ISA", "mmx", 1);
    assert_int_equal(tn_protect(choose, (void *)&isa), TN_INVALID_ARGUMENT);
    assert_non_null(strstr(tn_last_error(), "it has 'portable'"));
    unsetenv("TENON_CPU_ISA");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmul_matches_plain_loops),
        cmocka_unit_test(products_of_codes_are_exact),
        cmocka_unit_test(four_bit_weights_match_plain_loops),
        cmocka_unit_test(conv_matches_plain_loops),
        cmocka_unit_test(depthwise_matches_plain_loops),
        cmocka_unit_test(winograd_matches_plain_loops),
        cmocka_unit_test(attention_matches_plain_loops),
        cmocka_unit_test(exp_is_within_two_ulp),
        cmocka_unit_test(the_environment_forces_a_set),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
