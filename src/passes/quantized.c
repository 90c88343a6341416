// Makes a matmul or convolution of quantised operands a product of their codes. The sum of
//     (a - za) sa (b - zb) sb
// over the depth is sa sb (sum(a b) - za sum(b - zb) - zb sum(a)), so scales and zero points that
// are the same all along the depth move out, into the bias and the epilogue. With integer codes,
// all that stands in the brackets is exact, in int32.
//
// Where the target has no product of such codes, float16 holds them exactly, and serves in their
// place. Any product that stays wider than its operands' codes says why.
#include <math.h>

#include "passes/codes.h"

// An int32 holds the sum of so many products of bytes. FP8 tensor cores sum in about 14 bits, with
// a relative error that grows with the depth, and passes 5e-3 not far beyond this one.
enum { DEEPEST_INTEGERS = 1 << 16, DEEPEST_FLOATS = 28672 };

typedef struct product {
    tn_pass *pass;
    tn_ir *ir;
    tn_node *node;
    bool is_conv;
    tn_value *in[2], *out;
    tn_codes codes[2];
    tn_type sum_type;
    bool mends_edges; // in its epilogue
} product;

// The axes along which an operand's scale and zero point must not vary.
static uint64_t summed_axes(const product *p, int side) {
    if (p->is_conv) return side ? ~TN_AXIS_BIT(0) : ~(uint64_t)0;
    return TN_AXIS_BIT(side ? 1 : 2);
}

static bool is_separable(const product *p, int side) {
    return !((p->codes[side].scale->axes | p->codes[side].zero->axes) & summed_axes(p, side));
}

// Something that varies as the weights' scale may, over the output's axes.
static tn_expr *by_column(const product *p, tn_expr *x) {
    return p->is_conv ? tn_substitute(x, TN_DIMS(tn_axes(p->out->shape).at[3])) : x;
}

static bool is_fixed(tn_expr *x) {
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++)
        if (!loads.items[i]->value->fixed) return false;
    return !(x->holds & TN_HAS_SYMBOL);
}

// x, which is over the output's axes, computed once for each place along those that it uses, and
// never narrowed.
static tn_expr *stored(const product *p, tn_expr *x) {
    if (!x->axes && !(x->holds & TN_HAS_REDUCE)) return x;
    tn_dims shape = p->out->shape;
    for (int k = 0; k < shape.rank; k++)
        if (!(x->axes & TN_AXIS_BIT(k))) shape.at[k] = tn_size(p->ir, 1);
    tn_value *value = tn_pinned_copy(tn_map(x->type, shape, x), x->type);
    return tn_load(value, tn_axes(shape));
}

// The sum over the depth of x, which is over an operand's axes, over the output's.
static tn_expr *depth_sum(const product *p, int side, tn_expr *x) {
    tn_dims shape = p->in[side]->shape, index = tn_axes(shape);
    tn_dim k;
    if (p->is_conv) {
        k = tn_fresh_axis(tn_span(p->ir, shape, 1, 4));
        index = tn_dims_insert(tn_unflatten(k, tn_dims_range(shape, 1, 4)), 0,
                               tn_axes(p->out->shape).at[3]);
    } else {
        k = index.at[2 - side] = tn_fresh_axis(shape.at[2 - side]);
    }
    return stored(p, tn_cast(tn_reduce(TN_ADD, k, tn_substitute(x, index)), p->sum_type));
}

// ---- Choosing the types ----

static bool fits(tn_expr *code, int64_t shift, tn_type type) {
    return code->low + shift >= tn_integer_min(type) && code->high + shift <= tn_integer_max(type);
}

// Moves integer codes into one of `types`, by preference their own.
static bool move_into(tn_codes *codes, uint32_t types) {
    tn_type own = tn_compute_type(codes->type),
            order[] = {own, own == TN_INT8 ? TN_UINT8 : TN_INT8};
    for (int i = 0; i < 2; i++) {
        int64_t shift = fits(codes->code, 0, order[i]) ? 0 : order[i] == TN_INT8 ? -128 : 128;
        if (!(types & TN_TYPE_BIT(order[i])) || !fits(codes->code, shift, order[i])) continue;
        tn_expr *amount = tn_like(codes->code, (double)shift);
        *codes = (tn_codes){order[i], tn_add(codes->code, amount), tn_add(codes->zero, amount),
                            .scale = codes->scale};
        return true;
    }
    return false;
}

static bool has_groups(const product *p) {
    return p->is_conv && p->node->window.groups > 1;
}

static bool is_depthwise(const product *p) {
    return has_groups(p) && tn_is_depthwise(p->node);
}

