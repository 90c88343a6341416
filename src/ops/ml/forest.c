// Every sample walks every tree in parallel, from its root to one leaf, so the work is the depth
// that the walk reaches and not the tree's size. The walk is unrolled to the deepest tree's depth.
#include "ops/ml/forest.h"

#include <math.h>

enum { LEVELS_PER_MAP = 16 };

// The most branches on any path. A branch is visited once all its parents have been.
static int deepest_path(tn_lowering *op, const tn_forest *forest) {
    int count = forest->branches.count, known = 0, deepest = 0;
    int *parents = TN_NEW(op->ir->arena, int, 3 * (size_t)count);
    int *depths = parents + count, *order = depths + count;
    for (int i = 0; i < count; i++)
        for (int k = 0; k < TN_OUTCOMES; k++)
            if (forest->branches.items[i].links[k] >= 0)
                parents[forest->branches.items[i].links[k]]++;
    for (int i = 0; i < count; i++)
        if (!parents[i]) order[known++] = i;
    for (int i = 0; i < known; i++) {
        int depth = depths[order[i]] + 1;
        if (depth > deepest) deepest = depth;
        for (int k = 0; k < TN_OUTCOMES; k++) {
            int32_t link = forest->branches.items[order[i]].links[k];
            if (link < 0) continue;
            if (depth > depths[link]) depths[link] = depth;
            if (!--parents[link]) order[known++] = link;
        }
    }
    if (known < count) fail(op, "%s's nodes form a cycle", op->node->type);
    return deepest;
}

typedef struct tables {
    tn_value *features, *thresholds, *links;
} tables;

// A threshold that x's type cannot hold is rounded, and its outcomes change to make up for that.
static tables make_tables(tn_lowering *op, const tn_forest *forest, tn_value *x) {
    int64_t count = forest->branches.count, last_feature = 0;
    int32_t *features = TN_NEW(op->ir->arena, int32_t, count * (1 + TN_OUTCOMES));
    int32_t *links = features + count;
    void *thresholds = tn_allocate(op->ir->arena, tn_type_bytes(x->type, count), 1);
    for (int64_t i = 0; i < count; i++) {
        tn_branch b = forest->branches.items[i];
        if (b.feature < 0 || b.feature >= INT32_MAX)
            fail(op, "%s reads feature %lld", op->node->type, (long long)b.feature);
        if (b.feature > last_feature) last_feature = b.feature;
        features[i] = (int32_t)b.feature;
        tn_write_element(x->type, thresholds, i, (tn_scalar){.real = b.threshold});
        double rounded = tn_read_element(x->type, thresholds, i).real;
        if (rounded != b.threshold)
            b.links[TN_LEVEL] = b.links[rounded < b.threshold ? TN_BELOW : TN_ABOVE];
        for (int k = 0; k < TN_OUTCOMES; k++) links[i * TN_OUTCOMES + k] = b.links[k];
    }
    if (count && !tn_require(tn_less(size(op, last_feature), x->shape.at[1])))
        fail(op, "%s reads feature %lld of %s", op->node->type, (long long)last_feature,
             shape_text(x));
    return (tables){
        new_list(op, TN_INT32, count, features), new_list(op, x->type, count, thresholds),
        tn_new_constant(op->ir, TN_INT32, 2, (int64_t[]){count, TN_OUTCOMES}, links, false)};
}

// Where a walk is after `levels` more branches.
static tn_expr *descend(tn_lowering *op, const tables *t, tn_value *x, tn_expr *link, int levels) {
    if (!levels) return link;
    tn_dim branch = place_below(link, list_length(t->features));
    tn_dim feature = tn_cast(tn_load(t->features, TN_DIMS(branch)), TN_INDEX);
    tn_expr *value = tn_load(x, TN_DIMS(tn_axis(0, x->shape.at[0]), feature));
    tn_expr *threshold = tn_load(t->thresholds, TN_DIMS(branch));
    tn_dim outcome = tn_select(tn_less(threshold, value), size(op, TN_ABOVE), size(op, TN_MISSING));
    outcome = tn_select(tn_equal(value, threshold), size(op, TN_LEVEL), outcome);
    outcome = tn_select(tn_less(value, threshold), size(op, TN_BELOW), outcome);
    return tn_choose(tn_less(link, tn_like(link, 0)), link,
                     descend(op, t, x, tn_load(t->links, TN_DIMS(branch, outcome)), levels - 1));
}

