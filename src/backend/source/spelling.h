// How each operation and constant is written in C.
#pragma once

#include "backend/source/printer.h"

const char *tn_literal(tn_expr *x);

// x's own operation, on operands that are variables or literals. Not for leaves, loads, checks,
// reduces or a CHOOSE.
const char *tn_spell(const tn_printer *p, tn_expr *x, const char *const *args);
