#include "backend/cuda/codes.h"

#include <math.h>

#include "ir/clamps.h"

// A small float plus this is rounded to a whole number, which is in the sum's low bits.
#define ROUNDER 0x1.8p23

const char *tn_ptx_type(tn_type type) {
    switch (type) {
    case TN_FLOAT32: return "tf32";
    case TN_FLOAT16: return "f16";
    case TN_BFLOAT16: return "bf16";
    case TN_INT8: return "s8";
    case TN_UINT8: return "u8";
    case TN_FLOAT8_E4M3FN: return "e4m3";
    default: return "e5m2";
    }
}

static bool is_byte(tn_type type) {
    return type == TN_INT8 || type == TN_UINT8;
}

static bool has_constant(tn_expr *x, tn_op op, double *constant) {
    if (x->op != op || x->type != TN_FLOAT32 || x->args[1]->op != TN_CONSTANT) return false;
    *constant = x->args[1]->constant.real;
    return true;
}

static tn_expr *plus(tn_expr *x, double constant) {
    return tn_add(x, tn_like(x, constant));
}

// ---- Whole numbers, as (x + ROUNDER) + (shift - ROUNDER) ----

typedef struct whole {
    tn_expr *raised; // x + ROUNDER
    double shift;
} whole;

static tn_expr *spell(whole w) {
    return plus(w.raised, w.shift - ROUNDER);
}

static bool read_whole(tn_expr *x, whole *w) {
    double constant;
    if (!has_constant(x, TN_ADD, &constant)) return false;
    tn_expr *raised = x->args[0];
    *w = (whole){raised, constant + ROUNDER};
    return fabs(w->shift) < 1 << 20 &&
           (raised->op == TN_DECODE || (raised->op == TN_ADD && tn_is(raised->args[1], ROUNDER)));
}

static tn_expr *real_byte(tn_expr *byte) {
    bool is_signed = byte->type == TN_INT8;
    tn_expr *rounder = tn_encode(tn_number(byte->ir, TN_FLOAT32, ROUNDER), TN_FLOAT32);
    tn_expr *bits = tn_cast(tn_cast(byte, TN_UINT8), TN_UINT32);
    bits = tn_binary(TN_XOR, bits, plus(rounder, is_signed ? 128 : 0));
    return spell((whole){tn_decode(bits, TN_FLOAT32), is_signed ? -128 : 0});
}

// ---- Scales ----

// Gathers constant factors, which moves a last bit.
static tn_expr *times(tn_expr *x, double factor) {
    double own, other;
    if (has_constant(x, TN_MULTIPLY, &own) && isnormal((float)(own * factor)))
        return tn_multiply(x->args[0], tn_like(x, own * factor));
    if (x->op == TN_MAX && tn_is(x->args[1], 0) && factor > 0)
        return tn_max(times(x->args[0], factor), x->args[1]);
    if (x->op == TN_ADD && has_constant(x->args[0], TN_MULTIPLY, &own) &&
        has_constant(x->args[1], TN_MULTIPLY, &other))
        return tn_add(times(x->args[0], factor), times(x->args[1], factor));
    return tn_multiply(x, tn_like(x, factor));
}

// Whether rounding x + shift is as good as rounding x first. The two differ at exact halves, if the
// shift is odd; and a scale that is no power of two has already moved those.
static bool may_shift_first(tn_expr *x, double shift) {
    double factor;
    if (x->op == TN_ADD || x->op == TN_MAX) x = x->args[0];
    return fmod(shift, 2) == 0 ||
           (has_constant(x, TN_MULTIPLY, &factor) && frexp(fabs(factor), &(int){0}) != 0.5);
}

// ---- Quantisers ----

