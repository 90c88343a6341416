// Checks what every pass must keep true, so that a fault in one shows as an error and not as a
// wrong result.
#include "ir/graph.h"

static void expect(bool condition, const tn_node *node, const char *what) {
    if (condition) return;
    tn_error(TN_INTERNAL, "internal error: %s", what);
    if (node) tn_note_origin(node->origin);
    tn_reraise(TN_INTERNAL);
}

static void expect_made(const tn_values *values, const bool *made, const tn_node *reader) {
    for (int i = 0; i < values->count; i++)
        expect(values->items[i]->constant || made[values->items[i]->id], reader,
               "a value is read before it is made");
}

static void mark(const tn_values *values, bool *made, bool state) {
    for (int i = 0; i < values->count; i++) made[values->items[i]->id] = state;
}

static void verify_node(const tn_node *node) {
    for (int i = 0; i < node->outputs.count; i++)
        expect(node->outputs.items[i]->producer == node, node, "a value has the wrong producer");
    for (int i = 0; i < node->sizes.count; i++)
        expect(tn_is_symbolic(node->sizes.items[i]), node, "a size is not symbolic");
    if (node->primitive != TN_MAP_NODE && node->primitive != TN_SCATTER_NODE) return;
    const tn_value *output = node->outputs.items[0];
    int rank = node->primitive == TN_MAP_NODE ? output->shape.rank : node->domain.rank;
    expect(node->body->type == tn_compute_type(output->type), node, "a body has the wrong type");
    expect(!(node->body->axes >> rank), node, "a body uses an axis that nothing binds");
}

static void verify_block(tn_ir *ir, const tn_block *block, bool *made) {
    mark(&block->parameters, made, true);
    for (int i = 0; i < block->nodes.count; i++) {
        const tn_node *node = block->nodes.items[i];
        expect(node->block == block, node, "a node is in the wrong block");
        verify_node(node);
        tn_values reads = tn_node_reads(ir, node);
        expect_made(&reads, made, node);
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            verify_block(ir, node->blocks[b], made);
        mark(&node->outputs, made, true);
    }
    expect_made(&block->results, made, NULL);
    mark(&block->parameters, made, false);
    for (int i = 0; i < block->nodes.count; i++) mark(&block->nodes.items[i]->outputs, made, false);
}

void tn_verify(tn_ir *ir) {
    verify_block(ir, ir->main, TN_NEW(ir->arena, bool, ir->values.count));
}
