// Products on a matrix unit give the bits that vectors do. The unit is AMX where there is one, and
// on any machine its loops over plain arrays, in which the sanitizers see every access.
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "backend/cpu/matmul.h"

static _Thread_local struct {
    int32_t words[8][TN_MATRIX_SIDE][TN_MATRIX_SIDE];
    bool is_configured;
} unit;

static void move(int square, void *memory, int64_t stride, bool stores) {
    if (!unit.is_configured) abort();
    for (int row = 0; row < TN_MATRIX_SIDE; row++) {
        void *own = unit.words[square][row], *other = (char *)memory + row * stride * 4;
        memcpy(stores ? other : own, stores ? own : other, sizeof unit.words[0][0]);
    }
}

static void add_product(int sums, int left, int right) {
    for (int i = 0; i < TN_MATRIX_SIDE * TN_MATRIX_SIDE; i++) {
        int row = i / TN_MATRIX_SIDE, column = i % TN_MATRIX_SIDE;
        uint32_t sum = (uint32_t)unit.words[sums][row][column];
        for (int k = 0; k < 4 * TN_MATRIX_SIDE; k++)
            sum += (uint32_t)(((const uint8_t *)unit.words[left][row])[k] *
                              ((const int8_t *)&unit.words[right][k / 4][column])[k % 4]);
        unit.words[sums][row][column] = (int32_t)sum;
    }
}

#define TARGET
#define CONFIGURE() (unit.is_configured = true)
#define RELEASE() (unit.is_configured = false)
#define LOAD(square, address, stride) move(square, (void *)(address), stride, false)
#define STORE(square, address, stride) move(square, address, stride, true)
#define ADD_PRODUCT add_product
#include "backend/cpu/simd/matrices.inc"

static tn_arena arena;
static tn_workers workers;

static void *random_words(int64_t count) {
    static uint32_t state = 1;
    uint32_t *words = malloc((size_t)count * 4);
    tn_defer(&arena, free, words);
    for (int64_t i = 0; i < count; i++)
        words[i] = (state = state * 1664525 + 1013904223) * 2654435761U;
    return words;
}

// Runs the one that is not NULL.
static void expect_the_same(tn_cpu_matmul *matmul, tn_cpu_conv *conv, int64_t rows,
                            int64_t columns) {
    tn_product_output *output = matmul ? &matmul->output : &conv->output;
    const tn_matrix_unit *units[] = {NULL, &matrix_unit, tn_choose_matrix_unit(workers.isa)};
    output->bias = random_words(columns);
    const void *expected = NULL;
    for (int i = 0; i < TN_COUNT(units) && (!i || units[i]); i++) {
        output->dense = random_words(rows * columns);
        workers.matrices = units[i];
        matmul ? tn_run_matmul(&workers, matmul) : tn_run_conv(&workers, conv);
        if (!i) expected = output->dense;
        assert_memory_equal(output->dense, expected, (size_t)(rows * columns) * 4);
    }
}

static void *random_weights(int64_t depth, int64_t columns) {
    return random_words(tn_whole_pieces(columns, workers.isa->panel) * depth);
}

static void check_matmul(const tn_code_set *codes, int64_t rows, int64_t columns, int64_t depth) {
    tn_cpu_matmul m = {1, rows, columns, depth, .packed = true, .codes = codes};
    m.a = (tn_matrices){random_words(rows * depth), NULL, depth, 1};
    m.b.base = random_weights(depth, columns);
    expect_the_same(&m, NULL, rows, columns);
}

static void check_conv(const tn_code_set *codes, int64_t channels, int64_t filters, int64_t window,
                       int64_t stride) {
    int64_t side = 9, output = (side - 1) / stride + 1;
    tn_conv_axis axis = {side, output, window, stride, 1, window / 2};
    tn_cpu_conv conv = {1,
                        channels,
                        filters,
                        axis,
                        axis,
                        random_words(side * side * channels),
                        random_weights(window * window * channels, filters),
                        true,
                        1,
                        .codes = codes};
    expect_the_same(NULL, &conv, output * output, filters);
}

static void products_match_those_of_vectors(void **state) {
    (void)state;
    const tn_isa *isa = tn_choose_isa();
    const tn_code_set *codes = tn_choose_code_set(isa);
    if (!codes || codes->left != TN_UINT8) skip();
    for (int threads = 1; threads <= 3; threads += 2) {
        size_t size = tn_product_scratch_size();
        workers = (tn_workers){isa, tn_pool_create(&arena, threads),
                               aligned_alloc(64, size * (size_t)threads), size, NULL};
        tn_defer(&arena, free, workers.scratch);
        memset(workers.scratch, 0x5b, size * (size_t)threads);
        check_matmul(codes, 8, 1, 16);
        check_matmul(codes, 17, 33, 17);
        check_matmul(codes, 49, 81, 47);
        check_matmul(codes, 165, 270, 250);
        check_matmul(codes, 20, 20, 771);
        check_conv(codes, 1, 40, 7, 2);
        check_conv(codes, 2, 16, 3, 1);
        check_conv(codes, 19, 70, 3, 1);
        check_conv(codes, 1, 5, 17, 3);
        check_conv(codes, 390, 8, 1, 2);
        tn_arena_release(&arena);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(products_match_those_of_vectors)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
