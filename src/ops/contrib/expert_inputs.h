// The projections of ONNX Runtime's MoE and QMoE, as their inputs and attributes give them.
#pragma once

#include "ops/contrib/expert_codes.h"

// ONNX Runtime's names: the first and third read the tokens, and the second gives the results.
typedef enum tn_layer { TN_FC1, TN_FC2, TN_FC3 } tn_layer;

typedef struct tn_projection {
    tn_value *weights;          // MoE's: [experts, columns, depth]
    const tn_held_codes *codes; // QMoE's
    tn_value *bias;             // [experts, columns]; or NULL
} tn_projection;

// A layer's weights hold `parts` projections of this size, whose columns may take turns.
typedef struct tn_layer_form {
    int64_t experts, columns, depth;
    int parts;
    bool interleaved;
} tn_layer_form;

// An operator's row has whether it is QMoE as its detail.
static inline bool tn_has_codes(const tn_lowering *op) {
    return op->row->detail;
}

// Fails if the layer has other inputs, but no weights.
bool tn_has_layer(tn_lowering *op, tn_layer layer);

// The width between the layers, from the count of fc2's weights.
int64_t tn_inner_size(tn_lowering *op, int64_t experts, int64_t hidden);

// Checks the layer's inputs, and gives a projection for each part.
void tn_read_layer(tn_lowering *op, tn_layer layer, tn_layer_form form, tn_projection *parts);

// An optional input, which must have that type and shape.
tn_value *tn_shaped_input(tn_lowering *op, int position, const char *name, tn_type type,
                          tn_dims shape);
