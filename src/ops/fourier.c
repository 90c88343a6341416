// Fourier transforms, over [rows, n, 2] values. A known length with small factors takes one map for
// each factor (Stockham's scheme). Any other becomes a convolution of a power of two's length
// (Bluestein's), so lengths within a factor of two of one another share a variant. A real signal of
// a known, even length is transformed as a complex one of half that.
#include <math.h>

#include "ops/interpolation.h"

enum { ONE_STAGE = 16, USUAL_RADIX = 8, LARGEST_RADIX = 61 };

typedef enum direction { FORWARD = -1, BACKWARD = 1 } direction;

// [count, 2, 2]: the matrices that turn by `half_turns`, a float64 over axis 0, times pi.
static tn_value *rotations(tn_type type, tn_dim count, tn_expr *half_turns) {
    tn_dim two = tn_like(count, 2);
    tn_dims shape = TN_DIMS(count, two, two), at = tn_axes(shape);
    // Each entry is a sine. Taking whole half turns out first makes the zeros exact.
    tn_expr *offset = tn_cast(tn_plus(tn_subtract(at.at[2], at.at[1]), 1), TN_FLOAT64);
    tn_expr *angle = tn_add(half_turns, tn_multiply(offset, tn_like(offset, 0.5)));
    tn_expr *whole = tn_unary(TN_RINT, angle), *one = tn_like(angle, 1);
    tn_expr *sine = tn_unary(TN_SIN, tn_multiply(tn_subtract(angle, whole), tn_like(angle, M_PI)));
    tn_expr *odd = tn_equal(tn_unary(TN_ABS, tn_binary(TN_MODULO, whole, tn_like(angle, 2))), one);
    tn_expr *entry = tn_select(odd, tn_unary(TN_NEGATE, sine), sine);
    return tn_pinned_copy(tn_map(type, shape, tn_cast(entry, type)), type);
}

// The n rotations that divide a whole turn evenly.
static tn_value *roots_of_unity(tn_type type, tn_dim n, direction sign) {
    tn_expr *k = tn_cast(tn_axis(0, n), TN_FLOAT64);
    return rotations(type, n,
                     tn_divide(tn_multiply(k, tn_like(k, 2.0 * sign)), tn_cast(n, TN_FLOAT64)));
}

// One part of the number x[row, position], turned by one of some rotations. x may be real.
static tn_expr *turned(tn_value *x, tn_dim row, tn_dim position, tn_value *turns, tn_dim turn,
                       tn_dim part) {
    tn_expr *sum = NULL;
    for (int i = 0; i < x->shape.at[2]->constant.integer; i++) {
        tn_dim from = tn_size(x->ir, i);
        tn_expr *term = tn_multiply(tn_load(x, TN_DIMS(row, position, from)),
                                    tn_load(turns, TN_DIMS(turn, part, from)));
        sum = sum ? tn_add(sum, term) : term;
    }
    return sum;
}

// The factor of n to take next; 0 if all are too large.
static int64_t next_radix(int64_t n) {
    for (int64_t radix = USUAL_RADIX; radix > 1; radix--)
        if (n % radix == 0) return radix;
    for (int64_t radix = USUAL_RADIX + 1; radix <= LARGEST_RADIX; radix++)
        if (n % radix == 0) return radix;
    return 0;
}

static bool has_small_factors(int64_t n) {
    while (n > 1 && next_radix(n)) n /= next_radix(n);
    return n == 1;
}

// After each stage, place k * stride + s holds term k of the transform of every stride-th element
// from s on.
static tn_value *transform_by_stages(tn_value *x, int64_t n, direction sign) {
    tn_ir *ir = x->ir;
    tn_dim length = tn_size(ir, n);
    tn_value *turns = roots_of_unity(x->type, length, sign);
    tn_dims shape = TN_DIMS(x->shape.at[0], length, tn_size(ir, 2)), at = tn_axes(shape);
    int64_t stride = n;
    x = tn_stored_along(x, 0, TN_NOT_ARRANGED);
    do {
        int64_t radix = n <= ONE_STAGE ? n : next_radix(stride), done = n / stride;
        stride /= radix;
        tn_dim k = tn_quotient(at.at[1], tn_size(ir, stride)),
               t = tn_fresh_axis(tn_size(ir, radix));
        tn_dim from = tn_add(tn_times(tn_remainder(k, tn_size(ir, done)), radix), t);
        from = tn_add(tn_times(from, stride), tn_remainder(at.at[1], tn_size(ir, stride)));
        tn_dim turn = tn_times(tn_remainder(tn_multiply(k, t), tn_size(ir, done * radix)), stride);
        x = tn_map(x->type, shape,
                   tn_reduce(TN_ADD, t, turned(x, at.at[0], from, turns, turn, at.at[2])));
        x = tn_stored_along(x, 0, TN_NOT_ARRANGED);
    } while (stride > 1);
    return x;
}

