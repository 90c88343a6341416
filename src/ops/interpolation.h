// Reading a tensor between its elements, as resizing, grid sampling and their kin do.
#pragma once

#include "ops/lowering.h"

// The elements along one dimension that a sample is made of.
typedef struct tn_taps {
    int dimension;
    tn_dim tap;      // a fresh axis, over which the rest vary
    tn_dim index;    // always in range
    tn_expr *weight; // NULL for a single tap that is taken as it is
    tn_expr *used;   // where false, the element counts as zero. May be NULL
} tn_taps;

// The float type in which elements of `type` are weighted.
tn_type tn_weight_type(tn_type type);

// A float that holds a whole number, as an index. Far from any tensor it saturates.
tn_dim tn_whole_index(tn_expr *x);

// Keys' cubic at a distance of up to 1, and from 1 to 2.
tn_expr *tn_cubic_near(tn_expr *distance, double a);
tn_expr *tn_cubic_far(tn_expr *distance, double a);

// The two elements around a position, with linear weights. The index may be out of range: the
// caller confines it, by tn_pad_with_zeros or in a way of its own.
tn_taps tn_linear_taps(int dimension, tn_expr *position);
tn_taps tn_pad_with_zeros(tn_taps taps, tn_dim extent);

// Combines, by ADD or MAX, the weighted elements of x at `index` with the tapped dimensions
// replaced. The result has the weights' type, or x's if there are none.
tn_expr *tn_interpolate(tn_value *x, tn_dims index, const tn_taps *taps, int count, tn_op combine);

// x, stored with that axis last if it is long. For work whose positions do not vary along the axis:
// each is then worked out once for a whole vector, and each load is of neighbouring elements.
// `arrangement` says what the passes may do with the copy.
tn_value *tn_stored_along(tn_value *x, int axis, tn_arrangement arrangement);
