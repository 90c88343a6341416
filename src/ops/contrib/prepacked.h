// The orders into which ONNX Runtime shuffles integer weights for its CUDA kernels. The codes
// themselves are as in plain rows.
#pragma once

#include "ops/lowering.h"

// As MatMulNBits numbers them.
typedef enum tn_prepacking { TN_PLAIN_ROWS, TN_FOR_SM80, TN_FOR_SM90 } tn_prepacking;

// Where the code at `index` of a matrix of [columns, depth] lies, as an index into that shape.
// Fails if such a matrix cannot have that order.
tn_dims tn_prepacked_index(tn_lowering *op, tn_prepacking order, int bits, tn_dims shape,
                           tn_dims index);
