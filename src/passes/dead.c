// Removes the nodes whose values and symbols nothing needs, and hoists the fixed ones.
#include "passes/pass.h"

typedef struct liveness {
    tn_ir *ir;
    bool *values;
    bool *symbols;
} liveness;

static bool mark_leaf(void *state, tn_expr *x) {
    liveness *live = state;
    if (x->op == TN_SYMBOL) live->symbols[x->symbol->id] = true;
    if (x->op == TN_LOAD) live->values[x->value->id] = true;
    return x->holds & (TN_HAS_LATE_SYMBOL | TN_HAS_LOAD) || x->op == TN_AXIS;
}

static void mark_expr(void *live, tn_expr *x) {
    if (x->holds & (TN_HAS_LATE_SYMBOL | TN_HAS_LOAD)) tn_visit(x, mark_leaf, live);
}

static void mark_values(liveness *live, const tn_values *values) {
    for (int i = 0; i < values->count; i++) live->values[values->items[i]->id] = true;
}

static bool is_live(const liveness *live, const tn_node *node) {
    for (int i = 0; i < node->outputs.count; i++)
        if (live->values[node->outputs.items[i]->id]) return true;
    for (int i = 0; i < node->symbols.count; i++)
        if (live->symbols[node->symbols.items[i]->id]) return true;
    return node->primitive == TN_CHECK_NODE || node->primitive == TN_DECIDE_NODE;
}

static void sweep(liveness *live, tn_block *block) {
    mark_values(live, &block->results);
    int first = block->nodes.count;
    for (int i = block->nodes.count - 1; i >= 0; i--) {
        tn_node *node = block->nodes.items[i];
        if (!is_live(live, node)) continue;
        block->nodes.items[--first] = node;
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            sweep(live, node->blocks[b]);
        mark_values(live, &node->inputs);
        tn_visit_node(node, mark_expr, live);
    }
    block->nodes.count -= first;
    for (int i = 0; i < block->nodes.count; i++)
        block->nodes.items[i] = block->nodes.items[first + i];
}

static void take_fixed(tn_ir *ir, tn_block *block, tn_nodes *fixed) {
    int kept = 0;
    for (int i = 0; i < block->nodes.count; i++) {
        tn_node *node = block->nodes.items[i];
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            take_fixed(ir, node->blocks[b], fixed);
        if (node->outputs.count && node->outputs.items[0]->fixed) {
            node->block = ir->main;
            TN_PUSH(ir->arena, *fixed, node);
        } else {
            block->nodes.items[kept++] = node;
        }
    }
    block->nodes.count = kept;
}

void tn_remove_dead_nodes(tn_ir *ir) {
    liveness live = {ir, TN_NEW(ir->arena, bool, ir->values.count),
                     TN_NEW(ir->arena, bool, ir->symbols.count)};
    sweep(&live, ir->main);
    tn_nodes nodes = {0};
    take_fixed(ir, ir->main, &nodes);
    for (int i = 0; i < ir->main->nodes.count; i++)
        TN_PUSH(ir->arena, nodes, ir->main->nodes.items[i]);
    ir->main->nodes = nodes;
}
