// ONNX Runtime's encodings of position: biases by distance, and the rotations of particular models.
#include "ops/contrib/positions.h"

#include <math.h>

#include "ops/heads.h"
#include "ops/restated.h"

// ---- Biases ----

enum { FARTHEST = 1 << 20 };

// Half of the buckets take a distance each, and the rest grow geometrically up to `farthest`. Some
// distances lie just on an edge, so this is worked out here, in float32 as T5 was trained.
static int64_t bucket_of(int64_t distance, int64_t buckets, int64_t farthest) {
    int64_t near = buckets / 2;
    if (distance < near) return distance;
    float part = logf((float)distance / (float)near) / logf((float)farthest / (float)near);
    int64_t bucket = near + (int64_t)(part * (float)(buckets - near));
    return bucket < buckets ? bucket : buckets - 1;
}

// The bucket for each offset of a key from its query, from -farthest to farthest. Later keys have
// buckets of their own, or else count as the query's own place.
static tn_value *buckets_by_offset(tn_lowering *op, int64_t count, int64_t farthest) {
    bool both_ways = integer_attribute(op, "is_bidirectional", 0);
    int64_t each = both_ways ? count / 2 : count;
    if (each < 2 || farthest <= each / 2)
        fail(op, "%s cannot spread %lld buckets over a max_distance of %lld", op->node->type,
             (long long)count, (long long)farthest);
    if (farthest > FARTHEST)
        unsupported(op, "%s's max_distance is %lld; the limit is %d", op->node->type,
                    (long long)farthest, FARTHEST);
    int64_t length = 2 * farthest + 1, *buckets = TN_NEW(op->ir->arena, int64_t, length);
    for (int64_t distance = 0; distance <= farthest; distance++) {
        int64_t bucket = bucket_of(distance, each, farthest);
        buckets[farthest + distance] = both_ways ? each + bucket : 0;
        buckets[farthest - distance] = bucket;
    }
    return tn_new_constant(op->ir, TN_INT64, 1, &length, buckets, false);
}

// The table is declared as [buckets, heads], and its elements lie as [heads, buckets].
static void lower_relative_position_bias(tn_lowering *op) {
    tn_value *table = float_input(op, 0, 2, 2);
    int64_t count = tn_settle(table->shape.at[0]);
    int64_t farthest = required_attribute(op, "max_distance", TN_ATTRIBUTE_INT)->integers[0];
    tn_value *buckets = buckets_by_offset(op, count, farthest);
    tn_dim sizes[] = {size(op, 1), table->shape.at[1], size_from(tn_load_scalar(input(op, 1))),
                      size_from(tn_load_scalar(input(op, 2)))};
    tn_dims shape = checked_shape(op, sizes, TN_COUNT(sizes)), at = tn_axes(shape);
    tn_dim offset = tn_plus(tn_subtract(at.at[3], at.at[2]), farthest);
    offset = tn_clamp(offset, size(op, 0), size(op, 2 * farthest));
    tn_dim bucket = tn_cast(tn_load(buckets, TN_DIMS(offset)), TN_INDEX);
    tn_expr *entry = tn_load_flat(table, tn_add(tn_times(at.at[1], count), bucket));
    output(op, 0, tn_map(table->type, shape, entry));
}

// The sums of the two halves of x's last axis.
static tn_value *summed_halves(tn_value *x) {
    int last = x->shape.rank - 1;
    tn_dim two = tn_size(x->ir, 2), half = tn_quotient(x->shape.at[last], two);
    tn_dims shape = tn_dims_set(x->shape, last, two);
    tn_value *halves = tn_reshape(x, tn_dims_append(shape, half));
    return tn_reshape(tn_reduce_axes(halves, TN_ADD, TN_AXIS_BIT(last + 1)), shape);
}

