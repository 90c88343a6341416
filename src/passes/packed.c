// Packs quantised weights, with their scales and zero points, in the form that packing.h gives.
#include <math.h>

#include "passes/codes.h"

// Axis numbers for the packed tensor, and one for a place within a group.
enum { PANEL, GROUP, WORD, COLUMN, WITHIN };

// Fewer weights than this save little, and their product would lose what fuses with it.
enum { FEWEST_WEIGHTS = 1 << 16, FEWEST_WITH_A_REST = 1 << 20 };

// Fewer columns do not repay rounding the activations.
enum { FEWEST_FOR_FIXED_POINT = 128 };

#define LEAST_LEVEL 0x1p-14F

// The weights as they are to be stored. The expressions are over their axes.
typedef struct packer {
    tn_ir *ir;
    tn_dims shape;
    tn_packing packing;
    tn_expr *code, *zero; // uint32
    tn_expr *scale;
    tn_expr *rest; // float32: what the packed form lacks of the zero points; or NULL
} packer;

// x, which is over the weights' axes, at a depth and a column.
static tn_expr *at_place(tn_expr *x, tn_dim depth, tn_dim column) {
    return tn_substitute(x, TN_DIMS(tn_size(x->ir, 0), depth, column));
}

// ---- Choosing the form ----

static bool is_constant_in_groups(tn_expr *x, tn_dims shape, int group) {
    tn_dim size = tn_size(x->ir, group);
    tn_dim first = tn_times(tn_axis(GROUP, tn_ceil_quotient(shape.at[1], size)), group);
    x = at_place(x, tn_add(first, tn_axis(WITHIN, size)), tn_axis(COLUMN, shape.at[2]));
    return !(x->axes & TN_AXIS_BIT(WITHIN));
}

// The largest that needs no more padding than the depth gets anyway; 0 if there is none.
static int choose_group(const tn_codes *weights, tn_dims shape) {
    for (int group = TN_LARGEST_GROUP; group >= TN_LEAST_GROUP; group /= 2)
        if ((group <= TN_PACKED_DEPTH || tn_is_multiple(shape.at[1], group)) &&
            is_constant_in_groups(weights->scale, shape, group) &&
            is_constant_in_groups(weights->zero, shape, group) &&
            (!weights->offset || is_constant_in_groups(weights->offset, shape, group)))
            return group;
    return 0;
}

static tn_expr *above(tn_expr *x, int64_t lowest) {
    return tn_cast(tn_subtract(x, tn_like(x, (double)lowest)), TN_UINT32);
}

// For each group, the number nearest its zero point from which all its codes differ by an int8.
// What is left of the zero point is then no greater than the weights, whose sums it would swamp.
static tn_expr *centre_of_group(const packer *p, tn_expr *code, tn_expr *zero) {
    tn_dim size = tn_size(p->ir, p->packing.group), depth = p->shape.at[1];
    tn_dims shape = TN_DIMS(tn_ceil_quotient(depth, size), p->shape.at[2]), at = tn_axes(shape);
    tn_dim first = tn_multiply(at.at[0], size), within = tn_fresh_axis(size);
    code = at_place(code, tn_min(tn_add(first, within), tn_plus(depth, -1)), at.at[1]);
    tn_expr *least = tn_subtract(tn_reduce(TN_MAX, within, code), tn_like(code, INT8_MAX));
    tn_expr *most = tn_subtract(tn_reduce(TN_MIN, within, code), tn_like(code, INT8_MIN));
    tn_value *centres =
        tn_map(TN_INT32, shape, tn_clamp(at_place(zero, first, at.at[1]), least, most));
    at = tn_axes(p->shape);
    return tn_load(centres, TN_DIMS(tn_quotient(at.at[1], size), at.at[2]));
}

