// RNN, GRU and LSTM, for the operators that are a form of one.
#pragma once

#include "ops/lowering.h"

// What becomes of the whole input, and of each direction's state, before weights multiply it.
typedef tn_value *tn_rounding(tn_value *x);

// `rounding` may be NULL.
void tn_lower_recurrent(tn_lowering *op, tn_rounding *rounding);
