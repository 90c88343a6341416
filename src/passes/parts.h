// The parts of a concatenation, for a product that takes them one by one.
#pragma once

#include "passes/pass.h"

// A stretch of the depth or of the channels, and the operand's element there.
typedef struct tn_part {
    int64_t start, end;
    tn_expr *element;
} tn_part;

typedef TN_VECTOR(tn_part) tn_parts;

// Cuts `element` wherever it chooses by a place along the axis, whose extent is known.
tn_parts tn_find_parts(tn_expr *element, tn_dim axis);

// A part of x's last axis, whose element is over x's axes.
tn_value *tn_value_of_part(const tn_value *x, const tn_part *part);
// The rows of a matmul's right operand that meet a part.
tn_value *tn_weights_of_part(tn_value *weights, const tn_part *part);

// Whether the target takes this product, in this storage, with its left operand in parts.
bool tn_can_take_parts(const tn_pass *pass, const tn_node *node, tn_type storage);
// The `part_alignment` of such a matmul; and its weights, from those of each part.
int tn_part_alignment(const tn_pass *pass, tn_type storage);
tn_value *tn_spaced_weights(tn_values weights, int alignment);
