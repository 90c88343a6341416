// A pair is a row with one of its choices. There are three ways to work through the pairs:
//
//   - Few are each a batch of their own. Only the chosen weights are read, and the host never
//   waits.
//   - For tensor cores, many are grouped by expert, and each group is padded to the largest. One
//     batched matmul then serves, once the host has read that size.
//   - Elsewhere a loop takes one group at a time, with no padding and one expert's weights in
//   cache.
#include "ops/experts.h"

#include "ir/order.h"
#include "ir/region.h"
#include "ir/target.h"

typedef struct pairs {
    const tn_experts *experts;
    tn_value *x, *choices;
    tn_dim count;
} pairs;

static tn_dim expert_of(const pairs *p, tn_dim pair) {
    return tn_checked(tn_load_flat(p->choices, pair), p->experts->count);
}

static tn_expr *row_element(const pairs *p, tn_dim pair, tn_dim column) {
    return tn_load(p->x, TN_DIMS(tn_unflatten(pair, p->choices->shape).at[0], column));
}

static tn_value *worked(const pairs *p, tn_batches batches, tn_value *x) {
    return p->experts->work(p->experts->state, &batches, x);
}

// The pair for a map of the choices' shape, or of one that starts so.
static tn_dim own_pair(const pairs *p) {
    return tn_flatten(p->x->ir, tn_axes(p->choices->shape), p->choices->shape);
}

// `row` is where own_pair's result lies, among all of y's axes but the last.
static tn_value *results(const pairs *p, tn_value *y, tn_dims row) {
    tn_dims shape = tn_dims_append(p->choices->shape, y->shape.at[row.rank]);
    return tn_map(tn_wide_type(p->x->type), shape,
                  tn_load(y, tn_dims_append(row, tn_axes(shape).at[2])));
}

static tn_value *pair_by_pair(const pairs *p) {
    tn_ir *ir = p->x->ir;
    tn_dims shape = TN_DIMS(p->count, tn_size(ir, 1), p->x->shape.at[1]), at = tn_axes(shape);
    tn_value *x = tn_map(p->x->type, shape, row_element(p, at.at[0], at.at[2]));
    tn_value *y = worked(p, (tn_batches){expert_of(p, at.at[0]), tn_boolean(ir, true), true}, x);
    return results(p, y, TN_DIMS(own_pair(p), tn_size(ir, 0)));
}

// ---- In groups ----

// [experts, pairs]: how many pairs have the expert, up to and with each.
static tn_value *tally(const pairs *p) {
    tn_dims shape = TN_DIMS(p->experts->count, p->count), at = tn_axes(shape);
    tn_value *picks = tn_map(TN_INT32, TN_DIMS(p->count), expert_of(p, tn_axis(0, p->count)));
    tn_expr *matches = tn_equal(tn_position(picks, TN_DIMS(at.at[1])), at.at[0]);
    return tn_scan(tn_map(TN_INT32, shape, tn_cast(matches, TN_INT32)), 1, TN_ADD);
}

static tn_dim group_size(tn_value *tallies, tn_dim expert) {
    return tn_position(tallies, TN_DIMS(expert, tn_plus(tallies->shape.at[1], -1)));
}

static tn_dim place_in_group(const pairs *p, tn_value *tallies, tn_dim pair) {
    return tn_plus(tn_position(tallies, TN_DIMS(expert_of(p, pair), pair)), -1);
}

// The pair at each place of `shape`, from the place of the pair along axis 0. Spare places have 0.
static tn_value *pairs_by_place(const pairs *p, tn_dims shape, tn_dims place) {
    tn_value *none = tn_map(TN_INT32, shape, tn_integer(p->x->ir, TN_INT32, 0));
    return tn_scatter(none, TN_DIMS(p->count), place, tn_cast(tn_axis(0, p->count), TN_INT32),
                      TN_GIVEN, NULL);
}

static tn_dim read_size(tn_dim x, tn_dim bound) {
    return tn_read_count(tn_map(TN_INT64, (tn_dims){0}, x), bound);
}

// Its bound is far above what a group is likely to have, and kernels are chosen for the latter.
static tn_dim read_group_size(const pairs *p, tn_dim x) {
    tn_dim bound = p->experts->distinct ? p->choices->shape.at[0] : p->count;
    tn_dim rows = read_size(x, bound), groups = tn_max(p->experts->count, tn_like(x, 1));
    if (rows->op == TN_SYMBOL)
        rows->symbol->hint =
            tn_hint(tn_min(bound, tn_ceil_quotient(tn_times(p->count, 2), groups)));
    return rows;
}

static tn_value *in_padded_groups(const pairs *p) {
    tn_value *tallies = tally(p);
    tn_dim experts = p->experts->count, any = tn_fresh_axis(experts);
    tn_dim capacity = read_group_size(p, tn_reduce(TN_MAX, any, group_size(tallies, any)));
    tn_dim pair = tn_axis(0, p->count);
    tn_value *sources =
        pairs_by_place(p, TN_DIMS(experts, capacity),
                       TN_DIMS(expert_of(p, pair), place_in_group(p, tallies, pair)));

    tn_dims shape = TN_DIMS(experts, capacity, p->x->shape.at[1]), at = tn_axes(shape);
    tn_dim source = tn_position(sources, TN_DIMS(at.at[0], at.at[1]));
    tn_expr *chosen = tn_less(tn_like(source, 0), group_size(tallies, at.at[0]));
    tn_value *y = worked(p, (tn_batches){at.at[0], chosen, false},
                         tn_map(p->x->type, shape, row_element(p, source, at.at[2])));
    pair = own_pair(p);
    return results(p, y, TN_DIMS(expert_of(p, pair), place_in_group(p, tallies, pair)));
}

