#include "schedule/upright.h"

#include "ir/tensor.h"

// Whether the largest value behind x that varies along the axis is contiguous along it.
static bool is_contiguous(tn_expr *x, tn_dim axis) {
    enum { MOST_MAPS = 8 };
    for (int maps = 0; maps < MOST_MAPS; maps++) {
        tn_exprs loads = tn_loads(x);
        tn_expr *largest = NULL;
        for (int i = 0; i < loads.count; i++)
            if (loads.items[i]->axes & TN_AXIS_BIT(axis->detail) &&
                (!largest || tn_expected_elements(loads.items[i]->value) >
                                 tn_expected_elements(largest->value)))
                largest = loads.items[i];
        if (!largest) break;
        tn_value *value = largest->value;
        if (!tn_is_map(value) || value->pinned || value->producer->body->holds & TN_HAS_REDUCE) {
            tn_dim stride =
                tn_stride(tn_flatten(x->ir, tn_load_index(largest), value->shape), axis);
            return stride && tn_is(stride, 1);
        }
        x = tn_inline(value, tn_load_index(largest));
    }
    return false;
}

// A block takes neighbouring upright rows, whose terms should lie side by side.
static bool suits_upright_rows(const tn_target *target, tn_expr *reduce, tn_dims domain, int axis) {
    enum { LEAST_ACROSS = 8 };
    tn_dim length = domain.at[axis];
    return reduce->op == TN_REDUCE && reduce->args[0]->args[0] == length &&
           length->high <= target->upright_length &&
           tn_hint(tn_span(reduce->ir, domain, axis + 1, domain.rank)) >= LEAST_ACROSS &&
           !is_contiguous(reduce->args[1], reduce->args[0]);
}

static int search(const tn_target *target, tn_expr *x, tn_dims domain, int *budget) {
    tn_exprs loads = tn_loads(x);
    uint64_t all = TN_AXIS_BIT(domain.rank) - 1;
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        uint64_t missing = all & ~load->axes;
        if (!tn_is_map(load->value) || load->value->pinned || load->value->fixed ||
            load->axes & ~all || missing & (missing - 1) || missing >> (domain.rank - 1) ||
            --*budget < 0)
            continue;
        tn_expr *body = load->value->producer->body;
        int axis = missing ? __builtin_ctzll(missing) : -1;
        if (!(body->holds & TN_HAS_REDUCE))
            axis = search(target, tn_inline(load->value, tn_load_index(load)), domain, budget);
        else if (axis < 0 || !suits_upright_rows(target, body, domain, axis))
            continue;
        if (axis >= 0) return axis;
    }
    return -1;
}

int tn_upright_axis(const tn_target *target, tn_expr *body, tn_dims domain) {
    enum { MOST_MAPS_BEHIND = 24 };
    if (!target->upright_length || domain.rank < 2) return -1;
    return search(target, body, domain, &(int){MOST_MAPS_BEHIND});
}
