// Scalar expressions. One kind of node serves for symbolic dimensions, for indices and for the
// arithmetic on elements. Nodes are immutable and interned, so equal expressions are one pointer,
// and every constructor simplifies. An expression knows its IR, so only leaves need to be told it.
//
// An expression's type is one that hardware computes in: bool, an integer of 8 to 64 bits, float32,
// float64, or TN_INDEX. Narrower floats are held as float32 and packed integers as bytes; complex
// numbers and strings can only be moved.
//
// TN_INDEX is a mathematical integer that is taken never to overflow. Its expressions are kept as
// polynomials: a SUM of PRODUCTs of atoms, an atom being any other node.
#pragma once

#include "base/text.h"
#include "base/types.h"

#define TN_INDEX ((tn_type)31)

// X(op, name, operands). DIVIDE and MODULO truncate, and give 0 for an integer divisor of 0. MIN
// and MAX propagate NaN. NOT, AND, OR and XOR are logical on bool and bitwise on integers. A shift
// by the type's width or more shifts every bit out.
#define TN_ARITHMETIC(X)                                                                           \
    X(NEGATE, negate, 1)                                                                           \
    X(ABS, abs, 1)                                                                                 \
    X(NOT, not, 1)                                                                                 \
    X(FLOOR, floor, 1)                                                                             \
    X(CEIL, ceil, 1)                                                                               \
    X(RINT, rint, 1)                                                                               \
    X(SQRT, sqrt, 1)                                                                               \
    X(EXP, exp, 1)                                                                                 \
    X(EXPM1, expm1, 1)                                                                             \
    X(LOG, log, 1)                                                                                 \
    X(LOG1P, log1p, 1)                                                                             \
    X(SIN, sin, 1)                                                                                 \
    X(COS, cos, 1)                                                                                 \
    X(TAN, tan, 1)                                                                                 \
    X(ASIN, asin, 1)                                                                               \
    X(ACOS, acos, 1)                                                                               \
    X(ATAN, atan, 1)                                                                               \
    X(SINH, sinh, 1)                                                                               \
    X(COSH, cosh, 1)                                                                               \
    X(TANH, tanh, 1)                                                                               \
    X(ASINH, asinh, 1)                                                                             \
    X(ACOSH, acosh, 1)                                                                             \
    X(ATANH, atanh, 1)                                                                             \
    X(ERF, erf, 1)                                                                                 \
    X(ADD, add, 2)                                                                                 \
    X(SUBTRACT, subtract, 2)                                                                       \
    X(MULTIPLY, multiply, 2)                                                                       \
    X(DIVIDE, divide, 2)                                                                           \
    X(MODULO, modulo, 2)                                                                           \
    X(POWER, pow, 2)                                                                               \
    X(MIN, min, 2)                                                                                 \
    X(MAX, max, 2)                                                                                 \
    X(AND, and, 2)                                                                                 \
    X(OR, or, 2)                                                                                   \
    X(XOR, xor, 2)                                                                                 \
    X(SHIFT_LEFT, shift_left, 2)                                                                   \
    X(SHIFT_RIGHT, shift_right, 2)                                                                 \
    X(EQUAL, equal, 2)                                                                             \
    X(LESS, less, 2)                                                                               \
    X(LESS_EQUAL, less_equal, 2)

// The rest, each described at its constructor.
#define TN_STRUCTURE(X)                                                                            \
    X(CONSTANT, constant, 0)                                                                       \
    X(SYMBOL, symbol, 0)                                                                           \
    X(GIVEN, given, 0)                                                                             \
    X(AXIS, axis, 1)                                                                               \
    X(SUM, sum, -1)                                                                                \
    X(PRODUCT, product, -1)                                                                        \
    X(QUOTIENT, quotient, 2)                                                                       \
    X(REMAINDER, remainder, 2)                                                                     \
    X(CHECKED, checked, 2)                                                                         \
    X(CAST, cast, 1)                                                                               \
    X(NARROW, narrow, 1)                                                                           \
    X(ENCODE, encode, 1)                                                                           \
    X(DECODE, decode, 1)                                                                           \
    X(SELECT, select, 3)                                                                           \
    X(CHOOSE, choose, 3)                                                                           \
    X(REDUCE, reduce, 2)                                                                           \
    X(LOAD, load, -1)                                                                              \
    X(LOAD_AT, load_at, 1)