// [samples, trees]: the link to the leaf that each walk ends at.
static tn_value *walk(tn_lowering *op, const tn_forest *forest, tn_value *x) {
    tn_value *links = new_list(op, TN_INT32, forest->roots.count, forest->roots.items);
    links = tn_expand(links, TN_DIMS(x->shape.at[0], links->shape.at[0]));
    tables t = make_tables(op, forest, x);
    for (int left = deepest_path(op, forest); left > 0; left -= LEVELS_PER_MAP) {
        tn_expr *link =
            descend(op, &t, x, element(links), left < LEVELS_PER_MAP ? left : LEVELS_PER_MAP);
        links = tn_pinned_copy(tn_map(TN_INT32, links->shape, link), TN_INT32);
    }
    return links;
}

// A leaf's vote for a target, or the identity of `combine`. Where no leaf has two votes, the table
// holds one for each leaf, beside its target; else it has a column for each target.
static tn_expr *vote_of(tn_lowering *op, const tn_forest *forest, tn_type type, tn_op combine,
                        tn_dim leaf, tn_dim target) {
    int32_t *targets = TN_NEW(op->ir->arena, int32_t, forest->leaf_count); // each plus one
    int64_t width = 1;
    for (int i = 0; i < forest->votes.count; i++) {
        tn_vote vote = forest->votes.items[i];
        if (vote.target < 0 || vote.target >= forest->target_count)
            fail(op, "%s has a vote for target %lld of %lld", op->node->type,
                 (long long)vote.target, (long long)forest->target_count);
        if (targets[vote.leaf] && targets[vote.leaf] != vote.target + 1)
            width = forest->target_count;
        targets[vote.leaf] = (int32_t)vote.target + 1;
    }
    int64_t shape[] = {forest->leaf_count, width};
    void *weights = tn_allocate(op->ir->arena, tn_type_bytes(type, shape[0] * width), 1);
    tn_expr *none = tn_identity(op->ir, combine, type);
    for (int64_t i = 0; i < shape[0] * width; i++)
        tn_write_element(type, weights, i, none->constant);
    for (int i = 0; i < forest->votes.count; i++) {
        tn_vote vote = forest->votes.items[i];
        int64_t at = vote.leaf * width + vote.target % width;
        tn_write_element(type, weights, at,
                         tn_apply_arithmetic(combine, TN_FLOAT64,
                                             tn_read_element(type, weights, at),
                                             (tn_scalar){.real = vote.weight}));
    }
    tn_expr *weight =
        tn_load(tn_new_constant(op->ir, type, 2, shape, weights, false), TN_DIMS(leaf, target));
    if (width == forest->target_count) return weight;
    tn_expr *own = tn_load(new_list(op, TN_INT32, forest->leaf_count, targets), TN_DIMS(leaf));
    return tn_select(tn_equal(own, tn_cast(tn_plus(target, 1), TN_INT32)), weight, none);
}

tn_value *tn_evaluate_forest(tn_lowering *op, const tn_forest *forest, tn_value *x) {
    if (forest->target_count < 1 || forest->target_count >= INT32_MAX || !forest->roots.count ||
        !forest->leaf_count)
        fail(op, "%s needs at least one tree, one leaf and one target", op->node->type);
    tn_op combine = (tn_op[]){TN_ADD, TN_ADD, TN_MIN, TN_MAX}[forest->aggregate];
    tn_dims shape = TN_DIMS(x->shape.at[0], size(op, forest->target_count)), at = tn_axes(shape);
    tn_value *links = walk(op, forest, x);
    tn_dim tree = tn_fresh_axis(links->shape.at[1]);
    tn_expr *link = tn_load(links, TN_DIMS(at.at[0], tree));
    tn_dim leaf = place_below(tn_subtract(tn_like(link, -1), link), forest->leaf_count);
    tn_expr *total =
        tn_reduce(combine, tree, vote_of(op, forest, x->type, combine, leaf, at.at[1]));
    total = element(tn_map(x->type, shape, total));
    if (forest->aggregate == TN_BY_MEAN)
        total = tn_divide(total, tn_like(total, forest->roots.count));
    if (combine != TN_ADD)
        total = tn_select(tn_equal(total, tn_identity(op->ir, combine, x->type)), tn_like(total, 0),
                          total);
    return tn_map(x->type, shape, total);
}
