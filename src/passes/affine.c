// Takes a fixed shift or gain for each column into the matmul or convolution before it: a bias, a
// batch normalisation, a layer's scale.
#include <math.h>

#include "passes/pass.h"

// x = product * gain + shift, where gain and shift depend on the product's column alone.
typedef struct affine {
    tn_expr *product; // a load
    tn_expr *gain, *shift;
} affine;

static bool is_fixed(tn_expr *x) {
    if (x->holds & (TN_HAS_SYMBOL | TN_HAS_REDUCE | TN_HAS_CHECK)) return false;
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++)
        if (!loads.items[i]->value->fixed) return false;
    return true;
}

static bool is_product(tn_expr *x) {
    return x->op == TN_LOAD && tn_is_product_node(x->value->producer);
}

bool tn_goes_with_column(tn_expr *x, tn_expr *product) {
    tn_dim column = product->args[product->count - 1];
    if (!is_fixed(x)) return false;
    if (!x->axes) return true;
    return column->op == TN_AXIS && x->axes == column->axes &&
           column->args[0] == product->value->shape.at[product->count - 1];
}

static bool match(tn_expr *x, affine *form) {
    if (is_product(x)) {
        *form = (affine){x, tn_like(x, 1), tn_like(x, 0)};
        return true;
    }
    if (x->op != TN_ADD && x->op != TN_MULTIPLY) return false;
    for (int side = 0; side < 2; side++) {
        tn_expr *other = x->args[1 - side];
        if (!match(x->args[side], form) || !tn_goes_with_column(other, form->product)) continue;
        if (x->op == TN_MULTIPLY) form->gain = tn_multiply(form->gain, other);
        if (x->op == TN_ADD || !tn_is(form->shift, 0))
            form->shift = tn_binary(x->op, form->shift, other);
        return true;
    }
    return false;
}

// A function of the product's column, at `position`.
static tn_expr *at_column(const affine *form, tn_expr *x, tn_dim position) {
    return tn_replace_axis(x, form->product->args[form->product->count - 1], position);
}

static tn_value *absorb(const affine *form) {
    tn_value *old = form->product->value;
    tn_ir *ir = old->ir;
    const tn_node *node = old->producer;
    tn_value *weights = node->inputs.items[1];
    if (!tn_is(form->gain, 1)) {
        tn_dims at = tn_axes(weights->shape);
        tn_expr *gain = at_column(form, form->gain, at.at[node->primitive == TN_CONV_NODE ? 0 : 2]);
        weights = tn_map(weights->type, weights->shape, tn_multiply(tn_load(weights, at), gain));
    }
    tn_dims columns = TN_DIMS(old->shape.at[old->shape.rank - 1]);
    tn_dim column = tn_axes(columns).at[0];
    tn_expr *shift = at_column(form, form->shift, column);
    if (node->inputs.count > 2)
        shift = tn_add(shift, tn_multiply(tn_load(node->inputs.items[2], TN_DIMS(column)),
                                          at_column(form, form->gain, column)));
    tn_value *bias = tn_is(shift, 0) ? NULL : tn_map(TN_FLOAT32, columns, shift);

    tn_node *clone = tn_clone_node(ir, node);
    clone->inputs.items[1] = weights;
    clone->inputs.count = 2;
    if (bias) TN_PUSH(ir->arena, clone->inputs, bias);
    return tn_new_output(ir, clone, old->type, old->shape);
}

// Whether the weights can hold the gain. Float16 has too little range for a layer scale of 1e-6, so
// that stays an epilogue. A normalisation's gain, which comes with a shift, undoes the size of the
// weights instead. The values of a vector cannot decide, since a refit may change them.
static bool fits_weights(const tn_pass *pass, const affine *form) {
    const double widest = 256;
    const tn_value *product = form->product->value;
    if (tn_is(form->gain, 1)) return true;
    if (!product->producer->inputs.items[1]->fixed) return false;
    // Infinite weights of both signs would sum to NaN.
    if (form->gain->op == TN_CONSTANT && !isfinite(form->gain->constant.real)) return false;
    tn_type type = product->type;
    if (type == TN_FLOAT32) type = tn_narrow_type(pass, product->producer->origin);
    if (type != TN_FLOAT16) return true;
    if (form->gain->op != TN_CONSTANT) return !tn_is(form->shift, 0);
    double size = fabs(form->gain->constant.real);
    return size >= 1 / widest && size <= widest;
}

void tn_absorb_affine(tn_pass *pass, tn_node *node) {
    affine form;
    if (node->primitive != TN_MAP_NODE || node->body->type != TN_FLOAT32 ||
        is_product(node->body) || !match(node->body, &form))
        return;
    tn_value *output = node->outputs.items[0], *product = form.product->value;
    if (output->pinned || output->type != product->type || tn_readers(pass, product).count != 1 ||
        product->producer->block != node->block ||
        !tn_known(product->shape.at[product->shape.rank - 1], NULL) || !fits_weights(pass, &form))
        return;
    pass->ir->origin = product->origin;
    tn_value *absorbed = absorb(&form);
    absorbed->origin = node->origin;
    tn_inherit_readers(pass, absorbed, output);
    tn_replace_value(
        pass, output,
        tn_map(output->type, output->shape, tn_load(absorbed, tn_load_index(form.product))));
}
