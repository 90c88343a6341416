// The sliding window that convolutions and poolings share.
#pragma once

#include "ops/lowering.h"

// Each list has an entry for each spatial axis.
typedef struct tn_sliding {
    tn_dims kernel;
    const int64_t *strides;
    const int64_t *dilations;
    tn_dims before, after; // padding
    tn_dims size;          // of the output
} tn_sliding;

typedef enum tn_auto_pad { TN_EXPLICIT, TN_SAME_UPPER, TN_SAME_LOWER, TN_VALID } tn_auto_pad;

tn_auto_pad tn_read_auto_pad(tn_lowering *op);

// Exactly `count` positive integers, each 1 if the attribute is absent.
const int64_t *tn_positive_attribute(tn_lowering *op, const char *name, int count);

// Reads strides, dilations, pads, auto_pad and ceil_mode, for an input of shape [N, C, spatial...].
tn_sliding tn_read_window(tn_lowering *op, tn_value *x, tn_dims kernel);
tn_sliding tn_slide_over(tn_lowering *op, tn_dims shape, tn_dims kernel);

// The input's spatial position for an output position and a place in the kernel. It may be outside.
tn_dims tn_window_position(const tn_sliding *window, tn_dims output, tn_dims tap);

// ONNX's Conv of x [N, C, spatial...] with weights [K, C / group, kernel...]; `bias` may be NULL.
tn_value *tn_convolve(tn_lowering *op, tn_value *x, tn_value *weights, tn_value *bias);
