// Removes the nodes whose values and symbols nothing needs, and hoists the fixed ones.
#include "ir/region.h"
#include "passes/pass.h"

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
    tn_find_live(ir, ir->main, true);
    tn_nodes nodes = {0};
    take_fixed(ir, ir->main, &nodes);
    for (int i = 0; i < ir->main->nodes.count; i++)
        TN_PUSH(ir->arena, nodes, ir->main->nodes.items[i]);
    ir->main->nodes = nodes;
}
