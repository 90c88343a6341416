// If. A condition on the inputs' sizes is a guard, and only its branch is compiled. Under one on
// data, two small branches of maps become a choice for each element, which spares the host a wait;
// others become an IF node. Where their results cannot have one form, as when ranks differ, the
// condition is a decision.
#include "ops/branch.h"

#include "ir/region.h"

static tn_expr *on_host(tn_expr *condition) {
    return tn_is_symbolic(condition) ? condition : tn_cast(size_from(condition), TN_BOOL);
}

// ---- As a choice ----

// Whether a list is the other with an element at its end. Leaving that out is then just a matter of
// the length.
static bool extends(const tn_value *list, const tn_value *other) {
    const tn_node *node = list->producer;
    return node && node->primitive == TN_SEQUENCE_NODE && node->list_operation == TN_LIST_INSERT &&
           node->inputs.items[0] == other && node->sizes.items[0] == other->length;
}

static bool is_slight(tn_ir *ir, const tn_node *region, int side) {
    enum { FEW_MAPS = 12, FEW_ELEMENTS = 1 << 18 };
    tn_block *block = region->blocks[side];
    tn_find_live(ir, block, true);
    int maps = 0, appends = 0;
    for (int i = 0; i < block->results.count; i++) {
        const tn_value *own = block->results.items[i],
                       *other = region->blocks[!side]->results.items[i];
        if (!own->sequence || own == other || extends(other, own)) continue;
        if (!extends(own, other) || own->producer->block != block) return false;
        appends++;
    }
    for (int i = 0; i < block->nodes.count; i++) {
        const tn_node *node = block->nodes.items[i];
        if (node->primitive == TN_SEQUENCE_NODE && node->list_operation == TN_LIST_INSERT &&
            appends-- > 0)
            continue;
        if (node->primitive != TN_MAP_NODE) return false;
        const tn_value *value = node->outputs.items[0];
        if (value->fixed || tn_is_transparent(value)) continue;
        if (++maps > FEW_MAPS || tn_hint(tn_volume(ir, value->shape)) > FEW_ELEMENTS) return false;
    }
    return appends == 0;
}

// As the smaller and what the larger adds, which is how a loop sees that a value only grows.
static tn_dim either_size(tn_expr *condition, tn_dim yes, tn_dim no) {
    tn_dim more = tn_subtract(yes, no), zero = tn_like(yes, 0);
    if (more->low >= 0) return tn_add(no, tn_select(condition, more, zero));
    if (more->high <= 0) return tn_add(yes, tn_select(condition, zero, tn_times(more, -1)));
    return tn_select(condition, yes, no);
}

static tn_value **as_choice(tn_ir *ir, tn_node *node, tn_expr *condition) {
    const tn_values *yes = &node->blocks[0]->results, *no = &node->blocks[1]->results;
    for (int i = 0; i < yes->count; i++)
        if (!tn_same_dims(tn_part_sizes(yes->items[i]), tn_part_sizes(no->items[i])))
            condition = on_host(condition);
    tn_hoist_branch(ir, node->blocks[0], condition);
    tn_hoist_branch(ir, node->blocks[1], tn_not(condition));
    tn_value **chosen = TN_NEW(ir->arena, tn_value *, yes->count);
    for (int i = 0; i < yes->count; i++) {
        tn_value *a = yes->items[i], *b = no->items[i];
        if (a->sequence) {
            chosen[i] = extends(a, b) ? a : b;
            chosen[i]->length = either_size(condition, a->length, b->length);
            continue;
        }
        tn_dims shape = a->shape;
        for (int k = 0; k < shape.rank; k++)
            shape.at[k] = either_size(condition, a->shape.at[k], b->shape.at[k]);
        tn_dims at = tn_axes(shape);
        chosen[i] = tn_map(a->type, shape, tn_choose(condition, tn_load(a, at), tn_load(b, at)));
    }
    return chosen;
}

// ---- As a node ----

static tn_dim joined_size(tn_ir *ir, tn_node *node, tn_dim yes, tn_dim no) {
    if (yes == no && !tn_varies_in(node, yes)) return yes;
    TN_PUSH(ir->arena, node->blocks[0]->sizes, yes);
    TN_PUSH(ir->arena, node->blocks[1]->sizes, no);
    tn_dim a = tn_upper_bound(yes), b = tn_upper_bound(no);
    return tn_new_symbol(node, ir, yes->low > 0 && no->low > 0, a && b ? tn_max(a, b) : NULL);
}

