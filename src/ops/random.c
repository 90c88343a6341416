// Random operators. A number is a hash of its position and of a stream's key, so it is the same on
// every device. A seed fixes the key; without one, the host draws a key each time the node runs.
#include <math.h>
#include <stdatomic.h>
#include <sys/random.h>

#include "base/threads.h"
#include "ir/order.h"
#include "ops/lowering.h"

typedef struct stream {
    uint64_t seed;
    _Atomic int64_t *draws; // NULL if there is no seed
} stream;

static uint64_t key_of(uint64_t seed, int64_t draw) {
    return tn_hash_integer((tn_hash){seed, 0}, draw).low;
}

static void draw_key(const void *state, tn_arena *arena, const tn_tensor *inputs,
                     tn_tensor *outputs) {
    (void)inputs;
    const stream *s = state;
    uint64_t *key = TN_NEW(arena, uint64_t, 1);
    if (s->draws)
        *key = key_of(s->seed, atomic_fetch_add(s->draws, 1));
    else if (getrandom(key, sizeof *key, 0) != (ssize_t)sizeof *key)
        *key = key_of((uint64_t)(tn_seconds() * 1e9), (int64_t)(intptr_t)s);
    *outputs = (tn_tensor){.type = TN_UINT64, .data = key};
}

// In a region, even a seeded stream moves on each time, or every iteration would draw the same.
static tn_expr *stream_key(tn_lowering *op) {
    tn_ir *ir = op->ir;
    const tn_onnx_attribute *seed = attribute(op, "seed");
    stream *s = TN_NEW(ir->arena, stream, 1);
    if (seed) {
        double value = seed->kind == TN_ATTRIBUTE_INT ? (double)integer_attribute(op, "seed", 0)
                                                      : float_attribute(op, "seed", 0);
        s->seed = tn_encode_float(TN_FLOAT64, value, false);
        if (ir->block == ir->main) return tn_integer(ir, TN_UINT64, (int64_t)key_of(s->seed, 0));
        s->draws = TN_NEW(ir->arena, _Atomic int64_t, 1);
    }
    tn_node *node = tn_new_node(ir, TN_CALL_NODE, 0, NULL);
    node->call = (tn_call){.run = draw_key, .state = s};
    return element(tn_new_output(ir, node, TN_UINT64, (tn_dims){0}));
}

static tn_expr *bits_constant(tn_ir *ir, uint64_t bits) {
    return tn_integer(ir, TN_UINT64, (int64_t)bits);
}

static tn_expr *shifted(tn_expr *x, int places) {
    return tn_binary(TN_SHIFT_RIGHT, x, tn_like(x, places));
}

// SplitMix64's output at a position.
static tn_expr *random_bits(tn_expr *key, tn_dim position) {
    tn_ir *ir = key->ir;
    tn_expr *x = tn_add(
        key, tn_multiply(tn_cast(position, TN_UINT64), bits_constant(ir, 0x9e3779b97f4a7c15)));
    x = tn_multiply(tn_binary(TN_XOR, x, shifted(x, 30)), bits_constant(ir, 0xbf58476d1ce4e5b9));
    x = tn_multiply(tn_binary(TN_XOR, x, shifted(x, 27)), bits_constant(ir, 0x94d049bb133111eb));
    return tn_binary(TN_XOR, x, shifted(x, 31));
}

// From 0 below 1, with no more digits than the type holds, so that it never rounds up to 1.
static tn_expr *fraction(tn_expr *key, tn_dim position, tn_type type) {
    int digits = type == TN_FLOAT64 ? 53 : type == TN_FLOAT16 ? 11 : type == TN_BFLOAT16 ? 8 : 24;
    tn_expr *whole = tn_cast(shifted(random_bits(key, position), 64 - digits), type);
    return tn_multiply(whole, tn_like(whole, ldexp(1, -digits)));
}

static tn_dim own_position(tn_ir *ir, tn_dims shape) {
    return tn_flatten(ir, tn_axes(shape), shape);
}

tn_expr *tn_uniform(tn_lowering *op, tn_dims shape, tn_type type) {
    return fraction(stream_key(op), own_position(op->ir, shape), type);
}