static const char *take_integers(packer *p, const tn_codes *weights, bool is_narrow) {
    tn_expr *code = weights->code, *zero = weights->zero, *centered = tn_subtract(code, zero);
    int count = tn_type_bits(weights->type) <= 4 ? 16 : 256;
    if (count == 256 && !weights->offset && centered->low >= INT8_MIN &&
        centered->high <= INT8_MAX) {
        p->packing.kind = TN_PACKED_BYTES;
        p->code = above(centered, INT8_MIN);
        return NULL;
    }
    int64_t lowest = code->low < 0 || zero->low < 0 ? -count / 2 : 0;
    if (zero->low < lowest || zero->high >= lowest + count || code->high >= lowest + count)
        return "a zero point lies outside the codes' range";
    if (weights->offset) {
        tn_expr *exact = tn_add(tn_cast(zero, TN_FLOAT32), weights->offset);
        tn_expr *whole = tn_clamp(tn_unary(TN_RINT, exact), tn_like(exact, (double)lowest),
                                  tn_like(exact, (double)(lowest + count - 1)));
        whole = tn_select(tn_equal(exact, exact), whole, tn_like(whole, 0));
        zero = tn_cast(whole, TN_INT32);
        p->rest = tn_subtract(exact, whole);
    }
    // A byte of zero point would leave no room for a float32 scale.
    if (count == 256 && !is_narrow) {
        tn_expr *centre = centre_of_group(p, code, zero);
        tn_expr *whole = tn_cast(tn_subtract(zero, centre), TN_FLOAT32);
        p->rest = p->rest ? tn_add(p->rest, whole) : whole;
        p->packing.kind = TN_PACKED_BYTES;
        p->code = above(tn_subtract(code, centre), INT8_MIN);
        return NULL;
    }
    p->packing.kind = count == 16 ? TN_PACKED_NIBBLES : TN_PACKED_SHIFTED_BYTES;
    p->code = above(code, lowest);
    p->zero = above(zero, lowest);
    return NULL;
}

// A power of two moves from the levels to the scale.
static const char *take_levels(packer *p, tn_type type, const void *table, tn_expr *index) {
    float *levels = TN_NEW(p->ir->arena, float, TN_LEVEL_COUNT), peak = 0;
    for (int i = 0; i < TN_LEVEL_COUNT; i++) {
        levels[i] = (float)tn_read_element(type, table, i).real;
        if (!isfinite(levels[i])) return "the weights' table holds what is no number";
        peak = fmaxf(peak, fabsf(levels[i]));
    }
    int exponent = isnormal(peak) ? ilogbf(peak) : 0;
    for (int i = 0; i < TN_LEVEL_COUNT; i++) {
        if (levels[i] != 0 && ldexpf(fabsf(levels[i]), -exponent) < LEAST_LEVEL)
            return "the weights' table spans more than float16 does";
        levels[i] = ldexpf(levels[i], -exponent);
    }
    p->packing.kind = TN_PACKED_LEVELS;
    p->packing.levels = levels;
    p->code = tn_cast(index, TN_UINT32);
    p->scale = tn_multiply(p->scale, tn_like(p->scale, ldexp(1, exponent)));
    return NULL;
}

// Returns why the codes have no packed form, or else NULL.
static const char *take_codes(packer *p, const tn_codes *weights, bool is_narrow) {
    static const uint8_t every_nibble[] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe};
    tn_type type = weights->type;
    if (weights->table)
        return take_levels(p, weights->table->type, weights->table->data, weights->code);
    if (tn_is_integer(type)) return take_integers(p, weights, is_narrow);
    if (type == TN_FLOAT4_E2M1)
        return take_levels(p, type, every_nibble, tn_encode(weights->code, type));
    if (type != TN_FLOAT8_E4M3FN || !p->ir->target->unpacks_fp8)
        return tn_format(p->ir->arena, "this device unpacks no weights of %s", tn_type_name(type));
    p->packing.kind = TN_PACKED_FLOAT_BYTES;
    p->code = tn_cast(tn_encode(weights->code, type), TN_UINT32);
    return NULL;
}

// ---- Packing ----

