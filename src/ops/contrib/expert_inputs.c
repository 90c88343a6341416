#include "ops/contrib/expert_inputs.h"

#include "ops/contrib/prepacked.h"
#include "ops/quantization.h"

typedef enum role { WEIGHTS, SCALES, BIAS, ZEROS, GAINS, ROLES } role;
typedef enum kind { INTEGERS, MXFP4, NVFP4, FP8, FP4_BY_FP8 } kind;

static const char *const kinds[] = {"int", "fp4", "nvfp4", "fp8", "wfp4afp8", NULL};

typedef struct reader {
    tn_lowering *op;
    tn_layer layer;
    tn_dims shape; // experts, all of the layer's columns, and depth
} reader;

// ---- Inputs ----

// -1 if the operator has no such input.
static int position_of(const reader *r, role which) {
    static const int positions[2][3][ROLES] = {
        {{2, -1, 3, -1, -1}, {4, -1, 5, -1, -1}, {6, -1, 7, -1, -1}},
        {{2, 3, 4, 11, 15}, {5, 6, 7, 12, 16}, {8, 9, 10, 13, -1}}};
    return positions[tn_has_codes(r->op)][r->layer][which];
}

static const char *name_of(const reader *r, role which) {
    static const char *const names[] = {"experts_weights", "scales", "experts_bias", "zero_points",
                                        "global_scale"};
    return tn_format(r->op->ir->arena, "fc%d_%s", r->layer + 1, names[which]);
}

static tn_value *given(const reader *r, role which) {
    return position_of(r, which) < 0 ? NULL : optional_input(r->op, position_of(r, which));
}

static tn_value *needed(const reader *r, role which) {
    if (!given(r, which)) fail(r->op, "%s lacks its %s", r->op->node->type, name_of(r, which));
    return given(r, which);
}

static tn_expr *has_shape(const tn_value *x, tn_dims shape) {
    tn_expr *same = tn_boolean(x->ir, x->shape.rank == shape.rank);
    for (int k = 0; k < shape.rank && k < x->shape.rank; k++)
        same = tn_and(same, tn_equal(x->shape.at[k], shape.at[k]));
    return same;
}

tn_value *tn_shaped_input(tn_lowering *op, int position, const char *name, tn_type type,
                          tn_dims shape) {
    tn_value *x = optional_input(op, position);
    if (!x) return NULL;
    if (x->type != type)
        fail(op, "%s's %s is %s, and must be %s", op->node->type, name, tn_type_name(x->type),
             tn_type_name(type));
    tn_demand(has_shape(x, shape), "%s's %s has shape %s, and needs %s", op->node->type, name,
              shape_text(x), tn_shape_text(op->ir, shape));
    return tn_map(type, shape, tn_load(x, tn_axes(shape)));
}

static tn_value *shaped(const reader *r, role which, tn_type type, tn_dims shape) {
    needed(r, which);
    return tn_shaped_input(r->op, position_of(r, which), name_of(r, which), type, shape);
}

bool tn_has_layer(tn_lowering *op, tn_layer layer) {
    reader r = {.op = op, .layer = layer};
    for (role which = SCALES; which < ROLES; which++)
        if (given(&r, which)) needed(&r, WEIGHTS);
    return given(&r, WEIGHTS);
}

// ---- Attributes ----

static kind kind_of(tn_lowering *op) {
    kind found = (kind)choice_attribute(op, "quant_type", kinds);
    if (found == FP4_BY_FP8) unsupported(op, "QMoE with quant_type 'wfp4afp8' is not supported");
    for (int position = 17; position < op->input_count; position++)
        if (optional_input(op, position))
            unsupported(op, "QMoE with scales for its activations is not supported");
    return found;
}

static int bits_of(const reader *r) {
    tn_lowering *op = r->op;
    const char *own = tn_format(op->ir->arena, "fc%d_expert_weight_bits", r->layer + 1);
    long long bits = integer_attribute(op, own, integer_attribute(op, "expert_weight_bits", 4));
    kind weights = kind_of(op);
    if (weights == INTEGERS && bits == 3)
        unsupported(op, "QMoE with weights of 3 bits is not supported");
    if (weights == INTEGERS ? bits != 2 && bits != 4 && bits != 8
                            : bits != (weights == FP8 ? 8 : 4))
        fail(op, "QMoE's weights of quant_type '%s' cannot have %lld bits", kinds[weights], bits);
    return (int)bits;
}

