// A product of a concatenation, as in a detector's necks or a dense block, reads the parts where
// they lie. That spares the step that would copy them together.
#include "passes/parts.h"

enum { FEWEST_ROWS = 64, LONGEST_EPILOGUE = 8 };

static void add_parts(tn_parts *found, tn_dim depth, tn_part whole) {
    tn_expr *x = whole.element, *condition = x->op == TN_CHOOSE ? x->args[0] : NULL;
    int64_t middle;
    if (condition && condition->op == TN_LESS && condition->args[0] == depth &&
        tn_known(condition->args[1], &middle) && whole.start < middle && middle < whole.end) {
        add_parts(found, depth, (tn_part){whole.start, middle, x->args[1]});
        add_parts(found, depth, (tn_part){middle, whole.end, x->args[2]});
    } else if (found->count && found->items[found->count - 1].element == x) {
        found->items[found->count - 1].end = whole.end;
    } else {
        TN_PUSH(x->ir->arena, *found, whole);
    }
}

tn_parts tn_find_parts(tn_expr *element, tn_dim axis) {
    tn_parts found = {0};
    add_parts(&found, axis, (tn_part){0, axis->high + 1, element});
    return found;
}

tn_value *tn_value_of_part(const tn_value *x, const tn_part *part) {
    int last = x->shape.rank - 1;
    tn_dims shape = tn_dims_set(x->shape, last, tn_size(x->ir, part->end - part->start));
    tn_dims at = tn_axes(shape);
    at.at[last] = tn_plus(at.at[last], part->start);
    return tn_map(x->type, shape, tn_substitute(part->element, at));
}

tn_value *tn_weights_of_part(tn_value *weights, const tn_part *part) {
    tn_ir *ir = weights->ir;
    return tn_slice(weights, 1, tn_size(ir, part->start), tn_size(ir, part->end - part->start));
}

// Whether it is a product, or can be one's epilogue.
static bool ends_a_product(const tn_pass *pass, const tn_value *value, int maps_left) {
    if (!tn_is_map(value)) return true;
    tn_expr *body = value->producer->body;
    if (!maps_left || body->holds & TN_HAS_REDUCE) return false;
    tn_exprs loads = tn_loads(body);
    for (int i = 0; i < loads.count; i++) {
        const tn_value *source = loads.items[i]->value;
        if (!source->producer || source->fixed || source->pinned ||
            tn_readers(pass, source).count > 2 || !tn_loads_in_place(value, loads.items[i]))
            continue;
        if (ends_a_product(pass, source, maps_left - 1)) return true;
    }
    return false;
}

static bool needs_no_step(const tn_pass *pass, const tn_value *value) {
    return value->pinned || tn_readers(pass, value).count > 1 ||
           ends_a_product(pass, value, LONGEST_EPILOGUE);
}

// The concatenation behind the operand, if nothing but products reads it. Else NULL.
static tn_value *joined_source(const tn_pass *pass, tn_value *a) {
    tn_value *joined = tn_is_transparent(a) ? tn_dense_source(a) : a;
    if (!joined || !tn_is_map(joined) || joined->pinned || joined->fixed ||
        joined->producer->body->op != TN_CHOOSE ||
        (joined != a && tn_readers(pass, joined).count != 1))
        return NULL;
    tn_nodes readers = tn_readers(pass, a);
    for (int i = 0; i < readers.count; i++)
        if (!readers.items[i] || !tn_is_product_node(readers.items[i]) ||
            readers.items[i]->block != joined->producer->block)
            return NULL;
    return joined;
}

bool tn_can_take_parts(const tn_pass *pass, const tn_node *node, tn_type storage) {
    const tn_value *a = node->inputs.items[0];
    int last = a->shape.rank - 1;
    return tn_is_tiled(pass->target, storage) && !node->packing.group && !tn_is_gated(node) &&
           node->outputs.items[0]->type == a->type && node->inputs.items[1]->fixed &&
           (node->primitive == TN_CONV_NODE ? node->window.groups == 1
                                            : tn_is(a->shape.at[0], 1)) &&
           tn_hint(tn_span(pass->ir, a->shape, 0, last)) >= FEWEST_ROWS &&
           tn_known(a->shape.at[last], NULL) && pass->target->part_bytes;
}