// The results of the groups of the `chosen` experts, end to end, as `sources` lists their pairs.
static tn_value *loop_over_groups(const pairs *p, tn_value *chosen, tn_value *tallies,
                                  tn_value *sources) {
    tn_ir *ir = p->x->ir;
    tn_dim zero = tn_size(ir, 0), one = tn_size(ir, 1), trips = chosen->shape.at[0];
    tn_node *loop = tn_new_region(ir, TN_LOOP_NODE);
    tn_dim number = tn_new_symbol(loop, ir, 0, trips), done = tn_new_symbol(loop, ir, 0, trips);
    tn_new_symbol(loop, ir, 0, NULL);
    tn_dim start = tn_new_symbol(loop, ir, 0, p->count);

    tn_block *body = ir->block = loop->blocks[0];
    tn_dim expert = read_size(tn_position(chosen, TN_DIMS(number)), p->experts->count);
    tn_dim rows = read_group_size(p, group_size(tallies, expert));
    tn_dims shape = TN_DIMS(one, rows, p->x->shape.at[1]), at = tn_axes(shape);
    tn_dim source = tn_position(sources, TN_DIMS(tn_add(start, at.at[1])));
    tn_value *y = worked(p, (tn_batches){expert, tn_boolean(ir, true), false},
                         tn_map(p->x->type, shape, row_element(p, source, at.at[2])));
    TN_PUSH(ir->arena, body->results, tn_reshape(y, TN_DIMS(rows, y->shape.at[2])));
    ir->block = body->parent;

    const tn_dim first[] = {trips, zero, one, zero};
    const tn_dim next[] = {number, done, one, tn_add(start, rows)};
    for (int i = 0; i < TN_COUNT(first); i++) {
        TN_PUSH(ir->arena, loop->sizes, first[i]);
        TN_PUSH(ir->arena, body->sizes, next[i]);
    }
    tn_value *all = tn_new_output(ir, loop, y->type, TN_DIMS(start, y->shape.at[2]));
    tn_place_node(ir, loop);
    return all;
}

static tn_value *group_by_group(const pairs *p) {
    tn_value *tallies = tally(p);
    tn_dims experts = TN_DIMS(p->experts->count), all = TN_DIMS(p->count);
    tn_dim rows = group_size(tallies, tn_axes(experts).at[0]), pair = tn_axes(all).at[0];
    tn_value *starts = tn_running_totals(tn_map(TN_INT32, experts, rows));
    tn_value *places = tn_map(
        TN_INT64, all,
        tn_add(tn_position(starts, TN_DIMS(expert_of(p, pair))), place_in_group(p, tallies, pair)));
    tn_value *sources = pairs_by_place(p, all, TN_DIMS(tn_position(places, TN_DIMS(pair))));
    tn_value *chosen = tn_true_positions(tn_map(TN_BOOL, experts, tn_less(tn_like(rows, 0), rows)));
    return results(p, loop_over_groups(p, chosen, tallies, sources),
                   TN_DIMS(tn_position(places, TN_DIMS(own_pair(p)))));
}

// ---- Choosing the way ----

static tn_value *one_way(const pairs *p, bool are_few) {
    if (are_few) return pair_by_pair(p);
    return p->x->ir->target->tiled_types ? in_padded_groups(p) : group_by_group(p);
}

static tn_value *both_ways(const pairs *p, tn_expr *are_few) {
    tn_ir *ir = p->x->ir;
    tn_node *node = tn_new_region(ir, TN_IF_NODE);
    TN_PUSH(ir->arena, node->sizes, are_few);
    for (int b = 0; b < 2; b++) {
        tn_block *block = ir->block = node->blocks[b];
        tn_value *y = one_way(p, b == 0);
        TN_PUSH(ir->arena, block->results, y);
        ir->block = block->parent;
    }
    const tn_value *either = node->blocks[0]->results.items[0];
    tn_value *y = tn_new_output(ir, node, either->type, either->shape);
    tn_place_node(ir, node);
    return y;
}

// A guard leaves the variant for few rows with no wait in it, so that it replays as one graph. But
// it cannot ask about data, and a sealed engine has no second variant.
tn_value *tn_apply_experts(const tn_experts *experts, tn_value *x, tn_value *choices) {
    pairs p = {experts, x, choices, tn_volume(x->ir, choices->shape)};
    tn_expr *are_few = tn_less_equal(p.count, tn_times(experts->count, experts->few));
    if (are_few->holds & TN_HAS_LATE_SYMBOL ||
        (x->ir->assumptions->sealed && !tn_known(are_few, NULL)))
        return both_ways(&p, are_few);
    return one_way(&p, tn_ask(are_few, tn_hint(are_few)));
}

tn_value *tn_expert_matmul(const tn_batches *batches, tn_value *x, tn_value *weights) {
    tn_dim depth = x->shape.at[2], columns = weights->shape.at[1];
    if (!batches->lone) {
        tn_dims shape = TN_DIMS(x->shape.at[0], depth, columns), at = tn_axes(shape);
        tn_expr *weight = tn_load(weights, TN_DIMS(batches->expert, at.at[2], at.at[1]));
        return tn_matmul(x, tn_map(x->type, shape, weight));
    }
    tn_dims shape = tn_dims_set(x->shape, 2, columns), at = tn_axes(shape);
    tn_dim k = tn_fresh_axis(depth);
    tn_expr *term = tn_multiply(tn_load(x, tn_dims_set(at, 2, k)),
                                tn_load(weights, TN_DIMS(batches->expert, at.at[2], k)));
    return tn_map(tn_wide_type(x->type), shape, tn_reduce(TN_ADD, k, term));
}
