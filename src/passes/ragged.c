// Tensor cores are fed whole chunks. A product of two activations whose rows in memory end in part
// of one is padded with zeros, which the kernel that makes an operand can usually write.
#include "passes/pass.h"

// With fewer rows or columns, a copy of the other operand takes as long as the product.
enum { LEAST_SIDE = 32, LEAST_SIDE_WITH_NO_COPY = 8 };

// One in another storage is copied, and then does not.
static bool runs_along_rows(tn_value *x, tn_type storage) {
    tn_view view;
    return tn_find_view(x, &view) && view.value->storage == storage && tn_is(view.strides[0], 1) &&
           !tn_is(view.strides[1], 1);
}

static bool is_computed(tn_value *x) {
    const tn_value *source = tn_is_transparent(x) ? tn_dense_source(x) : x;
    return source && tn_is_map(source) && !source->pinned && !tn_is_transparent(source);
}

// Whether the step that would pad it runs only once, or is there in any case.
static bool pads_for_nothing(const tn_pass *pass, tn_value *x, tn_type storage) {
    tn_expr *load = tn_load(x, tn_axes(x->shape));
    if (x->fixed || load->op != TN_LOAD || load->value->storage != storage) return true;
    return tn_is_map(load->value) && !load->value->pinned &&
           tn_readers(pass, load->value).count == 1;
}

// Behind a condition, a softmax would not be one step with its padding.
static tn_value *deepened(tn_value *a, int alignment) {
    tn_value *padded = tn_padded_to_multiple(a, 2, alignment);
    if (!is_computed(a)) return padded;
    tn_dims at = tn_axes(padded->shape);
    tn_expr *near = tn_load(a, tn_dims_set(at, 2, tn_min(at.at[2], tn_plus(a->shape.at[2], -1))));
    return tn_map(a->type, padded->shape,
                  tn_select(tn_less(at.at[2], a->shape.at[2]), near, tn_like(near, 0)));
}

// The further columns are dropped from the result, so any that lie there already will serve.
static tn_value *with_more_columns(tn_value *b, int alignment) {
    tn_value *padded = tn_padded_to_multiple(b, 2, alignment);
    tn_dims at = tn_axes(b->shape);
    tn_expr *load = tn_load(b, at);
    int last = load->count - 1;
    if (load->op != TN_LOAD || last < 0 || load->value->shape.at[last] != padded->shape.at[2] ||
        load->args[last] != at.at[2])
        return padded;
    for (int k = 0; k < last; k++)
        if (load->args[k]->axes & TN_AXIS_BIT(2)) return padded;
    tn_dims index = tn_dims_set(tn_load_index(load), last, tn_axes(padded->shape).at[2]);
    return tn_map(b->type, padded->shape, tn_load(load->value, index));
}

void tn_pad_ragged_products(tn_pass *pass, tn_node *node) {
    int alignment = pass->target->alignment;
    if (node->primitive != TN_MATMUL_NODE || node->inputs.count != 2 || node->packing.group ||
        tn_multiplies_codes(node) || alignment == 1)
        return;
    tn_value *a = node->inputs.items[0], *b = node->inputs.items[1], *old = node->outputs.items[0];
    int64_t side = tn_hint(tn_min(old->shape.at[1], old->shape.at[2]));
    tn_type storage = tn_working_type(pass, pass->target->matmul_types, a->type);
    if (!storage || tn_type_bits(storage) != 16 || (b->fixed && tn_is(b->shape.at[0], 1)) ||
        a->shape.at[2]->low < 1 || side < LEAST_SIDE_WITH_NO_COPY)
        return;
    // An open depth may well be whole, so it is padded only where that costs the left side nothing.
    tn_dim depth = a->shape.at[2], columns = b->shape.at[2];
    bool by_depth[] = {!runs_along_rows(a, storage), runs_along_rows(b, storage)};
    bool deepens = !tn_is_multiple(depth, alignment) && (by_depth[0] || by_depth[1]) &&
                   (tn_known(depth, NULL) || is_computed(a));
    bool widens = !by_depth[1] && tn_known(columns, NULL) && !tn_is_multiple(columns, alignment);
    if (!deepens && !widens) return;
    if (side < LEAST_SIDE &&
        (!pads_for_nothing(pass, b, storage) || (deepens && !pads_for_nothing(pass, a, storage))))
        return;
    if (widens) b = with_more_columns(b, alignment);
    if (deepens) a = deepened(a, alignment);
    if (deepens && by_depth[1]) {
        b = tn_padded_to_multiple(tn_move_axis(b, 1, 2), 2, alignment);
        b = tn_move_axis(tn_pinned_copy(b, storage), 1, 2);
    } else if (deepens) {
        b = tn_padded_to_multiple(b, 1, alignment);
    }
    tn_node *clone = tn_clone_node(pass->ir, node);
    clone->inputs.items[0] = a;
    clone->inputs.items[1] = b;
    tn_value *sums =
        tn_new_output(pass->ir, clone, old->type, tn_dims_set(old->shape, 2, b->shape.at[2]));
    sums->storage = old->storage;
    sums->origin = old->origin;
    tn_replace_value(pass, old, tn_slice(sums, 2, tn_size(pass->ir, 0), columns));
}