int tn_part_alignment(const tn_pass *pass, tn_type storage) {
    return 8 * pass->target->part_bytes / tn_type_bits(storage);
}

// Each tap takes whole steps of each part. With few filters, the time is not in those products.
static bool wastes_steps(const tn_node *conv, tn_parts found, int64_t step) {
    int64_t steps = 0;
    for (int i = 0; i < found.count; i++)
        steps += (found.items[i].end - found.items[i].start + step - 1) / step;
    int64_t joined = (found.items[found.count - 1].end + step - 1) / step;
    return steps > joined && conv->outputs.items[0]->shape.at[3]->high > step;
}

// False unless the parts are aligned, and at most one takes the concatenation's step for itself.
static bool find_operands(const tn_pass *pass, const tn_node *node, tn_type storage, tn_parts found,
                          tn_value **operands) {
    bool is_conv = node->primitive == TN_CONV_NODE;
    int steps = 0, alignment = is_conv ? pass->target->part_channels : pass->target->alignment;
    for (int i = 0; i < found.count; i++) {
        const tn_part *p = &found.items[i];
        if ((p->end - p->start) % alignment) return false;
        operands[i] = tn_value_of_part(node->inputs.items[0], p);
        tn_view view;
        steps += !(is_conv ? tn_find_channel_slice : tn_find_aligned_view)(pass, operands[i],
                                                                           storage, &view) ||
                 p->element->op != TN_LOAD || !needs_no_step(pass, view.value);
    }
    return steps <= 1 && !(is_conv && wastes_steps(node, found, tn_part_alignment(pass, storage)));
}

tn_value *tn_spaced_weights(tn_values weights, int alignment) {
    tn_value *padded[TN_MOST_PARTS];
    for (int i = 0; i < weights.count; i++)
        padded[i] = i + 1 < weights.count ? tn_padded_to_multiple(weights.items[i], 1, alignment)
                                          : weights.items[i];
    return tn_concat(padded, weights.count, 1);
}

static tn_value *spaced_weights(tn_value *b, tn_parts found, int alignment) {
    tn_values weights = {0};
    for (const tn_part *p = found.items; p < found.items + found.count; p++)
        TN_PUSH(b->ir->arena, weights, tn_weights_of_part(b, p));
    return tn_spaced_weights(weights, alignment);
}

void tn_multiply_parts(tn_pass *pass, tn_node *node) {
    if (!tn_is_product_node(node)) return;
    tn_ir *ir = pass->ir;
    const tn_target *target = pass->target;
    bool is_conv = node->primitive == TN_CONV_NODE;
    tn_value *a = node->inputs.items[0], *b = node->inputs.items[1];
    tn_value *product = node->outputs.items[0], *operands[TN_MOST_PARTS];
    tn_type storage =
        tn_working_type(pass, is_conv ? target->conv_types : target->matmul_types, a->type);
    tn_value *joined = tn_can_take_parts(pass, node, storage) ? joined_source(pass, a) : NULL;
    if (!joined) return;
    tn_dims at = tn_axes(a->shape);
    int last = at.rank - 1;
    tn_expr *element = tn_inline(joined, tn_load_index(tn_load(a, at)));
    tn_parts found = tn_find_parts(element, at.at[last]);
    if (found.count < 2 || found.count > TN_MOST_PARTS ||
        !find_operands(pass, node, storage, found, operands))
        return;

    int alignment = is_conv ? target->part_channels : tn_part_alignment(pass, storage);
    tn_value *inputs[] = {
        operands[0], is_conv ? b : spaced_weights(b, found, alignment),
        node->inputs.count > 2
            ? node->inputs.items[2]
            : tn_map(TN_FLOAT32, TN_DIMS(product->shape.at[last]), tn_number(ir, TN_FLOAT32, 0))};
    tn_node *split = tn_clone_node(ir, node);
    split->inputs.count = 0;
    for (int i = 0; i < TN_COUNT(inputs); i++) TN_PUSH(ir->arena, split->inputs, inputs[i]);
    for (int i = 1; i < found.count; i++) TN_PUSH(ir->arena, split->inputs, operands[i]);
    split->part_alignment = alignment;
    tn_value *result = tn_new_output(ir, split, product->type, product->shape);
    result->storage = product->storage;
    result->origin = product->origin;
    tn_replace_value(pass, product, result);
}
