// Builds a loop from a function that lowers one iteration. Loop, Scan, the recurrent networks and
// several sequence operators all come here.
#pragma once

#include "ops/datum.h"

typedef struct tn_iteration {
    // Given to the body.
    tn_dim number;
    const tn_datum *carried;
    // Set by it.
    tn_datum *next;
    tn_value **pieces;
    tn_expr *goes_on; // true unless it is set
} tn_iteration;

typedef struct tn_loop {
    tn_lowering *op;
    tn_dim limit;     // on the number of iterations, not negative; or NULL
    tn_expr *goes_on; // whether the first runs; or NULL
    int carried_count, piece_count;
    tn_datum *carried; // before the loop, and then after it
    // Afterwards: all iterations' pieces, joined along their first axis. It is NULL where no
    // iteration runs and the piece's shape cannot be told.
    tn_value **joined;
    // It is called several times, and only some of what it makes is kept.
    void (*body)(const struct tn_loop *loop, tn_iteration *iteration);
    void *state;
    bool literal; // it must stay a LOOP node that carries its lists
} tn_loop;

void tn_lower_loop(tn_loop *loop);
