// Prepares integer codes for tn_multiply_codes.
#include "ir/clamps.h"
#include "passes/codes.h"

// ---- Codes whose zero point is 0 in the other byte type are held in that ----

// Then a convolution's padding is right as it is, and a product has nothing to subtract.
static tn_expr *read_centered(void *centered, tn_expr *x) {
    if (x->op != TN_SUBTRACT || x->args[0]->op != TN_CAST || x->args[0]->args[0]->op != TN_LOAD)
        return x;
    tn_expr *load = x->args[0]->args[0];
    tn_value *other = tn_pointer_get(centered, load->value);
    if (!other || !tn_is(x->args[1], other->type == TN_UINT8 ? -128 : 128)) return x;
    return tn_cast(tn_load(other, tn_load_index(load)), x->type);
}

static bool is_code_of(tn_expr *x, tn_type type) {
    double low, high;
    return x->op == TN_RINT && tn_is_clamped(x->args[0], &low, &high) &&
           low >= (double)tn_integer_min(type) && high <= (double)tn_integer_max(type);
}

void tn_center_codes(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MAP_NODE || node->outputs.items[0]->fixed) return;
    tn_table *centered = tn_pass_table(pass);
    if (centered->count) node->body = tn_rewrite(node->body, TN_HAS_LOAD, read_centered, centered);

    tn_value *codes = node->outputs.items[0];
    if (codes->pinned || (codes->type != TN_INT8 && codes->type != TN_UINT8) ||
        node->body->op != TN_CAST)
        return;
    tn_type type = codes->type == TN_INT8 ? TN_UINT8 : TN_INT8;
    tn_expr *sum = node->body->args[0];
    if (!(pass->target->code_types & TN_TYPE_BIT(type)) || sum->op != TN_ADD ||
        !tn_is(sum->args[1], type == TN_UINT8 ? -128 : 128) || !is_code_of(sum->args[0], type))
        return;
    tn_value *other = tn_map(type, codes->shape, tn_cast(sum->args[0], type));
    tn_expr *wide = tn_cast(tn_load(other, tn_axes(codes->shape)), TN_INT32);
    node->body = tn_cast(tn_add(wide, tn_cast(sum->args[1], TN_INT32)), codes->type);
    tn_pointer_set(centered, codes, other);
}

// ---- An int32 product of codes is read as a float32 one ----

// Any reader that converts it at once can be served, since float32 is the sum rounded. The others
// can only where no sum is too large for float32 to hold exactly, and are otherwise left to
// tn_multiply_integers.
static tn_expr *read_real(void *reals, tn_expr *x) {
    if (x->op != TN_CAST || x->type != TN_FLOAT32 || x->args[0]->op != TN_LOAD) return x;
    tn_value *real = tn_pointer_get(reals, x->args[0]->value);
    return real ? tn_load(real, tn_load_index(x->args[0])) : x;
}

static bool is_exact_in_float32(const tn_node *node) {
    const tn_value *b = node->inputs.items[1];
    int64_t depth = tn_span(b->ir, b->shape, 1, node->primitive == TN_CONV_NODE ? 4 : 2)->high;
    return depth <= (1 << 24) / (2 * 256 * 256);
}

// A few weights less their zero point have been folded into a constant, and are codes no longer.
// A convolution with so few is faster as a map.
static bool is_folded_codes(const tn_node *node, const tn_value *x) {
    return node->primitive == TN_MATMUL_NODE && x->constant && x->low >= -UINT8_MAX &&
           x->high <= UINT8_MAX && is_exact_in_float32(node);
}

static tn_value *real_product(tn_pass *pass, const tn_node *node) {
    tn_value *in[2], *product = node->outputs.items[0];
    for (int side = 0; side < 2; side++) {
        tn_value *x = node->inputs.items[side];
        tn_codes codes;
        if (tn_read_codes(x, &codes))
            in[side] = tn_map(
                TN_FLOAT32, x->shape,
                tn_subtract(tn_cast(codes.code, TN_FLOAT32), tn_cast(codes.zero, TN_FLOAT32)));
        else if (is_folded_codes(node, x))
            in[side] = tn_convert_value(x, TN_FLOAT32);
        else
            return NULL;
    }
    tn_node *clone = tn_clone_node(pass->ir, node);
    for (int side = 0; side < 2; side++) clone->inputs.items[side] = in[side];
    return tn_new_output(pass->ir, clone, TN_FLOAT32, product->shape);
}

