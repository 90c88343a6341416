// tn_read_element and tn_write_element for many elements at once.
#pragma once

#include "ir/expr.h"

void tn_read_elements(tn_type type, const void *data, const tn_scalar *offsets, tn_scalar *values,
                      int count);
void tn_write_elements(tn_type type, void *data, int64_t first, int64_t stride, tn_scalars values,
                       int count);