static int64_t prepacking(tn_lowering *op) {
    int64_t value = integer_attribute(op, "weights_prepacked", -1);
    if (value < -1 || value > 1)
        fail(op, "QMoE's weights_prepacked is %lld, not -1, 0 or 1", (long long)value);
    return value;
}

// 0 if there are no blocks.
static int64_t block_size(tn_lowering *op) {
    int64_t block = integer_attribute(op, "block_size", 0);
    if (block > INT32_MAX) fail(op, "QMoE's block_size is %lld", (long long)block);
    return block > 0 ? block : 0;
}

int64_t tn_inner_size(tn_lowering *op, int64_t experts, int64_t hidden) {
    reader r = {.op = op, .layer = TN_FC2};
    tn_value *weights = needed(&r, WEIGHTS);
    int64_t count = tn_has_codes(op) ? 8 / bits_of(&r) : 1;
    for (int k = 0; k < weights->shape.rank; k++) tn_settle(weights->shape.at[k]);
    count *= tn_settle(tn_volume(op->ir, weights->shape));
    if (weights->shape.rank != 3 || !count || count % experts || count / experts % hidden)
        fail(op, "%s's %s has shape %s, which does not fit %lld experts and a hidden size of %lld",
             op->node->type, name_of(&r, WEIGHTS), shape_text(weights), (long long)experts,
             (long long)hidden);
    return count / experts / hidden;
}

// ---- Weights ----

// The shape of the weights with `each` in an element, along the depth; or if `swapped`, with the
// depth first and those along the columns.
static tn_dims packed_shape(const reader *r, int each, bool swapped) {
    tn_dim rows = r->shape.at[1 + swapped], length = r->shape.at[2 - swapped];
    if (!tn_is_multiple(length, each))
        fail(r->op, "QMoE's %s would have rows of %s weights, which are not whole bytes",
             name_of(r, WEIGHTS), tn_dim_text(length));
    return TN_DIMS(r->shape.at[0], rows, tn_quotient(length, size(r->op, each)));
}

static bool is_swapped(const reader *r, int each) {
    tn_value *weights = needed(r, WEIGHTS);
    return r->shape.at[1] != r->shape.at[2] && tn_is_multiple(r->shape.at[1], each) &&
           tn_ask(has_shape(weights, packed_shape(r, each, true)), false);
}

// The elements lie along the depth even if the shape is the swapped one, as in older models.
static tn_value *along_depth(const reader *r, tn_type type, int each, bool swapped) {
    return tn_reshape(shaped(r, WEIGHTS, type, packed_shape(r, each, swapped)),
                      packed_shape(r, each, false));
}

// One of the fields that the last axis packs, lowest first.
static tn_expr *field_at(tn_value *bytes, int bits, tn_dims index) {
    int last = index.rank - 1;
    tn_dim each = tn_size(bytes->ir, 8 / bits);
    tn_expr *byte = tn_load(bytes, tn_dims_set(index, last, tn_quotient(index.at[last], each)));
    tn_expr *shift = tn_cast(tn_times(tn_remainder(index.at[last], each), bits), TN_UINT8);
    return tn_and(tn_binary(TN_SHIFT_RIGHT, byte, shift), tn_like(byte, (1 << bits) - 1));
}

// Sets the scale to the element at `index` of scales of that shape. With no `type`, any real
// serves.
static void read_scales(const reader *r, tn_type type, tn_dims shape, tn_dims index,
                        tn_expert_codes *codes) {
    tn_type own = needed(r, SCALES)->type;
    codes->scale_type = type ? type : own == TN_FLOAT16 || own == TN_BFLOAT16 ? own : TN_FLOAT32;
    codes->scale = tn_load(shaped(r, SCALES, codes->scale_type, shape), index);
    tn_scale_input(r->op, position_of(r, SCALES), TN_NUMBER_SCALE);
}

