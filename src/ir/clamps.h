// What a float expression's form says of its range.
#pragma once

#include "ir/expr.h"

// Whether x is tn_clamp between two float constants, and if so those.
static inline bool tn_is_clamped(tn_expr *x, double *low, double *high) {
    if (x->op != TN_MIN || !tn_is_float(x->type) || x->args[0]->op != TN_MAX ||
        x->args[1]->op != TN_CONSTANT || x->args[0]->args[1]->op != TN_CONSTANT)
        return false;
    *low = x->args[0]->args[1]->constant.real;
    *high = x->args[1]->constant.real;
    return *low <= *high;
}