// A gate sums half of a projection's columns, so it is a projection by the sum of their weights.
static tn_expr *gate_of(tn_value *q, tn_value *weights, tn_value *bias, int which) {
    tn_dim k = tn_fresh_axis(q->shape.at[3]), column = tn_size(q->ir, which);
    tn_expr *term = tn_multiply(tn_load(q, tn_dims_set(tn_axes(q->shape), 3, k)),
                                tn_load(summed_halves(weights), TN_DIMS(k, column)));
    return tn_sigmoid(
        tn_add(tn_reduce(TN_ADD, k, term), tn_load(summed_halves(bias), TN_DIMS(column))));
}

static void lower_gated_position_bias(tn_lowering *op) {
    if (optional_input(op, 6))
        unsupported(op, "Tenon does not run %s with token_offset", op->node->type);
    tn_value *q = float_input(op, 0, 3, 3);
    tn_value *weights = float_input(op, 3, 2, 2), *bias = float_input(op, 4, 1, 1);
    q = tn_map(q->type, q->shape, tn_add(element(q), load_stretched(op, input(op, 1), q->shape)));
    q = tn_split_heads(op, q, tn_head_count(op, "num_heads"));
    require_equal(op, q, 3, weights, 0);
    require_equal(op, weights, 1, bias, 0);
    tn_demand(tn_equal(tn_remainder(weights->shape.at[1], size(op, 2)), size(op, 0)),
              "%s cannot halve the columns of %s", op->node->type, shape_text(weights));

    tn_dims rows = tn_dims_set(q->shape, 3, size(op, 1));
    tn_expr *reset =
        tn_multiply(gate_of(q, weights, bias, 1), load_stretched(op, input(op, 5), rows));
    tn_expr *gain =
        tn_multiply(gate_of(q, weights, bias, 0), tn_subtract(reset, tn_like(reset, 1)));
    tn_value *gains = tn_map(tn_wide_type(q->type), rows, tn_add(gain, tn_like(gain, 2)));
    tn_dims shape = tn_dims_set(rows, 3, rows.at[2]);
    tn_expr *plain = load_stretched(op, input(op, 2), shape);
    output(op, 0, tn_map(q->type, shape, tn_multiply(tn_load_broadcast(gains, shape), plain)));
}

// ---- Rotations ----

tn_value *tn_rotated_by_place(tn_lowering *op, tn_value *x, tn_dim first) {
    if (!integer_attribute(op, "do_rotary", 0)) return x;
    int64_t whole = tn_settle(x->shape.at[3]),
            width = integer_attribute(op, "rotary_embedding_dim", 0);
    if (!width) width = whole;
    if (width < 2 || width > whole || width % 2)
        fail(op, "%s cannot rotate %lld elements of the heads %s", op->node->type, (long long)width,
             shape_text(x));
    tn_dims shape = TN_DIMS(x->shape.at[2], size(op, width / 2)), at = tn_axes(shape);
    tn_expr *pair = tn_cast(at.at[1], TN_FLOAT32);
    tn_expr *period = tn_binary(TN_POWER, tn_like(pair, 10000),
                                tn_divide(pair, tn_cast(shape.at[1], TN_FLOAT32)));
    tn_expr *angle = tn_divide(tn_cast(tn_add(at.at[0], first), TN_FLOAT32), period);
    return tn_rotate_heads(
        op, x,
        (tn_rotation){.cosines = tn_map(TN_FLOAT32, shape, tn_unary(TN_COS, angle)),
                      .sines = tn_map(TN_FLOAT32, shape, tn_unary(TN_SIN, angle)),
                      .row = tn_axes(x->shape).at[2],
                      .width = size(op, width)});
}

// The queries and the keys each come with their partners, already swapped and negated.
static void lower_gemma_rotation(tn_lowering *op) {
    tn_value *angles = float_input(op, 0, 3, 3);
    angles = tn_reshape(angles, tn_dims_insert(angles->shape, 1, size(op, 1)));
    for (int i = 0; i < 2; i++) {
        tn_value *x = float_input(op, 1 + 2 * i, 4, 4);
        tn_value *cosines = tn_map(x->type, angles->shape, tn_unary(TN_COS, element(angles)));
        tn_value *sines = tn_map(x->type, angles->shape, tn_unary(TN_SIN, element(angles)));
        tn_expr *own = tn_multiply(element(x), load_stretched(op, cosines, x->shape));
        tn_expr *other = tn_multiply(load_stretched(op, input(op, 2 + 2 * i), x->shape),
                                     load_stretched(op, sines, x->shape));
        output(op, i, tn_map(x->type, x->shape, tn_add(own, other)));
    }
}

