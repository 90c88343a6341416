// Transformer Engine's files declare every 8-bit float as uint8, and TensorRT's E8M0 scales are so
// too.
#pragma once

#include "ops/quantization.h"

// The bytes of a tensor of 8-bit floats.
tn_value *tn_as_bytes(tn_value *codes);

// An element of x, which holds floats of `type` or their bytes.
tn_expr *tn_load_as(tn_lowering *op, tn_value *x, tn_dims index, tn_type type);
