#include "backend/cuda/codes.h"

#include <math.h>

#include "ir/clamps.h"

// A small float plus this is rounded to a whole number, which is in the sum's low bits.
#define ROUNDER 0x1.8p23

const char *tn_ptx_type(tn_type type) {
    switch (type) {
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

// (x + ROUNDER) + shift - ROUNDER, which every rounded number and every byte becomes below.
typedef struct whole {
    tn_expr *raised; // x + ROUNDER
    double shift;
} whole;

static tn_expr *spell(whole w) {
    return tn_add(w.raised, tn_like(w.raised, w.shift - ROUNDER));
}

static bool read_whole(tn_expr *x, whole *w) {
    if (x->op != TN_ADD || x->type != TN_FLOAT32 || x->args[1]->op != TN_CONSTANT) return false;
    tn_expr *raised = x->args[0];
    *w = (whole){raised, x->args[1]->constant.real + ROUNDER};
    return fabs(w->shift) < 1 << 20 &&
           (raised->op == TN_DECODE || (raised->op == TN_ADD && tn_is(raised->args[1], ROUNDER)));
}

static tn_expr *real_byte(tn_expr *byte) {
    bool is_signed = byte->type == TN_INT8;
    tn_expr *rounder = tn_encode(tn_number(byte->ir, TN_FLOAT32, ROUNDER), TN_FLOAT32);
    tn_expr *bits = tn_cast(tn_cast(byte, TN_UINT8), TN_UINT32);
    bits = tn_binary(TN_XOR, bits, tn_add(rounder, tn_like(rounder, is_signed ? 128 : 0)));
    return spell((whole){tn_decode(bits, TN_FLOAT32), is_signed ? -128 : 0});
}

// Whether a cast to bytes changes no value of its argument, a quantiser's result.
static bool only_retypes(tn_expr *cast) {
    whole w;
    double low, high;
    return cast->op == TN_CAST && is_byte(cast->type) && read_whole(cast->args[0], &w) &&
           w.raised->op == TN_ADD && tn_is_clamped(w.raised->args[0], &low, &high) &&
           low + w.shift >= (double)tn_integer_min(cast->type) &&
           high + w.shift <= (double)tn_integer_max(cast->type);
}

static tn_expr *hasten(void *state, tn_expr *x) {
    (void)state;
    whole w;
    double low, high;
    if (x->type != TN_FLOAT32 || !x->count) return x;
    tn_expr *first = x->args[0];
    if (x->op == TN_RINT && tn_is_clamped(first, &low, &high) && fmax(-low, high) < 1 << 20)
        return spell((whole){tn_add(first, tn_like(x, ROUNDER)), 0});
    if (x->op == TN_CAST && is_byte(first->type))
        return only_retypes(first) ? first->args[0] : real_byte(first);
    if (x->count != 2 || x->args[1]->op != TN_CONSTANT) return x;
    double constant = x->args[1]->constant.real;
    // The sums were not rounded as a float product's are, so a last bit here decides nothing.
    if (x->op == TN_DIVIDE && x->care != TN_EXACT && isnormal((float)(1 / constant)))
        return tn_multiply(first, tn_like(x, 1 / constant));
    if ((x->op == TN_ADD || x->op == TN_SUBTRACT) && read_whole(first, &w) &&
        constant == rint(constant) && fabs(constant) < 1 << 16)
        return spell((whole){w.raised, w.shift + (x->op == TN_ADD ? constant : -constant)});
    return x;
}

tn_expr *tn_code_epilogue(tn_expr *body, tn_type output) {
    body = tn_rewrite(body, 0, hasten, NULL);
    if (output == TN_FLOAT8_E4M3FN && body->op == TN_NARROW && body->saturate) return body->args[0];
    if (!is_byte(output)) return body;
    whole w;
    if (only_retypes(body) && read_whole(body->args[0], &w))
        return tn_add(w.raised, tn_like(w.raised, w.shift));
    return tn_decode(tn_cast(tn_cast(body, TN_UINT8), TN_UINT32), TN_FLOAT32);
}
