// Each spelling here means what ir/evaluate.c says, for all operands: integers wrap through
// unsigned arithmetic, and nothing traps.
#include "backend/source/spelling.h"

#include <math.h>

#include "ir/clamps.h"

#define FORMAT(...) tn_format(arena, __VA_ARGS__)

const char *tn_c_type(tn_type type) {
    if (type == TN_INDEX) return "tn_index";
    switch (tn_compute_type(type)) {
    case TN_BOOL: return "tn_bool";
    case TN_INT8: return "signed char";
    case TN_UINT8: return "unsigned char";
    case TN_INT16: return "short";
    case TN_UINT16: return "unsigned short";
    case TN_INT32: return "int";
    case TN_UINT32: return "unsigned";
    case TN_INT64: return "long long";
    case TN_FLOAT32: return "float";
    case TN_FLOAT64: return "double";
    default: return tn_type_bits(type) == 64 ? "unsigned long long" : "tn_bits128";
    }
}

const char *tn_c_storage(tn_type type) {
    bool is_signed = tn_type_category(type) == TN_CATEGORY_SIGNED;
    if (type == TN_FLOAT32) return "tn_stored_float32";
    if (type == TN_FLOAT64) return "tn_stored_float64";
    switch (tn_type_bits(type)) {
    case 8: return is_signed ? "tn_stored_int8" : "tn_stored_uint8";
    case 16: return is_signed ? "tn_stored_int16" : "tn_stored_uint16";
    case 32: return is_signed ? "tn_stored_int32" : "tn_stored_uint32";
    case 64: return is_signed ? "tn_stored_int64" : "tn_stored_uint64";
    case 128: return "tn_stored_bits128";
    default: return "tn_stored_uint8";
    }
}

const char *tn_literal(tn_expr *x) {
    tn_arena *arena = x->ir->arena;
    long long integer = x->constant.integer;
    unsigned long long bits = x->constant.raw[0];
    double real = x->constant.real;
    if (tn_is_float(x->type)) {
        if (isfinite(real)) return FORMAT("(%a%s)", real, x->type == TN_FLOAT32 ? "f" : "");
        return FORMAT("((%s)%s)", tn_c_type(x->type),
                      isnan(real) ? "TN_NAN"
                      : real < 0  ? "-TN_INFINITY"
                                  : "TN_INFINITY");
    }
    if (tn_type_bits(x->type) == 128)
        return FORMAT("tn_make_bits128(%lluull, %lluull)", bits,
                      (unsigned long long)x->constant.raw[1]);
    if (integer <= INT32_MIN || integer > INT32_MAX)
        return FORMAT("((%s)%lluull)", tn_c_type(x->type), bits);
    if (x->type == TN_INDEX) return FORMAT(integer < 0 ? "(%lld)" : "%lld", integer);
    return FORMAT("((%s)%lld)", tn_c_type(x->type), integer);
}

static const char *infix(tn_op op) {
    switch (op) {
    case TN_ADD: return "+";
    case TN_SUBTRACT: return "-";
    case TN_MULTIPLY: return "*";
    case TN_DIVIDE: return "/";
    case TN_MODULO: return "%";
    case TN_AND: return "&";
    case TN_OR: return "|";
    case TN_XOR: return "^";
    case TN_EQUAL: return "==";
    case TN_LESS: return "<";
    case TN_LESS_EQUAL: return "<=";
    default: return NULL;
    }
}

// Whether scalar.h has it for float32.
static bool has_own_function(tn_op op) {
    return (op >= TN_EXP && op <= TN_COS) || op == TN_ATAN || op == TN_TANH || op == TN_ERF ||
           op == TN_MIN || op == TN_MAX;
}

// A sum, such as a sigmoid's or a softmax's, is taken to have a reciprocal that a float holds.
static bool is_moderate(tn_expr *divisor) {
    return (divisor->op == TN_ADD && divisor->args[1]->op == TN_CONSTANT) ||
           (divisor->op == TN_REDUCE && divisor->detail == TN_ADD);
}

