// Linear attention sums over all tokens, and multiplies by those sums before it divides by their
// like. They outgrow float16, and their products sooner. So both stay float32. Sums that are too
// large enter the product divided by a scale, which then multiplies its result.
#include <float.h>

#include "passes/pass.h"

enum { LEAST_TERMS = 32, WIDEST_SUMS = 512, GREATEST_OPERAND = 1 << 15 };

static bool has_weights(const tn_node *matmul) {
    return matmul->inputs.items[0]->fixed || matmul->inputs.items[1]->fixed;
}

// The node that makes what x loads, if that is all that x does. Else NULL.
static const tn_node *maker_of(tn_expr *x) {
    return x->op == TN_LOAD ? x->value->producer : NULL;
}

static const tn_node *source_of(tn_value *view) {
    return maker_of(tn_load(view, tn_axes(view->shape)));
}

static bool is_sum(const tn_node *node) {
    return node && node->primitive == TN_MAP_NODE && node->body->op == TN_REDUCE &&
           node->body->detail == TN_ADD;
}

// Whether it is shares of a total along the axis, as a softmax gives. Under those, a sum is a mean.
static bool is_shares(tn_value *x, int axis) {
    tn_expr *load = tn_load(x, tn_axes(x->shape));
    if (load->op != TN_LOAD || !tn_is_map(load->value)) return false;
    tn_expr *share = tn_inline(load->value, tn_load_index(load));
    return share->op == TN_DIVIDE && is_sum(maker_of(share->args[1])) &&
           !(share->args[1]->axes & TN_AXIS_BIT(axis));
}

static bool makes_long_sums(const tn_node *node) {
    if (!node || !node->origin) return false;
    if (is_sum(node)) return node->body->args[0]->args[0]->high >= LEAST_TERMS;
    tn_value *const *in = node->inputs.items;
    return node->primitive == TN_MATMUL_NODE && !has_weights(node) &&
           in[0]->shape.at[2]->high >= LEAST_TERMS && !is_shares(in[0], 2) && !is_shares(in[1], 1);
}

// Whether an operand is long sums, and few enough to be scaled in a small step.
static bool needs_scaling(tn_value *operand) {
    const tn_node *maker = source_of(operand);
    return makes_long_sums(maker) && maker->outputs.items[0]->type == TN_FLOAT32 &&
           operand->shape.at[1]->high <= WIDEST_SUMS && operand->shape.at[2]->high <= WIDEST_SUMS;
}

// Of a row of x [B, rows, depth], at the place of a map whose first axes are those. It is 1 unless
// the row is too large, and finite.
static tn_expr *scale_of_row(tn_value *x) {
    tn_dim step = tn_fresh_axis(x->shape.at[2]);
    tn_expr *size = tn_unary(TN_ABS, tn_load(x, tn_dims_set(tn_axes(x->shape), 2, step)));
    tn_expr *peak = tn_reduce(TN_MAX, step, size), *one = tn_like(peak, 1);
    tn_expr *excess = tn_multiply(peak, tn_like(peak, 1.0 / GREATEST_OPERAND));
    return tn_select(tn_less_equal(peak, tn_like(peak, FLT_MAX)), tn_max(excess, one), one);
}

void tn_scale_long_sums(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE || node->inputs.count != 2 || has_weights(node) ||
        !node->origin || tn_narrow_type(pass, node->origin) != TN_FLOAT16)
        return;
    tn_value *old = node->outputs.items[0];
    tn_value *operands[] = {node->inputs.items[0], node->inputs.items[1]};
    int side = needs_scaling(operands[1]);
    if (old->type != TN_FLOAT32 || operands[0]->shape.at[2]->high < 1 ||
        !needs_scaling(operands[side]))
        return;
    pass->float32_results[source_of(operands[side])->origin->id] = true;
    pass->float32_results[node->origin->id] = true;
    pass->ir->scaling_origins[node->origin->id] = true;

    // Each of the two maps finds the scales for itself, so that they can be one step.
    tn_value *rows = side ? tn_move_axis(operands[1], 1, 2) : operands[0];
    tn_expr *scale = scale_of_row(rows);
    tn_value *scales = tn_map(TN_FLOAT32, tn_dims_range(rows->shape, 0, 2), scale);
    tn_value *scaled =
        tn_map(TN_FLOAT32, rows->shape, tn_divide(tn_load(rows, tn_axes(rows->shape)), scale));
    operands[side] = side ? tn_move_axis(scaled, 1, 2) : scaled;
    tn_value *product = tn_matmul(operands[0], operands[1]);
    tn_dims at = tn_axes(old->shape);
    tn_expr *factor = tn_load(scales, TN_DIMS(at.at[0], at.at[1 + side]));
    tn_replace_value(pass, old,
                     tn_map(TN_FLOAT32, old->shape, tn_multiply(tn_load(product, at), factor)));
}