typedef enum tn_op {
#define X(op, name, operands) TN_##op,
    TN_ARITHMETIC(X) TN_STRUCTURE(X)
#undef X
} tn_op;

const char *tn_op_name(tn_op op);

typedef struct tn_ir tn_ir;
typedef struct tn_value tn_value;
typedef struct tn_symbol tn_symbol;
typedef struct tn_origin tn_origin;
typedef const struct tn_expr tn_expr;
typedef tn_expr *tn_dim; // an expression of type TN_INDEX

// What an expression holds, anywhere within it.
enum {
    TN_HAS_LOAD = 1,
    TN_HAS_REDUCE = 2,
    TN_HAS_CHECK = 4,
    TN_HAS_INPUT_SYMBOL = 8,
    TN_HAS_LATE_SYMBOL = 16,
    TN_HAS_SYMBOL = TN_HAS_INPUT_SYMBOL | TN_HAS_LATE_SYMBOL,
};

// How faithfully a kernel does a float32 operation.
typedef enum tn_care {
    TN_USUAL, // to a few units in the last place, and a product may fuse with a sum
    TN_ROUGH, // to about 1e-6, since the result is stored or multiplied narrower
    TN_EXACT, // as the reference does: through float64, rounded once
} tn_care;

#define TN_AXIS_BIT(number) ((uint64_t)1 << (number))
#define TN_GIVEN_BIT TN_AXIS_BIT(63)

struct tn_expr {
    tn_ir *ir;
    tn_op op;
    tn_type type;
    int count;
    tn_expr *const *args;
    const int64_t *factors; // SUM: each argument's coefficient
    tn_scalar constant;     // CONSTANT; and a SUM's constant term
    union {
        const void *subject;
        tn_value *value;         // LOAD, LOAD_AT
        tn_symbol *symbol;       // SYMBOL
        const tn_origin *origin; // CHECKED
    };
    int detail;    // AXIS: its number. REDUCE: the combining op. NARROW, ENCODE, DECODE: the type
    bool saturate; // NARROW
    tn_care care;

    // Derived from the above.
    int id; // in order of creation
    unsigned holds;
    int formula_depth; // of its deepest symbolic part
    int height;        // above its symbolic parts
    uint64_t axes;     // the axes that it depends on, and TN_GIVEN_BIT
    int64_t low, high; // an integer's range; INT64_MIN and INT64_MAX mean unbounded
    uint64_t hash;     // of its structure: the same in any IR
};

// A shape, or an index into one.
typedef struct tn_dims {
    int rank;
    tn_dim at[TN_MAX_RANK];
} tn_dims;

#define TN_DIMS(...) ((tn_dims){sizeof((tn_dim[]){__VA_ARGS__}) / sizeof(tn_dim), {__VA_ARGS__}})

// The type that elements of `type` have in an expression.
tn_type tn_compute_type(tn_type type);

// ---- Leaves ----

tn_expr *tn_constant(tn_ir *ir, tn_type type, tn_scalar value);
tn_expr *tn_number(tn_ir *ir, tn_type type, double value);
tn_expr *tn_integer(tn_ir *ir, tn_type type, int64_t value);
tn_expr *tn_like(tn_expr *other, double value); // a constant of the other's type
tn_expr *tn_boolean(tn_ir *ir, bool value);
tn_dim tn_size(tn_ir *ir, int64_t value);

// The value of an integer, bool or index constant, if it is one. `value` may be NULL.
bool tn_known(tn_expr *x, int64_t *value);
// Whether x is a numeric constant equal to `value`.
bool tn_is(tn_expr *x, double value);

// A variable that runs from 0 below `extent`; the constant 0 if the extent is 1. Axis k of a map is
// its output's dimension k. A fresh axis is for a reduce, and its extent may depend on other axes.
tn_dim tn_axis(int number, tn_dim extent);
tn_dim tn_fresh_axis(tn_dim extent);
tn_dims tn_axes(tn_dims shape);

// What a primitive hands to its body: an accumulator to an epilogue, a raw score to attention's
// map.
tn_expr *tn_given(tn_ir *ir, tn_type type);
// One of several, in float32.
tn_expr *tn_numbered_given(tn_ir *ir, int number);

