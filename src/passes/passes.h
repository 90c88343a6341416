// From the IR as it was lowered to the IR that a target runs.
#pragma once

#include "ir/graph.h"
#include "ir/target.h"

// Afterwards the main block's results are pinned values of their own, its fixed nodes come first,
// and every primitive has operands of a type and layout that the target takes. If the build is
// unoptimized, only that is done.
void tn_run_passes(tn_ir *ir, const tn_target *target, const tn_build_options *build);
