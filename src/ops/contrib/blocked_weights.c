// ONNX Runtime's operators on weights that are quantised in blocks, and packed into bytes.
#include "ops/contrib/prepacked.h"
#include "ops/quantization.h"

static int field_bits(tn_lowering *op) {
    int64_t bits = integer_attribute(op, "bits", 4);
    if (bits != 2 && bits != 4 && bits != 8)
        fail(op, "%s has %lld bits, not 2, 4 or 8", op->node->type, (long long)bits);
    return (int)bits;
}

// Bytes as the fields that their last axis packs, lowest first. The result has `count` along it.
static tn_value *unpacked(tn_value *bytes, int bits, tn_dim count) {
    int last = bytes->shape.rank - 1;
    tn_dims shape = tn_dims_set(bytes->shape, last, count), at = tn_axes(shape);
    tn_dim each = tn_size(bytes->ir, 8 / bits);
    tn_expr *byte = tn_load(bytes, tn_dims_set(at, last, tn_quotient(at.at[last], each)));
    if (bits == 8) return tn_map(TN_UINT8, shape, byte);
    tn_expr *shift = tn_cast(tn_times(tn_remainder(at.at[last], each), bits), TN_UINT8);
    return tn_map(bits == 4 ? TN_UINT4 : TN_UINT2, shape,
                  tn_and(tn_binary(TN_SHIFT_RIGHT, byte, shift), tn_like(byte, (1 << bits) - 1)));
}

static tn_value *as_shape(tn_lowering *op, tn_value *x, const char *what, tn_dims shape) {
    tn_demand(tn_equal(tn_volume(op->ir, x->shape), tn_volume(op->ir, shape)),
              "%s's %s have shape %s, and need %s", op->node->type, what, shape_text(x),
              tn_shape_text(op->ir, shape));
    return tn_reshape(x, shape);
}

// An attribute, which is required if its fallback is 0.
static tn_dim positive_size(tn_lowering *op, const char *name, int64_t fallback) {
    if (!fallback) required_attribute(op, name, TN_ATTRIBUTE_INT);
    int64_t value = integer_attribute(op, name, fallback);
    if (value < 1 || value > INT32_MAX)
        fail(op, "%s's %s is %lld", op->node->type, name, (long long)value);
    return size(op, value);
}

static tn_value *in_plain_rows(tn_lowering *op, tn_value *codes, int bits) {
    int64_t order = integer_attribute(op, "weight_prepacked", TN_PLAIN_ROWS);
    if (order < TN_PLAIN_ROWS || order > TN_FOR_SM90)
        fail(op, "%s's weight_prepacked is %lld, not 0, 1 or 2", op->node->type, (long long)order);
    if (order == TN_PLAIN_ROWS) return codes;
    tn_dims index =
        tn_prepacked_index(op, (tn_prepacking)order, bits, codes->shape, tn_axes(codes->shape));
    return tn_map(codes->type, codes->shape, tn_load(codes, index));
}