// ---- Arithmetic, on operands of one type ----

tn_expr *tn_unary(tn_op op, tn_expr *x);
tn_expr *tn_binary(tn_op op, tn_expr *a, tn_expr *b);

#define TN_SHORTHAND(name, op)                                                                     \
    static inline tn_expr *tn_##name(tn_expr *a, tn_expr *b) {                                     \
        return tn_binary(op, a, b);                                                                \
    }
TN_SHORTHAND(add, TN_ADD)
TN_SHORTHAND(subtract, TN_SUBTRACT)
TN_SHORTHAND(multiply, TN_MULTIPLY)
TN_SHORTHAND(divide, TN_DIVIDE)
TN_SHORTHAND(min, TN_MIN)
TN_SHORTHAND(max, TN_MAX)
TN_SHORTHAND(and, TN_AND)
TN_SHORTHAND(or, TN_OR)
TN_SHORTHAND(equal, TN_EQUAL)
TN_SHORTHAND(less, TN_LESS)
TN_SHORTHAND(less_equal, TN_LESS_EQUAL)
#undef TN_SHORTHAND

tn_expr *tn_with_care(tn_expr *x, tn_care care);

tn_expr *tn_not(tn_expr *x);
tn_expr *tn_clamp(tn_expr *x, tn_expr *low, tn_expr *high);
// 0 <= index < extent.
tn_expr *tn_inside(tn_dim index, tn_dim extent);

// Converts to the compute type of `type`, as tn_cast_scalar does, or to TN_INDEX. An index is 32
// bits wide in most kernels, so clamp data before making it one, or use tn_checked.
tn_expr *tn_cast(tn_expr *x, tn_type type);
// As tn_cast, and then rounds or wraps to what `type` itself can hold.
tn_expr *tn_narrow(tn_expr *x, tn_type type, bool saturate);
// An element of `type` as its bit pattern, in the smallest unsigned type that holds it; and back.
tn_expr *tn_encode(tn_expr *x, tn_type type);
tn_expr *tn_decode(tn_expr *bits, tn_type type);

// Select may evaluate both sides. Choose evaluates only the side taken, which may guard a load.
tn_expr *tn_select(tn_expr *condition, tn_expr *yes, tn_expr *no);
tn_expr *tn_choose(tn_expr *condition, tn_expr *yes, tn_expr *no);

// Combines `body` over an axis by ADD, MULTIPLY, MIN, MAX, AND or OR, in any order. An empty axis
// gives the op's identity.
tn_expr *tn_reduce(tn_op combine, tn_dim axis, tn_expr *body);
tn_expr *tn_identity(tn_ir *ir, tn_op combine, tn_type type);

// ---- Indices ----

// Division that rounds down, and its remainder. The divisor must be positive wherever it is used.
tn_dim tn_quotient(tn_dim x, tn_dim divisor);
tn_dim tn_remainder(tn_dim x, tn_dim divisor);
tn_dim tn_ceil_quotient(tn_dim x, tn_dim divisor);
tn_dim tn_plus(tn_dim x, int64_t amount);
tn_dim tn_times(tn_dim x, int64_t factor);

// x / divisor if it divides exactly as a polynomial, else NULL.
tn_dim tn_exact_quotient(tn_dim x, tn_dim divisor);
bool tn_is_multiple(tn_dim x, int64_t factor);

// An integer from data as an index below `extent`, counted from the end if negative. One out of
// range is a run-time error at the current origin, and reads as 0.
tn_dim tn_checked(tn_expr *index, tn_dim extent);

// The product of dimensions `first` up to `end`, and of all.
tn_dim tn_span(tn_ir *ir, tn_dims shape, int first, int end);
tn_dim tn_volume(tn_ir *ir, tn_dims shape);

// An index as a row-major offset, and back.
tn_dim tn_flatten(tn_ir *ir, tn_dims index, tn_dims shape);
tn_dims tn_unflatten(tn_dim offset, tn_dims shape);

// If x is rest + stride * axis, with neither depending on the axis: the stride. Else NULL.
tn_dim tn_stride(tn_dim x, tn_dim axis);

// How many divisions and remainders evaluating x takes.
int tn_divisions(tn_expr *x);

// An upper bound in terms of input symbols alone, or NULL if none is known.
tn_dim tn_upper_bound(tn_dim x);

