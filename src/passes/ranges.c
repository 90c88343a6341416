// Linear attention sums over all tokens, and multiplies by those sums before it divides by their
// like. They outgrow float16, and their products sooner. So they stay float32, and enter the
// product as fractions of the greatest along its depth, which then scales a float32 result.
#include <float.h>

#include "passes/pass.h"

enum { LEAST_TERMS = 32 };

static bool has_weights(const tn_node *matmul) {
    return matmul->inputs.items[0]->fixed || matmul->inputs.items[1]->fixed;
}

// The long sum of activations that x is a view of; or NULL.
static const tn_value *sums_behind(tn_value *x) {
    tn_expr *load = tn_load(x, tn_axes(x->shape));
    const tn_node *maker = load->op == TN_LOAD ? load->value->producer : NULL;
    if (!maker || !maker->origin || load->value->type != TN_FLOAT32) return NULL;
    tn_dim terms = NULL;
    if (maker->primitive == TN_MATMUL_NODE && !has_weights(maker))
        terms = maker->inputs.items[0]->shape.at[2];
    else if (maker->primitive == TN_MAP_NODE && maker->body->op == TN_REDUCE &&
             maker->body->detail == TN_ADD)
        terms = maker->body->args[0]->args[0];
    return terms && terms->high >= LEAST_TERMS ? load->value : NULL;
}

// Of a row of x [B, rows, depth], at the place of a map whose first axes are those. Where the row
// is not finite, or all but zero, it is 1.
static tn_expr *scale_of_row(tn_value *x) {
    tn_dim step = tn_fresh_axis(x->shape.at[2]);
    tn_expr *size = tn_unary(TN_ABS, tn_load(x, tn_dims_set(tn_axes(x->shape), 2, step)));
    tn_expr *peak = tn_reduce(TN_MAX, step, size);
    tn_expr *is_moderate = tn_and(tn_less_equal(tn_like(peak, FLT_MIN), peak),
                                  tn_less_equal(peak, tn_like(peak, 1 / FLT_MIN)));
    return tn_select(is_moderate, peak, tn_like(peak, 1));
}

void tn_scale_long_sums(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE || node->inputs.count != 2 || has_weights(node) ||
        !node->origin || tn_narrow_type(pass, node->origin) != TN_FLOAT16)
        return;
    tn_value *old = node->outputs.items[0],
             *operands[2] = {node->inputs.items[0], node->inputs.items[1]};
    // The sums are the smaller side, which is little work to scale.
    int side = tn_hint(old->shape.at[2]) <= tn_hint(old->shape.at[1]);
    const tn_value *sums = old->type == TN_FLOAT32 ? sums_behind(operands[side]) : NULL;
    if (!sums || operands[0]->shape.at[2]->high < 1 ||
        tn_hint(old->shape.at[1 + side]) > tn_hint(old->shape.at[2 - side]) / 2)
        return;
    pass->float32_results[sums->producer->origin->id] = true;
    tn_pointer_set(&pass->long_sums, node->origin, pass);

    // Each of the two maps finds the scales for itself, so that they can be one step.
    tn_value *rows = side ? tn_move_axis(operands[1], 1, 2) : operands[0];
    tn_expr *scale = scale_of_row(rows);
    tn_value *scales = tn_map(TN_FLOAT32, tn_dims_range(rows->shape, 0, 2), scale);
    tn_value *fractions =
        tn_map(TN_FLOAT32, rows->shape, tn_divide(tn_load(rows, tn_axes(rows->shape)), scale));
    operands[side] = side ? tn_move_axis(fractions, 1, 2) : fractions;
    tn_value *product = tn_matmul(operands[0], operands[1]);
    tn_dims at = tn_axes(old->shape);
    tn_expr *factor = tn_load(scales, TN_DIMS(at.at[0], at.at[1 + side]));
    tn_replace_value(pass, old,
                     tn_map(TN_FLOAT32, old->shape, tn_multiply(tn_load(product, at), factor)));
}
