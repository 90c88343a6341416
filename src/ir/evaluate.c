// What each scalar operation means. Constant folding, the runtime's sizes and the reference back
// end all come here. Float32 arithmetic is done in float64 and rounded once.
#include <math.h>
#include <string.h>

#include "ir/internal.h"

// So that a loop with a constant operation holds that one alone.
#define INLINE static inline __attribute__((always_inline))

INLINE double apply_real(tn_op op, double a, double b) {
    switch (op) {
    case TN_NEGATE: return -a;
    case TN_ABS: return fabs(a);
    case TN_FLOOR: return floor(a);
    case TN_CEIL: return ceil(a);
    case TN_RINT: return rint(a);
    case TN_SQRT: return sqrt(a);
    case TN_EXP: return exp(a);
    case TN_EXPM1: return expm1(a);
    case TN_LOG: return log(a);
    case TN_LOG1P: return log1p(a);
    case TN_SIN: return sin(a);
    case TN_COS: return cos(a);
    case TN_TAN: return tan(a);
    case TN_ASIN: return asin(a);
    case TN_ACOS: return acos(a);
    case TN_ATAN: return atan(a);
    case TN_SINH: return sinh(a);
    case TN_COSH: return cosh(a);
    case TN_TANH: return tanh(a);
    case TN_ASINH: return asinh(a);
    case TN_ACOSH: return acosh(a);
    case TN_ATANH: return atanh(a);
    case TN_ERF: return erf(a);
    case TN_ADD: return a + b;
    case TN_SUBTRACT: return a - b;
    case TN_MULTIPLY: return a * b;
    case TN_DIVIDE: return a / b;
    case TN_MODULO: return fmod(a, b);
    case TN_POWER: return pow(a, b);
    case TN_MIN: return a < b || isnan(a) ? a : b;
    case TN_MAX: return a > b || isnan(a) ? a : b;
    default: return NAN;
    }
}