static tn_value *nbits_weights(tn_lowering *op, tn_type type, tn_dims shape) {
    int bits = field_bits(op);
    tn_dim block = positive_size(op, "block_size", 0), each = size(op, 8 / bits);
    tn_dim columns = shape.at[1], blocks = tn_ceil_quotient(shape.at[0], block);
    if (input(op, 1)->type != TN_UINT8 || !tn_is_multiple(block, 8 / bits))
        fail(op, "%s needs uint8 weights in blocks of whole bytes", op->node->type);
    tn_dim bytes = tn_multiply(blocks, tn_quotient(block, each));
    tn_value *codes =
        unpacked(as_shape(op, input(op, 1), "weights", TN_DIMS(columns, bytes)), bits, shape.at[0]);
    codes = in_plain_rows(op, codes, bits);
    tn_value *scales =
        as_shape(op, tn_scale_input(op, 2, TN_NUMBER_SCALE), "scales", TN_DIMS(columns, blocks));
    tn_value *zeros = optional_input(op, 3);
    if (zeros && zeros->type == TN_UINT8)
        zeros = unpacked(
            as_shape(op, zeros, "zero points", TN_DIMS(columns, tn_ceil_quotient(blocks, each))),
            bits, blocks);
    else if (zeros)
        zeros = as_shape(op, zeros, "zero points", scales->shape);

    tn_dims at = tn_axes(shape), place = TN_DIMS(at.at[1], tn_quotient(at.at[0], block));
    if (optional_input(op, 4)) {
        tn_value *groups = input_of_rank(op, 4, 1, 1);
        tn_demand(tn_less_equal(shape.at[0], groups->shape.at[0]),
                  "%s's g_idx %s is shorter than K", op->node->type, shape_text(groups));
        place.at[1] = tn_checked(tn_load(groups, TN_DIMS(at.at[0])), blocks);
    }
    tn_quantizer by = {tn_cast(tn_load(scales, place), TN_FLOAT32),
                       zeros ? tn_cast(tn_load(zeros, place), TN_FLOAT32)
                             : tn_number(op->ir, TN_FLOAT32, 1 << (bits - 1))};
    return tn_map(type, shape,
                  tn_dequantized(tn_load(codes, TN_DIMS(at.at[1], at.at[0])), by, type));
}

static tn_value *activations(tn_lowering *op) {
    tn_value *a = input_of_rank(op, 0, 1, TN_MAX_RANK);
    if (!tn_is_real_type(a->type))
        fail(op, "%s cannot take %s", op->node->type, tn_type_name(a->type));
    return a;
}

// Empty weights stand for a projection that is left out.
static void lower_matmul_nbits(tn_lowering *op) {
    tn_value *a = activations(op);
    tn_dims shape = TN_DIMS(positive_size(op, "K", 0), positive_size(op, "N", 0));
    // Its levels from 2 on allow float16, bfloat16 and int8.
    op->ir->origins.items[op->ir->origin->id]->allows_16_bits =
        integer_attribute(op, "accuracy_level", 0) >= 2;
    tn_value *product;
    if (tn_ask(tn_equal(tn_volume(op->ir, input(op, 1)->shape), size(op, 0)), false))
        product = tn_map(a->type, tn_dims_set(a->shape, a->shape.rank - 1, shape.at[1]),
                         tn_number(op->ir, a->type, 0));
    else
        product = tn_broadcast_matmul(op, a, nbits_weights(op, a->type, shape));
    tn_output_with_bias(op, a->type, product->shape, element(product), 5);
}

// ---- Small floats ----

static tn_value *input_of_type(tn_lowering *op, int position, tn_type type, int least_rank,
                               int most_rank) {
    tn_value *x = input_of_rank(op, position, least_rank, most_rank);
    if (x->type != type)
        fail(op, "%s needs input %d to be %s, and it is %s", op->node->type, position,
             tn_type_name(type), tn_type_name(x->type));
    return x;
}

// The weights [N, K] that are `steps` times `scale`, each over those axes.
static tn_value *scaled_weights(tn_type type, tn_dims shape, tn_expr *steps, tn_expr *scale) {
    return tn_map(type, shape,
                  tn_narrow(tn_multiply(steps, tn_cast(scale, TN_FLOAT32)), type, false));
}

// Bitsandbytes' two tables. The first, its FP4, counts twelfths.
static const float bnb_levels[2][16] = {
    {0, 0.0625F, 8, 12, 4, 6, 2, 3, -0.0F, -0.0625F, -8, -12, -4, -6, -2, -3},
    {-1, -0.6961928010F, -0.5250730515F, -0.3949174881F, -0.2844413817F, -0.1847734302F,
     -0.0910500363F, 0, 0.0795802996F, 0.1609302014F, 0.2461123019F, 0.3379152417F, 0.4407098293F,
     0.5626170039F, 0.7229568362F, 1},
};

