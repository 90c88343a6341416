#include "ops/recurrence.h"

#include "ir/tensor.h"

// ---- Seeing through a few maps ----

enum { MOST_DEPTH = 6 };

typedef struct unfolding {
    const tn_node *loop;
    const tn_value *sought; // only maps that lead to this are opened; if NULL, those of one element
    int depth;
} unfolding;

static bool loads(tn_expr *x, const tn_value *value) {
    tn_exprs found = tn_loads(x);
    for (int i = 0; i < found.count; i++)
        if (found.items[i]->value == value) return true;
    return false;
}

static tn_expr *unfold(void *state, tn_expr *x) {
    unfolding inner = *(unfolding *)state;
    if (x->op != TN_LOAD || !tn_is_map(x->value) || !tn_is_made_in(inner.loop, x->value) ||
        x->value->producer->body->holds & TN_HAS_REDUCE || inner.depth++ == MOST_DEPTH ||
        (!inner.sought && !tn_is(tn_volume(x->ir, x->value->shape), 1)))
        return x;
    tn_expr *body = tn_rewrite(x->value->producer->body, TN_HAS_LOAD, unfold, &inner);
    return !inner.sought || loads(body, inner.sought) ? tn_substitute(body, tn_load_index(x)) : x;
}

static tn_expr *unfolded(const tn_node *loop, tn_expr *x, const tn_value *sought) {
    return tn_rewrite(x, TN_HAS_LOAD, unfold, &(unfolding){loop, sought, 0});
}

// ---- Counting ----

// Narrower integers wrap around too soon to be taken for mathematical ones.
static bool can_count(tn_type type) {
    return type == TN_INDEX || type == TN_INT64 || type == TN_INT32;
}

static tn_dim as_polynomial(tn_expr *x) {
    if (x->op == TN_CAST && x->args[0]->type == TN_INDEX) return x->args[0];
    if (x->op == TN_ADD || x->op == TN_SUBTRACT || x->op == TN_MULTIPLY)
        return tn_binary(x->op, as_polynomial(x->args[0]), as_polynomial(x->args[1]));
    return tn_cast(x, TN_INDEX);
}

tn_dim tn_counter_step(const tn_node *loop, tn_value *parameter, tn_value *next) {
    if (parameter->sequence || !can_count(parameter->type) ||
        !tn_is(tn_volume(next->ir, parameter->shape), 1) ||
        !tn_same_dims(parameter->shape, next->shape))
        return NULL;
    tn_dims at = tn_axes(next->shape);
    tn_dim step = tn_subtract(as_polynomial(unfolded(loop, tn_load(next, at), NULL)),
                              as_polynomial(tn_load(parameter, at)));
    return tn_varies_in(loop, step) ? NULL : step;
}

// A bound such as the largest integer, brought just so near to a counter's start that no arithmetic
// on their distance overflows. No loop lives to see the difference.
static tn_dim within_reach(tn_dim bound, tn_dim start) {
    const int64_t reach = (int64_t)1 << 61;
    if (bound->low >= -reach && bound->high <= reach) return bound;
    return tn_clamp(bound, tn_plus(tn_max(start, tn_like(start, INT64_MIN + reach)), -reach),
                    tn_plus(tn_min(start, tn_like(start, INT64_MAX - reach)), reach));
}

static tn_dim trips(const tn_node *loop, tn_dim number, tn_expr *test, tn_dim limit) {
    tn_dim zero = tn_like(number, 0), one = tn_like(number, 1);
    if (!tn_varies_in(loop, test))
        return limit ? tn_choose(test, limit, tn_min(limit, one)) : tn_is(test, 0) ? one : NULL;
    for (int side = 0; test->op == TN_AND && side < 2; side++) {
        tn_dim first = trips(loop, number, test->args[side], limit);
        if (first) return trips(loop, number, test->args[!side], first);
    }
    if ((test->op != TN_LESS && test->op != TN_LESS_EQUAL) || !can_count(test->args[0]->type))
        return NULL;
    tn_dim sides[] = {as_polynomial(test->args[0]), as_polynomial(test->args[1])};
    for (int side = 0; side < 2; side++)
        if (!tn_varies_in(loop, sides[side]))
            sides[side] = within_reach(sides[side], tn_replace(sides[!side], number, zero));
    // The test holds while this is positive.
    tn_dim slack = tn_plus(tn_subtract(sides[1], sides[0]), test->op == TN_LESS_EQUAL);
    tn_dim first = tn_replace(slack, number, zero);
    tn_dim fall = tn_exact_quotient(tn_subtract(first, slack), number);
    if (!fall || fall->low < 1 || tn_varies_in(loop, first) || tn_varies_in(loop, fall))
        return NULL;
    tn_dim count = tn_max(tn_plus(tn_ceil_quotient(first, fall), 1), one);
    return limit ? tn_min(count, limit) : count;
}

