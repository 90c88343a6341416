// tn_convert: a Cast that refuses to change a value by more than a float's rounding.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"

static bool fits_integer(tn_type from, tn_scalar value, tn_type to) {
    if (tn_is_float(from)) {
        double past = to == TN_UINT64 ? 0x1p64 : (double)tn_integer_max(to) + 1;
        return value.real == trunc(value.real) && value.real >= (double)tn_integer_min(to) &&
               value.real < past;
    }
    if (from == TN_UINT64 && value.integer < 0) return to == TN_UINT64;
    return value.integer >= tn_integer_min(to) && value.integer <= tn_integer_max(to);
}

static bool fits_float(tn_type from, tn_scalar value, tn_type to, double result) {
    double real = tn_is_float(from) ? value.real : tn_cast_scalar(from, value, TN_FLOAT64, 0).real;
    if (isnan(real)) return isnan(result);
    if (isinf(real)) return result == real;
    // These types saturate, so their overflow does not show. It starts halfway to the next power of
    // two.
    double largest = tn_float_max(to);
    if (tn_type_bits(to) < 8) return fabs(real) < (largest + exp2(ceil(log2(largest)))) / 2;
    return isfinite(result);
}

static tn_status refuse(tn_type from, tn_scalar value, tn_type to, int64_t index) {
    char number[40];
    if (tn_is_float(from))
        (void)snprintf(number, sizeof(number), "%.*g", from == TN_FLOAT64 ? 17 : 9, value.real);
    else if (from == TN_UINT64)
        (void)snprintf(number, sizeof(number), "%" PRIu64, value.raw[0]);
    else
        (void)snprintf(number, sizeof(number), "%" PRId64, value.integer);
    return tn_error(TN_INVALID_ARGUMENT, "element %" PRId64 " is %s, which does not fit %s", index,
                    number, tn_type_name(to));
}

// A complex number is two `parts`.
static tn_status convert_parts(tn_type from, const void *source, tn_type to, void *target,
                               int64_t count, int parts) {
    bool to_float = tn_is_float(to);
    for (int64_t i = 0; i < count * parts; i++) {
        tn_scalar value = tn_read_element(from, source, i);
        tn_scalar result = tn_cast_scalar(from, value, to, false);
        if (!(to_float ? fits_float(from, value, to, result.real) : fits_integer(from, value, to)))
            return refuse(from, value, to, i / parts);
        tn_write_element(to, target, i, result);
    }
    int used = (int)(count % 8) * tn_type_bits(to) % 8;
    if (used) ((uint8_t *)target)[tn_type_bytes(to, count) - 1] &= (uint8_t)((1U << used) - 1);
    return TN_OK;
}

static bool is_real(tn_type type) {
    return type == TN_BOOL || tn_is_integer(type) || tn_is_float(type);
}

tn_status tn_convert(tn_type from, const void *source, tn_type to, void *target, int64_t count) {
    if (tn_element_count(1, &count) < 0)
        return tn_error(TN_INVALID_ARGUMENT, "cannot convert %" PRId64 " elements", count);
    if (count && (!source || !target))
        return tn_error(TN_INVALID_ARGUMENT, "tn_convert needs a source and a target");
    if (from == to && tn_type_bits(from)) {
        if (count) memmove(target, source, tn_type_bytes(from, count));
        return TN_OK;
    }
    if (is_real(from) && is_real(to)) return convert_parts(from, source, to, target, count, 1);
    if (from == TN_COMPLEX64 && to == TN_COMPLEX128)
        return convert_parts(TN_FLOAT32, source, TN_FLOAT64, target, count, 2);
    if (from == TN_COMPLEX128 && to == TN_COMPLEX64)
        return convert_parts(TN_FLOAT64, source, TN_FLOAT32, target, count, 2);
    return tn_error(TN_INVALID_ARGUMENT, "cannot convert %s to %s", tn_type_name(from),
                    tn_type_name(to));
}
