// Attention takes in a quantiser with a constant scale that alone reads its results, and a cast or
// other function of them on the way.
#include "passes/pass.h"

enum { MOST_MAPS = 4 };

// The value that a map takes each element of in place, if it reads no other and is the only reader.
// `function` goes from being of the map's elements to being of that value's.
static tn_value *step_back(const tn_pass *pass, const tn_value *map, tn_expr **function) {
    tn_expr *body = map->producer->body, *given = tn_given(pass->ir, TN_FLOAT32);
    tn_exprs loads = tn_loads(body);
    if (map->pinned || loads.count != 1) return NULL;
    tn_expr *load = loads.items[0];
    tn_value *source = load->value;
    if (load->type != TN_FLOAT32 || !source->producer ||
        source->producer->block != map->producer->block || tn_readers(pass, source).count != 1 ||
        tn_volume(pass->ir, source->shape) != tn_volume(pass->ir, map->shape) ||
        !tn_loads_in_place(map, load))
        return NULL;
    body = tn_replace(body, load, given);
    if (body->axes != TN_GIVEN_BIT || body->holds) return NULL;
    *function = *function ? tn_replace(*function, given, body) : body;
    return source;
}

void tn_quantize_attention(tn_pass *pass, tn_node *node) {
    if (!pass->target->quantizing_attention || node->primitive != TN_MAP_NODE) return;
    tn_value *codes = node->outputs.items[0], *results = codes;
    if (tn_type_bits(codes->type) != 8 || !(pass->target->code_types & TN_TYPE_BIT(codes->type)) ||
        codes->storage != codes->type || codes->fixed)
        return;
    tn_expr *quantizer = NULL;
    for (int i = 0; i < MOST_MAPS && results && tn_is_map(results); i++)
        results = step_back(pass, results, &quantizer);
    const tn_node *attention = results ? results->producer : NULL;
    if (!attention || attention->primitive != TN_ATTENTION_NODE || attention->quantizer ||
        tn_type_bits(results->storage) != 16)
        return;
    pass->ir->origin = attention->origin;
    tn_node *clone = tn_clone_node(pass->ir, attention);
    clone->quantizer = quantizer;
    tn_value *made = tn_new_output(pass->ir, clone, codes->type, results->shape);
    made->origin = codes->origin;
    tn_replace_value(pass, codes, tn_reshape(made, codes->shape));
}
