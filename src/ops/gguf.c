// DequantizePacked: GGUF's blocks of bytes as numbers. The formats that need a large codebook (IQ1,
// IQ2 and IQ3) are left out.
#include "ops/quantization.h"

// One element's block, and its place in that.
typedef struct block {
    tn_value *bytes;
    tn_dim start, place;
} block;

static tn_dim over(tn_dim x, int divisor) {
    return tn_quotient(x, tn_size(x->ir, divisor));
}

static tn_dim modulo(tn_dim x, int divisor) {
    return tn_remainder(x, tn_size(x->ir, divisor));
}

static tn_expr *byte_at(block b, tn_dim offset) {
    return tn_cast(tn_load(b.bytes, TN_DIMS(tn_add(b.start, offset))), TN_INT32);
}

static tn_expr *plus(tn_expr *x, double amount) {
    return tn_add(x, tn_like(x, amount));
}

static tn_expr *joined(tn_expr *low, int bits, tn_expr *high) {
    return tn_or(low, tn_binary(TN_SHIFT_LEFT, high, tn_like(high, bits)));
}

static tn_expr *float_at(block b, int offset, tn_type type) {
    tn_expr *bits = byte_at(b, tn_size(b.start->ir, offset));
    for (int i = 1; i < tn_type_bits(type) / 8; i++)
        bits = joined(bits, 8 * i, byte_at(b, tn_size(b.start->ir, offset + i)));
    return tn_decode(tn_cast(bits, type == TN_FLOAT32 ? TN_UINT32 : TN_UINT16), type);
}

static tn_expr *half_at(block b, int offset) {
    return float_at(b, offset, TN_FLOAT16);
}

// Fields fill the lowest bits of `run` bytes, then their next bits, and so on; then the next run.
static tn_expr *field(block b, int offset, int bits, int run, tn_dim index) {
    int planes = 8 / bits;
    tn_dim byte = tn_add(tn_times(over(index, run * planes), run), modulo(index, run));
    tn_expr *shift = tn_cast(tn_times(modulo(over(index, run), planes), bits), TN_INT32);
    return tn_and(tn_binary(TN_SHIFT_RIGHT, byte_at(b, tn_plus(byte, offset)), shift),
                  tn_like(shift, (1 << bits) - 1));
}

static tn_expr *code(block b, int offset, int bits, int run) {
    return field(b, offset, bits, run, b.place);
}

static tn_expr *signed_byte(block b, int offset, tn_dim index) {
    return tn_cast(byte_at(b, tn_plus(index, offset)), TN_INT8);
}

static tn_expr *times(tn_expr *scale, tn_expr *whole) {
    return tn_multiply(scale, tn_cast(whole, TN_FLOAT32));
}

// ---- The formats ----

static tn_expr *q4_0(block b) {
    return times(half_at(b, 0), plus(code(b, 2, 4, 16), -8));
}

static tn_expr *q4_1(block b) {
    return tn_add(times(half_at(b, 0), code(b, 4, 4, 16)), half_at(b, 2));
}

static tn_expr *five_bits(block b, int offset) {
    return joined(code(b, offset + 4, 4, 16), 4, code(b, offset, 1, 1));
}

static tn_expr *q5_0(block b) {
    return times(half_at(b, 0), plus(five_bits(b, 2), -16));
}

static tn_expr *q5_1(block b) {
    return tn_add(times(half_at(b, 0), five_bits(b, 4)), half_at(b, 2));
}

static tn_expr *q8_0(block b) {
    return times(half_at(b, 0), signed_byte(b, 2, b.place));
}

static tn_expr *q8_1(block b) {
    return times(half_at(b, 0), signed_byte(b, 4, b.place));
}

static tn_expr *q8_k(block b) {
    return times(float_at(b, 0, TN_FLOAT32), signed_byte(b, 4, b.place));
}

static tn_expr *q2_k(block b) {
    tn_dim part = over(b.place, 16);
    tn_expr *scale = times(half_at(b, 80), field(b, 0, 4, 16, part));
    return tn_subtract(times(scale, code(b, 16, 2, 32)),
                       times(half_at(b, 82), field(b, 0, 4, 16, tn_plus(part, 16))));
}

