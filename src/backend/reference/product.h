// One matrix product of a MATMUL step, summed in the order of its depth: in float64, or int32.
#pragma once

#include "backend/backend.h"

// `a`, `b` and `output` are the offsets of this batch's matrices.
void tn_reference_product(tn_pool *pool, const tn_step *step, const tn_frame *frame, int64_t a,
                          int64_t b, int64_t output);