static tn_value **as_node(tn_ir *ir, tn_node *node, tn_expr *condition, const tn_datum *forms,
                          int count) {
    TN_PUSH(ir->arena, node->sizes, on_host(condition));
    tn_value *const *yes = node->blocks[0]->results.items;
    tn_value *const *no = node->blocks[1]->results.items;
    for (int i = 0; i < count; i++) {
        tn_values like = {0};
        tn_take_apart(ir, &forms[i], &forms[i], &like);
        for (int j = 0; j < like.count; j++, yes++, no++) {
            tn_dims sizes = tn_part_sizes(*yes);
            for (int k = 0; k < sizes.rank; k++)
                sizes.at[k] = joined_size(ir, node, sizes.at[k], tn_part_sizes(*no).at[k]);
            tn_new_part(node, like.items[j], sizes);
        }
    }
    tn_place_node(ir, node);
    tn_value **parts = TN_COPY(ir->arena, tn_value *, node->outputs.items, node->outputs.count);
    for (int i = 0; i < node->outputs.count; i++) {
        tn_value *first = node->blocks[0]->results.items[i];
        if (first == node->blocks[1]->results.items[i]) parts[i] = first;
    }
    return parts;
}

// Completes an IF whose blocks give these data, and gives what follows it; NULL if it cannot.
static tn_datum *join(tn_ir *ir, tn_node *node, tn_expr *condition, tn_datum *const sides[2],
                      int count) {
    tn_datum *forms = TN_COPY(ir->arena, tn_datum, sides[0], count);
    for (int i = 0; i < count; i++)
        if (tn_widen(ir, &forms[i], &sides[1][i], node) == TN_INCOMPATIBLE) return NULL;
    for (int b = 0; b < 2; b++) {
        tn_block *block = ir->block = node->blocks[b];
        for (int i = 0; i < count; i++) tn_take_apart(ir, &forms[i], &sides[b][i], &block->results);
        ir->block = block->parent;
    }
    bool slight = !ir->unoptimized && is_slight(ir, node, 0) && is_slight(ir, node, 1);
    tn_value *const *parts =
        slight ? as_choice(ir, node, condition) : as_node(ir, node, condition, forms, count);
    for (int i = 0; i < count; i++) forms[i] = tn_put_together(ir, &forms[i], &parts);
    return forms;
}

// ---- For each answer to a question ----

typedef struct forking {
    tn_ir *ir;
    int count;
    tn_datum *(*body)(void *);
    void *argument;
} forking;

// Each other way starts from the beginning of the body again, and shares what it can with the
// first.
static tn_datum *follow(const forking *f, tn_way way) {
    tn_ir *ir = f->ir;
    tn_way *outer = ir->assumptions->way;
    way.block = ir->block;
    way.asked = 0;
    ir->assumptions->way = &way;
    tn_datum *results = f->body(f->argument);
    ir->assumptions->way = outer;
    for (int i = way.asked - 1; i >= way.count; i--) {
        tn_way other = way;
        other.count = i + 1;
        other.answers[i] = false;
        ir->block = way.forks[i]->blocks[1];
        tn_datum *sides[] = {results, follow(f, other)};
        results = join(ir, way.forks[i], way.questions[i], sides, f->count);
        if (!results) tn_fail(ir, "a rank depends on the data");
    }
    return results;
}

tn_datum *tn_lower_each_way(tn_ir *ir, int count, tn_datum *(*body)(void *), void *argument) {
    return follow(&(forking){ir, count, body, argument}, (tn_way){0});
}

// ---- If ----

typedef struct branch {
    tn_lowering *op;
    const tn_onnx_graph *graph;
    tn_datum *outputs;
} branch;

static branch find_branch(tn_lowering *op, const char *name) {
    const tn_onnx_graph *graph = required_attribute(op, name, TN_ATTRIBUTE_GRAPH)->graph;
    if (graph->inputs.count || graph->outputs.count != op->output_count)
        fail(op, "If has %d outputs, but its %s takes %d inputs and gives %d", op->output_count,
             name, graph->inputs.count, graph->outputs.count);
    return (branch){op, graph, NULL};
}

static void lower_branch(void *argument) {
    branch *b = argument;
    b->outputs = tn_lower_subgraph(b->op, b->graph, NULL);
}

static tn_datum *lower_both(tn_lowering *op, branch *branches, tn_expr *condition) {
    tn_node *node = tn_new_region(op->ir, TN_IF_NODE);
    for (int b = 0; b < 2; b++)
        if (!tn_try_block(op->ir, node->blocks[b], lower_branch, &branches[b])) return NULL;
    tn_datum *sides[] = {branches[0].outputs, branches[1].outputs};
    return join(op->ir, node, condition, sides, op->output_count);
}

static void lower_if(tn_lowering *op) {
    branch branches[] = {find_branch(op, "then_branch"), find_branch(op, "else_branch")};
    tn_expr *condition = tn_cast(tn_load_scalar(input(op, 0)), TN_BOOL);
    bool from_data = !tn_is_symbolic(condition) || condition->holds & TN_HAS_LATE_SYMBOL;
    op->outputs = from_data ? lower_both(op, branches, condition) : NULL;
    if (op->outputs) return;
    branch *taken = &branches[!tn_ask(on_host(condition), true)];
    lower_branch(taken);
    op->outputs = taken->outputs;
}

const tn_operator tn_branch_operators[] = {
    {"If", lower_if, 0},
    {0},
};