// The least power of two that is at least x.
static int64_t settled_power_of_two(tn_dim x) {
    tn_dim power = tn_like(x, 0x1p40);
    for (int bits = 39; bits >= 0; bits--) {
        tn_dim smaller = tn_size(x->ir, INT64_C(1) << bits);
        power = tn_select(tn_less_equal(x, smaller), smaller, power);
    }
    return tn_settle(power);
}

// With c(j) = exp(sign * pi i j^2 / n), term k is c(k) times the sum of x(j) c(j) / c(k - j).
static tn_value *transform_by_convolution(tn_value *x, direction sign) {
    tn_ir *ir = x->ir;
    tn_dim rows = x->shape.at[0], n = x->shape.at[1], zero = tn_size(ir, 0), two = tn_size(ir, 2);
    int64_t padded = settled_power_of_two(tn_times(n, 2));
    tn_expr *j = tn_cast(tn_axis(0, n), TN_INT64), *nothing = tn_number(ir, x->type, 0);
    tn_expr *square = tn_binary(TN_MODULO, tn_multiply(j, j), tn_cast(tn_times(n, 2), TN_INT64));
    tn_value *chirp = rotations(
        x->type, n, tn_divide(tn_cast(square, TN_FLOAT64), tn_cast(tn_times(n, sign), TN_FLOAT64)));

    tn_dims shape = TN_DIMS(rows, tn_size(ir, padded), two), at = tn_axes(shape);
    tn_dim row = at.at[0], place = at.at[1], part = at.at[2];
    tn_dim distance = tn_min(place, tn_subtract(shape.at[1], place));
    tn_value *filter = tn_map(x->type, tn_dims_set(shape, 0, tn_size(ir, 1)),
                              tn_load_padded(chirp, TN_DIMS(distance, zero, part), nothing));
    tn_value *signal =
        tn_map(x->type, shape,
               tn_choose(tn_less(place, n), turned(x, row, place, chirp, place, part), nothing));
    filter = transform_by_stages(filter, padded, FORWARD);
    signal = transform_by_stages(signal, padded, FORWARD);

    // The filter's terms as matrices, scaled for the transform back.
    tn_dims matrices = TN_DIMS(shape.at[1], two, two), m = tn_axes(matrices);
    tn_expr *entry =
        tn_load(filter, TN_DIMS(zero, m.at[0], tn_remainder(tn_add(m.at[1], m.at[2]), two)));
    entry = tn_select(tn_less(m.at[1], m.at[2]), tn_unary(TN_NEGATE, entry), entry);
    filter = tn_map(x->type, matrices, tn_multiply(entry, tn_like(entry, 1.0 / (double)padded)));
    signal = tn_map(x->type, shape, turned(signal, row, place, filter, place, part));
    signal = transform_by_stages(signal, padded, BACKWARD);
    place = tn_axis(1, n);
    tn_expr *term = turned(signal, row, place, chirp, place, part);
    // A real signal's first and middle terms are real, whatever the rounding.
    tn_expr *unpaired = tn_or(tn_equal(place, zero), tn_equal(tn_times(place, 2), n));
    if (tn_is(x->shape.at[2], 1))
        term = tn_select(tn_and(unpaired, tn_less(zero, part)), nothing, term);
    return tn_map(x->type, TN_DIMS(rows, n, two), term);
}

static tn_value *transform_rows(tn_value *x, direction sign) {
    int64_t n;
    return tn_known(x->shape.at[1], &n) && has_small_factors(n) ? transform_by_stages(x, n, sign)
                                                                : transform_by_convolution(x, sign);
}

