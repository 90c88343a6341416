// Matmuls of one input with several fixed weights, such as attention's three projections, become
// one wide matmul, and its readers take their columns by stride.
#include "passes/pass.h"

// Such a map, as the squares of an RMS norm, ends up in the kernel that reduces it.
static bool is_only_reduced(const tn_pass *pass, const tn_value *value) {
    tn_nodes readers = tn_readers(pass, value);
    const tn_node *reader = readers.count == 1 ? readers.items[0] : NULL;
    return reader && reader->primitive == TN_MAP_NODE && reader->body->op == TN_REDUCE;
}

// Whether everything that reads the product could be its epilogue, which merging would prevent.
static bool feeds_an_epilogue(const tn_pass *pass, const tn_value *product) {
    tn_nodes readers = tn_readers(pass, product);
    tn_expr *only = NULL;
    for (int r = 0; r < readers.count; r++) {
        const tn_node *reader = readers.items[r];
        if (!reader || reader->primitive != TN_MAP_NODE || reader->body->holds & TN_HAS_REDUCE ||
            tn_is_transparent(reader->outputs.items[0]) ||
            is_only_reduced(pass, reader->outputs.items[0]) ||
            tn_volume(pass->ir, reader->outputs.items[0]->shape) !=
                tn_volume(pass->ir, product->shape))
            return false;
        tn_exprs loads = tn_loads(reader->body);
        for (int i = 0; i < loads.count; i++) {
            if (loads.items[i]->value != product) continue;
            if (only && only != loads.items[i]) return false;
            only = loads.items[i];
        }
    }
    return true;
}

static bool can_merge(const tn_pass *pass, const tn_node *node) {
    if (!node || node->primitive != TN_MATMUL_NODE) return false;
    const tn_value *product = node->outputs.items[0];
    for (int i = 1; i < node->inputs.count; i++)
        if (!node->inputs.items[i]->fixed) return false;
    return !product->fixed && (pass->narrow == TN_FLOAT32 || !tn_stays_float32(pass, product)) &&
           tn_is(product->shape.at[0], 1) &&
           tn_is_multiple(product->shape.at[2], pass->target->alignment) &&
           !tn_pointer_get(&pass->replacements, product) && !feeds_an_epilogue(pass, product);
}

void tn_merge_sibling_matmuls(tn_pass *pass, tn_node *node) {
    if (!can_merge(pass, node)) return;
    tn_ir *ir = pass->ir;
    tn_value *a = node->inputs.items[0];
    tn_nodes readers = tn_readers(pass, a);
    tn_values products = {0}, weights = {0}, biases = {0};
    bool biased = false;
    for (int i = 0; i < readers.count; i++) {
        const tn_node *sibling = readers.items[i];
        if (!can_merge(pass, sibling) || sibling->block != node->block ||
            sibling->inputs.items[0] != a)
            continue;
        tn_dims columns = TN_DIMS(sibling->outputs.items[0]->shape.at[2]);
        biased |= sibling->inputs.count > 2;
        TN_PUSH(ir->arena, products, sibling->outputs.items[0]);
        TN_PUSH(ir->arena, weights, sibling->inputs.items[1]);
        TN_PUSH(ir->arena, biases,
                sibling->inputs.count > 2
                    ? sibling->inputs.items[2]
                    : tn_map(TN_FLOAT32, columns, tn_number(ir, TN_FLOAT32, 0)));
    }
    if (products.count < 2) return;

    tn_value *inputs[] = {a, tn_concat(weights.items, weights.count, 2),
                          biased ? tn_concat(biases.items, biases.count, 0) : NULL};
    tn_value *merged = tn_new_output(ir, tn_new_node(ir, TN_MATMUL_NODE, 3, inputs), a->type,
                                     tn_dims_set(a->shape, 2, inputs[1]->shape.at[2]));
    tn_dim start = tn_size(ir, 0);
    for (int i = 0; i < products.count; i++) {
        tn_dim columns = products.items[i]->shape.at[2];
        tn_replace_value(pass, products.items[i], tn_slice(merged, 2, start, columns));
        start = tn_add(start, columns);
    }
}
