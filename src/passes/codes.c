#include "passes/codes.h"

#include <math.h>

enum { MOST_MAPS = 64 }; // that one reading looks into

static bool is_code_type(tn_type type) {
    return (tn_is_integer(type) || tn_is_float(type)) && tn_type_bits(type) <= 8 &&
           type != TN_FLOAT8_E8M0;
}

static tn_codes bare(tn_type type, tn_expr *code) {
    if (tn_is_integer(type)) code = tn_cast(code, TN_INT32);
    return (tn_codes){type, code, tn_like(code, 0), .scale = tn_number(code->ir, TN_FLOAT32, 1)};
}

static bool looks_up_level(tn_expr *load) {
    const tn_value *x = load->value;
    return x->constant && load->type == TN_FLOAT32 && x->shape.rank == 1 &&
           tn_is(x->shape.at[0], TN_LEVEL_COUNT) && load->args[0]->holds & TN_HAS_LOAD;
}

// x as int32, if it is a small whole number by its form. Else NULL.
static tn_expr *whole_number(tn_expr *x) {
    if (x->op == TN_CONSTANT && tn_is_float(x->type) && x->constant.real != rint(x->constant.real))
        return NULL;
    if (x->op == TN_CAST) x = x->args[0];
    if (x->op != TN_CONSTANT && !tn_is_integer(x->type)) return NULL;
    x = tn_cast(x, TN_INT64);
    return x->low >= -255 && x->high <= 255 ? tn_cast(x, TN_INT32) : NULL;
}

static bool read_codes(tn_expr *x, int *budget, tn_codes *codes);

static bool read_shifted(tn_expr *x, int *budget, tn_codes *codes) {
    tn_expr *shift = whole_number(x->args[1]);
    bool is_offset = !shift && x->op == TN_SUBTRACT && x->type == TN_FLOAT32;
    if (!(shift || is_offset) || !read_codes(x->args[0], budget, codes) ||
        !tn_is_integer(codes->type) || codes->table || codes->offset || !tn_is(codes->scale, 1))
        return false;
    if (is_offset)
        codes->offset = x->args[1];
    else
        codes->zero = tn_binary(x->op == TN_ADD ? TN_SUBTRACT : TN_ADD, codes->zero, shift);
    return true;
}

static bool read_scaled(tn_expr *x, int *budget, tn_codes *codes) {
    for (int side = 0; x->type == TN_FLOAT32 && side <= (x->op == TN_MULTIPLY); side++) {
        if (!read_codes(x->args[side], budget, codes)) continue;
        codes->scale = tn_binary(x->op, codes->scale, x->args[1 - side]);
        return true;
    }
    return false;
}

// A parameter stays behind a condition that may guard its loads.
static tn_expr *guarded(tn_expr *condition, tn_expr *parameter) {
    if (!(parameter->axes & condition->axes)) return parameter;
    return tn_choose(condition, parameter, tn_like(parameter, 0));
}

// A constant as one of these codes, as a zero point is where it pads them. Else NULL.
static tn_expr *as_code(tn_expr *x, const tn_codes *codes) {
    if (x->op != TN_CONSTANT || !tn_is_integer(codes->type) || codes->table || codes->offset ||
        !tn_is(codes->zero, 0) || !tn_is(codes->scale, 1))
        return NULL;
    x = whole_number(x);
    return x && x->low >= tn_integer_min(codes->type) && x->high <= tn_integer_max(codes->type)
               ? x
               : NULL;
}

static bool read_chosen(tn_expr *x, int *budget, tn_codes *codes) {
    tn_expr *condition = x->args[0];
    if (!read_codes(x->args[1], budget, codes)) return false;
    if (tn_is(x->args[2], 0) && !codes->table) {
        codes->zero = guarded(condition, codes->zero);
        codes->scale = guarded(condition, codes->scale);
        codes->code = tn_choose(condition, codes->code, codes->zero);
        if (codes->offset)
            codes->offset = tn_choose(condition, codes->offset, tn_like(codes->offset, 0));
        return true;
    }
    tn_expr *padding = as_code(x->args[2], codes);
    if (padding) {
        codes->code = tn_choose(condition, codes->code, padding);
        return true;
    }
    tn_codes other;
    if (!read_codes(x->args[2], budget, &other) || other.type != codes->type ||
        other.table != codes->table || !other.offset != !codes->offset)
        return false;
    codes->rounded |= other.rounded;
    codes->code = tn_choose(condition, codes->code, other.code);
    codes->zero = tn_choose(condition, codes->zero, other.zero);
    codes->scale = tn_choose(condition, codes->scale, other.scale);
    if (other.offset) codes->offset = tn_choose(condition, codes->offset, other.offset);
    return true;
}

static bool read_codes(tn_expr *x, int *budget, tn_codes *codes) {
    switch (x->op) {
    case TN_LOAD:
        if (is_code_type(x->value->type)) {
            *codes = bare(x->value->type, x);
            return true;
        }
        if (looks_up_level(x)) {
            *codes = bare(TN_UINT4, x->args[0]);
            codes->table = x->value;
            return true;
        }
        return tn_is_map(x->value) && !(x->value->producer->body->holds & TN_HAS_REDUCE) &&
               (*budget)-- > 0 && read_codes(tn_inline(x->value, tn_load_index(x)), budget, codes);
    case TN_DECODE:
    case TN_NARROW:
        if (is_code_type((tn_type)x->detail)) {
            *codes = bare((tn_type)x->detail, x);
            return true;
        }
        // Rounding to 16 bits only loses what a product of codes keeps.
        if (x->op != TN_NARROW || tn_type_bits((tn_type)x->detail) != 16 ||
            !read_codes(x->args[0], budget, codes))
            return false;
        codes->rounded = true;
        return true;
    case TN_CAST:
        return (x->type == TN_FLOAT32 || x->type == TN_INT32) && tn_is_integer(x->args[0]->type) &&
               (x->args[0]->op == TN_LOAD || x->args[0]->type == TN_INT32) &&
               read_codes(x->args[0], budget, codes);
    case TN_ADD:
    case TN_SUBTRACT: return tn_type_bits(x->type) == 32 && read_shifted(x, budget, codes);
    case TN_MULTIPLY:
    case TN_DIVIDE: return read_scaled(x, budget, codes);
    case TN_SELECT:
    case TN_CHOOSE: return read_chosen(x, budget, codes);
    default: return false;
    }
}

bool tn_read_weights(tn_value *x, tn_codes *codes) {
    int budget = MOST_MAPS;
    return read_codes(tn_load(x, tn_axes(x->shape)), &budget, codes);
}

bool tn_read_codes(tn_value *x, tn_codes *codes) {
    return tn_read_weights(x, codes) && !codes->table && !codes->offset;
}
