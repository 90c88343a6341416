// The SCAN, SORT, COMPACT and SUPPRESS steps in host memory, for every element type. The reference
// and cpu back ends share them.
#pragma once

#include "base/threads.h"
#include "schedule/plan.h"

// The bytes of workspace that a step needs, or NULL for none.
tn_dim tn_host_workspace(const tn_step *step);

void tn_run_host_primitive(const tn_step *step, const tn_frame *frame, tn_pool *pool);
