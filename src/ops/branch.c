// If. A condition on the inputs' sizes is a guard, and only its branch is compiled. Under one on
// data, two small branches of maps become a choice for each element, which spares the host a wait;
// others become an IF node. Where their results cannot have one form, as when ranks differ, the
// condition is a decision.
#include "ir/region.h"
#include "ops/datum.h"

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

static tn_expr *condition_on_host(tn_lowering *op) {
    return tn_cast(tn_sizes_of(input(op, 0), NULL)[0], TN_BOOL);
}

// ---- As a choice ----

static bool is_slight(tn_ir *ir, tn_block *block) {
    enum { FEW_MAPS = 12, FEW_ELEMENTS = 1 << 18 };
    tn_find_live(ir, block, true);
    int maps = 0;
    for (int i = 0; i < block->nodes.count; i++) {
        const tn_node *node = block->nodes.items[i];
        if (node->primitive != TN_MAP_NODE) return false;
        const tn_value *value = node->outputs.items[0];
        if (value->fixed || tn_is_transparent(value)) continue;
        if (++maps > FEW_MAPS || tn_hint(tn_volume(ir, value->shape)) > FEW_ELEMENTS) return false;
    }
    for (int i = 0; i < block->results.count; i++)
        if (block->results.items[i]->sequence) return false;
    return true;
}

// As the smaller and what the larger adds, which is how a loop sees that a value only grows.
static tn_dim either_size(tn_expr *condition, tn_dim yes, tn_dim no) {
    tn_dim more = tn_subtract(yes, no), zero = tn_like(yes, 0);
    if (more->low >= 0) return tn_add(no, tn_select(condition, more, zero));
    if (more->high <= 0) return tn_add(yes, tn_select(condition, zero, tn_times(more, -1)));
    return tn_select(condition, yes, no);
}

static tn_value **as_choice(tn_lowering *op, tn_node *node, tn_expr *condition) {
    const tn_values *yes = &node->blocks[0]->results, *no = &node->blocks[1]->results;
    for (int i = 0; i < yes->count; i++)
        if (!tn_same_dims(yes->items[i]->shape, no->items[i]->shape))
            condition = condition_on_host(op);
    tn_hoist_branch(op->ir, node->blocks[0], condition);
    tn_hoist_branch(op->ir, node->blocks[1], tn_not(condition));
    tn_value **chosen = TN_NEW(op->ir->arena, tn_value *, yes->count);
    for (int i = 0; i < yes->count; i++) {
        tn_value *a = yes->items[i], *b = no->items[i];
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

static tn_value **as_node(tn_lowering *op, tn_node *node, const tn_datum *forms) {
    tn_ir *ir = op->ir;
    TN_PUSH(ir->arena, node->sizes, condition_on_host(op));
    tn_value *const *yes = node->blocks[0]->results.items, *const *no =
                                                               node->blocks[1]->results.items;
    for (int i = 0; i < op->output_count; i++) {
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
    return node->outputs.items;
}

static bool lower_both(tn_lowering *op, branch *branches, tn_expr *condition) {
    tn_ir *ir = op->ir;
    tn_node *node = tn_new_region(ir, TN_IF_NODE);
    for (int b = 0; b < 2; b++)
        if (!tn_try_block(ir, node->blocks[b], lower_branch, &branches[b])) return false;
    tn_datum *forms = TN_COPY(ir->arena, tn_datum, branches[0].outputs, op->output_count);
    for (int i = 0; i < op->output_count; i++)
        if (tn_widen(ir, &forms[i], &branches[1].outputs[i], node) == TN_INCOMPATIBLE) return false;
    for (int b = 0; b < 2; b++) {
        ir->block = node->blocks[b];
        for (int i = 0; i < op->output_count; i++)
            tn_take_apart(ir, &forms[i], &branches[b].outputs[i], &ir->block->results);
        ir->block = ir->block->parent;
    }
    bool slight =
        !ir->unoptimized && is_slight(ir, node->blocks[0]) && is_slight(ir, node->blocks[1]);
    tn_value *const *parts = slight ? as_choice(op, node, condition) : as_node(op, node, forms);
    for (int i = 0; i < op->output_count; i++)
        op->outputs[i] = tn_put_together(ir, &forms[i], &parts);
    return true;
}

static void lower_if(tn_lowering *op) {
    branch branches[] = {find_branch(op, "then_branch"), find_branch(op, "else_branch")};
    tn_expr *condition = tn_cast(tn_load_scalar(input(op, 0)), TN_BOOL);
    bool from_data = !tn_is_symbolic(condition) || condition->holds & TN_HAS_LATE_SYMBOL;
    if (from_data && lower_both(op, branches, condition)) return;
    branch *taken = &branches[!tn_ask(condition_on_host(op), true)];
    lower_branch(taken);
    op->outputs = taken->outputs;
}

const tn_operator tn_branch_operators[] = {
    {"If", lower_if, 0},
    {0},
};
