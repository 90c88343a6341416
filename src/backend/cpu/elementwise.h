// The generator of fused kernels for the CPU.
#pragma once

#include "backend/source/printer.h"

// Prints a MAP step as
//     void NAME(const tn_arguments *args, int64_t first, int64_t end)
// which does units `first` up to `end` of the work, and returns how many units there are. Units
// cost about the same, and different ones may run at once. A vector register holds `lanes` floats.
//
// Like steps share one file, so any other function's name must be written TN_NAME(name). In the
// text, TN_INDEPENDENT before a loop tells the compiler that no iteration reads what another
// writes.
tn_dim tn_print_cpu_map(tn_printer *p, const char *name, const tn_step *step, int lanes);