// Box and Muller's method.
static tn_expr *normal(tn_lowering *op, tn_dims shape, tn_type type) {
    tn_expr *key = stream_key(op);
    tn_dim position = own_position(op->ir, shape);
    tn_expr *u = fraction(key, position, type), *v = fraction(tn_not(key), position, type);
    tn_expr *logarithm = tn_unary(TN_LOG, tn_subtract(tn_like(u, 1), u));
    return tn_multiply(tn_unary(TN_SQRT, tn_multiply(logarithm, tn_like(u, -2))),
                       tn_unary(TN_COS, tn_multiply(v, tn_like(v, 2 * M_PI))));
}

enum { UNIFORM = 0, NORMAL = 1, LIKE = 2 };

static void lower_random(tn_lowering *op) {
    tn_value *like = op->row->detail & LIKE ? input(op, 0) : NULL;
    tn_type type = type_attribute(op, "dtype", like ? like->type : TN_FLOAT32);
    if (!tn_is_float(type))
        fail(op, "%s gives floats, and its dtype is %s", op->node->type, tn_type_name(type));
    tn_dims shape = like ? like->shape : (tn_dims){0};
    if (!like) {
        int rank;
        required_attribute(op, "shape", TN_ATTRIBUTE_INTS);
        const tn_dim *sizes = sizes_argument(op, op->input_count, "shape", &rank);
        shape = checked_shape(op, sizes, rank);
    }
    bool is_normal = op->row->detail & NORMAL;
    double offset = float_attribute(op, is_normal ? "mean" : "low", 0);
    double scale =
        is_normal ? float_attribute(op, "scale", 1) : float_attribute(op, "high", 1) - offset;
    tn_expr *x = is_normal ? normal(op, shape, tn_wide_type(type)) : tn_uniform(op, shape, type);
    output(op, 0,
           tn_map(type, shape, tn_add(tn_multiply(x, tn_like(x, scale)), tn_like(x, offset))));
}

static void lower_bernoulli(tn_lowering *op) {
    tn_value *x = float_input(op, 0, 0, TN_MAX_RANK);
    tn_type type = type_attribute(op, "dtype", x->type);
    tn_expr *hit = tn_less(tn_uniform(op, x->shape, tn_wide_type(x->type)), element(x));
    output(op, 0, tn_map(type, x->shape, tn_cast(hit, type)));
}

// The first class whose running weight passes a uniform fraction of the whole.
static void lower_multinomial(tn_lowering *op) {
    tn_value *x = float_input(op, 0, 2, 2);
    tn_dim classes = x->shape.at[1];
    tn_demand(tn_less(size(op, 0), classes), "Multinomial's input %s has no classes",
              shape_text(x));
    tn_expr *peak = tn_load_broadcast(tn_reduce_axes(x, TN_MAX, TN_AXIS_BIT(1)), x->shape);
    tn_expr *weight = tn_cast(tn_unary(TN_EXP, tn_subtract(element(x), peak)), TN_FLOAT64);
    tn_value *totals = tn_scan(tn_map(TN_FLOAT64, x->shape, weight), 1, TN_ADD);

    tn_dim sizes[] = {x->shape.at[0], size(op, integer_attribute(op, "sample_size", 1))};
    tn_dims shape = checked_shape(op, sizes, 2);
    tn_dim row = tn_axes(shape).at[0], last = tn_plus(classes, -1), class = tn_fresh_axis(last);
    tn_value *marks =
        tn_map(TN_FLOAT64, shape,
               tn_multiply(tn_uniform(op, shape, TN_FLOAT64), tn_load(totals, TN_DIMS(row, last))));
    tn_type type = type_attribute(op, "dtype", TN_INT32);
    tn_expr *passed = tn_less_equal(tn_load(totals, TN_DIMS(row, class)), element(marks));
    output(op, 0, tn_map(type, shape, tn_reduce(TN_ADD, class, tn_cast(passed, type))));
}

const tn_operator tn_random_operators[] = {
    {"Bernoulli", lower_bernoulli, 0},
    {"Multinomial", lower_multinomial, 0},
    {"RandomNormal", lower_random, NORMAL},
    {"RandomNormalLike", lower_random, NORMAL | LIKE},
    {"RandomUniform", lower_random, UNIFORM},
    {"RandomUniformLike", lower_random, UNIFORM | LIKE},
    {0},
};
