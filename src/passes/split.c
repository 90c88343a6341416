// A long reduce with few results would leave most of the device idle. It becomes two: many partial
// results, and then their combination. Two reduces of the same elements, such as a minimum and a
// maximum, share the first.
#include "passes/pass.h"

static const tn_node *find_twin(const tn_pass *pass, const tn_node *node) {
    const tn_value *value = node->outputs.items[0];
    tn_exprs loads = tn_loads(node->body);
    tn_nodes readers = loads.count ? tn_readers(pass, loads.items[0]->value) : (tn_nodes){0};
    for (int i = 0; i < readers.count && value->shape.rank + 2 <= TN_MAX_RANK; i++) {
        const tn_node *other = readers.items[i];
        if (!other || other == node || other->primitive != TN_MAP_NODE ||
            other->block != node->block || other->body->op != TN_REDUCE ||
            other->body->args[0] != node->body->args[0] ||
            other->body->args[1] != node->body->args[1])
            continue;
        const tn_value *result = other->outputs.items[0];
        if (!result->pinned && tn_same_dims(result->shape, value->shape) &&
            !tn_pointer_get(&pass->replacements, result))
            return other;
    }
    return NULL;
}

// The reduce over one part, for a map of the parts and then the value's axes. NULL if it folds.
static tn_expr *over_a_part(const tn_node *node, tn_dims shape) {
    enum { GRAIN = 8 };
    tn_dim extent = node->body->args[0]->args[0];
    tn_dim length = tn_times(tn_ceil_quotient(extent, tn_times(shape.at[0], GRAIN)), GRAIN);
    tn_dims at = tn_axes(shape);
    tn_expr *whole = tn_substitute(node->body, tn_dims_remove(at, 0));
    if (whole->op != TN_REDUCE) return NULL;
    tn_op combine = (tn_op)node->body->detail;
    tn_dim step = tn_fresh_axis(length), position = tn_add(tn_multiply(at.at[0], length), step);
    tn_expr *term = tn_choose(tn_less(position, extent),
                              tn_replace_axis(whole->args[1], whole->args[0], position),
                              tn_identity(extent->ir, combine, node->body->type));
    return tn_reduce(combine, step, term);
}

// `place` is what follows the value's own index in the partial results.
static void combine_parts(tn_pass *pass, const tn_node *node, tn_value *partial, tn_dims place) {
    tn_value *value = node->outputs.items[0];
    tn_dim part = tn_fresh_axis(partial->shape.at[0]);
    tn_dims index = tn_dims_join(tn_dims_insert(tn_axes(value->shape), 0, part), place);
    tn_expr *total = tn_reduce((tn_op)node->body->detail, part, tn_load(partial, index));
    tn_replace_value(pass, value, tn_map(value->type, value->shape, total));
}

// Whether neighbouring results have neighbouring terms, as in a pool of channels-last data.
static bool runs_down_columns(const tn_node *node) {
    tn_exprs loads = tn_loads(node->body);
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        if (load->op != TN_LOAD || !(load->axes & node->body->args[0]->axes)) continue;
        tn_dim offset = tn_flatten(load->ir, tn_load_index(load), load->value->shape);
        tn_dims at = tn_axes(node->outputs.items[0]->shape);
        for (int k = 0; k < at.rank; k++) {
            tn_dim stride = at.at[k]->axes ? tn_stride(offset, at.at[k]) : NULL;
            if (stride && tn_is(stride, 1)) return true;
        }
        break;
    }
    return false;
}

// Columns share their threads, so more of them still count as few, and shorter parts pay.
static int64_t count_parts(const tn_pass *pass, const tn_node *node, int64_t results) {
    bool columns = runs_down_columns(node);
    int64_t threads_per_result = columns ? 64 : 256, least_part = columns ? 512 : 8192, parts = 1;
    while (2 * parts * least_part <= tn_hint(node->body->args[0]->args[0]) &&
           results < (pass->target->parallelism / threads_per_result + 16) / parts)
        parts *= 2;
    return parts;
}

void tn_split_long_reduce(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MAP_NODE || node->body->op != TN_REDUCE) return;
    tn_ir *ir = pass->ir;
    tn_value *value = node->outputs.items[0];
    tn_dim extent = node->body->args[0]->args[0];
    if (value->pinned || !tn_is_symbolic(extent) || value->shape.rank == TN_MAX_RANK ||
        tn_pointer_get(&pass->replacements, value))
        return;
    int64_t results = tn_hint(tn_volume(ir, value->shape));
    int64_t parts = count_parts(pass, node, results);
    if (parts < 4) return;

    // The parts come first, so that results whose terms are neighbours in memory stay neighbours.
    tn_dims shape = tn_dims_insert(value->shape, 0, tn_size(ir, parts));
    tn_expr *body = over_a_part(node, shape);
    if (!body) return;
    // With more results, the pair's axis would come between neighbours.
    const tn_node *twin = results == 1 ? find_twin(pass, node) : NULL;
    tn_expr *second = twin ? over_a_part(twin, shape) : NULL;
    if (second) {
        shape = tn_dims_append(shape, tn_size(ir, 2));
        body = tn_select(tn_equal(tn_axes(shape).at[shape.rank - 1], tn_size(ir, 0)), body, second);
    }
    tn_value *partial = tn_map(node->body->type, shape, body);
    partial->pinned = true;
    combine_parts(pass, node, partial, second ? TN_DIMS(tn_size(ir, 0)) : (tn_dims){0});
    if (second) combine_parts(pass, twin, partial, TN_DIMS(tn_size(ir, 1)));
}