// A clamp to 256 values is moved to start at 0, where one instruction does it and the rounding.
static tn_expr *rounded(tn_expr *clamp, double low, double high, bool exact) {
    tn_expr *x = clamp->args[0]->args[0];
    if (x->op == TN_MAX && tn_is(x->args[1], 0) && low >= 0) x = x->args[0];
    bool shifts = !exact && high - low == 255 && low == rint(low) && may_shift_first(x, low);
    double shift = shifts ? low : 0;
    x = tn_clamp(plus(x, -shift), tn_like(x, low - shift), tn_like(x, high - shift));
    return spell((whole){plus(x, ROUNDER), shift});
}

// Whether a cast to bytes changes no value of its argument, a quantiser's result.
static bool only_retypes(tn_expr *cast, whole *w, double *low, double *high) {
    return cast->op == TN_CAST && is_byte(cast->type) && read_whole(cast->args[0], w) &&
           w->raised->op == TN_ADD && tn_is_clamped(w->raised->args[0], low, high) &&
           *low + w->shift >= (double)tn_integer_min(cast->type) &&
           *high + w->shift <= (double)tn_integer_max(cast->type);
}

// For a table. The mask keeps even a NaN's within it.
static tn_dim as_index(whole w) {
    tn_expr *bits = tn_encode(w.raised, TN_FLOAT32);
    return tn_plus(tn_cast(tn_and(bits, tn_like(bits, 255)), TN_INDEX), (int64_t)w.shift);
}

static tn_expr *hasten(void *state, tn_expr *x) {
    bool exact = *(bool *)state;
    whole w;
    double low, high, constant;
    if (x->op == TN_CAST && x->type == TN_INDEX && only_retypes(x->args[0], &w, &low, &high) &&
        low == 0 && high == 255)
        return as_index(w);
    if (x->type != TN_FLOAT32 || !x->count || x->care == TN_EXACT) return x;
    tn_expr *first = x->args[0];
    if (x->op == TN_RINT && tn_is_clamped(first, &low, &high) && fmax(-low, high) < 1 << 20)
        return rounded(first, low, high, exact);
    if (x->op == TN_CAST && is_byte(first->type))
        return only_retypes(first, &w, &low, &high) ? first->args[0] : real_byte(first);
    if (exact && x->op == TN_MULTIPLY) return tn_with_care(x, TN_EXACT);
    if (!exact && has_constant(x, TN_DIVIDE, &constant) && isnormal((float)(1 / constant)))
        return times(first, 1 / constant);
    if (has_constant(x, TN_MULTIPLY, &constant)) return times(first, constant);
    if ((has_constant(x, TN_ADD, &constant) || has_constant(x, TN_SUBTRACT, &constant)) &&
        read_whole(first, &w) && constant == rint(constant) && fabs(constant) < 1 << 16)
        return spell((whole){w.raised, w.shift + (x->op == TN_ADD ? constant : -constant)});
    return x;
}

// ---- Sums of scaled bytes, as where a residual is added ----

// A byte's bits, read as a float, are the byte times 2^-149. So such a sum needs no conversions if
// it is taken this much too small, and scaled up at the end.
#define SHRINKAGE 0x1p-39

typedef struct byte_sum {
    tn_expr *bytes[2]; // as such floats
    double factors[2], constant;
    int count;
} byte_sum;

static tn_expr *tiny_byte(tn_expr *raised) {
    tn_expr *rounder = tn_encode(tn_like(raised, ROUNDER), TN_FLOAT32);
    return tn_decode(tn_subtract(tn_encode(raised, TN_FLOAT32), rounder), TN_FLOAT32);
}

// With a large factor, the zero points would cancel too many bits.
static bool add_byte(whole w, double factor, byte_sum *sum) {
    double low, high;
    bool is_full = w.raised->op == TN_DECODE ||
                   (tn_is_clamped(w.raised->args[0], &low, &high) && low == 0 && high == 255);
    if (!is_full || sum->count == TN_COUNT(sum->bytes) || fabs(w.shift) > 255 ||
        !(fabs(factor) <= 4 && fabs(factor) >= 0x1p-20))
        return false;
    sum->bytes[sum->count] = tiny_byte(w.raised);
    sum->factors[sum->count++] = factor;
    sum->constant += factor * w.shift;
    return true;
}

