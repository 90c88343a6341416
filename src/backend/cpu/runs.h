// Loops along one axis, cut into runs of lanes that a C compiler can vectorise.
#pragma once

#include "backend/cpu/stages.h"

enum { TN_MOST_RUN_EXPRS = 4 };

typedef struct tn_runs {
    tn_dim axis;
    const char *begin, *end; // `begin` is a multiple of `width`, and so is `end` unless the axis's
    int width;               // the most lanes in a run: a power of two
    int least;               // runs may be as narrow as this, if they are then all alike
    int count;
    tn_expr *exprs[TN_MOST_RUN_EXPRS];
    int vector;             // the floats in one
    const tn_value *output; // as for tn_open_stages
    tn_stages stages;       // set when they are opened
} tn_runs;

// Opens the loop over the runs and the loop over a run's lanes, whose variable is `lane`, and
// replaces the expressions by what to emit there. Both loops need tn_close.
void tn_open_runs(tn_printer *p, tn_runs *runs);
