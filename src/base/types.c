// Facts about the element types, access to single elements, and Cast.
#include "base/types.h"

#include <math.h>
#include <string.h>

typedef struct type_facts {
    const char *name;
    int bits;
    tn_category category;
} type_facts;

static const type_facts *facts_of(tn_type type) {
    static const type_facts facts[] = {[TN_UNDEFINED] = {"undefined", 0, TN_CATEGORY_NONE},
#define X(type, name, bits, category) [type] = {#name, bits, TN_CATEGORY_##category},
                                       TN_TYPES(X)
#undef X
    };
    return &facts[(size_t)type < sizeof(facts) / sizeof(facts[0]) ? type : TN_UNDEFINED];
}

const char *tn_type_name(tn_type type) {
    return facts_of(type)->name;
}

int tn_type_bits(tn_type type) {
    return facts_of(type)->bits;
}

tn_category tn_type_category(tn_type type) {
    return facts_of(type)->category;
}

size_t tn_type_bytes(tn_type type, int64_t count) {
    if (count <= 0) return 0;
    __uint128_t bytes = ((__uint128_t)count * (unsigned)tn_type_bits(type) + 7) / 8;
    return bytes > SIZE_MAX ? SIZE_MAX : (size_t)bytes;
}

int64_t tn_integer_min(tn_type type) {
    return tn_type_category(type) == TN_CATEGORY_SIGNED ? -tn_integer_max(type) - 1 : 0;
}

int64_t tn_integer_max(tn_type type) {
    if (type == TN_BOOL) return 1;
    int bits = tn_type_bits(type) - (tn_type_category(type) == TN_CATEGORY_SIGNED);
    return bits >= 63 ? INT64_MAX : (INT64_C(1) << bits) - 1;
}

static int64_t wrap(const type_facts *facts, uint64_t bits) {
    if (facts->category == TN_CATEGORY_BOOL) return bits != 0;
    int spare = (64 - facts->bits) & 63;
    return facts->category == TN_CATEGORY_SIGNED ? (int64_t)(bits << spare) >> spare
                                                 : (int64_t)(bits << spare >> spare);
}

// Each size is spelt out so that the copy compiles to one move.
static void copy_element(void *target, const void *source, int bits) {
    switch (bits) {
    case 8: memcpy(target, source, 1); break;
    case 16: memcpy(target, source, 2); break;
    case 32: memcpy(target, source, 4); break;
    case 64: memcpy(target, source, 8); break;
    case 128: memcpy(target, source, 16); break;
    default: break;
    }
}

tn_scalar tn_read_element(tn_type type, const void *data, int64_t index) {
    const type_facts *facts = facts_of(type);
    const uint8_t *bytes = data;
    int bits = facts->bits;
    tn_scalar value = {.raw = {0, 0}};
    if (type == TN_FLOAT32) {
        float single;
        memcpy(&single, bytes + 4 * index, sizeof(single));
        value.real = single;
        return value;
    }
    if (bits < 8) {
        // Six bits may straddle two bytes.
        int64_t first = index * bits;
        unsigned both = bytes[first / 8] | (unsigned)bytes[(first + bits - 1) / 8] << 8;
        value.raw[0] = both >> first % 8 & ((1U << bits) - 1);
    } else {
        copy_element(value.raw, bytes + index * (bits / 8), bits);
    }

    if (facts->category == TN_CATEGORY_FLOAT)
        value.real = tn_decode_float(type, value.raw[0]);
    else if (facts->category != TN_CATEGORY_COMPLEX && facts->category != TN_CATEGORY_STRING)
        value.integer = wrap(facts, value.raw[0]);
    return value;
}