// What lies beyond the depth is 0.
static tn_expr *padded_at(const packer *p, tn_expr *x, tn_dim depth, tn_dim column) {
    x = at_place(x, depth, column);
    if (tn_is_multiple(p->shape.at[1], TN_PACKED_DEPTH)) return x;
    return tn_choose(tn_less(depth, p->shape.at[1]), x, tn_like(x, 0));
}

static tn_expr *word_of_codes(const packer *p, tn_dim first, tn_dim column) {
    tn_expr *codes = tn_number(p->ir, TN_UINT32, 0);
    for (int d = 0; d < tn_codes_in_word(p->packing.kind); d++) {
        tn_expr *code = padded_at(p, p->code, tn_plus(first, d), column);
        tn_expr *shift = tn_like(code, tn_code_shift(p->packing.kind, d));
        codes = tn_or(codes, tn_binary(TN_SHIFT_LEFT, code, shift));
    }
    return codes;
}

// A NaN among float codes makes its column's sums NaN, as a NaN scale does.
static tn_expr *last_word(const packer *p, tn_dim first, tn_dim column) {
    tn_expr *scale = padded_at(p, p->scale, first, column);
    if (p->packing.kind == TN_PACKED_FLOAT_BYTES) {
        tn_dim k = tn_fresh_axis(tn_size(p->ir, p->packing.group));
        tn_expr *code = padded_at(p, p->code, tn_add(first, k), column), *nan = tn_like(code, 127);
        scale = tn_select(tn_reduce(TN_OR, k, tn_equal(tn_and(code, nan), nan)),
                          tn_like(scale, NAN), scale);
    }
    tn_expr *bits = tn_encode(scale, TN_FLOAT32);
    unsigned mask = tn_zero_mask(p->packing.kind);
    if (!mask) return bits;
    bits = tn_select(tn_equal(scale, scale), tn_add(bits, tn_like(bits, (mask + 1) / 2.0)), bits);
    return tn_or(tn_and(bits, tn_not(tn_like(bits, mask))), padded_at(p, p->zero, first, column));
}

static tn_value *packed(const packer *p, int panel, tn_dim depth) {
    tn_dim words = tn_size(p->ir, tn_code_words(&p->packing)), width = tn_size(p->ir, panel);
    tn_dims tiles =
        TN_DIMS(tn_ceil_quotient(p->shape.at[2], width),
                tn_quotient(depth, tn_size(p->ir, p->packing.group)), tn_plus(words, 1), width);
    tn_dims at = tn_axes(tiles);
    tn_dim left = tn_times(at.at[PANEL], panel), first = tn_times(at.at[GROUP], p->packing.group);
    tn_dim back = tn_times(at.at[WORD], (panel - p->packing.stagger) % panel);
    tn_dim columns[] = {tn_add(left, tn_remainder(tn_add(at.at[COLUMN], back), width)),
                        tn_add(left, at.at[COLUMN])};
    tn_dim start = tn_add(first, tn_times(at.at[WORD], tn_codes_in_word(p->packing.kind)));
    tn_expr *made[] = {word_of_codes(p, start, columns[0]), last_word(p, first, columns[1])};
    for (int i = 0; i < 2; i++)
        made[i] = tn_choose(tn_less(columns[i], p->shape.at[2]), made[i], tn_like(made[i], 0));
    tn_expr *word = tn_choose(tn_less(at.at[WORD], words), made[0], made[1]);
    return tn_pinned_copy(tn_map(TN_UINT32, tiles, word), TN_UINT32);
}