// Which of a token's three positions turns a pair. The sections follow each other, or take turns.
static tn_dim stream_of(tn_lowering *op, tn_dim pair, const int64_t *sections) {
    int64_t layout = integer_attribute(op, "mrope_layout", 0), end = 0;
    if (layout != 0 && layout != 1)
        fail(op, "%s's mrope_layout is %lld, not 0 or 1", op->node->type, (long long)layout);
    tn_dim stream = size(op, 0), three = size(op, 3);
    for (int i = 1; i < 3; i++) {
        end += sections[i - 1];
        tn_expr *taken = layout ? tn_and(tn_equal(tn_remainder(pair, three), size(op, i)),
                                         tn_less(pair, size(op, 3 * sections[i])))
                                : tn_less_equal(size(op, end), pair);
        stream = tn_select(taken, size(op, i), stream);
    }
    return stream;
}

// A table's entries for each token, as [batch, length, pairs].
static tn_value *by_token(tn_lowering *op, tn_value *table, tn_dims shape,
                          const int64_t *sections) {
    tn_value *positions = input_of_rank(op, 1, 3, 3);
    if (!tn_is_integer(positions->type) ||
        !tn_require(tn_equal(positions->shape.at[0], size(op, 3))))
        fail(op, "%s needs integer positions of [3, batch, length], not %s %s", op->node->type,
             tn_type_name(positions->type), shape_text(positions));
    tn_demand(tn_equal(table->shape.at[1], shape.at[2]),
              "%s's mrope_section adds up to %s, and its table is %s", op->node->type,
              tn_dim_text(shape.at[2]), shape_text(table));
    tn_dims at = tn_axes(shape);
    tn_dims index = TN_DIMS(stream_of(op, at.at[2], sections), at.at[0], at.at[1]);
    tn_dim row = tn_index_into(op, table, 0, tn_load(positions, index), shape);
    tn_expr *entry = tn_load(table, TN_DIMS(row, at.at[2]));
    return tn_map(table->type, shape,
                  tn_multiply(entry, tn_like(entry, float_attribute(op, "scale", 1))));
}

static void lower_multimodal_rotation(tn_lowering *op) {
    required_attribute(op, "mrope_section", TN_ATTRIBUTE_INTS);
    const int64_t *sections = counted_attribute(op, "mrope_section", 3, 0);
    for (int i = 0; i < 3; i++)
        if (sections[i] < 0 || sections[i] > INT32_MAX)
            fail(op, "%s's mrope_section holds %lld", op->node->type, (long long)sections[i]);
    int64_t pairs = sections[0] + sections[1] + sections[2];
    if (!pairs) fail(op, "%s's mrope_section adds up to 0", op->node->type);

    tn_value *x = float_input(op, 0, 3, 4), *positions = input_of_rank(op, 1, 3, 3);
    require_equal(op, positions, 1, x, 0);
    require_equal(op, positions, 2, x, x->shape.rank - 2);
    tn_dims shape = tn_dims_append(tn_dims_remove(positions->shape, 0), size(op, pairs));
    tn_value *cosines = by_token(op, float_input(op, 2, 2, 2), shape, sections);
    tn_value *sines = by_token(op, float_input(op, 3, 2, 2), shape, sections);
    lowered(restate(op, "RotaryEmbedding", x, cosines, sines));
}

const tn_operator tn_positions_operators[] = {
    {"com.microsoft/GatedRelativePositionBias", lower_gated_position_bias, 0},
    {"com.microsoft/GemmaRotaryEmbedding", lower_gemma_rotation, 0},
    {"com.microsoft/MRotaryEmbedding", lower_multimodal_rotation, 0},
    {"com.microsoft/RelativePositionBias", lower_relative_position_bias, 0},
    {0},
};
