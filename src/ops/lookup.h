// Attributes as constant vectors, and finding elements among such keys.
#pragma once

#include "ops/lowering.h"

// The first of the named attributes that holds anything, be it a number, a string, a list or a
// tensor, as a vector. LIST gives NULL if there is none, and REQUIRED_LIST fails.
#define LIST(op, ...) tn_list_attribute(op, false, (const char *[]){__VA_ARGS__, NULL})
#define REQUIRED_LIST(op, ...) tn_list_attribute(op, true, (const char *[]){__VA_ARGS__, NULL})
tn_value *tn_list_attribute(tn_lowering *op, bool required, const char *const *names);

static inline int64_t list_length(const tn_value *list) {
    return list ? list->shape.at[0]->constant.integer : 0;
}

// A constant vector over `data`, which is in the IR's arena.
static inline tn_value *new_list(tn_lowering *op, tn_type type, int64_t count, const void *data) {
    return tn_new_constant(op->ir, type, 1, &count, data, false);
}

// For each element of x, the int32 place of the last key that equals it, or else the number of
// keys. NaN equals NaN. Numbers are compared in the keys' type, on the device; strings on the host.
tn_value *tn_find_among(tn_lowering *op, tn_value *x, const tn_value *keys);

// What that gives for the keys themselves.
const int32_t *tn_own_places(const tn_value *keys);

// An int32 that is known to be a place in a vector of that length, as an index.
static inline tn_dim place_below(tn_expr *place, int64_t length) {
    return tn_cast(tn_clamp(place, tn_like(place, 0), tn_like(place, (double)length - 1)),
                   TN_INDEX);
}