static uint64_t integer_power(uint64_t base, uint64_t exponent, bool is_signed) {
    if (is_signed && (int64_t)exponent < 0) {
        if (base == UINT64_MAX) return exponent & 1 ? base : 1;
        return base == 1;
    }
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

// On the bits of sign- or zero-extended operands, wrapping at 64 bits.
INLINE uint64_t apply_integer(tn_op op, uint64_t a, uint64_t b, bool is_signed, unsigned bits) {
    int64_t x = (int64_t)a, y = (int64_t)b;
    bool less = is_signed ? x < y : a < b;
    switch (op) {
    case TN_NEGATE: return -a;
    case TN_ABS: return is_signed && x < 0 ? -a : a;
    case TN_NOT: return ~a;
    case TN_ADD: return a + b;
    case TN_SUBTRACT: return a - b;
    case TN_MULTIPLY: return a * b;
    case TN_DIVIDE: return !b ? 0 : !is_signed ? a / b : y == -1 ? -a : (uint64_t)(x / y);
    case TN_MODULO: return !b ? 0 : !is_signed ? a % b : y == -1 ? 0 : (uint64_t)(x % y);
    case TN_POWER: return integer_power(a, b, is_signed);
    case TN_MIN: return less ? a : b;
    case TN_MAX: return less ? b : a;
    case TN_AND: return a & b;
    case TN_OR: return a | b;
    case TN_XOR: return a ^ b;
    case TN_SHIFT_LEFT: return b < bits ? a << b : 0;
    case TN_SHIFT_RIGHT:
        if (is_signed) return (uint64_t)(x >> (b < bits ? b : 63));
        return b < bits ? a >> b : 0;
    case TN_EQUAL: return a == b;
    case TN_LESS: return less;
    case TN_LESS_EQUAL: return less || a == b;
    default: return a;
    }
}

static tn_scalar integer(int64_t value) {
    return (tn_scalar){.integer = value};
}

static tn_type concrete(tn_type type) {
    return type == TN_INDEX ? TN_INT64 : type;
}

tn_scalar tn_apply_arithmetic(tn_op op, tn_type type, tn_scalar a, tn_scalar b) {
    if (type == TN_FLOAT32 || type == TN_FLOAT64) {
        if (op == TN_EQUAL) return integer(a.real == b.real);
        if (op == TN_LESS) return integer(a.real < b.real);
        if (op == TN_LESS_EQUAL) return integer(a.real <= b.real);
        double result = apply_real(op, a.real, b.real);
        return (tn_scalar){.real = type == TN_FLOAT32 ? (float)result : result};
    }
    if (type == TN_BOOL && op == TN_NOT) return integer(!a.integer);
    type = concrete(type);
    tn_scalar result = integer((int64_t)apply_integer(op, a.raw[0], b.raw[0],
                                                      tn_type_category(type) == TN_CATEGORY_SIGNED,
                                                      (unsigned)tn_type_bits(type)));
    return tn_type_bits(type) == 64 ? result : tn_cast_scalar(TN_INT64, result, type, false);
}

tn_scalar tn_identity_value(tn_op combine, tn_type type) {
    if (tn_is_float(type))
        return (tn_scalar){.real = combine == TN_MIN   ? INFINITY
                                   : combine == TN_MAX ? -INFINITY
                                                       : combine == TN_MULTIPLY};
    if (combine == TN_AND || (combine == TN_MIN && type == TN_UINT64))
        return tn_cast_scalar(TN_INT64, integer(-1), type, false);
    if (combine == TN_MIN) return integer(tn_integer_max(type));
    return integer(combine == TN_MAX ? tn_integer_min(type) : combine == TN_MULTIPLY);
}

static int64_t accumulate(tn_expr *x, int position, int64_t total, int64_t value) {
    if (x->op == TN_PRODUCT) return position ? tn_saturating_multiply(total, value) : value;
    return tn_saturating_add(position ? total : x->constant.integer,
                             tn_saturating_multiply(x->factors[position], value));
}

tn_scalar tn_apply(tn_expr *x, const tn_scalar *args) {
    int64_t total = 0;
    switch (x->op) {
    case TN_SUM:
    case TN_PRODUCT:
        for (int i = 0; i < x->count; i++) total = accumulate(x, i, total, args[i].integer);
        return integer(total);
    case TN_QUOTIENT: return integer(tn_floor_divide(args[0].integer, args[1].integer));
    case TN_REMAINDER:
        if (args[1].integer <= 0) return integer(0);
        total = args[0].integer % args[1].integer;
        return integer(total < 0 ? total + args[1].integer : total);
    case TN_CAST:
        return tn_cast_scalar(concrete(x->args[0]->type), args[0], concrete(x->type), false);
    case TN_NARROW: return tn_cast_scalar(x->type, args[0], (tn_type)x->detail, x->saturate);
    case TN_ENCODE:
        if (x->detail == TN_COMPLEX64) return args[0];
        return integer((int64_t)tn_encode_float((tn_type)x->detail, args[0].real, false));
    case TN_DECODE:
        if (x->detail == TN_COMPLEX64) return args[0];
        return (tn_scalar){.real = tn_decode_float((tn_type)x->detail, args[0].raw[0])};
    case TN_SELECT:
    case TN_CHOOSE: return args[args[0].integer ? 1 : 2];
    default: return tn_apply_arithmetic(x->op, x->args[0]->type, args[0], args[x->count - 1]);
    }
}

// ---- Many elements at once: the same operations, chosen outside the loop ----

#define EACH for (int64_t i = 0; i < count; i++)
#define OF(scalars) (scalars).at[i * (scalars).step]

INLINE void apply_to_reals(tn_op op, bool is_single, tn_scalars a, tn_scalars b, tn_scalar *results,
                           int count) {
    EACH {
        double result = apply_real(op, OF(a).real, OF(b).real);
        results[i].real = is_single ? (float)result : result;
    }
}

INLINE void apply_to_integers(tn_op op, tn_type type, tn_scalars a, tn_scalars b,
                              tn_scalar *results, int count) {
    bool is_signed = tn_type_category(type) == TN_CATEGORY_SIGNED;
    unsigned bits = (unsigned)tn_type_bits(type), spare = type == TN_BOOL ? 63 : 64 - bits;
    EACH {
        uint64_t high = apply_integer(op, OF(a).raw[0], OF(b).raw[0], is_signed, bits) << spare;
        results[i].integer = is_signed ? (int64_t)high >> spare : (int64_t)(high >> spare);
    }
}

// These two are false if they have no loop for it.
static bool apply_arithmetic_to_each(tn_op op, tn_type type, tn_scalars a, tn_scalars b,
                                     tn_scalar *results, int count) {
    bool reals = tn_is_float(type) && op != TN_EQUAL && op != TN_LESS && op != TN_LESS_EQUAL;
    if (!reals && !tn_is_integer(type) && (type != TN_BOOL || (op != TN_AND && op != TN_OR)))
        return false;
    switch (op) {
#define X(op, name, operands)                                                                      \
    case TN_##op:                                                                                  \
        if (reals)                                                                                 \
            apply_to_reals(TN_##op, type == TN_FLOAT32, a, b, results, count);                     \
        else                                                                                       \
            apply_to_integers(TN_##op, type, a, b, results, count);                                \
        return true;
        TN_ARITHMETIC(X)
#undef X
    default: return false;
    }
}

static bool cast_each(tn_type from, tn_type to, tn_scalars a, tn_scalar *results, int count) {
    if (tn_is_integer(from) && tn_is_integer(to)) {
        apply_to_integers(TN_OR, to, a, a, results, count);
    } else if (tn_is_float(from) && tn_is_float(to)) {
        EACH {
            double real = OF(a).real;
            results[i].real = isnan(real)        ? tn_cast_scalar(from, OF(a), to, false).real
                              : to == TN_FLOAT32 ? (float)real
                                                 : real;
        }
    } else if (tn_is_integer(from) && tn_type_bits(from) <= 32 && tn_is_float(to)) {
        EACH results[i].real = to == TN_FLOAT32 ? (float)OF(a).integer : (double)OF(a).integer;
    } else if (tn_is_float(from) && tn_is_integer(to)) {
        double least = (double)tn_integer_min(to), most = fmin((double)tn_integer_max(to), 0x1p53);
        EACH results[i].integer = OF(a).real >= least && OF(a).real <= most
                                      ? (int64_t)OF(a).real
                                      : tn_cast_scalar(from, OF(a), to, false).integer;
    } else {
        return false;
    }
    return true;
}

void tn_apply_to_each(tn_expr *x, const tn_scalars *args, tn_scalar *results, int count) {
    tn_type type = concrete(x->args[0]->type);
    if (x->op == TN_CAST
            ? cast_each(type, concrete(x->type), args[0], results, count)
            : apply_arithmetic_to_each(x->op, type, args[0], args[x->count - 1], results, count))
        return;
    if (x->op == TN_SELECT) {
        EACH results[i] = OF(args[OF(args[0]).integer ? 1 : 2]);
        return;
    }
    EACH {
        tn_scalar own[3] = {0};
        for (int k = 0; k < x->count; k++) own[k] = OF(args[k]);
        results[i] = tn_apply(x, own);
    }
}

tn_scalar tn_combine_each(tn_op op, tn_type type, tn_scalar total, tn_scalars terms, int count) {
    double real = total.real;
    if (type == TN_FLOAT64 && op == TN_ADD) {
        EACH real = apply_real(TN_ADD, real, OF(terms).real);
    } else if (type == TN_FLOAT64 && op == TN_MIN) {
        EACH real = apply_real(TN_MIN, real, OF(terms).real);
    } else if (type == TN_FLOAT64 && op == TN_MAX) {
        EACH real = apply_real(TN_MAX, real, OF(terms).real);
    } else {
        EACH total = tn_apply_arithmetic(op, type, total, OF(terms));
        return total;
    }
    return (tn_scalar){.real = real};
}

// ---- Symbolic expressions ----

// With no table of symbols, they take their hints, and all that is not symbolic takes a guess.
// A size that passes through many layers is exponential as a tree. Most are small, so values are
// remembered only once an evaluation has gone on for a while.
enum { FORGETFUL_STEPS = 64, MEMORIES = 1024 };

typedef struct evaluation {
    const int64_t *symbols;
    int steps;
    int owners[MEMORIES];     // an id, or -1
    int64_t values[MEMORIES]; // a number is all in a scalar's first word
} evaluation;

static tn_scalar evaluate(evaluation *e, tn_expr *x);

static tn_scalar compute(evaluation *e, tn_expr *x) {
    tn_scalar args[3];
    int64_t total = 0;
    switch (x->op) {
    case TN_CONSTANT: return x->constant;
    case TN_SYMBOL: return integer(e->symbols ? e->symbols[x->symbol->id] : x->symbol->hint);
    case TN_AXIS:
    case TN_CHECKED: return integer(evaluate(e, x->args[x->count - 1]).integer / 2);
    case TN_GIVEN:
    case TN_REDUCE:
    case TN_LOAD:
    case TN_LOAD_AT: return (tn_scalar){0};
    case TN_SUM:
    case TN_PRODUCT:
        for (int i = 0; i < x->count; i++)
            total = accumulate(x, i, total, evaluate(e, x->args[i]).integer);
        return integer(total);
    case TN_SELECT:
    case TN_CHOOSE: return evaluate(e, x->args[evaluate(e, x->args[0]).integer ? 1 : 2]);
    default:
        for (int i = 0; i < x->count; i++) args[i] = evaluate(e, x->args[i]);
        return tn_apply(x, args);
    }
}

static tn_scalar evaluate(evaluation *e, tn_expr *x) {
    if (!x->count || tn_type_bits(x->type) > 64) return compute(e, x);
    if (e->steps < FORGETFUL_STEPS && ++e->steps == FORGETFUL_STEPS)
        memset(e->owners, -1, sizeof e->owners);
    int place = x->id % MEMORIES;
    if (e->steps == FORGETFUL_STEPS && e->owners[place] == x->id) return integer(e->values[place]);
    tn_scalar value = compute(e, x);
    e->owners[place] = x->id;
    e->values[place] = value.integer;
    return value;
}

tn_scalar tn_evaluate(tn_expr *x, const int64_t *symbols) {
    evaluation e;
    e.symbols = symbols;
    e.steps = 0;
    return evaluate(&e, x);
}

int64_t tn_evaluate_size(tn_dim x, const int64_t *symbols) {
    return x->op == TN_CONSTANT ? x->constant.integer : tn_evaluate(x, symbols).integer;
}

int64_t tn_hint(tn_dim x) {
    const int64_t some_data = 32;
    if (!(x->holds & TN_HAS_LOAD)) return tn_evaluate(x, NULL).integer;
    return x->low > some_data ? x->low : x->high < some_data ? x->high : some_data;
}