static const char *float_text(tn_arena *arena, tn_op op, tn_type type, tn_care care, const char *a,
                              const char *b) {
    bool single = type == TN_FLOAT32;
    const char *name = op == TN_ABS ? "fabs" : op == TN_MODULO ? "fmod" : tn_op_name(op);
    const char *operands = b ? FORMAT("%s, %s", a, b) : a;
    if (op == TN_NEGATE) return FORMAT("-%s", a);
    if (care == TN_ROUGH) return FORMAT("tn_rough_%s(%s)", name, operands);
    if (care == TN_EXACT && op == TN_MULTIPLY) return FORMAT("tn_exact_multiply(%s)", operands);
    if (op != TN_MODULO && infix(op)) return FORMAT("%s %s %s", a, infix(op), b);
    if (care == TN_EXACT)
        return b ? FORMAT("(float)%s((double)%s, (double)%s)", name, a, b)
                 : FORMAT("(float)%s((double)%s)", name, a);
    if ((op == TN_MIN || op == TN_MAX) && !single)
        return FORMAT("%s %s %s || %s != %s ? %s : %s", a, op == TN_MIN ? "<" : ">", b, a, a, a, b);
    return single && has_own_function(op) ? FORMAT("tn_%s(%s)", name, operands)
                                          : FORMAT("%s%s(%s)", name, single ? "f" : "", operands);
}

static const char *integer_text(tn_arena *arena, tn_op op, tn_type type, const char *a,
                                const char *b) {
    bool is_index = type == TN_INDEX,
         is_signed = is_index || tn_type_category(type) == TN_CATEGORY_SIGNED;
    int bits = is_index ? 64 : tn_type_bits(type);
    const char *own = tn_c_type(type), *modular = bits == 64 ? "unsigned long long" : "unsigned";
    const char *negated = FORMAT("(%s)(0 - (%s)%s)", own, modular, a);
    switch (op) {
    case TN_NEGATE: return negated;
    case TN_ABS: return FORMAT("%s < 0 ? %s : %s", a, negated, a);
    case TN_NOT: return type == TN_BOOL ? FORMAT("!%s", a) : FORMAT("(%s)~%s", own, a);
    case TN_ADD:
    case TN_SUBTRACT:
    case TN_MULTIPLY:
        if (type == TN_BOOL) return FORMAT("(%s %s %s) != 0", a, infix(op), b);
        return FORMAT("(%s)((%s)%s %s (%s)%s)", own, modular, a, infix(op), modular, b);
    case TN_DIVIDE:
    case TN_MODULO:
        if (!is_signed) return FORMAT("(%s)(%s == 0 ? 0 : %s %s %s)", own, b, a, infix(op), b);
        return FORMAT("(%s)(%s == 0 ? 0 : %s == -1 ? %s : %s %s %s)", own, b, b,
                      op == TN_DIVIDE ? negated : "0", a, infix(op), b);
    case TN_POWER:
        return FORMAT("(%s)tn_power_%s(%s, %s)", own, is_signed ? "signed" : "unsigned", a, b);
    case TN_MIN: return FORMAT("%s < %s ? %s : %s", a, b, a, b);
    case TN_MAX: return FORMAT("%s > %s ? %s : %s", a, b, a, b);
    case TN_SHIFT_LEFT:
        return FORMAT("(%s)((%s)%s < %d ? (%s)%s << %s : 0)", own, modular, b, bits, modular, a, b);
    case TN_SHIFT_RIGHT:
        return FORMAT("(%s)((%s)%s < %d ? %s >> %s : %s)", own, modular, b, bits, a, b,
                      is_signed ? FORMAT("%s >> %d", a, bits - 1) : "0");
    default: return FORMAT("%s %s %s", a, infix(op), b);
    }
}