static tn_expr *q3_k(block b) {
    tn_dim part = over(b.place, 16);
    tn_expr *scale = plus(joined(field(b, 96, 4, 8, part), 4, field(b, 104, 2, 4, part)), -32);
    return times(times(half_at(b, 108), scale),
                 plus(joined(code(b, 32, 2, 32), 2, code(b, 0, 1, 32)), -4));
}

// Eight scales (side 0) and eight offsets of 6 bits share 12 bytes. The first four of each have a
// byte's low bits, and the rest a nibble and that byte's top two.
static tn_expr *six_bits(block b, int side) {
    tn_dim part = over(b.place, 32), lane = modulo(part, 4);
    tn_expr *shared = byte_at(b, tn_plus(lane, 4 + 4 * side));
    tn_expr *late = joined(field(b, 12, 4, 4, tn_plus(lane, 4 * side)), 4,
                           tn_binary(TN_SHIFT_RIGHT, shared, tn_like(shared, 6)));
    return tn_select(tn_equal(part, lane), tn_and(shared, tn_like(shared, 63)), late);
}

static tn_expr *with_six_bit_scales(block b, tn_expr *whole) {
    return tn_subtract(times(times(half_at(b, 0), six_bits(b, 0)), whole),
                       times(half_at(b, 2), six_bits(b, 1)));
}

static tn_expr *q4_k(block b) {
    return with_six_bit_scales(b, code(b, 16, 4, 32));
}

static tn_expr *q5_k(block b) {
    return with_six_bit_scales(b, joined(code(b, 48, 4, 32), 4, code(b, 16, 1, 32)));
}

static tn_expr *q6_k(block b) {
    return times(times(half_at(b, 208), signed_byte(b, 192, over(b.place, 16))),
                 plus(joined(code(b, 0, 4, 64), 4, code(b, 128, 2, 32)), -32));
}

static tn_expr *uneven_level(tn_expr *nibble) {
    static const int8_t levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                    1,    13,   25,  38,  53,  69,  89,  113};
    tn_value *table =
        tn_new_constant(nibble->ir, TN_INT8, 1, (int64_t[]){TN_COUNT(levels)}, levels, true);
    return tn_load(table, TN_DIMS(tn_cast(nibble, TN_INDEX)));
}

static tn_expr *iq4_nl(block b) {
    return times(half_at(b, 0), uneven_level(code(b, 2, 4, 16)));
}

static tn_expr *iq4_xs(block b) {
    tn_dim part = over(b.place, 32);
    tn_expr *scale = plus(joined(field(b, 4, 4, 1, part), 4, field(b, 2, 2, 1, part)), -32);
    return times(times(half_at(b, 0), scale), uneven_level(code(b, 8, 4, 16)));
}

// A byte is a fraction whose digits in base 3 are the codes. Runs of 32, 16 and 4 bytes hold them.
static tn_expr *tq1_0(block b) {
    static const struct {
        int first, offset, run;
    } runs[] = {{0, 0, 32}, {160, 32, 16}, {240, 48, 4}};
    tn_dim byte = b.place, digit = b.place;
    for (int i = 0; i < TN_COUNT(runs); i++) {
        tn_dim place = tn_plus(b.place, -runs[i].first);
        tn_expr *reached = tn_less_equal(tn_like(place, 0), place);
        byte = tn_select(reached, tn_plus(modulo(place, runs[i].run), runs[i].offset), byte);
        digit = tn_select(reached, over(place, runs[i].run), digit);
    }
    tn_expr *x = byte_at(b, byte), *three = tn_like(x, 3);
    x = tn_and(tn_multiply(x, tn_binary(TN_POWER, three, tn_cast(digit, TN_INT32))),
               tn_like(x, 255));
    return times(half_at(b, 52),
                 plus(tn_binary(TN_SHIFT_RIGHT, tn_multiply(x, three), tn_like(x, 8)), -1));
}

static tn_expr *tq2_0(block b) {
    return times(half_at(b, 64), plus(code(b, 0, 2, 32), -1));
}

static tn_expr *q1_0(block b) {
    tn_expr *bit = code(b, 2, 1, 1);
    return times(half_at(b, 0), plus(tn_add(bit, bit), -1));
}

