// Compares outputs with what was expected of them.
#pragma once

#include "values.h"

// Floats match when |found - expected| <= atol + rtol * |expected|. NaN stands for the default of
// the element type.
typedef struct tolerance {
    double rtol, atol;
} tolerance;

// Whether the two have the same structure, types and shapes, and matching elements. NaN matches
// NaN, an infinity only itself, and all but floats must be equal. If they differ, lines that start
// with `label` say how.
bool values_match(FILE *report, const char *label, const tn_tensor *found, int found_count,
                  const value *expected, bool is_sequence, tolerance allowed);