// A depthwise convolution sums in float32, which is exact for so many products of bytes. Fewer
// filters to a group would leave most of a vector idle.
static bool takes_groups(const product *p) {
    enum { MOST_TAPS = 512, FEWEST_FILTERS = 4 };
    const tn_target *target = p->pass->target;
    if (!tn_is_integer(p->codes[0].type)) return false;
    if (!is_depthwise(p))
        return target->groups_codes && p->in[1]->shape.at[3]->low > 0 &&
               p->in[1]->shape.at[0]->low / p->node->window.groups >= FEWEST_FILTERS &&
               tn_is_multiple(p->in[1]->shape.at[3], target->code_alignment);
    const tn_window *window = &p->node->window;
    double taps = (double)window->size[0] * (double)window->size[1];
    return taps <= MOST_TAPS && taps / (double)window->stride[0] / (double)window->stride[1] <=
                                    target->depthwise_code_taps;
}

static double farthest_from_zero(const tn_codes *codes) {
    tn_expr *x = tn_subtract(codes->code, codes->zero);
    return fmax(-(double)x->low, (double)x->high);
}

static bool holds_sum(const tn_codes *a, const tn_codes *b, tn_dim depth) {
    double most = DEEPEST_FLOATS;
    if (tn_is_integer(a->type))
        most = fmin(DEEPEST_INTEGERS,
                    INT32_MAX / fmax(1, farthest_from_zero(a) * farthest_from_zero(b)));
    return tn_keeps_within(depth, (int64_t)most);
}

static bool can_use_float16(const product *p) {
    const tn_target *target = p->pass->target;
    uint32_t types = p->is_conv ? target->conv_types : target->matmul_types;
    return types & TN_TYPE_BIT(TN_FLOAT16) && !has_groups(p) && p->out->type != TN_INT32;
}

// Gives the codes the types in which the target multiplies them, or else returns why it does not.
static const char *choose_narrow_types(product *p) {
    const tn_target *target = p->pass->target;
    uint32_t types = p->is_conv ? target->conv_code_types : target->code_types;
    tn_codes a = p->codes[0], b = p->codes[1];
    bool found =
        tn_is_integer(a.type)
            ? tn_is_integer(b.type) && move_into(&a, types) && move_into(&b, TN_TYPE_BIT(TN_INT8))
            : tn_is_float(b.type) && types & TN_TYPE_BIT(a.type) && types & TN_TYPE_BIT(b.type);
    if (!found)
        return tn_format(p->ir->arena, "this device has no %s of %s by %s",
                         p->is_conv ? "convolution" : "matmul", tn_type_name(p->codes[0].type),
                         tn_type_name(p->codes[1].type));
    if (has_groups(p) && !takes_groups(p)) return "the convolution has groups";
    if (p->is_conv && !tn_is(b.zero, 0) && (has_groups(p) || can_use_float16(p)))
        return "the convolution's weights have zero points";
    tn_dim depth = tn_span(p->ir, p->in[1]->shape, 1, p->is_conv ? 4 : 2);
    if (!holds_sum(&a, &b, depth)) return "the sum is too long for the hardware's accumulator";
    p->codes[0] = a;
    p->codes[1] = b;
    return NULL;
}

static bool choose_float16(product *p) {
    if (!can_use_float16(p)) return false;
    for (int side = 0; side < 2; side++) {
        tn_codes *codes = &p->codes[side];
        tn_expr *code = tn_cast(tn_subtract(codes->code, codes->zero), TN_FLOAT32);
        *codes = (tn_codes){TN_FLOAT16, code, tn_like(code, 0), .scale = codes->scale};
    }
    return true;
}

// ---- Building ----

// A convolution pads with code 0. Where that is not the zero point, its input gets a border.
static tn_value *with_border(const product *p, tn_value *x, tn_exprs *padding) {
    const tn_window *window = &p->node->window;
    tn_dims shape = x->shape;
    bool needed = false;
    for (int k = 0; k < 2; k++) {
        shape.at[k + 1] = tn_plus(tn_times(tn_plus(p->out->shape.at[k + 1], -1), window->stride[k]),
                                  (window->size[k] - 1) * window->dilation[k] + 1);
        needed |= !tn_is(padding->items[k], 0) ||
                  !tn_is(tn_less_equal(shape.at[k + 1], x->shape.at[k + 1]), 1);
    }
    if (!needed || tn_is(p->codes[0].zero, 0)) return x;
    tn_dims index = tn_axes(shape);
    tn_exprs none = {0};
    for (int k = 0; k < 2; k++) {
        index.at[k + 1] = tn_subtract(index.at[k + 1], padding->items[k]);
        TN_PUSH(p->ir->arena, none, tn_size(p->ir, 0));
    }
    *padding = none;
    return tn_map(x->type, shape, tn_load_padded(x, index, tn_cast(p->codes[0].zero, x->type)));
}

