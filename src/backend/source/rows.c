#include "backend/source/rows.h"

#include "ir/tensor.h"

enum { SHORT = 16 }; // a reduce of at most this many is left to one thread

// Finds the reduces that are evaluated whatever happens, and depend on the step's own axes alone.
typedef struct search {
    tn_exprs *found;
    uint64_t bound; // the axes of the reduces around this place
} search;

static bool find_reduce(void *state, tn_expr *x) {
    const search *s = state;
    if (!(x->holds & TN_HAS_REDUCE)) return false;
    if (x->op == TN_CHOOSE) tn_visit(x->args[0], find_reduce, state);
    if (x->op != TN_REDUCE) return x->op != TN_CHOOSE;
    for (int i = 0; i < s->found->count; i++)
        if (s->found->items[i] == x) return false;
    bool free = !(x->axes & s->bound);
    tn_visit(x->args[0]->args[0], find_reduce, state);
    tn_visit(x->args[1], find_reduce,
             &(search){s->found, (free ? 0 : s->bound) | TN_AXIS_BIT(x->args[0]->detail)});
    if (free) TN_PUSH(x->ir->arena, *s->found, x);
    return false;
}

static tn_exprs find_reduces(tn_expr *body) {
    tn_exprs found = {0};
    tn_visit(body, find_reduce, &(search){&found, 0});
    return found;
}

// Whether the largest value that x loads along an axis is contiguous along it.
static bool runs_along(tn_expr *x, tn_dim axis) {
    tn_exprs loads = tn_loads(x);
    int64_t largest = 0;
    bool contiguous = false;
    for (int i = 0; axis->op == TN_AXIS && i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        int64_t size = tn_hint(tn_volume(x->ir, load->value->shape));
        if (!(load->axes & TN_AXIS_BIT(axis->detail)) || size <= largest) continue;
        tn_dim stride = tn_stride(load->args[0], axis);
        largest = size;
        contiguous = stride && tn_is(stride, 1);
    }
    return contiguous;
}

// How many axes pick a row; -1 if no reduce is worth sharing out.
static int row_depth(const tn_step *step, int64_t few) {
    tn_ir *ir = step->body->ir;
    tn_exprs reduces = find_reduces(step->body);
    int rank = step->domain.rank, depth = -1;
    for (int i = 0; i < reduces.count; i++) {
        int own = tn_axis_depth(reduces.items[i]);
        if (own < rank && own > depth) depth = own;
    }
    for (int i = 0; depth < 0 && i < reduces.count; i++) {
        tn_expr *x = reduces.items[i];
        if (tn_hint(x->args[0]->args[0]) <= SHORT) continue;
        bool across = runs_along(x->args[1], tn_axes(step->domain).at[rank - 1]) &&
                      tn_hint(step->domain.at[rank - 1]) >= 8;
        if (!across || tn_hint(tn_volume(ir, step->domain)) <= few) depth = rank;
    }
    return depth;
}

tn_rows tn_rows_at(const tn_step *step, int depth) {
    tn_dims domain = step->domain;
    tn_rows rows = {.outer = tn_dims_range(domain, 0, depth),
                    .columns = tn_span(step->body->ir, domain, depth, domain.rank),
                    .body = step->body,
                    .byproduct = step->byproduct};
    if (depth < domain.rank - 1) {
        tn_dims inner =
            tn_unflatten(tn_axis(depth, rows.columns), tn_dims_range(domain, depth, domain.rank));
        tn_dims index = tn_dims_join(tn_axes(rows.outer), inner);
        rows.body = tn_substitute(rows.body, index);
        if (rows.byproduct) rows.byproduct = tn_substitute(rows.byproduct, index);
    }
    return rows;
}

tn_rows tn_shared_rows(const tn_step *step, int depth) {
    tn_rows rows = tn_rows_at(step, depth);
    tn_exprs reduces = find_reduces(rows.body);
    for (int i = 0; i < reduces.count; i++)
        if (tn_axis_depth(reduces.items[i]) <= depth)
            TN_PUSH(rows.body->ir->arena, rows.reduces, reduces.items[i]);
    return rows;
}

tn_rows tn_find_rows(const tn_step *step, int64_t few) {
    int depth = row_depth(step, few);
    return depth < 0 ? tn_rows_at(step, step->domain.rank - 1) : tn_shared_rows(step, depth);
}

tn_exprs tn_column_reduces(const tn_rows *rows) {
    tn_exprs reduces = find_reduces(rows->body);
    bool any_long = false;
    for (int i = 0; i < reduces.count; i++) {
        tn_dim extent = reduces.items[i]->args[0]->args[0];
        if (!tn_is_symbolic(extent)) return (tn_exprs){0};
        any_long |= tn_hint(extent) > SHORT;
    }
    return any_long ? reduces : (tn_exprs){0};
}

void tn_bind_row(tn_printer *p, tn_dims outer, const char *row) {
    if (!outer.rank) return;
    tn_dim counter = tn_axis(59, tn_volume(p->ir, outer));
    tn_bind(p, counter, row);
    tn_dims index = tn_unflatten(counter, outer), at = tn_axes(outer);
    for (int k = 0; k < outer.rank; k++) tn_bind(p, at.at[k], tn_emit(p, index.at[k]));
}