// ---- Loads ----

// An element of a value, at an index that must be in range wherever it is evaluated. Views and
// known elements are looked through, so the result need not be a LOAD.
tn_expr *tn_load(tn_value *value, tn_dims index);
// The same by offset into the stored value. Only plans hold these.
tn_expr *tn_load_at(tn_value *value, tn_dim offset);
tn_dims tn_load_index(tn_expr *load);

// ---- Walking and rewriting; each node of the DAG is met once ----

// Replaces axis k by index.at[k], all at once, where that is not NULL.
tn_expr *tn_substitute(tn_expr *x, tn_dims index);
tn_expr *tn_replace_axis(tn_expr *x, tn_dim axis, tn_dim replacement);

// Rebuilds from the leaves up. `rewrite` sees each node with its new arguments, and returns it or a
// replacement, which is not visited again. Subexpressions that hold none of `holds` are skipped, if
// it is not 0.
typedef tn_expr *tn_rewriter(void *state, tn_expr *x);
tn_expr *tn_rewrite(tn_expr *x, unsigned holds, tn_rewriter *rewrite, void *state);

// Replaces one subexpression, which must not depend on an axis that a reduce in x binds.
tn_expr *tn_replace(tn_expr *x, tn_expr *old, tn_expr *replacement);

// Visits parents first, and enters a node's arguments if `visit` returns true.
typedef bool tn_visitor(void *state, tn_expr *x);
void tn_visit(tn_expr *x, tn_visitor *visit, void *state);

// The same node over other arguments.
tn_expr *tn_with_args(tn_expr *x, tn_expr *const *args);

// The position of x's deepest axis, plus one; 0 if it has none.
static inline int tn_axis_depth(tn_expr *x) {
    uint64_t axes = x->axes & ~TN_GIVEN_BIT;
    return axes ? 64 - __builtin_clzll(axes) : 0;
}

// Sets the mark of each of x's symbols, by id.
void tn_mark_symbols(tn_expr *x, bool *marks);

// Whether each of the late symbols in `other` is in x too.
bool tn_has_late_symbols_of(tn_expr *x, tn_expr *other);

// Whether x holds a CHOOSE. One that is inside a part that loads nothing does not count.
bool tn_chooses(tn_expr *x);

// A rough count of the instructions that evaluating x once takes.
int tn_cost(tn_expr *x);
// The same for its own operation, given the operands.
int tn_own_cost(tn_expr *x);

// ---- Evaluating ----

// Whether the host can evaluate x from symbols alone.
static inline bool tn_is_symbolic(tn_expr *x) {
    return !x->axes && !(x->holds & (TN_HAS_LOAD | TN_HAS_REDUCE | TN_HAS_CHECK));
}

// Applies x's own operation to its arguments' values. Not for leaves, loads, checks or reduces.
tn_scalar tn_apply(tn_expr *x, const tn_scalar *args);
tn_scalar tn_apply_arithmetic(tn_op op, tn_type type, tn_scalar a, tn_scalar b);
tn_scalar tn_identity_value(tn_op combine, tn_type type);

// Several elements' values, `step` apart: 1, or 0 if they share one.
typedef struct tn_scalars {
    const tn_scalar *at;
    int64_t step;
} tn_scalars;

// tn_apply for each of `count` elements, but not for a SUM or a PRODUCT.
void tn_apply_to_each(tn_expr *x, const tn_scalars *args, tn_scalar *results, int count);
// Combines `total` with each term in turn, by tn_apply_arithmetic.
tn_scalar tn_combine_each(tn_op op, tn_type type, tn_scalar total, tn_scalars terms, int count);

// A symbolic expression's value, given each symbol's. Sizes saturate instead of overflowing. These
// only read, so any thread may call them.
tn_scalar tn_evaluate(tn_expr *x, const int64_t *symbols);
int64_t tn_evaluate_size(tn_dim x, const int64_t *symbols);

// The value of a dimension at the sizes that are expected: for choosing between correct ways, never
// for correctness. Axes and data count as the middle of their range. It may be INT64_MAX.
int64_t tn_hint(tn_dim x);

void tn_print_expr(tn_text *text, tn_expr *x);
void tn_print_dims(tn_text *text, tn_dims dims);
