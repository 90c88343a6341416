// Det and Inverse, over [batch, n, n] values: by elimination, or the smallest Det by cofactors.
#include "ops/lowering.h"

enum { BY_COFACTORS = 3 };

// Of the rows from `row` on, and the columns that are not in `used`.
static tn_expr *minor_of(tn_value *a, int n, int row, unsigned used) {
    tn_ir *ir = a->ir;
    tn_expr *sum = NULL;
    for (int column = 0, terms = 0; column < n; column++) {
        if (used >> column & 1) continue;
        tn_dims index = TN_DIMS(tn_axis(0, a->shape.at[0]), tn_size(ir, row), tn_size(ir, column));
        tn_expr *term =
            tn_multiply(tn_load(a, index), minor_of(a, n, row + 1, used | 1U << column));
        sum = sum ? tn_binary(terms % 2 ? TN_SUBTRACT : TN_ADD, sum, term) : term;
        terms++;
    }
    return sum ? sum : tn_number(ir, a->type, 1);
}

// [batch]: the row from k on whose element in column k is largest.
static tn_value *pivot_rows(tn_value *a, tn_dim k) {
    tn_dims shape = TN_DIMS(a->shape.at[0]);
    tn_dim n = a->shape.at[1], batch = tn_axes(shape).at[0], i = tn_fresh_axis(tn_subtract(n, k));
    tn_expr *height = tn_unary(TN_ABS, tn_load(a, TN_DIMS(batch, tn_add(k, i), k)));
    tn_value *peak = tn_map(a->type, shape, tn_reduce(TN_MAX, i, height));
    tn_dim row = tn_select(tn_less(height, element(peak)), tn_plus(n, -1), tn_add(k, i));
    return tn_map(TN_INT32, shape, tn_reduce(TN_MIN, i, tn_cast(row, TN_INT32)));
}

// Clears column k below the diagonal, or on both sides of it, and keeps the determinant: a swap
// negates the pivot's row.
static tn_value *eliminate(tn_value *a, tn_dim k, bool both_sides) {
    tn_dims at = tn_axes(a->shape);
    tn_dim batch = at.at[0], i = at.at[1], j = at.at[2];
    tn_dim pivot = tn_cast(tn_load(pivot_rows(a, k), TN_DIMS(batch)), TN_INDEX);
    tn_dim row = tn_select(tn_equal(i, pivot), k, i);
    tn_expr *above = tn_load(a, TN_DIMS(batch, pivot, j)), *zero = tn_like(above, 0);
    tn_expr *lead = tn_load(a, TN_DIMS(batch, pivot, k));
    tn_expr *factor =
        tn_select(tn_equal(lead, zero), zero, tn_divide(tn_load(a, TN_DIMS(batch, row, k)), lead));
    tn_expr *cleared = tn_subtract(tn_load(a, TN_DIMS(batch, row, j)), tn_multiply(factor, above));
    tn_expr *own = tn_select(tn_equal(pivot, k), above, tn_unary(TN_NEGATE, above));
    tn_expr *y = tn_select(tn_equal(i, k), own, cleared);
    if (!both_sides) y = tn_select(tn_less(i, k), element(a), y);
    return tn_pinned_copy(tn_map(a->type, a->shape, y), a->type);
}

static tn_expr *by_elimination(tn_value *a, int64_t n) {
    for (int64_t k = 0; k < n - 1; k++) a = eliminate(a, tn_size(a->ir, k), false);
    tn_dim i = tn_fresh_axis(a->shape.at[1]);
    return tn_reduce(TN_MULTIPLY, i, tn_load(a, TN_DIMS(tn_axis(0, a->shape.at[0]), i, i)));
}

// The input as [batch, n, n], in its wide type.
static tn_value *square_matrices(tn_lowering *op, tn_value *x) {
    int rank = x->shape.rank;
    require_equal(op, x, rank - 2, x, rank - 1);
    tn_dim n = size(op, tn_settle(x->shape.at[rank - 1]));
    return tn_reshape(tn_convert_value(x, tn_wide_type(x->type)),
                      TN_DIMS(tn_span(op->ir, x->shape, 0, rank - 2), n, n));
}

static void lower_det(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, TN_MAX_RANK), *a = square_matrices(op, x);
    int64_t n = tn_settle(a->shape.at[1]);
    tn_expr *value = n <= BY_COFACTORS ? minor_of(a, (int)n, 0, 0) : by_elimination(a, n);
    tn_value *y = tn_map(x->type, TN_DIMS(a->shape.at[0]), value);
    output(op, 0, tn_reshape(y, tn_dims_range(x->shape, 0, x->shape.rank - 2)));
}

// The steps that make a matrix diagonal are done to an identity beside it.
static void lower_inverse(tn_lowering *op) {
    tn_value *x = float_input(op, 0, 2, TN_MAX_RANK), *a = square_matrices(op, x);
    int64_t n = tn_settle(a->shape.at[1]);
    tn_dims shape = a->shape, at = tn_axes(shape);
    tn_value *identity = tn_map(a->type, shape, tn_cast(tn_equal(at.at[1], at.at[2]), a->type));
    a = tn_concat((tn_value *[]){a, identity}, 2, 2);
    for (int64_t k = 0; k < n; k++) a = eliminate(a, size(op, k), true);
    tn_expr *y = tn_divide(tn_load(a, tn_dims_set(at, 2, tn_plus(at.at[2], n))),
                           tn_load(a, tn_dims_set(at, 2, at.at[1])));
    output(op, 0, tn_reshape(tn_map(x->type, shape, y), x->shape));
}

const tn_operator tn_determinant_operators[] = {
    {"Det", lower_det, 0},
    {"com.microsoft/Inverse", lower_inverse, 0},
    {0},
};