static tn_expr *q2_0(block b) {
    return times(half_at(b, 0), plus(code(b, 2, 2, 1), -1));
}

static tn_expr *small_float(tn_expr *bits, tn_type type) {
    return tn_decode(tn_cast(bits, TN_UINT8), type);
}

// Here the scale that is NaN elsewhere is 2^128.
static tn_expr *mxfp4(block b) {
    tn_expr *exponent = byte_at(b, tn_size(b.start->ir, 0)), *largest = tn_like(exponent, 254);
    tn_expr *x = tn_multiply(small_float(code(b, 1, 4, 16), TN_FLOAT4_E2M1),
                             small_float(tn_min(exponent, largest), TN_FLOAT8_E8M0));
    return tn_select(tn_less(largest, exponent), tn_add(x, x), x);
}

// Its scales have no sign; of the two that are NaN elsewhere, one is 0 and the other 480.
static tn_expr *nvfp4(block b) {
    tn_expr *bits = byte_at(b, over(b.place, 16));
    tn_expr *scale = small_float(tn_and(bits, tn_like(bits, 127)), TN_FLOAT8_E4M3FN);
    scale = tn_select(tn_equal(bits, tn_like(bits, 127)), tn_like(scale, 0),
                      tn_select(tn_equal(bits, tn_like(bits, 255)), tn_like(scale, 480), scale));
    return tn_multiply(scale, small_float(code(b, 4, 4, 8), TN_FLOAT4_E2M1));
}

static const struct format {
    const char *name;
    tn_expr *(*decode)(block b);
    int elements, bytes;
} formats[] = {
#define FORMAT(name, elements, bytes)                                                              \
    { "gguf:" #name, name, elements, bytes }
    FORMAT(q4_0, 32, 18),   FORMAT(q4_1, 32, 20),     FORMAT(q5_0, 32, 22),
    FORMAT(q5_1, 32, 24),   FORMAT(q8_0, 32, 34),     FORMAT(q8_1, 32, 36),
    FORMAT(q2_k, 256, 84),  FORMAT(q3_k, 256, 110),   FORMAT(q4_k, 256, 144),
    FORMAT(q5_k, 256, 176), FORMAT(q6_k, 256, 210),   FORMAT(q8_k, 256, 292),
    FORMAT(iq4_nl, 32, 18), FORMAT(iq4_xs, 256, 136), FORMAT(tq1_0, 256, 54),
    FORMAT(tq2_0, 256, 66), FORMAT(mxfp4, 32, 17),    FORMAT(nvfp4, 64, 36),
    FORMAT(q1_0, 128, 18),  FORMAT(q2_0, 64, 18),
#undef FORMAT
};

void tn_lower_dequantize_packed(tn_lowering *op) {
    const char *names[TN_COUNT(formats) + 1] = {0};
    for (int i = 0; i < TN_COUNT(formats); i++) names[i] = formats[i].name;
    required_attribute(op, "format", TN_ATTRIBUTE_STRING);
    const struct format *format = &formats[choice_attribute(op, "format", names)];
    tn_value *bytes = input_of_rank(op, 0, 1, 1);
    tn_type type = type_attribute(op, "output_dtype", TN_FLOAT32);
    int rank;
    const tn_dim *sizes = sizes_argument(op, 1, "shape", &rank);
    tn_dims shape = checked_shape(op, sizes, rank);
    if (bytes->type != TN_UINT8 || !tn_is_float(type) || !rank ||
        !tn_is_multiple(shape.at[rank - 1], format->elements) ||
        !tn_require(
            tn_equal(bytes->shape.at[0],
                     tn_times(over(tn_volume(op->ir, shape), format->elements), format->bytes))))
        fail(
            op,
            "DequantizePacked cannot make %s %s of %s %s: a block of %s has %d bytes for %d floats",
            tn_type_name(type), tn_shape_text(op->ir, shape), tn_type_name(bytes->type),
            shape_text(bytes), format->name, format->bytes, format->elements);
    tn_dim position = tn_flatten(op->ir, tn_axes(shape), shape);
    block b = {bytes, tn_times(over(position, format->elements), format->bytes),
               modulo(position, format->elements)};
    output(op, 0, tn_map(type, shape, tn_narrow(format->decode(b), type, false)));
}
