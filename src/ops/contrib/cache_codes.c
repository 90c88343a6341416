#include "ops/contrib/cache_codes.h"

#include "ops/quantization.h"

tn_value *tn_cache_scales(tn_lowering *op, int which, int position, tn_dims head) {
    int kind = choice_attribute(op, which ? "v_quant_type" : "k_quant_type",
                                (const char *[]){"NONE", "PER_TENSOR", "PER_CHANNEL", NULL});
    if (!kind != !optional_input(op, position + which))
        fail(op, "%s needs a scale for a cache just if it has a quant_type", op->node->type);
    if (!kind) return NULL;
    tn_value *scale = tn_scale_input(op, position + which, TN_NONZERO_SCALE);
    if (kind == 1) return tn_map(TN_FLOAT32, head, tn_lone_parameter(op, scale));
    tn_demand(tn_equal(tn_volume(op->ir, scale->shape), tn_volume(op->ir, head)),
              "%s needs a scale for each of %s channels, and has %s", op->node->type,
              tn_shape_text(op->ir, head), shape_text(scale));
    return tn_convert_value(tn_reshape(scale, head), TN_FLOAT32);
}

bool tn_cache_suits(tn_cache_format format, tn_type type) {
    if (!format.scales) return format.type == type && !format.has_nibbles;
    if (format.has_nibbles) return format.type == TN_UINT8;
    return format.type == TN_INT8 || format.type == TN_FLOAT8_E4M3FN;
}

tn_dim tn_cached_width(tn_cache_format format, tn_dim width) {
    return tn_ceil_quotient(width, tn_size(width->ir, 1 + format.has_nibbles));
}

tn_value *tn_to_cache(tn_lowering *op, tn_cache_format format, tn_value *x, int head_axis) {
    if (!format.scales) return x;
    int last = x->shape.rank - 1;
    tn_dims at = tn_axes(x->shape);
    tn_type type = format.has_nibbles ? TN_INT4 : format.type;
    tn_expr *steps = tn_divide(tn_cast(tn_stored_element(op, x), TN_FLOAT32),
                               tn_load(format.scales, TN_DIMS(at.at[head_axis], at.at[last])));
    tn_value *codes = tn_map(type, x->shape, tn_nearest_code(steps, tn_like(steps, 0), type, true));
    if (!format.has_nibbles) return codes;
    tn_dims shape = tn_dims_set(x->shape, last, tn_cached_width(format, x->shape.at[last]));
    at = tn_axes(shape);
    tn_expr *byte = tn_number(op->ir, TN_INT32, 0);
    for (int i = 1; i >= 0; i--) {
        tn_dims index = tn_dims_set(at, last, tn_plus(tn_times(at.at[last], 2), i));
        tn_expr *code = tn_cast(tn_load_padded(codes, index, tn_number(op->ir, type, 0)), TN_INT32);
        byte = tn_add(tn_multiply(byte, tn_like(byte, 16)), tn_add(code, tn_like(code, 8)));
    }
    return tn_map(TN_UINT8, shape, tn_cast(byte, TN_UINT8));
}

static tn_value *nibbles_of(tn_value *bytes) {
    int last = bytes->shape.rank - 1;
    tn_dims shape = tn_dims_set(bytes->shape, last, tn_times(bytes->shape.at[last], 2));
    tn_dims at = tn_axes(shape);
    tn_dim pair = tn_quotient(at.at[last], tn_size(bytes->ir, 2));
    return tn_map(TN_UINT4, shape,
                  tn_nibble_of(tn_load(bytes, tn_dims_set(at, last, pair)), at.at[last]));
}

tn_expr *tn_load_cached(tn_cache_format format, tn_value *cache, tn_dims index, tn_dim head) {
    if (!format.scales) return tn_load(cache, index);
    tn_expr *code =
        tn_cast(tn_load(format.has_nibbles ? nibbles_of(cache) : cache, index), TN_FLOAT32);
    if (format.has_nibbles) code = tn_subtract(code, tn_like(code, 8));
    return tn_multiply(code, tn_load(format.scales, TN_DIMS(head, index.at[index.rank - 1])));
}
