// Attention takes in a quantiser with a constant scale that alone reads its results.
#include "passes/pass.h"

void tn_quantize_attention(tn_pass *pass, tn_node *node) {
    if (!pass->target->quantizing_attention || node->primitive != TN_MAP_NODE) return;
    tn_value *codes = node->outputs.items[0];
    tn_exprs loads = tn_loads(node->body);
    if (tn_type_bits(codes->type) != 8 || !(pass->target->code_types & TN_TYPE_BIT(codes->type)) ||
        codes->storage != codes->type || codes->fixed || codes->pinned || loads.count != 1)
        return;
    tn_expr *load = loads.items[0];
    tn_value *results = load->value;
    const tn_node *attention = results->producer;
    if (!attention || attention->primitive != TN_ATTENTION_NODE || attention->quantizer ||
        tn_type_bits(results->storage) != 16 || attention->block != node->block ||
        tn_readers(pass, results).count != 1 ||
        tn_volume(pass->ir, results->shape) != tn_volume(pass->ir, codes->shape) ||
        !tn_loads_in_place(codes, load))
        return;
    tn_expr *quantizer = tn_replace(node->body, load, tn_given(pass->ir, TN_FLOAT32));
    if (quantizer->axes != TN_GIVEN_BIT || quantizer->holds) return;
    pass->ir->origin = attention->origin;
    tn_node *clone = tn_clone_node(pass->ir, attention);
    clone->quantizer = quantizer;
    tn_value *made = tn_new_output(pass->ir, clone, codes->type, results->shape);
    made->origin = codes->origin;
    tn_replace_value(pass, codes, tn_reshape(made, codes->shape));
}
