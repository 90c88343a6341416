// Turns a loop's iterations into one more axis.
//
// A value whose shape is the same in each iteration gains a first dimension. One whose shape varies
// (a ragged one) is never stored: its readers compute it, so it must end in a piece, or in a
// reduce, whose extent then depends on the new axis. A size that the host would read becomes a
// load, a check becomes a condition on all that follows it, and a reduce over a compact's positions
// becomes a masked reduce over everything.
#include "ir/guards.h"
#include "ir/order.h"
#include "ir/region.h"
#include "ir/tensor.h"

// Until an expression is finished, the iteration goes by an axis that is above all others.
enum { ITERATION_AXIS = 48 };

// The most elements that one value may have for all iterations together, unless a result has more.
#define MOST_ELEMENTS ((int64_t)1 << 27)
// Up to so many elements for each iteration, it does not matter that a later run may have more.
enum { MOST_IN_EACH = 2048 };

typedef struct lifter {
    tn_ir *ir;
    const tn_node *loop;
    tn_dim count, iteration;
    tn_table definitions; // from a value that is not stored to its element, in the block's terms
    tn_table stacks;      // from a stored value to all iterations' copies of it
    tn_table sizes;       // from a symbol to its expression
    tn_table compacts;    // from a count's symbol to the COMPACT node
    tn_value *fits;       // for each iteration, whether its checks so far hold; or NULL
    int64_t largest;
    bool failed;
} lifter;

static bool varies_from(const lifter *l, tn_dims shape, int first) {
    for (int k = first; k < shape.rank; k++)
        if (tn_varies_in(l->loop, shape.at[k])) return true;
    return false;
}

static bool is_ragged(const lifter *l, const tn_value *value) {
    return varies_from(l, value->shape, 0);
}

// ---- Expressions ----

static tn_expr *masked_reduce(tn_expr *x, const tn_node *compact) {
    tn_value *mask = compact->inputs.items[0];
    tn_expr *position = tn_load(compact->outputs.items[0], TN_DIMS(x->args[0]));
    tn_dim place = tn_fresh_axis(mask->shape.at[0]);
    tn_dim count = x->args[0]->args[0];
    tn_expr *body = tn_replace(x->args[1], position, tn_cast(place, position->type));
    body = tn_replace(body, tn_equal(count, tn_like(count, 0)), tn_boolean(x->ir, false));
    if (body->axes & TN_AXIS_BIT(x->args[0]->detail)) return x;
    tn_op combine = (tn_op)x->detail;
    return tn_reduce(
        combine, place,
        tn_choose(tn_load(mask, TN_DIMS(place)), body, tn_identity(x->ir, combine, x->type)));
}

static tn_expr *unfolded(lifter *l, tn_expr *x);

static tn_expr *unfold(void *state, tn_expr *x) {
    lifter *l = state;
    if (x->op == TN_LOAD) {
        tn_expr *definition = tn_pointer_get(&l->definitions, x->value);
        return definition ? tn_substitute(definition, tn_load_index(x)) : x;
    }
    tn_dim extent = x->op == TN_REDUCE ? x->args[0]->args[0] : NULL;
    const tn_node *compact =
        extent && extent->op == TN_SYMBOL ? tn_pointer_get(&l->compacts, extent->symbol) : NULL;
    tn_expr *masked = compact ? masked_reduce(x, compact) : x;
    return masked == x ? x : unfolded(l, masked);
}

static tn_expr *unfolded(lifter *l, tn_expr *x) {
    return tn_rewrite(x, TN_HAS_LOAD | TN_HAS_REDUCE, unfold, l);
}

static tn_expr *lift_leaf(void *state, tn_expr *x) {
    lifter *l = state;
    if (x->op == TN_SYMBOL && tn_varies_in(l->loop, x)) {
        tn_dim size = tn_pointer_get(&l->sizes, x->symbol);
        l->failed |= !size;
        return size ? size : x;
    }
    // A kernel checks this once for all iterations, even if there are none.
    if (x->op == TN_CHECKED && !(x->axes & l->iteration->axes))
        return tn_choose(tn_less(tn_like(x, 0), l->count), x, tn_like(x, 0));
    if (x->op != TN_LOAD || !tn_is_made_in(l->loop, x->value)) return x;
    tn_value *stack = tn_pointer_get(&l->stacks, x->value);
    l->failed |= !stack;
    return stack ? tn_load(stack, tn_dims_insert(tn_load_index(x), 0, l->iteration)) : x;
}

