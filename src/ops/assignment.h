// `x[:, 1:] = y` reaches ONNX as a scatter at the indices of a Range. Each element's update then
// follows from its own place, so the result is a map, which fuses with the work around it.
#pragma once

#include "ir/tensor.h"

// The same integer as a formula of its axes, if it is loaded from ranges or from a constant that
// goes in even steps. Else as it is.
tn_expr *tn_index_by_formula(tn_expr *index);

// `base` with `update` at `index`, both over tn_axes(domain). NULL unless those places are a slice,
// and writing all of `base` again costs little more than writing them.
tn_value *tn_assign_slice(tn_value *base, tn_dims domain, tn_dims index, tn_expr *update);
