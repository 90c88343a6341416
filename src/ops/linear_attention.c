// The standard's LinearAttention.
#include "ops/linear_rule.h"

static void lower_linear_attention(tn_lowering *op) {
    int64_t queries = tn_head_count(op, "q_num_heads"), keys = tn_head_count(op, "kv_num_heads");
    int64_t heads =
        integer_attribute(op, "v_num_heads", 0) ? tn_head_count(op, "v_num_heads") : keys;
    tn_linear_rule rule = tn_read_linear_rule(op, queries, keys, heads);
    if (heads != keys) rule.q = tn_repeat_heads(op, rule.q, size(op, heads));
    rule.keeps_states = wants_output(op, 2);
    tn_value *past = optional_input(op, 3);
    tn_linear_results results = tn_follow_rule(op, rule, past);

    tn_type state_type = past ? past->type : rule.q->type;
    output(op, 0, tn_convert_value(tn_join_heads(tn_move_axis(results.y, 1, 2)), rule.q->type));
    output(op, 1, tn_convert_value(results.last, state_type));
    if (results.states) output(op, 2, tn_convert_value(results.states, state_type));
}

const tn_operator tn_linear_attention_operators[] = {
    {"LinearAttention", lower_linear_attention, 0},
    {0},
};