// An expression of the block as one of the iteration's axis.
static tn_expr *lifted(lifter *l, tn_expr *body) {
    bool varies = tn_varies_in(l->loop, body);
    body = tn_rewrite(unfolded(l, body), TN_HAS_LOAD | TN_HAS_LATE_SYMBOL | TN_HAS_CHECK, lift_leaf,
                      l);
    if (l->fits && varies)
        body = tn_choose(tn_load(l->fits, TN_DIMS(l->iteration)), body, tn_like(body, 0));
    return body;
}

// The map that has `body`, an expression of the block over the axes of `shape`, for each iteration.
static tn_value *lifted_map(lifter *l, tn_type type, tn_dims shape, tn_expr *body) {
    body = lifted(l, body);
    l->failed |= shape.rank == TN_MAX_RANK;
    if (l->failed) return NULL;
    shape = tn_dims_insert(shape, 0, l->count);
    tn_dims at = tn_axes(shape);
    body = tn_substitute(body, tn_dims_remove(at, 0));
    tn_value *stack = tn_map(type, shape, tn_replace_axis(body, l->iteration, at.at[0]));
    int64_t elements = tn_hint(tn_volume(l->ir, shape));
    if (!tn_is_transparent(stack) && elements > l->largest) l->largest = elements;
    return stack;
}

// NULL if it has failed.
static tn_value *stacked(lifter *l, tn_value *value) {
    tn_value *stack = tn_pointer_get(&l->stacks, value);
    l->failed |= value->sequence || is_ragged(l, value);
    if (stack || l->failed) return stack;
    return lifted_map(l, value->type, value->shape, tn_load(value, tn_axes(value->shape)));
}

// ---- Nodes ----

static void define(lifter *l, tn_value *value, tn_expr *body) {
    if (is_ragged(l, value) || tn_is_transparent(value)) {
        tn_pointer_set(&l->definitions, value, unfolded(l, body));
        return;
    }
    tn_value *stack = lifted_map(l, value->type, value->shape, body);
    if (stack && !*stack->name) stack->name = value->name;
    tn_pointer_set(&l->stacks, value, stack);
}

static void lift_matmul(lifter *l, const tn_node *node) {
    tn_value *a = node->inputs.items[0], *b = node->inputs.items[1], *y = node->outputs.items[0];
    l->failed |= node->inputs.count > 2;
    if (is_ragged(l, a) || is_ragged(l, b)) {
        tn_dims at = tn_axes(y->shape);
        tn_dim k = tn_fresh_axis(a->shape.at[2]);
        tn_expr *term = tn_multiply(tn_cast(tn_load(a, TN_DIMS(at.at[0], at.at[1], k)), y->type),
                                    tn_cast(tn_load(b, TN_DIMS(at.at[0], k, at.at[2])), y->type));
        define(l, y, tn_reduce(TN_ADD, k, term));
        return;
    }
    l->failed |= a->type != y->type || b->type != y->type;
    a = stacked(l, a);
    b = stacked(l, b);
    if (!l->failed) tn_pointer_set(&l->stacks, y, tn_matmul(a, b));
}

static void lift_order(lifter *l, const tn_node *node) {
    tn_value *x = stacked(l, node->inputs.items[0]), *y = node->outputs.items[0];
    l->failed |= is_ragged(l, y);
    if (l->failed) return;
    tn_pointer_set(&l->stacks, y,
                   node->primitive == TN_SCAN_NODE
                       ? tn_scan(x, 2, node->combine)
                       : tn_sort_order(x, 2, y->shape.at[1], node->descending));
}

static void lift_compact(lifter *l, const tn_node *node) {
    tn_value *mask = node->inputs.items[0], *count = node->outputs.items[1];
    tn_dim place = tn_fresh_axis(mask->shape.at[0]);
    define(l, count, tn_reduce(TN_ADD, place, tn_cast(tn_load(mask, TN_DIMS(place)), TN_INT64)));
}

