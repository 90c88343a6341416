// Operators on the bits of elements.
#include "ops/lowering.h"

static void lower_bit_cast(tn_lowering *op) {
    tn_value *x = input(op, 0);
    tn_type type = type_attribute(op, "to", TN_UNDEFINED);
    if (tn_type_bits(type) != tn_type_bits(x->type) || type == TN_STRING || x->type == TN_STRING)
        fail(op, "BitCast cannot read %s as %s", tn_type_name(x->type), tn_type_name(type));
    output(op, 0,
           x->type == type
               ? x
               : tn_map(type, x->shape, tn_decode(tn_encode(element(x), x->type), type)));
}

// Each `digits` codes are one number in base `radix`, which takes `width` bits.
typedef struct packing {
    int64_t radix, digits, width;
} packing;

static packing read_packing(tn_lowering *op) {
    int64_t bits = integer_attribute(op, "bits", 0), limit = 1;
    packing p = {integer_attribute(op, "radix", 0), integer_attribute(op, "group_size", 0), 0};
    if (bits >= 1 && bits <= 8 && !p.radix && !p.digits) return (packing){1 << bits, 1, bits};
    bool valid = !bits && p.radix >= 2 && p.radix <= 256 && p.digits >= 1;
    for (int64_t i = 0; valid && i < p.digits; i++)
        valid = !__builtin_mul_overflow(limit, p.radix, &limit);
    if (!valid)
        fail(op,
             "%s needs bits from 1 to 8, or a radix from 2 to 256 whose group_size-th power fits "
             "in 63 bits",
             op->node->type);
    p.width = 64 - __builtin_clzll((uint64_t)limit - 1);
    return p;
}

static tn_expr *load_or_zero(tn_value *x, tn_dims index) {
    return tn_cast(tn_load_padded(x, index, tn_number(x->ir, x->type, 0)), TN_UINT64);
}

// Reads an axis of `from`-bit fields, lowest bit first, as `count` fields of `to` bits.
static tn_value *regroup(tn_value *x, int axis, int64_t from, int64_t to, tn_dim count,
                         tn_type type) {
    tn_dims shape = tn_dims_set(x->shape, axis, count), at = tn_axes(shape);
    tn_dim start = tn_times(at.at[axis], to), field = tn_size(x->ir, from);
    tn_dim first = tn_quotient(start, field), skipped = tn_remainder(start, field);
    tn_expr *bits = tn_binary(TN_SHIFT_RIGHT, load_or_zero(x, tn_dims_set(at, axis, first)),
                              tn_cast(skipped, TN_UINT64));
    for (int64_t i = 1; i * from < to + skipped->high; i++) {
        tn_expr *next = load_or_zero(x, tn_dims_set(at, axis, tn_plus(first, i)));
        tn_dim place = tn_subtract(tn_times(field, i), skipped);
        bits = tn_or(bits, tn_binary(TN_SHIFT_LEFT, next, tn_cast(place, TN_UINT64)));
    }
    tn_expr *mask = tn_integer(x->ir, TN_UINT64, (int64_t)(TN_AXIS_BIT(to) - 1));
    return tn_map(type, shape, tn_cast(tn_and(bits, mask), type));
}

static int word_bits(tn_lowering *op, tn_type type) {
    if (type != TN_UINT8 && type != TN_UINT32)
        fail(op, "%s's words are %s, not uint8 or uint32", op->node->type, tn_type_name(type));
    return tn_type_bits(type);
}

static void lower_pack(tn_lowering *op) {
    tn_value *x = input(op, 0);
    packing p = read_packing(op);
    tn_type type = type_attribute(op, "output_type", TN_UINT8);
    int axis = axis_attribute(op, -1, x->shape.rank), word = word_bits(op, type);
    tn_dim count = tn_ceil_quotient(x->shape.at[axis], size(op, p.digits));
    tn_dims shape = tn_dims_set(x->shape, axis, count), at = tn_axes(shape);
    tn_expr *number = tn_number(op->ir, TN_UINT64, 0);
    for (int64_t i = p.digits - 1; i >= 0; i--)
        number = tn_add(
            tn_multiply(number, tn_like(number, (double)p.radix)),
            load_or_zero(x, tn_dims_set(at, axis, tn_plus(tn_times(at.at[axis], p.digits), i))));
    tn_dim words = tn_ceil_quotient(tn_times(count, p.width), size(op, word));
    output(op, 0, regroup(tn_map(TN_UINT64, shape, number), axis, p.width, word, words, type));
}

static void lower_unpack(tn_lowering *op) {
    tn_value *x = input(op, 0);
    packing p = read_packing(op);
    int axis = axis_attribute(op, -1, x->shape.rank), word = word_bits(op, x->type);
    tn_dim codes = size_from(tn_load_scalar(input(op, 1))), digits = size(op, p.digits);
    codes = checked_shape(op, &codes, 1).at[0];
    tn_dim count = tn_ceil_quotient(codes, digits);
    tn_demand(
        tn_equal(x->shape.at[axis], tn_ceil_quotient(tn_times(count, p.width), size(op, word))),
        "Unpack's input %s does not hold %s codes", shape_text(x), tn_dim_text(codes));
    tn_value *numbers = regroup(x, axis, word, p.width, count, TN_UINT64);
    tn_dims shape = tn_dims_set(x->shape, axis, codes), at = tn_axes(shape);
    tn_expr *number = tn_load(numbers, tn_dims_set(at, axis, tn_quotient(at.at[axis], digits)));
    tn_expr *radix = tn_like(number, (double)p.radix);
    tn_expr *unit =
        tn_binary(TN_POWER, radix, tn_cast(tn_remainder(at.at[axis], digits), TN_UINT64));
    output(op, 0,
           tn_map(TN_UINT8, shape,
                  tn_cast(tn_binary(TN_MODULO, tn_divide(number, unit), radix), TN_UINT8)));
}

const tn_operator tn_bits_operators[] = {
    {"BitCast", lower_bit_cast, 0},
    {"Pack", lower_pack, 0},
    {"Unpack", lower_unpack, 0},
    {0},
};
