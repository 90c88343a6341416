// Parts of a loop over lanes that go in loops of their own, so that its arithmetic is in vectors.
#pragma once

#include "backend/source/printer.h"

typedef struct tn_stages {
    tn_lanes lanes;
    bool whole;        // the count of lanes is a multiple of half a vector of bytes
    const char *words; // set when they are opened, if a byte result is to wait in this array
    const char *reals; // likewise, for a float16 result
} tn_stages;

// Whether x looks codes up in a table, or converts bytes in a loop that is not `whole`.
bool tn_needs_stages(const tn_printer *p, const tn_stages *stages, tn_expr *x,
                     const tn_value *output);

// Whether it converts float16s, which the processor does apart from the loop.
bool tn_stages_halves(const tn_printer *p, const tn_stages *stages, tn_expr *x,
                      const tn_value *output);

// As tn_open_lanes. `output` is where tn_close_stages will store the one expression, or NULL if the
// caller uses the results and calls tn_close.
void tn_open_stages(tn_printer *p, tn_stages *stages, tn_expr *const *exprs, int count,
                    const tn_value *output);

// Stores x for each lane, side by side from the pointer `target`.
void tn_close_stages(tn_printer *p, const tn_stages *stages, tn_expr *x, const tn_value *output,
                     const char *target);