// What the rest of the zero points takes off the product: a small matmul of each group's mean.
static tn_value *share_of_rest(const packer *p, tn_value *a) {
    int group = p->packing.group;
    tn_dim size = tn_size(p->ir, group), groups = tn_quotient(a->shape.at[2], size);
    tn_dims shape = tn_dims_set(a->shape, 2, groups), at = tn_axes(shape);
    tn_dim within = tn_fresh_axis(size);
    tn_expr *x = tn_load(a, tn_dims_set(at, 2, tn_add(tn_times(at.at[2], group), within)));
    tn_expr *sum = tn_reduce(TN_ADD, within, x);
    tn_value *means = tn_map(a->type, shape, tn_multiply(sum, tn_like(sum, 1.0 / group)));

    shape = tn_dims_set(p->shape, 1, groups);
    at = tn_axes(shape);
    tn_expr *each =
        padded_at(p, tn_multiply(p->rest, p->scale), tn_times(at.at[1], group), at.at[2]);
    return tn_matmul(means, tn_map(a->type, shape, tn_multiply(each, tn_like(each, group))));
}

bool tn_may_take_fixed_point(const tn_pass *pass, const tn_node *node) {
    if (!pass->target->fixed_point) return false;
    if (tn_type_bits(node->inputs.items[0]->type) == 16) return true;
    if (pass->narrow != TN_FLOAT32) return tn_narrow_type(pass, node->origin) != TN_FLOAT32;
    return node->origin && node->origin->allows_16_bits;
}

static const char *choose_packing(packer *p, const tn_pass *pass, const tn_node *node,
                                  const tn_codes *weights) {
    const tn_value *b = node->inputs.items[1];
    if (!pass->target->packed_panel || node->primitive != TN_MATMUL_NODE)
        return "only a matmul unpacks its weights";
    if (!b->fixed || !tn_is(b->shape.at[0], 1))
        return "the quantised operand is not one fixed matrix";
    p->packing.group = choose_group(weights, b->shape);
    if (!p->packing.group)
        return "a scale or zero point varies along the depth, and not in blocks of 16";
    bool rounds =
        tn_may_take_fixed_point(pass, node) && b->shape.at[2]->low >= FEWEST_FOR_FIXED_POINT;
    bool is_narrow = pass->ir->narrows || tn_type_bits(b->type) == 16 || rounds;
    const char *reason = take_codes(p, weights, is_narrow);
    p->packing.fixed_point = rounds && p->packing.kind != TN_PACKED_LEVELS;
    if (reason || (p->packing.kind == TN_PACKED_NIBBLES && !p->rest)) return reason;
    if (weights->rounded && !is_narrow) return "the weights are rounded to 16 bits";
    return tn_hint(tn_volume(p->ir, b->shape)) < (p->rest ? FEWEST_WITH_A_REST : FEWEST_WEIGHTS)
               ? "the weights are too few to be worth unpacking"
               : NULL;
}

tn_value *tn_packed_product(const tn_pass *pass, const tn_node *node, const tn_codes *weights,
                            const char **reason) {
    const tn_target *target = pass->target;
    const tn_value *product = node->outputs.items[0];
    packer p = {pass->ir, node->inputs.items[1]->shape, .scale = weights->scale};
    const char *obstacle = choose_packing(&p, pass, node, weights);
    if (obstacle) {
        *reason = obstacle;
        return NULL;
    }
    // Four runs of 8 codes, which neighbouring threads read, then lie in different banks.
    if (target->staggers) p.packing.stagger = target->packed_panel / tn_code_bits(p.packing.kind);
    tn_value *a = tn_padded_to_multiple(node->inputs.items[0], 2, TN_PACKED_DEPTH);
    tn_value *b = packed(&p, target->packed_panel, a->shape.at[2]);
    tn_value *share = p.rest ? share_of_rest(&p, a) : NULL;
    tn_node *clone = tn_clone_node(pass->ir, node);
    clone->inputs.items[0] = a;
    clone->inputs.items[1] = b;
    clone->panel = target->packed_panel;
    clone->packing = p.packing;
    tn_value *sums = tn_new_output(pass->ir, clone, product->type, product->shape);
    tn_dims at = tn_axes(sums->shape);
    return share
               ? tn_map(sums->type, sums->shape, tn_subtract(tn_load(sums, at), tn_load(share, at)))
               : sums;
}