void tn_float_integer_products(tn_pass *pass, tn_node *node) {
    tn_table *reals = tn_pass_table(pass);
    if (node->primitive == TN_MAP_NODE && reals->count) {
        tn_value *value = node->outputs.items[0];
        tn_expr *body = tn_rewrite(node->body, TN_HAS_LOAD, read_real, reals);
        if (body != node->body && body->op == TN_LOAD && !value->pinned)
            tn_replace_value(pass, value, tn_map(value->type, value->shape, body));
        node->body = body;
    }
    if (node->primitive != TN_MATMUL_NODE && node->primitive != TN_CONV_NODE) return;
    tn_value *product = node->outputs.items[0];
    if (!pass->target->fuses || product->type != TN_INT32 || node->inputs.count > 2) return;
    tn_value *real = real_product(pass, node);
    if (!real) return;
    bool *is_wide = &pass->ir->float32_origins[node->origin->id];
    if (!*is_wide) tn_pointer_set(&pass->wide_for_sums, node->origin, is_wide);
    *is_wide = true;
    if (is_exact_in_float32(node)) {
        tn_expr *sum = tn_unary(TN_RINT, tn_load(real, tn_axes(real->shape)));
        tn_value *whole = tn_map(TN_INT32, real->shape, tn_cast(sum, TN_INT32));
        tn_replace_value(pass, product, whole);
        product = whole;
    }
    tn_pointer_set(reals, product, real);
}

// ---- A scale that comes with the run goes to the operands ----

// A dynamic quantiser's product then reads as one of dequantised values does, so it takes in its
// bias and merges with its siblings. tn_multiply_codes brings the scales back out.
typedef struct scaling {
    const tn_pass *pass;
    tn_expr *whole, *sums; // the latter is a load
    tn_expr *left, *right; // a number from the run, and a fixed one for each column
} scaling;

static tn_expr *look_into(tn_expr *x) {
    bool computed =
        x->op == TN_LOAD && tn_is_map(x->value) && !x->value->pinned && !x->value->fixed;
    return computed ? tn_inline(x->value, tn_load_index(x)) : x;
}

static bool is_bare_matmul(const tn_pass *pass, tn_expr *x) {
    const tn_node *node = x->op == TN_LOAD ? x->value->producer : NULL;
    return node && node->primitive == TN_MATMUL_NODE && node->inputs.items[1]->fixed &&
           tn_pointer_get(&pass->wide_for_sums, node->origin) &&
           tn_readers(pass, x->value).count == 1;
}

static bool find_scaling(void *state, tn_expr *x) {
    scaling *s = state;
    for (int i = 0; x->op == TN_MULTIPLY && x->type == TN_FLOAT32 && i < 4 && !s->whole; i++) {
        tn_expr *sums = x->args[i / 2];
        if (!is_bare_matmul(s->pass, sums)) continue;
        tn_expr *scale = look_into(x->args[1 - i / 2]);
        bool has_two = scale->op == TN_MULTIPLY;
        tn_expr *left = has_two ? scale->args[i % 2] : scale;
        tn_expr *right = has_two ? scale->args[1 - i % 2] : tn_like(scale, 1);
        if (left->op == TN_LOAD && !left->value->fixed && !left->axes &&
            !(left->holds & TN_HAS_CHECK) && tn_goes_with_column(right, sums))
            *s = (scaling){s->pass, x, sums, left, right};
    }
    return x->op == TN_ADD;
}

void tn_scale_operands(tn_pass *pass, tn_node *node) {
    scaling s = {.pass = pass};
    if (node->primitive != TN_MAP_NODE || !pass->wide_for_sums.count) return;
    tn_visit(node->body, find_scaling, &s);
    if (!s.whole || s.sums->value->producer->block != node->block) return;
    const tn_value *old = s.sums->value;
    tn_value *const *in = old->producer->inputs.items;
    tn_expr *right = tn_replace_axis(s.right, s.sums->args[2], tn_axes(in[1]->shape).at[2]);
    tn_value *scaled[2];
    pass->ir->origin = old->producer->origin;
    for (int side = 0; side < 2; side++)
        scaled[side] =
            tn_map(TN_FLOAT32, in[side]->shape,
                   tn_multiply(tn_load(in[side], tn_axes(in[side]->shape)), side ? right : s.left));
    tn_node *clone = tn_clone_node(pass->ir, old->producer);
    for (int side = 0; side < 2; side++) clone->inputs.items[side] = scaled[side];
    tn_value *product = tn_new_output(pass->ir, clone, TN_FLOAT32, old->shape);
    pass->ir->origin = node->origin;
    tn_expr *body = tn_replace(node->body, s.whole, tn_load(product, tn_load_index(s.sums)));
    tn_value *value = node->outputs.items[0];
    if (value->pinned || tn_reads_value(body, old)) return;
    bool *is_wide = tn_pointer_get(&pass->wide_for_sums, old->producer->origin);
    *is_wide = false;
    // The product is about to stand for this value, and to be stored as that would be.
    *is_wide = tn_stays_float32(pass, value);
    if (*is_wide) return;
    tn_replace_value(pass, value, tn_map(value->type, value->shape, body));
}
