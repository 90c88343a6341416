// A matmul of one-hot rows, which is how JAX and TensorFlow often write an embedding, is a gather.
#include "passes/pass.h"

enum { DEPTH_AXIS = 2, MOST_MAPS = 4 };

static tn_expr *look_along_depth(void *budget, tn_expr *x) {
    if (x->op != TN_LOAD || !(x->axes & TN_AXIS_BIT(DEPTH_AXIS)) || !tn_is_map(x->value) ||
        x->value->pinned || x->value->producer->body->holds & (TN_HAS_REDUCE | TN_HAS_CHECK) ||
        --*(int *)budget < 0)
        return x;
    return tn_rewrite(tn_inline(x->value, tn_load_index(x)), TN_HAS_LOAD, look_along_depth, budget);
}

// The condition, if x is 1 where that holds and 0 elsewhere; else NULL.
static tn_expr *condition_of(tn_expr *x) {
    if (x->type == TN_BOOL) return x;
    if (x->op == TN_SELECT) return tn_is(x->args[1], 1) && tn_is(x->args[2], 0) ? x->args[0] : NULL;
    return x->op == TN_CAST ? condition_of(x->args[0]) : NULL;
}

static bool counts_up(const tn_value *table) {
    for (int64_t i = 0; i < tn_volume(table->ir, table->shape)->low; i++)
        if (tn_read_element(table->type, table->data, i).integer != i) return false;
    return true;
}

// What x is at depth 0, if it goes up by one with the depth; else NULL.
static tn_dim start_of_count(tn_expr *x, tn_dim depth) {
    if (x->op == TN_LOAD) {
        const tn_value *table = x->value;
        bool counts = table->constant && tn_volume(x->ir, table->shape) == depth->args[0] &&
                      tn_flatten(x->ir, tn_load_index(x), table->shape) == depth &&
                      counts_up(table);
        return counts ? tn_size(x->ir, 0) : NULL;
    }
    if (x->op != TN_CAST || x->args[0]->type != TN_INDEX ||
        x->args[0]->low < tn_integer_min(x->type) || x->args[0]->high > tn_integer_max(x->type))
        return NULL;
    tn_dim start = tn_subtract(x->args[0], depth);
    return tn_is_symbolic(start) ? start : NULL;
}

// An equality that holds at the depth `id` less `start`.
typedef struct match {
    tn_expr *id;
    tn_dim start;
} match;

static match match_of(tn_expr *x, tn_dim depth) {
    for (int side = 0; x->op == TN_EQUAL && tn_is_integer(x->args[0]->type) && side < 2; side++) {
        tn_dim start = start_of_count(x->args[side], depth);
        if (start && !(x->args[1 - side]->axes & depth->axes))
            return (match){x->args[1 - side], start};
    }
    return (match){0};
}

static tn_expr *row_or(tn_value *b, tn_dims at, match m, tn_expr *otherwise) {
    tn_expr *id = tn_cast(m.id, TN_INT64), *first = tn_cast(m.start, TN_INT64);
    tn_expr *last = tn_cast(tn_plus(tn_add(m.start, b->shape.at[1]), -1), TN_INT64);
    tn_dim row = tn_subtract(tn_cast(tn_clamp(id, first, last), TN_INDEX), m.start);
    return tn_choose(tn_and(tn_less_equal(first, id), tn_less_equal(id, last)),
                     tn_load(b, tn_dims_set(at, 1, row)), otherwise);
}

void tn_gather_hot_rows(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE || node->inputs.count != 2) return;
    tn_value *a = node->inputs.items[0], *b = node->inputs.items[1], *y = node->outputs.items[0];
    tn_dim depth = tn_axes(a->shape).at[DEPTH_AXIS];
    if (a->fixed || b->type != y->type || a->shape.at[DEPTH_AXIS]->low < 2) return;
    tn_expr *hot = condition_of(tn_rewrite(tn_load(a, tn_axes(a->shape)), TN_HAS_LOAD,
                                           look_along_depth, &(int){MOST_MAPS}));
    if (!hot || hot->holds & TN_HAS_CHECK) return;
    // OneHot also takes an id that counts from the end.
    bool wraps = hot->op == TN_OR;
    match own = match_of(wraps ? hot->args[0] : hot, depth);
    match other = wraps ? match_of(hot->args[1], depth) : own;
    if (!own.id || other.id != own.id) return;
    tn_dim apart = tn_subtract(own.start, other.start), extent = depth->args[0];
    if (wraps && apart != extent && apart != tn_times(extent, -1)) return;
    tn_dims at = tn_axes(y->shape);
    tn_expr *rest = tn_number(pass->ir, y->type, 0);
    if (wraps) rest = row_or(b, at, other, rest);
    tn_replace_value(pass, y, tn_map(y->type, y->shape, row_or(b, at, own, rest)));
}
