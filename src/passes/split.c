// A long reduce with few results would leave most of the device idle. It becomes two: many partial
// results, and then their combination.
#include "passes/pass.h"

void tn_split_long_reduce(tn_pass *pass, tn_node *node) {
    enum { THREADS_PER_RESULT = 256, LEAST_PART = 8192, GRAIN = 8 };
    if (node->primitive != TN_MAP_NODE || node->body->op != TN_REDUCE) return;
    tn_ir *ir = pass->ir;
    tn_value *value = node->outputs.items[0];
    tn_dim extent = node->body->args[0]->args[0];
    if (value->pinned || !tn_is_symbolic(extent) || value->shape.rank == TN_MAX_RANK) return;
    int64_t results = tn_hint(tn_volume(ir, value->shape)), parts = 1;
    while (2 * parts * LEAST_PART <= tn_hint(extent) &&
           results < (pass->target->parallelism / THREADS_PER_RESULT + 16) / parts)
        parts *= 2;
    if (parts < 4) return;

    tn_op combine = (tn_op)node->body->detail;
    tn_dim length = tn_times(tn_ceil_quotient(extent, tn_size(ir, parts * GRAIN)), GRAIN);
    // The parts come first, so that results whose terms are neighbours in memory stay neighbours.
    tn_dims shape = tn_dims_insert(value->shape, 0, tn_size(ir, parts)), at = tn_axes(shape);
    tn_expr *whole = tn_substitute(node->body, tn_dims_remove(at, 0));
    if (whole->op != TN_REDUCE) return;
    tn_dim step = tn_fresh_axis(length), position = tn_add(tn_multiply(at.at[0], length), step);
    tn_expr *term = tn_choose(tn_less(position, extent),
                              tn_replace_axis(whole->args[1], whole->args[0], position),
                              tn_identity(ir, combine, node->body->type));
    tn_value *partial = tn_map(node->body->type, shape, tn_reduce(combine, step, term));
    partial->pinned = true;
    tn_dim part = tn_fresh_axis(tn_size(ir, parts));
    tn_expr *total =
        tn_reduce(combine, part, tn_load(partial, tn_dims_insert(tn_axes(value->shape), 0, part)));
    tn_replace_value(pass, value, tn_map(value->type, value->shape, total));
}
