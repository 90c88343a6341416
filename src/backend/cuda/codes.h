// What the GPU does for quantised products.
#pragma once

#include "backend/cuda/candidate.h"

enum { TN_PACKED_PANEL = 32 };

// Tells packed.cuh of the weights' kind.
void tn_define_packing(tn_printer *p, const tn_step *step);

// The kernel that writes such weights out as [N, K], in the type of the matmul's rows.
tn_kernel tn_unpacking_kernel(const tn_step *step, const tn_value *unpacked);

// For a matmul with packed weights.
tn_generator tn_cuda_packed_candidates;

// PTX's name for the type of a tensor core's operand.
const char *tn_ptx_type(tn_type type);

// The epilogue of a product that takes or makes codes, with few instructions and no conversions
// between integers and floats, which run at an eighth of the usual rate. It gives a float32, which
// the template rounds and saturates if the output has 8 bits. If `exact`, each operation rounds
// as it is written, since a last bit can change a code; otherwise scales and shifts are gathered.
tn_expr *tn_code_epilogue(tn_expr *body, tn_type output, bool exact);

// Such an epilogue in fewer instructions, if it is a sum of two scaled bytes. This moves a last
// bit.
tn_expr *tn_with_tiny_bytes(tn_expr *epilogue, tn_type output);

// Makes such an epilogue take a load of bytes from `residual[lane]`, which holds two lanes' each.
tn_expr *tn_with_given_bytes(tn_printer *p, tn_expr *epilogue, tn_expr *residual);

// Such an epilogue, ready to print, with one instruction for each quantiser within it.
tn_expr *tn_with_quick_rounding(tn_expr *epilogue);