const char *tn_combine_text(tn_printer *p, tn_op op, tn_type type, const char *a, const char *b) {
    tn_arena *arena = p->ir->arena;
    return FORMAT("(%s)", tn_is_float(type) ? float_text(arena, op, type, TN_USUAL, a, b)
                                            : integer_text(arena, op, type, a, b));
}

static const char *sum_text(tn_expr *x, const char *const *args) {
    tn_text text = {.arena = x->ir->arena};
    for (int i = 0; i < x->count; i++) {
        tn_print(&text, "%s%s", i ? " + " : "", args[i]);
        if (x->factors[i] != 1) tn_print(&text, " * %s", tn_literal(tn_size(x->ir, x->factors[i])));
    }
    if (x->constant.integer)
        tn_print(&text, " + %s", tn_literal(tn_size(x->ir, x->constant.integer)));
    return text.bytes;
}

static const char *division_text(const tn_printer *p, tn_expr *x, const char *a, const char *b) {
    tn_arena *arena = p->ir->arena;
    // It may have been hoisted out of a loop that a divisor of zero leaves empty.
    if (x->args[1]->low < 1) b = FORMAT("(%s > 0 ? %s : 1)", b, b);
    if (x->args[0]->low < 0) return FORMAT("tn_%s(%s, %s)", tn_op_name(x->op), a, b);
    const char *natural = p->wide ? "unsigned long long" : "unsigned";
    return FORMAT("(tn_index)((%s)%s %s (%s)%s)", natural, a, x->op == TN_QUOTIENT ? "/" : "%",
                  natural, b);
}

static bool has_modest_constant(tn_expr *x, tn_op op) {
    return x->op == op && x->args[1]->op == TN_CONSTANT && fabs(x->args[1]->constant.real) < 1e9;
}

// Whether a float is clamped, and at most rounded and shifted after that, as a quantiser's is.
static bool fits_an_int(tn_expr *x) {
    if (has_modest_constant(x, TN_ADD)) x = x->args[0];
    if (x->op == TN_RINT) x = x->args[0];
    return has_modest_constant(x, TN_MIN) && has_modest_constant(x->args[0], TN_MAX);
}

static bool keeps_its_value(tn_expr *cast) {
    tn_expr *x = cast->args[0];
    double least = (double)tn_integer_min(cast->type), most = (double)tn_integer_max(cast->type);
    if (!tn_is_float(x->type))
        return x->type == TN_INT32 && (double)x->low >= least && (double)x->high <= most;
    double low, high, shift = has_modest_constant(x, TN_ADD) ? x->args[1]->constant.real : 0;
    if (has_modest_constant(x, TN_ADD)) x = x->args[0];
    return x->op == TN_RINT && tn_is_clamped(x->args[0], &low, &high) &&
           floor(low) + shift >= least && ceil(high) + shift <= most;
}

// One narrow variable would have a C compiler take several vectors of floats at a time.
tn_type tn_variable_type(const tn_printer *p, tn_expr *x) {
    bool is_word = p->dialect == TN_DIALECT_C && x->op == TN_CAST && x->type != TN_INDEX &&
                   tn_is_integer(x->type) && tn_type_bits(x->type) < 32 && keeps_its_value(x);
    return is_word ? TN_INT32 : x->type;
}

static const char *cast_text(const tn_printer *p, tn_expr *x, const char *a) {
    tn_arena *arena = x->ir->arena;
    tn_expr *source = x->args[0];
    // A GPU converts bytes at an eighth of the rate at which it adds. 0x4b400000 is 1.5 * 2^23.
    if (p->dialect == TN_DIALECT_CUDA && x->type == TN_FLOAT32 && tn_is_integer(source->type) &&
        tn_type_bits(source->type) == 8)
        return FORMAT("tn_float32_to_float(0x4b400000 + %s) - 0x1.8p23f", a);
    const char *type = tn_c_type(tn_variable_type(p, x));
    if (!tn_is_float(source->type) || tn_is_float(x->type)) return FORMAT("(%s)%s", type, a);
    // That leaves only NaN to take care of, and vectors can.
    if (fits_an_int(source)) return FORMAT("(%s)(int)(%s == %s ? %s : 0)", type, a, a, a);
    return FORMAT("(%s)tn_truncate%s(%s)", type, x->type == TN_UINT64 ? "_unsigned" : "", a);
}