static bool add_scaled(tn_expr *x, double factor, byte_sum *sum) {
    whole w;
    double own;
    if (read_whole(x, &w)) return add_byte(w, factor, sum);
    if (has_constant(x, TN_MULTIPLY, &own)) return add_scaled(x->args[0], factor * own, sum);
    if (x->op == TN_ADD)
        return add_scaled(x->args[0], factor, sum) && add_scaled(x->args[1], factor, sum);
    if (x->op != TN_CONSTANT) return false;
    sum->constant += factor * x->constant.real;
    return fabs(factor * x->constant.real) <= 256;
}

tn_expr *tn_with_tiny_bytes(tn_expr *epilogue, tn_type output) {
    byte_sum sum = {0};
    if (!is_byte(output) || !add_scaled(epilogue, 1, &sum) || sum.count < 2) return epilogue;
    tn_expr *total = tn_like(epilogue, sum.constant * SHRINKAGE);
    for (int i = 0; i < sum.count; i++)
        total = tn_add(
            tn_multiply(sum.bytes[i], tn_like(total, sum.factors[i] * SHRINKAGE * 0x1p149)), total);
    return tn_multiply(total, tn_like(total, 1 / SHRINKAGE));
}

// ---- Epilogues ----

tn_expr *tn_code_epilogue(tn_expr *body, tn_type output, bool exact) {
    body = tn_rewrite(body, 0, hasten, &exact);
    if (output == TN_FLOAT8_E4M3FN && body->op == TN_NARROW && body->saturate) return body->args[0];
    if (!is_byte(output)) return body;
    whole w;
    double low, high, inner;
    if (body->type != output || !only_retypes(body, &w, &low, &high))
        return real_byte(tn_cast(body, output));
    if (exact || high - low < 255 || fmod(w.shift, 2) != 0) return body->args[0];
    tn_expr *x = w.raised->args[0]->args[0]->args[0];
    bool joins = has_constant(x, TN_ADD, &inner) && fabs(inner) <= 255 && inner == rint(inner);
    return joins ? plus(x->args[0], inner + w.shift) : plus(x, w.shift);
}

tn_expr *tn_with_given_bytes(tn_printer *p, tn_expr *epilogue, tn_expr *residual) {
    tn_type storage = residual->value->storage;
    tn_expr *bits = tn_given(p->ir, TN_UINT32);
    const char *above = "0"; // the bits above the byte's
    if (tn_is_float(storage)) {
        epilogue = tn_replace(epilogue, residual, tn_decode(tn_cast(bits, TN_UINT8), storage));
    } else if (residual->type == storage) {
        tn_expr *raised = real_byte(residual)->args[0], *given = tn_decode(bits, TN_FLOAT32);
        tn_expr *tiny = tn_replace(epilogue, tiny_byte(raised), given);
        if (tiny == epilogue) above = "0x4b400000";
        epilogue = tiny == epilogue ? tn_replace(epilogue, raised, given) : tiny;
    }
    tn_bind(p, bits,
            tn_format(p->ir->arena, "tn_pick_bytes(residual[lane]%s, %s, 0x7650 + lane)",
                      storage == TN_INT8 ? " ^ 0x8080" : "", above));
    return epilogue;
}

static tn_expr *round_at_once(void *state, tn_expr *x) {
    (void)state;
    double constant, low, high;
    if (!has_constant(x, TN_ADD, &constant) || constant != ROUNDER ||
        !tn_is_clamped(x->args[0], &low, &high) || low != 0 || high != 255)
        return x;
    tn_expr *byte = tn_cast(tn_cast(tn_unary(TN_RINT, x->args[0]), TN_UINT8), TN_UINT32);
    return tn_decode(tn_add(byte, tn_encode(x->args[1], TN_FLOAT32)), TN_FLOAT32);
}

tn_expr *tn_with_quick_rounding(tn_expr *epilogue) {
    return tn_rewrite(epilogue, 0, round_at_once, NULL);
}