tn_dim tn_trip_count(const tn_node *loop, tn_dim number, tn_expr *goes_on, tn_dim limit) {
    return trips(loop, number, unfolded(loop, goes_on, NULL), limit);
}

// ---- Appending ----

static tn_value *appended_element(tn_value *parameter, const tn_value *next) {
    const tn_node *node = next->producer;
    bool appends = node && node->primitive == TN_SEQUENCE_NODE &&
                   node->list_operation == TN_LIST_INSERT && node->inputs.items[0] == parameter &&
                   node->sizes.items[0] == parameter->length;
    return appends ? node->inputs.items[1] : NULL;
}

tn_value *tn_appended_part(const tn_node *loop, tn_value *parameter, tn_value *next, int *axis) {
    if (parameter->sequence) return appended_element(parameter, next);
    *axis = -1;
    for (int k = 0; k < next->shape.rank; k++) {
        if (!tn_varies_in(loop, parameter->shape.at[k])) continue;
        if (*axis >= 0) return NULL;
        *axis = k;
    }
    if (*axis < 0) return NULL;
    tn_dims at = tn_axes(parameter->shape);
    tn_dim old = parameter->shape.at[*axis], length = tn_subtract(next->shape.at[*axis], old), some;
    if (length->low < 0 || unfolded(loop, tn_load(next, at), parameter) != tn_load(parameter, at))
        return NULL;

    tn_dims shape = tn_dims_insert(tn_dims_remove(next->shape, *axis), 0, length);
    at = tn_axes(shape);
    at = tn_dims_insert(tn_dims_remove(at, 0), *axis, tn_add(old, at.at[0]));
    tn_expr *body = tn_load(next, at);
    // Only where the part has any elements does it matter what they are.
    if (tn_length_condition(length, &some) && tn_is_map(next))
        body = tn_replace(tn_inline(next, at), length->args[0],
                          tn_boolean(next->ir, length->args[1] == some));
    return tn_map(next->type, shape, unfolded(loop, body, parameter));
}

// ---- Accumulating ----

// The t for which x is `own` combined with t, or NULL.
static tn_expr *term_of(tn_expr *x, tn_expr *own, tn_op combine) {
    if (x == own) return tn_identity(x->ir, combine, x->type);
    if (x->op == TN_SELECT || x->op == TN_CHOOSE) {
        tn_expr *yes = term_of(x->args[1], own, combine), *no = term_of(x->args[2], own, combine);
        return yes && no ? tn_choose(x->args[0], yes, no) : NULL;
    }
    bool subtracts = x->op == TN_SUBTRACT && combine == TN_ADD;
    for (int side = 0; side < (x->op == combine ? 2 : subtracts); side++) {
        tn_expr *term = term_of(x->args[side], own, combine);
        if (term) return tn_binary(x->op, term, x->args[!side]);
    }
    return NULL;
}

tn_value *tn_accumulated_term(const tn_node *loop, tn_value *parameter, tn_value *next,
                              tn_op *combine) {
    // The last three are not for floats, whose factors alone may overflow where the whole does not.
    static const tn_op combiners[] = {TN_ADD, TN_MIN, TN_MAX, TN_MULTIPLY, TN_AND, TN_OR};
    tn_type type = parameter->type;
    bool exact = type == TN_BOOL || tn_is_integer(type);
    if (parameter->sequence || !tn_same_dims(parameter->shape, next->shape) ||
        type != tn_compute_type(type) || !(exact || tn_is_float(type)))
        return NULL;
    tn_dims at = tn_axes(next->shape);
    tn_expr *body = unfolded(loop, tn_load(next, at), parameter);
    for (int i = 0; i < TN_COUNT(combiners) - (exact ? 0 : 3); i++) {
        tn_expr *term = term_of(body, tn_load(parameter, at), *combine = combiners[i]);
        if (term) return tn_map(type, next->shape, term);
    }
    return NULL;
}
