// Keys and values as a quantised cache holds them. A code stands for itself times its scale.
#pragma once

#include "ops/lowering.h"

typedef struct tn_cache_format {
    tn_type type;     // of the cache's elements
    tn_value *scales; // float32 [heads, width]; NULL if it is not quantised
    bool has_nibbles; // a byte holds two codes, the first low, and each plus 8
} tn_cache_format;

// The scales of the keys (0) or the values (1), by the node's quant_type; NULL if that is NONE. The
// keys' are the input at `position`, and the values' the next. `head` is [heads, width].
tn_value *tn_cache_scales(tn_lowering *op, int which, int position, tn_dims head);

// Whether the format is one that exists, for heads of `type`.
bool tn_cache_suits(tn_cache_format format, tn_type type);

// The elements that a head of `width` takes.
tn_dim tn_cached_width(tn_cache_format format, tn_dim width);

// x as the cache holds it. Its heads run along `head_axis`, and their channels along the last.
tn_value *tn_to_cache(tn_lowering *op, tn_cache_format format, tn_value *x, int head_axis);

// What a code stands for, as float32, or else the element itself. The index ends with a channel.
tn_expr *tn_load_cached(tn_cache_format format, tn_value *cache, tn_dims index, tn_dim head);
