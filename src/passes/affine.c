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

// The axes that the product's column is split into, such as heads and their depth; or none.
static tn_dims digits_of_column(tn_expr *product, tn_dims *extents) {
    tn_dim column = product->args[product->count - 1];
    tn_dims digits = *extents = (tn_dims){0};
    for (int number = 0; number < TN_MAX_RANK; number++)
        for (int i = 0; i < (column->op == TN_SUM ? column->count : 1); i++) {
            tn_dim axis = column->op == TN_SUM ? column->args[i] : column;
            if (axis->op != TN_AXIS || axis->detail != number) continue;
            digits = tn_dims_append(digits, axis);
            *extents = tn_dims_append(*extents, axis->args[0]);
        }
    bool is_whole =
        tn_flatten(product->ir, digits, *extents) == column &&
        tn_volume(product->ir, *extents) == product->value->shape.at[product->count - 1];
    return is_whole ? digits : (tn_dims){0};
}

static bool goes_with_digits(tn_expr *x, tn_expr *product) {
    tn_dims extents;
    return is_fixed(x) && (!x->axes || (digits_of_column(product, &extents).rank &&
                                        !(x->axes & ~product->args[product->count - 1]->axes)));
}

bool tn_goes_with_column(tn_expr *x, tn_expr *product) {
    return goes_with_digits(x, product) &&
           (!x->axes || product->args[product->count - 1]->op == TN_AXIS);
}

static bool match(tn_expr *x, affine *form) {
    if (is_product(x)) {
        *form = (affine){x, tn_like(x, 1), tn_like(x, 0)};
        return true;
    }
    if (x->op != TN_ADD && x->op != TN_MULTIPLY) return false;
    for (int side = 0; side < 2; side++) {
        tn_expr *other = x->args[1 - side];
        if (!match(x->args[side], form) || !goes_with_digits(other, form->product)) continue;
        if (x->op == TN_MULTIPLY) form->gain = tn_multiply(form->gain, other);
        if (x->op == TN_ADD || !tn_is(form->shift, 0))
            form->shift = tn_binary(x->op, form->shift, other);
        return true;
    }
    return false;
}

// A function of the product's column, at `position`.
static tn_expr *at_column(const affine *form, tn_expr *x, tn_dim position) {
    tn_dims extents, digits = digits_of_column(form->product, &extents);
    if (!digits.rank) return x;
    tn_dims place = tn_unflatten(position, extents), index = {.rank = TN_MAX_RANK};
    for (int i = 0; i < digits.rank; i++) index.at[digits.at[i]->detail] = place.at[i];
    return tn_substitute(x, index);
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
    if (pass->narrow == TN_FLOAT16 && tn_adds_huge_constant(pass, node->body)) return;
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
