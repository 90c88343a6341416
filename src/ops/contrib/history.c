#include "ops/contrib/history.h"

enum { MOST_TOKENS = 8 };

static tn_dim token_attribute(tn_lowering *op, const char *name) {
    int64_t count = integer_attribute(op, name, 0);
    if (count < 0 || count > MOST_TOKENS)
        fail(op, "%s's %s is %lld, not from 0 to %d", op->node->type, name, (long long)count,
             MOST_TOKENS);
    return size(op, count);
}

tn_dim tn_state_window(tn_lowering *op) {
    return token_attribute(op, "state_window");
}

tn_value *tn_newest_state(tn_lowering *op, int position, int rank) {
    tn_dim window = tn_state_window(op);
    if (!optional_input(op, position)) return NULL;
    if (tn_is(window, 0)) return float_input(op, position, rank, rank);
    tn_value *all = float_input(op, position, rank + 1, rank + 1);
    tn_demand(tn_equal(all->shape.at[0], window), "%s's state_window is %s, and its past is %s",
              op->node->type, tn_dim_text(window), shape_text(all));
    return tn_reshape(tn_slice(all, 0, tn_plus(window, -1), size(op, 1)),
                      tn_dims_remove(all->shape, 0));
}

tn_dim tn_capture_capacity(tn_lowering *op, int position) {
    tn_dim capacity = token_attribute(op, "state_update_capacity");
    if (tn_is(capacity, 0) == (optional_input(op, position) != NULL))
        fail(op, "%s needs a capture_count just if it has a state_update_capacity", op->node->type);
    return capacity;
}