static tn_value *read_gains(const reader *r) {
    if (position_of(r, GAINS) < 0)
        unsupported(r->op, "QMoE with fc3 weights that need a global scale is not supported");
    return shaped(r, GAINS, TN_FLOAT32, TN_DIMS(r->shape.at[0]));
}

static tn_dims whole_blocks(const reader *r, const tn_expert_codes *codes) {
    if (codes->depth % codes->block)
        fail(r->op, "QMoE's blocks of %lld do not divide the %lld weights in a row of %s",
             (long long)codes->block, (long long)codes->depth, name_of(r, WEIGHTS));
    return tn_dims_set(r->shape, 2, size(r->op, codes->depth / codes->block));
}

// By default the layout is that of whichever device the model was built for. The CPU's is plain.
// CUDA's is shuffled for its kernels, and only the swapped shape gives that away.
// A square projection cannot show it, so both are looked at.
static bool is_prepacked(tn_lowering *op) {
    if (prepacking(op) >= 0) return prepacking(op);
    tn_value *x = input(op, 0);
    tn_dim hidden = x->shape.at[x->shape.rank - 1];
    for (tn_layer layer = TN_FC1; layer <= TN_FC2; layer++) {
        reader r = {.op = op, .layer = layer};
        tn_dims shape = needed(&r, WEIGHTS)->shape;
        if (shape.rank != 3) continue;
        tn_dim sides[] = {shape.at[1], tn_times(shape.at[2], 8 / bits_of(&r))};
        tn_expr *swapped =
            tn_and(tn_equal(sides[layer], hidden), tn_not(tn_equal(sides[0], sides[1])));
        if (tn_ask(swapped, false)) return true;
    }
    return false;
}

static void read_integers(const reader *r, int bits, tn_expert_codes *codes) {
    tn_lowering *op = r->op;
    tn_prepacking order = is_prepacked(op) ? TN_FOR_SM80 : TN_PLAIN_ROWS;
    tn_value *weights =
        along_depth(r, TN_UINT8, 8 / bits, order != TN_PLAIN_ROWS && is_swapped(r, 8 / bits));
    tn_dims at = tn_axes(r->shape);
    tn_dims place =
        tn_prepacked_index(op, order, bits, tn_dims_remove(r->shape, 0), tn_dims_remove(at, 0));
    codes->type = bits == 8 ? TN_UINT8 : bits == 4 ? TN_UINT4 : TN_UINT2;
    codes->code = field_at(weights, bits, tn_dims_insert(place, 0, at.at[0]));

    // Early models have blocks that only the shape of their scales tells.
    const tn_value *scales = needed(r, SCALES);
    bool has_blocks = scales->shape.rank == 3;
    int64_t count = has_blocks && !block_size(op) ? tn_settle(scales->shape.at[2]) : 0;
    if (count > 0 && codes->depth % count == 0) codes->block = codes->depth / count;
    if (has_blocks && block_size(op)) codes->block = block_size(op);
    tn_dims shape = has_blocks ? whole_blocks(r, codes) : tn_dims_range(r->shape, 0, 2);
    read_scales(r, 0, shape, tn_axes(shape), codes);
    if (!given(r, ZEROS)) return;
    int last = shape.rank - 1;
    tn_dims bytes = tn_dims_set(shape, last, tn_ceil_quotient(shape.at[last], size(op, 8 / bits)));
    codes->zero = field_at(shaped(r, ZEROS, TN_UINT8, bytes), bits, tn_axes(shape));
}