// Pairs of real elements are taken as complex numbers. Term k of their transform and the conjugate
// of term -k have the even elements' term as their mean, and i times the odd elements' as half
// their difference.
static tn_value *transform_by_pairs(tn_value *x, int64_t n, direction sign) {
    tn_ir *ir = x->ir;
    tn_dim rows = x->shape.at[0], length = tn_size(ir, n), pairs = tn_size(ir, n / 2);
    tn_dim real = tn_size(ir, 0), imaginary = tn_size(ir, 1), two = tn_size(ir, 2);
    tn_value *z = transform_rows(tn_reshape(x, TN_DIMS(rows, pairs, two)), sign);
    tn_value *turns = roots_of_unity(x->type, length, sign);

    tn_dims shape = TN_DIMS(rows, length, two), at = tn_axes(shape);
    tn_dim row = at.at[0], k = at.at[1], part = at.at[2];
    tn_dim ahead = tn_remainder(k, pairs), behind = tn_remainder(tn_subtract(length, k), pairs);
    tn_expr *a = tn_load(z, TN_DIMS(row, ahead, real)),
            *b = tn_load(z, TN_DIMS(row, ahead, imaginary));
    tn_expr *c = tn_load(z, TN_DIMS(row, behind, real)),
            *d = tn_load(z, TN_DIMS(row, behind, imaginary));
    tn_expr *even = tn_select(tn_equal(part, real), tn_add(a, c), tn_subtract(b, d));
    tn_expr *odd =
        tn_add(tn_multiply(tn_add(b, d), tn_load(turns, TN_DIMS(k, part, real))),
               tn_multiply(tn_subtract(c, a), tn_load(turns, TN_DIMS(k, part, imaginary))));
    return tn_map(x->type, shape, tn_multiply(tn_add(even, odd), tn_like(even, 0.5)));
}

// A steady or pure real signal has terms far below float32's rounding of its largest. Summed in
// float32, some cancel to exactly 0 + 0i, and exporters write a phase as Atan(imaginary / real).
static tn_type working_type(tn_value *x) {
    return tn_is(x->shape.at[x->shape.rank - 1], 1) ? TN_FLOAT64 : tn_wide_type(x->type);
}

// Along the last axis but one, unscaled and in x's working type.
static tn_value *transform(tn_value *x, direction sign) {
    int last = x->shape.rank - 1;
    tn_dim length = x->shape.at[last - 1], rows = tn_span(x->ir, x->shape, 0, last - 1);
    tn_value *y =
        tn_reshape(tn_convert_value(x, working_type(x)), TN_DIMS(rows, length, x->shape.at[last]));
    int64_t n;
    bool paired = tn_is(x->shape.at[last], 1) && tn_known(length, &n) && n % 2 == 0;
    y = paired ? transform_by_pairs(y, n, sign) : transform_rows(y, sign);
    return tn_reshape(y, tn_dims_set(x->shape, last, tn_size(x->ir, 2)));
}

// ---- The operators ----

// The input, with a known last dimension.
static tn_value *signal_input(tn_lowering *op, int least, int most) {
    tn_value *x = input_of_rank(op, 0, least, most);
    int last = x->shape.rank - 1;
    int64_t parts = tn_settle(x->shape.at[last]);
    if (!tn_is_float(x->type) || parts < 1 || parts > 2)
        fail(op, "%s needs floats whose last dimension is 1 or 2, and has %s %s", op->node->type,
             tn_type_name(x->type), shape_text(x));
    return tn_slice(x, last, size(op, 0), size(op, parts));
}

static tn_dim positive_size(tn_lowering *op, int position, const char *name, tn_dim fallback) {
    int count = 1;
    bool given = !fallback || optional_input(op, position);
    tn_dim *x = given ? tn_sizes_of(input(op, position), &count) : &fallback;
    if (count != 1) fail(op, "%s's %s has %d elements, not one", op->node->type, name, count);
    tn_demand(tn_less(size(op, 0), *x), "%s's %s is %s, and must be positive", op->node->type, name,
              tn_dim_text(*x));
    return tn_max(*x, size(op, 1));
}

static tn_dim one_side(tn_dim length) {
    return tn_plus(tn_quotient(length, tn_like(length, 2)), 1);
}