// Blocks run on from one row to the next, and a byte's high nibble comes first.
static void lower_matmul_bnb4(tn_lowering *op) {
    tn_value *a = activations(op);
    int64_t kind = required_attribute(op, "quant_type", TN_ATTRIBUTE_INT)->integers[0];
    if (kind != 0 && kind != 1)
        fail(op, "%s's quant_type is %lld, not 0 (FP4) or 1 (NF4)", op->node->type,
             (long long)kind);
    tn_dims shape = TN_DIMS(positive_size(op, "N", 0), positive_size(op, "K", 0));
    tn_dim block = positive_size(op, "block_size", 0), two = size(op, 2);
    tn_dim count = tn_volume(op->ir, shape), place = tn_flatten(op->ir, tn_axes(shape), shape);
    tn_value *bytes = as_shape(op, input_of_type(op, 1, TN_UINT8, 0, TN_MAX_RANK), "weights",
                               TN_DIMS(tn_ceil_quotient(count, two)));
    tn_value *peaks = as_shape(op, tn_scale_input(op, 2, TN_NUMBER_SCALE), "scales",
                               TN_DIMS(tn_ceil_quotient(count, block)));
    tn_expr *byte = tn_load(bytes, TN_DIMS(tn_quotient(place, two)));
    tn_expr *shift = tn_cast(tn_plus(tn_times(tn_remainder(place, two), -4), 4), TN_UINT8);
    tn_expr *code = tn_and(tn_binary(TN_SHIFT_RIGHT, byte, shift), tn_like(byte, 15));
    tn_value *levels =
        tn_new_constant(op->ir, TN_FLOAT32, 1, (int64_t[]){16}, bnb_levels[kind], true);
    tn_expr *peak = tn_cast(tn_load(peaks, TN_DIMS(tn_quotient(place, block))), TN_FLOAT32);
    tn_value *weights =
        scaled_weights(a->type, shape, tn_load(levels, TN_DIMS(tn_cast(code, TN_INDEX))),
                       kind ? peak : tn_divide(peak, tn_like(peak, 12)));
    if (integer_attribute(op, "transB", 1)) weights = tn_move_axis(weights, 0, 1);
    output(op, 0, tn_broadcast_matmul(op, a, weights));
}

// Each of the weights' scale, from one for every block of a row.
static tn_expr *block_scale(tn_lowering *op, tn_value *scales, tn_dims shape, int64_t usual_block) {
    tn_dim block = positive_size(op, "block_size", usual_block);
    tn_dims at = tn_axes(shape);
    scales =
        as_shape(op, scales, "scales", TN_DIMS(shape.at[0], tn_ceil_quotient(shape.at[1], block)));
    return tn_load(scales, TN_DIMS(at.at[0], tn_quotient(at.at[1], block)));
}

static void lower_matmul_fp4(tn_lowering *op) {
    tn_value *a = activations(op), *bytes = input_of_type(op, 1, TN_UINT8, 2, 2);
    tn_value *codes = unpacked(bytes, 4, tn_times(bytes->shape.at[1], 2));
    tn_expr *own = block_scale(op, input_of_type(op, 2, TN_UINT8, 2, 2), codes->shape, 16);
    tn_expr *scale = tn_multiply(tn_decode(own, TN_FLOAT8_E4M3FN),
                                 tn_lone_parameter(op, tn_scale_input(op, 3, TN_NUMBER_SCALE)));
    tn_value *weights =
        scaled_weights(a->type, codes->shape, tn_decode(element(codes), TN_FLOAT4_E2M1), scale);
    tn_value *product = tn_broadcast_matmul(op, a, tn_move_axis(weights, 0, 1));
    tn_output_with_bias(op, a->type, product->shape, element(product), 5);
}

static void lower_matmul_fp8(tn_lowering *op) {
    tn_value *a = activations(op), *codes = input_of_type(op, 1, TN_FLOAT8_E4M3FN, 2, 2);
    tn_expr *scale = block_scale(op, tn_scale_input(op, 2, TN_NUMBER_SCALE), codes->shape, 128);
    tn_value *weights = scaled_weights(a->type, codes->shape, element(codes), scale);
    if (optional_input(op, 3)) {
        tn_expr *step = tn_lone_parameter(op, tn_scale_input(op, 3, TN_NONZERO_SCALE));
        tn_expr *code =
            tn_narrow(tn_divide(tn_stored_element(op, a), step), TN_FLOAT8_E4M3FN, true);
        a = tn_map(a->type, a->shape, tn_multiply(code, step));
    }
    tn_value *product = tn_broadcast_matmul(op, a, tn_move_axis(weights, 0, 1));
    tn_output_with_bias(op, a->type, product->shape, element(product), 4);
}

