// Element types and their conversions. These are the exact, plain definitions: the reference back
// end uses them, and generated kernels must agree with them.
#pragma once

#include "base/limits.h"
#include "tenon/tenon.h"

typedef enum tn_category {
    TN_CATEGORY_NONE,
    TN_CATEGORY_BOOL,
    TN_CATEGORY_SIGNED,
    TN_CATEGORY_UNSIGNED,
    TN_CATEGORY_FLOAT,
    TN_CATEGORY_COMPLEX,
    TN_CATEGORY_STRING,
} tn_category;

// X(type, name, bits, category)
#define TN_TYPES(X)                                                                                \
    X(TN_FLOAT32, float32, 32, FLOAT)                                                              \
    X(TN_UINT8, uint8, 8, UNSIGNED)                                                                \
    X(TN_INT8, int8, 8, SIGNED)                                                                    \
    X(TN_UINT16, uint16, 16, UNSIGNED)                                                             \
    X(TN_INT16, int16, 16, SIGNED)                                                                 \
    X(TN_INT32, int32, 32, SIGNED)                                                                 \
    X(TN_INT64, int64, 64, SIGNED)                                                                 \
    X(TN_STRING, string, 8 * sizeof(tn_string), STRING)                                            \
    X(TN_BOOL, bool, 8, BOOL)                                                                      \
    X(TN_FLOAT16, float16, 16, FLOAT)                                                              \
    X(TN_FLOAT64, float64, 64, FLOAT)                                                              \
    X(TN_UINT32, uint32, 32, UNSIGNED)                                                             \
    X(TN_UINT64, uint64, 64, UNSIGNED)                                                             \
    X(TN_COMPLEX64, complex64, 64, COMPLEX)                                                        \
    X(TN_COMPLEX128, complex128, 128, COMPLEX)                                                     \
    X(TN_BFLOAT16, bfloat16, 16, FLOAT)                                                            \
    X(TN_FLOAT8_E4M3FN, float8_e4m3fn, 8, FLOAT)                                                   \
    X(TN_FLOAT8_E4M3FNUZ, float8_e4m3fnuz, 8, FLOAT)                                               \
    X(TN_FLOAT8_E5M2, float8_e5m2, 8, FLOAT)                                                       \
    X(TN_FLOAT8_E5M2FNUZ, float8_e5m2fnuz, 8, FLOAT)                                               \
    X(TN_UINT4, uint4, 4, UNSIGNED)                                                                \
    X(TN_INT4, int4, 4, SIGNED)                                                                    \
    X(TN_FLOAT4_E2M1, float4_e2m1fn, 4, FLOAT)                                                     \
    X(TN_FLOAT8_E8M0, float8_e8m0fnu, 8, FLOAT)                                                    \
    X(TN_UINT2, uint2, 2, UNSIGNED)                                                                \
    X(TN_INT2, int2, 2, SIGNED)                                                                    \
    X(TN_FLOAT6_E2M3, float6_e2m3fn, 6, FLOAT)                                                     \
    X(TN_FLOAT6_E3M2, float6_e3m2fn, 6, FLOAT)

// Zero, and TN_CATEGORY_NONE, for anything that is no type.
int tn_type_bits(tn_type type);
tn_category tn_type_category(tn_type type);

static inline bool tn_is_float(tn_type type) {
    return tn_type_category(type) == TN_CATEGORY_FLOAT;
}

static inline bool tn_is_integer(tn_type type) {
    tn_category category = tn_type_category(type);
    return category == TN_CATEGORY_SIGNED || category == TN_CATEGORY_UNSIGNED;
}

// The least and greatest values of an integer type or bool. For uint64 the greatest is INT64_MAX.
int64_t tn_integer_min(tn_type type);
int64_t tn_integer_max(tn_type type);

// The greatest finite value of a float type.
double tn_float_max(tn_type type);

// One element of any type.
typedef union tn_scalar {
    int64_t integer; // bool and the integers, sign- or zero-extended; uint64 keeps its bits
    double real;     // every float type
    uint64_t raw[2]; // the bytes of a complex number or a tn_string
} tn_scalar;

// X(type, C type, a scalar's field): the commonest types, for loops that switch outside themselves.
#define TN_NATIVE_TYPES(X)                                                                         \
    X(TN_FLOAT32, float, real)                                                                     \
    X(TN_FLOAT64, double, real)                                                                    \
    X(TN_INT8, int8_t, integer)                                                                    \
    X(TN_UINT8, uint8_t, integer)                                                                  \
    X(TN_INT16, int16_t, integer)                                                                  \
    X(TN_INT32, int32_t, integer)                                                                  \
    X(TN_INT64, int64_t, integer)

// Reads and writes element `index`, at any alignment, packed types too. Unused bytes of the scalar
// read as zero. Writing rounds a float without saturating, and wraps an integer.
tn_scalar tn_read_element(tn_type type, const void *data, int64_t index);
void tn_write_element(tn_type type, void *data, int64_t index, tn_scalar value);

// A float's bit pattern and back. Encoding rounds to nearest even. With `saturate`, infinities and
// whatever would overflow become the greatest finite value of that sign; without, infinity, or NaN
// in a type that has no infinity. A type with neither always saturates.
uint64_t tn_encode_float(tn_type type, double value, bool saturate);
double tn_decode_float(tn_type type, uint64_t bits);

// ONNX's Cast between numeric types and bool. Integers wrap. A float becomes an integer by
// truncation to 64 bits (NaN gives 0, and what is out of range the nearest end), and then wraps.
tn_scalar tn_cast_scalar(tn_type from, tn_scalar value, tn_type to, bool saturate);

// The product of a shape; -1 if a dimension is negative or the product passes 2^56.
int64_t tn_element_count(int rank, const int64_t *shape);
