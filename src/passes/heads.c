// Attention pads heads that end in part of a chunk. Where a projection makes them or takes them,
// its weights get the zeros instead, and nothing is copied.
#include "passes/codes.h"

static bool is_projection(const tn_node *node) {
    tn_codes codes;
    if (!node || node->primitive != TN_MATMUL_NODE || !tn_is(node->inputs.items[1]->shape.at[0], 1))
        return false;
    for (int i = 1; i < node->inputs.count; i++)
        if (!node->inputs.items[i]->fixed) return false;
    return tn_is_float(node->outputs.items[0]->type) &&
           tn_type_bits(node->outputs.items[0]->type) > 8 && !tn_multiplies_codes(node) &&
           !tn_read_weights(node->inputs.items[1], &codes);
}

// Each run of `width` along the axis is followed by zeros, up to `padded`.
static tn_value *spaced(tn_value *x, int axis, tn_dim width, tn_dim padded) {
    tn_dim heads = tn_quotient(x->shape.at[axis], width);
    tn_dims split = tn_dims_insert(tn_dims_set(x->shape, axis, width), axis, heads);
    return tn_reshape(tn_padded_to_multiple(tn_reshape(x, split), axis + 1, padded->low),
                      tn_dims_set(x->shape, axis, tn_multiply(heads, padded)));
}

// ---- Queries, keys and values ----

// A map that pads the heads of a product.
typedef struct padding {
    tn_expr *load;
    tn_dim width, padded;
    tn_dim head; // which of the product's it takes
} padding;

static bool read_padding(const tn_node *node, padding *p) {
    if (!node || node->primitive != TN_MAP_NODE || node->body->op != TN_CHOOSE) return false;
    const tn_value *map = node->outputs.items[0];
    tn_expr *const *args = node->body->args;
    if (map->shape.rank != 3 || map->pinned || args[0]->op != TN_LESS || args[1]->op != TN_LOAD ||
        !tn_is(args[2], 0) || args[0]->args[0] != tn_axes(map->shape).at[2] ||
        args[1]->value->type != map->type || !is_projection(args[1]->value->producer))
        return false;
    *p = (padding){.load = args[1], .width = args[0]->args[1], .padded = map->shape.at[2]};
    if (!tn_known(p->width, NULL) || !tn_known(p->padded, NULL) || p->width->low < 1 ||
        !tn_is_multiple(p->load->value->shape.at[2], p->width->low))
        return false;
    p->head = tn_exact_quotient(tn_subtract(p->load->args[2], args[0]->args[0]), p->width);
    return p->head && !((p->head->axes | p->load->args[1]->axes) & TN_AXIS_BIT(2));
}

// Whether all that reads the product pads it so, for attention.
static bool is_only_padded(const tn_pass *pass, const padding *own) {
    tn_nodes readers = tn_readers(pass, own->load->value);
    for (int i = 0; i < readers.count; i++) {
        padding other;
        if (!read_padding(readers.items[i], &other) || other.width != own->width ||
            other.padded != own->padded)
            return false;
        tn_nodes next = tn_readers(pass, readers.items[i]->outputs.items[0]);
        if (!next.count || !next.items[0] || next.items[0]->primitive != TN_ATTENTION_NODE)
            return false;
    }
    return true;
}

static tn_value *with_spaced_columns(const padding *p) {
    const tn_value *old = p->load->value;
    const tn_node *node = old->producer;
    old->ir->origin = node->origin;
    tn_value *weights = spaced(node->inputs.items[1], 2, p->width, p->padded);
    tn_value *bias =
        node->inputs.count > 2 ? spaced(node->inputs.items[2], 0, p->width, p->padded) : NULL;
    tn_node *clone = tn_clone_node(old->ir, node);
    clone->inputs.items[1] = weights;
    if (bias) clone->inputs.items[2] = bias;
    tn_value *product =
        tn_new_output(old->ir, clone, old->type, tn_dims_set(old->shape, 2, weights->shape.at[2]));
    product->origin = old->origin;
    return product;
}

static void pad_in_projection(tn_pass *pass, const tn_node *node) {
    padding p;
    if (!read_padding(node, &p) || p.load->value->producer->block != node->block ||
        !is_only_padded(pass, &p))
        return;
    tn_value *map = node->outputs.items[0];
    tn_value *product = tn_pointer_get(tn_pass_table(pass), p.load->value);
    if (!product) product = with_spaced_columns(&p);
    tn_pointer_set(tn_pass_table(pass), p.load->value, product);
    pass->ir->origin = node->origin;
    tn_dim column = tn_add(tn_multiply(p.head, p.padded), tn_axes(map->shape).at[2]);
    tn_expr *load = tn_load(product, tn_dims_set(tn_load_index(p.load), 2, column));
    tn_replace_value(pass, map, tn_map(map->type, map->shape, load));
}

// ---- Results ----

static void take_padded_results(tn_node *node) {
    tn_value **in = node->inputs.items;
    tn_dims at = tn_axes(in[0]->shape);
    tn_expr *load = tn_load(in[0], at);
    const tn_node *attention = load->op == TN_LOAD ? load->value->producer : NULL;
    if (!attention || attention->primitive != TN_ATTENTION_NODE ||
        load->args[3]->op != TN_REMAINDER)
        return;
    tn_dim width = load->args[3]->args[1], padded = load->value->shape.at[3];
    if (!tn_is(width, attention->width) || width == padded ||
        !tn_is_multiple(in[0]->shape.at[2], width->low) ||
        load->args[3] != tn_remainder(at.at[2], width) ||
        load->args[2] != tn_quotient(at.at[2], width) ||
        (load->args[0]->axes | load->args[1]->axes) & TN_AXIS_BIT(2))
        return;
    in[1] = spaced(in[1], 1, width, padded);
    tn_dims shape = tn_dims_set(in[0]->shape, 2, in[1]->shape.at[1]);
    tn_dim depth = tn_axes(shape).at[2];
    tn_dims index = TN_DIMS(load->args[0], load->args[1], tn_quotient(depth, padded),
                            tn_remainder(depth, padded));
    in[0] = tn_map(in[0]->type, shape, tn_load(load->value, index));
}

void tn_pad_heads(tn_pass *pass, tn_node *node) {
    if (pass->target->alignment == 1) return;
    if (is_projection(node)) take_padded_results(node);
    pad_in_projection(pass, node);
}