static const char *encoded(tn_arena *arena, tn_type type, const char *a) {
    return type == TN_COMPLEX64 ? a : FORMAT("tn_float_to_%s(%s)", tn_type_name(type), a);
}

static const char *decoded(tn_arena *arena, tn_type type, const char *a) {
    return type == TN_COMPLEX64 ? a : FORMAT("tn_%s_to_float(%s)", tn_type_name(type), a);
}

// The low bits of an integer, as a packed type's value.
static const char *wrapped(tn_arena *arena, tn_type type, const char *a) {
    int size = 1 << tn_type_bits(type), offset = (int)-tn_integer_min(type);
    return FORMAT("(%s)(((%s + %d) & %d) - %d)", tn_c_type(type), a, offset, size - 1, offset);
}

static const char *narrow_text(tn_expr *x, const char *a) {
    tn_arena *arena = x->ir->arena;
    tn_type type = (tn_type)x->detail;
    if (!tn_is_float(type)) return wrapped(arena, type, a);
    if (x->saturate && type == TN_FLOAT8_E4M3FN)
        return decoded(arena, type, FORMAT("tn_nearest_float8_e4m3fn(%s)", a));
    if (x->saturate) {
        double largest = tn_float_max(type);
        a = FORMAT("tn_min(%s, %af)", a, largest);
        a = type == TN_FLOAT8_E8M0 ? FORMAT("(%s == 0 ? 0x1p-127f : %s)", a, a)
                                   : FORMAT("tn_max(%s, %af)", a, -largest);
    }
    if (tn_type_bits(type) == 16 && x->type == TN_FLOAT32 && x->axes & TN_GIVEN_BIT)
        a = FORMAT("tn_awaited(%s)", a);
    return decoded(arena, type, encoded(arena, type, a));
}

static bool is_plain(tn_expr *x, tn_op op) {
    return x->op == op && x->type == TN_FLOAT32 && x->care != TN_EXACT;
}

// Constants come second in a sum or a product.
static bool is_gelu_curve(tn_expr *x, tn_expr *operand, tn_expr **gain) {
    if (!is_plain(x, TN_ADD) || !tn_is(x->args[1], 1) || x->args[0]->op != TN_ERF ||
        x->args[0]->care != TN_ROUGH)
        return false;
    tn_expr *scaled = x->args[0]->args[0];
    if (!is_plain(scaled, TN_MULTIPLY) || scaled->args[0] != operand) return false;
    *gain = scaled->args[1];
    return (*gain)->op == TN_CONSTANT && (*gain)->constant.real > 0.5 && (*gain)->constant.real < 1;
}

// Exporters multiply the three factors in any order.
bool tn_is_rough_gelu(tn_expr *x, tn_expr **operand, tn_expr **gain) {
    for (int side = 0; side < 2 && is_plain(x, TN_MULTIPLY); side++) {
        tn_expr *pair = x->args[side];
        if (!is_plain(pair, TN_MULTIPLY)) continue;
        tn_expr *factors[] = {pair->args[0], pair->args[1], x->args[1 - side]};
        for (int i = 0; i < 6; i++) {
            int half = i / 2, own = (half + 1 + i % 2) % 3;
            *operand = factors[own];
            if (tn_is(factors[half], 0.5) && is_gelu_curve(factors[3 - half - own], *operand, gain))
                return true;
        }
    }
    return false;
}