static void lift_read(lifter *l, const tn_node *node) {
    tn_value *source = node->inputs.items[0], *stack = stacked(l, source);
    for (int i = 0; stack && i < node->symbols.count; i++) {
        tn_dims index = tn_unflatten(tn_size(l->ir, i), source->shape);
        tn_expr *size = tn_load(stack, tn_dims_insert(index, 0, l->iteration));
        tn_pointer_set(&l->sizes, node->symbols.items[i], tn_cast(size, TN_INDEX));
    }
    const tn_node *producer = source->producer;
    if (producer && producer->primitive == TN_COMPACT_NODE && source == producer->outputs.items[1])
        tn_pointer_set(&l->compacts, node->symbols.items[0], producer);
}

static void lift_check(lifter *l, const tn_node *node) {
    tn_expr *yes = tn_boolean(l->ir, true);
    tn_expr *holds = tn_replace(node->sizes.items[0], tn_less(tn_size(l->ir, 0), l->count), yes);
    if (holds != yes) l->fits = lifted_map(l, TN_BOOL, (tn_dims){0}, tn_checked_condition(holds));
}

static void lift_node(lifter *l, const tn_node *node) {
    switch (node->primitive) {
    case TN_MAP_NODE: define(l, node->outputs.items[0], node->body); break;
    case TN_MATMUL_NODE: lift_matmul(l, node); break;
    case TN_SCAN_NODE:
    case TN_SORT_NODE: lift_order(l, node); break;
    case TN_COMPACT_NODE: lift_compact(l, node); break;
    case TN_READ_NODE: lift_read(l, node); break;
    case TN_CHECK_NODE: lift_check(l, node); break;
    default: l->failed = true;
    }
}

// ---- Pieces ----

tn_value *tn_running_totals(tn_value *lengths) {
    tn_value *ends = tn_scan(tn_convert_value(lengths, TN_INT64), 0, TN_ADD);
    tn_dims shape = TN_DIMS(tn_plus(lengths->shape.at[0], 1));
    tn_dims before = TN_DIMS(tn_plus(tn_axes(shape).at[0], -1));
    return tn_map(TN_INT64, shape, tn_load_padded(ends, before, tn_integer(ends->ir, TN_INT64, 0)));
}

tn_expr *tn_length_condition(tn_dim length, tn_dim *otherwise) {
    if (length->op != TN_SELECT || !(tn_is(length->args[1], 0) || tn_is(length->args[2], 0)))
        return NULL;
    bool negated = tn_is(length->args[1], 0);
    *otherwise = length->args[1 + negated];
    return negated ? tn_not(length->args[0]) : length->args[0];
}

// Pieces of one length, which only the iterations that are `kept` give.
static tn_value *join_even(lifter *l, tn_value *piece, tn_dim length, tn_expr *kept) {
    tn_dims shape = tn_dims_set(piece->shape, 0, length);
    tn_expr *body =
        tn_choose(kept, tn_load(piece, tn_axes(shape)), tn_number(l->ir, piece->type, 0));
    tn_value *stack = lifted_map(l, piece->type, shape, body);
    tn_value *mask = lifted_map(l, TN_BOOL, (tn_dims){0}, kept);
    if (l->failed) return NULL;
    shape = stack->shape;
    tn_dims at = tn_axes(shape);
    if (!tn_is(kept, 1) && !tn_is(l->count, 0)) {
        tn_value *positions = tn_true_positions(mask);
        shape.at[0] = positions->shape.at[0];
        at.at[0] = tn_position(positions, tn_axes(positions->shape));
    }
    tn_dims joined = tn_dims_set(piece->shape, 0, tn_span(l->ir, shape, 0, 2));
    return tn_reshape(tn_map(stack->type, shape, tn_load(stack, at)), joined);
}

