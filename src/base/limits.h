// The limits on a model, each far above what real ones need. Past one, the model is refused with
// TN_UNSUPPORTED, before the time or the memory is spent. docs/reliability.md states them for
// users.
#pragma once

#include <stdint.h>

// Dimensions of a tensor.
#define TN_MAX_RANK 16

// Elements of a tensor, stored or not, as a power of two. Its size in bytes then cannot overflow.
#define TN_MAX_ELEMENTS_LOG2 56

// Subgraphs and calls of functions, within one another. No function may call itself.
#define TN_MAX_NESTING 100

// Nodes in the file, and nodes once every call of a function is expanded.
#define TN_MAX_NODES 1000000

// Bytes of values' names, each time that one is defined or read, once every call is expanded.
#define TN_MAX_NAME_BYTES (1 << 30)

// The depth of the formula that gives a size from the inputs' sizes. Only an operator that divides
// or clamps a size adds to it, by a few levels.
#define TN_MAX_FORMULA_DEPTH 4096

// Elements of a shape, a list of axes or another argument that the compiler reads.
#define TN_MAX_ARGUMENT_LENGTH (1 << 20)

// Bytes of a model's sparse tensors, made dense.
#define TN_MAX_DENSIFIED_BYTES ((size_t)4 << 30)

// Bytes of the constants that a build computes and holds at one time: so many, and a multiple of
// the model's own, which leaves room to widen and pack its weights.
#define TN_MAX_FOLDED_BYTES ((int64_t)8 << 30)
#define TN_MAX_FOLDED_GROWTH 32

// Operations that computing one such constant takes, as a power of two.
#define TN_MAX_FOLDED_OPERATIONS_LOG2 40

// The compiler's work on one variant, in look-ups of an expression: so much, and more for each
// input and output of a node. This stops whatever else would grow exponentially, such as loops that
// unroll within one another.
#define TN_MAX_WORK 15000000
#define TN_MAX_WORK_PER_EDGE 25000

// The stack that suffices for any model within these limits. See stack.h.
#define TN_STACK_BYTES ((size_t)4 << 20)
