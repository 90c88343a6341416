// Element types: float formats, packed elements, Cast and tn_convert.
#include "checks.h"

#include <float.h>
#include <math.h>

#include "base/types.h"

// The figures are ml_dtypes'.
static const struct {
    tn_type type;
    double smallest, largest;
    int nans;
    uint64_t one, nan, overflow, negative_zero;
} floats[] = {
    {TN_FLOAT16, 0x1p-24, 65504, 2046, 0x3c00, 0x7e00, 0x7c00, 0x8000},
    {TN_BFLOAT16, 0x1p-133, 0x1.fep127, 254, 0x3f80, 0x7fc0, 0x7f80, 0x8000},
    {TN_FLOAT8_E4M3FN, 0x1p-9, 448, 2, 0x38, 0x7f, 0x7f, 0x80},
    {TN_FLOAT8_E4M3FNUZ, 0x1p-10, 240, 1, 0x40, 0x80, 0x80, 0},
    {TN_FLOAT8_E5M2, 0x1p-16, 57344, 6, 0x3c, 0x7e, 0x7c, 0x80},
    {TN_FLOAT8_E5M2FNUZ, 0x1p-17, 57344, 1, 0x40, 0x80, 0x80, 0},
    {TN_FLOAT4_E2M1, 0.5, 6, 0, 0x2, 0x8, 0x7, 0x8},
};

TEST(formats_have_their_landmarks) {
    for (int i = 0; i < TN_COUNT(floats); i++) {
        tn_type type = floats[i].type;
        assert_true(tn_decode_float(type, 1) == floats[i].smallest);
        assert_true(tn_float_max(type) == floats[i].largest);
        assert_int_equal(tn_encode_float(type, 1, false), floats[i].one);
        assert_int_equal(tn_encode_float(type, NAN, true), floats[i].nan);
        assert_int_equal(tn_encode_float(type, 1e300, false), floats[i].overflow);
        assert_int_equal(tn_encode_float(type, INFINITY, false), floats[i].overflow);
        assert_int_equal(tn_encode_float(type, -1e-300, false), floats[i].negative_zero);
        assert_true(tn_decode_float(type, tn_encode_float(type, -INFINITY, true)) ==
                    -floats[i].largest);
    }
    assert_true(tn_float_max(TN_FLOAT32) == FLT_MAX && tn_float_max(TN_FLOAT64) == DBL_MAX);
}

TEST(every_code_returns_and_every_tie_goes_to_even) {
    for (int i = 0; i < TN_COUNT(floats); i++) {
        tn_type type = floats[i].type;
        int nans = 0;
        for (uint64_t code = 0; code < UINT64_C(1) << tn_type_bits(type); code++) {
            double value = tn_decode_float(type, code);
            nans += isnan(value) != 0;
            if (isnan(value)) continue;
            assert_int_equal(tn_encode_float(type, value, false), code);
            if (fabs(value) >= floats[i].largest) continue;
            double next = tn_decode_float(type, code + 1), tie = (value + next) / 2;
            assert_true(fabs(next) > fabs(value));
            assert_int_equal(tn_encode_float(type, tie, false), code + code % 2);
            assert_int_equal(tn_encode_float(type, nextafter(tie, value), false), code);
            assert_int_equal(tn_encode_float(type, nextafter(tie, next), false), code + 1);
        }
        assert_int_equal(nans, floats[i].nans);
    }
}

TEST(float32_agrees_with_the_processor) {
    for (uint64_t i = 0; i < 200000; i++) {
        double value = ldexp((double)(i * 0x9e3779b97f4a7c15), (int)(i % 300) - 225);
        float single = (float)value;
        uint32_t bits;
        memcpy(&bits, &single, sizeof(bits));
        assert_int_equal(tn_encode_float(TN_FLOAT32, value, false), bits);
        assert_true(tn_decode_float(TN_FLOAT32, bits) == single);
    }
}

TEST(e8m0_holds_powers_of_two) {
    for (int code = 0; code < 255; code++) {
        assert_true(tn_decode_float(TN_FLOAT8_E8M0, (uint64_t)code) == ldexp(1, code - 127));
        assert_int_equal(tn_encode_float(TN_FLOAT8_E8M0, ldexp(1.49, code - 127), false), code);
        assert_int_equal(tn_encode_float(TN_FLOAT8_E8M0, ldexp(1.5, code - 127), false), code + 1);
    }
    assert_true(isnan(tn_decode_float(TN_FLOAT8_E8M0, 255)));
    assert_int_equal(tn_encode_float(TN_FLOAT8_E8M0, 0, false), 255);
    assert_int_equal(tn_encode_float(TN_FLOAT8_E8M0, 0, true), 0);
    assert_int_equal(tn_encode_float(TN_FLOAT8_E8M0, INFINITY, true), 254);
}

