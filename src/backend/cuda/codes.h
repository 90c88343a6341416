// What the GPU does for quantised products.
#pragma once

#include "backend/cuda/candidate.h"

enum { TN_NIBBLE_PANEL = 32, TN_LEAST_NIBBLE_GROUP = 32 };

// For a matmul with 4-bit weights.
tn_generator tn_cuda_nibble_candidates;

// PTX's name for the type of a tensor core's operand.
const char *tn_ptx_type(tn_type type);

// The epilogue of a product of codes, with no conversions between integers and floats, which run
// at an eighth of the usual rate. It gives a float32. For an output of integers, that has the code
// in its low byte; one of 8-bit floats is left for the template to round.
tn_expr *tn_code_epilogue(tn_expr *body, tn_type output);
