// What every attention kernel is told of its operands.
#include "backend/cuda/attention.h"

void tn_print_attention_operands(tn_printer *p, const tn_step *step, int heads) {
    static const char *const names[][3] = {{"QUERIES", "QUERY", "query_offset"},
                                           {"KEYS", "KEY", "key_offset"},
                                           {"VALUES", "VALUE", "value_offset"},
                                           {"RESULTS", "RESULT", "result_offset"}};
    for (int i = 0; i < 4; i++) {
        const tn_view *view = &step->views[i];
        int slot = tn_value_slot(p, view->value);
        const char *stride = tn_symbolic_text(p, view->strides[0]);
        tn_print(&p->text,
                 "#define %s ((unsigned short *)args->slot[%d].pointer)\n"
                 "#define %s_STRIDE ((tn_index)(%s))\n",
                 names[i][0], slot, names[i][1], stride);
        tn_print_index_function(p, names[i][2], view->offset);
    }
    const char *stack_count =
        tn_symbolic_text(p, tn_quotient(step->domain.at[0], tn_size(p->ir, heads)));
    const char *query_count = tn_symbolic_text(p, step->domain.at[1]);
    const char *key_count = tn_symbolic_text(p, step->domain.at[2]);
    tn_print(&p->text,
             "#define STACK_COUNT ((tn_index)(%s))\n"
             "#define QUERY_COUNT ((tn_index)(%s))\n"
             "#define KEY_COUNT ((tn_index)(%s))\n"
             "constexpr int DEPTH = %d, WIDTH = %d, HEADS = %d;\n"
             "constexpr bool BFLOAT16 = %d, ZERO_EMPTY_ROWS = %d;\n",
             stack_count, query_count, key_count, (int)tn_hint(step->depth),
             (int)tn_hint(step->width), heads, step->views[0].value->storage == TN_BFLOAT16,
             step->node->zero_empty_rows);
}
