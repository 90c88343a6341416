// Matrix products.
#include "ops/experts.h"

// Model Optimizer's NVFP4 files, which use TensorRT's domain, leave out a Cast between a
// dequantiser and a 16-bit product.
static tn_value *narrowed_beside(const tn_lowering *op, tn_value *x, const tn_value *other) {
    bool lacks_cast = x->type == TN_FLOAT32 &&
                      (other->type == TN_FLOAT16 || other->type == TN_BFLOAT16) &&
                      tn_opset_version(&op->scope->network->opsets, "trt");
    return lacks_cast ? tn_convert_value(x, other->type) : x;
}

tn_value *tn_broadcast_matmul(tn_lowering *op, tn_value *a, tn_value *b) {
    a = narrowed_beside(op, a, b);
    b = narrowed_beside(op, b, a);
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

static tn_value *group_product(const void *weights, const tn_batches *batches, tn_value *x) {
    return tn_expert_matmul(batches, x, *(tn_value *const *)weights);
}

static void lower_grouped_matmul(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 2, 2), *choices = input_of_rank(op, 2, 2, 2);
    tn_value *weights = transposed_if(op, "transB", input_of_rank(op, 1, 3, 3));
    if (x->type != weights->type)
        fail(op, "GroupedMatMul cannot multiply %s by %s: the types differ", tn_type_name(x->type),
             tn_type_name(weights->type));
    require_equal(op, x, 1, weights, 1);
    require_equal(op, x, 0, choices, 0);
    tn_dim groups = weights->shape.at[0], none = size(op, 0);
    tn_demand(tn_or(tn_less(none, groups), tn_equal(tn_volume(op->ir, choices->shape), none)),
              "GroupedMatMul's weights %s hold no group", shape_text(weights));

    tn_value *by_column = tn_move_axis(weights, 1, 2);
    tn_experts experts = {.count = groups, .few = 1, .work = group_product, .state = &by_column};
    tn_value *products = tn_apply_experts(&experts, x, choices);
    tn_expr *y = element(products);
    if (optional_input(op, 3)) {
        tn_value *bias = input_of_rank(op, 3, 2, 2);
        require_equal(op, bias, 0, weights, 0);
        require_equal(op, bias, 1, weights, 2);
        tn_dim group = tn_checked(element(choices), groups);
        y = tn_add(y, tn_load(bias, TN_DIMS(group, tn_axes(products->shape).at[2])));
    }
    output(op, 0, tn_map(x->type, products->shape, y));
}

const tn_operator tn_linear_operators[] = {
    {"Gemm", lower_gemm, 0},
    {"GroupedMatMul", lower_grouped_matmul, 0},
    {"MatMul", lower_matmul, 0},
    {0},
};
