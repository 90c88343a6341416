// Questions about symbols whose answers shape the program.
//
// A question about input symbols is answered by the sizes at hand, and the answer is recorded as a
// guard. Where a guard bounds or fixes a symbol, that becomes a fact and the building of the IR
// starts again, so that every expression is simplified with it.
//
// A question about data is a decision. The first time it comes up, the IR ends there: running it
// finds the answer, and the next IR assumes that answer and checks it at the same place.
#pragma once

#include "ir/graph.h"

typedef struct tn_multiple {
    int64_t factor;
    int symbol;
} tn_multiple;

// What is known of one input symbol. If `replaced`, it is the constant plus the multiples.
typedef struct tn_fact {
    int64_t low, high;
    int64_t hint;
    bool replaced;
    int64_t constant;
    TN_VECTOR(tn_multiple) multiples;
} tn_fact;

typedef enum tn_interruption {
    TN_NOT_INTERRUPTED,
    TN_LEARNED,        // a fact changed: build the IR again
    TN_UNDECIDED,      // the main block now ends in an open decision
    TN_NESTED_DECISION // a decision came up inside a region, which must be inlined instead
} tn_interruption;

// One way through a block that may branch where a question about data comes up, since a region can
// hold no decision. The first `count` answers are given; each further one is yes, and opens the
// first block of a new IF node, which the caller completes.
enum { TN_MOST_FORKS = 4 };

typedef struct tn_way {
    tn_block *block; // where it has got to
    int count, asked;
    bool answers[TN_MOST_FORKS];
    tn_expr *questions[TN_MOST_FORKS];
    tn_node *forks[TN_MOST_FORKS];
} tn_way;

// Outlives the attempts to build one variant's IR.
typedef struct tn_assumptions {
    tn_arena *arena;
    bool real;   // the hints are a caller's sizes, not guesses
    bool sealed; // no further variant can be compiled for the sizes that this leaves out
    int fact_count;
    tn_fact *facts;
    const int64_t *decisions; // the answers so far, end to end
    int decision_count;

    int restarts, hopes;
    const tn_origin *teacher; // the node whose guard last changed a fact; or NULL
    bool guessed;             // some answer came from sizes that are not real
    int decisions_used;
    tn_way *way;                  // or NULL
    tn_interruption interruption; // why the last attempt raised, if it was no error
} tn_assumptions;

// Makes the input symbols, which take the first ids, and gives what each stands for under the
// facts.
tn_dim *tn_input_symbols(tn_ir *ir, tn_assumptions *assumptions, const char *const *names);

// Whether a symbolic condition is true; `likely` is the answer when the sizes are only guesses.
bool tn_ask(tn_expr *condition, bool likely);

// Makes a fact of a condition that is likely and only simplifies the program, if it bounds one
// symbol. The caller must be right without it.
void tn_hope(tn_expr *condition);

// For what a valid run needs: false if the condition is false, for the caller to report. Otherwise
// it is guarded, or checked during the run.
bool tn_require(tn_expr *condition);

// Requires a condition, and fails with a message as tn_fail does if it is false, whether that shows
// now or during a run. Then what tn_dim_text and tn_shape_text gave is filled in with the run's
// sizes.
#define tn_demand(condition, ...)                                                                  \
    do {                                                                                           \
        tn_expr *demanded_ = (condition);                                                          \
        if (tn_open_demand(demanded_)) tn_close_demand(demanded_->ir, __VA_ARGS__);                \
    } while (0)

// For tn_demand: whether it needs its message, and the taking of that.
bool tn_open_demand(tn_expr *condition);
TN_PRINTF(2) void tn_close_demand(tn_ir *ir, const char *format, ...);

// The value of a symbolic integer, by a guard or a decision if need be.
int64_t tn_settle(tn_dim x);

// The dimension that two broadcast to, or NULL if they cannot. Afterwards each of them is either
// that dimension, 1, or dependent on data; tn_broadcast_index serves all three.
tn_dim tn_broadcast_dims(tn_dim a, tn_dim b);

// The elements of an integer or bool value as dimensions, read from the device if need be. Its
// length is settled. `count` may be NULL.
tn_dim *tn_sizes_of(tn_value *x, int *count);

// An int64 count from the device, which is known to lie from 0 to `bound`, as a dimension.
tn_dim tn_read_count(tn_value *count, tn_dim bound);

// The elements of any small numeric value as constants, by a decision if need be.
tn_scalar *tn_settle_elements(tn_value *x, int *count);
