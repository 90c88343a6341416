// One operator in terms of another, for those that are a known one with something before or after.
#pragma once

#include "ops/lowering.h"

// `op` as the operator of that row name, with other inputs, which may be NULL. It has the node's
// attributes and outputs, and its errors name the node's own type. The standard's operators are
// read at `opset`, which starts as a recent one.
tn_lowering *tn_restate(tn_lowering *op, const char *name, int count, tn_value *const *inputs);
#define restate(op, name, ...)                                                                     \
    tn_restate(op, name, TN_COUNT(((tn_value *[]){__VA_ARGS__})), (tn_value *[]){__VA_ARGS__})

// Each gives a restated node an attribute, in place of any that it has.
void set_attribute(tn_lowering *restated, tn_onnx_attribute given);
void set_integer(tn_lowering *restated, const char *name, int64_t value);
void set_float(tn_lowering *restated, const char *name, double value);
// Takes them all away, where the node's own would mean something else to that operator.
void drop_attributes(tn_lowering *restated);

// Lowers it, and returns the first output, which the caller may then replace.
tn_value *lowered(tn_lowering *restated);