// For each row of the joined pieces, its iteration: each marks its first row, and a scan spreads
// it.
static tn_value *find_owners(const lifter *l, tn_value *places) {
    tn_dim total = tn_position(places, TN_DIMS(l->count)), zero = tn_size(l->ir, 0);
    if (!tn_is_symbolic(total))
        total =
            tn_read_count(tn_map(TN_INT64, (tn_dims){0}, tn_load(places, TN_DIMS(l->count))), NULL);
    tn_value *owners = tn_map(TN_INT64, TN_DIMS(total), zero);
    if (tn_is(total, 0)) return owners;
    tn_dim iteration = tn_axis(0, l->count), first = tn_position(places, TN_DIMS(iteration));
    tn_expr *has_rows = tn_less(first, tn_position(places, TN_DIMS(tn_plus(iteration, 1))));
    owners = tn_scatter(owners, TN_DIMS(l->count), TN_DIMS(first), tn_cast(iteration, TN_INT64),
                        TN_MAX, has_rows);
    return tn_scan(owners, 0, TN_MAX);
}

static tn_value *join_ragged(lifter *l, tn_value *piece, tn_value *places) {
    tn_expr *body = lifted(l, tn_load(piece, tn_axes(piece->shape)));
    if (l->failed) return NULL;
    tn_value *owners = find_owners(l, places);
    tn_dims shape = tn_dims_set(piece->shape, 0, owners->shape.at[0]), at = tn_axes(shape);
    tn_dim owner = tn_position(owners, TN_DIMS(at.at[0]));
    at.at[0] = tn_subtract(at.at[0], tn_position(places, TN_DIMS(owner)));
    return tn_map(piece->type, shape,
                  tn_replace_axis(tn_substitute(body, at), l->iteration, owner));
}

static tn_gathered join(lifter *l, tn_value *piece) {
    tn_dim length = piece->shape.at[0], some;
    tn_value *lengths = lifted_map(l, TN_INT64, (tn_dims){0}, tn_cast(length, TN_INT64));
    l->failed |= varies_from(l, piece->shape, 1);
    if (l->failed) return (tn_gathered){0};
    tn_value *places = tn_running_totals(lengths);
    tn_expr *kept = tn_length_condition(length, &some);
    if (!tn_varies_in(l->loop, length))
        return (tn_gathered){join_even(l, piece, length, tn_boolean(l->ir, true)), places};
    bool even = kept && !tn_varies_in(l->loop, some);
    return (tn_gathered){even ? join_even(l, piece, some, kept) : join_ragged(l, piece, places),
                         places};
}

// Whether the largest value can be stored for all iterations, in every run of this variant.
static bool has_room(const lifter *l) {
    if (l->largest > MOST_ELEMENTS) return false;
    int64_t count = tn_hint(l->count), each = count > 0 ? l->largest / count : 0;
    if (each <= MOST_IN_EACH || l->ir->block != l->ir->main) return true;
    tn_dim bound = tn_upper_bound(l->count);
    int64_t most = MOST_ELEMENTS / each;
    return bound && tn_hint(bound) <= most &&
           tn_ask(tn_less(bound, tn_like(bound, most + 1)), true);
}

tn_gathered *tn_run_in_parallel(tn_ir *ir, const tn_node *loop, tn_dim count) {
    const tn_block *block = loop->blocks[0];
    const tn_origin *origin = ir->origin;
    lifter l = {.ir = ir, .loop = loop, .count = count};
    l.definitions.arena = l.stacks.arena = l.sizes.arena = l.compacts.arena = ir->arena;
    l.iteration = tn_axis(ITERATION_AXIS, count);
    tn_pointer_set(&l.sizes, loop->symbols.items[TN_LOOP_NUMBER], l.iteration);
    for (int i = 0; i < block->nodes.count && !l.failed; i++) {
        ir->origin = block->nodes.items[i]->origin;
        lift_node(&l, block->nodes.items[i]);
    }
    ir->origin = origin;
    tn_gathered *results = TN_NEW(ir->arena, tn_gathered, block->results.count);
    int64_t given = 0;
    for (int i = 0; i < block->results.count && !l.failed; i++) {
        tn_value *result = block->results.items[i];
        bool is_piece = i >= block->parameters.count;
        results[i] = is_piece ? join(&l, result) : (tn_gathered){stacked(&l, result), NULL};
        int64_t elements = tn_hint(tn_multiply(count, tn_volume(ir, result->shape)));
        if (is_piece && elements > given) given = elements;
    }
    return l.failed || (l.largest > given && !has_room(&l)) ? NULL : results;
}
