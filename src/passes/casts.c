// A float32 matmul between Casts from and to one 16-bit type is how a model asks for float32 sums.
// Every product has those, so it becomes a matmul in that type.
#include "passes/pass.h"

// The same view of the 16-bit value that x only widens; or NULL.
static tn_value *before_cast(tn_value *x) {
    tn_expr *load = tn_load(x, tn_axes(x->shape));
    if (load->op != TN_LOAD ||
        (load->value->type != TN_FLOAT16 && load->value->type != TN_BFLOAT16))
        return NULL;
    return tn_map(load->value->type, x->shape, load);
}

static bool is_only_cast_to(const tn_pass *pass, const tn_value *product, tn_type type) {
    tn_nodes readers = tn_readers(pass, product);
    for (int i = 0; i < readers.count; i++) {
        const tn_node *reader = readers.items[i];
        if (!reader || reader->primitive != TN_MAP_NODE || reader->body->op != TN_NARROW ||
            reader->body->detail != (int)type || reader->body->args[0]->op != TN_LOAD ||
            reader->body->args[0]->value != product)
            return false;
    }
    return true;
}

void tn_multiply_uncast(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE || node->inputs.count != 2) return;
    tn_value *product = node->outputs.items[0];
    if (product->type != TN_FLOAT32 || !pass->target->fuses ||
        (node->origin && pass->ir->float32_origins[node->origin->id]))
        return;
    tn_value *a = before_cast(node->inputs.items[0]), *b = before_cast(node->inputs.items[1]);
    if (!a || !b || a->type != b->type || !is_only_cast_to(pass, product, a->type)) return;
    tn_node *clone = tn_clone_node(pass->ir, node);
    clone->inputs.items[0] = a;
    clone->inputs.items[1] = b;
    tn_value *narrow = tn_new_output(pass->ir, clone, a->type, product->shape);
    tn_replace_value(pass, product, tn_convert_value(narrow, TN_FLOAT32));
}