// The shape is always the swapped one. So is the order, unless NVFP4's is said to be prepacked.
static void read_fp4(const reader *r, kind which, tn_expert_codes *codes) {
    tn_lowering *op = r->op;
    tn_dims at = tn_axes(r->shape);
    codes->type = TN_FLOAT4_E2M1;
    codes->code = which == NVFP4 && prepacking(op) == 1
                      ? field_at(along_depth(r, TN_UINT8, 2, true), 4, at)
                      : field_at(shaped(r, WEIGHTS, TN_UINT8, packed_shape(r, 2, true)), 4,
                                 TN_DIMS(at.at[0], at.at[2], at.at[1]));
    codes->block = which == NVFP4 ? 16 : 32;
    if (block_size(op) && block_size(op) != codes->block)
        fail(op, "QMoE's block_size is %lld, and quant_type '%s' has blocks of %lld",
             (long long)block_size(op), kinds[which], (long long)codes->block);
    tn_dims shape = whole_blocks(r, codes);
    read_scales(r, which == NVFP4 ? TN_FLOAT8_E4M3FN : TN_FLOAT8_E8M0, shape, tn_axes(shape),
                codes);
    codes->gains = read_gains(r);
}

static void read_fp8(const reader *r, tn_expert_codes *codes) {
    tn_lowering *op = r->op;
    codes->type = TN_FLOAT8_E4M3FN;
    codes->code = tn_encode(element(shaped(r, WEIGHTS, codes->type, r->shape)), codes->type);
    if (!block_size(op)) {
        codes->scale_type = TN_FLOAT32;
        codes->scale = element(read_gains(r));
        return;
    }
    codes->block = block_size(op);
    tn_dim side = size(op, codes->block);
    tn_dims shape = tn_dims_set(r->shape, 2, tn_ceil_quotient(r->shape.at[2], side));
    tn_dims at = tn_axes(shape);
    read_scales(r, 0, tn_dims_set(shape, 1, tn_ceil_quotient(shape.at[1], side)),
                tn_dims_set(at, 1, tn_quotient(at.at[1], side)), codes);
}

static tn_expert_codes read_codes(const reader *r, tn_layer_form form) {
    tn_expert_codes codes = {
        .experts = form.experts, .columns = form.columns, .depth = form.depth, .block = form.depth};
    kind which = kind_of(r->op);
    int bits = bits_of(r);
    if (which != INTEGERS && given(r, ZEROS))
        fail(r->op, "QMoE's quant_type '%s' takes no %s", kinds[which], name_of(r, ZEROS));
    if (which == INTEGERS)
        read_integers(r, bits, &codes);
    else if (which == FP8)
        read_fp8(r, &codes);
    else
        read_fp4(r, which, &codes);
    return codes;
}

// ---- Parts ----

static tn_expr *at_column(tn_expr *x, tn_dim column) {
    return x ? tn_substitute(x, TN_DIMS(NULL, column)) : NULL;
}

static tn_value *columns_of(tn_value *x, tn_dim count, tn_dim column) {
    if (!x) return NULL;
    return tn_map(x->type, tn_dims_set(x->shape, 1, count),
                  tn_load(x, tn_dims_set(tn_axes(x->shape), 1, column)));
}

void tn_read_layer(tn_lowering *op, tn_layer layer, tn_layer_form form, tn_projection *parts) {
    tn_type type = input(op, 0)->type;
    tn_dim count = size(op, form.columns), own = tn_axis(1, count);
    reader r = {op, layer,
                TN_DIMS(size(op, form.experts), tn_times(count, form.parts), size(op, form.depth))};
    tn_value *weights = tn_has_codes(op) ? NULL : along_depth(&r, type, 1, is_swapped(&r, 1));
    tn_expert_codes codes = weights ? (tn_expert_codes){0} : read_codes(&r, form);
    tn_value *bias = given(&r, BIAS) ? shaped(&r, BIAS, type, tn_dims_range(r.shape, 0, 2)) : NULL;
    for (int i = 0; i < form.parts; i++) {
        tn_dim column = form.interleaved ? tn_plus(tn_times(own, form.parts), i)
                                         : tn_plus(own, i * form.columns);
        tn_expert_codes part = codes;
        part.code = at_column(codes.code, column);
        part.scale = at_column(codes.scale, column);
        part.zero = at_column(codes.zero, column);
        parts[i] =
            (tn_projection){columns_of(weights, count, column),
                            weights ? NULL : tn_hold_codes(&part), columns_of(bias, count, column)};
    }
}