static tn_value *codes_of(const product *p, int side) {
    const tn_codes *codes = &p->codes[side];
    return tn_map(codes->type, p->in[side]->shape, tn_cast(codes->code, codes->type));
}

// The sum of the codes under each place of a convolution's window, by way of each pixel's.
static tn_expr *window_sums(const product *p) {
    const tn_window *window = &p->node->window;
    tn_exprs padding = p->node->sizes;
    tn_value *x = with_border(p, codes_of(p, 0), &padding);
    tn_value *pixels = tn_reduce_axes(tn_convert_value(x, TN_INT32), TN_ADD, TN_AXIS_BIT(3));
    pixels = tn_pinned_copy(pixels, TN_INT32);
    tn_dims sides = TN_DIMS(tn_size(p->ir, window->size[0]), tn_size(p->ir, window->size[1]));
    tn_dim tap = tn_fresh_axis(tn_volume(p->ir, sides));
    tn_dims place = tn_unflatten(tap, sides);
    tn_dims index = tn_dims_set(tn_axes(p->out->shape), 3, tn_size(p->ir, 0));
    for (int k = 0; k < 2; k++)
        index.at[k + 1] = tn_subtract(tn_add(tn_times(index.at[k + 1], window->stride[k]),
                                             tn_times(place.at[k], window->dilation[k])),
                                      padding.items[k]);
    tn_expr *none = tn_number(p->ir, TN_INT32, 0);
    return stored(p, tn_reduce(TN_ADD, tap, tn_load_padded(pixels, index, none)));
}

static tn_value *sums_of_codes(const product *p, tn_value *bias, const char *reason) {
    tn_value *in[3] = {NULL, NULL, bias};
    const tn_target *target = p->pass->target;
    tn_exprs padding = p->node->sizes;
    for (int side = 0; side < 2; side++) in[side] = codes_of(p, side);
    tn_window window = p->node->window;
    tn_dims shape = p->out->shape;
    if (p->is_conv && !p->mends_edges) in[0] = with_border(p, in[0], &padding);
    if (!p->is_conv && !reason) tn_join_rows(target, in, &shape);
    for (int side = 0; side < 2 && !has_groups(p); side++)
        in[side] = tn_padded_to_multiple(in[side], p->is_conv ? 3 : 2 - side,
                                         reason ? target->alignment : target->code_alignment);
    if (p->is_conv && !reason && !has_groups(p))
        tn_join_pixels(target->code_run, in, &window, &padding, &shape);
    tn_node *node = tn_new_node(p->ir, p->node->primitive, 3, in);
    node->window = window;
    node->sizes = padding;
    node->fallback = reason;
    tn_value *sums = tn_new_output(p->ir, node, p->sum_type, shape);
    sums->origin = p->out->origin;
    return tn_reshape(sums, p->out->shape);
}

// An input that is copied in any case gets its border for nothing.
static tn_expr *share_at_edges(const product *p) {
    const tn_target *target = p->pass->target;
    tn_expr *zero = p->codes[0].zero;
    bool pays = p->is_conv && target->mends_edges && zero->op == TN_CONSTANT && p->in[1]->fixed &&
                tn_is(p->codes[1].zero, 0) &&
                (has_groups(p) || tn_is_multiple(p->in[0]->shape.at[3], target->code_alignment));
    return pays ? tn_zero_points_share(p->node, tn_cast(zero, p->sum_type), p->codes[1].code)
                : NULL;
}

// The sums of the codes less their zero points, over the output's axes. A depthwise convolution's
// are short enough for float32 to hold.
static tn_expr *centered_sums(product *p, const char *reason) {
    const tn_codes *a = &p->codes[0], *b = &p->codes[1];
    tn_type type = p->sum_type = tn_is_integer(a->type) && !is_depthwise(p) ? TN_INT32 : TN_FLOAT32;
    tn_dims shape = p->out->shape, at = tn_axes(shape);
    int last = shape.rank - 1;
    tn_expr *none = tn_number(p->ir, type, 0), *excess = none;
    if (!tn_is(a->zero, 0)) {
        excess = share_at_edges(p);
        p->mends_edges = excess;
        if (!excess)
            excess =
                tn_multiply(depth_sum(p, 1, tn_subtract(b->code, b->zero)), tn_cast(a->zero, type));
    }
    tn_value *bias = NULL;
    if (excess != none && !p->mends_edges && is_fixed(excess) &&
        !(excess->axes & ~TN_AXIS_BIT(last))) {
        tn_dims columns = TN_DIMS(shape.at[last]);
        tn_expr *shift = tn_substitute(excess, tn_dims_set(at, last, tn_axes(columns).at[0]));
        bias = tn_pinned_copy(tn_map(type, columns, tn_unary(TN_NEGATE, shift)), type);
        excess = none;
    }
    if (!tn_is(b->zero, 0))
        excess = tn_add(excess, tn_multiply(p->is_conv ? window_sums(p) : depth_sum(p, 0, a->code),
                                            tn_cast(by_column(p, b->zero), type)));
    return tn_subtract(tn_load(sums_of_codes(p, bias, reason), at), excess);
}

