// Every float format, from one table. A format's codes without their sign bit rise with the value,
// so rounding is done on the code, where a carry out of the mantissa lands in the exponent by
// itself.
#include <math.h>
#include <string.h>

#include "base/types.h"

typedef enum specials {
    IEEE,          // the top exponent holds infinity and the NaNs
    FINITE,        // no infinity; all ones is NaN
    UNSIGNED_ZERO, // no infinity; the code of negative zero is NaN
    NUMBERS_ONLY,
} specials;

typedef struct format {
    int bits;
    int mantissa_bits;
    int bias;
    specials specials;
    uint64_t largest; // the code of the greatest finite value
} format;

static const format formats[] = {
    [TN_FLOAT32] = {32, 23, 127, IEEE, 0x7f7fffff},
    [TN_FLOAT16] = {16, 10, 15, IEEE, 0x7bff},
    [TN_BFLOAT16] = {16, 7, 127, IEEE, 0x7f7f},
    [TN_FLOAT8_E4M3FN] = {8, 3, 7, FINITE, 0x7e},
    [TN_FLOAT8_E4M3FNUZ] = {8, 3, 8, UNSIGNED_ZERO, 0x7f},
    [TN_FLOAT8_E5M2] = {8, 2, 15, IEEE, 0x7b},
    [TN_FLOAT8_E5M2FNUZ] = {8, 2, 16, UNSIGNED_ZERO, 0x7f},
    [TN_FLOAT4_E2M1] = {4, 1, 1, NUMBERS_ONLY, 0x7},
    [TN_FLOAT6_E2M3] = {6, 3, 1, NUMBERS_ONLY, 0x1f},
    [TN_FLOAT6_E3M2] = {6, 2, 3, NUMBERS_ONLY, 0x1f},
};

enum { DOUBLE_MANTISSA = 52, DOUBLE_BIAS = 1023, E8M0_BIAS = 127, E8M0_NAN = 0xff };
#define DOUBLE_LARGEST UINT64_C(0x7fefffffffffffff)

static const format *format_of(tn_type type) {
    size_t index = (size_t)type;
    return index < sizeof(formats) / sizeof(formats[0]) && formats[index].bits ? &formats[index]
                                                                               : NULL;
}

static uint64_t bits_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

static double double_of(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

// The code nearest to a magnitude, were the exponent unlimited.
static uint64_t round_magnitude(const format *to, double magnitude) {
    uint64_t bits = bits_of(magnitude), one = UINT64_C(1) << DOUBLE_MANTISSA;
    int exponent = (int)(bits >> DOUBLE_MANTISSA) - DOUBLE_BIAS + to->bias;
    uint64_t significand = (bits & (one - 1)) | one;
    int dropped = DOUBLE_MANTISSA - to->mantissa_bits;
    if (exponent < 1) {
        dropped += 1 - exponent;
        exponent = 1;
    }
    if (dropped > DOUBLE_MANTISSA + 1) return 0;
    uint64_t half = UINT64_C(1) << (dropped - 1), odd = significand >> dropped & 1;
    return ((uint64_t)(exponent - 1) << to->mantissa_bits) +
           ((significand + half - 1 + odd) >> dropped);
}

static uint64_t encode_nan(const format *to, uint64_t sign) {
    uint64_t sign_bit = UINT64_C(1) << (to->bits - 1);
    switch (to->specials) {
    case IEEE: return sign | (to->largest + 1) | UINT64_C(1) << (to->mantissa_bits - 1);
    case FINITE: return sign | (to->largest + 1);
    case UNSIGNED_ZERO: return sign_bit;
    default: return sign ^ sign_bit; // a zero of the other sign, as in ml_dtypes
    }
}

// Powers of two alone, with no sign and no zero. Halfway rounds up.
static uint64_t encode_e8m0(double value, bool saturate) {
    if (isnan(value) || value < 0) return E8M0_NAN;
    if (value == 0) return saturate ? 0 : E8M0_NAN;
    uint64_t rounded = bits_of(value) + (UINT64_C(1) << (DOUBLE_MANTISSA - 1));
    int code = (int)(rounded >> DOUBLE_MANTISSA) - DOUBLE_BIAS + E8M0_BIAS;
    if (code >= E8M0_NAN) return saturate ? E8M0_NAN - 1 : E8M0_NAN;
    return code < 0 ? 0 : (uint64_t)code;
}

uint64_t tn_encode_float(tn_type type, double value, bool saturate) {
    if (type == TN_FLOAT8_E8M0) return encode_e8m0(value, saturate);
    const format *to = format_of(type);
    if (!to)
        return bits_of(saturate && isinf(value) ? copysign(double_of(DOUBLE_LARGEST), value)
                                                : value);
    uint64_t sign = signbit(value) ? UINT64_C(1) << (to->bits - 1) : 0;
    if (isnan(value)) return encode_nan(to, sign);
    uint64_t code = round_magnitude(to, fabs(value));
    if (code == 0 && to->specials == UNSIGNED_ZERO) return 0;
    if (code <= to->largest) return sign | code;
    if (saturate || to->specials == NUMBERS_ONLY) return sign | to->largest;
    return to->specials == IEEE ? sign | (to->largest + 1) : encode_nan(to, sign);
}

static double power_of_two(int exponent) {
    return double_of((uint64_t)(exponent + DOUBLE_BIAS) << DOUBLE_MANTISSA);
}

double tn_decode_float(tn_type type, uint64_t bits) {
    if (type == TN_FLOAT8_E8M0)
        return (bits & 0xff) == E8M0_NAN ? NAN : power_of_two((int)(bits & 0xff) - E8M0_BIAS);
    const format *from = format_of(type);
    if (!from) return double_of(bits);
    uint64_t sign_bit = UINT64_C(1) << (from->bits - 1), code = bits & (sign_bit - 1);
    double sign = bits & sign_bit ? -1 : 1;
    if (from->specials == UNSIGNED_ZERO && code == 0 && sign < 0) return NAN;
    if (code > from->largest)
        return copysign(from->specials == IEEE && code == from->largest + 1 ? INFINITY : NAN, sign);
    uint64_t one = UINT64_C(1) << from->mantissa_bits;
    int exponent = (int)(code >> from->mantissa_bits);
    uint64_t significand = (code & (one - 1)) | (exponent ? one : 0);
    return sign * (double)significand *
           power_of_two((exponent ? exponent : 1) - from->bias - from->mantissa_bits);
}

double tn_float_max(tn_type type) {
    if (type == TN_FLOAT8_E8M0) return tn_decode_float(type, E8M0_NAN - 1);
    const format *known = format_of(type);
    return tn_decode_float(type, known ? known->largest : DOUBLE_LARGEST);
}
