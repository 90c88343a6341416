// The values that a walk holds on the host. They are counted, so that each is freed after its last
// reader, and all belong to a holder, so that raising leaks none.
#pragma once

#include "onnx/network.h"

typedef struct tn_held {
    struct tn_held *next, **link;
    int references;
    tn_arena arena;

    bool is_sequence;
    int count; // of tensors: 1, a sequence's length, or TN_ABSENT
    tn_tensor *tensors;
    tn_type type;     // of the elements here, which may be wider than
    tn_type declared; // the type that the model gives them
    bool fixed;       // it follows from weights and constants alone
    bool random;      // it follows from random numbers that were not observed
    // Since the last values that were observed, inexact floats were rounded, compared or ranked on
    // the way here. So a few elements may be far from those of another sound computation.
    bool fragile;
} tn_held;

typedef struct tn_holder {
    tn_held *first;
} tn_holder;

// A holder that frees all its values when the arena is released.
tn_holder *tn_new_holder(tn_arena *arena);

// A value with one reference, and `count` tensors that are still to be filled in.
tn_held *tn_new_held(tn_holder *holder, tn_type type, int count, bool is_sequence);
// One tensor over data that outlives the value.
tn_held *tn_hold_view(tn_holder *holder, const tn_tensor *tensor);
// The value in another type, or itself with one more reference if that is its type.
tn_held *tn_hold_as(tn_holder *holder, tn_held *value, tn_type type);

// Both ignore NULL.
tn_held *tn_retain(tn_held *value);
void tn_drop(tn_held *value);

// ---- Host tensors ----

static inline int64_t tn_count_of(const tn_tensor *tensor) {
    return tn_element_count(tensor->rank, tensor->shape);
}

static inline size_t tn_bytes_of(const tn_tensor *tensor) {
    return tn_type_bytes(tensor->type, tn_count_of(tensor));
}

static inline tn_tensor tn_view_of(const tn_onnx_tensor *tensor) {
    return (tn_tensor){tensor->type, tensor->rank, tensor->shape, (void *)tensor->data,
                       TN_HOST_MEMORY};
}

// A zeroed tensor.
tn_tensor tn_new_tensor(tn_arena *arena, tn_type type, int rank, const int64_t *shape);
// A copy, strings and all, with the elements cast to `type`.
tn_tensor tn_copy_tensor(tn_arena *arena, const tn_tensor *tensor, tn_type type);

// Casts `count` elements, which start at the given positions. Strings are copied into `arena`.
void tn_copy_elements(tn_arena *arena, const tn_tensor *target, int64_t to, const tn_tensor *source,
                      int64_t from, int64_t count);

// An element of a tensor of real numbers or bools.
double tn_real_at(const tn_tensor *tensor, int64_t position);
void tn_read_reals(const tn_tensor *tensor, int64_t first, int64_t count, double *reals);

// How many to read at once, of those that are left.
enum { TN_SOME_REALS = 256 };
static inline int64_t tn_some_of(int64_t left) {
    return left < TN_SOME_REALS ? left : TN_SOME_REALS;
}

bool tn_same_shape(const tn_tensor *a, const tn_tensor *b);

// The floats that a walk may compute more precisely than the model asks.
static inline bool tn_can_widen(tn_type type) {
    return type == TN_FLOAT32 || type == TN_FLOAT16 || type == TN_BFLOAT16 || type == TN_FLOAT64;
}
