// A reduce may take its elements in any order. Where its axis is two that a reshape joined, and the
// outer one is the contiguous one in memory, they change places: a group norm over channels-last
// data then reads runs of channels, and not one element from each pixel.
#include "schedule/steps.h"

// The divisor d, if the offset steps by 1 with axis / d; else NULL.
static tn_dim contiguous_digit(tn_dim offset, tn_dim axis) {
    for (int i = 0; offset->op == TN_SUM && i < offset->count; i++) {
        tn_dim term = offset->args[i];
        if (term->op != TN_QUOTIENT || term->args[0] != axis || !tn_is_symbolic(term->args[1]))
            continue;
        tn_dim start = tn_replace_axis(offset, axis, tn_size(axis->ir, 0));
        if (tn_replace_axis(offset, axis, term->args[1]) == tn_plus(start, 1)) return term->args[1];
    }
    return NULL;
}

static tn_expr *largest_load(tn_expr *x, tn_dim axis) {
    tn_exprs loads = tn_loads(x);
    tn_expr *best = NULL;
    int64_t largest = 0;
    for (int i = 0; i < loads.count; i++) {
        int64_t size = tn_hint(tn_volume(x->ir, loads.items[i]->value->shape));
        if (!(loads.items[i]->axes & TN_AXIS_BIT(axis->detail)) || size <= largest) continue;
        best = loads.items[i];
        largest = size;
    }
    return best;
}

static tn_expr *reorder(void *state, tn_expr *x) {
    (void)state;
    if (x->op != TN_REDUCE) return x;
    tn_dim axis = x->args[0];
    tn_expr *load = largest_load(x->args[1], axis);
    tn_dim inner = load ? contiguous_digit(load->args[0], axis) : NULL;
    tn_dim run = inner ? tn_exact_quotient(axis->args[0], inner) : NULL;
    if (!run || run->low < 1 || inner->low < 1) return x;
    tn_dim swapped = tn_add(tn_multiply(tn_remainder(axis, run), inner), tn_quotient(axis, run));
    return tn_reduce((tn_op)x->detail, axis, tn_replace_axis(x->args[1], axis, swapped));
}

tn_expr *tn_reduce_in_memory_order(tn_expr *x) {
    return tn_rewrite(x, TN_HAS_REDUCE, reorder, NULL);
}
