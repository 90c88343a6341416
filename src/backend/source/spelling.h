// How each operation and constant is written in C.
#pragma once

#include "backend/source/printer.h"

const char *tn_literal(tn_expr *x);

// Whether x is a rough operand * (1 + erf(operand * gain)) / 2, as CUDA's tn_rough_gelu takes them.
bool tn_is_rough_gelu(tn_expr *x, tn_expr **operand, tn_expr **gain);

// Whether x is a byte that is the nearest whole number to `steps`, plus `zero`, and saturated.
bool tn_is_byte_quantizer(tn_expr *x, tn_expr **steps, tn_expr **zero);

// The type of a variable that holds x: its own, or a wider one.
tn_type tn_variable_type(const tn_printer *p, tn_expr *x);

// x's own operation, on operands that are variables or literals. Not for leaves, loads, checks,
// reduces or a CHOOSE.
const char *tn_spell(const tn_printer *p, tn_expr *x, const char *const *args);
