// For lowerings whose work is a function on the host.
#pragma once

#include "ops/lowering.h"

// A CALL node. Give it its outputs with tn_new_output.
static inline tn_node *host_call(tn_lowering *op, tn_call call, int count,
                                 tn_value *const *inputs) {
    tn_node *node = tn_new_node(op->ir, TN_CALL_NODE, count, inputs);
    node->call = call;
    return node;
}

// The result of a function that gives an element for each of x's.
static inline tn_value *host_map(tn_lowering *op, tn_call call, tn_value *x, tn_type type) {
    return tn_new_output(op->ir, host_call(op, call, 1, &x), type, x->shape);
}

static inline tn_value *string_input(tn_lowering *op, int position) {
    tn_value *x = input(op, position);
    if (x->type != TN_STRING)
        fail(op, "%s needs strings for input %d, not %s", op->node->type, position,
             tn_type_name(x->type));
    return x;
}

// ---- Inside such a function ----

static inline int64_t count_of(const tn_tensor *x) {
    return tn_element_count(x->rank, x->shape);
}

// Gives an output its shape and zeroed memory, which is returned.
static inline void *make_output(tn_arena *arena, tn_tensor *output, tn_type type, int rank,
                                const int64_t *shape) {
    int64_t count = tn_element_count(rank, shape);
    if (count < 0) tn_raise(TN_OUT_OF_MEMORY, "an output would be too large to hold");
    *output = (tn_tensor){type, rank, TN_COPY(arena, int64_t, shape, rank),
                          tn_allocate(arena, tn_type_bytes(type, count), 1), TN_HOST_MEMORY};
    return output->data;
}
