// Packs weights of at most 4 bits, with their scales and zero points, in the form that graph.h
// gives for a matmul with a `group`.
#include "passes/codes.h"

enum { LARGEST_GROUP = 128, WORD_NIBBLES = 8, NIBBLE = 15 };

// Axis numbers for the packed tensor, and one for a place within a group.
enum { PANEL, GROUP, WORD, COLUMN, WITHIN };

// x, which is over the weights' axes, at a depth and a column.
static tn_expr *at_place(tn_expr *x, tn_dim depth, tn_dim column) {
    return tn_substitute(x, TN_DIMS(tn_size(x->ir, 0), depth, column));
}

static bool is_constant_in_groups(tn_expr *x, tn_dims shape, int group) {
    tn_dim size = tn_size(x->ir, group);
    tn_dim first = tn_times(tn_axis(GROUP, tn_ceil_quotient(shape.at[1], size)), group);
    x = at_place(x, tn_add(first, tn_axis(WITHIN, size)), tn_axis(COLUMN, shape.at[2]));
    return !(x->axes & TN_AXIS_BIT(WITHIN));
}

// The largest that divides the depth, or else the smallest; 0 if there is none.
static int choose_group(const tn_codes *weights, tn_dims shape, int least) {
    int chosen = 0;
    for (int group = LARGEST_GROUP; group >= least; group /= 2) {
        if (!is_constant_in_groups(weights->scale, shape, group) ||
            !is_constant_in_groups(weights->zero, shape, group))
            continue;
        chosen = group;
        if (tn_is_multiple(shape.at[1], group)) break;
    }
    return chosen;
}

static tn_expr *as_nibble(tn_expr *x, int64_t lowest) {
    return tn_cast(tn_subtract(x, tn_like(x, (double)lowest)), TN_UINT32);
}

static tn_value *packed(const tn_codes *weights, tn_dims shape, const tn_target *target, int group,
                        int64_t lowest) {
    int panel = target->nibble_panel;
    tn_ir *ir = weights->code->ir;
    tn_dim words = tn_size(ir, group / WORD_NIBBLES), width = tn_size(ir, panel);
    tn_dims tiles =
        TN_DIMS(tn_ceil_quotient(shape.at[2], width),
                tn_ceil_quotient(shape.at[1], tn_size(ir, group)), tn_plus(words, 1), width);
    tn_dims at = tn_axes(tiles);
    tn_dim back = tn_times(at.at[WORD], (panel - target->nibble_stagger) % panel);
    tn_dim column =
        tn_add(tn_times(at.at[PANEL], panel), tn_remainder(tn_add(at.at[COLUMN], back), width));
    tn_dim first = tn_times(at.at[GROUP], group);

    tn_expr *none = tn_number(ir, TN_UINT32, 0), *codes = none;
    for (int d = 0; d < WORD_NIBBLES; d++) {
        tn_dim depth = tn_plus(tn_add(first, tn_times(at.at[WORD], WORD_NIBBLES)), d);
        tn_expr *code = as_nibble(at_place(weights->code, depth, column), lowest);
        if (!tn_is_multiple(shape.at[1], group))
            code = tn_choose(tn_less(depth, shape.at[1]), code, none);
        int shift = 4 * (d / 2) + 16 * (d % 2);
        codes = tn_or(codes, tn_binary(TN_SHIFT_LEFT, code, tn_like(code, shift)));
    }
    tn_expr *scale = tn_encode(at_place(weights->scale, first, column), TN_FLOAT32);
    scale =
        tn_and(tn_add(scale, tn_like(scale, (NIBBLE + 1) / 2.0)), tn_not(tn_like(scale, NIBBLE)));
    tn_expr *last = tn_or(scale, as_nibble(at_place(weights->zero, first, column), lowest));
    tn_expr *word = tn_choose(tn_less(at.at[WORD], words), codes, last);
    tn_value *value = tn_map(TN_UINT32, tiles, tn_choose(tn_less(column, shape.at[2]), word, none));
    return tn_pinned_copy(value, TN_UINT32);
}

tn_value *tn_nibble_product(const tn_pass *pass, const tn_node *node, const tn_codes *weights,
                            const char **reason) {
    const tn_target *target = pass->target;
    tn_value *b = node->inputs.items[1], *product = node->outputs.items[0];
    int64_t lowest = weights->code->low < 0 ? -(NIBBLE + 1) / 2 : 0;
    int group = 0;
    if (!target->nibble_panel || node->primitive != TN_MATMUL_NODE)
        *reason = "this device has no such product on 4-bit weights";
    else if (!b->fixed || !tn_is(b->shape.at[0], 1))
        *reason = "the 4-bit operand is not one fixed matrix";
    else if (weights->zero->low < lowest || weights->zero->high > lowest + NIBBLE)
        *reason = "a zero point lies outside the codes' range";
    else if (group = choose_group(weights, b->shape, target->nibble_group), !group)
        *reason = tn_format(pass->ir->arena, "the weights' blocks are not of %d along the depth",
                            target->nibble_group);
    if (!group) return NULL;

    tn_value *a = tn_padded_to_multiple(node->inputs.items[0], 2, group);
    b = packed(weights, b->shape, target, group, lowest);
    tn_node *clone = tn_clone_node(pass->ir, node);
    clone->inputs.items[0] = a;
    clone->inputs.items[1] = b;
    clone->panel = target->nibble_panel;
    clone->group = group;
    clone->stagger = target->nibble_stagger;
    return tn_new_output(pass->ir, clone, product->type, product->shape);
}
