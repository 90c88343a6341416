// One matrix product of a MATMUL step, summed in float64 in the order of its depth.
#pragma once

#include "backend/backend.h"

// `a`, `b` and `output` are the offsets of this batch's matrices.
void tn_reference_product(tn_pool *pool, const tn_step *step, const tn_frame *frame, int64_t a,
                          int64_t b, int64_t output);
