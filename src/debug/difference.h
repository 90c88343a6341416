// How far one tensor is from another.
#pragma once

#include "debug/held.h"

// A float passes if |found - expected| <= atol + rtol * |expected|. All else must be equal.
typedef struct tn_allowance {
    double rtol, atol;
} tn_allowance;

typedef struct tn_difference {
    bool measured;
    bool other_shape; // or elements that cannot be compared; nothing below is set then
    tn_allowance allowed;
    int64_t count, failures;
    int64_t lost;    // elements that are NaN or infinite, and were expected to be finite
    double absolute; // the greatest error among finite elements
    double relative; // the greatest of error / (|expected| + scale)
    int64_t worst;   // the position of the element furthest past what is allowed, else furthest off
    double found, expected; // there
} tn_difference;

// Huge negative values that stand for "masked" count as neither large nor infinite here.
typedef struct tn_magnitude {
    double scale; // the root mean square of the finite elements
    double peak;  // the greatest finite magnitude
    double least, most;
    int64_t nans, infinities;
} tn_magnitude;

tn_magnitude tn_measure_magnitude(const tn_tensor *tensor);

tn_difference tn_measure_difference(const tn_tensor *found, const tn_tensor *expected,
                                    tn_allowance allowed, double scale);

static inline bool tn_differs(const tn_difference *difference) {
    return difference->other_shape || difference->failures;
}

enum { TN_BINS = 40, TN_MAP_ROWS = 24, TN_MAP_COLUMNS = 48, TN_ERROR_DECADES = 9 };

// What the page draws of a tensor.
typedef struct tn_picture {
    double least, most;
    int64_t found[TN_BINS], expected[TN_BINS];
    // An error's level is 0 for none, then 1 below 1e-7 and one more for each factor of ten; the
    // last is for 1 and above, and for elements that are not finite.
    int64_t levels[TN_ERROR_DECADES + 1];
    // The tensor as a matrix whose rows are its last axis, with each cell's highest level as a
    // digit.
    int rows, columns;
    char map[TN_MAP_ROWS * TN_MAP_COLUMNS + 1];
} tn_picture;

// `expected` may be NULL. Returns NULL for a tensor that is empty or holds no real numbers.
const tn_picture *tn_draw(tn_arena *arena, const tn_tensor *found, const tn_tensor *expected,
                          double scale);