TEST(packed_elements_start_in_the_low_bits) {
    uint8_t bytes[2] = {0xff, 0xff};
    tn_write_element(TN_INT4, bytes, 0, (tn_scalar){.integer = -8});
    tn_write_element(TN_UINT2, bytes, 6, (tn_scalar){.integer = 5});
    assert_memory_equal(bytes, "\xf8\xdf", 2);
    assert_true(tn_read_element(TN_INT4, bytes, 0).integer == -8);
    assert_true(tn_read_element(TN_UINT4, bytes, 3).integer == 13);
    assert_true(tn_read_element(TN_INT2, bytes, 7).integer == -1);
    assert_true(tn_read_element(TN_FLOAT4_E2M1, bytes, 1).real == -6);
    assert_int_equal(tn_type_bytes(TN_INT2, 5), 2);
}

static int64_t truncated(double value, tn_type to) {
    return tn_cast_scalar(TN_FLOAT64, (tn_scalar){.real = value}, to, false).integer;
}

TEST(casts_truncate_wrap_and_round_once) {
    assert_true(truncated(-2.9, TN_INT32) == -2 && truncated(300, TN_UINT8) == 44);
    assert_true(truncated(NAN, TN_INT64) == 0 && truncated(NAN, TN_BOOL) == 1);
    assert_true(truncated(1e30, TN_INT64) == INT64_MAX && truncated(-1e30, TN_INT64) == INT64_MIN);
    assert_true((uint64_t)truncated(0x1.8p63, TN_UINT64) == UINT64_C(3) << 62);
    assert_true(tn_cast_scalar(TN_INT32, (tn_scalar){.integer = 200}, TN_INT8, false).integer ==
                -56);
    assert_true(tn_cast_scalar(TN_UINT64, (tn_scalar){.integer = -1}, TN_FLOAT64, false).real ==
                0x1p64);
    // Through a double this would become a tie, and round down.
    tn_scalar past_tie = {.integer = (INT64_C(1) << 60) + (INT64_C(1) << 36) + 1};
    assert_true(tn_cast_scalar(TN_INT64, past_tie, TN_FLOAT32, false).real == 0x1p60 + 0x1p37);
}

TEST(limits_and_counts) {
    assert_true(tn_integer_min(TN_INT4) == -8 && tn_integer_min(TN_INT64) == INT64_MIN);
    assert_true(tn_integer_max(TN_UINT32) == UINT32_MAX && tn_integer_max(TN_BOOL) == 1);
    assert_string_equal(tn_type_name(TN_BOOL), "bool");
    assert_string_equal(tn_type_name(99), "undefined");
    assert_true(tn_element_count(0, NULL) == 1);
    assert_true(tn_element_count(2, (int64_t[]){0, -1}) == -1);
    assert_true(tn_element_count(2, (int64_t[]){INT64_C(1) << 32, INT64_C(1) << 32}) == -1);
    assert_true(tn_element_count(3, (int64_t[]){INT64_MAX, INT64_MAX, 0}) == 0);
}

TEST(convert_refuses_what_does_not_fit) {
    uint8_t out[32];
    memset(out, 0xff, sizeof(out));
    assert_ok(tn_convert(TN_FLOAT64, (double[]){-8, 7, 1}, TN_INT4, out, 3));
    assert_memory_equal(out, "\x78\x01\xff", 3);
    assert_ok(tn_convert(TN_FLOAT32, (float[]){2049, -INFINITY}, TN_FLOAT16, out, 2));
    assert_memory_equal(out, ((uint16_t[]){0x6800, 0xfc00}), 4);
    assert_ok(tn_convert(TN_COMPLEX128, (double[]){1, -2}, TN_COMPLEX64, out, 1));
    assert_memory_equal(out, ((float[]){1, -2}), 8);

    const tn_status refused = TN_INVALID_ARGUMENT;
    assert_fails(tn_convert(TN_INT64, (int64_t[]){1, 1LL << 31}, TN_INT32, out, 2), refused,
                 "element 1 is 2147483648, which does not fit int32");
    assert_fails(tn_convert(TN_UINT64, (uint64_t[]){UINT64_MAX}, TN_INT64, out, 1), refused,
                 "18446744073709551615");
    assert_fails(tn_convert(TN_FLOAT64, (double[]){0x1p63}, TN_INT64, out, 1), refused, "int64");
    assert_fails(tn_convert(TN_FLOAT32, (float[]){1.5F}, TN_INT64, out, 1), refused, "1.5");
    assert_fails(tn_convert(TN_FLOAT32, (float[]){65520}, TN_FLOAT16, out, 1), refused, "65520");
    assert_fails(tn_convert(TN_FLOAT32, (float[]){7}, TN_FLOAT4_E2M1, out, 1), refused, "is 7");
    assert_fails(tn_convert(TN_INT8, (int8_t[]){2}, TN_BOOL, out, 1), refused, "bool");
    assert_fails(tn_convert(TN_STRING, out, TN_INT8, out, 1), refused, "cannot convert string");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(formats_have_their_landmarks),
        RUN(every_code_returns_and_every_tie_goes_to_even),
        RUN(float32_agrees_with_the_processor),
        RUN(e8m0_holds_powers_of_two),
        RUN(packed_elements_start_in_the_low_bits),
        RUN(casts_truncate_wrap_and_round_once),
        RUN(limits_and_counts),
        RUN(convert_refuses_what_does_not_fit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
