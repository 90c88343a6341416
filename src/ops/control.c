// Control flow.
#include "ops/lowering.h"

static void lower_if(tn_lowering *op) {
    tn_load_scalar(input(op, 0));
    bool taken = tn_ask(tn_cast(tn_sizes_of(input(op, 0), NULL)[0], TN_BOOL), true);
    const tn_onnx_graph *branch =
        required_attribute(op, taken ? "then_branch" : "else_branch", TN_ATTRIBUTE_GRAPH)->graph;
    if (branch->inputs.count || branch->outputs.count != op->output_count)
        fail(op, "If has %d outputs, but a branch takes %d inputs and gives %d", op->output_count,
             branch->inputs.count, branch->outputs.count);
    op->outputs = tn_lower_subgraph(op, branch, NULL);
}

const tn_operator tn_control_operators[] = {
    {"If", lower_if, 0},
    {0},
};
