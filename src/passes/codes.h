// Reads a value as quantised: (code - zero) * scale at each element. It goes by the arithmetic, so
// any spelling serves, and sees through views, padding and concatenation.
#pragma once

#include "passes/pass.h"

// The expressions are over the value's axes.
typedef struct tn_codes {
    tn_type type;          // that holds the codes: an integer or a float of at most 8 bits
    tn_expr *code;         // int32 or float32
    tn_expr *zero;         // of the same type; always 0 for floats
    tn_expr *scale;        // float32
    const tn_value *table; // if not NULL, 16 constant floats, of which the code picks one
    tn_expr *offset;       // NULL, or a float32 that is taken off as the zero point is
    bool rounded;          // to 16 bits, on the way; the rest leaves that out
} tn_codes;

// Attention with this many queries is bound by its products, and not by reading its keys.
enum { TN_MANY_QUERIES = 64 };

bool tn_read_codes(tn_value *x, tn_codes *codes);
// The same for a matmul's weights, which alone may have a table or an offset.
bool tn_read_weights(tn_value *x, tn_codes *codes);

// A product with fixed, quantised weights, as one that unpacks them itself. NULL, with the
// reason, if the target has none that suits.
tn_value *tn_packed_product(const tn_pass *pass, const tn_node *node, const tn_codes *weights,
                            const char **reason);

// Whether a matmul would round its activations to that, if its weights were packed integers.
bool tn_may_take_fixed_point(const tn_pass *pass, const tn_node *node);

// What a constant zero point adds to each sum of a convolution that is padded with code 0, over the
// output's axes and in `zero`'s type. `weight` is the weights' code. NULL if the places are all
// alike or too various.
tn_expr *tn_zero_points_share(const tn_node *conv, tn_expr *zero, tn_expr *weight);

// Changes a convolution whose pixels have far fewer than `run` channels into one over runs of
// neighbouring pixels, where it can. `in` is its input, weights and bias, which may be NULL.
void tn_join_pixels(int run, tn_value *in[3], tn_window *window, tn_exprs *padding,
                    tn_dims *output);
// The same for a matmul's rows, where that makes them longer or aligns them.
void tn_join_rows(const tn_target *target, tn_value *in[3], tn_dims *output);