void tn_write_element(tn_type type, void *data, int64_t index, tn_scalar value) {
    const type_facts *facts = facts_of(type);
    uint8_t *bytes = data;
    int bits = facts->bits;
    if (type == TN_FLOAT32) {
        float single = (float)value.real;
        memcpy(bytes + 4 * index, &single, sizeof(single));
        return;
    }
    if (facts->category == TN_CATEGORY_FLOAT)
        value.raw[0] = tn_encode_float(type, value.real, false);
    if (type == TN_BOOL) value.integer = value.integer != 0;

    if (bits < 8) {
        uint8_t *byte = &bytes[index * bits / 8];
        int shift = (int)(index * bits % 8);
        uint64_t mask = ((UINT64_C(1) << bits) - 1) << shift;
        for (uint64_t code = value.raw[0] << shift; mask; mask >>= 8, code >>= 8, byte++)
            *byte = (uint8_t)((*byte & ~mask) | (code & mask));
    } else {
        copy_element(bytes + index * (bits / 8), value.raw, bits);
    }
}

static uint64_t truncate_real(double real, tn_type to) {
    if (isnan(real)) return 0;
    if (real >= 0x1p63) {
        if (to != TN_UINT64) return INT64_MAX;
        return real >= 0x1p64 ? UINT64_MAX : (uint64_t)real;
    }
    return (uint64_t)(real <= -0x1p63 ? INT64_MIN : (int64_t)real);
}

// On the way to a narrower float, the bits that a double cannot hold collapse into one sticky bit,
// so that the value is rounded only once.
static double integer_as_real(tn_type from, int64_t integer, tn_type to) {
    bool negative = from != TN_UINT64 && integer < 0;
    uint64_t magnitude = negative ? -(uint64_t)integer : (uint64_t)integer;
    const uint64_t lost = 0x7ff;
    if (to != TN_FLOAT64 && magnitude >> 53 && magnitude & lost)
        magnitude = (magnitude & ~lost) | (lost + 1);
    return negative ? -(double)magnitude : (double)magnitude;
}

static tn_scalar complex_from(tn_type type, tn_scalar real, tn_scalar imaginary) {
    tn_type part = type == TN_COMPLEX64 ? TN_FLOAT32 : TN_FLOAT64;
    tn_scalar value = {.raw = {0, 0}};
    tn_write_element(part, value.raw, 0, real);
    tn_write_element(part, value.raw, 1, imaginary);
    return value;
}

tn_scalar tn_cast_scalar(tn_type from, tn_scalar value, tn_type to, bool saturate) {
    tn_scalar result = {.raw = {0, 0}}, imaginary = result;
    if (tn_type_category(from) == TN_CATEGORY_COMPLEX) {
        from = from == TN_COMPLEX64 ? TN_FLOAT32 : TN_FLOAT64;
        imaginary = tn_read_element(from, value.raw, 1);
        value = tn_read_element(from, value.raw, 0);
    }
    bool from_float = tn_is_float(from);
    if (to == TN_BOOL) {
        result.integer = from_float ? value.real != 0 || imaginary.real != 0 : value.integer != 0;
    } else if (tn_is_integer(to)) {
        result.integer =
            wrap(facts_of(to), from_float ? truncate_real(value.real, to) : value.raw[0]);
    } else if (tn_type_category(to) != TN_CATEGORY_STRING) {
        result.real = from_float ? value.real : integer_as_real(from, value.integer, to);
        if (!tn_is_float(to)) return complex_from(to, result, imaginary);
        result.real = tn_decode_float(to, tn_encode_float(to, result.real, saturate));
    } else {
        return value;
    }
    return result;
}

int64_t tn_element_count(int rank, const int64_t *shape) {
    int64_t count = 1;
    bool empty = false, overflowed = false;
    for (int i = 0; i < rank; i++) {
        if (shape[i] < 0) return -1;
        empty |= shape[i] == 0;
        overflowed |= __builtin_mul_overflow(count, shape[i], &count) ||
                      count > INT64_C(1) << TN_MAX_ELEMENTS_LOG2;
    }
    if (empty) return 0;
    return overflowed ? -1 : count;
}
