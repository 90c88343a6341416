// Cast and CastLike. Text is read and written on the host, whatever the process's locale.
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops/host.h"
#include "ops/text/unicode.h"

// The widest type of the same kind, in which the host sees numbers.
static tn_type widest(tn_type type) {
    return tn_is_float(type) ? TN_FLOAT64 : type == TN_UINT64 ? TN_UINT64 : TN_INT64;
}

// ---- Numbers to text ----

// Eight digits, as in ONNX Runtime; a float64 gets as many more as it takes to read it back.
static void print_real(char *text, size_t room, double value, bool is_double) {
    if (!isfinite(value)) {
        snprintf(text, room, "%s", isnan(value) ? "NaN" : value < 0 ? "-INF" : "INF");
        return;
    }
    locale_t old = uselocale(tn_plain_locale());
    for (int digits = 8; digits <= 17; digits++) {
        snprintf(text, room, "%.*g", digits, value);
        if (!is_double || strtod(text, NULL) == value) break;
    }
    uselocale(old);
}

static void print_numbers(const void *state, tn_arena *arena, const tn_tensor *x,
                          tn_tensor *output) {
    (void)state;
    tn_string *strings = make_output(arena, output, TN_STRING, x->rank, x->shape);
    for (int64_t i = 0, count = count_of(x); i < count; i++) {
        tn_scalar value = tn_read_element(x->type, x->data, i);
        char text[32];
        if (tn_is_float(x->type))
            print_real(text, sizeof text, value.real, x->type == TN_FLOAT64);
        else
            snprintf(text, sizeof text, x->type == TN_UINT64 ? "%" PRIu64 : "%" PRId64,
                     value.integer);
        strings[i] = (tn_string){tn_format(arena, "%s", text), strlen(text)};
    }
}

// ---- Text to numbers ----

static bool is_whole(const char *text, const char *end, size_t length) {
    return end != text && end + strspn(end, " \t\r\n") == text + length;
}

// An integer is read as one where it can be, since float64 would round it.
static tn_scalar parse_number(const char *text, size_t length, tn_type type) {
    char *end;
    tn_scalar value = {.raw = {0, 0}};
    if (type != TN_FLOAT64) {
        value.integer =
            type == TN_UINT64 ? (int64_t)strtoull(text, &end, 10) : strtoll(text, &end, 10);
        if (is_whole(text, end, length)) return value;
    }
    value.real = strtod_l(text, &end, tn_plain_locale());
    if (!is_whole(text, end, length))
        tn_raise(TN_INVALID_ARGUMENT, "Cast cannot read '%.80s' as a number", text);
    return tn_cast_scalar(TN_FLOAT64, value, type, false);
}

static void parse_numbers(const void *state, tn_arena *arena, const tn_tensor *x,
                          tn_tensor *output) {
    tn_type type = *(const tn_type *)state;
    const tn_string *strings = x->data;
    void *numbers = make_output(arena, output, type, x->rank, x->shape);
    tn_text text = {.arena = arena};
    for (int64_t i = 0, count = count_of(x); i < count; i++) {
        text.length = 0;
        tn_append(&text, strings[i].bytes, strings[i].length);
        tn_write_element(type, numbers, i, parse_number(tn_text_string(&text), text.length, type));
    }
}

// ---- Numbers to numbers ----

// Rounds on a float64's bits, where every float32 is normal.
static tn_expr *power_of_two(tn_lowering *op, tn_expr *x, bool saturate) {
    const int64_t one = INT64_C(1) << 52, increments[] = {one - 1, 0, one / 2};
    int mode = choice_attribute(op, "round_mode", (const char *[]){"up", "down", "nearest", NULL});
    x = tn_unary(TN_ABS, tn_cast(x, TN_FLOAT64));
    tn_expr *least = tn_like(x, 0x1p-127), *greatest = tn_like(x, 0x1p127);
    tn_expr *bits = tn_encode(saturate ? tn_clamp(x, least, greatest) : x, TN_FLOAT64);
    bits = tn_add(bits, tn_integer(op->ir, TN_UINT64, increments[mode]));
    tn_expr *rounded = tn_decode(tn_and(bits, tn_integer(op->ir, TN_UINT64, -one)), TN_FLOAT64);
    tn_expr *fits = tn_and(tn_less_equal(least, rounded), tn_less_equal(rounded, greatest));
    return tn_cast(tn_select(tn_and(fits, tn_equal(x, x)), rounded, tn_like(x, NAN)), TN_FLOAT32);
}

static tn_value *cast(tn_lowering *op, tn_value *x, tn_type type) {
    if (x->type == type) return x;
    if (tn_type_category(x->type) == TN_CATEGORY_COMPLEX ||
        tn_type_category(type) == TN_CATEGORY_COMPLEX)
        fail(op, "%s cannot turn %s into %s", op->node->type, tn_type_name(x->type),
             tn_type_name(type));
    if (type == TN_STRING)
        return host_map(op, (tn_call){.run = print_numbers},
                        tn_convert_value(x, tn_compute_type(x->type)), type);
    if (x->type == TN_STRING) {
        const tn_type *read = TN_COPY(op->ir->arena, tn_type, &(tn_type){widest(type)}, 1);
        return cast(op, host_map(op, (tn_call){.run = parse_numbers, .state = read}, x, *read),
                    type);
    }
    bool saturate = tn_type_bits(type) == 8 && integer_attribute(op, "saturate", 1);
    return tn_map(type, x->shape,
                  type == TN_FLOAT8_E8M0 ? power_of_two(op, element(x), saturate)
                                         : tn_narrow(element(x), type, saturate));
}

static void lower_cast(tn_lowering *op) {
    output(op, 0, cast(op, input(op, 0), type_attribute(op, "to", TN_UNDEFINED)));
}

static void lower_cast_like(tn_lowering *op) {
    output(op, 0, cast(op, input(op, 0), input(op, 1)->type));
}

const tn_operator tn_cast_operators[] = {
    {"Cast", lower_cast, 0},
    {"CastLike", lower_cast_like, 0},
    {0},
};
