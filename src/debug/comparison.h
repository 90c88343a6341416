// What comparing found: a row for each tensor, and the conclusion drawn from them.
#pragma once

#include "base/text.h"
#include "debug/difference.h"
#include "tenon/debug.h"

// X(verdict, name). From WRONG on, the fault starts at the row's own node or step.
#define TN_VERDICTS(X)                                                                             \
    X(UNCHECKED, unchecked) /* nothing was expected of it */                                       \
    X(MATCHES, matches)                                                                            \
    X(ACCUMULATED, accumulated) /* it differs, but is right for the inputs that it got */          \
    X(FLIPPED,                                                                                     \
      flipped)      /* and that is a few codes, rounded the other way from inputs that match */    \
    X(WRONG, wrong) /* the run's value is not the reference's for the same inputs */               \
    X(DEPARTS, departs)       /* from the expected inputs, the node gives another output */        \
    X(OVERFLOWS, overflow)    /* its values do not fit the type that they are stored in */         \
    X(NOT_FINITE, not_finite) /* as was expected, but the caller allows no NaN or infinity */

typedef enum tn_verdict {
#define X(verdict, name) TN_##verdict,
    TN_VERDICTS(X)
#undef X
} tn_verdict;

typedef struct tn_row tn_row;
typedef TN_VECTOR(tn_row *) tn_rows;

struct tn_row {
    int place; // in the comparison's rows
    const char *name, *node, *operation, *source;
    const char *inside;   // the prefix of its scope
    tn_tensor tensor;     // with no data
    tn_type storage;      // TN_UNDEFINED if it was recomputed
    bool fixed, decisive; // a decisive tensor must match: an output, or one with its own tolerance
    bool is_output;
    bool random;    // its step draws random numbers
    bool kept_work; // its node works with float32's range, whatever the precision
    tn_rows inputs;
    const char *expected_shape;
    const char *changed_weight; // that the node reads, and that is not as expected; or NULL

    tn_magnitude magnitude;
    double scale;        // against which its errors are relative
    double exact_peak;   // as the reference computed it from the run's inputs
    tn_difference total; // from what was expected
    tn_difference own;   // of its step or node alone
    tn_verdict verdict;
    const tn_picture *picture;
};

// It differs, through no fault of its node.
static inline bool tn_drifts(const tn_row *row) {
    return row->verdict == TN_ACCUMULATED || row->verdict == TN_FLIPPED;
}

struct tn_comparison {
    tn_arena arena;
    const char *against, *device;
    bool against_reference;
    tn_precision precision;
    bool widens_operands; // the device multiplies matrices in float32, whatever their type
    tn_rows rows;

    const tn_row *first_differing; // whether or not that fails the comparison
    const tn_row *first_reshaped;  // the first whose shape is another
    const tn_row *evidence;        // where the failure shows; NULL if it passed
    const tn_row *culprit;         // where it starts
    tn_rows fused;                 // the other tensors of the evidence's step
    const char *finding, *advice;
};

// Fills in all that follows the rows.
void tn_conclude(tn_comparison *comparison);
