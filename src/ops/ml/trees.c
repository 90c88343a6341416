// Reads the three tree operators' attributes into a forest.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ops/ml/forest.h"

// In the order of TreeEnsemble's numbers.
#define BIT(outcome) (1U << TN_##outcome)
static const struct {
    const char *name;
    unsigned true_outcomes;
} modes[] = {
    {"BRANCH_LEQ", BIT(BELOW) | BIT(LEVEL)},
    {"BRANCH_LT", BIT(BELOW)},
    {"BRANCH_GTE", BIT(ABOVE) | BIT(LEVEL)},
    {"BRANCH_GT", BIT(ABOVE)},
    {"BRANCH_EQ", BIT(LEVEL)},
    {"BRANCH_NEQ", BIT(BELOW) | BIT(ABOVE) | BIT(MISSING)},
    {"BRANCH_MEMBER", BIT(LEVEL)},
};
enum { MEMBER = 6 };

static tn_value *numbers(tn_lowering *op, tn_value *list, const char *name, int64_t count) {
    if (list_length(list) != count ||
        (count && !tn_is_float(list->type) && !tn_is_integer(list->type)))
        fail(op, "%s needs %lld numbers in its attribute '%s'", op->node->type, (long long)count,
             name);
    return list;
}

static const double *reals(tn_lowering *op, const char *name, int64_t count) {
    tn_value *list =
        numbers(op, LIST(op, name, tn_format(op->ir->arena, "%s_as_tensor", name)), name, count);
    double *values = TN_NEW(op->ir->arena, double, count);
    for (int64_t i = 0; i < count; i++)
        values[i] = tn_cast_scalar(list->type, tn_read_element(list->type, list->data, i),
                                   TN_FLOAT64, false)
                        .real;
    return values;
}

static const int64_t *integers(tn_lowering *op, const char *name, int count) {
    if (count) required_attribute(op, name, TN_ATTRIBUTE_INTS);
    numbers(op, LIST(op, name), name, count);
    return counted_attribute(op, name, count, 0);
}

static tn_branch new_branch(int64_t feature, double threshold, int mode, bool missing_is_true,
                            int32_t yes, int32_t no) {
    tn_branch branch = {feature, threshold, {0}};
    unsigned taken = modes[mode].true_outcomes | (missing_is_true ? BIT(MISSING) : 0);
    for (int k = 0; k < TN_OUTCOMES; k++) branch.links[k] = taken >> k & 1 ? yes : no;
    return branch;
}

static tn_value *forest_features(tn_lowering *op) {
    return tn_features(op,
                       tn_wide_type(input(op, 0)->type) == TN_FLOAT32 ? TN_FLOAT32 : TN_FLOAT64);
}

// ---- TreeEnsemble ----

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// Turns a test for equality into a search among sorted members, of which there is at least one.
static tn_branch search(tn_lowering *op, tn_forest *forest, tn_branch test, const double *members,
                        int count) {
    int middle = count / 2, counts[] = {middle, count - middle - 1};
    tn_branch branch = test;
    branch.threshold = members[middle];
    for (int side = 0; side < 2; side++) {
        if (!counts[side]) continue;
        TN_PUSH(op->ir->arena, forest->branches,
                search(op, forest, test, members + (side ? middle + 1 : 0), counts[side]));
        branch.links[side ? TN_ABOVE : TN_BELOW] = forest->branches.count - 1;
    }
    return branch;
}

// The sets are in their nodes' order, each ended by a NaN.
static void expand_memberships(tn_lowering *op, tn_forest *forest, const double *node_modes) {
    int total = (int)list_length(LIST(op, "membership_values")), start = 0;
    double *members = (double *)reals(op, "membership_values", total);
    for (int i = 0, count = forest->branches.count; i < count; i++) {
        if (node_modes[i] != MEMBER) continue;
        if (start >= total) fail(op, "TreeEnsemble's membership_values lack a set for node %d", i);
        int end = start;
        while (end < total && !isnan(members[end])) end++;
        qsort(members + start, (size_t)(end - start), sizeof *members, by_value);
        tn_branch branch = forest->branches.items[i];
        branch.threshold = 0;
        if (end == start) branch.links[TN_LEVEL] = branch.links[TN_BELOW];
        if (end > start) branch = search(op, forest, branch, members + start, end - start);
        forest->branches.items[i] = branch;
        start = end + 1;
    }
}