bool tn_is_byte_quantizer(tn_expr *x, tn_expr **steps, tn_expr **zero) {
    if (x->op != TN_CAST || (x->type != TN_INT8 && x->type != TN_UINT8) ||
        x->args[0]->type != TN_FLOAT32)
        return false;
    tn_expr *sum = x->args[0];
    bool shifts = has_modest_constant(sum, TN_ADD);
    tn_expr *whole = shifts ? sum->args[0] : sum;
    double low, high, shift = shifts ? sum->args[1]->constant.real : 0;
    if (whole->op != TN_RINT || !tn_is_clamped(whole->args[0], &low, &high)) return false;
    *steps = whole->args[0]->args[0]->args[0];
    *zero = tn_like(sum, shift);
    return shift == rint(shift) && fabs(shift) <= 255 &&
           low + shift == (double)tn_integer_min(x->type) &&
           high + shift == (double)tn_integer_max(x->type);
}

// Zero is left out, since it has two signs.
static bool is_bounded_by_a_number(tn_expr *x) {
    return (x->op == TN_MIN || x->op == TN_MAX) && x->args[1]->op == TN_CONSTANT &&
           fabs(x->args[1]->constant.real) > 0;
}

const char *tn_spell(const tn_printer *p, tn_expr *x, const char *const *args) {
    tn_arena *arena = p->ir->arena;
    const char *a = args[0], *b = x->count > 1 ? args[1] : NULL;
    switch (x->op) {
    case TN_SUM: return sum_text(x, args);
    case TN_PRODUCT:
        for (int i = 1; i < x->count; i++) a = FORMAT("%s * %s", a, args[i]);
        return a;
    case TN_QUOTIENT:
    case TN_REMAINDER: return division_text(p, x, a, b);
    case TN_CAST: return cast_text(p, x, a);
    case TN_NARROW: return narrow_text(x, a);
    case TN_ENCODE: return encoded(arena, (tn_type)x->detail, a);
    case TN_DECODE: return decoded(arena, (tn_type)x->detail, a);
    case TN_SELECT: return FORMAT("%s ? %s : %s", a, b, args[2]);
    default: break;
    }
    tn_type type = x->args[0]->type;
    if (x->op == TN_DIVIDE && x->care == TN_ROUGH && !is_moderate(x->args[1]))
        return FORMAT("tn_full_range_divide(%s, %s)", a, b);
    // The compiler cannot know that a bound which is passed to the kernel is no NaN, and GCC 12
    // leaves a loop scalar over the test for that.
    if (p->dialect == TN_DIALECT_C && type == TN_FLOAT32 && is_bounded_by_a_number(x))
        return FORMAT("%s %c %s ? %s : %s", b, x->op == TN_MIN ? '<' : '>', a, b, a);
    if (tn_is_float(type)) return float_text(arena, x->op, type, x->care, a, b);
    bool plain_division = (x->op == TN_DIVIDE || x->op == TN_MODULO) && x->args[1]->low > 0;
    if (plain_division) return FORMAT("(%s)(%s %s %s)", tn_c_type(type), a, infix(x->op), b);
    return integer_text(arena, x->op, type, a, b);
}

static bool is_narrow_float(tn_type type) {
    return tn_is_float(type) && tn_type_bits(type) < 32;
}

const char *tn_to_storage(tn_printer *p, const tn_value *value, const char *text) {
    tn_arena *arena = p->ir->arena;
    if (is_narrow_float(value->storage)) return encoded(arena, value->storage, text);
    return tn_type_bits(value->storage) == 128
               ? text
               : FORMAT("(%s)%s", tn_c_storage(value->storage), text);
}

const char *tn_from_storage(tn_printer *p, tn_type storage, const char *text) {
    tn_arena *arena = p->ir->arena;
    if (is_narrow_float(storage)) return decoded(arena, storage, text);
    if (tn_type_bits(storage) < 8) return wrapped(arena, storage, text);
    return storage == TN_BOOL ? FORMAT("(%s != 0)", text) : text;
}
