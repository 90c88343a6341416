// Matrix products.
#include "ops/lowering.h"

tn_value *tn_broadcast_matmul(tn_lowering *op, tn_value *a, tn_value *b) {
    bool a_is_vector = a->shape.rank == 1, b_is_vector = b->shape.rank == 1;
    if (a->type != b->type)
        fail(op, "%s cannot multiply %s by %s: the types differ", op->node->type,
             tn_type_name(a->type), tn_type_name(b->type));
    require_equal(op, a, a->shape.rank - 1, b, b_is_vector ? 0 : b->shape.rank - 2);
    if (a_is_vector) a = tn_reshape(a, TN_DIMS(size(op, 1), a->shape.at[0]));
    if (b_is_vector) b = tn_reshape(b, TN_DIMS(b->shape.at[0], size(op, 1)));

    int a_rank = a->shape.rank, b_rank = b->shape.rank;
    tn_dims batch = broadcast_or_fail(op, tn_dims_range(a->shape, 0, a_rank - 2),
                                      tn_dims_range(b->shape, 0, b_rank - 2));
    a = tn_expand(a, tn_dims_join(batch, tn_dims_range(a->shape, a_rank - 2, a_rank)));
    b = tn_expand(b, tn_dims_join(batch, tn_dims_range(b->shape, b_rank - 2, b_rank)));
    tn_value *product = tn_matmul(a, b);

    tn_dims shape = product->shape;
    if (b_is_vector) shape = tn_dims_remove(shape, batch.rank + 1);
    if (a_is_vector) shape = tn_dims_remove(shape, batch.rank);
    return tn_reshape(product, shape);
}

static void lower_matmul(tn_lowering *op) {
    output(op, 0,
           tn_broadcast_matmul(op, input_of_rank(op, 0, 1, TN_MAX_RANK),
                               input_of_rank(op, 1, 1, TN_MAX_RANK)));
}

static tn_value *transposed_if(tn_lowering *op, const char *name, tn_value *x) {
    int rank = x->shape.rank;
    return rank > 1 && integer_attribute(op, name, 0) ? tn_move_axis(x, rank - 2, rank - 1) : x;
}

// An integer is scaled as a float, since the factor is one.
static tn_expr *scaled(tn_expr *x, double factor) {
    if (factor == 1 || tn_is_float(x->type)) return tn_multiply(x, tn_like(x, factor));
    return tn_cast(scaled(tn_cast(x, TN_FLOAT64), factor), x->type);
}

static void lower_gemm(tn_lowering *op) {
    tn_value *a = transposed_if(op, "transA", input_of_rank(op, 0, 1, TN_MAX_RANK));
    tn_value *product =
        tn_broadcast_matmul(op, a, transposed_if(op, "transB", input_of_rank(op, 1, 2, 2)));
    tn_expr *sum = scaled(element(product), float_attribute(op, "alpha", 1));
    double beta = float_attribute(op, "beta", 1);
    if (optional_input(op, 2) && beta != 0)
        sum = tn_add(sum, scaled(load_stretched(op, input(op, 2), product->shape), beta));
    output(op, 0, tn_map(product->type, product->shape, sum));
}

// Rows that choose few of the groups read only those. Otherwise every row meets every group in one
// matmul, from which the chosen results are gathered.
static void lower_grouped_matmul(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, 2), *choices = input_of_rank(op, 2, 2, 2);
    tn_value *weights = transposed_if(op, "transB", input_of_rank(op, 1, 3, 3));
    require_equal(op, x, 1, weights, 1);
    require_equal(op, x, 0, choices, 0);
    tn_dim groups = weights->shape.at[0], columns = weights->shape.at[2], none = size(op, 0);
    tn_dim chosen = tn_volume(op->ir, choices->shape);
    tn_demand(tn_or(tn_less(none, groups), tn_equal(chosen, none)),
              "GroupedMatMul's weights %s hold no group", shape_text(weights));
    tn_dims shape = tn_dims_append(choices->shape, columns), at = tn_axes(shape);
    tn_dim group = tn_checked(tn_load(choices, tn_dims_range(at, 0, 2)), groups);

    tn_expr *y;
    if (tn_hint(chosen) <= tn_hint(groups)) {
        tn_dim k = tn_fresh_axis(x->shape.at[1]);
        y = tn_reduce(TN_ADD, k,
                      tn_multiply(tn_load(x, TN_DIMS(at.at[0], k)),
                                  tn_load(weights, TN_DIMS(group, k, at.at[2]))));
    } else {
        y = tn_load(tn_broadcast_matmul(op, x, weights), TN_DIMS(group, at.at[0], at.at[2]));
    }
    if (optional_input(op, 3)) {
        tn_value *bias = input_of_rank(op, 3, 2, 2);
        require_equal(op, bias, 0, weights, 0);
        require_equal(op, bias, 1, weights, 2);
        y = tn_add(y, tn_load(bias, TN_DIMS(group, at.at[2])));
    }
    output(op, 0, tn_map(x->type, shape, y));
}

const tn_operator tn_linear_operators[] = {
    {"Gemm", lower_gemm, 0},
    {"GroupedMatMul", lower_grouped_matmul, 0},
    {"MatMul", lower_matmul, 0},
    {0},
};