static int32_t checked_link(tn_lowering *op, int64_t number, bool is_leaf, int nodes, int leaves) {
    if (number < 0 || number >= (is_leaf ? leaves : nodes))
        fail(op, "TreeEnsemble refers to %s %lld, which it lacks", is_leaf ? "leaf" : "node",
             (long long)number);
    return (int32_t)(is_leaf ? ~number : number);
}

static int numbered_choice(tn_lowering *op, const char *name, double number, int count) {
    if (!(number >= 0 && number < count)) fail(op, "TreeEnsemble's %s holds %g", name, number);
    return (int)number;
}

static void lower_tree_ensemble(tn_lowering *op) {
    tn_arena *arena = op->ir->arena;
    int count = (int)list_length(REQUIRED_LIST(op, "nodes_featureids"));
    int leaves = (int)list_length(REQUIRED_LIST(op, "leaf_targetids"));
    const int64_t *features = integers(op, "nodes_featureids", count),
                  *yes = integers(op, "nodes_truenodeids", count),
                  *no = integers(op, "nodes_falsenodeids", count),
                  *yes_is_leaf = integers(op, "nodes_trueleafs", count),
                  *no_is_leaf = integers(op, "nodes_falseleafs", count),
                  *missing = counted_attribute(op, "nodes_missing_value_tracks_true", count, 0),
                  *targets = integers(op, "leaf_targetids", leaves);
    const double *splits = reals(op, "nodes_splits", count),
                 *kinds = reals(op, "nodes_modes", count),
                 *weights = reals(op, "leaf_weights", leaves);
    tn_forest forest = {.leaf_count = leaves,
                        .target_count = integer_attribute(op, "n_targets", 1),
                        .aggregate = (tn_aggregate)numbered_choice(
                            op, "aggregate_function",
                            (double)integer_attribute(op, "aggregate_function", TN_BY_SUM), 4)};
    for (int i = 0; i < count; i++)
        TN_PUSH(arena, forest.branches,
                new_branch(features[i], splits[i],
                           numbered_choice(op, "nodes_modes", kinds[i], TN_COUNT(modes)),
                           missing[i], checked_link(op, yes[i], yes_is_leaf[i], count, leaves),
                           checked_link(op, no[i], no_is_leaf[i], count, leaves)));
    expand_memberships(op, &forest, kinds);
    for (int i = 0; i < leaves; i++)
        TN_PUSH(arena, forest.votes, (tn_vote){i, targets[i], weights[i]});
    tn_integers roots = integers_attribute(op, "tree_roots");
    for (int i = 0; i < roots.count; i++)
        TN_PUSH(arena, forest.roots, checked_link(op, roots.at[i], false, count, leaves));

    int transform = numbered_choice(op, "post_transform",
                                    (double)integer_attribute(op, "post_transform", 0), 5);
    tn_value *scores = tn_evaluate_forest(op, &forest, forest_features(op));
    output(
        op, 0,
        tn_convert_value(tn_transform_scores(scores, (tn_transform)transform), input(op, 0)->type));
}

// ---- The older operators, whose nodes are named by a tree and a number ----

static int32_t find_link(tn_lowering *op, const tn_table *links, int64_t tree, int64_t node) {
    const int32_t *link = tn_table_get(links, (int64_t[]){tree, node}, 2 * sizeof(int64_t));
    if (!link)
        fail(op, "%s refers to node %lld of tree %lld, which it lacks", op->node->type,
             (long long)node, (long long)tree);
    return *link;
}

static int named_mode(tn_lowering *op, const char *name) {
    for (int mode = 0; mode < MEMBER; mode++)
        if (!strcmp(name, modes[mode].name)) return mode;
    fail(op, "%s has a node of the unknown mode '%s'", op->node->type, name);
}