// x cut or padded to a length along its last axis but one. If it is `mirrored`, it is one side of a
// real signal's spectrum, and the other is filled in.
static tn_value *resized(tn_value *x, tn_dim length, bool mirrored) {
    int axis = x->shape.rank - 2;
    tn_dims shape = tn_dims_set(x->shape, axis, length), at = tn_axes(shape);
    tn_dim place = at.at[axis], opposite = tn_subtract(length, place);
    tn_dims from = tn_dims_set(at, axis, mirrored ? tn_min(place, opposite) : place);
    tn_expr *value = tn_load_padded(x, from, tn_number(x->ir, x->type, 0));
    if (mirrored) {
        tn_expr *imaginary = tn_equal(at.at[axis + 1], tn_like(place, 1));
        value = tn_select(tn_and(imaginary, tn_less(opposite, place)), tn_unary(TN_NEGATE, value),
                          value);
    }
    return tn_map(x->type, shape, value);
}

static void lower_dft(tn_lowering *op) {
    tn_value *x = signal_input(op, 2, TN_MAX_RANK);
    int rank = x->shape.rank, along = rank - 2;
    bool inverse = integer_attribute(op, "inverse", 0),
         onesided = integer_attribute(op, "onesided", 0);
    tn_integers given = optional_input(op, 2) ? integers_argument(op, 2, "axis") : (tn_integers){0};
    int axis = given.count ? checked_axis(op, given.at[0], rank)
                           : axis_attribute(op, op->opset < 20 ? 1 : -2, rank);
    if (axis > along) fail(op, "DFT's axis cannot be the last, which holds a number's parts");
    tn_dim extent = x->shape.at[axis];
    tn_dim length = positive_size(op, 1, "length",
                                  inverse && onesided ? tn_times(tn_plus(extent, -1), 2) : extent);

    tn_value *y = resized(tn_move_axis(x, axis, along), length, inverse && onesided);
    y = transform(y, inverse ? BACKWARD : FORWARD);
    if (onesided && inverse) y = tn_slice(y, rank - 1, size(op, 0), size(op, 1));
    if (onesided && !inverse) y = tn_slice(y, along, size(op, 0), one_side(length));
    y = tn_move_axis(y, along, axis);
    tn_expr *value = inverse ? tn_divide(element(y), tn_cast(length, y->type)) : element(y);
    output(op, 0, tn_map(x->type, y->shape, tn_cast(value, tn_wide_type(x->type))));
}

static void lower_stft(tn_lowering *op) {
    // Exporters leave out a real signal's last dimension, and ONNX Runtime accepts that.
    tn_value *x = input(op, 0);
    x = x->shape.rank == 2 ? tn_reshape(x, tn_dims_append(x->shape, size(op, 1)))
                           : signal_input(op, 3, 3);
    tn_value *window = optional_input(op, 2) ? input_of_rank(op, 2, 1, 1) : NULL;
    tn_dim step = positive_size(op, 1, "frame_step", NULL);
    tn_dim length =
        positive_size(op, 3, "frame_length", window ? window->shape.at[0] : x->shape.at[1]);
    if (window && !tn_require(tn_equal(window->shape.at[0], length)))
        fail(op, "STFT's window is %s, and its frame_length %s", shape_text(window),
             tn_dim_text(length));
    tn_demand(tn_less_equal(length, x->shape.at[1]),
              "STFT's frames of %s are longer than its signal %s", tn_dim_text(length),
              shape_text(x));
    if (window && tn_known(window->shape.at[0], NULL)) length = window->shape.at[0];

    tn_dim slack = tn_max(tn_subtract(x->shape.at[1], length), size(op, 0));
    tn_dims shape =
        TN_DIMS(x->shape.at[0], tn_plus(tn_quotient(slack, step), 1), length, x->shape.at[2]);
    tn_dims at = tn_axes(shape);
    tn_expr *sample =
        tn_load(x, TN_DIMS(at.at[0], tn_add(tn_multiply(at.at[1], step), at.at[2]), at.at[3]));
    tn_type type = working_type(x);
    sample = tn_cast(sample, type);
    if (window) sample = tn_multiply(sample, tn_cast(tn_load(window, TN_DIMS(at.at[2])), type));
    tn_value *y = transform(tn_map(type, shape, sample), FORWARD);
    if (integer_attribute(op, "onesided", 1)) y = tn_slice(y, 2, size(op, 0), one_side(length));
    output(op, 0, tn_map(x->type, y->shape, tn_cast(element(y), tn_wide_type(x->type))));
}

const tn_operator tn_fourier_operators[] = {
    {"DFT", lower_dft, 0},
    {"STFT", lower_stft, 0},
    {0},
};