// ---- Rows of a table ----

// An index that is out of range gives zeros.
static void lower_gather_block_quantized(tn_lowering *op) {
    tn_value *data = input_of_rank(op, 0, 1, TN_MAX_RANK), *indices = input(op, 1);
    tn_value *scales = tn_scale_input(op, 2, TN_NUMBER_SCALE);
    tn_value *zeros = tn_zero_point_input(op, 3, data->type);
    int rank = data->shape.rank, last = rank - 1;
    int axis = checked_axis(op, integer_attribute(op, "gather_axis", 0), rank);
    int along = checked_axis(op, integer_attribute(op, "quantize_axis", 1), rank);
    double middle = 0;
    if (data->type == TN_UINT8) {
        int bits = field_bits(op);
        middle = 1 << (bits - 1);
        data = unpacked(data, bits, tn_times(data->shape.at[last], 8 / bits));
        if (zeros && zeros->shape.rank == rank && scales->shape.rank == rank) {
            tn_dim count = scales->shape.at[last],
                   bytes = tn_ceil_quotient(count, size(op, 8 / bits));
            zeros = unpacked(
                as_shape(op, zeros, "zero points", tn_dims_set(scales->shape, last, bytes)), bits,
                count);
        }
    }
    int64_t block = integer_attribute(op, "block_size", 128);
    if (!block) block = tn_settle(data->shape.at[along]);
    if (scales->shape.rank == rank) {
        tn_dims whole = tn_dims_set(data->shape, along, scales->shape.at[along]);
        scales = tn_map(scales->type, whole, load_stretched(op, scales, whole));
    }
    tn_quantizer by = {tn_parameter_element(op, scales, data->shape, along, block),
                       zeros ? tn_parameter_element(op, zeros, data->shape, along, block)
                             : tn_number(op->ir, TN_FLOAT32, middle)};

    int end = axis + indices->shape.rank;
    tn_dims shape = tn_dims_join(tn_dims_join(tn_dims_range(data->shape, 0, axis), indices->shape),
                                 tn_dims_range(data->shape, axis + 1, rank));
    tn_dims at = tn_axes(shape);
    tn_expr *index = tn_cast(tn_load(indices, tn_dims_range(at, axis, end)), TN_INT64);
    tn_expr *extent = tn_cast(data->shape.at[axis], TN_INT64), *first = tn_like(index, 0);
    index = tn_select(tn_less(index, first), tn_add(index, extent), index);
    tn_dims source = tn_dims_join(tn_dims_append(tn_dims_range(at, 0, axis),
                                                 tn_cast(tn_clamp(index, first, extent), TN_INDEX)),
                                  tn_dims_range(at, end, shape.rank));
    tn_expr *y = tn_substitute(tn_dequantized(element(data), by, scales->type), source);
    tn_expr *present = tn_and(tn_less_equal(first, index), tn_less(index, extent));
    output(op, 0, tn_map(scales->type, shape, tn_choose(present, y, tn_like(y, 0))));
}

const tn_operator tn_blocked_weights_operators[] = {
    {"com.microsoft/GatherBlockQuantized", lower_gather_block_quantized, 0},
    {"com.microsoft/MatMulBlockQuantizedFp4Weight", lower_matmul_fp4, 0},
    {"com.microsoft/MatMulBlockQuantizedFp8Weight", lower_matmul_fp8, 0},
    {"com.microsoft/MatMulBnb4", lower_matmul_bnb4, 0},
    {"com.microsoft/MatMulNBits", lower_matmul_nbits, 0},
    {0},
};