// A tree's root is its first node. Returns the table from names to links.
static tn_table read_nodes(tn_lowering *op, tn_forest *forest) {
    tn_arena *arena = op->ir->arena;
    const tn_onnx_attribute *kinds = required_attribute(op, "nodes_modes", TN_ATTRIBUTE_STRINGS);
    int count = kinds->count, branches = 0;
    const int64_t *trees = integers(op, "nodes_treeids", count),
                  *nodes = integers(op, "nodes_nodeids", count),
                  *features = integers(op, "nodes_featureids", count),
                  *yes = integers(op, "nodes_truenodeids", count),
                  *no = integers(op, "nodes_falsenodeids", count),
                  *missing = counted_attribute(op, "nodes_missing_value_tracks_true", count, 0);
    const double *thresholds = reals(op, "nodes_values", count);
    tn_table names = {.arena = arena};
    int32_t *links = TN_NEW(arena, int32_t, count);
    for (int i = 0; i < count; i++) {
        links[i] = strcmp(kinds->strings[i].bytes, "LEAF") ? branches++ : ~forest->leaf_count++;
        tn_table_set(&names, (int64_t[]){trees[i], nodes[i]}, 2 * sizeof(int64_t), &links[i]);
        if (tn_table_get(&names, &trees[i], sizeof *trees)) continue;
        tn_table_set(&names, &trees[i], sizeof *trees, &links[i]);
        TN_PUSH(arena, forest->roots, links[i]);
    }
    for (int i = 0; i < count; i++)
        if (links[i] >= 0)
            TN_PUSH(arena, forest->branches,
                    new_branch(features[i], thresholds[i], named_mode(op, kinds->strings[i].bytes),
                               missing[i], find_link(op, &names, trees[i], yes[i]),
                               find_link(op, &names, trees[i], no[i])));
    return names;
}

// The votes' attributes start with `prefix`.
static tn_forest read_forest(tn_lowering *op, const char *prefix, int64_t target_count) {
    tn_arena *arena = op->ir->arena;
    tn_forest forest = {.target_count = target_count, .aggregate = TN_BY_SUM};
    tn_table names = read_nodes(op, &forest);
    int count = (int)list_length(REQUIRED_LIST(op, tn_format(arena, "%s_ids", prefix)));
    const int64_t *targets = integers(op, tn_format(arena, "%s_ids", prefix), count),
                  *trees = integers(op, tn_format(arena, "%s_treeids", prefix), count),
                  *nodes = integers(op, tn_format(arena, "%s_nodeids", prefix), count);
    const double *weights = reals(op, tn_format(arena, "%s_weights", prefix), count);
    for (int i = 0; i < count; i++) {
        int32_t link = find_link(op, &names, trees[i], nodes[i]);
        if (link < 0) TN_PUSH(arena, forest.votes, (tn_vote){~link, targets[i], weights[i]});
    }
    return forest;
}

static tn_value *base_values(tn_lowering *op) {
    return LIST(op, "base_values", "base_values_as_tensor");
}

static void lower_regressor(tn_lowering *op) {
    tn_forest forest = read_forest(op, "target", integer_attribute(op, "n_targets", 1));
    if (attribute(op, "aggregate_function"))
        forest.aggregate = (tn_aggregate)choice_attribute(
            op, "aggregate_function", (const char *[]){"AVERAGE", "SUM", "MIN", "MAX", NULL});
    tn_value *scores =
        tn_add_list(op, tn_evaluate_forest(op, &forest, forest_features(op)), base_values(op));
    output(op, 0, tn_convert_value(tn_transform_scores(scores, tn_post_transform(op)), TN_FLOAT32));
}

// Where every vote is for the same one of two classes, the sum is the second class's score: a
// probability if no weight is negative and no logistic follows, and else a margin.
static void lower_classifier(tn_lowering *op) {
    tn_forest forest = read_forest(op, "class", list_length(tn_class_labels(op)));
    bool one_sided = forest.target_count == 2, is_margin = tn_post_transform(op) == TN_BY_LOGISTIC;
    for (int i = 0; i < forest.votes.count; i++) {
        one_sided &= forest.votes.items[i].target == forest.votes.items[0].target;
        is_margin |= forest.votes.items[i].weight < 0;
    }
    tn_value *base = base_values(op);
    if (one_sided) {
        forest.target_count = 1;
        for (int i = 0; i < forest.votes.count; i++) forest.votes.items[i].target = 0;
        if (base) base = tn_slice(base, 0, size(op, list_length(base) - 1), size(op, 1));
    }
    tn_value *scores = tn_add_list(op, tn_evaluate_forest(op, &forest, forest_features(op)), base);
    if (one_sided) scores = tn_with_complement(scores, is_margin ? 0 : 1);
    tn_output_classes(op, tn_best_column(scores), scores);
}

const tn_operator tn_trees_operators[] = {
    {"ai.onnx.ml/TreeEnsemble", lower_tree_ensemble, 0},
    {"ai.onnx.ml/TreeEnsembleClassifier", lower_classifier, 0},
    {"ai.onnx.ml/TreeEnsembleRegressor", lower_regressor, 0},
    {0},
};