static tn_value *product_of_codes(product *p, const char *reason) {
    const tn_codes *a = &p->codes[0], *b = &p->codes[1];
    tn_dims shape = p->out->shape;
    tn_expr *scale = tn_multiply(a->scale, by_column(p, b->scale));
    if (!a->scale->axes && is_fixed(scale))
        scale = stored(p, scale);
    else
        scale = tn_multiply(a->scale, stored(p, by_column(p, b->scale)));
    tn_expr *y = tn_multiply(tn_cast(centered_sums(p, reason), TN_FLOAT32), scale);
    if (p->node->inputs.count > 2)
        y = tn_add(y, tn_load_broadcast(p->node->inputs.items[2], shape));
    return tn_map(p->out->type, shape, y);
}

static bool has_nibbles(const tn_codes *codes) {
    return tn_is_integer(codes->type) && tn_type_bits(codes->type) <= 4;
}

// Few rows wait for their weights, which come faster as nibbles. Many wait for the arithmetic,
// which is faster in bytes.
static bool prefers_bytes(const product *p) {
    enum { FEW_ROWS = 16 };
    product trial = *p;
    return !p->is_conv && tn_hint(tn_span(p->ir, p->out->shape, 0, 2)) > FEW_ROWS &&
           !choose_narrow_types(&trial);
}

// NULL if the product stays as it is.
static tn_value *rewrite(product *p, const char **reason) {
    bool coded[] = {tn_read_codes(p->in[0], &p->codes[0]), tn_read_weights(p->in[1], &p->codes[1])};
    if (!coded[1]) {
        if (coded[0] && !tn_is(p->codes[0].scale, 1))
            *reason = "its second operand is not quantised to 8 bits or fewer";
        return NULL;
    }
    bool separable = coded[0] && !p->codes[1].table && !p->codes[1].offset && is_separable(p, 0) &&
                     is_separable(p, 1);
    if (!separable && (p->is_conv || !p->in[1]->fixed)) {
        *reason = !coded[0] ? "its first operand is not quantised to 8 bits or fewer"
                            : "a scale or zero point varies along the depth";
        return NULL;
    }
    if (!separable || (has_nibbles(&p->codes[1]) && !prefers_bytes(p))) {
        tn_value *made = tn_packed_product(p->pass, p->node, &p->codes[1], reason);
        if (made || !separable) return made;
    }
    *reason = choose_narrow_types(p);
    return !*reason || choose_float16(p) ? product_of_codes(p, *reason) : NULL;
}

static bool read_product(tn_pass *pass, tn_node *node, product *p) {
    if (node->primitive != TN_MATMUL_NODE && node->primitive != TN_CONV_NODE) return false;
    tn_value *const *in = node->inputs.items;
    *p = (product){pass,           pass->ir,
                   node,           node->primitive == TN_CONV_NODE,
                   {in[0], in[1]}, .out = node->outputs.items[0]};
    return pass->target->fuses && !p->out->fixed && !tn_has_slices(node);
}

// A product whose result is read as int32. With no target for its codes, it becomes plain loops.
void tn_multiply_integers(tn_pass *pass, tn_node *node) {
    product p;
    if (!read_product(pass, node, &p) || p.out->type != TN_INT32 || node->inputs.count > 2 ||
        has_groups(&p) || p.in[1]->shape.at[p.is_conv ? 3 : 1]->low < 1)
        return;
    for (int side = 0; side < 2; side++)
        if (!tn_read_codes(p.in[side], &p.codes[side]) || !is_separable(&p, side)) return;
    if (!choose_narrow_types(&p))
        tn_replace_value(pass, p.out, tn_map(TN_INT32, p.out->shape, centered_sums(&p, NULL)));
}

void tn_multiply_codes(tn_pass *pass, tn_node *node) {
    product p;
    if (!read_product(pass, node, &p) || tn_compute_type(p.out->type) != TN_FLOAT32) return;
    tn_value *made = rewrite(&p, &node->fallback);
    // Winograd's method would not sum whole numbers exactly.
    if (!made && p.is_conv && pass->target->winograd && node->origin &&
        pass->ir->float32_origins[node->origin->id] && node->window.groups == 1)
        made = tn_conv_by_matmul(node);
    if (made) tn_replace_value(pass, p.out, made);
}
