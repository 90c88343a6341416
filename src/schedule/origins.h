// The ONNX nodes that a step computes: its own, those fused into it, and those that a pass replaced
// by it, such as attention's softmax or a folded batch normalisation.
#pragma once

#include "schedule/fusion.h"
#include "schedule/plan.h"

typedef struct tn_ancestry tn_ancestry;

tn_ancestry *tn_trace_ancestry(tn_ir *ir, const tn_fate *fates);

// Lists the origins of the step that `node` roots.
void tn_list_origins(tn_ancestry *ancestry, tn_step *step, const tn_node *node);
